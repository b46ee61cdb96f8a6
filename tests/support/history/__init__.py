"""A seeded history of reads, writes and invalidations, checked against promises 2 and 9.

A write raises the version of some rows and then invalidates them. Once that has returned, their
versions are a floor, under which no read that begins later may fall. For the memory tiers of
other processes, that holds once `memory_ttl` has passed.
"""

import asyncio
import json
import multiprocessing
import random
from collections import Counter
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple
from unittest.mock import Mock

from asyncguard import Cache, CacheMiddleware, Rule

from ..waiting import PATIENCE, eventually

ROWS, GROUPS = 48, 8
SPARE_ROWS = range(ROWS, ROWS + 4)  # which only a `disturb` reads and writes
FUNCTIONS = ("by_group", "by_owner")
WRITES = ("key", "tag", "result tag", "function", "cache", "refresh")
LEVELS = ("inner", "card", "shelf", "page", "wide")
_WRITE_SHARE = 0.08
_WRITE_WEIGHTS = (50, 20, 25, 3, 2, 15)
_LEVEL_WEIGHTS = (10, 20, 30, 36, 4)
_FILLERS = 130  # with them, a value is built on too many calls to list
_CALM = 500
_DEFAULT_MEMORY_TTL = 5


class Row(NamedTuple):
    id: int
    owner: int
    version: int


class StaleRead(NamedTuple):
    function: str
    row: Row
    floor: int
    invalidated_by: str
    level: str


class LoadFailed(Exception):
    pass


class History:
    """Each cache stands for a process. The seed fixes each task's choices, but not their interleaving.

    With `one_deaf`, the first cache has a memory tier and hears no invalidations, and the rest have none.
    """

    def __init__(self, url, *, seed, caches=3, writes=WRITES, one_deaf=False, ttl=0.3, **options):
        self.url, self.ttl, self.options = url, ttl, options
        self.is_calm = False  # nobody writes
        self._is_recovering = False
        self.loses_messages = False
        self.loads = Counter()
        self.counts = Counter()
        self.stale_reads = []
        own_options = [options | {"memory_bytes": 0} if one_deaf and n else options for n in range(caches)]
        self.caches = [Cache(url, **each) for each in own_options]
        for cache in self.caches:
            self._lose_messages_when_told(cache)
        if one_deaf:
            withhold_messages(self.caches[0])
        self._seed = seed
        self._random = random.Random(seed)
        self._weights = [
            weight * (kind in writes) for kind, weight in zip(WRITES, _WRITE_WEIGHTS, strict=True)
        ]
        # With memory on, other processes drop their copies one message later.
        self._immediate = [
            cache
            for cache, each in zip(self.caches, own_options, strict=True)
            if each.get("memory_bytes") == 0
        ]
        self._late = [cache for cache in self.caches[one_deaf:] if cache not in self._immediate]
        self._confirmed = {}  # floors that do not yet hold for those
        self._operations_under_way = set()
        self.versions = multiprocessing.RawArray("q", SPARE_ROWS.stop)
        self._floors = {cache: {} for cache in self.caches}
        self._functions = {cache: self._decorate(cache) for cache in self.caches}
        self._is_over = False

    @property
    def hits(self):
        loaders = [stats for cache in self.caches for stats in cache.stats().loaders.values()]
        return sum(stats.memory_hits + stats.redis_hits for stats in loaders)

    @property
    def window(self):
        """The seconds for which another process may serve a copy whose message was lost."""
        has_memory = self.options.get("memory_bytes") != 0
        return self.options.get("memory_ttl", _DEFAULT_MEMORY_TTL) if has_memory else 0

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
                closing = group.create_task(self._keep_closing_windows())
                await disturb(self)
                self._is_over = True
                closing.cancel()
        return self

    async def advance(self, operations):
        goal = self.counts["operations"] + operations
        while self.counts["operations"] < goal:  # noqa: ASYNC110
            await asyncio.sleep(0.002)

    async def turn_over(self):
        """Wait for the operations that are under way."""
        if self._operations_under_way:
            await asyncio.wait(self._operations_under_way)

    async def close_window(self):
        """Wait until the invalidations so far must have reached every memory tier, message or not."""
        confirmed, self._confirmed = self._confirmed, {}
        await self.turn_over()  # A copy's time counts from the end of its read or load.
        await asyncio.sleep(self.window)
        for cache in self._late:
            _raise_floors(self._floors[cache], confirmed)

    async def read_spare(self, cache, id):
        return await self._inner(cache, "by_group", id)

    async def write_spare(self, id):
        self.versions[id] += 1
        return await self._functions[self.caches[0]]["by_group"].invalidate(id, id % GROUPS)

    async def recover(self):
        """Wait until every cache uses Redis again, and go on a little longer."""
        self._is_recovering = True
        # A few at a time, so that only a standstill fails, and not a slow machine.
        for _ in range(10):
            goal = self.counts["confirmed"] + 5
            await eventually(
                lambda goal=goal: self.counts["confirmed"] >= goal and self.is_up, within=PATIENCE
            )
        self._is_recovering = False
        await self.advance(500)

    async def _keep_closing_windows(self):
        async with asyncio.TaskGroup() as group:
            while self._late:
                await asyncio.sleep(self.window / 10)
                group.create_task(self.close_window())

    def _lose_messages_when_told(self, cache):
        """Only messages are lost. The connection stays open, and its pings are answered."""
        channel = cache._engine.tiers.store.tier.channel
        hear = channel.hear

        def hear_or_lose(*message):
            self.counts["lost messages"] += self.loses_messages
            return () if self.loses_messages else hear(*message)

        channel.hear = hear_or_lose

    def _decorate(self, cache):
        options = {"ttl": self.ttl, "stale_while_revalidate": 5, "stale_if_error": 5, "lock_ttl": 0.3}

        @cache.cached(key="grouped:{id}:{group}", tags="group:{group}", **options)
        async def by_group(id: int, group: int) -> Row:
            return await self._load(id)

        @cache.cached(key="owned:{id}:{group}", tags="owner:{result.owner}", **options)
        async def by_owner(id: int, group: int) -> Row:
            return await self._load(id)

        return {"by_group": by_group, "by_owner": by_owner}

    async def _load(self, id):
        row = Row(id, id % GROUPS, self.versions[id])
        self.loads[id] += 1
        await asyncio.sleep(self._random.choice((0, 0, 0.001, 0.003, 0.02)))
        if id not in SPARE_ROWS and self._random.random() < 0.01:
            raise LoadFailed
        return row

    async def _work(self, cache, choices):
        while not self._is_over:
            name, id, chance = choices.choice(FUNCTIONS), choices.randrange(ROWS), choices.random()
            self._operations_under_way.add(operation := asyncio.Future())
            with suppress(LoadFailed):
                if self.is_calm:
                    await self._read(cache, name, id)
                    await asyncio.sleep(0.01)  # What a calm waits for is time, and not operations.
                elif chance < self._write_share():
                    await self._write(cache, choices.choices(WRITES, self._weights)[0], name, id)
                elif chance > 0.995:
                    await self._functions[cache][name].refresh(id, id % GROUPS)
                elif chance > 0.98:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(choices.random() / 500):
                            await self._read(cache, name, id)
                else:
                    await self._read(cache, name, id)
            self._operations_under_way.remove(operation)
            operation.set_result(None)
            self.counts["operations"] += 1
            await asyncio.sleep(0)  # A hit in memory awaits nothing.

    def _write_share(self):
        return _WRITE_SHARE

    async def _read(self, cache, name, id):
        await self._check(cache, name, id, "inner", self._inner)

    async def _inner(self, cache, name, id):
        return await self._functions[cache][name](id, id % GROUPS)

    async def _check(self, cache, name, id, level, read):
        floor, cause = self._floors[cache].get((name, id), (0, ""))
        row = await read(cache, name, id)
        assert row.id == id
        if row.version < floor:
            self.stale_reads.append(StaleRead(name, row, floor, cause, level))

    async def _write(self, cache, kind, name, id):
        function, group = self._functions[cache][name], id % GROUPS
        members = range(group, ROWS, GROUPS)
        names, ids, invalidate = {
            "key": ([name], [id], lambda: function.invalidate(id, group)),
            "tag": (["by_group"], members, lambda: cache.invalidate_tags(f"group:{group}")),
            "result tag": (["by_owner"], members, lambda: cache.invalidate_tags(f"owner:{group}")),
            "function": ([name], range(ROWS), function.clear),
            "cache": (FUNCTIONS, range(ROWS), cache.clear),
            "refresh": ([name], [id], lambda: _refresh(cache, function, id, group)),
        }[kind]
        for each in ids:
            self.versions[each] += 1
        written = {(name, each): (self.versions[each], kind) for name in names for each in ids}
        is_confirmed = await invalidate()
        self.counts["confirmed" if is_confirmed else "queued"] += 1
        for reader in [cache, *self._immediate] if is_confirmed else [cache]:
            _raise_floors(self._floors[reader], written)
        if is_confirmed:
            _raise_floors(self._confirmed, written)


class NestedHistory(History):
    """A page shows a shelf, which holds a card, which holds a row. Only rows are ever invalidated.

    A wide value holds a card and over 128 other calls.
    """

    def __init__(self, url, *, levels=LEVELS, **options):
        super().__init__(url, **options)
        self._level_weights = [
            weight * (level in levels) for level, weight in zip(LEVELS, _LEVEL_WEIGHTS, strict=True)
        ]
        self._levels = {cache: self._build_on_rows(cache) for cache in self.caches}

    @property
    def hits_by_level(self):
        hits = Counter()
        for cache in self.caches:
            for name, stats in cache.stats().loaders.items():
                for level in LEVELS[1:]:
                    hits[level] += (stats.memory_hits + stats.redis_hits) * (level in name)
        return hits

    async def read_spare(self, cache, id):
        return await self._levels[cache]["shelf"]("by_group", id)

    def _build_on_rows(self, cache):
        # They outlast the run, so expiry hides no stale value.
        options = {"ttl": 3600, "stale_if_error": 5, "lock_ttl": 0.3}

        @cache.cached(key="card:{name}:{id}", **options)
        async def card(name: str, id: int) -> Row:
            return await self._linger(await self._inner(cache, name, id))

        @cache.cached(key="shelf:{name}:{id}", **options)
        async def shelf(name: str, id: int) -> Row:
            return await self._linger(await asyncio.create_task(card(name, id)))

        @cache.cached_many(key="filler:{number}", **options)
        async def fillers(numbers: list[int]) -> dict[int, int]:
            return {number: number for number in numbers}

        @cache.cached(key="wide:{name}:{id}", **options)
        async def wide(name: str, id: int) -> Row:
            await fillers(list(range(_FILLERS)))
            return await self._linger(await card(name, id))

        async def app(scope, receive, send):
            *_, name, id = scope["path"].split("/")
            body = json.dumps(await self._linger(await shelf(name, int(id)))).encode()
            headers = [(b"content-length", b"%d" % len(body))]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": body})

        site = CacheMiddleware(app, cache=cache, rules=[Rule("/page/{name}/{id:int}", **options)])

        async def page(name, id):
            return Row(*json.loads(await get(site, f"/page/{name}/{id}")))

        return {"card": card, "shelf": shelf, "page": page, "wide": wide}

    async def _linger(self, row):
        """Leave time for an invalidation between the inner call and the outer commit."""
        await asyncio.sleep(self._random.choice((0, 0, 0, 0.001, 0.005)))
        return row

    def _write_share(self):
        # Almost any write drops a wide value, so it is stored only in a calm.
        is_busy = self._is_recovering or self.counts["operations"] // _CALM % 3 == 0
        return _WRITE_SHARE / 2 if is_busy else _WRITE_SHARE / 80

    async def _read(self, cache, name, id):
        (level,) = self._random.choices(LEVELS, self._level_weights)
        if level == "inner":
            return await super()._read(cache, name, id)
        if self._random.random() < 0.05:
            _evict_copies(cache, level)
        id = id % 2 if level == "wide" else id
        await self._check(cache, name, id, level, lambda *_: self._levels[cache][level](name, id))


def _raise_floors(floors, written):
    for entry, floor in written.items():
        floors[entry] = max(floor, floors.get(entry, floor))


def withhold_messages(cache):
    """The cache's memory tier no longer hears of other processes' invalidations."""
    channel = cache._engine.tiers.store.tier.channel
    channel._memory = Mock(wraps=channel._memory, invalidate=lambda *_, **__: None)


def _evict_copies(cache, level):
    """The level is then loaded again from the copies below it, which may be outdated."""
    memory = cache._engine.memory
    owners = {policy.variants for policy in cache._engine.living_policies() if level in policy.name}
    for key in [key for key, copy in memory.copies.items() if copy.owner in owners]:
        memory.drop(key)


async def _refresh(cache, function, *arguments):
    """Whether Redis is known to have it, as `invalidate` would tell."""
    await function.refresh(*arguments)
    stats = cache.stats()
    return stats.redis == "up" and not stats.queued


async def get(app, path):
    sent, incoming = [], asyncio.Queue()
    incoming.put_nowait({"type": "http.request"})

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "GET", "scheme": "http", "path": path, "query_string": b""}
    await app(scope | {"headers": [(b"host", b"shop")]}, incoming.get, send)
    assert sent[0]["status"] == 200
    return b"".join(message["body"] for message in sent[1:])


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
