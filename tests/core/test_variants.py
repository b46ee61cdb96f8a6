"""Releases and subclasses whose values lie side by side under one key."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from asyncguard import Cache
from tests.support import eventually
from tests.support.counts import total
from tests.support.waiting import PATIENCE


@pytest.fixture(params=["memory and redis", "redis", "cluster"])
async def worker(request):
    """Opens one more cache on the same servers."""
    url = request.getfixturevalue("cluster" if request.param == "cluster" else "redis").url
    defaults = {"redis_timeout": 10, "settle": 0} | ({"memory_bytes": 0} if request.param == "redis" else {})
    caches = []

    async def worker(**options):
        caches.append(await stack.enter_async_context(Cache(url, **defaults | options)))
        return caches[-1]

    async with AsyncExitStack() as stack:
        yield worker


class Release:
    """Reads `rows` in each of the ways that a program can."""

    def __init__(self, cache, name, rows, **options):
        self.cache, self.name, self.rows, self.loads = cache, name, rows, 0
        self.options = options = {"ttl": 60, "version": name, "tags": "rows"} | options

        async def one(id: int):
            return self.load(id)

        def blocking(id: int):
            return self.load(id)

        async def many(ids: list[int]):
            return {id: self.load(id) for id in ids}

        self.one = cache.cached(key="row:{id}", **options)(one)
        self.blocking = cache.cached(key="row:{id}", **options)(blocking)
        self.many = cache.cached_many(key="row:{id}", **options)(many)

    def load(self, id):
        self.loads += 1
        if isinstance(row := self.rows[id], Exception):
            raise row
        return f"{self.name} {row}"

    async def get(self, way, id=1):
        if way == "blocking":
            return await asyncio.to_thread(self.blocking, id)
        if way == "get_or_load":
            return await self.cache.get_or_load(f"row:{id}", lambda: self.load(id), **self.options)
        return (await self.many([id]))[id] if way == "many" else await self.one(id)

    async def comes_to(self, way, row):
        async def has_it():
            return await self.get(way) == f"{self.name} {row}"

        await eventually(has_it)


WAYS = ["one", "blocking", "many", "get_or_load"]


@pytest.mark.parametrize("way", WAYS)
async def test_releases_keep_what_they_stored_and_honour_each_others_invalidations(worker, way):
    rows = {1: 0}
    releases = [Release(await worker(), name, rows) for name in "abc"]
    for _ in range(3):
        assert [await release.get(way) for release in releases] == ["a 0", "b 0", "c 0"]
    latecomer = Release(await worker(), "b", rows)
    assert await latecomer.get(way) == "b 0"
    assert [release.loads for release in (*releases, latecomer)] == [1, 1, 1, 0]

    a, b, c = releases
    for writer, drop in [
        (a, lambda: a.one.invalidate(1)),
        (b, lambda: b.one.invalidate(1)),
        (c, lambda: c.cache.invalidate("row:1")),
        (b, lambda: b.cache.invalidate_tags("rows")),
        (a, lambda: a.one.refresh(1)),
        (c, lambda: c.one.refresh(1)),
    ]:
        rows[1] += 1
        await drop()
        assert await writer.get(way) == f"{writer.name} {rows[1]}"
        for release in releases:
            await release.comes_to(way, rows[1])


def test_releases_whose_classes_differ(redis, script):
    later = "id: int; name: str"

    def run(fields, action=""):
        source = f"""
            import os, dataclasses, asyncguard
            cache = asyncguard.Cache(os.environ["REDIS_URL"], settle=0, redis_timeout=10)

            @dataclasses.dataclass
            class Row: {fields}

            @cache.cached(ttl=60, key="row")
            def get() -> Row:
                print("load", end="")
                return Row(*Row.__annotations__)

            get()
            {action}
        """
        return script(source, url=redis.url).stdout

    outputs = [run("id: int"), run(later), run("id: int"), run(later, "get.invalidate()")]
    assert outputs == ["load", "load", "", ""]
    assert [run("id: int"), run(later)] == ["load", "load"]


async def test_a_crowd_of_two_releases_makes_one_load_for_each(worker):
    caches, loads, both = [await worker() for _ in range(4)], [], asyncio.Event()

    def release(cache, version):
        @cache.cached(ttl=60, key="row", version=version)
        async def get():
            loads.append(version)
            await both.wait()
            return version

        return get

    calls = asyncio.gather(*[get() for get in map(release, caches, "abab") for _ in range(5)])
    await eventually(lambda: loads)
    both.set()
    assert "".join(await calls) == "aaaaabbbbb" * 2
    assert sorted(loads) == ["a", "b"]


async def test_a_load_aside_that_is_invalidated_meanwhile_is_not_stored(worker):
    rows, has_read, go_on = {1: 0}, asyncio.Event(), asyncio.Event()
    old = Release(await worker(), "a", rows)

    @(await worker()).cached(ttl=60, key="row:{id}", version="b")
    async def new(id: int):
        row = rows[id]
        has_read.set()
        await go_on.wait()
        return row

    await old.one(1)
    call = asyncio.create_task(new(1))
    await has_read.wait()
    rows[1] = 1
    await old.one.invalidate(1)
    go_on.set()
    assert await call == 0

    async def is_new():
        return await new(1) == 1

    await eventually(is_new)


async def test_what_is_loaded_aside_while_a_write_settles_ends_with_it(worker):
    a, b = [Release(await worker(settle=5), name, {1: 0}) for name in "ab"]
    await a.one.invalidate(1)
    await a.one(1)
    await b.one(1)
    assert 0 < (await b.one.inspect(1)).life_left <= 5


def tables(cache, rows, **options):
    class Table:
        @cache.cached(ttl=60, key="row:{id}", ignore="self", **options)
        async def get(self, id: int) -> str | None:
            return await self.load(id)

        @cache.cached_many(ttl=60, key="row:{id}", ignore="self", **options)
        async def many(self, ids: list[int]):
            return {id: await self.load(id) for id in ids}

    class Users(Table):
        async def load(self, id):
            return f"user {rows[id]}"

    class Orders(Table):
        async def load(self, id):
            return f"order of {await Users().get(id)}"

    return Users(), Orders()


@pytest.mark.parametrize("is_batch", [False, True])
async def test_one_variant_may_be_built_on_another(cache, is_batch):
    rows = {1: "Ann", 2: "Bob"}
    users, orders = tables(cache, rows)

    @cache.cached(ttl=60)
    async def card(id: int):
        return (await orders.many([id, 2]))[id] if is_batch else await orders.get(id)

    async with asyncio.timeout(10):
        assert await card(1) == "order of user Ann"
        loads = total(cache, "loads")
        assert (await users.get(1), await orders.get(1)) == ("user Ann", "order of user Ann")
        assert await users.many([1]) == {1: "user Ann"}
        assert total(cache, "loads") == loads
        rows[1] = "Eve"
        await users.get.invalidate(1)
        assert await card(1) == "order of user Eve"


async def test_a_refresh_drops_the_other_variants(cache):
    rows = {1: "Ann"}
    users, orders = tables(cache, rows)
    for name, first, second in [("Bob", users, orders), ("Eve", orders, users)]:
        await first.get(1), await second.get(1)
        rows[1] = name
        await users.get.refresh(1)
        assert (await orders.get(1), await users.get(1)) == (f"order of user {name}", f"user {name}")


async def test_a_filter_guards_every_variant(worker):
    cache, rows = await worker(), {1: "Ann"}
    ids = cache.bloom("ids", capacity=100, source=lambda: list(rows))
    await ids.rebuild()
    users, orders = tables(cache, rows, bloom=ids)
    assert (await users.get(1), await orders.get(1)) == ("user Ann", "order of user Ann")
    assert (await users.get(2), await orders.get(2), await orders.many([2])) == (None, None, {})
    rows[2] = "Bob"
    await users.get.invalidate(2)
    assert await orders.get(2) == "order of user Bob"


async def test_variants_stay_apart_with_redis_away(own_redis):
    async with Cache(own_redis.url) as cache:
        rows = {1: "Ann"}
        users, orders = tables(cache, rows)
        await orders.get(1)
        own_redis.kill()
        rows[1] = "Bob"
        assert not await users.get.invalidate(1)
        for _ in range(2):
            assert (await users.get(1), await orders.get(1)) == ("user Bob", "order of user Bob")


@pytest.mark.parametrize("way", WAYS)
async def test_each_release_hides_an_error_with_its_own_value(worker, way):
    rows = {1: 0}
    a, b = [Release(await worker(), name, rows, ttl=0.05, stale_if_error=60) for name in "ab"]
    await a.get(way), await b.get(way)
    rows[1] = OSError()
    await asyncio.sleep(0.06)
    assert (await b.get(way), await a.get(way)) == ("b 0", "a 0")
    assert (a.loads, b.loads) == (2, 2)


async def test_a_stale_value_aside_is_reloaded_there(worker):
    rows = {1: 0}
    a = Release(await worker(), "a", rows)
    b = Release(await worker(), "b", rows, ttl=0.05, stale_while_revalidate=60)
    await a.one(1), await b.one(1)
    rows[1] = 1
    await b.comes_to("one", 1)
    assert (await a.one(1), a.loads) == ("a 0", 1)


@pytest.mark.parametrize("way", WAYS)
async def test_a_shorter_ttl_applies_to_what_is_stored_already(worker, way):
    rows = {1: 0}
    await Release(await worker(), "a", rows, ttl=86400).get(way)
    rows[1] = 1
    assert await Release(await worker(), "a", rows, ttl=600).get(way) == "a 0"
    await Release(await worker(), "a", rows, ttl=0.05).comes_to(way, 1)


async def test_a_stale_window_that_was_removed_hides_no_error(worker):
    rows = {1: 0}
    await Release(await worker(), "a", rows, ttl=0.02, stale_if_error=600).one(1)
    rows[1] = OSError("down")
    await asyncio.sleep(0.03)
    with pytest.raises(OSError, match="down"):
        await Release(await worker(), "a", rows, ttl=0.02).one(1)


async def test_a_shorter_null_ttl_applies_to_what_is_stored_already(worker):
    old, new = await worker(), await worker()
    await old.get_or_load("row", lambda: None, ttl=600)
    await asyncio.sleep(0.03)
    assert await new.get_or_load("row", lambda: 1, ttl=600, null_ttl=0.02) == 1


async def test_two_releases_keep_their_own_values_warm(worker):
    rows = {1: 0}
    releases = [Release(await worker(), name, rows) for name in "ab"]
    for release in releases:
        release.one.keep_warm(1, every=0.1)

    async def are_reloaded():
        values = [(await release.one.inspect(1)).value for release in releases]
        return values == [f"a {rows[1]}", f"b {rows[1]}"]

    for rows[1] in range(3):
        await eventually(are_reloaded, within=PATIENCE)


async def test_a_variant_that_nobody_keeps_warm_expires(cache):
    rows = {1: 0}

    @cache.cached(ttl=0.05, key="row:{id}")
    async def get(id):
        return rows[1]

    get.keep_warm(1, every=60)
    await eventually(lambda: total(cache, "loads"))
    await get(1), await get("1")
    rows[1] = 1
    await asyncio.sleep(0.06)
    assert await get("1") == 1


async def test_inspect_describes_the_callers_own_release(worker):
    a, b, c = [Release(await worker(), name, {1: 0}) for name in "abc"]
    await a.one(1), await b.one(1)
    infos = [await release.one.inspect(1) for release in (a, b, c)]
    assert [info.state for info in infos] == ["fresh", "fresh", "unreadable"]
    assert [info.value for info in infos[:2]] == ["a 0", "b 0"]


@pytest.mark.parametrize("way", WAYS)
async def test_verify_checks_an_entry_aside(redis, way):
    rows = {1: 0}
    async with Cache(redis.url) as old, Cache(redis.url, verify=1, settle=0) as new:
        await Release(old, "a", rows).get(way)
        b = Release(new, "b", rows)
        await b.get(way), await b.get(way)
        assert (b.loads, total(new, "mismatches")) == (2, 0)
        rows[1] = 1
        assert await b.get(way) == "b 0"
        await eventually(lambda: total(new, "mismatches") == 1)
