"""Bloom arithmetic, and the stored form of a filter, format 1: a header, then the bits.

A member's digest is mmh3's 128-bit x64 hash of its text. Read little-endian, bytes 0-5 are `a`,
8-11 `b` and 12-15 `c` (Lua's numbers are exact up to 53 bits). The positions are `a`, then
repeatedly `a += b; b += c`, modulo `bits`. With no `c`, a small filter has too few patterns to
reach a low error rate. The Lua scripts derive the same positions.
"""

import enum
import math
import struct
from collections.abc import Iterator, Sequence, Sized
from itertools import accumulate, pairwise
from typing import Any, NamedTuple
from uuid import UUID

from mmh3 import mmh3_x64_128_digest

from asyncguard._keys.ids import folded_forms, is_folded

DIGEST_BYTES = 16
HEADER = struct.Struct(">4sIQQQQQ40s")
MAGIC = b"AGB1"
MOST_BITS = 2**32 - HEADER.size * 8
# In fewer, the luck of a few members decides the error rate.
_LEAST_BITS = 8192
# Keeps a Redis script to a millisecond or two.
_BITS_PER_STEP = 1750
_FIRST_MASK = 2**48 - 1

_unpack_digests = struct.Struct("<QII").iter_unpack


class Header(NamedTuple):
    hashes: int
    bits: int
    capacity: int
    counted: int  # the ids scanned, and the additions since that set a new bit
    ones: int  # the bits that are set
    built_ms: int = 0
    run_id: bytes = b""

    def pack(self) -> bytes:
        return HEADER.pack(MAGIC, *self)

    @classmethod
    def unpack(cls, data: bytes) -> "Header":
        return cls(*HEADER.unpack(data)[1:])

    @property
    def members(self) -> int:
        if self.counted <= self.capacity:
            return self.counted
        # The fuller it is, the more additions set no new bit. The share of zeros still tells.
        zeros = max(1, self.bits - self.ones)
        return max(self.counted, round(self.bits / self.hashes * math.log(self.bits / zeros)))

    @property
    def error_rate(self) -> float:
        return min(1.0, self.ones / self.bits) ** self.hashes


def bits_for(capacity: int, error_rate: float) -> int:
    return max(_LEAST_BITS, math.ceil(-capacity * math.log(error_rate) / math.log(2) ** 2))


def hashes_for(bits: int, capacity: int, error_rate: float) -> int:
    """The best number for the size, but no more than the error rate needs."""
    return max(1, round(min(bits / capacity * math.log(2), -math.log2(error_rate))))


def members_per_step(hashes: int) -> int:
    return _BITS_PER_STEP // max(hashes, 4)


def positions(digests: bytes, bits: int, hashes: int) -> Iterator[int]:
    rounds = range(hashes)
    for position, step, growth in _unpack_digests(digests):
        position &= _FIRST_MASK
        for _ in rounds:
            yield position % bits
            position += step
            step += growth


def digest(member: object) -> bytes:
    return mmh3_x64_128_digest(_text(member).encode("utf-8", "surrogatepass"))


def digests_of(member: object) -> bytes:
    """Those of the id as it is written and, if that differs, folded.

    An addition sets them all, and a lookup needs any one. So two spellings meet in the folded form, and a
    release that knows only the exact text still reads and writes the same bitmap.
    """
    if type(member) is int:
        return mmh3_x64_128_digest(b"%d" % member)
    if not isinstance(member, str) or is_folded(member):
        return digest(member)
    return b"".join(map(digest, folded_forms(str.__str__(member))))


def digests(members: Sequence[Any]) -> bytes:
    kinds = set(map(type, members))
    if kinds <= {int, UUID}:
        return b"".join(map(mmh3_x64_128_digest, map(str.encode, map(str, members))))
    if kinds == {str} and is_folded(":".join(members)):
        return b"".join(map(mmh3_x64_128_digest, map(str.encode, members)))
    return b"".join(map(digests_of, members))


def check_types(members: Sequence[object]) -> None:
    """Raise what `digests` would, in a fraction of its time."""
    for kind in set(map(type, members)) - {int, str, UUID}:
        _text(next(member for member in members if type(member) is kind))


def split_digests(joined: bytes, each: int = 1) -> list[bytes]:
    size = DIGEST_BYTES * each
    return [joined[start : start + size] for start in range(0, len(joined), size)]


def any_of_each(members: Sequence[bytes], verdicts: bytes) -> bytes:
    """From a verdict for each digest, one for each member."""
    if len(verdicts) == len(members):
        return verdicts
    ends = list(accumulate(len(member) // DIGEST_BYTES for member in members))
    return bytes(any(verdicts[start:end]) for start, end in pairwise([0, *ends]))


def _text(member: Any) -> str:
    if isinstance(member, str):
        return member
    if isinstance(member, UUID):
        return UUID.__str__(member)
    kind = type(member)
    # numpy's arrays have an __index__ too, and before 2.3 so does its bool.
    if hasattr(kind, "__index__") and not isinstance(member, Sized) and not kind.__name__.startswith("bool"):
        return str(int(member.__index__()))
    raise TypeError(f"a filter's id must be an int, a str or a UUID, not {kind.__name__}{_advice(member)}")


def _advice(member: object) -> str:
    if member is None:
        return ". If the column can be NULL, leave those rows out"
    if isinstance(member, enum.Enum):
        return ". Give its .value"
    if isinstance(member, bytes | bytearray | memoryview):
        return ". Decode it, or make a UUID of it"
    if isinstance(member, Sized):
        return (
            ". This looks like a database row or a list. A source that yields one-column rows is the"
            " usual mistake: yield row[0], or use .scalars(). For several ids, write add(*ids)"
        )
    if hasattr(member, "__float__"):
        return ". If it stands for a whole number, convert it with int()"
    return ". If this is a database row, give its id"
