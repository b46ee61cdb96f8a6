"""A filter's bits in this process: those of a build, or of a cache with no Redis."""

import mmap
from collections.abc import Iterator
from typing import Self

from bitarray import bitarray

from asyncguard._bloom.arithmetic import Header, positions, split_digests

# Bits. A step takes about a quarter of a millisecond, as hashing a chunk of ids does.
_SET_PER_STEP = 1800
_SWEPT_PER_STEP = 1 << 21


class Bitset:
    """Bit 0 is the top bit of byte 0, as in Redis.

    bitarray holds the GIL, so a thread would not spare the event loop. Long work is done by
    generators instead, which yield between short steps.
    """

    def __init__(self, header: Header, data: memoryview) -> None:
        self.header = header
        self.data = data
        self._bits = bitarray(buffer=data, endian="big")

    @classmethod
    def empty(cls, header: Header) -> Self:
        # Unlike bitarray(n), this takes no time at any size. With ACCESS_COPY, a forked child has its own.
        return cls(header, memoryview(mmap.mmap(-1, (header.bits + 7) // 8, access=mmap.ACCESS_COPY)))

    def has(self, digest: bytes) -> bool:
        return all(map(self._bits.__getitem__, positions(digest, self.header.bits, self.header.hashes)))

    def add(self, digests: bytes) -> None:
        """Set the bits, and keep the header's counts."""
        header, bits = self.header, self._bits
        counted, ones = header.counted, header.ones
        for digest in split_digests(digests):
            if new := {at for at in positions(digest, header.bits, header.hashes) if not bits[at]}:
                bits[list(new)] = 1
                counted += 1
                ones += len(new)
        self.header = header._replace(counted=counted, ones=ones)

    def reserve(self) -> Iterator[None]:
        """Write to every page, or the first step of `fill` would wait for the system to find thousands."""
        for start in range(0, len(self._bits), _SWEPT_PER_STEP):
            self._bits[start : start + _SWEPT_PER_STEP] = 0
            yield

    def fill(self, digests: bytes) -> Iterator[None]:
        """A faster `add`, which leaves the counts to `recount`."""
        header = self.header
        for part in split_digests(digests, _SET_PER_STEP // header.hashes):
            self._bits[list(positions(part, header.bits, header.hashes))] = 1
            yield

    def recount(self, counted: int) -> Iterator[None]:
        ones = 0
        for start in range(0, len(self._bits), _SWEPT_PER_STEP):
            ones += self._bits.count(1, start, start + _SWEPT_PER_STEP)
            yield
        self.header = self.header._replace(counted=counted, ones=ones)
