"""A small application on a watched database, the same for async and blocking drivers."""

import asyncio

from sqlalchemy import Engine, create_engine, text
from sqlalchemy.ext.asyncio import create_async_engine

from asyncguard.sqlalchemy import install, watch
from tests.support import eventually
from tests.support.waiting import PATIENCE

DRIVERS = ["asyncpg", "psycopg", "psycopg_async", "psycopg2"]
USERS = """
    CREATE TABLE users (id int PRIMARY KEY, name text UNIQUE, age int);
    INSERT INTO users VALUES (1, 'ann', 30), (2, 'bob', 40);"""
NAME = "SELECT name FROM users WHERE id = 1"
RENAME = "UPDATE users SET name = 'Ann' WHERE id = 1"
OUTBOX = "asyncguard.outbox"
FOLLOWERS = "asyncguard.followers"


class Database:
    def __init__(self, server, name=None):
        self.server, self.name = server, name or server.new_database()

    def url(self, driver=None, user="postgres"):
        return self.server.url(self.name, driver, user)

    def execute(self, sql):
        """As another program would."""
        return self.server.execute(self.name, sql)

    def count(self, rows):
        return self.execute(f"SELECT count(*) FROM {rows}")[0][0]

    def install(self, step=install, user="postgres"):
        engine = create_engine(self.url("psycopg", user))
        try:
            with engine.begin() as connection:
                step(connection)
        finally:
            engine.dispose()

    async def is_followed(self):
        await eventually(lambda: not self.count(OUTBOX), within=PATIENCE)


def engine_for(url, **options):
    return (create_async_engine if "async" in url.partition(":")[0] else create_engine)(url, **options)


class App:
    def __init__(self, cache, engine, **options):
        self.cache, self.engine, self.db = cache, engine, watch(cache, engine, **options)
        self.source = engine  # of the loads
        self.loads = 0
        self.read = cache.cached(key="read:{sql}", ttl=60)(self._read)

    async def _read(self, sql: str):
        self.loads += 1
        return await self.run(lambda connection: connection.exec_driver_sql(sql).scalar(), self.source)

    async def run(self, work, engine=None):
        engine = engine or self.engine
        if isinstance(engine, Engine):
            return await asyncio.to_thread(_connected, engine, work)
        async with engine.connect() as connection:
            return await connection.run_sync(work)

    async def write(self, *statements):
        def work(connection):
            for sql in statements:
                connection.execute(text(sql))
            connection.commit()

        await self.run(work)

    async def keeps(self, sql):
        """Reads it until it is cached."""

        async def is_a_hit():
            loads = self.loads
            await self.read(sql)
            return self.loads == loads

        await eventually(is_a_hit, within=PATIENCE)
        return await self.read(sql)

    async def comes_to_see(self, sql, value):
        async def is_seen():
            return await self.read(sql) == value

        await eventually(is_seen, within=PATIENCE)


def _connected(engine, work):
    with engine.connect() as connection:
        return work(connection)
