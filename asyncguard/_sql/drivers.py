"""The transactions of database drivers' own connections.

A driver says whether it is in a transaction, but not whether that has written, nor when it commits. So any
may have written. PostgreSQL can be asked, and must be, as psycopg begins one for every SELECT.
"""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

from asyncguard._codec.libraries import library_names
from asyncguard._core.context.choices import DATABASE, LATER, Choices, is_declared, note_use
from asyncguard._core.context.nesting import always, doubt_loads, enclosing_loads, join
from asyncguard._core.context.transactions import NO_CHOICE, TRANSACTIONS, Transaction

# Old servers and look-alikes, such as CockroachDB, lack it. To call it there would abort the transaction.
CAN_TELL = "SELECT 1 FROM pg_catalog.pg_proc WHERE proname = 'txid_current_if_assigned' LIMIT 1"
_VERSIONS_THAT_CAN_TELL: set[object] = set()

_IDLE, _IN_TRANSACTION = 0, 2  # libpq's PQTRANS_IDLE and PQTRANS_INTRANS
# Each gives one row for yes, whatever the connection makes of rows.
_HAS_ONLY_READ = "SELECT WHERE pg_catalog.txid_current_if_assigned() IS NULL"
_SEES_WHAT_OTHERS_DO = f"{_HAS_ONLY_READ} AND current_setting('transaction_isolation') = 'read committed'"
# Custom settings cannot be listed, so any policy may be reading one.
_MAY_HAVE_CHOSEN = (
    "SELECT WHERE current_user <> session_user OR EXISTS (SELECT FROM pg_catalog.pg_policy)"
    " OR EXISTS (SELECT FROM pg_catalog.pg_settings WHERE name = 'search_path' AND source = 'session')"
)
_UNSEEN = frozenset({(LATER, "a role, a search_path or row security on a driver's connection")})


async def _ask_psycopg(connection: Any, question: str) -> bool:
    if connection.info.transaction_status != _IN_TRANSACTION:
        return False
    with connection.cursor() as cursor:
        cursor.execute(question)
        return bool(cursor.rowcount == 1)


async def _ask_async_psycopg(connection: Any, question: str) -> bool:
    if connection.info.transaction_status != _IN_TRANSACTION:
        return False
    async with connection.cursor() as cursor:
        await cursor.execute(question)
        return bool(cursor.rowcount == 1)


async def _ask_asyncpg(connection: Any, question: str) -> bool:
    return bool(await connection.execute(question) == "SELECT 1")


class _Driver(NamedTuple):
    in_transaction: Callable[[Any], object]
    ask: Callable[[Any, str], Awaitable[bool]] | None = None
    is_async: bool = False  # If not, `ask` blocks and never suspends.
    version: Callable[[Any], object] = attrgetter("info.server_version")
    address: Callable[[Any], object] = attrgetter(
        "info.host", "info.port", "info.dbname", "info.user", "info.options"
    )


def _libpq_is_busy(connection: Any) -> bool:
    return not connection.closed and connection.info.transaction_status != _IDLE


_SQLITE = _Driver(attrgetter("in_transaction"), address=lambda connection: None)
_ASYNCPG = _Driver(
    methodcaller("is_in_transaction"),
    _ask_asyncpg,
    is_async=True,
    version=methodcaller("get_server_version"),
    address=attrgetter("_addr", "_params.database", "_params.user", "_params.server_settings"),
)
_DRIVERS = {
    "aiosqlite.Connection": _SQLITE,
    "asyncpg.Connection": _ASYNCPG,
    "asyncpg.PoolConnectionProxy": _ASYNCPG,
    "psycopg.AsyncConnection": _Driver(_libpq_is_busy, _ask_async_psycopg, is_async=True),
    "psycopg.Connection": _Driver(_libpq_is_busy, _ask_psycopg),
    "psycopg2.connection": _Driver(_libpq_is_busy, _ask_psycopg),
    "sqlite3.Connection": _SQLITE,
}


def _look_up(cls: type) -> _Driver | None:
    return next((_DRIVERS[name] for name in library_names(cls) if name in _DRIVERS), None)


def _is_proxy(cls: type) -> bool:
    """Datadog and OpenTelemetry wrap connections with wrapt, whose module's name depends on its build."""
    return any(base.__name__ in ("ObjectProxy", "BaseObjectProxy") for base in cls.__mro__)


driver_of: Callable[[type], _Driver | None] = lru_cache(maxsize=1024)(_look_up)
is_proxy: Callable[[type], bool] = lru_cache(maxsize=1024)(_is_proxy)


def untraced(value: Any) -> Any:
    while is_proxy(type(value)):
        value = value.__wrapped__
    return value


def in_transaction(connection: Any) -> bool | None:
    """None for a driver that is not known here."""
    connection = untraced(connection)
    if (driver := driver_of(type(connection))) is None:
        return None
    try:
        return bool(driver.in_transaction(connection))
    except Exception:  # Each has an error of its own for a connection that is closed, or back in its pool.
        return False


def raw_rows(raw: Any, sql: str, *parameters: Any) -> list[Any]:
    """From a DB-API connection, and so below SQLAlchemy, whose events and logs are for the application."""
    cursor = raw.cursor()
    try:
        cursor.execute(sql, *parameters)
        return list(cursor.fetchall())
    finally:
        cursor.close()


class _DriverTransaction(Transaction):
    """Whenever a call is given its connection, it may have written since it was last asked.

    Its commit goes unseen, so only `settle` heals an invalidation that comes before that.
    """

    def __init__(self, connection: object) -> None:
        self.connection: object = connection
        self.has_only_read: bool | None = None  # None: it is to be asked

    @property
    def is_open(self) -> bool:
        if not in_transaction(self.connection):
            self.connection = None  # Its next transaction may be another caller's.
        return self.connection is not None

    @property
    def has_written(self) -> bool:
        return not self.has_only_read and self.is_open


def join_driver(driver: _Driver, connection: object) -> Choices:
    """Gives its database and user. Its statements go unseen, and so do the settings that they change."""
    if in_transaction(connection):
        if joined := next((each for each in _joined() if each.connection is connection), None):
            joined.has_only_read = None
        else:
            join(_DriverTransaction(connection))
    try:
        return (frozenset({(DATABASE, repr(driver.address(connection)))}),)
    except Exception:  # It is closed, as the loader will find.
        return (NO_CHOICE,)


def _joined() -> list[_DriverTransaction]:
    return [each for each in TRANSACTIONS.get() if isinstance(each, _DriverTransaction)]


async def ask_before_call(*, may_suspend: bool = True) -> None:
    """Only the connections that this call was given. Another may be in use by another task."""
    for each in _joined():
        if each.has_only_read is None:
            each.has_only_read = False  # for the other tasks meanwhile
            each.has_only_read = await _ask(each.connection, _SEES_WHAT_OTHERS_DO, may_suspend)


async def ask_after_load(connections: Iterable[object], *, may_suspend: bool = True) -> None:
    """A loader may leave writes that its caller then rolls back, or have read one tenant's rows."""
    for connection in filter(in_transaction, connections):
        minds_choices = not all(is_declared(load.tiers.options) for load in enclosing_loads())
        if not await _ask(connection, _HAS_ONLY_READ, may_suspend):
            doubt_loads(always)
        elif minds_choices and await _ask(connection, _MAY_HAVE_CHOSEN, may_suspend):
            note_use(_UNSEEN, 0)


def ask_before_blocking_call() -> None:
    with suppress(StopIteration):
        ask_before_call(may_suspend=False).send(None)


def ask_after_blocking_load(connections: Iterable[object]) -> None:
    with suppress(StopIteration):
        ask_after_load(connections, may_suspend=False).send(None)


async def _ask(connection: Any, question: str, may_suspend: bool) -> bool:
    driver = driver_of(type(connection := untraced(connection)))
    if driver is None or driver.ask is None or (driver.is_async and not may_suspend):
        return False
    try:
        version = driver.version(connection)
        if version not in _VERSIONS_THAT_CAN_TELL and not await driver.ask(connection, CAN_TELL):
            return False
        _VERSIONS_THAT_CAN_TELL.add(version)
        return await driver.ask(connection, question)
    except Exception:  # The loader will meet the same trouble, and raise it.
        return False
