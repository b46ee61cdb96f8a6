"""A seeded history of reads, writes and invalidations, checked against promise 2.

A write raises the version of some rows and then invalidates them. Once that has returned, their
versions are a floor, under which no read that begins later may fall.
"""

import asyncio
import random
from collections import Counter
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple

from asyncguard import Cache

from .waiting import PATIENCE, eventually

ROWS, GROUPS = 48, 8
FUNCTIONS = ("by_group", "by_owner")
WRITES = ("key", "tag", "result tag", "function", "cache")
_WRITE_SHARE = 0.08
_WRITE_WEIGHTS = (50, 20, 25, 3, 2)


class Row(NamedTuple):
    id: int
    owner: int
    version: int


class StaleRead(NamedTuple):
    function: str
    row: Row
    floor: int
    invalidated_by: str


class LoadFailed(Exception):
    pass


class History:
    """Each cache stands for a process. The seed fixes each task's choices, but not their interleaving."""

    def __init__(self, url, *, seed, caches=3, writes=WRITES, **options):
        self.counts = Counter()
        self.stale_reads = []
        self.caches = [Cache(url, **options) for _ in range(caches)]
        self._seed = seed
        self._random = random.Random(seed)
        self._weights = [
            weight * (kind in writes) for kind, weight in zip(WRITES, _WRITE_WEIGHTS, strict=True)
        ]
        # With memory on, other processes drop their copies one message later.
        self._is_immediate = options.get("memory_bytes") == 0
        self._versions = [0] * ROWS
        self._floors = {cache: {} for cache in self.caches}
        self._functions = {cache: self._decorate(cache) for cache in self.caches}
        self._is_over = False

    @property
    def hits(self):
        loaders = [stats for cache in self.caches for stats in cache.stats().loaders.values()]
        return sum(stats.memory_hits + stats.redis_hits for stats in loaders)

    @property
    def is_up(self):
        return all(cache.stats().redis == "up" for cache in self.caches)

    async def run(self, disturb, *, tasks=8):
        """Go on, with `tasks` for each cache, for as long as `await disturb(self)` takes."""
        async with AsyncExitStack() as opened:
            for cache in self.caches:
                await opened.enter_async_context(cache)
            async with asyncio.TaskGroup() as group:
                for number, cache in enumerate(self.caches * tasks):
                    group.create_task(self._work(cache, random.Random(f"{self._seed}/{number}")))
                await disturb(self)
                self._is_over = True
        return self

    async def advance(self, operations):
        goal = self.counts["operations"] + operations
        while self.counts["operations"] < goal:  # noqa: ASYNC110
            await asyncio.sleep(0.002)

    async def recover(self):
        """Wait until every cache uses Redis again, and go on a little longer."""
        confirmed = self.counts["confirmed"]
        await eventually(lambda: self.counts["confirmed"] > confirmed + 50 and self.is_up, within=PATIENCE)
        await self.advance(500)

    def _decorate(self, cache):
        options = {"ttl": 0.3, "stale_while_revalidate": 5, "stale_if_error": 5, "lock_ttl": 0.3}

        @cache.cached(key="grouped:{id}:{group}", tags="group:{group}", **options)
        async def by_group(id: int, group: int) -> Row:
            return await self._load(id)

        @cache.cached(key="owned:{id}:{group}", tags="owner:{result.owner}", **options)
        async def by_owner(id: int, group: int) -> Row:
            return await self._load(id)

        return {"by_group": by_group, "by_owner": by_owner}

    async def _load(self, id):
        row = Row(id, id % GROUPS, self._versions[id])
        await asyncio.sleep(self._random.choice((0, 0, 0.001, 0.003, 0.02)))
        if self._random.random() < 0.01:
            raise LoadFailed
        return row

    async def _work(self, cache, choices):
        while not self._is_over:
            name, id, chance = choices.choice(FUNCTIONS), choices.randrange(ROWS), choices.random()
            with suppress(LoadFailed):
                if chance < _WRITE_SHARE:
                    await self._write(cache, choices.choices(WRITES, self._weights)[0], name, id)
                elif chance > 0.995:
                    await self._functions[cache][name].refresh(id, id % GROUPS)
                elif chance > 0.98:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(choices.random() / 500):
                            await self._read(cache, name, id)
                else:
                    await self._read(cache, name, id)
            self.counts["operations"] += 1
            await asyncio.sleep(0)  # A hit in memory awaits nothing.

    async def _read(self, cache, name, id):
        floor, cause = self._floors[cache].get((name, id), (0, ""))
        row = await self._functions[cache][name](id, id % GROUPS)
        assert row.id == id
        if row.version < floor:
            self.stale_reads.append(StaleRead(name, row, floor, cause))

    async def _write(self, cache, kind, name, id):
        function, group = self._functions[cache][name], id % GROUPS
        members = range(group, ROWS, GROUPS)
        names, ids, invalidate = {
            "key": ([name], [id], lambda: function.invalidate(id, group)),
            "tag": (["by_group"], members, lambda: cache.invalidate_tags(f"group:{group}")),
            "result tag": (["by_owner"], members, lambda: cache.invalidate_tags(f"owner:{group}")),
            "function": ([name], range(ROWS), function.clear),
            "cache": (FUNCTIONS, range(ROWS), cache.clear),
        }[kind]
        for each in ids:
            self._versions[each] += 1
        written = {(name, each): (self._versions[each], kind) for name in names for each in ids}
        is_confirmed = await invalidate()
        self.counts["confirmed" if is_confirmed else "queued"] += 1
        for reader in self.caches if is_confirmed and self._is_immediate else [cache]:
            floors = self._floors[reader]
            for entry, floor in written.items():
                floors[entry] = max(floor, floors.get(entry, floor))


def cuts_and_evictions(servers, operations, *, seed):
    """A `disturb` that lasts so many operations. It evicts any key: entries, locks, fences, tags."""
    choices = random.Random(seed)

    async def disturb(history):
        next_cut = 0
        while (done := history.counts["operations"]) < operations:
            await history.advance(choices.randrange(20, 100))
            server = choices.choice(servers)
            if done >= next_cut and history.is_up:
                next_cut = done + choices.randrange(400, 1200)
                server.cut_connections()
                history.counts["cuts"] += 1
            for _ in range(3):
                if key := server.client.randomkey():
                    history.counts["evictions"] += server.client.delete(key)

    return disturb
