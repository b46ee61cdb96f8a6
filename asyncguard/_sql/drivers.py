"""What the connections of database drivers say of their transactions."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from asyncguard._codec.libraries import library_names
from asyncguard._core.store import Change
from asyncguard._core.transactions import Sender

_IDLE = 0  # libpq's PQTRANS_IDLE
_IN_TRANSACTION: dict[str, Callable[[Any], object]] = {
    "aiosqlite.Connection": lambda connection: connection.in_transaction,
    "asyncpg.Connection": lambda connection: connection.is_in_transaction(),
    "asyncpg.PoolConnectionProxy": lambda connection: connection.is_in_transaction(),
    "psycopg.BaseConnection": lambda connection: connection.info.transaction_status != _IDLE,
    "psycopg2.connection": lambda connection: connection.info.transaction_status != _IDLE,
    "sqlite3.Connection": lambda connection: connection.in_transaction,
}


@lru_cache(maxsize=256)
def _question(cls: type) -> Callable[[Any], object] | None:
    return next((_IN_TRANSACTION[name] for name in library_names(cls) if name in _IN_TRANSACTION), None)


def is_driver(cls: type) -> bool:
    return _question(cls) is not None


def in_transaction(connection: Any) -> bool | None:
    """None for a driver that is not known here."""
    if (ask := _question(type(connection))) is None:  # type: ignore[arg-type]
        return None
    try:
        return bool(ask(connection))
    except Exception:  # Each has an error of its own for a connection that is closed, or back in its pool.
        return False


class DriverTransaction:
    """A driver does not say whether a transaction has written, nor when it commits. So any may have."""

    starves_a_load = False  # its caller never waits for one

    def __init__(self, connection: object) -> None:
        self._connection: object = connection

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DriverTransaction) and other._connection is self._connection

    @property
    def is_open(self) -> bool:
        if not in_transaction(self._connection):
            self._connection = None  # Its next transaction may be another caller's.
        return self._connection is not None

    @property
    def has_written(self) -> bool:
        return self.is_open

    def send_again(self, send: Sender, changes: Sequence[Change]) -> None:
        """Only `settle` heals an invalidation that comes before such a commit."""
