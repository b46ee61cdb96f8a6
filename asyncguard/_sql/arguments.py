"""Joins the transactions of the sessions and connections that a cached function is given, and says what
they have chosen. The context alone would miss some: one that was begun in another context, and a driver's.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any, TypeAlias

from asyncguard._bounded import BoundedDict
from asyncguard._codec.libraries import library_names
from asyncguard._core.context.choices import Choices
from asyncguard._sql import drivers

Joiner: TypeAlias = Callable[[Any], Choices]

BY_NAME: dict[str, Joiner] = {}  # by "package.Class". The hooks into SQLAlchemy add theirs.
_MOST_TYPES = 1024
_POOLS = frozenset({"asyncpg.Pool", "psycopg_pool.BasePool", "psycopg2.AbstractConnectionPool"})


class _Joiners(BoundedDict[type, Joiner | None]):
    def __missing__(self, cls: type) -> Joiner | None:
        if drivers.is_proxy(cls):
            return self.put(cls, _join_proxy)
        if driver := drivers.driver_of(cls):
            return self.put(cls, partial(drivers.join_driver, driver))
        return self.put(cls, next((BY_NAME[name] for name in library_names(cls) if name in BY_NAME), None))


_OF_SESSIONS = _Joiners(_MOST_TYPES)
# What a memory hit must do with an argument of each type, which may also hold a session. For most, nothing.
JOINERS = _Joiners(_MOST_TYPES)


def join_transactions(values: Iterable[object]) -> Choices:
    """Of each value, and of its attributes, for the `self` of a view or a repository."""
    choices: Choices = ()
    for value in values:
        if (joiner := _OF_SESSIONS[cls := type(value)]) is not None:
            choices += joiner(value)
        elif cls.__dictoffset__ and ((held := _join_attributes(value)) or _has_a_pool(value)):
            JOINERS.put(cls, _join_attributes)  # A miss comes first, so hits need not search every object.
            choices += held
    return choices


def join_before_a_hit(values: Iterable[object]) -> Choices:
    choices: Choices = ()
    for value in values:
        if (joiner := JOINERS[type(value)]) is not None:
            choices += joiner(value)
    return choices


def _join_proxy(proxy: object) -> Choices:
    value = drivers.untraced(proxy)
    return () if (joiner := _OF_SESSIONS[type(value)]) is None else joiner(value)


def _attributes(holder: object) -> list[object]:
    return list(getattr(holder, "__dict__", {}).values())


def _join_attributes(holder: object) -> Choices:
    choices: Choices = ()
    for value in _attributes(holder):
        if (joiner := _OF_SESSIONS[type(value)]) is not None:
            choices += joiner(value)
    return choices


def _has_a_pool(holder: object) -> bool:
    """The next of its class may be given a connection in the pool's place."""
    return any(map(_is_pool, set(map(type, _attributes(holder)))))


@lru_cache(maxsize=_MOST_TYPES)
def _is_pool(cls: type) -> bool:
    return not _POOLS.isdisjoint(library_names(cls))


class SqlDatabases:
    """All that cached functions use of this folder: the `Databases` of `_functions/ports.py`."""

    joiners = JOINERS
    join_transactions = staticmethod(join_transactions)
    join_before_a_hit = staticmethod(join_before_a_hit)
    ask_before_call = staticmethod(drivers.ask_before_call)
    ask_before_blocking_call = staticmethod(drivers.ask_before_blocking_call)
    ask_after_load = staticmethod(drivers.ask_after_load)
    ask_after_blocking_load = staticmethod(drivers.ask_after_blocking_load)

    def is_driver(self, value: object) -> bool:
        return drivers.driver_of(type(drivers.untraced(value))) is not None
