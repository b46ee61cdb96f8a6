"""The client of a fill: its answer, what the app hears of it, and its retry if the response is of no use."""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import copy_context
from dataclasses import dataclass
from time import monotonic, time
from typing import Any, TypeAlias

from starlette.types import Message, Receive, Scope, Send

from asyncguard._core.limits.slots import Slot
from asyncguard._http.rules.conditions import Excerpt, excerpt
from asyncguard._http.rules.fields import Header, Headers, cache_status, content_length, without
from asyncguard._http.rules.stored import Stored, cache_tags, tag_header
from asyncguard._http.section import Section
from asyncguard._http.sending.messages import BODY, DISCONNECT, START

_GRACE = 0.25
_MOST_SECONDS_UNHEARD = 1.0

GoOn: TypeAlias = Callable[[str | Stored, Receive], Coroutine[Any, Any, None]]
"""Takes why the response was of no use: a reason, or the other variant that it is."""


class NobodyListens(OSError):
    """Stops an app whose response has no reader left, as a server's `send` does (ASGI 2.4)."""


@dataclass(slots=True)
class Client:
    """The app answers without seeing its conditions, so they are applied here.

    Once it has its answer, whatever else the app sends is dropped. For HEAD, the head is the whole answer.
    """

    section: Section
    scope: Scope
    send: Send
    conditions: Headers
    _part: Excerpt | None = None
    _position: int = 0
    _answered_at: float | None = None

    @property
    def is_answered(self) -> bool:
        return self._answered_at is not None

    def wants_less(self, status: int, headers: Headers) -> Excerpt | None:
        if self.is_answered:
            return None
        if self.scope["method"] == "HEAD":  # With no size, it has no ranges.
            return excerpt(self.conditions, status, headers, None, time()) or Excerpt(status, list(headers))
        return excerpt(self.conditions, status, headers, content_length(headers), time())

    def mark_answered(self) -> None:
        """It is answered some other way."""
        if self._answered_at is None:
            self._answered_at = monotonic()

    async def answer(self, stored: Stored, cache_status: Header, age: float | None) -> None:
        if not self.is_answered:
            self.mark_answered()
            delivery = self.section.delivery
            await delivery.send(self.scope, self.send, stored, cache_status, age, self.conditions)

    async def answer_stale(self, stored: Stored, outcome: str) -> None:
        age = self.section.engine.clock.now() - stored.born
        await self.answer(stored, cache_status(outcome, "stale-if-error"), age)

    async def start(self, head: Message, cache_status: Header) -> None:
        """Begin a response that `relay` continues."""
        headers = head["headers"]
        headers = [*without(headers, (b"cache-tag", b"date")), *tag_header(cache_tags(headers)), cache_status]
        part = self._part = self.wants_less(head["status"], headers)
        if part is None:
            return await self.relay({**head, "headers": headers})
        if part.status == 206:
            self.section.delivery.keep_plain(self.scope, self.send, part.headers, part.stop - part.start)
        await self.send({"type": START, "status": part.status, "headers": part.headers})
        if part.stop == 0:
            await self._relay_part(part, b"", more=False)

    async def relay(self, message: Message) -> None:
        more = message.get("more_body", False)
        if self._answered_at is not None:
            # A short body runs to its end, so that the app's background tasks still follow it.
            if more and monotonic() > self._answered_at + _MOST_SECONDS_UNHEARD:
                raise NobodyListens
        elif self._part is None:
            await self.send(message)
        elif message["type"] == BODY:
            await self._relay_part(self._part, message.get("body", b""), more)

    async def _relay_part(self, part: Excerpt, chunk: bytes, more: bool) -> None:
        offset = self._position
        self._position += len(chunk)
        more = more and self._position < part.stop
        if not more:
            self.mark_answered()
        wanted = chunk[max(part.start - offset, 0) : part.stop - offset]
        if wanted or not more:
            await self.send({"type": BODY, "body": wanted, "more_body": more})


class Gate:
    """Holds back a disconnect until it is opened: a client must not cut short what others wait for."""

    def __init__(self, receive: Receive, on_left: Callable[[], None]) -> None:
        self.receive = receive
        self._on_left = on_left
        self._is_open = asyncio.Event()
        self._is_disconnected = False
        self._timer: asyncio.TimerHandle | None = None

    def open(self) -> None:
        self.cancel_timer()
        self._is_open.set()

    def open_in(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self.open)

    def cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def close(self) -> None:
        self.cancel_timer()
        self._is_open.clear()

    def disconnect(self) -> None:
        """Tell the app that its client has left, whether or not it has."""
        self._is_disconnected = True
        self.open()

    async def hear(self) -> Message:
        await self._is_open.wait()
        if self._is_disconnected:
            return {"type": DISCONNECT}
        message = await _disconnect(self.receive)
        await self._is_open.wait()  # Servers also say this once we have hidden a hang.
        self._on_left()  # Whatever the app sends from now on may be cut short.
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

    def __init__(self, go_on: GoOn, gate: Gate) -> None:
        self._go_on = go_on
        self._gate = gate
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
            self._gate.disconnect()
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
        if self._reason is not None:
            await (self._task or self._ask(self._reason))

    def close(self) -> None:
        self.stop_waiting()
        if self._task is not None:
            self._task.cancel()

    def _ask(self, reason: str | Stored) -> Coroutine[Any, Any, None]:
        return self._go_on(reason, after_an_empty_request(self._gate.receive))
