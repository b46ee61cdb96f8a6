"""What a filter needs of its bitmap, and the form that a cache with no Redis keeps in memory."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from asyncguard._pure.bloom import Header, positions, split_digests

BUSY = -1.0
_JOURNAL_SECONDS = 60


class Build(Protocol):
    """The right to replace a bitmap. Additions made since shortly before it began are carried over."""

    former_members: int

    async def renew(self) -> bool: ...

    async def install(self, header: Header, bits: memoryview) -> bool: ...

    def abort(self, pause: float) -> None: ...


class Bitmap(Protocol):
    built_at: float  # as of the last check

    async def check(self, digests: list[bytes]) -> Sequence[int]:
        """For each member, 0 if it is certainly absent."""

    async def describe(self) -> Header | str:
        """The header, or why the bitmap is not whole."""

    async def begin(self, most_age: float, least_bits: int) -> Build | float | None:
        """Begin a build if one is due; a `most_age` of 0 makes it so.

        Otherwise give the seconds until one is due, BUSY, or None if Redis is away.
        """


class LocalBitmap:
    def __init__(self, on_due: Callable[[], None]) -> None:
        self.built_at = 0.0
        self.former_members = 0
        self._on_due = on_due
        self._filled: tuple[Header, bytearray] | None = None
        self._journal: deque[tuple[float, bytes]] = deque()
        self._is_building = False
        self._paused_until = 0.0
        self._lock = threading.Lock()

    def may_contain(self, digest: bytes) -> bool:
        if self._filled is None:
            self._on_due()
            return True
        header, bits = self._filled
        return all(bits[at >> 3] & 128 >> (at & 7) for at in positions(digest, header.bits, header.hashes))

    def add(self, digests: bytes) -> None:
        now = time.monotonic()
        with self._lock:
            if self._filled is not None:
                self._filled = _with_members(*self._filled, digests)
            self._journal.append((now, digests))
            while not self._is_building and self._journal[0][0] < now - _JOURNAL_SECONDS:
                self._journal.popleft()

    async def check(self, digests: list[bytes]) -> Sequence[int]:
        return list(map(self.may_contain, digests))

    async def describe(self) -> Header | str:
        return "missing" if self._filled is None else self._filled[0]

    async def begin(self, most_age: float, least_bits: int) -> Build | float | None:
        with self._lock:
            if self._filled is not None:
                header = self._filled[0]
                self.former_members = header.members
                left = self.built_at + most_age - time.time()
                if most_age and left > 0 and header.bits >= least_bits and header.members <= header.capacity:
                    return left
            if self._is_building or (most_age and time.monotonic() < self._paused_until):
                return BUSY
            self._is_building = True
            return self

    async def renew(self) -> bool:
        return True

    async def install(self, header: Header, bits: memoryview) -> bool:
        with self._lock:
            self.built_at = time.time()
            header = header._replace(built_ms=int(self.built_at * 1000))
            self._filled = _with_members(
                header, bytearray(bits), b"".join(added for _, added in self._journal)
            )
            self._is_building = False
        return True

    def abort(self, pause: float) -> None:
        self._is_building, self._paused_until = False, time.monotonic() + pause


def _with_members(header: Header, bits: bytearray, digests: bytes) -> tuple[Header, bytearray]:
    members = header.members
    for digest in split_digests(digests):
        is_new = False
        for at in positions(digest, header.bits, header.hashes):
            is_new = is_new or not bits[at >> 3] & 128 >> (at & 7)
            bits[at >> 3] |= 128 >> (at & 7)
        members += is_new
    return header._replace(members=members), bits
