"""A watch's copy of the schema, and which database it is of."""

import asyncio
import logging
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextvars import Context
from secrets import token_hex
from time import monotonic

from sqlalchemy import Connection, Engine, NullPool

from asyncguard._bounded import Once
from asyncguard._core.engine import Engine as CacheEngine
from asyncguard._sql.reads.reader import Reader
from asyncguard._sql.schema import Schema
from asyncguard._sql.transactions.resend import wait_for
from asyncguard._sql.watch import sqlite
from asyncguard._sql.watch.engines import cause_of, identity_of_sqlite, own_engine, shown
from asyncguard._sql.watch.ids import Ids
from asyncguard._sql.watch.postgres import catalog, installed

logger = logging.getLogger("asyncguard")

_REFLECT_EVERY = 60.0
_RETRY_AFTER = 1.0
_LONGEST_WAIT = 5.0  # for another caller's read


class Reflection:
    """One caller reads PostgreSQL's catalog for all, on a connection of our own.

    The caller's would show an old snapshot or a migration that is then rolled back, and take locks there.
    """

    def __init__(self, cache: CacheEngine, engine: Engine, sources: Sequence[Ids]) -> None:
        self.schema = Schema("postgres", {}, {})  # the last that was read, even if it has changed since
        self.followed: installed.State | None = None  # of PostgreSQL, as the follower last found it
        self.version = 0  # rises whenever the schema may have changed
        self._cache, self._engine, self._sources = cache, engine, sources
        self._is_sqlite = engine.dialect.name == "sqlite"
        self._own: Engine | None = None
        self._reader, self._version_read = Reader(self.schema, engine.dialect.paramstyle), -1
        self._reading: Future[None] | None = None
        self._lock = threading.Lock()
        self._read_at = self._retry_at = 0.0
        self._newest = 0
        self._reported = Once()
        self._identity = identity_of_sqlite(engine) if self._is_sqlite else None
        self._key = object()  # The cache must not keep the engine alive.
        cache.origin.note(self._key, self._identity)
        cache.memory.clear()  # of what was loaded with no watch

    @property
    def is_installed(self) -> bool:
        return self._identity is not None

    def forget(self) -> None:
        self.version += 1

    def on_state(self, state: installed.State) -> None:
        self.followed = state
        if self._note_identity(state.identity):
            self.forget()

    def look_for_new_tables(self, connection: Connection) -> None:
        """One has no trigger yet, so that not even "any write" would cover it."""
        if not self._is_sqlite and (newest := catalog.newest(connection)) > self._newest:
            self._newest = newest
            self.forget()

    def reader(self, connection: Connection) -> Reader | None:
        """None if the catalog cannot be read now."""
        wanted = self.version
        while self._version_read < wanted or (self._is_old() and self._reading is None):
            if monotonic() < self._retry_at or not self._read_or_wait(connection):
                break
        return self._reader if self._version_read >= wanted else None

    def _is_old(self) -> bool:
        return monotonic() > self._read_at + _REFLECT_EVERY

    def _read_or_wait(self, connection: Connection) -> bool:
        if self._is_sqlite:
            return self._read(connection)
        with self._lock:
            if (theirs := self._reading) is None:
                ours = self._reading = Future()
        if theirs is not None:
            waiting = wait_for(
                connection.dialect, lambda: asyncio.wait([asyncio.wrap_future(theirs)], timeout=_LONGEST_WAIT)
            )
            if waiting and waiting[0]:
                return True
            self._reading = None  # Its thread may be one that a fork has left behind.
            return False
        try:
            return Context().run(self._read, connection)  # as no part of the caller's load
        finally:
            self._reading = None
            ours.set_result(None)

    def _read(self, connection: Connection) -> bool:
        version = self.version
        try:
            schema, identity = self._reflect(connection)
        except Exception as error:
            self._retry_at = monotonic() + _RETRY_AFTER
            self._report(f"The catalog of {shown(self._engine)} cannot be read ({cause_of(error)})")
            return False
        self._note_identity(identity)
        self._reader = Reader(schema, self._engine.dialect.paramstyle)
        self.schema, self._read_at, self._version_read = schema, monotonic(), version
        for source in self._sources if self.is_installed else ():
            if source.is_unreported(schema):
                self._report(
                    "A filter lets every id through after each write, as the triggers do not report"
                    f" {source.column}. It must be an integer, a UUID or plain text, and lead an index of a"
                    " table. Then run install again"
                )
        return True

    def _reflect(self, theirs: Connection) -> tuple[Schema, str | None]:
        if self._is_sqlite:
            return sqlite.reflect(theirs), identity_of_sqlite(self._engine) or self._identity or token_hex(8)
        self._own = self._own or own_engine(self._engine, poolclass=NullPool)
        with self._own.connect() as connection:
            self._newest = catalog.newest(connection)
            state = installed.state(connection)
            return catalog.reflect(connection, hears_ddl=state.hears_ddl), state.identity

    def _note_identity(self, identity: str | None) -> bool:
        if is_new := identity != self._identity:
            self._identity = identity
            if self._cache.origin.note(self._key, identity):
                self._cache.memory.clear()
        return is_new

    def _report(self, message: str) -> None:
        if self._reported.is_new(message):
            logger.warning("%s", message)
