"""One cache's watch of one engine: its parts, and the hooks that call them."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

from sqlalchemy import Connection, Engine, event

from asyncguard._core.engine import Engine as CacheEngine
from asyncguard._sql.transactions.connections import before_each_commit
from asyncguard._sql.watch.database import Database, is_own
from asyncguard._sql.watch.engines import name_of_database, shown
from asyncguard._sql.watch.ids import Ids
from asyncguard._sql.watch.loads import Loads, note_temporary_tables
from asyncguard._sql.watch.postgres.follower import Follower
from asyncguard._sql.watch.postgres.notices import Postgres
from asyncguard._sql.watch.postgres.outbox import Outbox
from asyncguard._sql.watch.reflection import Reflection
from asyncguard._sql.watch.sqlite import Sqlite
from asyncguard._sql.watch.writes import Writes
from asyncguard._sql.watch.written import Report

WATCHERS: "WeakSet[Watcher]" = WeakSet()  # Each lives as long as its engine, whose listeners hold it.


class Watcher:
    def __init__(self, cache: CacheEngine, engine: Engine, sources: list[Ids]) -> None:
        self.cache, self.engine, self.sources = cache, engine, sources
        self.readers = {engine.dialect: engine}  # with its replicas
        is_sqlite = engine.dialect.name == "sqlite"
        database: Database = (
            Sqlite(engine, lambda: self._reflection.forget()) if is_sqlite else Postgres(engine)
        )
        self._reflection: Reflection = Reflection(cache, engine, database, sources)
        self.loads = Loads(self._reflection)
        self._writes = Writes(cache, engine.dialect, database, self._reflection, sources)
        self.ignored = self._writes.ignored
        if isinstance(database, Sqlite):
            database.writes = self._writes
        event.listen(engine, "before_cursor_execute", self._before_statement)
        before_each_commit(engine, self._writes.take_part)
        if not is_sqlite:
            self._follow()

    def add_replica(self, replica: Engine) -> None:
        self._writes.has_replicas = True
        # A new one, as another thread may be going through it.
        self.readers = self.readers | {replica.dialect: replica}

    def _before_statement(
        self, connection: Connection, cursor: object, sql: str, parameters: Any, context: Any, many: bool
    ) -> None:
        if not is_own(context):
            note_temporary_tables(connection, sql)
            self._writes.before_statement(connection, sql)

    def _follow(self) -> None:
        """Filters follow under a name of their own, as a process that has not declared one cannot feed it."""
        outboxes = [
            Outbox(self._identity_of_filters, self._add_ids),
            Outbox(lambda: self.cache.tiers.store.identity, self._invalidate),
        ]
        self._writes.on_delivered += [each.note_delivered for each in outboxes]
        follower = Follower(self.engine, outboxes, [self._reflection.on_state, self._writes.on_state])
        self.cache.on_open.append(follower.catch_up)
        self.cache.jobs.add(f"the follower of {shown(self.engine)}", follower.follow)

    def _identity_of_filters(self) -> str | None:
        names = sorted(each.name for source in self.sources for each in source.filters)
        return f"{self.cache.tiers.store.identity} {names}" if names else None

    def _add_ids(self, connection: Connection, reports: Sequence[Report]) -> bool:
        self._reflection.reader(connection)
        return self._writes.send(self._writes.additions(reports))

    def _invalidate(self, connection: Connection, reports: Sequence[Report]) -> bool:
        return self._writes.send(self._writes.invalidations(reports, is_one_commit=False))


def watcher_of(cache: CacheEngine, engine: Engine) -> Watcher:
    """The one that there is, or a new one. All of one cache and one database feed the same filters."""
    name = name_of_database(engine)
    alike = [each for each in [*WATCHERS] if each.cache is cache and name_of_database(each.engine) == name]
    if (watcher := next((each for each in alike if each.engine is engine), None)) is None:
        WATCHERS.add(watcher := Watcher(cache, engine, alike[0].sources if alike else []))
    return watcher
