"""The background work of a watch on PostgreSQL: checking the triggers, and following the outbox."""

import asyncio
import logging
from collections.abc import Callable
from hashlib import blake2b
from typing import TypeVar

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.util import greenlet_spawn

from asyncguard._core.jobs import in_thread
from asyncguard._sql.postgres.outbox import Outbox

logger = logging.getLogger("asyncguard")

T = TypeVar("T")

_POLL = 0.2
_MOST_TURNS_AT_START = 40


class Follower:
    """It has a connection of its own, as the application's pool may be full just when it matters."""

    def __init__(self, engine: Engine, outbox: Outbox, identity: Callable[[], str]) -> None:
        self._engine = engine
        self._outbox = outbox
        self._identity = identity

    async def catch_up(self, check: Callable[[Connection], object]) -> None:
        """Before the application serves anything, which may have been written while nobody followed."""

        def work(connection: Connection) -> None:
            check(connection)
            for _ in range(_MOST_TURNS_AT_START):
                if not self._take_turn(connection):
                    break

        own = self._own_engine()
        try:
            await self._run(own, work)
        except (OSError, SQLAlchemyError) as error:  # The database may come up later than the application.
            logger.warning("The watched database cannot be checked yet (%s)", _cause(error))
        finally:
            await self._blocking(own.dispose)

    async def follow(self) -> None:
        own, is_failing = self._own_engine(), False
        try:
            while True:
                try:
                    has_more, is_failing = await self._run(own, self._take_turn), False
                except Exception as error:
                    if not is_failing:
                        logger.warning("Writes by other programs are not seen for now (%s)", _cause(error))
                    has_more, is_failing = False, True
                await asyncio.sleep(0 if has_more else _POLL)
        finally:
            await self._blocking(own.dispose)

    def _take_turn(self, connection: Connection) -> bool:
        return self._outbox.take_turn(
            connection, blake2b(self._identity().encode(), digest_size=8).hexdigest()
        )

    def _own_engine(self) -> Engine:
        engine = self._engine
        options = {"isolation_level": "READ COMMITTED"}
        return Engine(engine.pool.recreate(), engine.dialect, engine.url, execution_options=options)

    async def _run(self, engine: Engine, work: Callable[[Connection], T]) -> T:
        def connected() -> T:
            with engine.connect() as connection:
                return work(connection)

        return await self._blocking(connected)

    async def _blocking(self, work: Callable[[], T]) -> T:
        return await (greenlet_spawn(work) if self._engine.dialect.is_async else in_thread(work))


def _cause(error: Exception) -> str:
    return " ".join(str(getattr(error, "orig", None) or error).split()) or type(error).__name__
