"""Calling the app for a response that others may be waiting for.

    head --may be shared--> held back --whole--> stored, then sent
      '--may not--+-------------'--too slow, too large or cut short
                  '--> waiters released, then it flows to its own client, or that client asks for itself

The app's response is not sent while the lock is held, so no client can slow down another.

draft.py judges the response, load.py tells the waiters and hides a failure, and retry.py lets the client
ask for itself.
"""

import asyncio
import logging
from contextlib import closing, suppress
from time import monotonic

from msgspec.structs import replace
from starlette.types import ASGIApp, Message, Receive, Scope

from asyncguard._core.lifetimes import is_client_error
from asyncguard._http.filling.draft import Draft
from asyncguard._http.filling.hints import EVERYONE, RELOAD, Asker
from asyncguard._http.filling.load import PageLoad, StandIns
from asyncguard._http.filling.retry import GoOn, Line, Retry
from asyncguard._http.rules.fields import cache_status, lower_cased
from asyncguard._http.rules.freshness import FAILED
from asyncguard._http.rules.stored import Stored
from asyncguard._http.sending.client import Client, NobodyListens
from asyncguard._http.sending.forward import is_overload, reports_overload
from asyncguard._http.sending.messages import BODY, FILLING, START, Filling, end_unsent
from asyncguard._http.sharing.anonymous import SharedRequest

logger = logging.getLogger("asyncguard")

_HOLD = 1.0
_HOLD_AFTER_THE_END = 0.25
_ABOUT_THE_BODY = ("framing", "slow", "too-large")
_UNAVAILABLE = (502, 503, 504)


class Fill:
    _filling: Filling
    _retry: Retry
    _draft: Draft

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
        self._is_head = scope["method"] == "HEAD"
        self._line = Line(receive, on_left=load.abandon)  # Whatever the app sends then may be cut short.
        self._stand_ins = StandIns(load, client, self._line, miss)
        self._outcome = miss
        self._began = monotonic()
        self._status = 500  # until the app has sent one
        self._is_held = False  # the draft is being held back
        self._is_decided = False  # it is too late for an older response to stand in
        self._has_served_its_own = False  # the client got this call's response, by way of the store
        self._lock = asyncio.Lock()  # between the app's messages and the timer's release
        self._timer: asyncio.TimerHandle | None = None
        self._release: asyncio.Task[None] | None = None

    async def run(self, app: ASGIApp, page_key: str | None, patience: float | None, go_on: GoOn) -> None:
        """Calls `go_on` if the response is of no use to its client: with the reason, or another's variant."""
        self._retry = Retry(go_on, self._line)
        self._filling = self._request.scope[FILLING] = Filling(page_key)
        if self._load.former is not None:
            self._request.scope["headers"] += self._load.former.validators
        if not (is_reload := self._client.is_answered):
            # Once nobody waits for it any more, a long poll should learn that its client has left.
            self._line.open_in(self._section.policy.options.takeover if patience is None else patience)
            self._stand_ins.watch_for_a_hang(self._is_too_late)
        with closing(self._retry):
            try:
                await self._call(app)
                if self._release is not None:
                    await self._release
                await self._stand_ins.finish()
            finally:
                await self._clean_up(is_reload)
            await self._retry.finish()

    async def _clean_up(self, is_reload: bool) -> None:
        for pending in (self._timer, self._release):
            if pending is not None:
                pending.cancel()
        self._stand_ins.close()
        self._retry.stop_waiting()
        self._line.open()
        if is_reload or self._stand_ins.has_hung or self._retry.is_due:
            await end_unsent(self._request.scope, self._status)
        if not self._retry.is_due:
            self._show_routing()

    async def _is_too_late(self) -> bool:
        async with self._lock:
            return self._is_decided

    async def _call(self, app: ASGIApp) -> None:
        try:
            with self._load.running():
                await app(self._request.scope, self._line.for_the_fill(), self._send)
        except Exception as error:
            async with self._lock:
                if not await self._recover(error):
                    raise
        else:
            async with self._lock:
                await self._finish()

    def _show_routing(self) -> None:
        self._request.show_routing(but=FILLING)

    async def _send(self, message: Message) -> None:
        async with self._lock:
            if message["type"] == START and not self._retry.is_due:
                await self._on_head({**message, "headers": lower_cased(message.get("headers", ()))})
            elif message["type"] == BODY and self._is_held:
                await self._on_chunk(message.get("body", b""), message.get("more_body", False))
            else:
                await self._client.relay(message)

    async def _on_head(self, head: Message) -> None:
        self._draft, former = Draft(self._section, head), self._load.former
        status = self._status = head["status"]
        if former is not None:
            self._outcome += f"; fwd-status={status:d}"
        if reports_overload(head):
            return await self._shed()
        if status in FAILED and await self._hide(status):
            return
        if status == 304 and former is not None and former.validators:
            await self._renew(former)
        elif (reason := self._draft.refusal(monotonic() - self._began)) is None:
            self._is_held = True
            self._release_in(_HOLD)
        elif reason == "too-large" and self._client.wants_less(status, head["headers"]):
            # The app can seek to a range, where we would have to read a gigabyte to reach it.
            await self._discard(reason)
            raise NobodyListens
        else:
            await self._refuse(reason)

    async def _renew(self, former: Stored) -> None:
        """With the headers of its 304, the former response is judged as a new one: they may set a cookie."""
        if not former.is_confirmed_by(self._draft.headers):
            return await self._discard("validator")
        if self._load.load is not None:
            self._load.load.keep_former_dependencies()
        head = {"type": START, "status": former.status, "headers": former.updated_by(self._draft.headers)}
        self._draft, self._is_held = Draft(self._section, head), True
        if not self._draft.add(former.body, more=False):  # `max_size` has been lowered since
            return await self._discard("too-large")
        reason = self._draft.refusal(monotonic() - self._began)
        await (self._refuse(reason) if reason else self._store())
        self._client.hang_up()  # The 304's own empty body is still to come.

    async def _on_chunk(self, chunk: bytes, more: bool) -> None:
        if not self._draft.add(chunk, more):
            await self._refuse("too-large")
            if more and self._is_head:
                raise NobodyListens
            return await self._client.relay({"type": BODY, "body": chunk, "more_body": more})
        if more:
            return
        if (is_whole := self._draft.is_whole) is None:
            # A background task must not keep everyone waiting for the app to return.
            self._release_in(_HOLD_AFTER_THE_END)
        else:
            await (self._store() if is_whole else self._give_up())

    async def _finish(self) -> None:
        await (self._store() if self._is_held and self._draft.has_ended else self._give_up())

    async def _recover(self, error: Exception) -> bool:
        """True if the client has a whole answer that the server would spoil on seeing this error."""
        if self._has_served_its_own:  # A background task has failed, which is the server's to report.
            return False
        if not self._is_decided and is_overload(error):
            await self._shed()
        elif not self._is_decided:
            if not is_client_error(error) and await self._hide(error):
                return True
            await self._on_crash(is_outage=not is_client_error(error))
        await self._give_up()
        if self._retry.is_due:
            return True
        if self._client.is_answered and not is_overload(error) and not _is_caused_by_us(error):
            logger.error("%s failed after its client was answered", self._section.policy.name, exc_info=error)
        return self._client.is_answered

    async def _on_crash(self, is_outage: bool) -> None:
        if is_outage and self._is_held:
            self._load.break_off()
        is_failure = is_outage and not self._is_held
        if self._may_mislead(500) and not self._client.is_answered:
            # It may have missed what it was not shown. If not, the client's own request raises again.
            self._stop_holding()
            if is_failure:
                self._load.doubt()
            self._dismiss("error")
        elif is_failure:
            await self._load.fail(500, self._asker(500))

    async def _hide(self, error: Exception | int) -> bool:
        if (stored := await self._load.stand_in(error)) is None:
            return False
        self._stop_holding()
        self._show_routing()
        await self._stand_ins.for_an_error(stored, self._outcome)
        return True

    async def _shed(self) -> None:
        self._stop_holding()
        self._show_routing()
        await self._stand_ins.for_overload(self._outcome)

    async def _store(self) -> None:
        request, draft = self._request, self._draft
        status, headers, body = draft.status, draft.headers, draft.body
        request.look_for_the_address(headers, body)
        if reason := request.obstacle() or request.personal_use() or await draft.veto():
            return await self._refuse(reason)
        if request.is_echoed_in(headers, body):
            if not request.traces:  # The id is in a context variable, which cannot be withheld.
                return await self._refuse("tracing")
            # The next call goes without tracing headers. A note would let any client turn the page off.
            self._section.hints.note_echo()
            self._load.abandon()
            return await self._let_go("tracing")
        self._stop_holding()
        stored, answer = request.page(status, headers, body, draft.freshness)
        if inner := self._filling.tags:
            stored = replace(stored, tags=tuple(sorted(inner.union(stored.tags))))
        is_theirs = self._section.suits(stored, self._scope)
        self._has_served_its_own = is_theirs and not self._client.is_answered
        is_stored = await self._load.share(stored, draft.freshness, self._scope["path"])
        if not is_theirs:
            return self._dismiss("redirect" if self._section.is_for(stored, self._scope) else stored)
        self._show_routing()
        outcome = cache_status(f"{self._outcome}; stored" if is_stored else self._outcome)
        await self._client.answer(answer, outcome, draft.freshness.age or None)
        self._line.open()

    async def _give_up(self) -> None:
        """The response is broken. Its client gets what it would have got with no cache."""
        if not self._load.is_in_doubt:
            self._load.release_waiters()
        if self._is_held:
            await self._let_go("incomplete")

    async def _let_go(self, reason: str) -> None:
        body = self._stop_holding()
        await self._end_unshared(reason)
        self._line.open()
        self._show_routing()
        await self._client.start(self._draft.head, cache_status(self._outcome, reason))
        if body or self._draft.has_ended:
            await self._client.relay({"type": BODY, "body": body, "more_body": not self._draft.has_ended})

    async def _refuse(self, reason: str) -> None:
        """It cannot be shared. If that may be for what the app was not shown, the client asks for itself."""
        status, obstacle = self._draft.status, self._request.obstacle()
        is_about_the_body = (obstacle or reason) in _ABOUT_THE_BODY and status != 500
        # The session that it has written to was a copy.
        must_ask = self._may_mislead(status) or (obstacle == "session" and self._section.is_anonymous)
        is_discarded = must_ask and not is_about_the_body and status not in _UNAVAILABLE
        await (self._discard if is_discarded else self._let_go)(obstacle or reason)

    def _may_mislead(self, status: int) -> bool:
        """The app has not seen a HEAD's method either, and its route may answer only one of the two."""
        return self._is_head or self._request.may_mislead(status)

    async def _discard(self, reason: str) -> None:
        self._stop_holding()
        if self._draft.status == 500 and not self._client.is_answered:
            self._load.doubt()
        else:
            self._retry.keep_a_place(self._section)
            await self._end_unshared(reason)
        self._dismiss(reason)

    async def _end_unshared(self, reason: str) -> None:
        if (status := self._draft.status) in FAILED:
            await self._load.fail(status, self._asker(status), reason)
        else:
            await self._load.keep_private(status, reason, self._scope["path"])

    def _asker(self, status: int) -> Asker:
        """Whose failure this is."""
        if status in _UNAVAILABLE and self._section.is_anonymous:
            return EVERYONE
        return RELOAD if self._client.is_answered else Asker.of(self._scope)

    def _dismiss(self, reason: str | Stored) -> None:
        """Its client has no use for this call."""
        if not self._client.is_answered:
            self._line.stay_as_it_is()
            self._retry.plan(reason)
        self._client.hang_up()

    def _stop_holding(self) -> bytes:
        was_held, self._is_held, self._is_decided = self._is_held, False, True
        return self._draft.take_body() if was_held else b""

    def _release_in(self, seconds: float) -> None:
        async def release() -> None:
            async with self._lock:
                if self._is_held:
                    with suppress(OSError):  # The client is gone, as the app's next send will tell it.
                        await self._refuse("slow")

        def start() -> None:
            if self._is_held and self._release is None:
                self._release = asyncio.create_task(release())

        self._line.stay_as_it_is()
        if self._timer is not None:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, start)


def _is_caused_by_us(error: BaseException | None) -> bool:
    """Frameworks wrap what `send` raises in a group, or in an exception of their own."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_caused_by_us, error.exceptions))
    return error is not None and (
        isinstance(error, NobodyListens) or isinstance(error.__context__, NobodyListens)
    )
