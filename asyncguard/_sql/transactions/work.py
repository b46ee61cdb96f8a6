"""One transaction on one SQLAlchemy connection. `connections.py` tells it what happens."""

import weakref
from collections.abc import Callable
from typing import Any, Protocol

from sqlalchemy import Connection, Pool, QueuePool, RootTransaction, TwoPhaseTransaction
from sqlalchemy.engine import cursor as cursors

from asyncguard._core.context.choices import note_use
from asyncguard._core.context.nesting import Opened, always, doubt_loads, is_in_a_load, join, note_borrowing
from asyncguard._core.context.transactions import NO_CHOICE, Choice
from asyncguard._sql.drivers import in_transaction
from asyncguard._sql.statements import PLAIN_READ, PLAIN_WRITE, Statement
from asyncguard._sql.transactions.databases import database_of
from asyncguard._sql.transactions.hooks import MISSING, require
from asyncguard._sql.transactions.settings import Settings, assignments
from asyncguard._sql.transactions.state import State
from asyncguard._tokens import tick

OPENED, WORK = "_asyncguard_opened", "_asyncguard_work"  # attributes of a connection
WAITING_LOADS: "weakref.WeakKeyDictionary[Pool, set[object]]" = weakref.WeakKeyDictionary()

_SEES_EACH_COMMIT = ("AUTOCOMMIT", "READ COMMITTED")
_ISOLATION_IS_UNKNOWN = "asyncguard.isolation_is_unknown"
_SETTINGS = "asyncguard.settings"
_TELLS_OF_AUTOCOMMIT = require(Connection, "_is_autocommit_isolation")
require(QueuePool(object), "_max_overflow")  # type: ignore[arg-type]


class Participant(Protocol):
    """Has work to do around the commit of one transaction."""

    def after_statement(self, connection: Connection, sql: str) -> None: ...

    def before_commit(self, connection: Connection) -> None:
        """Also if the transaction is not known to have written."""

    def after_commit(self, connection: Connection) -> None:
        """Also if the commit has raised, which does not prove that it failed."""


class Work(State):
    settings = _choice = NO_CHOICE
    _was_pending = False  # after its last write. Only an unusual statement ends that, short of an error.
    _options: object = None  # under which `_choice` was worked out, or None if it must be again

    def __init__(self, root: RootTransaction, connection: Connection) -> None:
        setattr(connection, WORK, self)
        self.participants: dict[object, Participant] = {}
        self._root = weakref.ref(root)  # A context that has joined it must not keep a connection out.
        self._pool = connection.engine.pool
        self._database = database_of(connection.engine)
        self._opened: Opened | None = getattr(connection, OPENED, None)
        self.opened_at = 0 if self._opened is None else self._opened.at
        if self._database.has_left_over and _SETTINGS in connection.info:
            self._publish(self._follow_settings(connection))

    @property
    def is_open(self) -> bool:
        return getattr(self._root(), "is_active", False)

    @property
    def is_plain(self) -> bool:
        is_special = self.is_dirty or self.holds_locks or self.settings
        return not is_special and getattr(self._root(), "is_active", False)

    @property
    def choice(self) -> Choice:
        if (root := self._root()) is None:
            return NO_CHOICE
        if (options := root.connection.get_execution_options()) is not self._options:
            self._options = options
            self._choice = self._database.after_checkout(root.connection.engine, options) | self.settings
        return self._choice

    @property
    def starves_a_load(self) -> bool:
        """A load that is slow to connect, to a pool that has room, is waiting for no caller's connection."""
        if not self.is_open or not isinstance(pool := self._pool, QueuePool) or not WAITING_LOADS.get(pool):
            return False
        return bool(MISSING) or 0 <= pool._max_overflow <= pool.overflow()

    def before_statement(self, connection: Connection, statement: Statement, context: Any) -> bool:
        """Gives whether `after_statement` has anything to do."""
        if is_in_a_load():
            self._note_use_by_a_load(connection, context)
        if not self.first_statement:
            self.first_statement = tick()
        if not self.is_dirty:
            if statement is PLAIN_READ:
                return bool(self.participants or self.holds_locks or self.followed)
        elif self._was_pending and (statement is PLAIN_WRITE or statement is PLAIN_READ):
            self.note_write()
            return bool(self.participants or self.unsent or self.followed)
        self.note_text(statement)
        if statement.sets_default_isolation:
            connection.info[_ISOLATION_IS_UNKNOWN] = True
        return True

    def _note_use_by_a_load(self, connection: Connection, context: Any) -> None:
        note_borrowing(self._opened)
        note_use(self._database.after_checkout(connection.engine, context.execution_options), self.opened_at)
        note_use(self.settings, self.opened_at, self.chosen_at)
        if self.first_statement and not self._sees_each_commit(connection) and _is_pending(connection):
            # B commits and invalidates; our load begins, and its fence is in order; we read the old row.
            doubt_loads(always, begun_after=self.first_statement)

    def _sees_each_commit(self, connection: Connection) -> bool:
        options = connection.get_execution_options()
        level = options.get("isolation_level") or connection.default_isolation_level
        is_unknown = self.isolation_is_unknown or _ISOLATION_IS_UNKNOWN in connection.info
        return not is_unknown and str(level).upper().replace("_", " ") in _SEES_EACH_COMMIT

    def after_statement(
        self, connection: Connection, statement: Statement, sql: str, parameters: Any, context: Any
    ) -> None:
        for participant in [*self.participants.values()] if self.participants else ():
            participant.after_statement(connection, sql)
        if statement.functions or statement.sets or statement.saves or self.followed:
            self._note_effects(connection, statement, sql, parameters)
        if self.is_dirty or self.holds_locks:
            self._was_pending = _is_pending(connection)
            if not self._was_pending:
                if self.participants or self.unsent:
                    _finish_statement(context)
                self._on_autocommit(connection)

    def _note_effects(self, connection: Connection, statement: Statement, sql: str, parameters: Any) -> None:
        is_postgres = connection.dialect.name == "postgresql"  # Elsewhere no rollback undoes a SET.
        made = [*assignments(sql, parameters)] if statement.sets else []
        if is_postgres:
            made += self.note_calls(statement, self._database.functions, connection.connection)
        if made or statement.saves or self.followed:
            settings = self.followed or self._follow_settings(connection)
            settings.after(statement, made, is_pending=is_postgres and _is_pending(connection))
            self._publish(settings)
            join(self)

    def on_error(self, connection: Connection, *, is_of_statement: bool) -> None:
        self.note_error()
        if self.is_dirty and is_of_statement and self.is_open and not _is_pending(connection):
            self._on_autocommit(connection)  # An `executemany` may have failed halfway.

    def _on_autocommit(self, connection: Connection) -> None:
        """Or after a text("COMMIT"). PREPARE TRANSACTION only looks like that."""
        self.holds_locks = self._was_pending = False
        if self.is_dirty and type(self._root()) is not TwoPhaseTransaction:
            self.commit(connection, lambda: None)

    def commit(self, connection: Connection, commit: Callable[[], None]) -> None:
        participants, self.participants = [*self.participants.values()], {}
        for participant in participants:
            participant.before_commit(connection)
        try:
            commit()
            self.is_dirty, self.first_statement = False, 0
            if self.followed is not None:
                self.followed.end(is_committed=True)
                self._publish(self.followed)
        finally:
            try:
                for participant in participants:
                    participant.after_commit(connection)
            finally:
                # Even if we saw no write: it may have been made by a function, or on the driver's connection.
                if self.unsent:
                    self.unsent.send(connection.dialect)

    def _follow_settings(self, connection: Connection) -> Settings:
        settings: Settings = connection.info.setdefault(_SETTINGS, Settings())
        settings.begin(self._opened)
        self.followed = settings
        return settings

    def _publish(self, settings: Settings) -> None:
        self.settings, self._options = settings.choice, None
        if settings.kept:
            self._database.has_left_over = True
            self._database.left_over.add(settings)
        else:
            self._database.left_over.discard(settings)


def work_of(connection: Connection) -> Work | None:
    if (root := connection.get_transaction()) is None:
        return None
    work: Work | None = getattr(connection, WORK, None)
    if work is None:  # It began before the hooks were installed.
        work = Work(root, connection)
        work.note_write()
    return work


def _is_pending(connection: Connection) -> bool:
    """Whether the database itself is in a transaction. SQLAlchemy says so under autocommit too."""
    answer = in_transaction(connection.connection.driver_connection)
    if answer is None:
        return not (_TELLS_OF_AUTOCOMMIT and connection._is_autocommit_isolation())
    return answer


def _finish_statement(context: Any) -> None:
    """`sqlite3` commits a statement with RETURNING only as its last row is fetched. So fetch them now."""
    cursor = context.cursor
    if context.dialect.name != "sqlite" or context.dialect.is_async or cursor.description is None:
        return
    if context.execute_style.name == "INSERTMANYVALUES":
        if require(context, "fetchall_for_returning"):
            rows = iter(cursor.fetchall())
            context.fetchall_for_returning = lambda cursor: [*rows, *cursor.fetchall()]
    elif require(context, "cursor_fetch_strategy") and require(cursors, "FullyBufferedCursorFetchStrategy"):
        context.cursor_fetch_strategy = cursors.FullyBufferedCursorFetchStrategy(cursor)
