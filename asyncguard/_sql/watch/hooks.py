"""Brings each statement of a load to its watch. A load that could read past the watch is not stored.

Importing this module installs its hooks.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from typing import Any

from sqlalchemy import Connection, Engine, event

from asyncguard._core.context.choices import note_unwatched
from asyncguard._core.context.nesting import FRAME, Frame, Running, enclosing_loads, is_in_a_load, leave
from asyncguard._sql.transactions.hooks import EXECUTE_EVENTS, Method, wrap
from asyncguard._sql.watch.engines import address_of
from asyncguard._sql.watch.watcher import WATCHERS, Watcher

_READ_NO_ROWS = ("asyncguard.", "ddtrace.", "opentelemetry.", "sentry_sdk.", "sqlalchemy.")


def _tracked_load() -> Running | None:
    """The innermost load around the caller, if its cache watches anything and it has not `track=False`."""
    if not is_in_a_load() or (load := next(enclosing_loads(), None)) is None:
        return None
    return load if load.tiers.origin.mark and load.request.policy.options.track else None


def _watchers_of(load: Running) -> list[Watcher]:
    return [watcher for watcher in [*WATCHERS] if watcher.cache.tiers is load.tiers]


def _is_watched(load: Running, engine: Engine) -> bool:
    """Whether it reaches a watched database, even if it is not watched itself."""
    readers = [each for watcher in _watchers_of(load) for each in watcher.readers.values()]
    return address_of(engine) in map(address_of, readers)


def _before_statement(cursor: object, sql: str, *rest: Any) -> None:
    """The dialect's events come after every listener that may rewrite the statement."""
    if FRAME.get() is None or (context := rest[-1]) is None or (load := _tracked_load()) is None:
        return
    if not getattr(connection := context.root_connection, "_allow_autobegin", True):
        return  # SQLAlchemy is asking a new engine's server for its version.
    parameters = rest[0] if len(rest) > 1 and not context.executemany else None
    watchers = [each for each in _watchers_of(load) if connection.dialect in each.readers]
    for watcher in watchers:
        watcher.loads.before_statement(load, sql, parameters, context)
    if not watchers and _is_watched(load, connection.engine):
        note_unwatched(
            load,
            "it reads the watched database through an engine that is not watched",
            "Call watch(cache, engine) for that engine too",
        )


def _giving_the_driver(original: Method) -> Method:
    """What a loader runs on the driver's own connection fires no event."""

    @wraps(original)
    def give(owner: Any) -> Any:
        if FRAME.get() is not None and (load := _tracked_load()) is not None:
            caller = sys._getframe().f_back  # None at the start of one of SQLAlchemy's greenlets
            is_users = caller and not caller.f_globals.get("__name__", "").startswith(_READ_NO_ROWS)
            if is_users and _is_watched(load, getattr(owner, "sync_engine", None) or owner.engine):
                note_unwatched(
                    load,
                    "it uses the driver's own connection, whose queries cannot be seen",
                    "Query through SQLAlchemy, as with exec_driver_sql",
                )
        return original(owner)

    return give


@wrap(ThreadPoolExecutor, "submit")
def _submit(original: Method) -> Method:
    """What a loader hands to an executor is part of its load, as with `asyncio.to_thread`."""

    def submit(executor: ThreadPoolExecutor, work: Method, /, *args: Any, **kwargs: Any) -> Any:
        if (frame := FRAME.get()) is not None and _tracked_load() is not None:
            work = partial(_run_in, frame, work)
        return original(executor, work, *args, **kwargs)

    return submit


def _run_in(frame: Frame, work: Method, /, *args: Any, **kwargs: Any) -> Any:
    entered = FRAME.set(frame)
    try:
        return work(*args, **kwargs)
    finally:
        leave(entered)


def _wrap_ways_to_the_driver() -> None:
    ways: list[tuple[type, str]] = [(Connection, "connection"), (Engine, "raw_connection")]
    try:
        from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine

        ways += [(AsyncConnection, "get_raw_connection"), (AsyncEngine, "raw_connection")]
    except ImportError:  # It needs greenlet.
        pass
    for cls, name in ways:
        if isinstance(way := getattr(cls, name), property) and way.fget:
            setattr(cls, name, way.getter(_giving_the_driver(way.fget)))
        else:
            setattr(cls, name, _giving_the_driver(way))


for _name in EXECUTE_EVENTS:
    event.listen(Engine, _name, _before_statement)
_wrap_ways_to_the_driver()
