"""The connections of sqlite3, aiosqlite, asyncpg, psycopg and psycopg2, with no SQLAlchemy."""

import asyncio
import sqlite3

import aiosqlite
import asyncpg
import psycopg
import psycopg2
import pytest
from opentelemetry.instrumentation.dbapi import instrument_connection
from sqlalchemy import NullPool, create_engine, event, text

from asyncguard.sqlalchemy import install, uninstall, watch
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
TRACED = ["traced sqlite3", "traced psycopg", "traced psycopg2"]
WAYS = pytest.mark.parametrize("way", ["cached", "batch", "get_or_load"])


@pytest.fixture(params=["sqlite3", "aiosqlite", *ON_POSTGRES, *TRACED])
async def raw(request):
    kind = request.param.removeprefix("traced ")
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
    if request.param in TRACED:
        raw.connection = instrument_connection(__name__, connection, "sql")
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


@roles.on("pysqlite", "psycopg")
async def test_watch_sees_a_commit_in_text_on_a_traced_connection(cache, database):
    connect = {"pysqlite": sqlite3, "psycopg": psycopg}[database.driver].connect
    engine = create_engine(database.url, poolclass=NullPool)
    engine.connect().close()  # SQLAlchemy's own first look at psycopg needs a bare connection.

    @event.listens_for(engine, "do_connect")
    def trace(*_):
        return instrument_connection(__name__, connect(database.address), "sql")

    with engine.begin() as connection:
        install(connection)
    watch(cache, engine)

    @cache.cached(ttl=60)
    def role():
        with engine.connect() as connection:
            return connection.scalar(text(READ))

    assert (role(), role(), loads(cache)) == ("guest", "guest", 1)
    with engine.connect() as connection:
        connection.execute(text(PROMOTE_SQL))
        connection.execute(text("COMMIT"))
        assert role() == "admin"
    assert loads(cache) == 2
    with engine.begin() as connection:
        uninstall(connection)


async def test_connections_to_two_databases_keep_their_values_apart(cache, postgres):
    @cache.cached(ttl=60, ignore="connection")
    async def name(connection):
        return await connection.fetchval("SELECT current_database()")

    @cache.cached(ttl=60, ignore="connection")
    def name_blocking(connection):
        return connection.execute("SELECT current_database()").fetchone()[0]

    for each in ["postgres", "template1"] * 2:
        connection = await asyncpg.connect(postgres.url(each))
        with psycopg.connect(postgres.url(each)) as blocking:
            assert await name(connection) == name_blocking(blocking) == each
        await connection.close()
    assert loads(cache) == 4
