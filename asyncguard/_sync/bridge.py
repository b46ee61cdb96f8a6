"""From a blocking caller to an event loop: which loop, and what must travel along."""

import asyncio
import contextlib
import sys
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from asyncguard._core.context.partition import context_with, follows_context
from asyncguard._core.engine import Engine
from asyncguard._core.policy import Policy
from asyncguard._core.read import Reader
from asyncguard._sync.portal import LOADERS, PORTAL
from asyncguard._threads import green_threads

T = TypeVar("T")


class Blocking:
    """The base of every `.sync`: it waits for the async method of the same name."""

    def __init__(self, engine: Engine, target: object) -> None:
        self._engine = engine
        self._shown = target

    def __repr__(self) -> str:
        return f"<the blocking form of {self._shown!r}>"

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return run_engine(self._engine, work)

    def _wait_for_loader(
        self, method: Callable[..., Coroutine[Any, Any, T]], /, *args: Any, **kwargs: Any
    ) -> T:
        """For a method that may call an async loader or source."""
        return run_loader(self._engine, partial(method, *args, **kwargs))


class Blocked:
    """The event loop, if any, that the calling thread holds up. Its loads may also hold every slot."""

    __slots__ = ("loop",)

    def __init__(self) -> None:
        self.loop = asyncio._get_running_loop()

    def patience(self, reader: Reader, policy: Policy, key: str) -> float | None:
        """The caller must not wait for a load that needs that loop."""
        if self.loop is None:
            return None
        flight = reader.flights.get(key)
        return 0 if flight is not None and flight.needs(self.loop) else policy.options.takeover


def run_engine(engine: Engine, work: Coroutine[Any, Any, T], discard: Callable[[T], None] | None = None) -> T:
    """Wait for work that calls no loader."""
    try:
        _prepare(engine)
        if engine.jobs.are_waiting:
            _start_jobs(engine)
    except BaseException:
        work.close()
        raise
    try:
        return PORTAL.run(work, context=context_with(engine.partition), discard=discard)
    except RuntimeError as error:
        if not isinstance(stop := error.__cause__, StopIteration):
            raise
    raise stop  # a plain loader's, which a coroutine cannot pass on as it is


def run_loader(engine: Engine, begin: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Wait for work that may call an async loader or source, whose pool may belong to the app's loop."""
    _prepare(engine)
    if blocked := asyncio._get_running_loop():
        # Their leaders cannot go on until this call returns, so it must not wait for them.
        flights = engine.reader.flights
        for flight in list(flights.values()):
            if flight.needs(blocked):
                flights.retire(flight)
    # The loader may switch tenants, so the partition cannot be fixed for it as it is for the engine.
    prefix = None if follows_context(engine.partition) else _prefix(engine)

    async def work() -> T:
        if prefix is not None and _prefix(engine) != prefix:
            raise RuntimeError(
                "partition gives another value in the thread that runs async loaders than in the caller's:"
                " keep the tenant in a ContextVar, or cache a plain function"
            )
        return await begin()

    return LOADERS.run(work(), _apps_loop(engine))


def _prepare(engine: Engine) -> None:
    # Greenlets share one thread, so all of them would find the portal's loop running in theirs.
    if library := green_threads():
        raise RuntimeError(
            f"a blocking cache call needs an event loop in a real thread, and {library} has patched those:"
            " use a worker with threads or processes, such as gunicorn's gthread or Celery's prefork"
        )
    # In the caller's thread, which may be importing the very module that has the address.
    if (prepare := engine.jobs.prepare) is not None and engine.is_in_use():
        prepare()


def _start_jobs(engine: Engine) -> None:
    """Jobs call loaders too, so they must not be left to start on the engine's portal."""

    async def start() -> None:
        engine.jobs.start()

    if asyncio._get_running_loop():
        engine.jobs.start()
    else:
        LOADERS.run(start(), _apps_loop(engine))


def _apps_loop(engine: Engine) -> asyncio.AbstractEventLoop | None:
    """That of the lifespan, or the one whose worker thread this is."""
    # An async fixture's loop stands still during a sync test.
    if (home := engine.jobs.home) is not None and home.is_running():
        return home
    if "anyio" in sys.modules:
        from anyio import from_thread

        with contextlib.suppress(RuntimeError):  # this is no worker thread
            return from_thread.run_sync(asyncio.get_running_loop)
    return None


def _prefix(engine: Engine) -> str:
    try:
        return engine.prefix()
    except Exception:  # a filter's rebuild needs none, and a call that does will raise this again
        return ""
