"""Finds the transactions of the sessions and connections that a cached function is given.

The context alone would miss some: one that was begun in a child task or a worker thread, and a driver's.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from asyncguard._codec.libraries import library_names
from asyncguard._core.nesting import always, doubt_loads, join
from asyncguard._core.transactions import Transaction
from asyncguard._sql.drivers import DriverTransaction, is_driver

Finder: TypeAlias = Callable[[Any], Transaction | None]

FINDERS: dict[str, Finder] = {}  # by "package.Class". The hooks into SQLAlchemy add theirs.
_MOST_TYPES = 1024


def _of_driver(connection: object) -> Transaction | None:
    if not (transaction := DriverTransaction(connection)).is_open:
        return None
    doubt_loads(always)  # Nothing tells whether it will commit or roll back.
    return transaction


class _Finders(dict[type, Finder | None]):
    def __missing__(self, cls: type) -> Finder | None:
        if len(self) >= _MOST_TYPES:
            self.clear()
        named = (FINDERS[name] for name in library_names(cls) if name in FINDERS)
        finder = self[cls] = _of_driver if is_driver(cls) else next(named, None)
        return finder


_BY_TYPE = _Finders()


def join_transactions(values: Iterable[object]) -> None:
    for value in values:
        if (find := _BY_TYPE[type(value)]) is not None and (transaction := find(value)) is not None:
            join(transaction)
