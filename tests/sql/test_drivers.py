"""The connections of sqlite3, aiosqlite, asyncpg, psycopg and psycopg2, with no SQLAlchemy."""

import asyncio
import sqlite3

import aiosqlite
import asyncpg
import psycopg
import psycopg2
import pytest
from sqlalchemy import NullPool, create_engine, text

from tests.sql import roles
from tests.sql.roles import (
    PROMOTE_SQL,
    loads,
)

database, engine, sync_engine, role_of = roles.database, roles.engine, roles.sync_engine, roles.role_of


class Raw:
    """One way to use each driver. Every one is put in a transaction by a write."""

    def __init__(self, kind, connection):
        self.kind, self.connection = kind, connection
        self.is_async = kind in ("aiosqlite", "asyncpg", "async psycopg")

    async def run(self, sql):
        connection = self.connection
        if not self.is_async:
            cursor = connection.cursor()
            cursor.execute(sql)
            return cursor.fetchone()[0] if cursor.description else None
        if self.kind == "asyncpg":
            if not connection.is_in_transaction():
                await connection.execute("BEGIN")
            return await connection.fetchval(sql)
        cursor = await connection.execute(sql)
        return (await cursor.fetchone())[0] if cursor.description else None

    async def roll_back(self):
        if self.kind == "asyncpg":
            await self.connection.execute("ROLLBACK")
        elif (done := self.connection.rollback()) is not None:
            await done

    def getter(self, cache, way="cached", writes=False):
        def finish(work):
            try:
                work.send(None)
            except StopIteration as stop:
                return stop.value

        async def load(connection):
            if writes:
                await self.run(PROMOTE_SQL)
            return await self.run(READ)

        async def load_many(connection, ids):
            return dict.fromkeys(ids, await load(connection))

        connection, options = self.connection, {"key": "role", "ttl": 60, "ignore": "connection"}
        if way == "cached":
            cached = cache.cached(**options)(
                load if self.is_async else lambda connection: finish(load(connection))
            )
            call = lambda: cached(connection)  # noqa: E731
        elif way == "batch":
            plain = load_many if self.is_async else lambda connection, ids: finish(load_many(connection, ids))
            many = cache.cached_many(**options | {"key": "role:{id}"})(plain)
            call = lambda: many(connection, [1])  # noqa: E731
        elif self.is_async:
            call = lambda: cache.get_or_load("role", lambda: load(connection), ttl=60)  # noqa: E731
        else:
            call = lambda: cache.sync.get_or_load("role", lambda: finish(load(connection)), ttl=60)  # noqa: E731

        async def get():
            found = await call() if self.is_async else call()
            return found[1] if way == "batch" else found

        return get


READ = "SELECT role FROM users WHERE id = 1"
ON_POSTGRES = ["asyncpg", "async psycopg", "psycopg", "psycopg2"]
WAYS = pytest.mark.parametrize("way", ["cached", "batch", "get_or_load"])


@pytest.fixture(params=["sqlite3", "aiosqlite", *ON_POSTGRES])
async def raw(request):
    kind = request.param
    database = roles.Database("psycopg" if kind in ON_POSTGRES else "pysqlite", request)
    connection = {
        "sqlite3": sqlite3.connect,
        "aiosqlite": aiosqlite.connect,
        "asyncpg": asyncpg.connect,
        "async psycopg": psycopg.AsyncConnection.connect,
        "psycopg": psycopg.connect,
        "psycopg2": psycopg2.connect,
    }[kind](database.address)
    raw = Raw(kind, connection)
    raw.database = database
    if raw.is_async:
        raw.connection = await connection
    yield raw
    if (closing := raw.connection.close()) is not None:
        await closing


@WAYS
async def test_a_writer_sees_its_row_and_nobody_else_does(cache, raw, way):
    role = raw.getter(cache, way)
    for _ in range(2):
        await raw.run(PROMOTE_SQL)
        assert await role() == "admin"
        await raw.roll_back()
        assert await role() == await role() == "guest"
    assert loads(cache) == 1


@WAYS
async def test_a_transaction_that_has_only_read_uses_the_cache(cache, raw, way):
    role = raw.getter(cache, way)
    await raw.run(READ)
    assert await role() == "guest"
    raw.database.execute(PROMOTE_SQL)
    assert (await role(), loads(cache)) == ("guest", 1)


async def test_a_loader_that_leaves_writes_is_not_stored(cache, raw):
    assert await raw.getter(cache, writes=True)() == "admin"
    await raw.roll_back()
    assert await raw.getter(cache)() == "guest"


@pytest.mark.parametrize("raw", ["aiosqlite", "asyncpg"], indirect=True)
async def test_nor_is_the_absence_that_it_raises(cache, raw):
    @cache.cached(key="role", ttl=60, ignore="connection", not_found=KeyError)
    async def role(connection):
        await raw.run("DELETE FROM users")
        raise KeyError

    with pytest.raises(KeyError):
        await role(raw.connection)
    await raw.roll_back()
    assert await raw.getter(cache)() == "guest"


@pytest.mark.parametrize("raw", ON_POSTGRES, indirect=True)
async def test_an_older_snapshot_is_not_stored(cache, raw):
    role = raw.getter(cache)
    await raw.run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    await raw.run(READ)
    raw.database.execute(PROMOTE_SQL)
    assert await role() == "guest"
    await raw.roll_back()
    assert await role() == "admin"


@pytest.mark.parametrize("raw", ["asyncpg"], indirect=True)
async def test_a_connection_is_asked_only_by_a_call_that_is_given_it(cache, raw):
    @cache.cached(ttl=60)
    async def other():
        return "other"

    await raw.run(PROMOTE_SQL)
    await raw.getter(cache)()
    assert await asyncio.gather(other(), raw.run(READ)) == ["other", "admin"]


async def test_a_look_alike_of_postgres_keeps_its_transaction(cache, postgres, monkeypatch):
    monkeypatch.setattr("asyncguard._sql.drivers._VERSIONS_THAT_CAN_TELL", set())
    name = postgres.new_database()
    postgres.execute(name, "ALTER FUNCTION txid_current_if_assigned RENAME TO gone")

    @cache.cached(key="pi", ttl=60, ignore="connection")
    async def pi(connection):
        return await connection.fetchval("SELECT 3")

    connection = await asyncpg.connect(postgres.url(name))
    async with connection.transaction():
        assert await pi(connection) == 3
    await connection.close()
    engine = create_engine(postgres.url(name, "psycopg"), poolclass=NullPool)
    with engine.begin() as connection:
        assert [connection.scalar(text("SELECT sqrt(9)")) for _ in range(2)] == [3, 3]
