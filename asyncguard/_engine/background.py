"""Work that no caller waits for: lasting jobs, such as a filter's keeper, and single reloads."""

import asyncio
import contextlib
import contextvars
import logging
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

logger = logging.getLogger("asyncguard")

T = TypeVar("T")

_PATIENCE_AT_SHUTDOWN = 5.0


class Job:
    """Runs until the cache closes, or until `cancel`."""

    def __init__(self, background: "Background", run: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._background = background
        self._run = run
        self._context = contextvars.copy_context()  # where it was declared, for its partition
        self._task: asyncio.Task[Any] | None = None

    def cancel(self) -> None:
        """Stop it in this process."""
        self._background.remove(self)


class Background:
    """Jobs start with the cache's lifespan or, with none, in the loop of its first read."""

    def __init__(self) -> None:
        self.is_waiting = False  # some job would start if it had a loop
        self.home: asyncio.AbstractEventLoop | None = None  # that of the lifespan
        self._jobs: dict[Job, None] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_stopped = False
        self._lock = threading.RLock()

    def add(self, run: Callable[[], Coroutine[Any, Any, None]]) -> Job:
        job = Job(self, run)
        with self._lock:
            self._jobs[job] = None
            self.is_waiting = not self._is_stopped
        if loop := self.home or asyncio._get_running_loop():
            loop.call_soon_threadsafe(self.start)
        return job

    def remove(self, job: Job) -> None:
        with self._lock:
            self._jobs.pop(job, None)
            if job._task is not None:
                _cancel(job._task)

    def open(self) -> None:
        self.home, self._is_stopped = asyncio.get_running_loop(), False
        self.start()

    def start(self) -> None:
        with self._lock:
            self.is_waiting = False
            if self.home is not None and self.home is not asyncio.get_running_loop():
                self.home.call_soon_threadsafe(self.start)
                return
            for job in self._jobs:
                if job._task is None and not self._is_stopped:
                    job._task = self.spawn(job._run(), job._context.copy())

    def spawn(
        self, work: Coroutine[Any, Any, T], context: contextvars.Context | None = None
    ) -> "asyncio.Task[T]":
        task = asyncio.get_running_loop().create_task(work, name="asyncguard background", context=context)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    async def stop(self) -> None:
        self.home, self._is_stopped, self.is_waiting = None, True, False
        loop = asyncio.get_running_loop()
        tasks = list(self._tasks)
        for task in tasks:
            _cancel(task)
        if here := [task for task in tasks if task.get_loop() is loop]:
            await asyncio.wait(here)

    def forget_tasks(self) -> None:
        """In the child of a fork, where the parent's loops do not run."""
        self._lock = threading.RLock()
        self._tasks, self.home = set(), None
        for job in self._jobs:
            job._task = None
        self.is_waiting = bool(self._jobs) and not self._is_stopped

    def _on_done(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("background work failed", exc_info=error)
        with self._lock:
            for job in self._jobs if task.cancelled() else ():
                if job._task is task:
                    # Its loop has ended. The next loop that reads carries on.
                    job._task, self.is_waiting = None, not self._is_stopped


async def in_thread(function: Callable[[], T], stop: Callable[[], None] | None = None) -> T:
    """Run blocking work. If cancelled, wait a while for it, lest it outlive the app's own pools."""
    running = asyncio.get_running_loop().run_in_executor(None, contextvars.copy_context().run, function)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        if stop is not None:
            stop()
        await asyncio.wait([running], timeout=_PATIENCE_AT_SHUTDOWN)
        raise


def _cancel(task: "asyncio.Task[Any]") -> None:
    with contextlib.suppress(RuntimeError):  # its loop is closed
        task.get_loop().call_soon_threadsafe(task.cancel)
