"""Work that no caller waits for: lasting jobs, such as a filter's keeper, and single reloads."""

import asyncio
import contextvars
import logging
import threading
from collections.abc import Callable, Coroutine
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from asyncguard._core.context.nesting import FRAME
from asyncguard._core.context.transactions import TRANSACTIONS
from asyncguard._threads import call_soon

logger = logging.getLogger("asyncguard")

T = TypeVar("T")

_SHUTDOWN_TIMEOUT = 5.0


class Job:
    """Work begun by `keep_warm` or `refresh_from`. It runs until `cancel`, or the cache closes."""

    def __init__(self, jobs: "Jobs", name: str, run: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._jobs = jobs
        self._name = name
        self._run = run
        self._context = contextvars.copy_context()  # where it was declared, for its partition
        self._context.run(FRAME.set, None)  # but it is no part of a load or a bypass there
        self._context.run(TRANSACTIONS.set, ())

    def __repr__(self) -> str:
        return f"<asyncguard.Job {self._name}{'' if self in self._jobs else ', cancelled'}>"

    def cancel(self) -> None:
        """Stop it in this process."""
        self._jobs.remove(self)


class Jobs:
    """Jobs start with the cache's lifespan or, with none, in the loop of its first read."""

    def __init__(self) -> None:
        self.are_waiting = False  # some job would start if it had a loop
        self.are_stopped = False
        self.home: asyncio.AbstractEventLoop | None = None  # that of the lifespan
        # Set while the cache has yet to ask for its address, which declaring a job must not make it do.
        self.prepare: Callable[[], object] | None = None
        self._idle: dict[Job, None] = {}
        self._running: dict[Job, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._lock = threading.RLock()

    def add(self, name: str, run: Callable[[], Coroutine[Any, Any, None]]) -> Job:
        job = Job(self, name, run)
        self._queue(job, self.home or asyncio._get_running_loop())
        return job

    def __contains__(self, job: Job | None) -> bool:
        return job in self._idle or job in self._running

    @property
    def are_running(self) -> bool:
        return bool(self._running)

    def remove(self, job: Job) -> None:
        with self._lock:
            self._idle.pop(job, None)
            if (task := self._running.pop(job, None)) is not None:
                _cancel(task)

    def open(self) -> None:
        self.home, self.are_stopped = asyncio.get_running_loop(), False
        with self._lock:
            # Begun by a blocking call before the lifespan, they move to the loop of the app's pools.
            for task in self._running.values():
                if task.get_loop() is not self.home:
                    _cancel(task)
        self.start()

    def start(self) -> None:
        if (prepare := self.prepare) is not None:
            prepare()  # its error is for the caller, and would end a job for good
        with self._lock:
            self.are_waiting = False
            if self.home is not None and self.home is not asyncio.get_running_loop():
                call_soon(self.home, self.start)
                return
            if not self.are_stopped:
                jobs, self._idle = self._idle, {}
                for job in jobs:
                    task = self._running[job] = self.spawn(job._run(), job._context.copy())
                    task.add_done_callback(partial(self._on_job_done, job))

    def spawn(
        self, work: Coroutine[Any, Any, T], context: contextvars.Context | None = None
    ) -> "asyncio.Task[T]":
        task = asyncio.get_running_loop().create_task(work, name="asyncguard background", context=context)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    async def stop(self) -> None:
        """Cancel all the work, in any loop, and wait until it has let go of the app's resources."""
        self.home, self.are_stopped, self.are_waiting = None, True, False
        deadline = monotonic() + 2 * _SHUTDOWN_TIMEOUT
        cancelled: set[asyncio.Task[Any]] = set()
        # Again and again, as a job may spawn once more before its cancellation arrives.
        while tasks := {task for task in self._tasks.copy() if task.get_loop().is_running()}:
            for task in tasks - cancelled:
                _cancel(task)
            cancelled |= tasks
            if monotonic() > deadline:
                logger.warning("%d background load(s) ignore their cancellation and are left", len(tasks))
                break
            await asyncio.sleep(0.001)
        for task in self._tasks.copy() - cancelled:
            _cancel(task)  # for when its loop runs again

    def forget_tasks(self) -> None:
        """In the child of a fork, where the parent's loops do not run."""
        self._lock = threading.RLock()
        self._idle = dict.fromkeys([*self._running, *self._idle])
        self._running, self._tasks, self.home = {}, set(), None
        self.are_waiting = bool(self._idle) and not self.are_stopped

    def _queue(self, job: Job, loop: asyncio.AbstractEventLoop | None) -> None:
        with self._lock:
            self._idle[job] = None
            self.are_waiting = not self.are_stopped
        if loop is not None and self.prepare is None:
            call_soon(loop, self.start)

    def _on_done(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("background work failed", exc_info=error)

    def _on_job_done(self, job: Job, task: "asyncio.Task[None]") -> None:
        with self._lock:
            if self._running.get(job) is task:
                del self._running[job]
                if task.cancelled():
                    # Its loop has ended. The lifespan's, or else the next that reads, carries on.
                    self._queue(job, None if self.home is task.get_loop() else self.home)


async def in_thread(function: Callable[[], T], stop: Callable[[], None] | None = None) -> T:
    """Run blocking work. If cancelled, wait a while for it, lest it outlive the app's own pools."""
    running = asyncio.get_running_loop().run_in_executor(None, contextvars.copy_context().run, function)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        if stop is not None:
            stop()
        await asyncio.wait([running], timeout=_SHUTDOWN_TIMEOUT)
        raise


def cancel_once(task: "asyncio.Task[Any]") -> None:
    """A second cancellation would cut short the loader's clean-up."""
    if not task.cancelling():
        task.cancel()


def _cancel(task: "asyncio.Task[Any]") -> None:
    call_soon(task.get_loop(), partial(cancel_once, task))
