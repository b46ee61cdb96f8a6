"""Follows the transactions of Django's connections. Importing this module installs its hooks."""

from collections import defaultdict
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
from asyncguard._sql.drivers import in_transaction, untraced
from asyncguard._sql.statements import Statement, classify
from asyncguard._sql.transactions.functions import Functions
from asyncguard._sql.transactions.hooks import around
from asyncguard._sql.transactions.settings import Settings, assignments
from asyncguard._sql.transactions.state import State
from asyncguard._tokens import tick

_STATE, _HAS_SET_ISOLATION = "_asyncguard_state", "_asyncguard_has_set_isolation"
_FUNCTIONS: defaultdict[str, Functions] = defaultdict(Functions)  # by the alias of the database


class _Atomic(State):
    """One transaction. Between two, it stands for the settings alone."""

    followed: Settings
    is_begun = has_ended = False

    def __init__(self, settings: Settings) -> None:
        self.followed = settings

    @property
    def is_open(self) -> bool:
        return not self.has_ended and (self.is_begun or bool(self.settings))

    @property
    def settings(self) -> Choice:
        return self.followed.choice

    def send_again(self, send: Sender, changes: Sequence[Change]) -> None:
        if self.is_begun:
            super().send_again(send, changes)


def _state_of(database: Any) -> _Atomic:
    state: _Atomic = vars(database).get(_STATE) or vars(database).setdefault(_STATE, _Atomic(Settings()))
    return state


def _sees_each_commit(database: Any, state: _Atomic) -> bool:
    level = database.settings_dict["OPTIONS"].get("isolation_level", "read committed")
    is_unknown = state.isolation_is_unknown or hasattr(database, _HAS_SET_ISOLATION)
    is_committed = "committed" in getattr(level, "name", str(level)).lower()
    return is_committed and not is_unknown and database.vendor != "sqlite"


def _before_statement(database: Any, state: _Atomic, statement: Statement) -> None:
    if is_in_a_load():
        note_use(state.settings, 0, state.chosen_at)
        if state.first_statement and not _sees_each_commit(database, state):
            doubt_loads(always, begun_after=state.first_statement)
    if statement.sets_default_isolation:
        setattr(database, _HAS_SET_ISOLATION, True)
    if not database.autocommit:
        state.is_begun, state.first_statement = True, state.first_statement or tick()
        state.note_text(statement)
    elif statement.locks:
        note_lock()


def _after_statement(database: Any, state: _Atomic, statement: Statement, sql: str, parameters: Any) -> None:
    is_postgres = database.vendor == "postgresql"
    made = [*assignments(sql, parameters)] if statement.sets else []
    if is_postgres:
        made += state.note_calls(statement, _FUNCTIONS[database.alias], database.connection)
        state.holds_locks &= state.is_begun  # Under autocommit they have ended with the statement.
    if made or state.chosen_at or statement.saves:
        is_pending = is_postgres and bool(in_transaction(database.connection))
        state.followed.after(statement, made, is_pending=is_pending)


def _run(run: Callable[..., Any], cursor: Any, sql: Any, *args: Any, **kwargs: Any) -> Any:
    database, state = cursor.db, _state_of(cursor.db)
    # psycopg takes bytes too, and what `psycopg.sql` has composed.
    text = sql.as_string(untraced(database.connection)) if hasattr(sql, "as_string") else sql
    text = text.decode(errors="replace") if isinstance(text, bytes) else str(text)
    _before_statement(database, state, statement := classify(text))
    try:
        result = run(cursor, sql, *args, **kwargs)
        _after_statement(database, state, statement, text, args[0] if args else kwargs.get("params"))
        return result
    except Exception:
        state.note_error()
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


@around(CursorWrapper, "callproc")
def _call(call: Callable[..., Any], cursor: Any, procname: str, *args: Any, **kwargs: Any) -> Any:
    return _run(lambda *_: call(cursor, procname, *args, **kwargs), cursor, f"CALL {procname}()")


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
        if unsent:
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
