"""`watch`: a load takes the tags of what it reads, and a commit invalidates the tags of what it wrote.

A load takes a tag's token *before* its statement runs. So a commit either comes first and is seen by the
statement, or comes later and changes the token. A table needs no `settle`, as the commit always precedes
the invalidation. Only a replica can still give the former row.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import Any

from sqlalchemy import URL, Connection, Engine, RootTransaction, event

from asyncguard._bloom.scan import Source
from asyncguard._core.engine import HasEngine
from asyncguard._core.nesting import FRAME, Running, enclosing_loads
from asyncguard._core.store import Change
from asyncguard._core.transactions import TRANSACTIONS
from asyncguard._sql.commit import Commit
from asyncguard._sql.connections import Work, wait_for, work_of
from asyncguard._sql.database import OWN, Database, NotReady
from asyncguard._sql.follower import Follower
from asyncguard._sql.hooks import around
from asyncguard._sql.ids import Ids
from asyncguard._sql.postgres.notices import Postgres
from asyncguard._sql.postgres.outbox import Outbox
from asyncguard._sql.reads import Reader
from asyncguard._sql.schema import Schema
from asyncguard._sql.snapshots import Snapshots
from asyncguard._sql.sqlite import Sqlite
from asyncguard._sql.statements import classify
from asyncguard._sql.tags import ANY_WRITE, SCHEMA
from asyncguard._sql.written import Report, tags_of

logger = logging.getLogger("asyncguard")

_REFLECT_EVERY = 60.0
_WATCHES = "_asyncguard_watches"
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
        self._schema = Schema("postgres", {}, {})  # the last that was read, even if it has changed since
        self._reflected_at, self._schema_token = 0.0, b""
        self._has_started = False
        self._reported: set[str] = set()
        self._outboxes: list[Outbox] = []
        self._database: Database
        if primary.dialect.name == "sqlite":
            self._database = Sqlite(primary, self._forget_schema)
        else:
            self._database = Postgres(primary)
            self._follow()
            vars(primary.dialect).setdefault(_WATCHES, []).append(self)
        snapshots = Snapshots(self._tracked_load, lambda: self._reflected_at)
        for each in readers:
            for listener in (snapshots.before_tags, self._before_read, snapshots.after_tags):
                event.listen(each, "before_cursor_execute", listener)
        event.listen(primary, "before_cursor_execute", self._before_write)

    def __repr__(self) -> str:
        return f"<asyncguard.sqlalchemy.Watch of {_shown(self._engine.url)}>"

    def ids(self, column: Any) -> Source:
        """The `source` for a filter of this column's values. Each new one is added before its commit."""
        self._sources.append(source := Ids(self._given, column))
        return source

    # The schema.

    def _start(self, connection: Connection) -> None:
        self._has_started = False
        self._forget_schema()
        self._checked_reader(connection)

    def _checked_reader(self, connection: Connection) -> Reader:
        reader = self._reader_for(connection)
        if not self._has_started:
            self._reader = None  # so that the user's fix is seen
            if reader.schema.missing:
                raise NotReady(f"watch needs a trigger on {_listed(reader.schema.missing)}. {_FIX}")
            for source in self._sources:
                source.check(reader.schema)
            self._has_started, self._reader = True, reader
        return reader

    def _reader_for(self, connection: Connection) -> Reader:
        if (reader := self._reader) is not None and monotonic() < self._reflected_at + _REFLECT_EVERY:
            return reader
        self._schema, self._reflected_at = self._database.reflect(connection), monotonic()
        self._reader = reader = Reader(self._schema, self._engine.dialect.paramstyle)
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
            reading = self._checked_reader(connection).read(sql)
            if ANY_WRITE in reading.tags and self._may_name_a_new_table(connection):
                self._forget_schema()
                reading = self._reader_for(connection).read(sql)
            if reading.unwatched:
                return self._refuse(load, reading.unwatched)
            if self._hold(connection, load, reading.tags_for(None if many else parameters)):
                return

    def _may_name_a_new_table(self, connection: Connection) -> bool:
        """Which has no trigger yet, so that not even "any write" would cover it."""
        return isinstance(self._database, Postgres) and self._database.has_new_tables(connection)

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
                "%s is not cached, as no trigger reports the writes to %s. %s. For a foreign table, a"
                " materialized view or the table of another owner, give it track=False",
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
            if (commit := self._commit_of(connection)) is not None and statement.alters:
                commit.on_altering()

    def _commit_of(self, connection: Connection) -> Commit | None:
        if (work := work_of(connection)) is None:
            return None
        commit = work.participants.setdefault(self, Commit(self, self._database, work))
        assert isinstance(commit, Commit)
        return commit

    def _unseen_writes(self, connection: Connection) -> bool:
        """Those that no statement gave away: the driver's COPY, or a function behind a view."""
        database = self._database
        return (
            isinstance(database, Postgres) and not connection.invalidated and database.has_heard(connection)
        )

    def _additions(self, reports: Sequence[Report]) -> list[Change]:
        return [change for source in self._sources for change in source.changes(self._schema, reports)]

    def _invalidations(self, reports: Sequence[Report]) -> list[Change]:
        if SCHEMA in (tags := tags_of(reports)):
            self._forget_schema()
        return [Change("tag", tag, settle=self._settle) for tag in tags]

    def _send(self, changes: list[Change], outbox_rows: Sequence[str] = ()) -> bool:
        async def send() -> bool:
            entered = TRANSACTIONS.set(())  # or each open one would send them again
            try:
                return await self._cache.tiers.change(changes)
            finally:
                TRANSACTIONS.reset(entered)

        if is_delivered := not changes or bool(wait_for(self._engine.dialect, send)):
            for outbox in self._outboxes:
                outbox.note_delivered(outbox_rows)
        return is_delivered

    # Other programs' writes.

    def _follow(self) -> None:
        """Filters follow under a name of their own, as a process that has not declared one cannot feed it."""
        self._outboxes = [
            Outbox(self._identity_of_filters, self._add_from_outbox),
            Outbox(
                lambda: self._cache.tiers.store.identity, lambda _, it: self._send(self._invalidations(it))
            ),
        ]
        follower = Follower(self._engine, self._outboxes)
        self._cache.on_open.append(lambda: follower.catch_up(self._start))
        self._cache.jobs.add(f"the follower of {_shown(self._engine.url)}", follower.follow)

    def _identity_of_filters(self) -> str | None:
        names = sorted(each.name for source in self._sources for each in source.filters)
        return f"{self._cache.tiers.store.identity} {names}" if names else None

    def _add_from_outbox(self, connection: Connection, reports: Sequence[Report]) -> bool:
        self._reader_for(connection)
        return self._send(self._additions(reports))


@around(RootTransaction, "commit")
def _commit(commit: Callable[..., None], root: RootTransaction) -> None:
    connection = root.connection
    watches: Sequence[Watch] = vars(connection.dialect).get(_WATCHES, ()) if root.is_active else ()
    for watch in watches:
        if watch._unseen_writes(connection) and (ours := watch._commit_of(connection)) is not None:
            ours.after_statement(connection, "")
    commit(root)
    for watch in watches:
        if watch._unseen_writes(connection):  # psycopg2 passes on the notice of a COPY only now
            Commit(watch, watch._database, Work(root, connection)).after_commit(connection)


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


def _shown(url: URL) -> str:
    return str(url.set(query={}))  # A password may be there too.


def _is_own(context: Any) -> bool:
    return context is not None and OWN.keys() <= context.execution_options.keys()


def _listed(tables: Iterable[str]) -> str:
    names = sorted(tables)
    return ", ".join(map(repr, names[:10])) + (f" and {len(names) - 10} more" if len(names) > 10 else "")
