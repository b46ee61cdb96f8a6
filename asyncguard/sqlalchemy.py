"""Invalidation that nobody has to write, for SQLAlchemy on PostgreSQL and SQLite.

Needs the extra `sqlalchemy`. Transactions are safe without this module, on any database.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from asyncguard._bloom.scan import Source
from asyncguard._cache import Cache
from asyncguard._sql.activation import activate

try:
    from sqlalchemy import Column, Connection, Engine, Table
    from sqlalchemy.engine.mock import MockConnection

    from asyncguard._sql.watch import hooks  # noqa: F401  It installs them.
    from asyncguard._sql.watch.engines import shown
    from asyncguard._sql.watch.ids import Ids
    from asyncguard._sql.watch.postgres import triggers
    from asyncguard._sql.watch.watcher import Watcher, watcher_of
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'asyncguard.sqlalchemy needs {error.name}: pip install "asyncguard[sqlalchemy]"', name=error.name
    ) from error

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

__all__ = ["Watch", "install", "uninstall", "watch"]

activate()  # A migration imports this module, and makes no cache.


class Watch:
    """A watched database, as `watch` gives it."""

    def __init__(self, watcher: Watcher, engine: "Engine | AsyncEngine") -> None:
        self._watcher, self._engine = watcher, engine

    def __repr__(self) -> str:
        return f"<asyncguard.sqlalchemy.Watch of {shown(self._watcher.engine)}>"

    def ids(self, column: Any) -> Source:
        """The `source` for a filter of a column's values, so that nobody has to call its `add`.

            users = cache.bloom("users", capacity=1_000_000, source=db.ids(User.id))

        It fills the filter from the table. A new value is added before its commit, if that is made through
        any engine of this database that the cache watches. On PostgreSQL, one from another program is added
        within a second. After a write of too many values to list, the filter lets every id through until
        it has been rebuilt.

        Args:
            column: Such as `User.id` or `users.c.id`. It must be an integer, a UUID or plain text, and lead
                an index of its table. If it does not, the log says so, and each write of the table makes
                the filter let every id through until it has been rebuilt.
        """
        source = Ids(self._engine, _column(column, "ids takes a column of a table, such as User.id"))
        self._watcher.sources.append(source)
        return source


def watch(
    cache: Cache,
    engine: "Engine | AsyncEngine",
    *,
    replicas: "Iterable[Engine | AsyncEngine]" = (),
    ignore: Iterable[Any] = (),
) -> Watch:
    """From now on, a value or page goes when a row that it was read from changes.

    It does not connect. What reads a table that lacks its triggers is not cached, and the log says so.
    Call it for each engine that reads or writes the database. Calling it again for the same engine only
    adds to its replicas and ignored columns.

    Args:
        cache: The cache whose loads are tracked.
        engine: The engine that writes.
        replicas: Engines that loaders read from, and that may lag. With any, a value that is loaded soon
            after a write lasts only for the cache's `settle`. If a proxy chooses, name `engine` here too.
        ignore: Columns, such as `User.last_seen`. An update that changes only these drops nothing, so a
            value that shows them, or filters or sorts by them, may be stale until its `ttl`.
    """
    if not isinstance(cache, Cache):
        raise TypeError(f"watch takes the cache and then the engine, not a {type(cache).__name__} first")
    primary, *copies = map(_engine, [engine, *replicas])
    is_one = isinstance(ignore, str) or hasattr(ignore, "expression") or not hasattr(ignore, "__iter__")
    rule = "ignore takes columns of tables, such as [User.last_seen]"
    columns = [_column(each, rule) for each in ([ignore] if is_one else ignore)]
    if keys := [column for column in columns if column.primary_key]:
        raise ValueError(f"{keys[0]} cannot be ignored, as rows are known by their primary key")
    watcher = watcher_of(cache._engine, primary)
    for column in columns:
        watcher.ignore(column)
    for replica in copies:
        watcher.add_replica(replica)
    return Watch(watcher, engine)


def install(connection: Connection, *, exclude: Iterable[str] = ()) -> None:
    """Put triggers on every table, and create the outbox. Run it again after each migration.

    In Alembic, pass `op.get_bind()`. With an `AsyncConnection`, write `await connection.run_sync(install)`.
    A test suite that uses `create_all` calls it after that. The caller commits.
    SQLite needs nothing installed, so there it does nothing.

    It repairs whatever is wrong, and is safe beside live writers. It changes and locks only the tables that
    need it: in a transaction all at once, and under autocommit one at a time.

    Args:
        connection: As the owner of the tables.
        exclude: Tables that get no triggers, such as `"audit_log"` or `"scratch.*"`. What reads them is not
            cached. A name with no schema stands for that table in each.
    """
    names = [exclude] if isinstance(exclude, str) else list(exclude)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f'exclude takes names, such as "audit_log" or "scratch.*", not {names!r}')
    if _is_postgres(connection, "install"):
        triggers.install(connection, names)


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
    return _checked_dialect(connection) == "postgresql"


def _engine(given: Any) -> Engine:
    if not isinstance(engine := getattr(given, "sync_engine", given), Engine):
        raise TypeError(f"watch takes an Engine or an AsyncEngine, not a {type(given).__name__}")
    _checked_dialect(engine)
    return engine


def _checked_dialect(bind: Connection | Engine) -> str:
    if (name := bind.dialect.name) not in ("postgresql", "sqlite"):
        raise ValueError(
            f"only PostgreSQL and SQLite can be watched, not {name}. Invalidate by hand there:"
            " transactions are safe with no set-up"
        )
    return name


def _column(given: Any, rule: str) -> Column[Any]:
    column = getattr(given, "expression", given)
    if not isinstance(column, Column) or not isinstance(column.table, Table):
        raise TypeError(f"{rule}, not {given!r}")
    return column
