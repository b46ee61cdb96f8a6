"""Follows every SQLAlchemy session. Importing this module installs its hooks.

A session adds changes that it has not flushed to its connections' transactions. A context joins it by
using it in any way, as FastAPI runs each plain dependency and endpoint in a context of its own. A task
joins it by opening it, as its first statement may be made in a child task.
"""

import asyncio
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from sqlalchemy import Connection, event
from sqlalchemy.orm import Session, SessionTransaction

from asyncguard._core.nesting import (
    Opened,
    enclosing_loads,
    forget_ended,
    is_in_a_load,
    join,
    note_borrowing,
)
from asyncguard._core.policy import Policy
from asyncguard._core.store import Change
from asyncguard._core.transactions import Sender
from asyncguard._sql.arguments import FINDERS
from asyncguard._sql.transactions.connections import Work, work_of
from asyncguard._sql.transactions.hooks import around
from asyncguard._sql.transactions.identity import Reads
from asyncguard._sql.transactions.resend import Unsent

_UNIT = "_asyncguard_unit"
_MOST_EXPECTED = 8  # A task that opens more is handing them out, and each call would check them all.


class _Unit:
    """A session, as the core's `Transaction`."""

    def __init__(self, session: Session, opened: Opened | None) -> None:
        vars(session)[_UNIT] = self
        self.opened = opened
        self.is_expected = False  # a task has opened it and not closed it, so a transaction may yet begin
        self._session = weakref.ref(session)
        self._works: list[Work] = []
        self._unsent = Unsent()  # for the connections that its transaction has yet to take

    @property
    def is_open(self) -> bool:
        return (session := self._session()) is not None and (self.is_expected or session.in_transaction())

    @property
    def has_written(self) -> bool:
        if (session := self._session()) is None:
            return False
        for work in self._all_works(session):  # Each hit in a transaction asks, and `any` would cost it more.
            if work.has_written:
                return True
        return not session._is_clean()

    @property
    def starves_a_load(self) -> bool:
        return any(work.starves_a_load for work in self._all_works(self._session()))

    def send_again(self, send: Sender, changes: Sequence[Change]) -> None:
        if (session := self._session()) is not None and session.in_transaction():
            self._unsent.add(send, changes)
        for work in self._all_works(session):
            work.send_again(send, changes)

    def on_connection(self, connection: Connection) -> None:
        if (work := work_of(connection)) is not None and work not in self._works:
            self._works.append(work)
            for send, changes in self._unsent.items():
                work.send_again(send, [*changes])

    def on_end(self) -> None:
        self._works = []
        self._unsent.clear()

    def _all_works(self, session: Session | None) -> list[Work]:
        """One that is bound to a connection is part of its transaction, before it has used it too."""
        bind = None if session is None else session.bind
        work = work_of(bind) if isinstance(bind, Connection) else None
        return self._works if work is None else [*self._works, work]


class _Modified(set[Any]):
    """Stands in for a session's set of changed objects: no event tells of `user.role = "admin"`."""

    __slots__ = ("unit",)
    unit: _Unit

    def add(self, state: Any) -> None:
        set.add(self, state)
        join(self.unit)


def _unit_of(session: Session) -> _Unit:
    unit: _Unit = vars(session).get(_UNIT) or _Unit(session, None)  # which is older than the hooks
    return unit


def _find(session: Session) -> _Unit | Work | None:
    if (unit := _unit_of(session)).is_open:
        return unit
    return work_of(session.bind) if isinstance(session.bind, Connection) else None


def _note_if_left_open(unit: _Unit, policy: Policy) -> bool:
    """A session that its loader leaves open is for someone else to close, such as a `scoped_session`."""
    if unit.is_open:
        policy.borrowing.note()
    return False


@around(Session, "__init__")
def _open(init: Callable[..., None], session: Session, /, *args: Any, **kwargs: Any) -> None:
    init(session, *args, **kwargs)
    unit = _Unit(session, Opened.now())
    # Not outside a task: one that is opened on import would be joined by every context to come.
    if asyncio._get_running_loop() is not None and len(forget_ended()) < _MOST_EXPECTED:
        unit.is_expected = True
        join(unit)
    for load in enclosing_loads():
        load.dependencies.add_doubt(partial(_note_if_left_open, unit, load.request.policy))


@around(Session, "_autobegin_t")
def _use(begin: Callable[..., Any], session: Session, /, *args: Any, **kwargs: Any) -> Any:
    """Whatever reads, adds or deletes comes here first."""
    unit, identity_map = _unit_of(session), session.identity_map
    if is_in_a_load():
        note_borrowing(unit.opened)
    if type(identity_map._modified) is not _Modified:  # `close` and `expunge_all` make a new map
        modified = identity_map._modified = _Modified(identity_map._modified)
        modified.unit = unit
        Reads(identity_map, unit.opened)
    transaction = begin(session, *args, **kwargs)
    join(unit)
    return transaction


@around(Session, "_close_impl")
def _close(close: Callable[..., None], session: Session, /, *args: Any, **kwargs: Any) -> None:
    _unit_of(session).is_expected = False
    close(session, *args, **kwargs)
    forget_ended()


def _on_connection(session: Session, transaction: SessionTransaction, connection: Connection) -> None:
    _unit_of(session).on_connection(connection)


def _on_end(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None:
        _unit_of(session).on_end()


event.listen(Session, "after_begin", _on_connection)
event.listen(Session, "after_transaction_end", _on_end)
FINDERS["sqlalchemy.Session"] = _find
FINDERS["sqlalchemy.AsyncSession"] = lambda session: _find(session.sync_session)
FINDERS["sqlalchemy.scoped_session"] = lambda scoped: _find(scoped()) if scoped.registry.has() else None
FINDERS["sqlalchemy.async_scoped_session"] = lambda scoped: (
    _find(scoped().sync_session) if scoped.registry.has() else None
)
