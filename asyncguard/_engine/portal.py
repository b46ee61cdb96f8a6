"""An event loop in a thread of its own, on which blocking callers run the engine."""

import asyncio
import atexit
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class Portal:
    """Started on first use. A loader never runs here on a blocking caller's behalf."""

    def __init__(self) -> None:
        self._running: tuple[asyncio.AbstractEventLoop, asyncio.Event, threading.Thread] | None = None
        self._lock = threading.Lock()

    def run(self, work: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop | None = None) -> T:
        """Run `work` in the caller's context, on `loop` or else on the portal's."""
        loop = loop or self._loop()
        if loop is asyncio._get_running_loop():
            work.close()
            raise RuntimeError(
                "a blocking cache method was called by async code that it would wait for: await it"
            )
        future = asyncio.run_coroutine_threadsafe(work, loop)
        try:
            return future.result()
        except BaseException:
            future.cancel()
            raise

    def call_soon(self, callback: Callable[[], None]) -> None:
        self._loop().call_soon_threadsafe(callback)

    def stop(self) -> None:
        """Ending the loop closes its links, which deliver what they still owe."""
        with self._lock:
            if self._running is not None:
                (loop, stopped, thread), self._running = self._running, None
                loop.call_soon_threadsafe(stopped.set)
                thread.join(5)

    def _loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._running is None:
                loop, stopped = asyncio.new_event_loop(), asyncio.Event()
                thread = threading.Thread(target=_serve, args=(loop, stopped), name="asyncguard", daemon=True)
                thread.start()
                self._running = (loop, stopped, thread)
            return self._running[0]

    def _after_fork(self) -> None:
        self._inherited, self._running, self._lock = self._running, None, threading.Lock()


def _serve(loop: asyncio.AbstractEventLoop, stopped: asyncio.Event) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(stopped.wait())


PORTAL = Portal()
atexit.register(PORTAL.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=PORTAL._after_fork)
