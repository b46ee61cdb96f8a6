"""Sending the app's own response to one client.

Its `Date` is left out, here as in a stored page: uvicorn and Hypercorn would send it beside their own.
"""

from collections.abc import Awaitable, Callable
from time import monotonic, time

from starlette.types import Message, Scope, Send

from asyncguard._http.rules.conditions import Excerpt, excerpt
from asyncguard._http.rules.fields import Header, Headers, content_length, without
from asyncguard._http.rules.stored import Stored, cache_tags, tag_header
from asyncguard._http.sending.delivery import Delivery
from asyncguard._http.sending.messages import BODY, START

_MOST_SECONDS_UNHEARD = 1.0


class NobodyListens(OSError):
    """Stops an app whose response has no reader left, as a server's `send` does (ASGI 2.4)."""


def labelled(head: Message, cache_status: Header) -> Message:
    """For a response that passes the cache by."""
    headers = [header for header in head.get("headers", ()) if header[0].lower() != b"date"]
    headers.append(cache_status)
    return {**head, "headers": headers}


def labelling(send: Send, cache_status: Header) -> Send:
    async def send_labelled(message: Message) -> None:
        await send(labelled(message, cache_status) if message["type"] == START else message)

    return send_labelled


class Client:
    """The client of a fill. The app answers without seeing its conditions, so they are applied here.

    Once it has its answer, whatever else the app sends is dropped. For HEAD, the head is the whole answer.
    """

    def __init__(self, delivery: Delivery, scope: Scope, send: Send, conditions: Headers) -> None:
        self._delivery = delivery
        self._scope = scope
        self._send = send
        self._conditions = conditions
        self._is_head = scope["method"] == "HEAD"
        self._part: Excerpt | None = None
        self._position = 0
        self._answered_at: float | None = None

    @property
    def is_answered(self) -> bool:
        return self._answered_at is not None

    def wants_less(self, status: int, headers: Headers) -> Excerpt | None:
        if self.is_answered:
            return None
        if self._is_head:  # With no size, it has no ranges.
            return excerpt(self._conditions, status, headers, None, time()) or Excerpt(status, list(headers))
        if not self._conditions:
            return None
        return excerpt(self._conditions, status, headers, content_length(headers), time())

    def hang_up(self) -> None:
        """It is answered some other way."""
        if self._answered_at is None:
            self._answered_at = monotonic()

    async def answer(self, stored: Stored, cache_status: Header, age: float | None) -> None:
        if not self.is_answered:
            self.hang_up()
            await self._delivery.send(self._scope, self._send, stored, cache_status, age, self._conditions)

    async def answer_by(self, respond: Callable[[Send], Awaitable[None]]) -> None:
        """With a response of ours, to which no condition applies."""
        self.hang_up()
        await respond(self._send_no_body if self._is_head else self._send)

    async def start(self, message: Message, cache_status: Header) -> None:
        """Begin a response that `relay` continues."""
        if self.is_answered:
            return
        headers = message["headers"]
        headers = [*without(headers, (b"cache-tag", b"date")), *tag_header(cache_tags(headers)), cache_status]
        part = self._part = self.wants_less(message["status"], headers)
        if part is None:
            await self._send({**message, "headers": headers})
            return
        if part.status == 206:
            self._delivery.keep_plain(self._scope, self._send, part.headers, part.stop - part.start)
        await self._send({"type": START, "status": part.status, "headers": part.headers})
        if part.stop == 0:
            await self._relay_part(part, b"", more=False)

    async def relay(self, message: Message) -> None:
        more = message.get("more_body", False)
        if self._answered_at is not None:
            # A short body runs to its end, so that the app's background tasks still follow it.
            if more and monotonic() > self._answered_at + _MOST_SECONDS_UNHEARD:
                raise NobodyListens
        elif self._part is None:
            await self._send(message)
        elif message["type"] == BODY:
            await self._relay_part(self._part, message.get("body", b""), more)

    async def _relay_part(self, part: Excerpt, chunk: bytes, more: bool) -> None:
        offset = self._position
        self._position += len(chunk)
        more = more and self._position < part.stop
        if not more:
            self.hang_up()
        wanted = chunk[max(part.start - offset, 0) : part.stop - offset]
        if wanted or not more:
            await self._send({"type": BODY, "body": wanted, "more_body": more})

    async def _send_no_body(self, message: Message) -> None:
        await self._send({**message, "body": b""} if message["type"] == BODY else message)
