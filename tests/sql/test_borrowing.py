"""Waiters never starve their leader, and no background load uses a session that it did not open."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest
from sqlalchemy import AsyncAdaptedQueuePool, NullPool, event, select
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session
from sqlalchemy.util import await_only

from asyncguard._core.limits.throttle import SHORTEST_WASTE
from tests.http.support import expiry
from tests.sql import roles
from tests.sql.roles import (
    PROMOTE_SQL,
    User,
    afresh,
    apart,
    loads,
    on,
    pool_of,
)
from tests.support import eventually
from tests.support.waiting import PATIENCE

database, engine, sync_engine, role_of = roles.database, roles.engine, roles.sync_engine, roles.role_of


def single(cache, **options):
    @cache.cached(key="role:{id}", ttl=60, ignore="session", **options)
    async def role(session, id):
        return (await session.get(User, 1)).role

    return role


def batch(cache, **options):
    @cache.cached_many(key="role:{id}", ttl=60, ignore="session", **options)
    async def roles_of(session, ids):
        return dict.fromkeys(ids, (await session.get(User, 1)).role)

    async def role(session, id):
        return (await roles_of(session, [id, -id]))[id]

    return role


@on("asyncpg")
@pytest.mark.parametrize("make", [single, batch])
@pytest.mark.parametrize("waits_for", ["the flight", "a slot"])
async def test_fifteen_waiters_hold_the_pool(cache, database, make, waits_for):
    engine = create_async_engine(database.url, pool_timeout=PATIENCE)
    getter = make(cache, max_loads=1)
    holding, begin = asyncio.Barrier(16), asyncio.Event()

    async def holder(session, id):
        await session.execute(select(1))
        await holding.wait()
        await begin.wait()
        return await getter(session, 1 if waits_for == "the flight" else id)

    holders = asyncio.gather(*(afresh(engine, holder, id) for id in range(2, 17)))
    await holding.wait()
    leader = asyncio.create_task(afresh(engine, getter, 1))
    await eventually(lambda: engine.pool._pool._queue._getters, within=PATIENCE)
    begin.set()
    assert (await holders, await leader) == (["guest"] * 15, "guest")
    await engine.dispose()


@on("psycopg2")
def test_blocking_waiters_hold_the_pool(on_redis, sync_engine):
    holding, is_loading = threading.Barrier(4), threading.Event()

    @on_redis().cached(key="role", ttl=60, ignore="session")
    def role(session):
        is_loading.set()
        return session.get(User, 1).role

    def request(is_leader):
        with Session(sync_engine) as session:
            if not is_leader:
                session.execute(select(1))
            holding.wait()
            assert is_leader or is_loading.wait(PATIENCE)
            return role(session)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(request, [False, False, False, True])) == ["guest"] * 4


@pytest.mark.parametrize("pool", [{"poolclass": NullPool}, pool_of(10, AsyncAdaptedQueuePool)])
async def test_a_leader_that_is_slow_to_connect_is_waited_for(cache, database, role_of, pool):
    engine = create_async_engine(database.url, **pool)
    async with AsyncSession(engine) as session:
        await session.execute(select(1))
        event.listen(engine.sync_engine, "connect", lambda *_: await_only(asyncio.sleep(0.25)))
        leader = asyncio.create_task(afresh(engine, role_of, 1))
        await eventually(lambda: loads(cache))
        assert (await role_of(session, 1), await leader, loads(cache)) == ("guest", "guest", 1)
    await engine.dispose()


async def test_so_is_a_slow_leader_that_has_its_connection_from_a_full_pool(cache, engine):
    holding = asyncio.Barrier(3)

    @cache.cached(key="role", ttl=60, ignore="session")
    async def role(session):
        await asyncio.sleep(0.25)
        return await reading(session)

    async def request(session):
        await session.execute(select(1))
        await holding.wait()
        return await role(session)

    assert await asyncio.gather(*(afresh(engine, request) for _ in range(3))) == ["guest"] * 3
    assert loads(cache) == 1


async def reading(source):
    return await source.scalar(select(User.role))


async def hiding_errors(source):
    try:
        return await reading(source)
    except Exception:
        return "unknown"


async def from_the_identity_map(source):
    return (await source.get(User, 1)).role


@pytest.mark.parametrize("window", ["stale_while_revalidate", "stale_if_error"])
@pytest.mark.parametrize(
    ("kind", "read", "has_loaded_here"),
    [
        ("session", reading, True),
        ("session", reading, False),
        ("session", hiding_errors, False),
        ("session", from_the_identity_map, False),
        ("connection", reading, False),
        ("transaction", reading, False),
    ],
)
async def test_a_borrowed_session_is_never_used_in_the_background(
    on_redis, engine, window, kind, read, has_loaded_here
):
    current, tasks, is_warm = ContextVar("session"), [], False

    async def role():
        if (found := await read(current.get())) == "guest":
            tasks.append(asyncio.current_task())
        return found

    async def request(getter):
        opened = {
            "session": lambda: AsyncSession(engine),
            "connection": engine.connect,
            "transaction": engine.begin,
        }
        async with opened[kind]() as source:
            current.set(source)
            if is_warm and read is from_the_identity_map:
                source.info["held"] = await source.get(User, 1)
            return await getter()

    event.listen(engine.sync_engine, "begin", lambda _: began.append(asyncio.current_task()))
    began = []
    async with on_redis() as one, on_redis() as other:
        first, second = (each.cached(key="role", ttl=0.1, **{window: 60})(role) for each in (one, other))
        await request(first)
        await expiry()
        is_warm = True
        while len(tasks) < 2:
            assert await request(first if has_loaded_here else second) == "guest"
    assert {*tasks, *began} == {asyncio.current_task()}


async def test_nor_after_a_load_has_outlasted_its_caller(cache, engine):
    current, tasks, patience = ContextVar("session"), [], asyncio.timeout(None)

    @cache.cached(ttl=60)
    async def role():
        if not tasks:
            tasks.append(None)
            patience.reschedule(asyncio.get_running_loop().time() + 2 * SHORTEST_WASTE)
            await asyncio.Event().wait()  # before it has shown that it borrows
        found = await reading(current.get())
        tasks.append(asyncio.current_task())
        return found

    async with AsyncSession(engine) as session:
        current.set(session)
        with pytest.raises(TimeoutError):
            async with patience:
                await role()
        assert await role() == "guest"
    assert tasks == [None, asyncio.current_task()]


async def test_a_session_that_the_loader_leaves_open_is_its_callers(cache, engine):
    scoped = async_scoped_session(async_sessionmaker(engine), asyncio.current_task)

    @cache.cached(ttl=0.1, stale_while_revalidate=60)
    async def role():
        return await reading(scoped)

    for _ in range(2):
        assert await role() == "guest"
        await scoped.remove()
        await expiry()
    assert (loads(cache), scoped.registry.registry) == (2, {})


async def test_a_loader_with_its_own_session_still_reloads_in_the_background(
    cache, database, engine, role_of, clock
):
    may_go_on = asyncio.Event()

    @cache.cached(ttl=20, stale_while_revalidate=60)
    async def role():
        await may_go_on.wait()
        async with AsyncSession(engine) as session:
            await role_of(session, 2)
            return await reading(session)

    may_go_on.set()
    await role()
    may_go_on.clear()
    database.execute(PROMOTE_SQL)
    clock.skip(20)
    async with AsyncSession(engine) as session:
        assert await role() == "guest"
        session.add(User(id=3, role="new"))  # which is nothing to the reload
        may_go_on.set()

        async def is_reloaded():
            return (await role.inspect()).age < 20

        await eventually(lambda: apart(is_reloaded()))
    assert await role() == "admin"


@pytest.mark.parametrize("job", ["keep_warm", "refresh_from"])
async def test_a_job_is_refused_a_borrowed_session(cache, redis, engine, caplog, job):
    async with AsyncSession(engine) as session:

        @cache.cached(key="role:{id}", ttl=60)
        async def role(id: int):
            return await reading(session)

        running = role.keep_warm(1, every=60) if job == "keep_warm" else role.refresh_from("changes")

        def is_refused():
            redis.client.xadd("changes", {"id": 1})
            return "role cannot load in the background" in caplog.text

        await eventually(is_refused)
        running.cancel()
        assert not session.in_transaction()


async def test_a_job_may_reuse_a_session_that_it_has_opened(cache, engine):
    scoped, seen = async_scoped_session(async_sessionmaker(engine), lambda: "one scope"), []

    @cache.cached(ttl=60)
    async def role():
        async with scoped() as session:
            found = await reading(session)
        seen.append(found)

    job = role.keep_warm(every=0.1)
    await eventually(lambda: len(seen) > 1)
    job.cancel()
    assert set(seen) == {"guest"}
