"""The client of a fill: what the app hears of it, and how it asks for itself if the response is of no use."""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import copy_context
from typing import Any, TypeAlias

from starlette.types import Message, Receive

from asyncguard._core.limits.slots import Slot
from asyncguard._http.rules.stored import Stored
from asyncguard._http.section import Section
from asyncguard._http.sending.listener import DISCONNECT

_GRACE = 0.25

GoOn: TypeAlias = Callable[[str | Stored, Receive], Coroutine[Any, Any, None]]
"""Takes why the response was of no use: a reason, or the other variant that it is."""


class Line:
    """Silent until it is opened: one client's leaving must not cut short what others wait for."""

    def __init__(self, receive: Receive, on_left: Callable[[], None]) -> None:
        self._receive = receive
        self._on_left = on_left
        self._is_open = asyncio.Event()
        self._is_cut = False
        self._timer: asyncio.TimerHandle | None = None

    def open(self) -> None:
        self.stay_as_it_is()
        self._is_open.set()

    def open_in(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self.open)

    def stay_as_it_is(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def mute(self) -> None:
        self.stay_as_it_is()
        self._is_open.clear()

    def cut(self) -> None:
        """Tell the app that its client has left, whether or not it has."""
        self._is_cut = True
        self.open()

    def for_the_fill(self) -> Receive:
        return after_an_empty_request(self._hear)

    def for_another_call(self) -> Receive:
        return after_an_empty_request(self._receive)

    async def _hear(self) -> Message:
        await self._is_open.wait()
        if self._is_cut:
            return {"type": DISCONNECT}
        message = await _disconnect(self._receive)
        await self._is_open.wait()  # Servers also say this once we have hidden a hang.
        self._on_left()
        return message


def after_an_empty_request(receive: Receive) -> Receive:
    """Each call of the app gets a request of its own, which a GET that shares never has a body in."""
    request: list[Message] = [{"type": "http.request", "body": b"", "more_body": False}]

    async def receive_anew() -> Message:
        return request.pop() if request else await _disconnect(receive)

    return receive_anew


async def _disconnect(receive: Receive) -> Message:
    while (message := await receive())["type"] != DISCONNECT:
        pass
    return message


class Retry:
    """Make it outside the load. The discarded call may end in peace, but is not waited for long."""

    def __init__(self, go_on: GoOn, line: Line) -> None:
        self._go_on = go_on
        self._line = line
        self._context = copy_context()
        self._reason: str | Stored | None = None
        self._slot: Slot | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._task: asyncio.Task[None] | None = None  # that answers the client while that call goes on

    @property
    def is_due(self) -> bool:
        return self._reason is not None

    def keep_a_place(self, section: Section) -> None:
        """Inside the load, whose own place is about to go to the next in the queue."""
        self._slot = section.engine.reader.waiting.slot(section.policy, section.caps_loads)
        self._slot.try_take()

    def plan(self, reason: str | Stored) -> None:
        def begin() -> None:
            self._line.cut()
            self.stop_waiting()
            self._task = asyncio.create_task(self._ask(reason), context=self._context)

        self._reason = reason
        self._timer = asyncio.get_running_loop().call_later(_GRACE, begin)

    def stop_waiting(self) -> None:
        """The discarded call has ended, or has had its time."""
        if self._timer is not None:
            self._timer.cancel()
        if self._slot is not None:
            self._slot.give_back()

    async def finish(self) -> None:
        self.stop_waiting()
        if self._reason is not None:
            await (self._task or self._ask(self._reason))

    def close(self) -> None:
        self.stop_waiting()
        if self._task is not None:
            self._task.cancel()

    def _ask(self, reason: str | Stored) -> Coroutine[Any, Any, None]:
        return self._go_on(reason, self._line.for_another_call())
