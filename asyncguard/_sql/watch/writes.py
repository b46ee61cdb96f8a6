"""Tells the cache what each transaction has written: new ids before its commit, and tags after it."""

import re
from collections.abc import Callable, Sequence

from sqlalchemy import Connection, Dialect

from asyncguard._core.engine import Engine as CacheEngine
from asyncguard._core.store import Change
from asyncguard._sql.statements import classify
from asyncguard._sql.tags import CATALOG
from asyncguard._sql.transactions.connections import Work, work_of
from asyncguard._sql.transactions.resend import send_once
from asyncguard._sql.watch.database import Database
from asyncguard._sql.watch.ids import Ids
from asyncguard._sql.watch.ignored import Ignored
from asyncguard._sql.watch.postgres.installed import State
from asyncguard._sql.watch.reflection import Reflection
from asyncguard._sql.watch.written import EVERYTHING, Report, tags_of

# One statement of which PostgreSQL's event triggers tell exactly what it concerns.
_REPORTED_DDL = re.compile(
    r"\s*+(?:create|alter|drop|refresh)\s++(?:(?:or\s++replace|unlogged|unique|materialized)\s++)?"
    r"(?:table|view|index|function|policy)\s[^;]*+;?\s*+",
    re.IGNORECASE,
)


class Writes:
    """Those of one engine, for one cache."""

    def __init__(
        self,
        cache: CacheEngine,
        dialect: Dialect,
        database: Database,
        reflection: Reflection,
        sources: Sequence[Ids],
    ) -> None:
        self.database = database
        self.has_replicas = False
        self.ignored = Ignored(dialect.name)
        self.on_delivered: list[Callable[[Sequence[str]], None]] = []  # each gets ids of the outbox
        self._cache, self._dialect, self._reflection, self._sources = cache, dialect, reflection, sources
        self._state: State | None = None  # of PostgreSQL, once the follower has found it

    def on_state(self, state: State) -> None:
        self._state = state

    def before_statement(self, connection: Connection, sql: str) -> None:
        statement = classify(sql)
        if statement.writes or statement.functions:
            if self._sources and not statement.alters:
                self._reflection.reader(connection)  # now, as no statement can run after the commit
            self.database.before_write(connection, sql)
            if (commit := self.take_part(connection)) is not None and statement.alters:
                is_reported = self._state and self._state.hears_ddl and _REPORTED_DDL.fullmatch(sql)
                if not is_reported:
                    commit.on_altering()

    def take_part(self, connection: Connection) -> "Commit | None":
        if (work := work_of(connection)) is None:
            return None
        if not isinstance(commit := work.participants.get(self), Commit):
            commit = work.participants[self] = Commit(self, work)
        return commit

    def additions(self, reports: Sequence[Report]) -> list[Change]:
        schema = self._reflection.schema
        return [change for source in self._sources if reports for change in source.changes(schema, reports)]

    def invalidations(self, reports: Sequence[Report], *, is_one_commit: bool = True) -> list[Change]:
        # Until `install` has run, and just after, the former release may hold values under its own tags.
        if reports and self._state is not None and self._state.identity is None:
            reports = [EVERYTHING]
        reports = [report for report in reports if not self.ignored.covers(report)]
        if CATALOG in (tags := tags_of(reports, is_one_commit=is_one_commit)):
            self._reflection.forget()
        return [Change("tag", tag, settle=None if self.has_replicas else 0) for tag in tags]

    def send(self, changes: Sequence[Change]) -> bool:
        """True once the store has them."""
        return not changes or bool(send_once(self._dialect, self._cache.tiers.change, changes))


class Commit:
    """What one transaction has written. A savepoint's rollback takes nothing back, which only costs loads."""

    def __init__(self, writes: Writes, work: Work) -> None:
        self._writes, self._work = writes, work
        self._reports: list[Report] = []
        self._outbox_rows: list[str] = []
        self._has_written = False
        self._added = 0  # of the reports

    def on_altering(self) -> None:
        self._reports.append(EVERYTHING)

    def after_statement(self, connection: Connection, sql: str) -> None:
        if self._hear(connection, sql):
            self._work.note_write()

    def before_commit(self, connection: Connection) -> None:
        """So that a row is never there and yet rejected."""
        # Writes that no statement gave away: the driver's COPY, or a function behind a view.
        self.after_statement(connection, "")
        self._has_written, self._added = self._work.has_written, len(self._reports)
        self._writes.send(self._writes.additions(self._reports))

    def after_commit(self, connection: Connection) -> None:
        # Deferred triggers report only now, and psycopg2 passes on the notice of a COPY only now.
        if not self._hear(connection, "") and not self._has_written:
            return
        writes, early, late = self._writes, self._reports[: self._added], self._reports[self._added :]
        # A filter that was dropped may have been rebuilt since, by a scan that could not see these rows.
        dropped = [each for each in writes.additions(early) if each.kind == "filter"]
        is_delivered = writes.send(dropped + writes.additions(late) + writes.invalidations(self._reports))
        # A COMMIT that was cut off may yet take effect, after this. Its rows in the outbox must then count.
        if is_delivered and not connection.invalidated:
            for note in writes.on_delivered:
                note(self._outbox_rows)

    def _hear(self, connection: Connection, sql: str) -> bool:
        heard = [] if connection.invalidated else self._writes.database.take_heard(connection, sql)
        for row, report in heard:
            self._reports.append(report)
            if row is not None:
                self._outbox_rows.append(row)
        return bool(heard)
