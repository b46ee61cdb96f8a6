"""Sets many members' bits at once. Imports numpy, so import it only to build a filter."""

import numpy as np

from asyncguard._pure.bloom import HALF_MASK


class Bitset:
    """Bit 0 is the top bit of byte 0, as in Redis."""

    def __init__(self, bits: int, hashes: int) -> None:
        self.bits = bits
        self.hashes = hashes
        self._bytes = np.zeros((bits + 7) // 8, np.uint8)

    def add(self, digests: bytes) -> None:
        halves = (np.frombuffer(digests, "<i8") & HALF_MASK) % self.bits
        position, step = halves[0::2], halves[1::2].copy()
        for _ in range(self.hashes):
            index, mask = position >> 3, (128 >> (position & 7)).astype(np.uint8)
            while len(index):
                # Of two writes to one byte only the last stays, so repeat those that were lost.
                self._bytes[index] |= mask
                lost = self._bytes[index] & mask == 0
                index, mask = index[lost], mask[lost]
            position = (position + step) % self.bits
            step += 1

    def view(self) -> memoryview:
        return self._bytes.data
