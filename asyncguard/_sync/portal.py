"""Event loops in threads of their own, on which blocking callers run async code."""

import asyncio
import atexit
import selectors
import sys
import threading
from collections.abc import Callable, Coroutine
from contextvars import Context, copy_context
from typing import Any, Generic, TypeVar

from asyncguard._threads import at_fork, call_soon, start_thread

T = TypeVar("T")

_EXIT_TIMEOUT = 5.0
_FORK_TIMEOUT = 1.0
_CHECK_EVERY = 0.5
_EAGER_START: dict[str, Any] = {"eager_start": True} if sys.version_info >= (3, 12) else {}
# A child of a fork shares its parent's epoll, and would edit it by closing what it inherited.
_Selector: Any = getattr(selectors, "PollSelector", selectors.SelectSelector)
_MOST_TURNS_UNPOLLED = 4


class _SparingSelector(_Selector):  # type: ignore[misc]
    """Polls less often while callbacks are ready: each poll is a system call, and gives the GIL away."""

    _unpolled = 0

    def select(self, timeout: float | None = None) -> Any:
        if timeout == 0 and self._unpolled < _MOST_TURNS_UNPOLLED:
            self._unpolled += 1
            return ()
        self._unpolled = 0
        return super().select(timeout)


class _Loop(asyncio.SelectorEventLoop):
    """Quick to answer one caller, and usable around a fork and at exit."""

    def __init__(self) -> None:
        super().__init__(_SparingSelector())

    def __del__(self) -> None:
        """It lasts as long as the process, so it is never closed."""


class _BlockingCall(Generic[T]):
    """One coroutine, and the thread that waits for it. A bare lock costs far less than a Future."""

    __slots__ = ("_done", "_error", "_loop", "_task", "_value", "_work")

    def __init__(self, work: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> None:
        self._work = work
        self._loop = loop
        self._task: asyncio.Task[None] | None = None
        self._value: Any = None
        self._error: BaseException | None = None
        self._done = threading.Lock()
        self._done.acquire()

    def start(self, context: Context) -> None:
        self._task = asyncio.Task(
            self._run(), loop=self._loop, name=__name__, context=context, **_EAGER_START
        )

    def wait(self, drive: Callable[[], None] | None, discard: Callable[[T], None] | None) -> T:
        try:
            while not self._done.acquire(True, 0 if drive else _CHECK_EVERY):
                if drive:
                    drive()
                elif self._has_loop_ended() and self._done.locked():
                    raise RuntimeError("the event loop on which this blocking call depends has ended")
        except BaseException:  # Ctrl-C, or a worker's time limit
            # A turn later, when the work has begun: an invalidation is then sent all the same.
            call_soon(self._loop, self._loop.call_soon, self._cancel, discard)
            raise
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # the traceback refers to this frame
        value: T = self._value
        return value

    async def _run(self) -> None:
        try:
            self._value = await self._work
        except BaseException as error:  # SystemExit too, which would end the loop
            self._error = error
        self._done.release()

    def _has_loop_ended(self) -> bool:
        return self._loop.is_closed() or (self._task is not None and self._task.cancelled())

    def _cancel(self, discard: Callable[[T], None] | None) -> None:
        assert self._task is not None
        self._task.cancel()
        if discard is not None:
            self._task.add_done_callback(lambda _: discard(self._value))


class Portal:
    """Started on first use."""

    def __init__(self) -> None:
        self.loop: _Loop | None = None
        self._thread: threading.Thread | None = None
        self._lock = threading.RLock()
        self._is_exiting = False
        self._paused: threading.Thread | None = None
        self._inherited: list[object] = []

    def run(
        self,
        work: Coroutine[Any, Any, T],
        loop: asyncio.AbstractEventLoop | None = None,
        *,
        context: Context | None = None,
        discard: Callable[[T], None] | None = None,
    ) -> T:
        """Run `work` on `loop`, or else on the portal's, in a copy of the caller's context.

        If the caller is interrupted, the work is cancelled, and `discard` gets its result or None.
        """
        drive = None
        if loop is None:
            if self._thread is None and not self._start():
                drive = self._drive
            loop = self.loop
        assert loop is not None
        if loop is asyncio._get_running_loop():
            work.close()
            raise RuntimeError(
                "a blocking cache method was called by async code that it would wait for: await it"
            )
        call = _BlockingCall(work, loop)
        loop.call_soon_threadsafe(call.start, copy_context() if context is None else context)
        try:
            return call.wait(drive, discard)
        finally:
            if self._is_exiting:  # a later atexit handler is calling
                self._at_exit()

    def call_soon(self, callback: Callable[[], None]) -> None:
        if self.loop is not None:
            self.loop.call_soon_threadsafe(callback)

    def end_tasks(self) -> None:
        """Cancel what no caller waits for. Pending invalidations still go out; jobs restart on use."""
        if self.loop is not None:
            self.run(_end_tasks())

    def _start(self) -> bool:
        with self._lock:
            if self.loop is None:
                self.loop = _Loop()
                if util := sys.modules.get("multiprocessing.util"):
                    util.Finalize(None, self.end_tasks, exitpriority=0)  # its children skip atexit
            if self._thread is None:
                self._thread = start_thread(_serve, self.loop, self._paused)
            return self._thread is not None

    def _drive(self) -> None:
        """With no thread to be had, the caller turns the loop."""
        with self._lock:
            if self._thread is None and self.loop is not None:
                self.loop.run_until_complete(asyncio.sleep(0.001))

    def _at_exit(self) -> None:
        self._is_exiting = False
        self.end_tasks()
        self._is_exiting = True

    def _before_fork(self) -> None:
        """End the thread, or the child could inherit a lock that it holds. Python warns of that."""
        self._lock.acquire()
        if self.loop is not None and self._thread not in (None, threading.current_thread()):
            self._paused, self._thread = self._thread, None
            self.loop.call_soon_threadsafe(self.loop.stop)
            assert self._paused is not None
            self._paused.join(_FORK_TIMEOUT)

    def _in_parent(self) -> None:
        if self.loop is not None:
            self._start()
        self._lock.release()

    def _in_child(self) -> None:
        self._inherited.append(self.loop)
        self.loop, self._thread, self._paused, self._lock = None, None, None, threading.RLock()


def _serve(loop: asyncio.AbstractEventLoop, predecessor: threading.Thread | None) -> None:
    if predecessor is not None:
        predecessor.join()
    loop.run_forever()


async def _end_tasks() -> None:
    tasks = [task for task in asyncio.all_tasks() if task.get_name() != __name__]
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks, timeout=_EXIT_TIMEOUT)


# The cache's own. No user's loader runs here, so none can stall it or call back into it.
PORTAL = Portal()
# For async loaders and sources, in a process with no event loop of its own.
LOADERS = Portal()

for _portal in (PORTAL, LOADERS):  # both kinds of handler run last to first
    atexit.register(_portal._at_exit)
    at_fork(before=_portal._before_fork, after_in_parent=_portal._in_parent, after_in_child=_portal._in_child)
