"""Follows the transactions of every SQLAlchemy connection. Importing this module installs its hooks.

The engine's `commit` event comes before the COMMIT, and none comes after. So `commit` itself is wrapped.
No other event of an engine is used either, as one listener slows all its statements. A dialect's are cheap.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from sqlalchemy import Connection, Dialect, Engine, RootTransaction, TwoPhaseTransaction, event
from sqlalchemy.engine import cursor as cursors

from asyncguard._core.context.choices import Choices, note_lock, note_use
from asyncguard._core.context.nesting import (
    Opened,
    always,
    doubt_loads,
    forget_ended,
    is_in_a_load,
    join,
    note_borrowing,
)
from asyncguard._core.context.transactions import NO_CHOICE, Choice, Sender
from asyncguard._core.store import Change
from asyncguard._sql.arguments import BY_NAME
from asyncguard._sql.drivers import in_transaction
from asyncguard._sql.settings import ANY_NAME, UNKNOWN, Assignment, Settings, assignments, note_assignment
from asyncguard._sql.statements import PLAIN_READ, PLAIN_WRITE, Statement, classify
from asyncguard._sql.transactions.databases import choice_of_engine, database_of
from asyncguard._sql.transactions.functions import effects_of
from asyncguard._sql.transactions.hooks import EXECUTE_EVENTS, Method, around, require, wrap
from asyncguard._sql.transactions.pools import keeps_a_load_waiting
from asyncguard._sql.transactions.resend import Unsent
from asyncguard._tokens import tick

_SEES_EACH_COMMIT = ("AUTOCOMMIT", "READ COMMITTED")
_ISOLATION_IS_UNKNOWN = "asyncguard.isolation_is_unknown"
_BEFORE_EACH_COMMIT = "_asyncguard_before_each_commit"
_OPENED = "_asyncguard_opened"
_SETTINGS = "asyncguard.settings"
_WORK = "_asyncguard_work"
_TELLS_OF_AUTOCOMMIT = require(Connection, "_is_autocommit_isolation")


class Participant(Protocol):
    """Has work to do around the commit of one transaction."""

    def after_statement(self, connection: Connection, sql: str) -> None: ...

    def before_commit(self, connection: Connection) -> None:
        """Also if the transaction is not known to have written."""

    def after_commit(self, connection: Connection) -> None:
        """Also if the commit has raised, which does not prove that it failed."""


class Work:
    """One transaction on one connection, as the core's `Transaction`."""

    # Most transactions never change these, and so do not pay for setting them.
    settings = _choice = NO_CHOICE
    _is_dirty = _holds_locks = _has_saved = _isolation_is_unknown = False
    _was_pending = False  # after its last write. Only an unusual statement ends that, short of an error.
    _first_statement: int | None = None  # a tick, which its snapshot is no older than
    _settings: Settings | None = None
    _unsent: Unsent | None = None
    _options: object = None  # under which `_choice` was worked out, or None if it must be again

    def __init__(self, root: RootTransaction, connection: Connection) -> None:
        setattr(connection, _WORK, self)
        self.participants: dict[object, Participant] = {}
        self._root = weakref.ref(root)  # A context that has joined it must not keep a connection out.
        self._pool = connection.engine.pool
        self._database = database = database_of(connection.engine)
        self._opened: Opened | None = getattr(connection, _OPENED, None)
        if database.has_left_over and _SETTINGS in connection.info:
            self._follow_settings(connection)

    @property
    def is_open(self) -> bool:
        return getattr(self._root(), "is_active", False)

    @property
    def has_written(self) -> bool:
        return (self._is_dirty or self._holds_locks) and self.is_open

    @property
    def is_plain(self) -> bool:
        is_special = self._is_dirty or self._holds_locks or self.settings
        return not is_special and getattr(self._root(), "is_active", False)

    @property
    def choice(self) -> Choice:
        if (root := self._root()) is None:
            return NO_CHOICE
        if (options := root.connection.get_execution_options()) is not self._options:
            self._options = options
            self._choice = self._choice_under(root.connection, options) | self.settings
        return self._choice

    @property
    def chosen_at(self) -> int:
        return 0 if self._settings is None else self._settings.changed_at

    @property
    def opened_at(self) -> int:
        return 0 if self._opened is None else self._opened.at

    @property
    def starves_a_load(self) -> bool:
        return self.is_open and keeps_a_load_waiting(self._pool)

    def send_again(self, send: Sender, changes: Sequence[Change]) -> None:
        self._unsent = self._unsent or Unsent()
        self._unsent.add(send, changes)

    def note_write(self) -> None:
        self._is_dirty = True
        join(self)
        if is_in_a_load():
            doubt_loads(self._is_uncommitted)

    def before_statement(self, connection: Connection, statement: Statement, context: Any) -> bool:
        """Gives whether `after_statement` has anything to do."""
        if is_in_a_load():
            self._note_use_by_a_load(connection, context)
        if self._first_statement is None:
            self._first_statement = tick()
        if not self._is_dirty:
            if statement is PLAIN_READ:
                return bool(self.participants or self._holds_locks or self._settings)
        elif self._was_pending and (statement is PLAIN_WRITE or statement is PLAIN_READ):
            self.note_write()
            return bool(self.participants or self._unsent or self._settings)
        self._note_effects(connection, statement)
        return True

    def _note_use_by_a_load(self, connection: Connection, context: Any) -> None:
        note_borrowing(self._opened)
        note_use(self._choice_under(connection, context.execution_options), self.opened_at)
        note_use(self.settings, self.opened_at, self.chosen_at)
        if self._first_statement is not None and self._keeps_a_snapshot(connection):
            # B commits and invalidates; our load begins, and its fence is in order; we read the old row.
            doubt_loads(always, begun_after=self._first_statement)

    def _note_effects(self, connection: Connection, statement: Statement) -> None:
        if statement.writes or self._is_dirty:
            self.note_write()
            if statement.rolls_back:  # A load may have read what this undoes, and the rest may commit.
                doubt_loads(always)
        if statement.locks:
            self._holds_locks = True
            join(self)
            note_lock()
        if statement.sets_isolation:
            self._isolation_is_unknown = True
            if statement.sets_default_isolation:
                connection.info[_ISOLATION_IS_UNKNOWN] = True

    def after_statement(
        self, connection: Connection, statement: Statement, sql: str, parameters: Any, context: Any
    ) -> None:
        for participant in [*self.participants.values()] if self.participants else ():
            participant.after_statement(connection, sql)
        if statement.functions and not self._is_dirty:
            self._ask_about(connection, statement.functions)
        if statement.sets or statement.saves or self._settings is not None:
            self._note_settings(connection, statement, assignments(sql, parameters) if statement.sets else ())
        if self._is_dirty or self._holds_locks:
            self._was_pending = _is_pending(connection)
            if not self._was_pending:
                if self.participants or self._unsent:
                    _finish_statement(context)
                self._on_autocommit(connection)

    def on_error(self, connection: Connection, *, is_of_statement: bool) -> None:
        """PostgreSQL will now answer COMMIT by rolling back, and raise nothing."""
        if self._is_dirty:
            doubt_loads(always)
        if self._settings is not None:
            self._settings.on_error()
        if self._is_dirty and is_of_statement and self.is_open and not _is_pending(connection):
            self._on_autocommit(connection)  # An `executemany` may have failed halfway.

    def _on_autocommit(self, connection: Connection) -> None:
        """Or after a text("COMMIT"). PREPARE TRANSACTION only looks like that."""
        self._holds_locks = self._was_pending = False
        if self._is_dirty and type(self._root()) is not TwoPhaseTransaction:
            self.commit(connection, lambda: None)

    def commit(self, connection: Connection, commit: Callable[[], None]) -> None:
        participants, self.participants = [*self.participants.values()], {}
        for participant in participants:
            participant.before_commit(connection)
        try:
            commit()
            self._is_dirty, self._first_statement = False, None
            self._commit_settings()
        finally:
            try:
                for participant in participants:
                    participant.after_commit(connection)
            finally:
                # Even if we saw no write: it may have been made by a function, or on the driver's connection.
                if self._unsent:
                    self._unsent.send(connection.dialect)

    def _choice_under(self, connection: Connection, options: Any) -> Choice:
        database = self._database
        return database.choice | database.schemas(options) | database.on_checkout(connection.engine)

    def _ask_about(self, connection: Connection, functions: frozenset[str]) -> None:
        effects = effects_of(connection, functions)
        if effects.has_written and _is_pending(connection):
            self.note_write()
        if effects.locks:
            self._holds_locks = True
            note_lock()
        if effects.sets:
            unknown = Assignment(ANY_NAME, UNKNOWN, effects.sets_only_locally)
            self._note_settings(connection, classify(""), [unknown])

    def _follow_settings(self, connection: Connection) -> Settings:
        settings: Settings = connection.info.get(_SETTINGS) or connection.info.setdefault(
            _SETTINGS, Settings()
        )
        settings.begin(self._opened)
        if self._has_saved:
            settings.on_savepoint()
        self._settings, self.settings, self._options = settings, settings.choice, None
        return settings

    def _note_settings(
        self, connection: Connection, statement: Statement, made: Iterable[Assignment]
    ) -> None:
        self._has_saved |= statement.saves
        for assignment in made:
            (self._settings or self._follow_settings(connection)).assign(assignment)
            note_assignment(assignment)
        if (settings := self._settings) is None:
            return
        # Elsewhere no rollback undoes a SET.
        is_pending = connection.dialect.name == "postgresql" and _is_pending(connection)
        settings.after(statement, is_pending=is_pending)
        self._note_kept(settings)
        join(self)

    def _commit_settings(self) -> None:
        if self._settings is not None:
            self._settings.end(is_committed=True)
            self._note_kept(self._settings)

    def _note_kept(self, settings: Settings) -> None:
        self.settings, self._options = settings.choice, None
        if settings.kept:
            self._database.has_left_over = True
            self._database.left_over.add(settings)
        else:
            self._database.left_over.discard(settings)

    def _is_uncommitted(self) -> bool:
        return self._is_dirty

    def _keeps_a_snapshot(self, connection: Connection) -> bool:
        return not self.sees_each_commit(connection) and _is_pending(connection)

    def sees_each_commit(self, connection: Connection) -> bool:
        level = (
            connection.get_execution_options().get("isolation_level") or connection.default_isolation_level
        )
        is_unknown = self._isolation_is_unknown or _ISOLATION_IS_UNKNOWN in connection.info
        return not is_unknown and str(level).upper().replace("_", " ") in _SEES_EACH_COMMIT


def work_of(connection: Connection) -> Work | None:
    if (root := connection.get_transaction()) is None:
        return None
    work: Work | None = getattr(connection, _WORK, None)
    if work is None:  # It began before the hooks were installed.
        work = Work(root, connection)
        work.note_write()
    return work


def join_connection(connection: Connection) -> Choices:
    if (work := work_of(connection)) is not None:
        join(work)
        choice = work.choice
    else:
        database = database_of(connection.engine)
        choice = database.choice | database.schemas(connection.get_execution_options())
        choice |= database.before_checkout(connection.engine)
    if is_in_a_load():  # A hit runs no statement, and the loads around it are built on it.
        note_use(choice, _opened_at(connection), 0 if work is None else work.chosen_at)
    return (choice,)


def join_engine(engine: Engine) -> Choices:
    choice = choice_of_engine(engine)
    if is_in_a_load():
        note_use(choice, tick())
    return (choice,)


def before_each_commit(engine: Engine, call: Callable[[Connection], object]) -> None:
    """In time for `call` to add a participant. Kept on the dialect, which the engine's proxies share."""
    vars(engine.dialect).setdefault(_BEFORE_EACH_COMMIT, []).append(call)


def _opened_at(connection: Connection) -> int:
    opened: Opened | None = getattr(connection, _OPENED, None)
    return 0 if opened is None else opened.at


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


def _follow_statements(name: str) -> None:
    """No event comes after a statement. So where that matters, this listener runs the statement itself."""

    def execute(cursor: object, sql: str, *rest: Any) -> bool:
        if (context := rest[-1]) is None:  # a dialect's own statement
            return False
        connection = context.root_connection
        # A listener for "begin" may run statements, while the connection has no transaction to show yet.
        work = getattr(connection, _WORK, None) or work_of(connection)
        if work is None or not work.before_statement(connection, statement := classify(sql), context):
            return False
        for listener in getattr(context.dialect.dispatch, name):
            if listener is not execute and listener(cursor, sql, *rest):
                break
        else:
            getattr(context.dialect, name)(cursor, sql, *rest)
        work.after_statement(connection, statement, sql, rest[0] if len(rest) > 1 else (), context)
        return True

    # First of all, as another may run the statement too. `event.listen` ignores `insert` for a dialect.
    if require(event.registry, "_EventKey") and require(event.registry._EventKey, "base_listen"):
        event.registry._EventKey(Dialect, name, execute, Dialect).base_listen(insert=True)  # type: ignore[type-var]
    else:
        event.listen(Engine, name, execute)


def _on_error(context: Any) -> None:
    if (work := getattr(context.connection, _WORK, None)) is not None:
        is_of_statement = context.execution_context is not None and not context.is_disconnect
        work.on_error(context.connection, is_of_statement=is_of_statement)


@wrap(Connection, "__init__")
def _connect(init: Method) -> Method:
    def connect(connection: Connection, /, *args: Any, **kwargs: Any) -> None:
        setattr(connection, _OPENED, Opened.now())
        init(connection, *args, **kwargs)

    return connect


@wrap(RootTransaction, "__init__")
def _begin(init: Method) -> Method:
    def begin(root: RootTransaction, connection: Connection, /, *args: Any, **kwargs: Any) -> None:
        if is_in_a_load():
            note_borrowing(getattr(connection, _OPENED, None))
        work = Work(root, connection)
        init(root, connection, *args, **kwargs)
        join(work)

    return begin


@around(RootTransaction, "commit")
def _commit(commit: Callable[..., None], root: RootTransaction) -> None:
    if not root.is_active or (work := work_of(root.connection)) is None:
        return commit(root)
    for call in vars(root.connection.dialect).get(_BEFORE_EACH_COMMIT, ()):
        call(root.connection)
    try:
        work.commit(root.connection, lambda: commit(root))
    finally:
        forget_ended()


for _name in EXECUTE_EVENTS:
    _follow_statements(_name)
event.listen(Engine, "handle_error", _on_error)
BY_NAME["sqlalchemy.Engine"] = join_engine
BY_NAME["sqlalchemy.AsyncEngine"] = lambda it: join_engine(it.sync_engine)
BY_NAME["sqlalchemy.Connection"] = join_connection
BY_NAME["sqlalchemy.AsyncConnection"] = lambda it: (
    join_connection(it.sync_connection) if it.sync_connection else join_engine(it.sync_engine)
)
