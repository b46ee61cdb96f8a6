"""One cache's watch of one engine. It tells the cache of new ids before each commit, and of tags after it."""

import re
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

from sqlalchemy import Column, Connection, Engine, event

from asyncguard._core.engine import Engine as CacheEngine
from asyncguard._core.store import Change
from asyncguard._sql.statements import classify
from asyncguard._sql.tags import CATALOG
from asyncguard._sql.transactions.databases import database_of
from asyncguard._sql.transactions.resend import send_once
from asyncguard._sql.transactions.work import Work, work_of
from asyncguard._sql.watch.engines import name_of_database, shown
from asyncguard._sql.watch.ids import Ids
from asyncguard._sql.watch.loads import Loads, note_temporary_tables
from asyncguard._sql.watch.postgres.follower import Follower
from asyncguard._sql.watch.postgres.installed import OWN
from asyncguard._sql.watch.postgres.notices import Postgres
from asyncguard._sql.watch.postgres.outbox import Outbox
from asyncguard._sql.watch.reflection import Reflection
from asyncguard._sql.watch.reports import EVERYTHING, Report, Reports, tags_of
from asyncguard._sql.watch.sqlite import Sqlite

WATCHERS: "WeakSet[Watcher]" = WeakSet()  # Each lives as long as its engine, whose listeners hold it.

# One statement of which PostgreSQL's event triggers tell exactly what it concerns.
_REPORTED_DDL = re.compile(
    r"\s*+(?:create|alter|drop|refresh)\s++(?:(?:or\s++replace|unlogged|unique|materialized)\s++)?"
    r"(?:table|view|index|function|policy)\s[^;]*+;?\s*+",
    re.IGNORECASE,
)


class Watcher:
    def __init__(self, cache: CacheEngine, engine: Engine, sources: list[Ids]) -> None:
        self.cache, self.engine, self.sources = cache, engine, sources
        self.readers = {engine.dialect: engine}  # with its replicas
        self.outboxes: list[Outbox] = []
        self._is_sqlite = engine.dialect.name == "sqlite"
        self._has_replicas = False
        self._ignored: set[tuple[str | None, str, str]] = set()  # With no schema, a table is that of each.
        self.database: Sqlite | Postgres = (
            Sqlite(engine, lambda: self._reflection.forget(), self.tell)
            if self._is_sqlite
            else Postgres(engine)
        )
        self._reflection: Reflection = Reflection(cache, engine, sources)
        self.loads = Loads(self._reflection)
        event.listen(engine, "before_cursor_execute", self._before_statement)
        database_of(engine).before_commit.append(self._take_part)
        if not self._is_sqlite:
            self._follow()

    def add_replica(self, replica: Engine) -> None:
        self._has_replicas = True
        # A new one, as another thread may be going through it.
        self.readers = self.readers | {replica.dialect: replica}

    def ignore(self, column: Column[Any]) -> None:
        schema, table, name = column.table.schema, column.table.name, column.name
        if not self._is_sqlite:
            self._ignored.add((schema, table, name))
        elif (schema or "main").lower() == "main":
            self._ignored.add((None, table.lower(), name.lower()))

    def additions(self, reports: Sequence[Report]) -> list[Change]:
        schema = self._reflection.schema
        return [change for source in self.sources if reports for change in source.changes(schema, reports)]

    def invalidations(self, reports: Sequence[Report], *, is_one_commit: bool = True) -> list[Change]:
        # Until `install` has run, and just after, the former release may hold values under its own tags.
        if reports and (state := self._reflection.followed) is not None and state.identity is None:
            reports = [EVERYTHING]
        reports = [report for report in reports if not self._is_ignored(report)]
        if CATALOG in (tags := tags_of(reports, is_one_commit=is_one_commit)):
            self._reflection.forget()
        return [Change("tag", tag, settle=None if self._has_replicas else 0) for tag in tags]

    def send(self, changes: Sequence[Change]) -> bool:
        """True once the store has them."""
        return not changes or bool(send_once(self.engine.dialect, self.cache.tiers.change, changes))

    def tell(self, with_new_ids: Sequence[Report], committed: Sequence[Report]) -> bool:
        return self.send(self.additions(with_new_ids) + (self.invalidations(committed) if committed else []))

    def _is_ignored(self, report: Report) -> bool:
        """Whether it is of an update that has changed only such columns."""
        if not self._ignored or not report.changed or report.table is None:
            return False
        schema, _, table = ("", "", report.table) if self._is_sqlite else report.table.partition(".")
        return all(self._ignored & {(schema, table, name), (None, table, name)} for name in report.changed)

    def _before_statement(
        self, connection: Connection, cursor: object, sql: str, parameters: Any, context: Any, many: bool
    ) -> None:
        if context is not None and OWN in context.execution_options:
            return
        note_temporary_tables(connection, sql)
        statement = classify(sql)
        if statement.writes or statement.functions:
            if self.sources and not statement.alters:
                self._reflection.reader(connection)  # now, as no statement can run after the commit
            self.database.before_write(connection, sql)
            if (commit := self._take_part(connection)) is not None and statement.alters:
                state = self._reflection.followed
                if not (state and state.hears_ddl and _REPORTED_DDL.fullmatch(sql)):
                    commit.reports.add(EVERYTHING)

    def _take_part(self, connection: Connection) -> "Commit | None":
        if (work := work_of(connection)) is None:
            return None
        if not isinstance(commit := work.participants.get(self), Commit):
            commit = work.participants[self] = Commit(self, work)
        return commit

    def _follow(self) -> None:
        """Filters follow under a name of their own, as a process that has not declared one cannot feed it."""
        self.outboxes += [
            Outbox(self._identity_of_filters, self._add_ids),
            Outbox(lambda: self.cache.tiers.store.identity, self._invalidate),
        ]
        follower = Follower(self.engine, self.outboxes, self._reflection.on_state)
        self.cache.on_open.append(follower.catch_up)
        self.cache.jobs.add(f"the follower of {shown(self.engine)}", follower.follow)

    def _identity_of_filters(self) -> str | None:
        names = sorted(each.name for source in self.sources for each in source.filters)
        return f"{self.cache.tiers.store.identity} {names}" if names else None

    def _add_ids(self, connection: Connection, reports: Sequence[Report]) -> bool:
        self._reflection.reader(connection)
        return self.send(self.additions(reports))

    def _invalidate(self, connection: Connection, reports: Sequence[Report]) -> bool:
        return self.send(self.invalidations(reports, is_one_commit=False))


class Commit:
    """What one transaction has written. A savepoint's rollback takes nothing back, which only costs loads."""

    def __init__(self, watcher: Watcher, work: Work) -> None:
        self._watcher, self._work = watcher, work
        self.reports = Reports()
        self._outbox_rows: list[str] = []
        self._has_written = False
        self._added = 0  # of the reports

    def after_statement(self, connection: Connection, sql: str) -> None:
        if self._hear(connection, sql):
            self._work.note_write()

    def before_commit(self, connection: Connection) -> None:
        """So that a row is never there and yet rejected."""
        # Writes that no statement gave away: the driver's COPY, or a function behind a view.
        self.after_statement(connection, "")
        self._has_written, self._added = self._work.has_written, len(self.reports)
        self._watcher.tell(self.reports, ())

    def after_commit(self, connection: Connection) -> None:
        # Deferred triggers report only now, and psycopg2 passes on the notice of a COPY only now.
        if not self._hear(connection, "") and not self._has_written:
            return
        watcher, early, late = self._watcher, self.reports[: self._added], self.reports[self._added :]
        # A filter that was dropped may have been rebuilt since, by a scan that could not see these rows.
        dropped = [each for each in watcher.additions(early) if each.kind == "filter"]
        is_delivered = watcher.send(dropped + watcher.additions(late) + watcher.invalidations(self.reports))
        # A COMMIT that was cut off may yet take effect, after this. Its rows in the outbox must then count.
        if is_delivered and not connection.invalidated:
            for outbox in watcher.outboxes:
                outbox.note_delivered(self._outbox_rows)

    def _hear(self, connection: Connection, sql: str) -> bool:
        heard = [] if connection.invalidated else self._watcher.database.take_heard(connection, sql)
        for row, report in heard:
            self.reports.add(report)
            if row is not None:
                self._outbox_rows.append(row)
        return bool(heard)


def watcher_of(cache: CacheEngine, engine: Engine) -> Watcher:
    """The one that there is, or a new one. All of one cache and one database feed the same filters."""
    name = name_of_database(engine)
    alike = [each for each in [*WATCHERS] if each.cache is cache and name_of_database(each.engine) == name]
    if (watcher := next((each for each in alike if each.engine is engine), None)) is None:
        WATCHERS.add(watcher := Watcher(cache, engine, alike[0].sources if alike else []))
    return watcher
