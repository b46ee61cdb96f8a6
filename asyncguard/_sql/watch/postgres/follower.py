"""The background work of a watch on PostgreSQL: checking the outbox, and following it."""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine
from sqlalchemy.util import greenlet_spawn

from asyncguard._core.jobs import in_thread
from asyncguard._sql.watch.engines import cause_of, own_engine, shown
from asyncguard._sql.watch.postgres import installed
from asyncguard._sql.watch.postgres.installed import State
from asyncguard._sql.watch.postgres.outbox import Outbox

logger = logging.getLogger("asyncguard")

T = TypeVar("T")

_POLL = 0.2
_PATIENCE_WHEN_CANCELLED = 2.0
_PATIENCE = 20.0  # with a connection that has gone silent, as after a failover
_MOST_TURNS_AT_START = 40


class Follower:
    """It has a connection of its own, as the application's pool may be full just when it matters."""

    def __init__(self, engine: Engine, outboxes: Sequence[Outbox], on_state: Callable[[State], None]) -> None:
        self._engine, self._outboxes, self._on_state = engine, outboxes, on_state
        self._is_catching_up = False
        self._problem = ""

    async def catch_up(self) -> None:
        """Before the application serves anything, which may have been written while nobody followed."""

        def work(connection: Connection) -> None:
            for _ in range(_MOST_TURNS_AT_START):
                if not self._take_turn(connection):
                    break

        own, self._is_catching_up = self._own_engine(), True
        try:
            await self._run(own, work)
        except Exception as error:  # The database may come up later than the application.
            logger.warning("The watched database cannot be checked yet (%s)", cause_of(error))
        finally:
            self._is_catching_up = False
            await self._close(own)

    async def follow(self) -> None:
        own, is_failing = self._own_engine(), False
        try:
            while True:
                while self._is_catching_up:  # noqa: ASYNC110  It would pass over the rows that we hold.
                    await asyncio.sleep(_POLL)
                try:
                    has_more, is_failing = await self._run(own, self._take_turn), False
                except Exception as error:
                    if not threading.main_thread().is_alive():  # Python is exiting, and starts no thread.
                        return
                    if not is_failing:
                        logger.warning("Writes by other programs are not seen for now (%s)", cause_of(error))
                    has_more, is_failing = False, True
                await asyncio.sleep(0 if has_more else _POLL)
        finally:
            await self._close(own)

    def _take_turn(self, connection: Connection) -> bool:
        state = installed.state(connection)
        if state.problem not in ("", self._problem):
            logger.error("Nothing is cached from %s, as %s", shown(self._engine), state.problem)
        self._problem = state.problem
        self._on_state(state)
        if state.identity is None:
            return False
        have_more = [outbox.take_turn(connection, state.identity) for outbox in self._outboxes]
        return any(have_more)

    async def _close(self, engine: Engine) -> None:
        if engine.dialect.is_async:
            await greenlet_spawn(engine.dispose)
        else:
            engine.dispose()

    def _own_engine(self) -> Engine:
        return own_engine(self._engine).execution_options(isolation_level="AUTOCOMMIT")

    async def _run(self, engine: Engine, work: Callable[[Connection], T]) -> T:
        def connected() -> T:
            with engine.connect() as connection:
                return work(connection)

        # Not `asyncio.timeout`: while that is cancelling this task, the cache's closing would not cancel it.
        running = asyncio.ensure_future(
            greenlet_spawn(connected) if engine.dialect.is_async else in_thread(connected)
        )
        try:
            await asyncio.wait([running], timeout=_PATIENCE)
            await _let_end(running)
        finally:
            await _let_end(running)  # if either wait was cancelled
        if running.cancelled():
            raise TimeoutError
        return running.result()


async def _let_end(running: "asyncio.Future[Any]") -> None:
    """Cancel it only as a last resort.

    SQLAlchemy loses a connection that is cancelled on its way back to the pool, and asyncpg before 0.32
    reports a cancelled connect to the loop. Cancelled once, psycopg still waits for the server's answer.
    """
    running.add_done_callback(lambda it: it.cancelled() or it.exception())  # or asyncio would log it
    while not running.done():
        await asyncio.wait([running], timeout=_PATIENCE_WHEN_CANCELLED)
        running.cancel()
