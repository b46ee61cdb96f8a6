"""One process's cache, and the ways in which a query is read through it."""

import asyncio
from functools import wraps
from random import Random

from sqlalchemy import AsyncAdaptedQueuePool, event, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from asyncguard import Cache, CacheMiddleware, Rule
from asyncguard.sqlalchemy import watch
from tests.support.history import get

from .queries import queries_for, shown

WAYS = ("call", "batch", "nested", "page", "nested page", "snapshot")
_LONG = 3600  # It outlasts the run, so expiry hides no stale value.


def engine_for(url, **options):
    engine = create_async_engine(url, poolclass=AsyncAdaptedQueuePool, pool_size=10, **options)
    if engine.dialect.name == "sqlite":

        @event.listens_for(engine.sync_engine, "connect")
        def prepare(connection, _):
            for pragma in ("foreign_keys = ON", "synchronous = OFF"):
                connection.cursor().execute(f"PRAGMA {pragma}")

    return engine


def _again_after_a_conflict(load):
    """A query that locks rows may lose to a writer: by a serialization failure, or in a deadlock."""

    @wraps(load)
    async def load_until_done(*args, **kwargs):
        while True:
            try:
                return await load(*args, **kwargs)
            except DBAPIError as error:
                if getattr(error.orig, "sqlstate", None) not in ("40001", "40P01"):
                    raise

    return load_until_done


class Site:
    def __init__(self, redis_url, database_url, *, pings=False, **options):
        self.cache = cache = Cache(redis_url, redis_timeout=10, memory_ttl=_LONG, **options)
        self.engine, self._unwatched = (engine_for(database_url, pool_pre_ping=pings) for _ in range(2))
        self.queries = queries_for(self.engine.dialect.name)
        self.chance = Random(0)
        watch(cache, self.engine)

        @cache.cached(key="call:{query}:{id}", ttl=_LONG)
        async def call(query: int, id: int) -> str:
            return await self._load(query, id)

        @cache.cached_many(key="batch:{query}:{id}", ttl=_LONG)
        async def batch(query: int, ids: list[int]) -> dict[int, str]:
            return {id: await self._load(query, id) for id in ids}

        @cache.cached(key="nested:{query}:{id}", ttl=_LONG)
        async def nested(query: int, id: int) -> str:
            return await self._linger(await asyncio.create_task(call(query, id)))

        @cache.cached(key="snapshot:{query}:{id}", ttl=_LONG)
        @_again_after_a_conflict
        async def snapshot(query: int, id: int) -> str:
            async with AsyncSession(self.engine) as session:
                if self.engine.dialect.name == "sqlite":
                    connection = await session.connection()
                    await connection.exec_driver_sql("BEGIN")
                else:
                    connection = await session.connection(
                        execution_options={"isolation_level": "REPEATABLE READ"}
                    )
                await self._linger(await connection.exec_driver_sql("SELECT 1 FROM labels WHERE id = 0"))
                return await self._run(session, query, id)

        @cache.cached(key="operation", ttl=_LONG)
        async def last_operation() -> int:
            async with self.engine.connect() as connection:
                return await connection.scalar(text("SELECT number FROM operations"))

        self.last_operation = last_operation

        async def app(scope, receive, send):
            _, way, query, id = scope["path"].split("/")
            body = (await (self._load if way == "page" else nested)(int(query), int(id))).encode()
            headers = [(b"content-length", b"%d" % len(body))]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": body})

        rules = [Rule(f"/{way}/{{query:int}}/{{id:int}}", ttl=_LONG) for way in ("page", "nested-page")]
        self._app = CacheMiddleware(app, cache=cache, rules=rules)
        self._functions, self._batch = {"call": call, "nested": nested, "snapshot": snapshot}, batch

    async def cached(self, way, query, id):
        if way == "batch":
            return (await self._batch(query, [id, id % 5 + 1]))[id]
        if way in self._functions:
            return await self._functions[way](query, id)
        return (await get(self._app, f"/{way.replace(' ', '-')}/{query}/{id}")).decode()

    async def uncached(self, query, id):
        async with AsyncSession(self._unwatched) as session:
            return await self._run(session, query, id)

    async def close(self):
        await self.engine.dispose()
        await self._unwatched.dispose()

    @_again_after_a_conflict
    async def _load(self, query, id):
        async with AsyncSession(self.engine) as session:
            value = await self._run(session, query, id)
        return await self._linger(value)

    async def _run(self, session, query, id):
        return await session.run_sync(lambda session: shown(self.queries[query].run(session, id)))

    async def _linger(self, value):
        """Leave time for a commit between a read and the storing of its value."""
        await asyncio.sleep(self.chance.choice((0, 0, 0, 0.002, 0.01)))
        return value
