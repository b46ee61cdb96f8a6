"""The work of a watch around one commit."""

from collections.abc import Sequence
from typing import Protocol

from sqlalchemy import Connection

from asyncguard._core.store import Change
from asyncguard._sql.connections import Work
from asyncguard._sql.database import Database, Heard
from asyncguard._sql.written import EVERYTHING, Report


class Watcher(Protocol):
    """What a commit needs of its watch."""

    def _additions(self, reports: Sequence[Report]) -> list[Change]: ...

    def _invalidations(self, reports: Sequence[Report]) -> list[Change]: ...

    def _send(self, changes: list[Change], outbox_rows: Sequence[str] = ()) -> bool: ...


class Commit:
    """What one transaction has written. A savepoint's rollback takes nothing back, which only costs loads."""

    def __init__(self, watch: Watcher, database: Database, work: Work) -> None:
        self._work = work
        self._watch = watch
        self._database = database
        self._heard: list[Heard] = []
        self._added = 0

    def on_altering(self) -> None:
        self._heard.append((None, EVERYTHING))

    def after_statement(self, connection: Connection, sql: str) -> None:
        if heard := self._database.take_heard(connection, sql):
            self._heard += heard
            self._work.note_write()

    def before_commit(self, connection: Connection) -> None:
        """So that a row is never there and yet rejected."""
        if not connection.invalidated:
            self._heard += self._database.take_heard(connection, "")
        self._added = len(self._heard)
        self._watch._send(self._watch._additions([report for _, report in self._heard]))

    def after_commit(self, connection: Connection) -> None:
        rows = []
        # A COMMIT that was cut off may yet take effect, after this. Its rows in the outbox must then count.
        if not connection.invalidated:
            self._heard += self._database.take_heard(connection, "")  # from deferred triggers
            rows = [row for row, _ in self._heard if row is not None]
        watch, reports = self._watch, [report for _, report in self._heard]
        # A filter that was dropped may have been rebuilt since, by a scan that could not see these rows.
        dropped = [each for each in watch._additions(reports[: self._added]) if each.kind == "filter"]
        watch._send(dropped + watch._additions(reports[self._added :]) + watch._invalidations(reports), rows)
