"""Finding Starlette's `GZipMiddleware` further out, which would compress every hit anew."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from starlette.middleware import gzip
from starlette.types import Scope, Send

from asyncguard._http.rules.codings import Compression
from asyncguard._http.rules.fields import field
from asyncguard._http.site import Site

_DEEPEST = 64
# Before Starlette 0.46, it leaves no trace on a request that does not accept gzip.
_IDENTITY_RESPONDER = getattr(gzip, "IdentityResponder", None)
_RESPONDER = _IDENTITY_RESPONDER or gzip.GZipResponder
_LEAVE_BODIES_ALONE = ("asyncguard.", "fastapi.", "starlette.")


class OuterGzip(NamedTuple):
    compression: Compression
    is_direct: bool  # nothing in between may read a body, which it would not expect to be compressed


def find_outer_gzip(scope: Scope, send: Send, site: Site) -> OuterGzip | None:
    is_direct = True
    for layer in _layers(send, _outer_send):
        if isinstance(layer, _RESPONDER):
            return OuterGzip(_settings(layer), is_direct)
        module = getattr(layer.func if isinstance(layer, partial) else layer, "__module__", None) or ""
        is_direct &= module.startswith(_LEAVE_BODIES_ALONE)
    # The trail of `send` ends at a BaseHTTPMiddleware.
    stack = _layers(getattr(scope.get("app"), "middleware_stack", None), _inner_app)
    for layer in takewhile(lambda layer: getattr(layer, "_site", None) is not site, stack):
        if isinstance(layer, gzip.GZipMiddleware):
            return OuterGzip(_settings(layer), is_direct=False)
    return None


def would_show_itself(scope: Scope) -> bool:
    return _IDENTITY_RESPONDER is not None or would_compress(scope)


def would_compress(scope: Scope) -> bool:
    """Its own test, which also takes `gzip;q=0` for a yes."""
    return b"gzip" in (field(scope["headers"], b"accept-encoding") or b"")


def _settings(layer: Any) -> Compression:
    excluded = getattr(layer, "exclude_content_types", ())
    return Compression(layer.minimum_size, frozenset(map(str.encode, excluded)))


def _layers(layer: object, following: Callable[[Any], object]) -> Iterator[object]:
    for _ in range(_DEEPEST):
        if layer is None:
            return
        yield layer
        layer = following(layer)


def _inner_app(layer: object) -> object:
    return getattr(layer, "app", None)


def _outer_send(send: Any) -> object:
    """Middleware keeps the `send` that it wraps in a partial, in a closure, or in the object of a method."""
    if isinstance(send, partial):
        return send.keywords.get("send")
    if hasattr(send, "__self__"):
        return send.__self__
    if cells := getattr(send, "__closure__", None):
        with suppress(ValueError):
            return cells[send.__code__.co_freevars.index("send")].cell_contents
    return getattr(send, "send", None)
