"""Which clients get a page as gzip, and under what head (RFC 9110, sections 8.4, 8.8.3 and 12.5.3).

A process compresses a page once, where an outer `GZipMiddleware` would compress every hit anew.
"""

import asyncio
import re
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
from asyncguard._http.rules.fields import Header, Headers, field, members, without
from asyncguard._http.rules.memo import Memo
from asyncguard._http.rules.stored import Stored
from asyncguard._http.site import Site

_WEIGHT = re.compile(rb"q=([01](?:\.\d*+)?)")
_GZIP_SUFFIX = re.compile(rb'-gzip-[0-9a-f]{8}(?=")')
_OF_THE_PLAIN_BYTES = frozenset(b"content-digest content-length content-md5 digest etag repr-digest".split())
_ALREADY_DENSE = frozenset(
    b"application/grpc application/gzip application/x-gzip application/zip application/zstd audio/* "
    b"font/woff font/woff2 image/avif image/gif image/jpeg image/png image/webp video/*".split()
)
_DEEPEST = 64
# Before Starlette 0.46, it leaves no trace on a request that does not accept gzip.
_IDENTITY_RESPONDER = getattr(gzip, "IdentityResponder", None)
_RESPONDER = _IDENTITY_RESPONDER or gzip.GZipResponder
_LEAVE_BODIES_ALONE = ("asyncguard.", "fastapi.", "starlette.")
_BUDGET_WITH_NO_TIER = 16 << 20
_LARGEST_ON_THE_LOOP = 16 << 10
_OVERHEAD = 400

Gzipped = tuple[bytes, int]  # a body and its checksum


class Compression(NamedTuple):
    """What is worth compressing, in the words of Starlette's `GZipMiddleware`."""

    minimum_size: int = 500
    excluded_types: frozenset[bytes] = _ALREADY_DENSE

    def covers(self, headers: Headers) -> bool:
        media_type = (field(headers, b"content-type") or b"").partition(b";")[0].strip().lower()
        names = media_type, media_type.partition(b"+")[0], media_type.partition(b"/")[0] + b"/*"
        return field(headers, b"content-encoding") is None and self.excluded_types.isdisjoint(names)


def _prefers_gzip(accept_encoding: bytes) -> bool:
    weights: dict[bytes, float] = {}
    for member in members(accept_encoding.lower()):
        name, _, parameter = map(bytes.strip, member.partition(b";"))
        found = _WEIGHT.fullmatch(parameter or b"q=1")
        weights.setdefault(b"gzip" if name == b"x-gzip" else name, float(found[1]) if found else 0)
    others = weights.get(b"*", 0)
    weight = weights.get(b"gzip", others)
    return weight > 0 and weight >= weights.get(b"identity", others)


PREFERS_GZIP = Memo(_prefers_gzip)


def gzip_headers(headers: Headers, size: int, checksum: int) -> list[Header]:
    """The checksum is of the compressed bytes, as two builds of zlib may not make the same."""
    etag = field(headers, b"etag") or b""
    weak, opaque = b"W/" if etag.startswith(b"W/") else b"", etag.removeprefix(b"W/").strip(b'"')
    return [
        *without(headers, _OF_THE_PLAIN_BYTES),
        (b"content-encoding", b"gzip"),
        (b"content-length", b"%d" % size),
        (b"etag", b'%b"%b-gzip-%08x"' % (weak, opaque, checksum)),
    ]


def with_weak_etag(headers: Headers) -> list[Header]:
    """For bytes that will be compressed further out. No download is resumed from a weak ETag."""
    return [
        (name, b"W/" + value.removeprefix(b"W/") if name == b"etag" else value) for name, value in headers
    ]


def with_plain_etags(request: Headers) -> list[Header]:
    """A client that has read a gzip copy writes with its ETag in `If-Match`, which the app has never seen."""
    return [(name, _GZIP_SUFFIX.sub(b"", value) if name == b"if-match" else value) for name, value in request]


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
        key = page.digest
        with self._lock:
            if (copy := self._copies.get(key)) is not None:
                self._copies.move_to_end(key)
                return copy
        if len(page.body) <= _LARGEST_ON_THE_LOOP:
            return self._make(key, page.body, memory)
        loop = asyncio.get_running_loop()
        if (making := self._making.get((loop, key))) is None:
            making = self._making[loop, key] = loop.run_in_executor(None, self._make, key, page.body, memory)
            making.add_done_callback(lambda _: self._making.pop((loop, key)))
        # Shielded, as one client's leaving must not cancel what the others wait for.
        return await asyncio.shield(making)

    def _make(self, key: bytes, body: bytes, memory: Memory) -> Gzipped:
        compressed = zlib.compress(body, wbits=zlib.MAX_WBITS + 16)  # with no time in its header
        copy = compressed, zlib.crc32(compressed)
        budget = memory.lendable if memory.is_on else _BUDGET_WITH_NO_TIER
        with self._lock:
            if self._copies.setdefault(key, copy) is copy:
                self.weight += len(compressed) + _OVERHEAD
            while self.weight > budget and len(self._copies) > 1:
                _, (oldest, _) = self._copies.popitem(last=False)
                self.weight -= len(oldest) + _OVERHEAD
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
    outermost = getattr(scope.get("app"), "middleware_stack", None)
    stack = _layers(outermost, lambda layer: getattr(layer, "app", None))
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
