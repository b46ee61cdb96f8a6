"""Which clients get a page as gzip, and under what head (RFC 9110, sections 8.4, 8.8.3 and 12.5.3)."""

import re
from typing import NamedTuple

from asyncguard._http.rules.fields import Header, Headers, directives, field, members, without
from asyncguard._http.rules.memo import Memo

_WEIGHT = re.compile(rb"q=([01](?:\.\d*+)?)")
_GZIP_SUFFIX = re.compile(rb'-gzip-[0-9a-f]{8}(?=")')
_OF_THE_PLAIN_BYTES = frozenset(b"content-digest content-length content-md5 digest etag repr-digest".split())
_ALREADY_DENSE = frozenset(
    b"application/grpc application/gzip application/x-gzip application/zip application/zstd audio/* "
    b"font/woff font/woff2 image/avif image/gif image/jpeg image/png image/webp video/*".split()
)


class Compression(NamedTuple):
    """What is worth compressing, in the words of Starlette's `GZipMiddleware`."""

    minimum_size: int = 500
    excluded_types: frozenset[bytes] = _ALREADY_DENSE

    def covers(self, headers: Headers) -> bool:
        media_type = (field(headers, b"content-type") or b"").partition(b";")[0].strip().lower()
        names = media_type, media_type.partition(b"+")[0], media_type.partition(b"/")[0] + b"/*"
        return field(headers, b"content-encoding") is None and self.excluded_types.isdisjoint(names)


def may_transform(headers: Headers) -> bool:
    return b"no-transform" not in directives(field(headers, b"cache-control"))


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
