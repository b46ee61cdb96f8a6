"""Cheaper stand-ins for asyncio's events, timers and tasks, of which a batch would need thousands."""

import asyncio
import contextlib
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterable
from contextvars import Context
from time import monotonic
from typing import Any, Generic, TypeVar

from asyncguard._threads import call_soon

T = TypeVar("T")

_MOST_LATE = 0.01
_MOST_CALLBACKS = 100  # of one alarm, so that ringing holds up the loop only briefly
TIMER_SLACK = 0.002  # a loop's timer may fire this much early
_STEPS_PER_TURN = 24  # of the event loop, which other callers need too


class Waiter(Generic[T]):
    """A caller that waits in one event loop, and may be woken from any.

    `outcome` is set before the wake-up, so a caller cancelled in between can pass it on.
    """

    __slots__ = ("future", "outcome")

    def __init__(self) -> None:
        self.future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.outcome: T | None = None

    @property
    def is_waiting(self) -> bool:
        return not self.future.done() and not self.future.get_loop().is_closed()

    def wake(self, outcome: T) -> None:
        self.outcome = outcome
        loop = self.future.get_loop()
        if loop is asyncio._get_running_loop():
            self.resume()
        else:
            call_soon(loop, self.resume)

    def resume(self) -> None:
        if not self.future.done():
            self.future.set_result(None)

    async def wait(self, patience: float | None = None) -> None:
        if patience is None:
            await self.future
            return
        timer = self.future.get_loop().call_later(patience, self.resume)
        try:
            await self.future
        finally:
            timer.cancel()


class Alarm:
    __slots__ = ("callbacks", "due", "loop")

    def __init__(self, loop: asyncio.AbstractEventLoop, delay: float) -> None:
        self.loop = loop
        self.due = monotonic() + delay
        self.callbacks: dict[object, Callable[[], None]] = {}  # by owner
        loop.call_later(delay, self._ring, context=Context())

    def cancel(self, owner: object) -> None:
        self.callbacks.pop(owner, None)

    def _ring(self) -> None:
        self.due = 0
        for owner in list(self.callbacks):
            if (callback := self.callbacks.pop(owner, None)) is not None:
                callback()


class Alarms:
    """Timers that are due at about the same time share one of the loop's."""

    def __init__(self) -> None:
        self._latest: Alarm | None = None

    def set(
        self,
        loop: asyncio.AbstractEventLoop,
        delay: float,
        owner: object,
        callback: Callable[[], None],
        early: float = 0,
    ) -> Alarm:
        """Call back in the running `loop` after `delay`: up to 10 ms later, or up to `early` sooner."""
        alarm = self._latest
        if (
            alarm is None
            or alarm.loop is not loop
            or len(alarm.callbacks) >= _MOST_CALLBACKS
            or not -early <= alarm.due - monotonic() - delay <= _MOST_LATE
        ):
            alarm = self._latest = Alarm(loop, delay + _MOST_LATE)
        alarm.callbacks[owner] = callback
        return alarm


@types.coroutine
def together(
    items: Iterable[T],
    work: Callable[[T], Coroutine[Any, Any, Any]],
    on_done: Callable[[T, Any], None] | None = None,
    steps_per_turn: int = _STEPS_PER_TURN,
) -> Generator[Any, None, None]:
    """Await `work(item)` for each item. The first exception, or a cancellation, cancels the rest.

    They take turns in order, so that their commands share pipelines. Hence none may wait for another,
    nor await while it is being cancelled.
    """
    turn: deque[tuple[T, Coroutine[Any, Any, Any], asyncio.Future[Any] | None]] = deque()
    turn += ((item, work(item), None) for item in items)
    steps = 0
    try:
        while turn:
            is_yielding = False
            for _ in range(len(turn)):
                item, coroutine, awaited = turn[0]
                if awaited is not None and not awaited.done():
                    yield awaited
                    steps = 0
                elif steps == steps_per_turn:
                    yield None
                    steps = 0
                steps += 1
                try:
                    awaited = coroutine.send(None)
                except StopIteration as end:
                    if on_done is not None:
                        on_done(item, end.value)
                else:
                    turn.append((item, coroutine, awaited))
                    is_yielding |= awaited is None  # asyncio.sleep(0)
                turn.popleft()
            if is_yielding:
                yield None
    finally:
        for _, coroutine, awaited in turn:
            if awaited is not None:
                with contextlib.suppress(RuntimeError):  # its loop is closed
                    awaited.cancel()
            coroutine.close()
