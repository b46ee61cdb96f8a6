"""`cache.bloom(...)`."""

import asyncio
from collections.abc import AsyncIterable, Iterable
from typing import Any
from uuid import UUID

from asyncguard._engine.filter import Filter, FilterInfo, describe
from asyncguard._fronts.blocking import Blocking
from asyncguard._pure.bloom import digest, digests

Id = int | str | UUID

# A long list goes in parts, so that it neither stalls the event loop nor fills Redis's buffers.
_PART = 4096


class BloomFilter:
    """The ids that exist. It may let a missing id through, and never rejects one that was added."""

    def __init__(self, filter: Filter) -> None:
        self._filter = filter
        self.name = filter.name
        self.sync = Blocking(self, filter.engine)

    async def add(self, *ids: Id) -> bool:
        """True once Redis has them, False if they are queued because it is away."""
        filter = self._filter
        parts = [filter.additions(digests(ids[start : start + _PART])) for start in range(0, len(ids), _PART)]
        if len(parts) == 1:
            return await filter.engine.change(parts[0])
        # Shielded, as one part is: a cancelled caller must not leave its later ids out.
        return await asyncio.shield(filter.engine.background.spawn(self._add_parts(parts)))

    async def contains(self, id: Id) -> bool:
        """False only if the id is certainly absent. True for every id while the filter is not whole."""
        return bool((await self._filter.check([digest(id)]))[0])

    async def contains_many(self, ids: Iterable[Id]) -> list[bool]:
        if isinstance(ids, str | bytes):
            raise TypeError("contains_many takes a list of ids. For one id, use contains")
        members = list(ids)
        verdicts: list[bool] = []
        for start in range(0, len(members), _PART):
            verdicts += map(bool, await self._filter.check(list(map(digest, members[start : start + _PART]))))
            await asyncio.sleep(0)
        return verdicts

    async def rebuild(self, ids: Iterable[Id] | AsyncIterable[Id] | None = None) -> bool:
        """Build it anew from `ids`, or from its source. False if Redis was away or lost the build."""
        if ids is None:
            return await self._filter.rebuild(None)

        async def source() -> Any:
            return ids

        return await self._filter.rebuild(source)

    async def info(self) -> FilterInfo:
        return await describe(self.name, self._filter.bitmap, self._filter.engine.clock)

    async def _add_parts(self, parts: list[Any]) -> bool:
        delivered = True
        for part in parts:
            delivered &= await self._filter.engine.change(part)
            await asyncio.sleep(0)
        return delivered
