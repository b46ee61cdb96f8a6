"""Finds the transactions of the sessions and connections that a cached function is given.

The context alone would miss some: one that was begun in another context, and a driver's.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, TypeAlias

from asyncguard._codec.libraries import library_names
from asyncguard._core.nesting import join
from asyncguard._core.transactions import Transaction
from asyncguard._sql.drivers import is_driver, transaction_of

Finder: TypeAlias = Callable[[Any], Transaction | None]

FINDERS: dict[str, Finder] = {}  # by "package.Class". The hooks into SQLAlchemy add theirs.
_MOST_TYPES = 1024
_POOLS = frozenset({"asyncpg.Pool", "psycopg_pool.BasePool", "psycopg2.AbstractConnectionPool"})


class _Finders(dict[type, Finder | None]):
    def __missing__(self, cls: type) -> Finder | None:
        if len(self) >= _MOST_TYPES:
            self.clear()
        named = (FINDERS[name] for name in library_names(cls) if name in FINDERS)
        finder = self[cls] = transaction_of if is_driver(cls) else next(named, None)
        return finder


class _Joiners(dict[type, Callable[[Any], None] | None]):
    def __missing__(self, cls: type) -> Callable[[Any], None] | None:
        if len(self) >= _MOST_TYPES:
            self.clear()
        joiner = self[cls] = None if _FINDERS[cls] is None else _join
        return joiner


_FINDERS = _Finders()
# What a memory hit must do with an argument of each type. For most, nothing.
JOINERS = _Joiners()


def join_transactions(values: Iterable[object]) -> None:
    """Of each value, and of its attributes, for the `self` of a view or a repository."""
    for value in values:
        if _FINDERS[cls := type(value)] is not None:
            _join(value)
        elif cls.__dictoffset__ and (_join_attributes(value) or _has_a_pool(value)):
            JOINERS[cls] = _join_attributes  # A miss comes first, so hits need not search every object.


def join_before_a_hit(values: Iterable[object]) -> None:
    for value in values:
        if (joiner := JOINERS[type(value)]) is not None:
            joiner(value)


def _join(value: object) -> None:
    if (find := _FINDERS[type(value)]) is not None and (transaction := find(value)) is not None:
        join(transaction)


def _join_attributes(holder: object) -> Any:
    """True if it has any."""
    held = [value for value in list(vars(holder).values()) if _FINDERS[type(value)] is not None]
    for value in held:
        _join(value)
    return bool(held)


def _has_a_pool(holder: object) -> bool:
    """The next of its class may be given a connection in the pool's place."""
    return any(map(_is_pool, set(map(type, list(vars(holder).values())))))


@lru_cache(maxsize=_MOST_TYPES)
def _is_pool(cls: type) -> bool:
    return not _POOLS.isdisjoint(library_names(cls))
