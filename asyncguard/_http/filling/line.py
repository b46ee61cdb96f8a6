"""What the app hears of its client during a fill."""

import asyncio
from collections.abc import Callable

from starlette.types import Message, Receive

from asyncguard._http.sending.listener import DISCONNECT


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
