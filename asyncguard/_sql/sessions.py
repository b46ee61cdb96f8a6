"""Follows every SQLAlchemy session. Importing this module installs its hooks.

A session adds two things to its connections' transactions: changes that it has not flushed, and objects
that it holds. It answers with such an object even where a SELECT has just read a newer row.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from sqlalchemy import Connection, event
from sqlalchemy.orm import ORMExecuteState, Session, SessionTransaction
from sqlalchemy.orm.attributes import instance_state

from asyncguard._core.nesting import FRAME, always, doubt_loads, enclosing_loads, join, note_borrowing
from asyncguard._core.policy import Policy
from asyncguard._core.store import Change
from asyncguard._core.transactions import Sender
from asyncguard._sql.arguments import FINDERS
from asyncguard._sql.connections import Work, around, opened_at, stamp, work_of
from asyncguard._tokens import tick

_UNIT = "_asyncguard_unit"
_READS = "_asyncguard_reads"


class _Unit:
    """The outermost transaction of a session, as the core's `Transaction`."""

    def __init__(self, session: Session, transaction: SessionTransaction) -> None:
        self._transaction = weakref.ref(transaction)
        self._works: list[Work] = []
        self._unsent: dict[Sender, dict[Change, None]] = {}  # for connections that it has yet to take
        if isinstance(session.bind, Connection):
            self.on_connection(session.bind)

    @property
    def is_open(self) -> bool:
        return self._session() is not None

    @property
    def has_written(self) -> bool:
        if (session := self._session()) is None:
            return False
        return not session._is_clean() or any(work.has_written for work in self._works)

    @property
    def starves_a_load(self) -> bool:
        return any(work.starves_a_load for work in self._works)

    def send_again(self, send: Sender, changes: Sequence[Change]) -> None:
        self._unsent.setdefault(send, {}).update(dict.fromkeys(changes))
        for work in self._works:
            work.send_again(send, changes)

    def on_connection(self, connection: Connection) -> None:
        if (work := work_of(connection)) is not None and work not in self._works:
            self._works.append(work)
            for send, changes in self._unsent.items():
                work.send_again(send, [*changes])

    def _session(self) -> Session | None:
        transaction = self._transaction()
        return (
            transaction.session
            if transaction and transaction.session.get_transaction() is transaction
            else None
        )


class _Reads:
    """When the objects of a session were read, for those that were read inside a load."""

    def __init__(self, session: Session) -> None:
        self.opened_at = opened_at(session)
        self.ticks: dict[object, int] = {}  # by identity key
        self.overwrites = False  # the latest query was told to `populate_existing`


def _unit_of(session: Session) -> _Unit | None:
    if (transaction := session.get_transaction()) is None:
        work = work_of(session.bind) if isinstance(session.bind, Connection) else None
        if work is not None:
            join(work)
        return None
    if (unit := vars(transaction).get(_UNIT)) is None:
        unit = vars(transaction)[_UNIT] = _Unit(session, transaction)
    assert isinstance(unit, _Unit)
    return unit


def _on_transaction(session: Session, transaction: SessionTransaction) -> None:
    note_borrowing(opened_at(session))
    if transaction.parent is None and (unit := _unit_of(session)) is not None:
        join(unit)
        # A session that its loader leaves open is for someone else to close, such as a `scoped_session`.
        for load in enclosing_loads():
            load.dependencies.add_doubt(partial(_note_if_left_open, unit, load.request.policy))


def _note_if_left_open(unit: _Unit, policy: Policy) -> bool:
    if unit.is_open:
        policy.borrowing.note()
    return False


def _on_connection(session: Session, transaction: SessionTransaction, connection: Connection) -> None:
    if (unit := _unit_of(session)) is not None:
        unit.on_connection(connection)


def _on_query(state: ORMExecuteState) -> None:
    if FRAME.get() is not None:
        note_borrowing(opened_at(state.session))
        options = state.execution_options
        _reads_of(state.session).overwrites = bool(
            options.get("populate_existing") or (state.is_select and state.load_options._populate_existing)
        )


def _reads_of(session: Session) -> _Reads:
    reads: _Reads = vars(session.identity_map).get(_READS) or _Reads(session)
    vars(session.identity_map)[_READS] = reads
    return reads


@around(Session, "__init__")
def _open(init: Callable[..., None], session: Session, *args: Any, **kwargs: Any) -> None:
    init(session, *args, **kwargs)
    stamp(session)
    _reads_of(session)


def _watch_identity_maps(cls: Any) -> None:
    """Both `session.get` and each row of a result ask here for the object, and no event tells of it."""
    get = cls.get

    def get_and_note(identity_map: Any, key: object, default: object = None) -> Any:
        found = get(identity_map, key, default)
        if FRAME.get() is not None and next(enclosing_loads(), None) is not None:
            _note_object(vars(identity_map).get(_READS), key, found)
        return found

    cls.get = get_and_note


def _note_object(reads: _Reads | None, key: object, found: object) -> None:
    if reads is None:  # The session is older than the hooks, or was closed and has made no query since.
        return doubt_loads(always) if found is not None else None
    note_borrowing(reads.opened_at)
    if found is None or reads.overwrites or instance_state(found).expired:
        reads.ticks[key] = tick()
    else:
        doubt_loads(always, begun_after=reads.ticks.get(key, 0))


_watch_identity_maps(type(Session().identity_map))
event.listen(Session, "after_transaction_create", _on_transaction)
event.listen(Session, "after_begin", _on_connection)
event.listen(Session, "do_orm_execute", _on_query)
FINDERS["sqlalchemy.Session"] = _unit_of
FINDERS["sqlalchemy.AsyncSession"] = lambda session: _unit_of(session.sync_session)
FINDERS["sqlalchemy.scoped_session"] = lambda scoped: _unit_of(scoped()) if scoped.registry.has() else None
FINDERS["sqlalchemy.async_scoped_session"] = lambda scoped: (
    _unit_of(scoped().sync_session) if scoped.registry.has() else None
)
