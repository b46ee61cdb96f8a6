import asyncio
import time
from contextvars import ContextVar

import pytest

from asyncguard import Cache
from tests.support import eventually
from tests.support.subjects import Refused, Subject, promptly, serves, stats

BRIEF = 0.05


def brief_if_old(value):
    return BRIEF if value == "old" else 60


async def expired(get):
    assert await get(1) == "old"
    await asyncio.sleep(BRIEF)
    return get


async def test_ttl_may_depend_on_the_value(subject, db):
    get = await expired(subject.one(ttl=brief_if_old))
    db.value = "new"
    assert await get(1) == await get(1) == "new"
    assert len(db.calls) == 2
    assert 50 < (await get.inspect(1)).life_left <= 60


async def test_a_stale_value_is_served_while_one_reload_runs(subject, db):
    get = await expired(subject.one(ttl=brief_if_old, stale_while_revalidate=60))
    db.value, hold = "new", db.hold()
    first = asyncio.create_task(get(1))
    await hold.entered()
    assert await promptly(asyncio.gather(*[get(1) for _ in range(5)])) == ["old"] * 5
    hold.release()
    await first
    await serves(get, 1, "new")
    assert len(db.calls) == 2


async def test_not_even_the_first_stale_caller_of_an_async_function_waits(simple, cache, db):
    get = await expired(simple.one(ttl=BRIEF, stale_while_revalidate=60))
    db.hold()
    assert await promptly(get(1)) == "old"
    assert stats(cache).stale == 1


async def test_nothing_is_served_past_its_stale_windows(simple, db):
    get = await expired(simple.one(ttl=BRIEF, stale_while_revalidate=BRIEF, stale_if_error=BRIEF))
    await asyncio.sleep(BRIEF)
    db.error = OSError("down")
    with pytest.raises(OSError, match="down"):
        await get(1)


class Session:
    name, is_closed = "main", False


@pytest.mark.parametrize("options", [{"key": "row", "ignore": "session"}, {"key": "row:{session.name}"}])
async def test_a_session_is_never_used_after_its_call_has_returned(cache, db, options):
    used_when_closed = []

    @cache.cached(ttl=brief_if_old, stale_while_revalidate=60, **options)
    async def get(session):
        value = await db.load(1)
        used_when_closed.append(session.is_closed)
        return value

    async def request(_=None):
        session = Session()
        try:
            return await get(session)
        finally:
            session.is_closed = True

    await expired(request)
    db.value, hold = "new", db.hold()
    first = asyncio.create_task(request())
    await hold.entered()
    assert await promptly(request()) == "old"
    hold.release()
    assert await first == "new"
    assert used_when_closed == [False, False]


async def test_a_caller_may_change_its_argument_after_a_stale_hit(cache):
    @cache.cached(ttl=BRIEF, stale_while_revalidate=60)
    async def total(numbers: list[int]):
        return sum(numbers)

    numbers = [1, 2]
    await total(numbers)
    await asyncio.sleep(BRIEF)
    await total(numbers)
    numbers.append(100)
    await asyncio.sleep(0.01)
    assert await total([1, 2]) == 3


async def test_a_background_reload_keeps_its_callers_partition():
    tenant, loaded_for = ContextVar("tenant"), []
    async with Cache(partition=tenant.get) as cache:

        @cache.cached(ttl=BRIEF, stale_while_revalidate=60)
        async def get():
            loaded_for.append(tenant.get())

            return 1

        tenant.set("ann")
        await get()
        await asyncio.sleep(BRIEF)
        await get()
        tenant.set("bob")
        await eventually(lambda: loaded_for == ["ann", "ann"])


async def test_a_4xx_in_the_background_reaches_a_later_caller(simple, db):
    get = await expired(simple.one(ttl=BRIEF, stale_while_revalidate=60))
    db.error = Refused()
    with pytest.raises(Refused):
        await serves(get, 1, "never")


async def test_each_hidden_error_is_logged_and_counted(subject, cache, db, caplog):
    get = await expired(subject.one(ttl=BRIEF, stale_if_error=60))
    db.error = OSError("down")
    assert await get(1) == "old"
    assert stats(cache).hidden_errors == 1
    assert [record.exc_info[1] for record in caplog.records if record.exc_info] == [db.error]


@pytest.mark.parametrize("window", ["stale_if_error", "stale_while_revalidate"])
async def test_a_database_that_is_down_gets_about_one_try_a_second(redis, db, caplog, window):
    """Two caches on Redis, one of them with no memory tier, and one cache on its own."""
    alone = type(db)()
    caches = [Cache(redis.url), Cache(redis.url, memory_bytes=0), Cache()]
    functions = [
        Subject(cache, database).one(ttl=brief_if_old, **{window: 60})
        for cache, database in zip(caches, (db, db, alone), strict=True)
    ]

    async def read_until(get, end):
        while time.monotonic() < end:
            assert await get(1) == "old"
            await asyncio.sleep(0.01)

    async with caches[0], caches[1], caches[2]:
        await asyncio.gather(expired(functions[0]), expired(functions[2]))
        for database in (db, alone):
            database.error, database.calls = OSError("down"), []
        end = time.monotonic() + 2.6
        await asyncio.gather(*[read_until(get, end) for get in functions * 5])
        tries = len(db.calls) + len(alone.calls)
        await eventually(lambda: sum(stats(cache).hidden_errors for cache in caches) == tries)
        assert 2 <= len(db.calls) <= 3
        assert 2 <= len(alone.calls) <= 3
        assert sum("older value is served" in record.message for record in caplog.records) == tries
        db.error, db.value = None, "new"
        await serves(functions[1], 1, "new")


async def test_a_4xx_is_not_hidden(simple, db):
    get = await expired(simple.one(ttl=BRIEF, stale_if_error=60))
    db.error = Refused()
    with pytest.raises(Refused):
        await get(1)


@pytest.mark.parametrize("way", ["key", "tag"])
@pytest.mark.parametrize("when", ["before the load", "during the load", "after a hidden error"])
async def test_an_invalidated_value_is_never_served_stale(simple, cache, db, way, when):
    get = await expired(simple.one(ttl=BRIEF, stale_if_error=60, tags="rows"))
    db.error = OSError("down")
    calls = []
    if when == "during the load":
        hold = db.hold()
        calls.append(asyncio.create_task(get(1)))
        await hold.entered()
    elif when == "after a hidden error":
        assert await get(1) == "old"
    await (get.invalidate(1) if way == "key" else cache.invalidate_tags("rows"))
    db.release_all()
    assert set(map(repr, await asyncio.gather(*calls, get(1), return_exceptions=True))) == {repr(db.error)}


async def test_an_invalidated_value_is_not_served_while_it_is_revalidated(simple, db):
    get = await expired(simple.one(ttl=BRIEF, stale_while_revalidate=60))
    hold = db.hold()
    await get(1)
    await hold.entered()
    db.value = "new"
    await get.invalidate(1)
    assert await promptly(get(1)) == "new"
