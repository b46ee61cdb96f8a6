"""`watch`: a load takes the tags of what it reads, and a commit invalidates the tags of what it wrote.

A load takes a tag's token *before* its statement runs. So a commit either comes first and is seen by the
statement, or comes later and changes the token. A table needs no `settle`, as the commit always precedes
the invalidation. Only a replica can still give the former row.
"""

import logging
from collections.abc import Iterable, Sequence
from time import monotonic
from typing import Any

from sqlalchemy import Connection, Engine, event

from asyncguard._bloom.scan import Source
from asyncguard._core.engine import HasEngine
from asyncguard._core.nesting import FRAME, Running, enclosing_loads
from asyncguard._core.store import Change
from asyncguard._core.transactions import TRANSACTIONS
from asyncguard._sql.connections import Work, wait_for, work_of
from asyncguard._sql.database import OWN, Database, Heard
from asyncguard._sql.follower import Follower
from asyncguard._sql.ids import Ids
from asyncguard._sql.postgres.notices import Postgres
from asyncguard._sql.postgres.outbox import Outbox
from asyncguard._sql.reads import Reader
from asyncguard._sql.schema import Schema
from asyncguard._sql.snapshots import Snapshots
from asyncguard._sql.sqlite import Sqlite
from asyncguard._sql.statements import classify
from asyncguard._sql.tags import SCHEMA
from asyncguard._sql.written import EVERYTHING, Report, tags_of

logger = logging.getLogger("asyncguard")

_REFLECT_EVERY = 60.0
_FIX = "Call asyncguard.sqlalchemy.install(connection) in a migration, and again in each that adds a table"


class Watch:
    """A watched database, as `watch` gives it."""

    def __init__(self, cache: HasEngine, engine: Any, replicas: Iterable[Any]) -> None:
        self._cache = cache._engine
        self._given = engine
        self._engine = primary = checked_engine(engine)
        readers = {primary, *(copies := [checked_engine(each) for each in replicas])}
        self._settle = None if copies else 0
        self._sources: list[Ids] = []
        self._reader: Reader | None = None
        self._reflected_at, self._schema_token = 0.0, b""
        self._has_started = False
        self._reported: set[str] = set()
        self._outbox = Outbox(self._send_from_outbox)
        self._database: Database
        if primary.dialect.name == "sqlite":
            self._database = Sqlite(primary, self._forget_schema)
        else:
            self._database = Postgres(primary)
            follower = Follower(primary, self._outbox, lambda: self._cache.tiers.store.identity)
            self._cache.on_open.append(lambda: follower.catch_up(self._start))
            self._cache.jobs.add(f"the follower of {primary.url}", follower.follow)
        snapshots = Snapshots(self._tracked_load, lambda: self._reflected_at)
        for each in readers:
            for listener in (snapshots.before_tags, self._before_read, snapshots.after_tags):
                event.listen(each, "before_cursor_execute", listener)
        event.listen(primary, "before_cursor_execute", self._before_write)

    def __repr__(self) -> str:
        return f"<asyncguard.sqlalchemy.Watch of {self._engine.url}>"

    def ids(self, column: Any) -> Source:
        """The `source` for a filter of this column's values. Each new one is added before its commit."""
        self._sources.append(source := Ids(self._given, column))
        return source

    # The schema.

    def _start(self, connection: Connection) -> Schema:
        self._has_started = False
        self._forget_schema()
        return self._reader_for(connection).schema

    def _reader_for(self, connection: Connection) -> Reader:
        if (reader := self._reader) is not None and monotonic() < self._reflected_at + _REFLECT_EVERY:
            return reader
        schema = self._database.reflect(connection)
        if not self._has_started:
            if schema.missing:
                raise RuntimeError(f"watch needs a trigger on {_listed(schema.missing)}. {_FIX}")
            for source in self._sources:
                source.check(schema)
        self._has_started, self._reflected_at = True, monotonic()
        self._reader = reader = Reader(schema, connection.dialect.paramstyle)
        return reader

    def _forget_schema(self) -> None:
        self._reader = None

    # Reads.

    def _tracked_load(self) -> Running | None:
        if FRAME.get() is None or (load := next(enclosing_loads(), None)) is None:
            return None
        return load if load.tiers is self._cache.tiers and load.request.policy.options.track else None

    def _before_read(
        self, connection: Connection, cursor: object, sql: str, parameters: Any, context: Any, many: bool
    ) -> None:
        if (load := self._tracked_load()) is None or _is_own(context):
            return
        while True:
            reading = self._reader_for(connection).read(sql)
            if reading.unwatched:
                return self._refuse(load, reading.unwatched)
            if self._hold(connection, load, reading.tags_for(None if many else parameters)):
                return

    def _hold(self, connection: Connection, load: Running, wanted: set[str]) -> bool:
        """False if the schema has changed, so that these may be the wrong tags."""
        if not (tags := load.dependencies.lacks(wanted)):
            return True
        tokens = (
            wait_for(connection.dialect, lambda: load.tiers.store.hold(tags))
            if load.dependencies.has_tokens
            else None
        )
        if tokens and SCHEMA in tags and (token := tokens[tags.index(SCHEMA)]) != self._schema_token:
            self._schema_token = token
            self._forget_schema()
            load.dependencies.add_data((SCHEMA,), [token])
            return False
        load.dependencies.add_data(tags, tokens)
        return True

    def _refuse(self, load: Running, tables: frozenset[str]) -> None:
        load.dependencies.add_failure()
        if tables - self._reported:
            self._reported |= tables
            logger.error(
                "%s is not cached, as %s has no trigger. %s. Or give it track=False",
                load.request.policy.name,
                _listed(tables),
                _FIX,
            )

    # Writes.

    def _before_write(
        self, connection: Connection, cursor: object, sql: str, parameters: Any, context: Any, many: bool
    ) -> None:
        statement = classify(sql)
        if (statement.writes or statement.calls_functions) and not _is_own(context):
            if self._sources and not statement.alters:
                self._reader_for(connection)  # now, as no statement can run after the commit
            self._database.before_write(connection, sql)
            if (work := work_of(connection)) is not None:
                commit = work.participants.setdefault(self, _Commit(self, self._database, work))
                assert isinstance(commit, _Commit)
                commit.before_statement(statement.alters, self._reader)

    def additions(self, schema: Schema | None, reports: Sequence[Report]) -> list[Change]:
        schema = schema or Schema("postgres", {}, {})
        return [change for source in self._sources for change in source.changes(schema, reports)]

    def invalidations(self, reports: Sequence[Report]) -> list[Change]:
        if SCHEMA in (tags := tags_of(reports)):
            self._forget_schema()
        return [Change("tag", tag, settle=self._settle) for tag in tags]

    def send(self, changes: list[Change], outbox_rows: Iterable[str] = ()) -> bool:
        async def send() -> bool:
            entered = TRANSACTIONS.set(())  # or each open one would send them again
            try:
                return await self._cache.tiers.change(changes)
            finally:
                TRANSACTIONS.reset(entered)

        if is_delivered := not changes or bool(wait_for(self._engine.dialect, send)):
            self._outbox.note_delivered(outbox_rows)
        return is_delivered

    def _send_from_outbox(self, reports: Sequence[Report]) -> bool:
        schema = reader.schema if (reader := self._reader) else None
        return self.send(self.additions(schema, reports) + self.invalidations(reports))


class _Commit:
    """What one transaction has written. A savepoint's rollback takes nothing back, which only costs loads."""

    def __init__(self, watch: Watch, database: Database, work: Work) -> None:
        self._work = work
        self._watch = watch
        self._database = database
        self._schema: Schema | None = None
        self._heard: list[Heard] = []
        self._added = 0

    def before_statement(self, alters: bool, reader: Reader | None) -> None:
        self._schema = reader.schema if reader else self._schema
        if alters:
            self._heard.append((None, EVERYTHING))

    def after_statement(self, connection: Connection, sql: str) -> None:
        if heard := self._database.take_heard(connection, sql):
            self._heard += heard
            self._work.note_write()

    def before_commit(self, connection: Connection) -> None:
        """So that a row is never there and yet rejected."""
        self._heard += self._database.take_heard(connection, "")
        self._added = len(self._heard)
        self._watch.send(self._watch.additions(self._schema, [report for _, report in self._heard]))

    def after_commit(self, connection: Connection) -> None:
        if not connection.invalidated:
            self._heard += self._database.take_heard(connection, "")  # from deferred triggers
        watch, reports = self._watch, [report for _, report in self._heard]
        # A filter that was dropped may have been rebuilt since, by a scan that could not see these rows.
        dropped = [
            each for each in watch.additions(self._schema, reports[: self._added]) if each.kind == "filter"
        ]
        changes = (
            dropped + watch.additions(self._schema, reports[self._added :]) + watch.invalidations(reports)
        )
        watch.send(changes, [row for row, _ in self._heard if row is not None])


def checked_engine(given: Any) -> Engine:
    engine = getattr(given, "sync_engine", given)
    if not isinstance(engine, Engine):
        raise TypeError(f"watch takes an Engine or an AsyncEngine, not a {type(given).__name__}")
    check_dialect(engine.dialect.name)
    return engine


def check_dialect(name: str) -> None:
    if name not in ("postgresql", "sqlite"):
        raise ValueError(
            f"only PostgreSQL and SQLite can be watched, not {name}. Invalidate by hand there:"
            " transactions are safe with no set-up"
        )


def _is_own(context: Any) -> bool:
    return context is not None and OWN.keys() <= context.execution_options.keys()


def _listed(tables: Iterable[str]) -> str:
    names = sorted(tables)
    return ", ".join(map(repr, names[:10])) + (f" and {len(names) - 10} more" if len(names) > 10 else "")
