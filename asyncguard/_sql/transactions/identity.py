"""The objects that a session holds. Importing this module installs its hooks.

A session answers with an object that it holds, even where a SELECT has just read a newer row. So a load
that is given one which was read before the load began is good for its own caller alone.
"""

from typing import Any

from sqlalchemy import orm
from sqlalchemy.orm import Session
from sqlalchemy.orm.attributes import instance_state

from asyncguard._core.context.nesting import FRAME, Opened, always, doubt_loads, is_in_a_load, note_borrowing
from asyncguard._sql.transactions.hooks import MISSING, Method, note_missing, refuse_loads, require, wrap
from asyncguard._tokens import tick

_READS = "_asyncguard_reads"
_MOST_GONE = 1000


class Reads:
    """When the objects of a session were read, for those that were read inside a load."""

    __slots__ = ("_opened", "_ticks", "overwrites")

    def __init__(self, identity_map: Any, opened: Opened | None) -> None:
        setattr(identity_map, _READS, self)
        self.overwrites = False  # the rows now being read are those of a query with `populate_existing`
        self._opened = opened
        self._ticks: dict[object, int] = {}  # by identity key

    def note(self, identity_map: Any, key: object, found: object) -> None:
        note_borrowing(self._opened)
        if found is None or self.overwrites or instance_state(found).expired:
            self._ticks[key] = tick()
            if len(self._ticks) > 2 * len(identity_map) + _MOST_GONE:  # It lets go of unused objects.
                self._ticks = {k: at for k, at in self._ticks.items() if k in identity_map or k == key}
        else:
            doubt_loads(always, begun_after=self._ticks.get(key, 0))


def _on_query(init: Method) -> Method:
    """Not the event `do_orm_execute`: any listener makes SQLAlchemy prepare each query twice."""

    def on_query(context: Any, /, *args: Any, **kwargs: Any) -> None:
        init(context, *args, **kwargs)
        try:
            if (reads := getattr(context.session.identity_map, _READS, None)) is not None:
                reads.overwrites = context.populate_existing
        except AttributeError as error:
            note_missing(f"QueryContext.{error.name}")

    return on_query


@wrap(Session, "_identity_lookup")
def _on_lookup(look_up: Method) -> Method:
    """`session.get` and a lazy many-to-one take the object as it is, whatever the last query did."""

    def on_lookup(session: Session, /, *args: Any, **kwargs: Any) -> Any:
        if (reads := getattr(session.identity_map, _READS, None)) is not None:
            reads.overwrites = False
        return look_up(session, *args, **kwargs)

    return on_lookup


@wrap(type(Session().identity_map), "get")
def _on_get(get: Method) -> Method:
    """Both a lookup and each row of a result ask here for the object, and no event tells of it."""
    current_frame = FRAME.get

    def get_and_note(identity_map: Any, key: object, default: object = None) -> Any:
        found = get(identity_map, key, default)
        if (frame := current_frame()) is not None and (frame.load or frame.outer) and is_in_a_load():
            if MISSING:
                refuse_loads()
            elif (reads := getattr(identity_map, _READS, None)) is not None:
                reads.note(identity_map, key, found)
            elif found is not None:  # The session is older than the hooks.
                doubt_loads(always)
        return found

    return get_and_note


if require(orm, "QueryContext"):
    wrap(orm.QueryContext, "__init__")(_on_query)
