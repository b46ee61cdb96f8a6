"""Bloom arithmetic, and the stored form of a filter, format 1: a header, then the bits.

A member's digest is mmh3's 128-bit x64 hash of its text. With `a` and `b` the low 48 bits of its
halves (Lua's numbers are exact up to 53), each modulo `bits`, the positions are `a`, then
repeatedly `a += b; b += 1`. scripts/_filter.lua derives the same ones.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from uuid import UUID

from mmh3 import mmh3_x64_128_digest

DIGEST_BYTES = 16
HALF_MASK = 2**48 - 1
HEADER = struct.Struct(">4sIQQQQ40s")
MAGIC = b"AGB1"
MOST_BITS = 2**32 - HEADER.size * 8


class Header(NamedTuple):
    hashes: int
    bits: int
    capacity: int
    members: int
    built_ms: int
    run_id: bytes = b""

    def pack(self) -> bytes:
        return HEADER.pack(MAGIC, *self)

    @classmethod
    def unpack(cls, data: bytes) -> "Header":
        return cls(*HEADER.unpack(data)[1:])

    @property
    def error_rate(self) -> float:
        return float((1 - math.exp(-self.hashes * self.members / self.bits)) ** self.hashes)


def bits_for(capacity: int, error_rate: float) -> int:
    return max(64, math.ceil(-capacity * math.log(error_rate) / math.log(2) ** 2))


def hashes_for(bits: int, capacity: int) -> int:
    return max(1, round(bits / capacity * math.log(2)))


def positions(digest: bytes, bits: int, hashes: int) -> Iterator[int]:
    position, step = ((half & HALF_MASK) % bits for half in struct.unpack("<QQ", digest))
    for _ in range(hashes):
        yield position
        position = (position + step) % bits
        step += 1


def digest(member: object) -> bytes:
    text = str(member) if type(member) is int else _text(member)
    return mmh3_x64_128_digest(text.encode("utf-8", "surrogatepass"))


def digests(members: Sequence[object]) -> bytes:
    if set(map(type, members)) <= {int, UUID}:
        return b"".join(map(mmh3_x64_128_digest, map(str.encode, map(str, members))))
    return b"".join(map(digest, members))


def split_digests(joined: bytes, each: int = 1) -> list[bytes]:
    size = DIGEST_BYTES * each
    return [joined[start : start + size] for start in range(0, len(joined), size)]


def _text(member: object) -> str:
    if isinstance(member, str):
        return member
    if isinstance(member, UUID):
        return str(member)
    if not isinstance(member, bool) and hasattr(member, "__index__"):
        return str(member.__index__())
    message = f"a filter's id must be an int, a str or a UUID, not {type(member).__name__}"
    if hasattr(member, "__getitem__") and not isinstance(member, bytes | bytearray):
        message += (
            ". This looks like a database row or a list: give the id itself. For a query of one"
            " column, yield row[0] or use .scalars(); for several ids, write add(*ids)"
        )
    raise TypeError(message)
