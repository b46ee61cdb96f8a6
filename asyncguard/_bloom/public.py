"""`cache.bloom(...)`."""

from collections.abc import AsyncIterable, Iterable
from typing import Any, SupportsIndex
from uuid import UUID

from asyncguard._bloom.filter import Filter, FilterInfo
from asyncguard._core.engine import Engine
from asyncguard._sync.bridge import Blocking

Id = SupportsIndex | str | UUID


class BloomFilter:
    """The ids that exist. It may let a missing id through, and never rejects one that was added."""

    def __init__(self, filter: Filter) -> None:
        self._filter = filter
        self.name = filter.name
        self.sync = BlockingFilter(self)

    def __repr__(self) -> str:
        return f"<asyncguard.BloomFilter {self.name!r}>"

    async def add(self, *ids: Id) -> bool:
        """Add ids. True once Redis has them, False if they are queued for it. Cancelling loses none."""
        return await self._filter.add(ids)

    async def contains(self, id: Id) -> bool:
        """False only if the id is certainly absent. True for every id while the filter is not whole."""
        return (await self._filter.check([id]))[0]

    async def contains_many(self, ids: Iterable[Id]) -> list[bool]:
        """As `contains`, for each id in turn."""
        if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
            raise TypeError("contains_many takes a list of ids. For one id, use contains")
        return await self._filter.check(list(ids))

    async def rebuild(self, ids: Iterable[Id] | AsyncIterable[Id] | None = None) -> bool:
        """Build it anew from `ids`, or from its source. False if Redis was away or lost the build."""
        if ids is None:
            return await self._filter.rebuild(None)

        async def source() -> Any:
            return ids

        return await self._filter.rebuild(source)

    async def info(self) -> FilterInfo:
        """Its size, load and age if it is whole, and otherwise the reason."""
        return await self._filter.info()


class BlockingFilter(Blocking):
    """A filter's methods, for callers that cannot await."""

    def __init__(self, filter: BloomFilter) -> None:
        super().__init__(filter._filter.engine, filter)
        self._filter = filter

    def add(self, *ids: Id) -> bool:
        """Add ids. True once Redis has them, False if they are queued for it."""
        return self._wait(self._filter.add(*ids))

    def contains(self, id: Id) -> bool:
        """False only if the id is certainly absent. True for every id while the filter is not whole."""
        return self._wait(self._filter.contains(id))

    def contains_many(self, ids: Iterable[Id]) -> list[bool]:
        """As `contains`, for each id in turn."""
        return self._wait(self._filter.contains_many(ids))

    def rebuild(self, ids: Iterable[Id] | AsyncIterable[Id] | None = None) -> bool:
        """Build it anew from `ids`, or from its source. False if Redis was away or lost the build."""
        return self._wait_for_loader(self._filter.rebuild, ids)

    def info(self) -> FilterInfo:
        """Its size, load and age if it is whole, and otherwise the reason."""
        return self._wait(self._filter.info())


def filter_of(engine: Engine, bloom: object) -> Filter | None:
    """Check the option `bloom`."""
    if bloom is None:
        return None
    if not isinstance(bloom, BloomFilter) or bloom._filter.engine is not engine:
        raise TypeError("bloom must be a filter that this same cache has made with cache.bloom(...)")
    return bloom._filter
