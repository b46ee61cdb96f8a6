"""Which engines reach the same database, and how we reach it ourselves."""

import os
import socket
from secrets import token_hex
from typing import Any

from sqlalchemy import Engine, create_engine, event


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


def identity_of_sqlite(engine: Engine) -> str | None:
    """None while there is no file."""
    if not isinstance(name := name_of_database(engine), tuple):
        return str(vars(engine.dialect).setdefault("_asyncguard_identity", token_hex(8)))
    try:
        return repr((socket.gethostname(), name, os.stat(name[1]).st_ino))
    except OSError:
        return None


def own_engine(theirs: Engine, **options: Any) -> Engine:
    """It connects as the application's does, but has a pool and a dialect of its own.

    With a shared dialect, the application's first statement could run while we were still initialising it.
    """
    options |= {"creator": theirs.pool._creator, "isolation_level": "READ COMMITTED"}
    if theirs.dialect.is_async:
        from sqlalchemy.ext.asyncio import create_async_engine  # needs greenlet

        own = create_async_engine(theirs.url, **options).sync_engine
    else:
        own = create_engine(theirs.url, **options)
    for listener in theirs.pool.dispatch.connect.listeners:  # such as one that sets the role
        if not str(getattr(listener, "__module__", "")).startswith("sqlalchemy."):
            event.listen(own, "connect", listener)
    return own


def shown(engine: Engine) -> str:
    return str(engine.url.set(query={}))  # A password may be there too.


def cause_of(error: Exception) -> str:
    """In one line, and without the statement."""
    return " ".join(str(getattr(error, "orig", None) or error).split()) or type(error).__name__
