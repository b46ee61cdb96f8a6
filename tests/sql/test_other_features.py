"""Transactions together with `verify`, background loads, pages, and each way to write a loader."""

import asyncio
import functools
import sqlite3

import asyncpg
import httpx
import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session
from starlette.responses import PlainTextResponse

from asyncguard import Cache, CacheMiddleware, Rule
from asyncguard._http.visit import Visit
from asyncguard._verify.verdict import IN_GRACE
from tests.http.support import expiry
from tests.support import eventually


@pytest.fixture
def connection():
    connection = sqlite3.connect(":memory:")
    connection.executescript("CREATE TABLE users (role text); INSERT INTO users VALUES ('guest')")
    yield connection
    connection.close()


def role_in(connection):
    return connection.execute("SELECT role FROM users").fetchone()[0]


def promote(connection):
    connection.execute("UPDATE users SET role = 'admin'")


class Users:
    def __init__(self, connection):
        self.connection = connection

    def role(self, id=1):
        return role_in(self.connection)

    __call__ = role


LOADERS = {
    "partial of a method": lambda connection: functools.partial(Users(connection).role, 1),
    "partial of a closure": lambda connection: functools.partial(lambda id: role_in(connection), 1),
    "default": lambda connection: lambda held=connection: role_in(held),
    "keyword default": lambda connection: lambda *, held=connection: role_in(held),
    "callable object": Users,
}


@pytest.mark.parametrize("way", LOADERS)
def test_a_connection_is_found_however_the_loader_holds_it(connection, way):
    role = functools.partial(Cache().sync.get_or_load, "role", LOADERS[way](connection), ttl=60)
    for _ in range(2):  # on a miss, and on a hit
        promote(connection)
        assert role() == "admin"
        connection.rollback()
        assert role() == "guest"


@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize("way", ["get_or_load", "wrapped"])
async def test_verify_does_not_compare_with_what_is_not_committed(connection, way, is_async):
    cache = Cache(verify=1)

    async def load_async(connection):
        return role_in(connection)

    load = load_async if is_async else role_in
    if way == "wrapped":
        cached = cache.cached(key="role", ttl=60, ignore="connection")(
            functools.wraps(load)(functools.partial(load))
        )
        call = functools.partial(cached, connection)
    else:
        get_or_load = (cache if is_async else cache.sync).get_or_load
        call = functools.partial(get_or_load, "role", functools.partial(load, connection), ttl=60)

    async def role():
        return await call() if is_async else call()

    assert await role() == "guest"
    in_grace = set(IN_GRACE)
    promote(connection)
    assert await role() == "admin"
    assert set(IN_GRACE) <= in_grace


async def test_the_session_of_a_background_reload_is_nothing_to_the_load_that_set_it_off():
    cache, engine = Cache(), create_engine("sqlite://")
    is_open, may_close, may_end = asyncio.Event(), asyncio.Event(), asyncio.Event()

    @cache.cached(ttl=0.1, stale_while_revalidate=60)
    async def inner():
        with Session(engine):
            is_open.set()
            await may_close.wait()
        return 1

    @cache.cached(ttl=0.1, stale_while_revalidate=60, track=False)
    async def outer():
        value = await inner()
        await is_open.wait()
        await may_end.wait()
        return value

    may_close.set()
    await inner()
    is_open.clear(), may_close.clear(), may_end.set()
    await expiry()
    await outer()  # which ends while the reload has its session open
    may_close.set(), may_end.clear()
    await expiry()
    try:
        assert await asyncio.wait_for(outer(), 2) == 1  # at once, as it reloads in the background
    finally:
        may_end.set()
        await eventually(lambda: not any(each.running for each in cache.stats().loaders.values()))
        engine.dispose()


async def test_a_page_is_answered_from_memory_inside_a_session_until_that_writes(monkeypatch):
    cache, engine = Cache(), create_engine("sqlite://")
    site = CacheMiddleware(PlainTextResponse("page"), cache, [Rule("/", ttl=60)])

    async def status(method="GET"):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(site), base_url="http://test") as client:
            return (await client.request(method, "/")).headers["cache-status"]

    await status()
    monkeypatch.delattr(Visit, "serve")  # the slow way
    with Session(engine) as session:
        session.execute(text("SELECT 1"))
        assert [await status(), await status("HEAD")] == ["asyncguard; hit"] * 2
        session.execute(text("CREATE TABLE users (id integer)"))
        session.execute(text("INSERT INTO users VALUES (1)"))
        assert "bypass" in await status()
    engine.dispose()


async def test_a_repository_that_had_a_pool_may_next_have_a_connection(postgres):
    class Repository:
        def __init__(self, database):
            self.database = database

        @Cache().cached(key="role", ttl=60, ignore="self")
        async def role(self):
            return await self.database.fetchval("SELECT role FROM users")

    name = postgres.new_database()
    postgres.execute(name, "CREATE TABLE users (role text); INSERT INTO users VALUES ('guest')")
    async with asyncpg.create_pool(postgres.url(name), min_size=1, max_size=1) as pool:
        assert await Repository(pool).role() == "guest"
        async with pool.acquire() as connection, connection.transaction():
            await connection.execute("UPDATE users SET role = 'admin'")
            assert await Repository(connection).role() == "admin"
