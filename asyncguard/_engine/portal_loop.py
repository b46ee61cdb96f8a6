"""The event loop of a portal: quick to answer one caller, and usable around a fork and at exit."""

import asyncio
import selectors
import socket
import threading
from concurrent.futures import Future
from typing import Any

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


class PortalLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__(_SparingSelector())

    def __del__(self) -> None:
        """It lasts as long as the process, so it is never closed."""

    async def getaddrinfo(self, host: Any, port: Any, **hints: Any) -> Any:
        """Without the thread pool, which refuses work once the main thread has ended."""
        found: Future[Any] = Future()
        found.set_running_or_notify_cancel()

        def resolve() -> None:
            try:
                found.set_result(socket.getaddrinfo(host, port, **hints))
            except Exception as error:
                found.set_exception(error)

        if not start_thread(resolve):
            resolve()
        return await asyncio.wrap_future(found)


def start_thread(target: Any, *args: Any) -> threading.Thread | None:
    """None if Python refuses, as some versions do in an `atexit` handler."""
    thread = threading.Thread(target=target, args=args, name="asyncguard", daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread
