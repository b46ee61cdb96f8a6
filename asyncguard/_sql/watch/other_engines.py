"""Notices a load that reads a watched database through an engine that is not watched.

Test fixtures make such an engine, and so does an application with an async and a sync one. What is read
through it takes no tags, so no write would ever drop the value. Importing this module installs its hook.
"""

import logging
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Engine, event

from asyncguard._sql.watch.engines import address_of
from asyncguard._sql.watch.loads import tracked_load
from asyncguard._sql.watch.watcher import WATCHERS

logger = logging.getLogger("asyncguard")

_REPORTED: WeakKeyDictionary[Engine, set[str]] = WeakKeyDictionary()  # loaders, by the watched engine


@event.listens_for(Engine, "before_cursor_execute")
def _before_statement(connection: Connection, *_: object) -> None:
    if (load := tracked_load()) is None:
        return
    engine, name = connection.engine, load.request.policy.name
    ours = [watcher for watcher in [*WATCHERS] if watcher.cache.tiers is load.tiers]
    watched = [each for watcher in ours for each in watcher.readers]
    if any(_fires_events_of(engine, each) for each in watched):
        return
    if (same := next((each for each in watched if address_of(each) == address_of(engine)), None)) is None:
        return
    load.dependencies.add_failure()
    if name not in (reported := _REPORTED.setdefault(same, set())):
        reported.add(name)
        logger.error(
            "%s is not cached, as it reads the watched database through an engine that is not watched."
            " Call watch(cache, engine) for that engine too. Or give it track=False",
            name,
        )


def _fires_events_of(engine: Engine | None, watched: Engine) -> bool:
    """What `execution_options` gives is a proxy, which does."""
    while engine is not None and engine is not watched:
        engine = getattr(engine, "_proxied", None)
    return engine is not None
