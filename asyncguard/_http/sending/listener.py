"""Learning that a client has left while its request queues, without taking anything from the app.

ASGI tells of a disconnect only through `receive`, behind the request's body. So what is read on the way is
kept for the app. A read that is under way is never cancelled, which might lose its message.
"""

import asyncio
from collections import deque
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any

from starlette.types import Message, Receive

from asyncguard._http.sending.messages import DISCONNECT

# An upload does not move into memory while it queues. Behind more than this, its client is not heard.
_MOST_BYTES = 1 << 16
_MOST_MESSAGES = 64


class ClientLeft(Exception):
    """Nobody is there to take a response."""


class Listener(AbstractContextManager["Listener"]):
    """A wait inside `with listener:` ends in `ClientLeft` if the client leaves, once `listen` is called.

    Afterwards read the request through its `receive`, and `close` it at the end.
    """

    _heard: deque[Message]
    _reading: asyncio.Task[None] | None = None
    _waiting: asyncio.Task[Any] | None = None
    _has_cancelled = False

    def __init__(self, receive: Receive) -> None:
        self._receive = receive

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting is not None and self._has_cancelled:
            self._has_cancelled = False
            if not waiting.uncancel() and isinstance(error, asyncio.CancelledError):
                raise ClientLeft from None

    def listen(self) -> None:
        """The task is about to wait."""
        if self._waiting is not None:
            return
        self._waiting = asyncio.current_task()
        if self._reading is None:
            self._heard = deque()
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read())
            self._reading.add_done_callback(self._on_read)

    async def receive(self) -> Message:
        if self._reading is None:
            return await self._receive()
        if not self._heard and not self._reading.done():
            await asyncio.wait([self._reading])
        if self._heard:
            return self._heard[0] if self._heard[0]["type"] == DISCONNECT else self._heard.popleft()
        self._reading.result()  # What `receive` has raised is for the app.
        return await self._receive()

    def close(self) -> None:
        if self._reading is not None:
            self._reading.cancel()

    @property
    def _has_left(self) -> bool:
        return bool(self._heard) and self._heard[-1]["type"] == DISCONNECT

    async def _read(self) -> None:
        heard = self._heard
        while self._waiting is not None and not self._has_left and len(heard) < _MOST_MESSAGES:
            if sum(len(message.get("body", b"")) for message in heard) > _MOST_BYTES:
                return
            heard.append(await self._receive())

    def _on_read(self, reading: asyncio.Task[None]) -> None:
        has_ended_well = not reading.cancelled() and reading.exception() is None
        if has_ended_well and self._has_left and self._waiting is not None and not self._has_cancelled:
            self._has_cancelled = self._waiting.cancel()
