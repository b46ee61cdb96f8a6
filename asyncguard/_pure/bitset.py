"""Sets many members' bits at once. Imports numpy, so import it only to build a filter."""

import numpy as np

from asyncguard._pure.bloom import FIRST_MASK

_DIGEST = np.dtype([("first", "<i8"), ("step", "<u4"), ("growth", "<u4")])
_BYTES_PER_COUNT = 1 << 18  # counting holds the GIL


class Bitset:
    """Bit 0 is the top bit of byte 0, as in Redis."""

    def __init__(self, bits: int, hashes: int) -> None:
        self.bits = bits
        self.hashes = hashes
        self._bytes = np.zeros((bits + 7) // 8, np.uint8)

    def add(self, digests: bytes) -> None:
        parts = np.frombuffer(digests, _DIGEST)
        position, step = parts["first"] & FIRST_MASK, parts["step"].astype(np.int64)
        for _ in range(self.hashes):
            position %= self.bits
            index, mask = position >> 3, np.uint8(128) >> (position.astype(np.uint8) & 7)
            while len(index):
                # Of two writes to one byte only the last stays, so repeat those that were lost.
                self._bytes[index] |= mask
                lost = self._bytes[index] & mask == 0
                index, mask = index[lost], mask[lost]
            position += step
            step += parts["growth"]

    def count_ones(self) -> int:
        view = self.view()
        starts = range(0, len(view), _BYTES_PER_COUNT)
        return sum(int.from_bytes(view[start : start + _BYTES_PER_COUNT]).bit_count() for start in starts)

    def view(self) -> memoryview:
        return self._bytes.data
