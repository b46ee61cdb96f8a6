"""A batch's plain misses share a claim and a commit. Whatever befalls one of them, it fares as if alone."""

import asyncio

import pytest
from redis import Redis

from asyncguard import Cache
from asyncguard._core.bundle import BUNDLE_SIZE
from tests.support import eventually
from tests.support.counts import waiting
from tests.support.subjects import Subject, promptly

IDS = list(range(2 * BUNDLE_SIZE + 10))
ODD_ONE = BUNDLE_SIZE + 5


@pytest.fixture(params=["redis", "cluster"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
async def here(server, db):
    async with Cache(server.url, settle=0) as cache:
        yield Subject(cache, db)


@pytest.fixture
async def there(server, db):
    async with Cache(server.url, settle=0, memory_bytes=0) as cache:
        yield Subject(cache, db)


async def held(db, call):
    hold = db.hold()
    task = asyncio.create_task(call)
    await hold.entered()
    return hold, task


def totals(cache):
    [stats] = [each for each in cache.stats().loaders.values() if each.loads]
    return stats


async def test_a_cold_id_costs_three_commands_and_leaves_only_its_entry(redis, db):
    async with Cache(redis.url) as cache:
        many = Subject(cache, db).many()
        await many([-1])
        before = redis.commands()
        assert await many([*IDS, -2]) == dict.fromkeys(IDS, "old")
        assert (redis.commands() - before).total() < 3 * len(IDS) + 60
        stats = totals(cache)
        assert (stats.loads, stats.loads_ended, stats.absent) == (len(IDS) + 2, len(IDS) + 2, 2)
    with Redis.from_url(redis.url) as client:
        assert not client.keys("*lock:*") + client.keys("*fence:*")
        assert 50 < client.ttl(f"asyncguard:row:{ODD_ONE}") <= 60


@pytest.mark.parametrize("odd", [1, 2**70, "\ud800", (1, 2), {3}, bytearray(b"x")], ids=ascii)
@pytest.mark.parametrize("place", ["item", "key"])
async def test_one_odd_row_among_flat_ones_keeps_its_types(redis, odd, place):
    row = {odd: 1} if place == "key" and odd.__hash__ else {"item": odd}
    table, loads = {id: {"id": id} for id in range(10)} | {5: row}, []
    async with Cache(redis.url, memory_bytes=0) as cache:

        @cache.cached_many(ttl=60, key="row:{id}")
        async def many(ids: list[int]):
            loads.extend(ids)
            return table

        assert ascii(await many(table)) == ascii(await many(table)) == ascii(table)
    assert loads == list(table)


async def test_cold_ids_that_repeat_far_apart_are_loaded_once(redis):
    ids, loads = [*range(1000), *range(500)], []
    async with Cache(redis.url) as cache:

        @cache.cached_many(ttl=60, key="row:{id}")
        async def many(ids: list[int]):
            loads.extend(ids)
            return {id: -id for id in ids}

        assert await many(ids) == {id: -id for id in ids}
    assert loads == list(range(1000))


async def test_ids_that_have_expired_are_as_cheap_as_cold_ones(redis, db):
    async with Cache(redis.url) as cache:
        many = Subject(cache, db).many(ttl=0.2)
        await many(IDS)
        await asyncio.sleep(0.3)
        db.value, before = "new", redis.commands()
        assert await many(IDS) == dict.fromkeys(IDS, "new")
        assert (redis.commands() - before).total() < 3 * len(IDS) + 60


async def test_an_error_reaches_those_who_wait_for_any_id_and_frees_them_all(here, there, db):
    error = db.error = ValueError()
    hold, batch = await held(db, here.many(lock_ttl=60)(IDS))
    waiter = asyncio.create_task(here.one(lock_ttl=60)(ODD_ONE))
    await waiting(here.cache, 1)
    db.error = None
    hold.release()
    errors = await asyncio.gather(batch, waiter, return_exceptions=True)
    assert list(map(repr, errors)) == [repr(error)] * 2
    assert len(await promptly(there.many(lock_ttl=60)(IDS))) == len(IDS)


async def test_callers_here_and_elsewhere_wait_for_the_one_load(here, there, db):
    hold, batch = await held(db, here.many()(IDS))
    others = asyncio.gather(here.one()(ODD_ONE), there.one()(ODD_ONE + 1), there.many()(IDS[-3:]))
    await waiting(here.cache, 1)
    await waiting(there.cache, 1 + 3)
    hold.release()
    assert await promptly(others) == ["old", "old", dict.fromkeys(IDS[-3:], "old")]
    assert await batch == await there.many()(IDS)
    assert db.calls == [IDS]
    assert totals(here.cache).loads == totals(here.cache).loads_ended == len(IDS)


@pytest.mark.parametrize("by", ["key", "tag", "clear"])
@pytest.mark.parametrize("where", ["here", "there"])
async def test_what_is_invalidated_during_the_load_is_not_stored(here, there, db, by, where):
    many, theirs = here.many(tags="row:{id}"), there.many(tags="row:{id}")
    hold, batch = await held(db, many(IDS))
    db.value = "new"
    cache, function = (here.cache, many) if where == "here" else (there.cache, theirs)
    if by == "key":
        await function.invalidate(ODD_ONE)
    else:
        await (cache.invalidate_tags(f"row:{ODD_ONE}") if by == "tag" else function.clear())
    hold.release()
    assert await batch == dict.fromkeys(IDS, "old")
    expected = {id: "new" if by == "clear" or id == ODD_ONE else "old" for id in IDS}
    assert await many(IDS) == await theirs(IDS) == expected


@pytest.mark.parametrize("by", ["key", "tag"])
async def test_a_caller_does_not_wait_for_an_id_that_is_invalidated(here, db, by):
    one = here.one(tags="row:{id}", lock_ttl=60)
    hold, batch = await held(db, here.many(tags="row:{id}", lock_ttl=60)(IDS))
    db.value = "new"
    await (one.invalidate(ODD_ONE) if by == "key" else here.cache.invalidate_tags(f"row:{ODD_ONE}"))
    assert await promptly(one(ODD_ONE)) == "new"
    hold.release()
    await batch
    assert await one(ODD_ONE) == "new"


async def test_nothing_is_stored_of_a_watched_database_that_was_replaced_during_the_load(redis, db):
    async with Cache(redis.url, memory_bytes=0) as cache:
        many, origin = Subject(cache, db).many(), cache._engine.origin
        origin.note("watch", "former")
        hold, batch = await held(db, many(IDS))
        origin.note("watch", "restored")
        db.value = "new"
        hold.release()
        await batch
        assert await many(IDS) == dict.fromkeys(IDS, "new")


async def test_a_load_that_outlasts_lock_ttl_keeps_its_locks(here, there, db):
    hold, batch = await held(db, here.many(lock_ttl=1.5, version=1)(IDS[:20]))
    other = asyncio.create_task(there.one(lock_ttl=1.5, version=1)(10))
    await asyncio.wait([other], timeout=2)  # Redis's own clock must run out
    hold.release()
    assert (await other, len(await batch)) == ("old", 20)
    assert db.calls == [IDS[:20]]


async def test_a_cancelled_batch_frees_every_id(here, there, db):
    _, batch = await held(db, here.many(lock_ttl=60)(IDS))
    waiter = asyncio.create_task(here.one(lock_ttl=60)(ODD_ONE))
    await waiting(here.cache, 1)
    batch.cancel()
    assert await promptly(waiter) == "old"
    assert len(await promptly(there.many(lock_ttl=60)(IDS))) == len(IDS)


async def test_an_id_that_settles_is_kept_only_until_then(server, db, clock):
    async with Cache(server.url, settle=20) as other, Cache(server.url, settle=20) as cache:
        await Subject(other, db).many().invalidate(5)
        many = Subject(cache, db).many()
        await many(IDS[:10])
        db.value = "new"
        clock.skip(20)
        rows = await many(IDS[:10])
        assert [id for id in rows if rows[id] == "new"] == [5]


async def test_a_row_that_cannot_be_stored_spares_the_others(here):
    calls = []

    @here.cache.cached_many(key="row:{id}", ttl=lambda row: 0 if row == 4 else 60)
    async def get(ids: list[int]):
        calls.append(ids)
        return {id: print if id == 2 else id for id in ids}

    assert await get(IDS[:6]) == await get(IDS[:6]) == {0: 0, 1: 1, 2: print, 3: 3, 4: 4, 5: 5}
    assert calls == [IDS[:6], [2, 4]]


async def test_each_row_goes_with_what_the_loader_read_and_takes_along_what_is_built_on_it(here, db):
    inner = here.one()

    @here.cache.cached_many(key="outer:{id}", ttl=60)
    async def outer(ids: list[int]):
        return dict.fromkeys(ids, await inner(1000))

    many = here.many()

    @here.cache.cached(key="page", ttl=60)
    async def page():
        return (await many(IDS[:10]))[5]

    assert (await page(), await outer(IDS[:10])) == ("old", dict.fromkeys(IDS[:10], "old"))
    db.value = "new"
    await many.invalidate([5, 1000])
    assert (await page(), await outer(IDS[:10])) == ("new", dict.fromkeys(IDS[:10], "new"))


async def test_a_batch_is_answered_if_redis_dies_during_its_load(own_redis, db):
    async with Cache(own_redis.url) as cache:
        many = Subject(cache, db).many()
        hold, batch = await held(db, many(IDS))
        own_redis.kill()
        await eventually(lambda: cache.stats().redis == "away")
        hold.release()
        assert await batch == await many(IDS) == dict.fromkeys(IDS, "old")
        assert totals(cache).unstored == {"Redis away or full": len(IDS)}
        assert len(await many([1000, 1001, 1002])) == 3
        assert len(db.calls) == 2


@pytest.mark.parametrize("twin", [True, 1.0])
async def test_an_id_that_a_dict_takes_for_another_is_not_stored_as_absent(redis, twin):
    async with Cache(redis.url) as cache:

        @cache.cached_many(ttl=60, key="row:{id}")
        async def many(ids):
            return dict.fromkeys(ids, "row")

        assert await many([1, twin]) == {1: "row"}
        assert await many([twin]) == {twin: "row"}
