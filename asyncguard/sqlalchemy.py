"""Invalidation that nobody has to write, for SQLAlchemy on PostgreSQL and SQLite.

Needs the extra `sqlalchemy`. Transactions are safe without this module, on any database.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from asyncguard._cache import Cache
from asyncguard._sql.activation import activate

try:
    from sqlalchemy import Connection, Engine
    from sqlalchemy.engine.mock import MockConnection

    from asyncguard._sql.other_engines import note_watched
    from asyncguard._sql.postgres import triggers
    from asyncguard._sql.watch import Watch, check_dialect, checked_engine
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'asyncguard.sqlalchemy needs {error.name}: pip install "asyncguard[sqlalchemy]"', name=error.name
    ) from error

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

__all__ = ["Watch", "install", "uninstall", "watch"]

Watch.__module__ = __name__
activate()  # A migration imports this module, and makes no cache.


def watch(
    cache: Cache, engine: "Engine | AsyncEngine", *, replicas: "Iterable[Engine | AsyncEngine]" = ()
) -> Watch:
    """From now on, a value or page goes when a row that it was read from changes.

    It does not connect. When the cache's lifespan starts, or else in the first load, it raises
    `RuntimeError` if a table lacks its trigger.

    Args:
        cache: The cache whose loads are tracked.
        engine: The engine that writes.
        replicas: Engines that loaders read from, and that may lag. With any, a value that is loaded soon
            after a write lasts only for the cache's `settle`. If a proxy chooses, name `engine` here too.
    """
    if not isinstance(cache, Cache):
        raise TypeError(f"watch takes the cache and then the engine, not a {type(cache).__name__} first")
    watched = Watch(cache, engine, replicas := [*replicas])
    note_watched(cache, map(checked_engine, [engine, *replicas]))
    return watched


def install(connection: Connection) -> None:
    """Put triggers on every table, and create the outbox. Run it again after a migration adds a table.

    In Alembic, pass `op.get_bind()`. With an `AsyncConnection`, write `await connection.run_sync(install)`.
    The caller commits. SQLite needs nothing installed, so there it does nothing.
    """
    if _is_postgres(connection, "install"):
        triggers.install(connection)


def uninstall(connection: Connection) -> None:
    """Remove all that `install` has made."""
    if _is_postgres(connection, "uninstall"):
        triggers.uninstall(connection)


def _is_postgres(connection: Connection, name: str) -> bool:
    if isinstance(connection, MockConnection):
        raise TypeError(
            f"{name} reads the database, so it cannot run offline: run this migration without --sql"
        )
    if not isinstance(connection, Connection):
        raise TypeError(
            f"{name} takes a Connection, not a {type(connection).__name__}. Pass op.get_bind() or what"
            f" engine.begin() gives, or write: await connection.run_sync({name})"
        )
    check_dialect(connection.dialect.name)
    return connection.dialect.name == "postgresql"
