"""Follows every SQLAlchemy session. Importing this module installs its hooks.

A session adds changes that it has not flushed to its connections' transactions. A context joins it by
using it in any way, as FastAPI runs each plain dependency and endpoint in a context of its own. A task
joins it by opening it, as its first statement may be made in a child task.
"""

import asyncio
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

from sqlalchemy import Connection, Engine, event
from sqlalchemy.orm import Session, SessionTransaction

from asyncguard._core.context.choices import DATABASE, LATER, Choices, note_use
from asyncguard._core.context.nesting import (
    Opened,
    enclosing_loads,
    forget_ended,
    is_in_a_load,
    join,
    note_borrowing,
)
from asyncguard._core.context.transactions import NO_CHOICE, TRANSACTIONS, Choice, Sender, Transaction
from asyncguard._core.policy import Policy
from asyncguard._core.store import Change
from asyncguard._sql.arguments import BY_NAME
from asyncguard._sql.transactions.connections import join_connection, join_engine
from asyncguard._sql.transactions.databases import (
    Listeners,
    choice_of_engine,
    database_of,
    is_applications,
    listening,
)
from asyncguard._sql.transactions.hooks import MISSING, Method, require, wrap
from asyncguard._sql.transactions.identity import Reads
from asyncguard._sql.transactions.resend import Unsent
from asyncguard._sql.transactions.work import Work, work_of

_UNIT = "_asyncguard_unit"
_ROUTES = frozenset({(LATER, "its own get_bind")})
_MOST_EXPECTED = 8  # A task that opens more is handing them out, and each call would check them all.


def _has_no_changes(session: Session) -> bool:
    return not (session.new or session.dirty or session.deleted)


_is_clean = Session._is_clean if require(Session, "_is_clean") else _has_no_changes
_HAS_MODIFIED = require(Session().identity_map, "_modified")
if not hasattr(Session(), "binds"):
    require(Session(), "_Session__binds")


class _Unit(Transaction):
    """A session."""

    # Most sessions never change these, and so do not pay for setting them.
    is_expected = False  # a task has opened it and not closed it, so a transaction may yet begin
    _works: tuple[Work, ...] = ()
    _unsent: Unsent | None = None  # for the connections that its transaction has yet to take
    _known: tuple[object, Choice] = (None, NO_CHOICE)  # what `choice` was last made of, and gave

    def __init__(self, session: Session, opened: Opened | None) -> None:
        setattr(session, _UNIT, self)
        self.opened, self.opened_at = opened, 0 if opened is None else opened.at
        self._session = weakref.ref(session)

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
        return not _is_clean(session)

    @property
    def is_plain(self) -> bool:
        if (session := self._session()) is None or not (self.is_expected or session.in_transaction()):
            return False
        for work in self._works if type(session.bind) is Engine else self._all_works(session):
            if not work.is_plain and work.is_open:
                return False
        return _is_clean(session)

    @property
    def settings(self) -> Choice:
        works = self._all_works(self._session())
        return works[0].settings if len(works) == 1 else NO_CHOICE.union(*[work.settings for work in works])

    @property
    def chosen_at(self) -> int:
        return max([work.chosen_at for work in self._all_works(self._session())], default=0)

    @property
    def choice(self) -> Choice:
        return NO_CHOICE if (session := self._session()) is None else self.choice_of(session)

    def choice_of(self, session: Session) -> Choice:
        """Each hit asks, so it is worked out again only if something that it is made of has changed."""
        bind, works = session.bind, self._works
        if len(works) == 1:
            place = works[0].choice
        elif not works and isinstance(bind, Engine):
            place = choice_of_engine(bind)
        else:
            return self._work_out_choice(session)
        own = session.__dict__
        parts = place, bind, own.get("execution_options"), Listeners.changed_at
        if parts != self._known[0] or own.get("binds") or MISSING:
            self._known = parts, self._work_out_choice(session)
        return self._known[1]

    def _work_out_choice(self, session: Session) -> Choice:
        works, events = self._all_works(session), session.dispatch
        choice = listening("do_orm_execute", events.do_orm_execute)
        choice |= listening("after_begin", events.after_begin)
        if type(session).get_bind is not Session.get_bind and is_applications(type(session).get_bind):
            choice |= _ROUTES
        binds = getattr(session, "binds", None) or getattr(session, "_Session__binds", {})
        for bind in filter(None, {session.bind, *binds.values()}):
            database, options = database_of(bind.engine), bind.get_execution_options()
            choice |= database.choice(options)
            if binds or not works:
                choice |= database.before_checkout(bind.engine, options)
            if "schema_translate_map" in (own := getattr(session, "execution_options", {})):
                choice |= database.choice(own)
        # Which of its databases it has used so far makes no difference.
        return choice.union(part for work in works for part in work.choice if part[0] is not DATABASE)

    @property
    def starves_a_load(self) -> bool:
        return any(work.starves_a_load for work in self._all_works(self._session()))

    def send_again(self, send: Sender, changes: Sequence[Change]) -> None:
        if (session := self._session()) is not None and session.in_transaction():
            self._unsent = self._unsent or Unsent()
            self._unsent.add(send, changes)
        for work in self._all_works(session):
            work.send_again(send, changes)

    def on_connection(self, connection: Connection) -> None:
        if (work := work_of(connection)) is not None and work not in self._works:
            self._works += (work,)
            for send, changes in self._unsent.items() if self._unsent else ():
                work.send_again(send, [*changes])

    def on_end(self, transaction: SessionTransaction) -> None:
        if transaction.parent is None:
            self._works, self._unsent = (), None

    def _all_works(self, session: Session | None) -> tuple[Work, ...]:
        """One that is bound to a connection is part of its transaction, before it has used it too."""
        bind = None if session is None else session.bind
        work = work_of(bind) if isinstance(bind, Connection) else None
        return self._works if work is None else (*self._works, work)


class _Modified(set[Any]):
    """Stands in for a session's set of changed objects: no event tells of `user.role = "admin"`."""

    __slots__ = ("unit",)
    unit: _Unit

    def add(self, state: Any) -> None:
        set.add(self, state)
        join(self.unit)


def _unit_of(session: Session) -> _Unit:
    unit: _Unit = getattr(session, _UNIT, None) or _Unit(session, None)  # which is older than the hooks
    return unit


def _join(session: Session) -> Choices:
    unit: _Unit = getattr(session, _UNIT, None) or _unit_of(session)  # which spares each hit a call
    if unit not in TRANSACTIONS.get():
        if unit.is_expected or session.in_transaction():
            join(unit)
        elif type(session.bind) is not Engine and isinstance(session.bind, Connection):
            join_connection(session.bind)
    choice = unit.choice_of(session)
    if is_in_a_load():  # A hit runs no statement, and the loads around it are built on it.
        note_use(choice, unit.opened_at, unit.chosen_at)
    return (choice,)


def _join_factory(factory: Any) -> Choices:
    """The listeners of the sessions that it makes are noticed as a loader uses one."""
    bind = getattr(factory, "kw", {}).get("bind")
    bind = getattr(bind, "sync_engine", bind)
    return join_engine(bind) if isinstance(bind, Engine) else (NO_CHOICE,)


def _join_scoped(scoped: Any) -> Choices:
    if not scoped.registry.has():
        return _join_factory(scoped.session_factory)
    return _join(getattr(session := scoped(), "sync_session", session))


def _note_if_left_open(unit: _Unit, policy: Policy) -> bool:
    """A session that its loader leaves open is for someone else to close, such as a `scoped_session`."""
    if unit.is_open:
        policy.borrowing.note()
    return False


@wrap(Session, "__init__")
def _open(init: Method) -> Method:
    def open_session(session: Session, /, *args: Any, **kwargs: Any) -> None:
        init(session, *args, **kwargs)
        unit = _Unit(session, Opened.now())
        # Not outside a task: one that is opened on import would be joined by every context to come.
        if asyncio._get_running_loop() is not None and (
            not TRANSACTIONS.get() or len(forget_ended()) < _MOST_EXPECTED
        ):
            unit.is_expected = True
            join(unit)
        for load in enclosing_loads() if is_in_a_load() else ():
            load.dependencies.add_doubt(partial(_note_if_left_open, unit, load.request.policy))

    return open_session


@wrap(Session, "_autobegin_t")
def _use(begin: Method) -> Method:
    """Whatever reads, adds or deletes comes here first."""

    def use(session: Session, /, *args: Any, **kwargs: Any) -> Any:
        unit, identity_map = _unit_of(session), session.identity_map
        if is_in_a_load():
            note_borrowing(unit.opened)
            note_use(unit.choice_of(session), unit.opened_at, unit.chosen_at)
        # `close` and `expunge_all` make a new map.
        if _HAS_MODIFIED and type(identity_map._modified) is not _Modified:
            modified = identity_map._modified = _Modified(identity_map._modified)
            modified.unit = unit
            Reads(identity_map, unit.opened)
        transaction = begin(session, *args, **kwargs)
        join(unit)
        return transaction

    return use


@wrap(Session, "close", "reset", "invalidate")
def _close(close: Method) -> Method:
    def close_session(session: Session) -> None:
        _unit_of(session).is_expected = False
        close(session)
        forget_ended()

    return close_session


event.listen(Session, "after_begin", lambda session, _, taken: _unit_of(session).on_connection(taken))
event.listen(Session, "after_transaction_end", lambda session, ended: _unit_of(session).on_end(ended))
BY_NAME["sqlalchemy.Session"] = _join
BY_NAME["sqlalchemy.AsyncSession"] = lambda session: _join(session.sync_session)
BY_NAME["sqlalchemy.scoped_session"] = BY_NAME["sqlalchemy.async_scoped_session"] = _join_scoped
BY_NAME["sqlalchemy.sessionmaker"] = BY_NAME["sqlalchemy.async_sessionmaker"] = _join_factory
