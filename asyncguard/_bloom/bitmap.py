"""What a filter needs of its bitmap, and the form that a cache with no Redis keeps in memory."""

import asyncio
import enum
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Protocol, TypeAlias

from asyncguard._bloom.arithmetic import DIGEST_BYTES, Header, split_digests
from asyncguard._bloom.bitset import Bitset
from asyncguard._core.lifetimes import Clock

AWAY = "Redis is away"
BUILDER_TTL = 5.0  # the seconds for which a build that is not renewed keeps others from building
CHANGES_PER_STEP = 3  # of additions, which the store applies without a pause
_JOURNAL_SECONDS = 60
_REPLAYED_PER_STEP = 500


class Refusal(enum.Enum):
    BUSY = enum.auto()  # another build is under way, has just ended, or has just failed
    AWAY = enum.auto()


class Build(Protocol):
    """The right to replace a bitmap. Additions made since a minute before it began are carried over."""

    journal_age: float  # additions from longer ago than this may have been lost

    @property
    def former(self) -> Header | None:
        """The header of the bitmap that it replaces, whole or not."""

    async def renew(self) -> bool:
        """False if the build is certainly lost."""

    async def install(self, header: Header, bits: memoryview) -> bool: ...

    def abort(self, pause: float) -> None: ...


class Bitmap(Protocol):
    built_ms: int  # as of the last check

    async def check(self, digests: list[bytes]) -> Sequence[int]:
        """For each member, 0 if it is certainly absent."""

    async def header(self) -> Header | str:
        """The header, or why there is no whole bitmap."""

    async def describe(self) -> Header | str:
        """The same for a user, to whom a bitmap that is not trusted yet is not whole."""

    async def begin(self, outdated_ms: int | None) -> Build | Refusal:
        """Begin to replace the bitmap built at `outdated_ms`, or one that is not whole. None is any."""


OpenBitmap: TypeAlias = Callable[[str, Clock, Callable[[], None]], Bitmap]
"""Gives the bitmap of a name. It calls back when it finds itself not whole, or over its capacity."""


class LocalBitmap:
    def __init__(self, clock: Clock, on_due: Callable[[], None]) -> None:
        self.built_ms = 0
        self._clock = clock
        self._on_due = on_due
        self._bits: Bitset | None = None
        self._journal: deque[tuple[float, bytes]] = deque()
        self._unreplayed: deque[tuple[float, bytes]] | None = None  # during a build
        self._is_build_void = False
        self._lock = threading.Lock()

    def may_contain(self, digest: bytes) -> bool:
        if (bits := self._bits) is None:
            self._on_due()
            return True
        if len(digest) == DIGEST_BYTES:
            return bits.has(digest)
        return any(map(bits.has, split_digests(digest)))

    def add(self, digests: bytes) -> None:
        addition = (monotonic(), digests)
        with self._lock:
            if self._bits is not None:
                self._bits.add(digests)
            if self._unreplayed is not None:
                self._unreplayed.append(addition)
            self._journal.append(addition)
            self._trim_journal()
        if (bits := self._bits) is not None and bits.header.counted > bits.header.capacity:
            self._on_due()

    def drop(self) -> None:
        """It lacks some ids, and so may a build that is under way."""
        with self._lock:
            self._bits, self._is_build_void = None, True

    async def check(self, digests: list[bytes]) -> Sequence[int]:
        return list(map(self.may_contain, digests))

    async def header(self) -> Header | str:
        return self.former or "missing"

    describe = header

    async def begin(self, outdated_ms: int | None) -> Build | Refusal:
        with self._lock:
            if self._unreplayed is not None:
                return Refusal.BUSY
            self._trim_journal()
            self._unreplayed, self._is_build_void = self._journal.copy(), False
        return self

    # While it is being built, it is its own `Build`.

    journal_age = math.inf

    @property
    def former(self) -> Header | None:
        return None if self._bits is None else self._bits.header

    async def renew(self) -> bool:
        return True

    async def install(self, header: Header, bits: memoryview) -> bool:
        successor, unreplayed = Bitset(header, bits), self._unreplayed
        assert unreplayed is not None
        while True:
            with self._lock:
                if self._is_build_void:
                    return False
                replayed = 0
                while unreplayed and replayed < _REPLAYED_PER_STEP:
                    digests = unreplayed.popleft()[1]
                    successor.add(digests)
                    replayed += len(digests) // DIGEST_BYTES
                if not unreplayed:
                    self.built_ms = int(self._clock.now() * 1000)
                    successor.header = successor.header._replace(built_ms=self.built_ms)
                    self._bits, self._unreplayed = successor, None
                    return True
            await asyncio.sleep(0)

    def abort(self, pause: float) -> None:
        with self._lock:
            self._unreplayed = None

    def _trim_journal(self) -> None:
        horizon = monotonic() - _JOURNAL_SECONDS
        while self._journal and self._journal[0][0] < horizon:
            self._journal.popleft()


class NoBitmap(LocalBitmap):
    """For a test that has switched filters off. It is never built, and so lets every id through."""

    def __init__(self, clock: Clock) -> None:
        super().__init__(clock, lambda: None)

    async def describe(self) -> str:
        return "switched off for this test"

    async def begin(self, outdated_ms: int | None) -> Refusal:
        return Refusal.AWAY
