"""Compressing a page once in a process, where an outer `GZipMiddleware` would compress every hit anew."""

import asyncio
import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from starlette.middleware import gzip
from starlette.types import Scope, Send

from asyncguard._core.memory.tier import Memory
from asyncguard._http.rules.codings import Compression
from asyncguard._http.rules.fields import field
from asyncguard._http.rules.stored import Stored
from asyncguard._http.site import Site

_DEEPEST = 64
# Before Starlette 0.46, it leaves no trace on a request that does not accept gzip.
_IDENTITY_RESPONDER = getattr(gzip, "IdentityResponder", None)
_RESPONDER = _IDENTITY_RESPONDER or gzip.GZipResponder
_LEAVE_BODIES_ALONE = ("asyncguard.", "fastapi.", "starlette.")
_BUDGET_WITH_NO_TIER = 16 << 20
_LARGEST_ON_THE_LOOP = 16 << 10
_OVERHEAD = 400


class Gzipped(NamedTuple):
    body: bytes
    checksum: int


class GzipCopies:
    """They take up to a quarter of the memory tier's budget. The newest stays, however large it is.

    A copy is found by the digest of its page's body, so it is never out of date.
    """

    def __init__(self) -> None:
        self.weight = 0
        self._copies: OrderedDict[bytes, Gzipped] = OrderedDict()
        self._making: dict[tuple[asyncio.AbstractEventLoop, bytes], asyncio.Future[Gzipped]] = {}
        self._lock = threading.Lock()

    async def get(self, page: Stored, memory: Memory) -> Gzipped:
        key, making = page.digest, None
        with self._lock:
            if (copy := self._copies.get(key)) is not None:
                self._copies.move_to_end(key)
                return copy
            if len(page.body) > _LARGEST_ON_THE_LOOP:
                loop = asyncio.get_running_loop()
                if (making := self._making.get((loop, key))) is None:
                    making = loop.run_in_executor(None, self._make_for, loop, key, page.body, memory)
                    self._making[loop, key] = making
        # Shielded, as one client's leaving must not cancel what the others wait for.
        return self._make(key, page.body, memory) if making is None else await asyncio.shield(making)

    def _make_for(self, loop: asyncio.AbstractEventLoop, key: bytes, body: bytes, memory: Memory) -> Gzipped:
        try:
            return self._make(key, body, memory)
        finally:
            with self._lock:
                del self._making[loop, key]

    def _make(self, key: bytes, body: bytes, memory: Memory) -> Gzipped:
        compressed = zlib.compress(body, wbits=zlib.MAX_WBITS + 16)  # with no time in its header
        copy = Gzipped(compressed, zlib.crc32(compressed))
        budget = memory.lendable if memory.is_on else _BUDGET_WITH_NO_TIER
        with self._lock:
            if self._copies.setdefault(key, copy) is copy:
                self.weight += len(compressed) + _OVERHEAD
            while self.weight > budget and len(self._copies) > 1:
                self.weight -= len(self._copies.popitem(last=False)[1].body) + _OVERHEAD
            memory.lend(self.weight)
        return copy


_COPIES: WeakKeyDictionary[Memory, GzipCopies] = WeakKeyDictionary()


def copies_beside(memory: Memory) -> GzipCopies:
    """All the rules and middleware of one cache share them."""
    return _COPIES.get(memory) or _COPIES.setdefault(memory, GzipCopies())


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
