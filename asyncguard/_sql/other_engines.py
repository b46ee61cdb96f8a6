"""Notices a load that reads a watched database through an engine that is not watched.

Test fixtures make such an engine, and so does an application with an async and a sync one. What is read
through it takes no tags, so no write would ever drop the value.
"""

import logging
from collections.abc import Iterable
from weakref import WeakSet

from sqlalchemy import Connection, Engine, event

from asyncguard._core.engine import HasEngine
from asyncguard._core.nesting import FRAME, enclosing_loads

logger = logging.getLogger("asyncguard")

_KEPT = "_asyncguard_watched"


class _Watched:
    """One engine that one cache watches."""

    def __init__(self, cache: HasEngine, engine: Engine) -> None:
        self.cache, self.engine, self.address = cache._engine, engine, _address(engine)
        self.reported: set[str] = set()


_WATCHED: WeakSet[_Watched] = WeakSet()


def note_watched(cache: HasEngine, engines: Iterable[Engine]) -> None:
    for engine in engines:
        _WATCHED.add(watched := _Watched(cache, engine))
        vars(engine).setdefault(_KEPT, []).append(watched)  # so that it lives as long as the engine


def _address(engine: Engine) -> object:
    """Whatever the driver and the user. Each database in memory is another one."""
    url = engine.url
    if (backend := url.get_backend_name()) == "sqlite":
        return engine if url.database in (None, "", ":memory:") else (backend, url.database)
    host = url.host or url.query.get("host")
    return backend, "127.0.0.1" if host == "localhost" else host, url.port or 5432, url.database


def _fires_events_of(engine: Engine | None, watched: Engine) -> bool:
    """What `execution_options` gives is a proxy, which does."""
    while engine is not None and engine is not watched:
        engine = getattr(engine, "_proxied", None)
    return engine is not None


@event.listens_for(Engine, "before_cursor_execute")
def _before_statement(connection: Connection, *_: object) -> None:
    if FRAME.get() is None or (load := next(enclosing_loads(), None)) is None:
        return
    engine, policy = connection.engine, load.request.policy
    ours = [each for each in [*_WATCHED] if each.cache.tiers is load.tiers]
    if not policy.options.track or any(_fires_events_of(engine, each.engine) for each in ours):
        return
    if (same := next((each for each in ours if each.address == _address(engine)), None)) is None:
        return
    load.dependencies.add_failure()
    if policy.name not in same.reported:
        same.reported.add(policy.name)
        logger.error(
            "%s is not cached, as it reads the watched database through an engine that is not watched."
            " Call watch(cache, engine) for that engine too. Or give it track=False",
            policy.name,
        )
