"""Which engines can be watched, and which of them reach the same database."""

import os
from typing import Any

from sqlalchemy import Engine


def checked_engine(given: Any) -> Engine:
    engine = getattr(given, "sync_engine", given)
    if not isinstance(engine, Engine):
        raise TypeError(f"watch takes an Engine or an AsyncEngine, not a {type(given).__name__}")
    check_dialect(engine.dialect.name)
    return engine


def check_dialect(name: str) -> None:
    if name not in ("postgresql", "sqlite"):
        raise ValueError(
            f"only PostgreSQL and SQLite can be watched, not {name}. Invalidate by hand there:"
            " transactions are safe with no set-up"
        )


def name_of_database(engine: Engine) -> object:
    """Without its host, as one engine may go through a pooler. So it may be another server's namesake."""
    backend, name = engine.url.get_backend_name(), engine.url.database
    if backend != "sqlite":
        return backend, name
    if not name or name == ":memory:":  # Each is another one.
        return engine.pool
    return backend, os.path.realpath(name.removeprefix("file:"))


def address_of(engine: Engine) -> object:
    """Equal only for the same database, whatever the driver and the user."""
    url = engine.url
    host = url.host or url.query.get("host")
    return name_of_database(engine), "127.0.0.1" if host == "localhost" else host, url.port or 5432


def shown(engine: Engine) -> str:
    return str(engine.url.set(query={}))  # A password may be there too.
