"""What a load carries of the tables that it has read."""

import asyncio
from contextvars import Context
from random import Random

import pytest
from sqlalchemy import event, text
from sqlalchemy.util import await_only

from asyncguard import Cache, CacheMiddleware, Rule
from asyncguard.sqlalchemy import watch
from tests.support.differential import forum
from tests.support.differential.site import engine_for
from tests.support.history import get, withhold_messages


class Process:
    """It hears no messages, so only the tokens in Redis can tell it of another's write."""

    def __init__(self, redis, url):
        self.cache, self.engine = Cache(redis.url, redis_timeout=10, memory_bytes=0), engine_for(url)
        withhold_messages(self.cache)
        self.db = watch(self.cache, self.engine)

    async def score(self, id, table="users"):
        async with self.engine.connect() as connection:
            return await score(connection, id, table)

    async def raise_score(self, id, table="users"):
        async def write():
            async with self.engine.begin() as connection:
                await connection.execute(text(f"UPDATE {table} SET score = score + 1 WHERE id = {id}"))

        await asyncio.create_task(write(), context=Context())  # as no part of the load that waits for it

    async def snapshot(self, connection):
        if self.engine.dialect.name == "sqlite":
            await connection.exec_driver_sql("BEGIN")
        else:
            await connection.execution_options(isolation_level="REPEATABLE READ")

    @property
    def loads(self):
        return sum(each.loads for each in self.cache.stats().loaders.values())


async def score(connection, id, table="users"):
    return await connection.scalar(text(f"SELECT score FROM {table} WHERE id = :id"), {"id": id})


@pytest.fixture
async def processes(request, redis, tmp_path):
    url = f"sqlite+aiosqlite:///{tmp_path}/forum.db"
    if (driver := getattr(request, "param", "aiosqlite")) != "aiosqlite":
        postgres = request.getfixturevalue("postgres")
        url = postgres.url(postgres.new_database(), driver)
    engine = engine_for(url)
    async with engine.begin() as connection:
        if driver == "aiosqlite":
            await connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        await connection.run_sync(forum.create, Random(1))
    ours, theirs = Process(redis, url), Process(redis, url)
    async with ours.cache, theirs.cache:
        await ours.cache.get_or_load("reads the catalog", lambda: ours.score(1), ttl=60)
        yield ours, theirs
    for each in (engine, ours.engine, theirs.engine):
        await each.dispose()


on_each = pytest.mark.parametrize("processes", ["asyncpg", "psycopg", "aiosqlite"], indirect=True)


def count_holds(process, monkeypatch):
    store, held = process.cache._engine.tiers.store, []
    hold = store.hold

    async def counted(tags):
        held.append(tags)
        return await hold(tags)

    monkeypatch.setattr(store, "hold", counted)
    return held


@on_each
async def test_a_commit_between_two_statements_of_one_snapshot(processes):
    ours, theirs = processes
    writes = [theirs.raise_score]

    @ours.cache.cached(ttl=60)
    async def read():
        async with ours.engine.connect() as connection:
            await ours.snapshot(connection)
            await score(connection, 1, "teams")
            if writes:
                await writes.pop()(1)
            return await score(connection, 1)

    old = await read()
    assert [await read(), await read(), ours.loads] == [old + 1, old + 1, 1 + 2]


@on_each
async def test_a_snapshot_that_a_question_of_ours_took(processes):
    """SQLite is asked for its catalog, and PostgreSQL for its path if a table has a namesake."""
    ours, theirs = processes
    writes, is_sqlite = [theirs.raise_score], ours.engine.dialect.name == "sqlite"
    if not is_sqlite:
        async with ours.engine.begin() as connection:
            await connection.exec_driver_sql("CREATE SCHEMA other")
            await connection.exec_driver_sql("CREATE TABLE other.users ()")

    @event.listens_for(ours.engine.sync_engine, "do_execute")
    def write(cursor, sql, *_):
        if writes and "users" in sql:
            await_only(writes.pop()(1))

    @ours.cache.cached(ttl=60)
    async def read():
        async with ours.engine.connect() as connection:
            await ours.snapshot(connection)
            if writes:
                ours.db._watcher._reflection.forget()
            return await score(connection, 1)

    old = await read()
    assert await read() == old + 1
    await theirs.raise_score(2)
    assert [await read(), ours.loads] == [old + 1, 1 + 2]


async def test_an_inner_load_does_not_replace_an_older_token(processes):
    ours, theirs = processes
    writes = [theirs.raise_score]

    async def app(scope, receive, send):
        """Its cookie keeps it from being stored, so what it has read passes to its caller."""
        body = b"%d" % await ours.score(1)
        await send({"type": "http.response.start", "status": 200, "headers": [(b"set-cookie", b"a=b")]})
        await send({"type": "http.response.body", "body": body})

    site = CacheMiddleware(app, cache=ours.cache, rules=[Rule("/", ttl=60)])

    @ours.cache.cached(ttl=60)
    async def outer():
        first = await ours.score(1)
        if writes:
            await writes.pop()(1)
        return [first, int(await get(site, "/"))]

    old, new = await outer()
    assert (new, await outer()) == (old + 1, [new, new])


async def test_a_load_of_very_many_rows_depends_on_their_table(processes, monkeypatch):
    ours, theirs = processes
    held = count_holds(ours, monkeypatch)

    @ours.cache.cached(ttl=60)
    async def total():
        async with ours.engine.connect() as connection:
            return sum([await score(connection, id) or 0 for id in range(1010, 0, -1)])

    old = await total()
    assert len(held) <= 1  # for the schema, if that was long ago
    await theirs.raise_score(1, "teams")
    assert [await total(), ours.loads] == [old, 1 + 1]
    await theirs.raise_score(1)
    assert await total() == old + 1
