"""Calling the app past the cache, and answering 503 for `Overloaded` wherever under a rule it was raised."""

import sys
from asyncio import get_running_loop
from collections.abc import Awaitable
from contextlib import suppress
from http import HTTPStatus
from time import monotonic

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from asyncguard._core.context.nesting import HOLDER
from asyncguard._core.limits.throttle import OTHER, USED
from asyncguard._core.limits.waiting import Overloaded
from asyncguard._core.scheduling import Alarm
from asyncguard._http.rules.fields import Header
from asyncguard._http.section import Section
from asyncguard._http.sending.client import labelled
from asyncguard._http.sending.listener import ClientLeft, Listener
from asyncguard._http.sending.messages import BODY, START, rereadable
from asyncguard._http.sharing.refusals import Refusal

_DETAIL = b'; detail="overloaded"'
_CLIENT_CLOSED_REQUEST = 499  # nginx's


class Turn:
    """A call of the app that is no load, and is under the limits on loads until its response starts.

    Take it, and then call the app inside `with turn:`, where a load may borrow its place.
    """

    __slots__ = ("_alarm", "_entered", "_section", "_slot", "_started", "try_take")

    def __init__(self, section: Section) -> None:
        self._section = section
        self._slot = section.engine.reader.waiting.slot(section.policy, section.caps_loads)
        self._alarm: Alarm | None = None
        self.try_take = self._slot.try_take

    async def take(self, listener: Listener) -> None:
        """Raises `Overloaded` or `ClientLeft`."""
        if not self.try_take():
            with listener:
                listener.listen()
                await self._section.engine.reader.waiting.queue(self._section.policy, self._slot)

    def __enter__(self) -> None:
        section = self._section
        self._entered = HOLDER.set(self._slot)
        # Where nothing is loaded, only these calls can raise a limit that overload has lowered.
        self._started = monotonic() if self._slot.function.is_lowered else 0
        # As with a load, or a hundred long polls would close their rule for good.
        self._alarm = section.engine.tiers.alarms.set(
            get_running_loop(), section.policy.options.takeover, self, self._slot.give_back
        )

    def __exit__(self, *exc_info: object) -> None:
        if self._alarm is not None:
            self._alarm.cancel(self)
            self._slot.give_back()
        try:  # noqa: SIM105 (every bypass comes this way)
            HOLDER.reset(self._entered)
        except ValueError:
            pass  # the coroutine is being closed by the garbage collector, in some other context

    def end(self) -> None:
        """The response has started."""
        if self._alarm is not None:
            self._alarm.cancel(self)
            self._alarm = None
            self._slot.give_back(USED if self._started else OTHER, self._started)

    def ending_with_the_head(self, app: ASGIApp) -> ASGIApp:
        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            async def end_and_send(message: Message) -> None:
                self.end()
                await send(message)

            await app(scope, receive, end_and_send)

        return watched


def is_overload(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):  # from a task group
        return all(map(is_overload, error.exceptions))
    return isinstance(error, Overloaded)


def reports_overload(head: Message) -> bool:
    """Whether a response that the app is sending at this moment stands for `Overloaded`.

    Around a whole Starlette app, its 500 reaches us first: it is sent from the `except` block that then
    raises the error again. And an inner `CacheMiddleware` has made its own 503.
    """
    if head["status"] == 500:
        return is_overload(sys.exception())
    return head["status"] == 503 and any(
        name == b"cache-status" and value.endswith(_DETAIL) for name, value in head.get("headers", ())
    )


async def send_overloaded(send: Send, cache_status: Header, *, is_head: bool = False) -> None:
    """Any detail of `cache_status` is replaced."""
    name, value = cache_status
    await send_error(send, 503, (name, value.partition(b"; detail=")[0] + _DETAIL), is_head=is_head)


async def send_error(send: Send, status: int, cache_status: Header, *, is_head: bool) -> None:
    text = HTTPStatus(status).phrase.encode()
    headers = [
        (b"content-type", b"text/plain; charset=utf-8"),
        (b"content-length", b"%d" % len(text)),
        (b"retry-after", b"1"),
        (b"cache-control", b"no-store"),
        cache_status,
    ]
    await send({"type": START, "status": status, "headers": headers})
    await send({"type": BODY, "body": b"" if is_head else text})


async def send_to_nobody(send: Send) -> None:
    """The client has left, but outer middleware takes a call that ends with no response for an error."""
    headers = [(b"content-length", b"0"), (b"cache-control", b"no-store")]
    with suppress(OSError):
        await send({"type": START, "status": _CLIENT_CLOSED_REQUEST, "headers": headers})
        await send({"type": BODY, "body": b""})


async def forward(
    app: ASGIApp, section: Section, scope: Scope, receive: Receive, send: Send, why: Refusal | Header
) -> None:
    """Call the app for a response that passes the cache by.

    A request that has looked in the cache is counted already, and brings just its `Cache-Status`.
    """
    method, listener = scope["method"], None
    is_limited = section.caps_loads and not section.is_excluded and method in ("GET", "HEAD")
    turn = Turn(section) if is_limited and section.engine.is_in_use() else None
    passage = _Passage(section, send, why, method == "HEAD", turn)
    try:
        if turn is None:
            return await app(scope, receive, passage.send)
        if not turn.try_take():
            listener = Listener(receive)
            receive = listener.receive
            if not await passage.queue(turn, listener):
                return
        with turn:
            await app(scope, receive, passage.send)
    except Exception as error:
        if not is_overload(error) or not await passage.shed():
            raise
    finally:
        passage.count_bypass()
        if listener is not None:
            listener.close()


class _Passage:
    """One response on its way past the cache."""

    def __init__(
        self, section: Section, send: Send, why: Refusal | Header, is_head: bool, turn: Turn | None
    ) -> None:
        self._section = section
        self._send = send
        self._uncounted: Refusal | None = why if isinstance(why, Refusal) else None
        self._cache_status = why.status if isinstance(why, Refusal) else why
        self._is_head = is_head
        self._turn = turn
        self._has_started = self._is_shed = False

    async def queue(self, turn: Turn, listener: Listener) -> bool:
        """False if the request has been answered in place of a turn."""
        try:
            await turn.take(listener)
        except Overloaded:
            self._count_as_a_read()
            await send_overloaded(self._send, self._cache_status, is_head=self._is_head)
        except ClientLeft:
            await send_to_nobody(self._send)
        else:
            return True
        return False

    def send(self, message: Message) -> Awaitable[None]:
        if self._is_shed:
            return _nothing()
        if message["type"] != START:
            is_blanked = self._is_head and message["type"] == BODY
            return self._send({**message, "body": b""} if is_blanked else message)
        if self._turn is not None:
            self._turn.end()
        if message["status"] >= 500 and reports_overload(message := rereadable(message)):
            return self._replace_response()
        self._has_started = True
        self.count_bypass()
        return self._send(labelled(message, self._cache_status))

    async def shed(self) -> bool:
        """False if it is too late."""
        if not self._has_started:
            await self._replace_response()
        return self._is_shed

    def count_bypass(self) -> None:
        """Only once it cannot be shed any more, as each request has one outcome."""
        if (refusal := self._uncounted) is not None:
            self._uncounted = None
            (_, reason, name), counters = refusal, self._section.policy.counters
            counters.count_bypass(reason if name is None else counters.client_names.label(reason, name))

    def _count_as_a_read(self) -> None:
        if self._uncounted is not None:
            self._uncounted = None
            self._section.policy.counters.reads.add()

    async def _replace_response(self) -> None:
        self._has_started = self._is_shed = True
        self._count_as_a_read()
        self._section.policy.counters.count_shed()
        await send_overloaded(self._send, self._cache_status, is_head=self._is_head)


async def _nothing() -> None:
    pass
