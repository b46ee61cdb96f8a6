"""A fixed number of SQLite connections. When all are busy, queries queue."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from sqlite3 import Row

import aiosqlite

from . import query_log, settings


class Pool:
    def __init__(self, schema: str) -> None:
        self._schema = schema

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        self._idle: asyncio.Queue[aiosqlite.Connection] = asyncio.Queue()
        async with AsyncExitStack() as stack:
            for _ in range(settings.CONNECTIONS):
                # Autocommit, so that a write is visible before the invalidation that follows it.
                connecting = aiosqlite.connect(settings.DATABASE, isolation_level=None)
                connection = await stack.enter_async_context(connecting)
                self._idle.put_nowait(connection)
            await connection.executescript(self._schema)
            yield

    async def query(self, name: str, sql: str, values: Sequence[object] = (), delay: float = 0) -> list[Row]:
        if settings.QUERY_LOG:
            query_log.append(settings.QUERY_LOG, name)
        connection = await self._idle.get()
        try:
            await asyncio.sleep(delay)
            return list(await connection.execute_fetchall(sql, values))
        finally:
            self._idle.put_nowait(connection)
