"""The store of `Cache()`. It holds no entry and grants every lock, so memory is the only tier."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from functools import cached_property
from typing import Protocol

from asyncguard._core.entry import Entry
from asyncguard._core.store import (
    REJECTED,
    Change,
    Contents,
    Denied,
    Fence,
    Health,
    Held,
    Lock,
    Lookups,
    Member,
    Mode,
    Piece,
    Reply,
    UnsharedFence,
    Verdict,
)
from asyncguard._core.tags import Tags
from asyncguard._tokens import new_token, tick


class Members(Protocol):
    """The bits of a filter that lives in this process."""

    def may_contain(self, digest: bytes) -> bool: ...

    def add(self, digests: bytes) -> None: ...

    def drop(self) -> None: ...


class NullLock:
    _FENCE = UnsharedFence(Verdict.LOCAL)

    async def acquire(
        self, mode: Mode, seen: bytes | str, ttl: float, tags: Tags, expects_more_tags: bool
    ) -> Fence | Held | Denied:
        return self._FENCE

    async def wait(self, seconds: float) -> None:
        pass

    def release(self, loop: asyncio.AbstractEventLoop, *, rest: bool = False) -> None:
        pass


class NullStore:
    since = 0

    def __init__(self) -> None:
        self._filters: dict[str, Members] = {}
        self._lock = NullLock()

    def add_filter(self, name: str, members: Members) -> None:
        self._filters[name] = members

    def lookups(self) -> Lookups:
        return self

    def is_away_for(self, key: str) -> bool:
        return False

    async def one(self, key: str, tags: Tags, member: Member | None) -> Reply:
        return None if member is None or self._filters[member[0]].may_contain(member[1]) else REJECTED

    async def read_many(self, keys: list[str], tags: list[Tags]) -> AsyncGenerator[Piece, None]:
        yield Piece(slice(0, len(keys)), [None] * len(keys), tick())

    def look_blocking(self, loop: asyncio.AbstractEventLoop, key: str, tags: Tags) -> Entry | None:
        return None

    def lock(self, key: str) -> Lock:
        return self._lock

    def claim(self) -> None:
        return None

    async def pin(self, entries: list[tuple[str, str]]) -> list[bytes] | None:
        return None

    async def hold(self, tags: Tags) -> list[bytes] | None:
        return None

    @cached_property
    def identity(self) -> str:
        return new_token()

    def settles_at(self, token: bytes) -> float:
        return 0

    def as_carried(self, key: str, tags: Tags, shard: int | None = None) -> Tags:
        return tags

    async def send(self, changes: Sequence[Change]) -> bool:
        self.queue(changes)
        return True

    def queue(self, changes: Sequence[Change]) -> None:
        for change in changes:
            if change.kind == "members":
                self._filters[change.name].add(change.digests)
            elif change.kind == "filter":
                self._filters[change.name].drop()

    async def knows(self, changes: Sequence[Change]) -> bool:
        return False

    async def is_kept_warm(self, key: str) -> bool:
        return False

    async def inspect(self, key: str, known_here: Contents) -> Contents | None:
        return known_here

    def health(self) -> Health:
        return Health("none")

    def open(self) -> None:
        pass

    async def close(self) -> None:
        pass
