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
from asyncguard._http.sending.listener import ClientLeft, Listener
from asyncguard._http.sending.messages import BODY, START, for_the_method, labelled
from asyncguard._http.sharing.refusals import Refusal

_DETAIL = b'; detail="overloaded"'
_CLIENT_CLOSED_REQUEST = 499  # nginx's


class Permit:
    """A call of the app that is no load, and is under the limits on loads until its response starts.

    Take it, and then call the app inside `with permit:`, where a load may borrow its place.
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


async def send_overloaded(send: Send, cache_status: Header) -> None:
    """Any detail of `cache_status` is replaced."""
    name, value = cache_status
    await send_error(send, 503, (name, value.partition(b"; detail=")[0] + _DETAIL))


async def send_error(send: Send, status: int, cache_status: Header) -> None:
    text = HTTPStatus(status).phrase.encode()
    headers = [
        (b"content-type", b"text/plain; charset=utf-8"),
        (b"content-length", b"%d" % len(text)),
        (b"retry-after", b"1"),
        (b"cache-control", b"no-store"),
        cache_status,
    ]
    await send({"type": START, "status": status, "headers": headers})
    await send({"type": BODY, "body": text})


async def send_to_nobody(send: Send) -> None:
    """The client has left, but outer middleware takes a call that ends with no response for an error."""
    headers = [(b"content-length", b"0"), (b"cache-control", b"no-store")]
    with suppress(OSError):
        await send({"type": START, "status": _CLIENT_CLOSED_REQUEST, "headers": headers})
        await send({"type": BODY, "body": b""})


def forward(
    app: ASGIApp, section: Section, scope: Scope, receive: Receive, send: Send, why: Refusal | Header
) -> Awaitable[None]:
    """A request that has looked in the cache is counted already, and brings just its `Cache-Status`."""
    return _Bypass(section, for_the_method(scope, send), why).run(app, scope, receive)


class _Bypass:
    """One call of the app whose response passes the cache by."""

    _permit: Permit | None = None
    _has_started = _is_shed = False

    def __init__(self, section: Section, send: Send, why: Refusal | Header) -> None:
        self._section = section
        self._send = send
        self._uncounted = why if isinstance(why, Refusal) else None
        self._cache_status = why.status if isinstance(why, Refusal) else why

    async def run(self, app: ASGIApp, scope: Scope, receive: Receive) -> None:
        section, listener = self._section, Listener(receive)
        is_limited = section.caps_loads and not section.is_excluded and scope["method"] in ("GET", "HEAD")
        try:
            if not is_limited or not section.engine.is_in_use():
                await app(scope, receive, self._pass_on)
            elif (permit := Permit(section)).try_take() or await self._queue(permit, listener):
                self._permit = permit
                with permit:
                    await app(scope, listener.receive, self._pass_on)
        except Exception as error:
            if not is_overload(error) or self._has_started:
                raise
            await self._shed()
        finally:
            self._count()
            listener.close()

    async def _queue(self, permit: Permit, listener: Listener) -> bool:
        """False if the request has been answered instead."""
        try:
            await permit.take(listener)
            return True
        except Overloaded:  # which the core has counted
            self._is_shed = True
            await send_overloaded(self._send, self._cache_status)
        except ClientLeft:
            await send_to_nobody(self._send)
        return False

    async def _pass_on(self, message: Message) -> None:
        if message["type"] == START and not self._is_shed:
            if self._permit is not None:
                self._permit.end()
            if reports_overload(message := labelled(message, self._cache_status)):
                return await self._shed()
            self._has_started = True
            self._count()
        if not self._is_shed:
            await self._send(message)

    async def _shed(self) -> None:
        if not self._is_shed:
            self._is_shed = True
            self._section.policy.counters.count_shed()
            await send_overloaded(self._send, self._cache_status)

    def _count(self) -> None:
        """Only once it cannot be shed any more, as each request has one outcome."""
        refusal, self._uncounted, counters = self._uncounted, None, self._section.policy.counters
        if refusal is not None and self._is_shed:
            counters.reads.add()
        elif refusal is not None:
            _, reason, name = refusal
            counters.count_bypass(reason if name is None else counters.client_names.label(reason, name))
