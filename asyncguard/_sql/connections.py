"""Follows the transactions of every SQLAlchemy connection. Importing this module installs its hooks.

The engine's `commit` event comes before the COMMIT, and none comes after. So `commit` itself is wrapped.
"""

import logging
import weakref
from collections.abc import Awaitable, Callable, Sequence
from functools import wraps
from typing import Any, Protocol, TypeVar

from sqlalchemy import Connection, Dialect, Engine, Pool, QueuePool, RootTransaction, event
from sqlalchemy.util import await_only

from asyncguard._core.nesting import always, doubt_loads, enclosing_loads, forget_ended, join, note_borrowing
from asyncguard._core.store import Change
from asyncguard._core.transactions import Sender
from asyncguard._sql.arguments import FINDERS
from asyncguard._sql.drivers import in_transaction
from asyncguard._sql.statements import classify
from asyncguard._sync.portal import PORTAL
from asyncguard._tokens import tick

logger = logging.getLogger("asyncguard")

T = TypeVar("T")

_SEES_EACH_COMMIT = ("AUTOCOMMIT", "READ COMMITTED")
_ISOLATION_IS_UNKNOWN = "asyncguard.isolation_is_unknown"
_OPENED_AT = "_asyncguard_opened_at"


class Participant(Protocol):
    """Has work to do around the commit of one transaction."""

    def after_statement(self, connection: Connection, sql: str) -> None: ...

    def before_commit(self, connection: Connection) -> None: ...

    def after_commit(self, connection: Connection) -> None:
        """Also if the commit has raised, which does not prove that it failed."""


class _Resender(dict[Change, None]):
    def __init__(self, send: Sender) -> None:
        self._send = send

    def after_statement(self, connection: Connection, sql: str) -> None:
        pass

    def before_commit(self, connection: Connection) -> None:
        pass

    def after_commit(self, connection: Connection) -> None:
        wait_for(connection.dialect, lambda: self._send([*self]))


class Work:
    """One transaction on one connection, as the core's `Transaction`."""

    def __init__(self, root: RootTransaction) -> None:
        self.participants: dict[object, Participant] = {}
        self._root = weakref.ref(root)  # A context that has joined it must not keep a connection out.
        self._pool = root.connection.engine.pool
        self._is_dirty = False
        self._first_statement: int | None = None  # a tick, which its snapshot is no older than
        self._isolation_is_unknown = False

    @property
    def is_open(self) -> bool:
        return (root := self._root()) is not None and root.is_active

    @property
    def has_written(self) -> bool:
        return self._is_dirty and self.is_open

    @property
    def starves_a_load(self) -> bool:
        pool = self._pool
        is_exhausted = not isinstance(pool, QueuePool) or 0 <= pool._max_overflow <= pool.overflow()
        return self.is_open and is_exhausted and bool(_WAITING_LOADS.get(pool))

    def send_again(self, send: Sender, changes: Sequence[Change]) -> None:
        resender = self.participants.setdefault(send, _Resender(send))
        assert isinstance(resender, _Resender)
        resender.update(dict.fromkeys(changes))

    def note_write(self) -> None:
        self._is_dirty = True
        join(self)
        doubt_loads(self._is_uncommitted)

    def before_statement(self, connection: Connection, sql: str) -> None:
        statement = classify(sql)
        if statement.writes or self._is_dirty:
            self.note_write()
        if statement.sets_default_isolation:
            connection.info[_ISOLATION_IS_UNKNOWN] = True
        self._isolation_is_unknown |= statement.sets_isolation
        note_borrowing(getattr(connection, _OPENED_AT, 0))
        if self._first_statement is None:
            self._first_statement = tick()
        elif next(enclosing_loads(), None) is not None and self._keeps_a_snapshot(connection):
            # B commits and invalidates; our load begins, and finds its fence in order; we read the old row.
            doubt_loads(always, begun_after=self._first_statement)

    def after_statement(self, connection: Connection, sql: str) -> None:
        for participant in [*self.participants.values()]:
            participant.after_statement(connection, sql)
        if not self._is_dirty and classify(sql).calls_functions and _has_an_id(connection):
            self.note_write()
        if self._is_dirty and not _is_pending(connection):  # autocommit, or text("COMMIT")
            # A load may have read what a text("ROLLBACK") has now undone.
            if "rollback" in sql[:100].lower():
                doubt_loads(always)
            self.commit(connection, lambda: None)

    def commit(self, connection: Connection, commit: Callable[[], None]) -> None:
        if not self._is_dirty:  # With nothing written, an invalidation cannot have come too early.
            return commit()
        participants, self.participants = [*self.participants.values()], {}
        for participant in participants:
            participant.before_commit(connection)
        try:
            commit()
            self._is_dirty, self._first_statement = False, None
        finally:
            for participant in participants:
                participant.after_commit(connection)

    def _is_uncommitted(self) -> bool:
        return self._is_dirty

    def _keeps_a_snapshot(self, connection: Connection) -> bool:
        level = (
            connection.get_execution_options().get("isolation_level") or connection.default_isolation_level
        )
        is_unknown = self._isolation_is_unknown or _ISOLATION_IS_UNKNOWN in connection.info
        is_fresh = not is_unknown and str(level).upper().replace("_", " ") in _SEES_EACH_COMMIT
        return not is_fresh and _is_pending(connection)


_WORK: "weakref.WeakKeyDictionary[RootTransaction, Work]" = weakref.WeakKeyDictionary()
_WAITING_LOADS: "weakref.WeakKeyDictionary[Pool, set[object]]" = weakref.WeakKeyDictionary()


def work_of(connection: Connection) -> Work | None:
    if (root := connection.get_transaction()) is None:
        return None
    if (work := _WORK.get(root)) is None:  # It began before the hooks were installed.
        work = _WORK[root] = Work(root)
        work.note_write()
    return work


def wait_for(dialect: Dialect, begin: Callable[[], Awaitable[T]]) -> T | None:
    """Await the cache from SQLAlchemy's synchronous code. Its trouble must not pass for the database's."""

    async def work() -> T | None:
        try:
            return await begin()
        except Exception:
            logger.exception("the cache could not be told of a transaction")
            return None

    return await_only(work()) if dialect.is_async else PORTAL.run(work())


def _is_pending(connection: Connection) -> bool:
    """Whether the database itself is in a transaction. SQLAlchemy says so under autocommit too."""
    answer = in_transaction(connection.connection.driver_connection)
    return not connection._is_autocommit_isolation() if answer is None else answer


def _has_an_id(connection: Connection) -> bool:
    """PostgreSQL gives a transaction an id at its first write, even one in a function that SELECT calls."""
    if connection.dialect.name != "postgresql" or not _is_pending(connection):
        return False
    cursor = connection.connection.cursor()
    try:
        cursor.execute("SELECT txid_current_if_assigned()")
        return cursor.fetchall()[0][0] is not None
    finally:
        cursor.close()


def _before_statement(connection: Connection, cursor: object, sql: str, *_: object) -> None:
    if (work := work_of(connection)) is not None:
        work.before_statement(connection, sql)


def _after_statement(connection: Connection, cursor: object, sql: str, *_: object) -> None:
    if (work := work_of(connection)) is not None:
        work.after_statement(connection, sql)


def around(cls: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """Wrap a method for which SQLAlchemy has no event. The wrapper gets the original first."""

    def install(wrapper: Callable[..., Any]) -> None:
        original = getattr(cls, name)
        setattr(cls, name, wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))

    return install


def stamp(opened: object) -> None:
    vars(opened)[_OPENED_AT] = tick()


def opened_at(opened: object) -> int:
    return int(vars(opened).get(_OPENED_AT, 0))


@around(RootTransaction, "__init__")
def _begin(begin: Callable[..., None], root: RootTransaction, connection: Connection) -> None:
    note_borrowing(opened_at(connection))
    begin(root, connection)
    _WORK[root] = work = Work(root)
    join(work)


@around(RootTransaction, "commit")
def _commit(commit: Callable[..., None], root: RootTransaction) -> None:
    if (work := _WORK.get(root)) is None or not root.is_active:
        return commit(root)
    try:
        work.commit(root.connection, lambda: commit(root))
    finally:
        forget_ended()


@around(Pool, "connect")
def _check_out(connect: Callable[..., T], pool: Pool) -> T:
    if next(enclosing_loads(), None) is None:
        return connect(pool)
    waiting = _WAITING_LOADS.setdefault(pool, set())
    waiting.add(load := object())
    try:
        return connect(pool)
    finally:
        waiting.discard(load)


event.listen(Engine, "engine_connect", stamp)
event.listen(Engine, "before_cursor_execute", _before_statement)
event.listen(Engine, "after_cursor_execute", _after_statement)
FINDERS["sqlalchemy.Connection"] = work_of
FINDERS["sqlalchemy.AsyncConnection"] = lambda it: it.sync_connection and work_of(it.sync_connection)
