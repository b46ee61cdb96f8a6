"""Follows the transactions of Django's connections. Importing this module installs its hooks."""

from collections.abc import Callable, Sequence
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper  # type: ignore[import-untyped]
from django.db.backends.utils import CursorWrapper  # type: ignore[import-untyped]

from asyncguard._core.context.choices import note_lock, note_use
from asyncguard._core.context.nesting import (
    FRAME,
    always,
    doubt_loads,
    forget_ended,
    is_in_a_load,
    join,
    leave,
)
from asyncguard._core.context.transactions import Choice, Sender
from asyncguard._core.store import Change
from asyncguard._sql.drivers import in_transaction
from asyncguard._sql.settings import Settings, assignments, note_assignment
from asyncguard._sql.statements import Statement, classify
from asyncguard._sql.transactions.hooks import around
from asyncguard._sql.transactions.resend import Unsent
from asyncguard._tokens import tick

_STATE = "_asyncguard_state"


class _Atomic:
    """One transaction, as the core's `Transaction`. Between two, it stands for the settings alone."""

    starves_a_load = False  # Each thread has a connection of its own.

    def __init__(self, settings: Settings) -> None:
        self.followed = settings
        self.unsent = Unsent()
        self.first_statement: int | None = None  # a tick
        self.is_begun = self.is_dirty = self.holds_locks = self.has_ended = False

    @property
    def is_open(self) -> bool:
        return not self.has_ended and (self.is_begun or bool(self.settings))

    @property
    def has_written(self) -> bool:
        return (self.is_dirty or self.holds_locks) and not self.has_ended

    @property
    def is_plain(self) -> bool:
        return self.is_open and not (self.has_written or self.settings)

    @property
    def settings(self) -> Choice:
        return self.followed.choice

    choice = settings
    opened_at = 0

    @property
    def chosen_at(self) -> int:
        return self.followed.changed_at

    def send_again(self, send: Sender, changes: Sequence[Change]) -> None:
        if self.is_begun:
            self.unsent.add(send, changes)

    def is_uncommitted(self) -> bool:
        return self.is_dirty


def _state_of(database: Any) -> _Atomic:
    state: _Atomic = vars(database).get(_STATE) or vars(database).setdefault(_STATE, _Atomic(Settings()))
    return state


def _keeps_a_snapshot(database: Any) -> bool:
    level = database.settings_dict["OPTIONS"].get("isolation_level", "read committed")
    return database.vendor == "sqlite" or "committed" not in getattr(level, "name", str(level)).lower()


def _before_statement(database: Any, state: _Atomic, statement: Statement) -> None:
    if is_in_a_load():
        note_use(state.settings, 0, state.chosen_at)
        if state.first_statement is not None and _keeps_a_snapshot(database):
            doubt_loads(always, begun_after=state.first_statement)
        if statement.locks:
            note_lock()
    if not database.autocommit:
        state.is_begun, state.first_statement = True, state.first_statement or tick()
        state.holds_locks |= statement.locks
        state.is_dirty |= statement.writes
        if state.is_dirty:  # After a rollback to a savepoint, the rest may yet commit.
            doubt_loads(always if statement.rolls_back else state.is_uncommitted)


def _run(run: Callable[..., Any], cursor: Any, sql: Any, *args: Any, **kwargs: Any) -> Any:
    database, state = cursor.db, _state_of(cursor.db)
    statement = classify(sql if isinstance(sql, str) else "CALL")
    _before_statement(database, state, statement)
    try:
        result = run(cursor, sql, *args, **kwargs)
        if statement.sets:
            for assignment in assignments(sql, args[0] if args else kwargs.get("params")):
                state.followed.assign(assignment)
                note_assignment(assignment)
        if state.chosen_at or statement.saves:
            is_pending = database.vendor == "postgresql" and bool(in_transaction(database.connection))
            state.followed.after(statement, is_pending=is_pending)
        return result
    except Exception:
        state.followed.on_error()
        if state.is_dirty:
            doubt_loads(always)
        raise
    finally:
        if state.is_open:
            join(state)


def _end(database: Any, settings: Settings | None, *, is_committed: bool = False) -> None:
    """The next has these settings, or those that this one leaves."""
    state = _state_of(database)
    state.has_ended = True
    state.is_dirty &= not is_committed
    state.followed.end(is_committed=is_committed)
    following = vars(database)[_STATE] = _Atomic(settings or state.followed)
    forget_ended()
    if following.is_open:
        join(following)


around(CursorWrapper, "execute")(_run)
around(CursorWrapper, "executemany")(_run)
around(CursorWrapper, "callproc")(_run)  # A name is no harmless statement, so it counts as a write.


@around(BaseDatabaseWrapper, "set_autocommit")
def _begin(set_autocommit: Callable[..., None], database: Any, *args: Any, **kwargs: Any) -> None:
    """So that an invalidation which comes before the first statement is sent again too."""
    set_autocommit(database, *args, **kwargs)
    if not database.autocommit:
        state = _state_of(database)
        state.is_begun = True
        join(state)


@around(BaseDatabaseWrapper, "commit")
def _commit(commit: Callable[..., None], database: Any) -> None:
    unsent = _state_of(database).unsent
    try:
        commit(database)
        _end(database, None, is_committed=True)
    finally:  # An error does not prove that it failed.
        unsent.send(None)


@around(BaseDatabaseWrapper, "rollback")
def _roll_back(roll_back: Callable[..., None], database: Any) -> None:
    roll_back(database)
    _end(database, None)


@around(BaseDatabaseWrapper, "close")
def _close(close: Callable[..., None], database: Any) -> None:
    close(database)
    if database.connection is None or database.closed_in_transaction:
        _end(database, Settings())


@around(BaseDatabaseWrapper, "connect")
def _connect(connect: Callable[..., None], database: Any) -> None:
    """What is set on connecting is the same for all."""
    entered = FRAME.set(None)  # and no choice of the loader that happens to connect
    try:
        connect(database)
    finally:
        leave(entered)
    _end(database, Settings(), is_committed=True)
