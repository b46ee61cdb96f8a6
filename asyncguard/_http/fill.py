"""Calling the app for a response that others may be waiting for.

    head --may be shared--> held back --whole--> stored, then sent
      '--may not--+-------------'--too slow, too large or cut short
                  '--> waiters released, then it flows to its own client, or that client asks for itself

The app's response is not sent while the lock is held, so no client can slow down another. If the app
hangs, its client may get the former page from a task of its own, while the call goes on.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import nullcontext, suppress
from contextvars import Context, copy_context
from functools import partial
from inspect import isawaitable
from time import monotonic
from typing import Any, TypeAlias

from msgspec.structs import replace
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope

from asyncguard._core.lifetimes import is_client_error
from asyncguard._http.anonymous import SharedRequest
from asyncguard._http.client import Client, NobodyListens
from asyncguard._http.delivery import BODY, START
from asyncguard._http.load import PageLoad
from asyncguard._http.nesting import FILLING, Filling
from asyncguard._http.overload import is_overload, reports_overload, send_overloaded
from asyncguard._http.rules.cache_status import cache_status
from asyncguard._http.rules.fields import Headers, content_length, decoded, field, lower_cased
from asyncguard._http.rules.freshness import FAILED, Freshness, assess
from asyncguard._http.rules.stored import Stored, validators
from asyncguard._http.section import Section

logger = logging.getLogger("asyncguard")

_HOLD = 1.0
_HOLD_AFTER_THE_END = 0.25
_DISCONNECT = "http.disconnect"
_ABOUT_THE_BODY = ("framing", "slow", "too-large")
_UNAVAILABLE = (502, 503, 504)

GoOn: TypeAlias = Callable[[str | Stored, Receive], Coroutine[Any, Any, None]]


class Fill:
    _filling: Filling
    _go_on: GoOn
    _context: Context  # of the request, outside the load
    _head: Message
    _freshness: Freshness
    _length: int | None

    def __init__(
        self,
        load: PageLoad,
        client: Client,
        request: SharedRequest,
        scope: Scope,
        receive: Receive,
        miss: str,
    ) -> None:
        self._load = load
        self._section = load.section
        self._client = client
        self._request = request
        self._scope = scope
        self._client_receive = receive
        self._outcome = miss
        self._began = monotonic()
        self._held: bytearray | None = None
        self._is_stream = False  # the held body came in several messages
        self._has_ended = False  # the last message of the held body has come
        self._is_decided = False  # it is too late for an older response to stand in
        self._has_served_its_own = False  # the client got this call's response, by way of the store
        self._ask_again: str | Stored | None = None  # why this call's response is of no use to its client
        self._again: asyncio.Task[None] | None = None  # that answers the client, if this call goes on
        self._is_dismissed = False  # and the app is told that its client has left
        self._may_hear_the_client = asyncio.Event()
        self._turn = asyncio.Lock()  # between the app's messages and the timer's release
        self._timer: asyncio.TimerHandle | None = None
        self._release: asyncio.Task[None] | None = None
        self._watch: asyncio.Task[None] | None = None  # for a hang
        self._has_hung = False  # and the watch is answering the client, or has done so

    async def run(self, app: ASGIApp, page_key: str | None, patience: float | None, go_on: GoOn) -> None:
        """Calls `go_on` if the response is of no use to its client: with the reason, or another's variant."""
        self._go_on, self._context = go_on, copy_context()
        self._filling = self._request.scope[FILLING] = Filling(page_key)
        if self._load.former is not None:
            self._request.scope["headers"] += self._load.former.validators
        if not self._client.is_answered:
            self._mind_the_client(patience)
        try:
            await self._call(app)
            if self._release is not None:
                await self._release
            if self._watch is not None and self._has_hung:
                await self._watch
            if self._again is not None:
                await self._again
        finally:
            for pending in (self._timer, self._release, self._watch, self._again):
                if pending is not None:
                    pending.cancel()
            self._may_hear_the_client.set()
            if self._ask_again is None:
                self._show_routing()
        if self._ask_again is not None and self._again is None:
            await self._ask(self._ask_again)

    def _mind_the_client(self, patience: float | None) -> None:
        # Once nobody waits for it any more, a long poll should learn that its client has left.
        wait = self._section.policy.options.takeover if patience is None else patience
        self._call_later(wait, self._may_hear_the_client.set)
        if self._load.can_be_spared:
            self._watch = asyncio.create_task(self._hide_a_hang())

    async def _call(self, app: ASGIApp) -> None:
        try:
            with self._load.load or nullcontext():
                await app(self._request.scope, _after_an_empty_request(self._hear_the_client), self._send)
        except Exception as error:
            async with self._turn:
                if not await self._recover(error):
                    raise
        else:
            async with self._turn:
                await self._finish()

    async def _hear_the_client(self) -> Message:
        """Silence at first: one client's leaving must not cut short what others wait for."""
        await self._may_hear_the_client.wait()
        if self._is_dismissed:
            return {"type": _DISCONNECT}
        message = await _disconnect(self._client_receive)
        await self._may_hear_the_client.wait()  # Servers also say this once we have hidden a hang.
        self._load.abandon()  # Whatever the app sends now may be cut short.
        return message

    def _show_routing(self) -> None:
        self._request.show_routing(but=FILLING)

    async def _send(self, message: Message) -> None:
        async with self._turn:
            if message["type"] == START and self._ask_again is None:
                await self._on_head({**message, "headers": lower_cased(message.get("headers", ()))})
            elif message["type"] == BODY and self._held is not None:
                await self._on_chunk(self._held, message.get("body", b""), message.get("more_body", False))
            else:
                await self._client.relay(message)

    async def _on_head(self, head: Message) -> None:
        self._head, status, former = head, head["status"], self._load.former
        if former is not None:
            self._outcome += f"; fwd-status={status:d}"
        if reports_overload(head):
            return await self._shed()
        if status in FAILED and await self._hide(status):
            return
        if status == 304 and former is not None and former.validators:
            await self._renew(former)
        elif (reason := self._refusal()) is None:
            self._held = bytearray()
            self._release_in(_HOLD)
        elif reason == "too-large" and self._client.wants_less(status, head["headers"]):
            # The app can seek to a range, where we would have to read a gigabyte to reach it.
            await self._discard(reason)
            raise NobodyListens
        else:
            await self._refuse(reason)

    async def _renew(self, former: Stored) -> None:
        """With the headers of its 304, the former response is judged as a new one: they may set a cookie."""
        if not former.is_confirmed_by(self._head["headers"]):
            return await self._discard("validator")
        if self._load.load is not None:
            self._load.load.keep_former_dependencies()
        headers = former.updated_by(self._head["headers"])
        self._head = {"type": START, "status": former.status, "headers": headers}
        self._held, self._has_ended = bytearray(former.body), True
        await (self._refuse(reason) if (reason := self._refusal()) else self._store())
        self._client.hang_up()  # The 304's own empty body is still to come.

    def _refusal(self) -> str | None:
        """Why the head rules out sharing. If it does not, its freshness is noted."""
        status, headers, engine = self._head["status"], self._head["headers"], self._section.engine
        self._length = content_length(headers)
        if (self._length or 0) > engine.options.max_size:
            return "too-large"
        has_bad_length = self._length is None and field(headers, b"content-length") is not None
        if has_bad_length or self._head.get("trailers"):
            return "framing"
        delay = monotonic() - self._began
        verdict = assess(status, headers, self._section.defaults, engine.clock.now(), delay)
        if isinstance(verdict, str):
            return verdict
        self._freshness = verdict
        has_a_use = verdict.is_reusable or verdict.stale_if_error or validators(status, headers)
        return None if has_a_use else "stale"

    async def _on_chunk(self, held: bytearray, chunk: bytes, more: bool) -> None:
        if len(held) + len(chunk) > self._section.engine.options.max_size:
            await self._refuse("too-large")
            return await self._client.relay({"type": BODY, "body": chunk, "more_body": more})
        held += chunk
        if more:
            self._is_stream = True
            return
        self._has_ended = True
        if self._length is not None:
            await (self._store() if self._length == len(held) else self._give_up())
        elif (chunk and not self._is_stream) or self._head["status"] == 204:
            await self._store()
        else:
            # BaseHTTPMiddleware ends a stream that crashed in just this way, and raises afterwards. Only a
            # clean return proves it whole, and a background task must not keep everyone waiting for that.
            self._release_in(_HOLD_AFTER_THE_END)

    async def _finish(self) -> None:
        await (self._store() if self._held is not None and self._has_ended else self._give_up())

    async def _recover(self, error: Exception) -> bool:
        """True if the client has a whole answer that the server would spoil on seeing this error."""
        if self._has_served_its_own:  # A background task has failed, which is the server's to report.
            return False
        if not self._is_decided and is_overload(error):
            await self._shed()
        elif not self._is_decided and not is_client_error(error) and await self._hide(error):
            return True
        elif not self._is_decided and self._request.may_mislead(500) and not self._client.is_answered:
            # It may have missed what it was not shown. If not, the client's own request raises again.
            self._stop_holding()
            self._dismiss("error")
        await self._give_up()
        if self._ask_again is not None:
            return True
        if self._client.is_answered and not is_overload(error) and not _is_caused_by_us(error):
            logger.error("%s failed after its client was answered", self._section.policy.name, exc_info=error)
        return self._client.is_answered

    async def _hide(self, error: Exception | int) -> bool:
        if (stored := await self._load.stand_in(error)) is None:
            return False
        self._stop_holding()
        await self._answer_stale(stored)
        self._may_hear_the_client.set()
        return True

    async def _shed(self) -> None:
        self._stop_holding()
        if (stored := await self._load.shed()) is not None:
            await self._answer_stale(stored)
        elif not self._client.is_answered:
            self._section.policy.counters.count_shed()
            self._show_routing()
            await self._client.answer_by(partial(send_overloaded, cache_status=cache_status(self._outcome)))
        self._may_hear_the_client.set()

    async def _hide_a_hang(self) -> None:
        if (found := await self._load.until_it_hangs()) is None:
            return
        async with self._turn:
            if self._is_decided:
                return
        # With no turn in hand, so that a slow client cannot keep the new page from being stored.
        self._has_hung = True
        self._may_hear_the_client.clear()
        if self._timer is not None and self._held is None:
            self._timer.cancel()
        self._section.policy.counters.count_answer(found.source, found.is_stale)
        await self._answer_stale(found.value)

    async def _answer_stale(self, stored: Stored) -> None:
        self._show_routing()
        age = self._section.engine.clock.now() - stored.born
        await self._client.answer(stored, cache_status(self._outcome, "stale-if-error"), age)

    async def _store(self) -> None:
        request, status, headers = self._request, self._head["status"], self._head["headers"]
        body = bytes(self._held or b"")
        if reason := request.obstacle() or await _veto(self._section, status, headers, body):
            return await self._refuse(reason)
        if request.is_echoed_in(headers, body):
            # The next call goes without tracing headers. A note would let any client turn the page off.
            self._section.hints.note_echo()
            self._load.abandon()
            return await self._let_go("tracing")
        self._stop_holding()
        stored, answer = request.page(status, headers, body, self._freshness)
        if inner := self._filling.tags:
            stored = replace(stored, tags=tuple(sorted(inner.union(stored.tags))))
        is_theirs = self._section.suits(stored, self._scope)
        self._has_served_its_own = is_theirs and not self._client.is_answered
        is_stored = await self._load.share(stored, self._freshness, self._scope["path"])
        if not is_theirs:
            return self._dismiss("redirect" if self._section.is_for(stored, self._scope) else stored)
        self._show_routing()
        outcome = cache_status(f"{self._outcome}; stored" if is_stored else self._outcome)
        await self._client.answer(answer, outcome, self._freshness.age or None)
        self._may_hear_the_client.set()

    async def _give_up(self) -> None:
        """The response is broken. Its client gets what it would have got with no cache."""
        self._load.release_waiters()
        if self._held is not None:
            await self._let_go("incomplete")

    async def _let_go(self, reason: str) -> None:
        body = self._stop_holding()
        await self._load.keep_private(self._head["status"], reason, self._scope["path"])
        self._may_hear_the_client.set()
        self._show_routing()
        await self._client.start(self._head, cache_status(self._outcome, reason))
        if body or self._has_ended:
            await self._client.relay({"type": BODY, "body": body, "more_body": not self._has_ended})

    async def _refuse(self, reason: str) -> None:
        """It cannot be shared. If that may be for what the app was not shown, the client asks for itself."""
        status, obstacle = self._head["status"], self._request.obstacle()
        is_about_the_client = (obstacle or reason) not in _ABOUT_THE_BODY and status not in _UNAVAILABLE
        # The session that it has written to was a copy.
        must_ask = self._request.may_mislead(status) or (obstacle == "session" and self._section.is_anonymous)
        await (self._discard if is_about_the_client and must_ask else self._let_go)(obstacle or reason)

    async def _discard(self, reason: str) -> None:
        self._stop_holding()
        await self._load.keep_private(self._head["status"], reason, self._scope["path"])
        self._dismiss(reason)

    def _dismiss(self, reason: str | Stored) -> None:
        """Its client has no use for this call. The app may end it in peace, but is not waited for long."""

        def go_on() -> None:
            self._is_dismissed = True
            self._may_hear_the_client.set()
            self._again = asyncio.create_task(self._ask(reason), context=self._context)

        if not self._client.is_answered:
            self._ask_again = reason
            self._call_later(_HOLD_AFTER_THE_END, go_on)
        self._client.hang_up()

    def _ask(self, reason: str | Stored) -> Coroutine[Any, Any, None]:
        return self._go_on(reason, _after_an_empty_request(self._client_receive))

    def _stop_holding(self) -> bytes:
        held, self._held, self._is_decided = self._held, None, True
        return bytes(held or b"")

    def _release_in(self, seconds: float) -> None:
        async def release() -> None:
            async with self._turn:
                if self._held is not None:
                    with suppress(OSError):  # The client is gone, as the app's next send will tell it.
                        await self._refuse("slow")

        def start() -> None:
            if self._held is not None and self._release is None:
                self._release = asyncio.create_task(release())

        self._call_later(seconds, start)

    def _call_later(self, seconds: float, callback: Callable[[], None]) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, callback)


async def _veto(section: Section, status: int, headers: Headers, body: bytes) -> str | None:
    """The rule's `store_if` has the last word."""
    if section.store_if is None:
        return None
    response = Response(decoded(headers, body, section.engine.options.max_size) or body, status)
    response.raw_headers = list(headers)
    try:
        verdict = section.store_if(response)
        return None if (await verdict if isawaitable(verdict) else verdict) else "store-if"
    except Exception:
        logger.exception("the store_if of %s failed, so the page is not stored", section.policy.name)
        return "store-if"


async def _disconnect(receive: Receive) -> Message:
    while (message := await receive())["type"] != _DISCONNECT:
        pass
    return message


def _after_an_empty_request(receive: Receive) -> Receive:
    """Each call of the app gets a request of its own, which a GET that shares never has a body in."""
    request: list[Message] = [{"type": "http.request", "body": b"", "more_body": False}]

    async def receive_anew() -> Message:
        return request.pop() if request else await _disconnect(receive)

    return receive_anew


def _is_caused_by_us(error: BaseException | None) -> bool:
    """Frameworks wrap what `send` raises in a group, or in an exception of their own."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_caused_by_us, error.exceptions))
    return error is not None and (
        isinstance(error, NobodyListens) or isinstance(error.__context__, NobodyListens)
    )
