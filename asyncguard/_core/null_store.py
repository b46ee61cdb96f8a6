"""The store of `Cache()`. It holds no entry and grants every lock, so memory is the only tier."""

import asyncio
import math
from collections.abc import AsyncGenerator, Callable, Sequence
from functools import cached_property
from typing import Protocol

from asyncguard._core.entry import Entry
from asyncguard._core.store import (
    LOCAL,
    REJECTED,
    Change,
    Contents,
    Health,
    Lock,
    Member,
    Mode,
    Piece,
    Reply,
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
    """It has no fence, so the load asks its own process's history."""

    verdict = LOCAL
    tokens = b""
    shard: int | None = None
    settles_at = tags_settle_at = math.inf
    has_committed = False

    async def acquire(
        self, mode: Mode, seen: bytes | str | None, ttl: float, tags: Tags, expects_more_tags: bool
    ) -> None:
        pass

    async def wait(self, seconds: float) -> None:
        pass

    def renew(self, lock_ttl: float, if_outdated: Callable[[], None]) -> None:
        pass

    async def add_tags(self, tags: Tags) -> None:
        pass

    def inherit(self, tokens: dict[str, bytes], verdict: Verdict) -> None:
        pass

    def commit(
        self, entry: Entry | None, on_verdict: Callable[[Verdict], None], announce: bool, waits: bool
    ) -> None:
        on_verdict(LOCAL)

    def release(self, *, rest: float = 0, has_failed: bool = False) -> None:
        pass

    def passed_on(self) -> Lock:
        return self


class NullStore:
    data_position = b""
    is_crowded = False

    def __init__(self) -> None:
        self._filters: dict[str, Members] = {}
        self._lock = NullLock()

    def add_filter(self, name: str, members: Members) -> None:
        self._filters[name] = members

    async def look(self, key: str, tags: Tags, member: Member | None) -> Reply:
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

    async def hold_data(self, tags: Tags, position: bytes) -> None:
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
