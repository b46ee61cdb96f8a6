"""Calling the app for a response that others may be waiting for.

    head --may be shared--> held back --whole--> stored, then sent
      '--may not--+-------------'--too slow, too large or cut short
                  '--> waiters released, then it flows to its own client, or that client asks for itself

The app's response is not sent while the lock is held, so no client can slow down another.

draft.py judges the response, load.py tells the waiters and hides a failure, and client.py answers the
client or lets it ask for itself.
"""

import asyncio
import logging
from contextlib import closing, suppress
from time import monotonic

from msgspec.structs import replace
from starlette.types import ASGIApp, Message, Receive

from asyncguard._core.lifetimes import is_client_error
from asyncguard._http.filling.client import Client, Gate, GoOn, NobodyListens, Retry, after_an_empty_request
from asyncguard._http.filling.draft import Draft
from asyncguard._http.filling.hints import EVERYONE, RELOAD, Fingerprint
from asyncguard._http.filling.load import PageLoad
from asyncguard._http.rules.fields import cache_status
from asyncguard._http.rules.freshness import FAILED
from asyncguard._http.rules.stored import Stored
from asyncguard._http.sending.forward import is_overload, reports_overload, send_overloaded
from asyncguard._http.sending.messages import BODY, FILLING, START, Filling, end_unsent
from asyncguard._http.sharing.anonymous import SharedRequest

logger = logging.getLogger("asyncguard")

_HOLD = 1.0
_HOLD_AFTER_THE_END = 0.25
_ABOUT_THE_BODY = ("framing", "slow", "too-large")
_UNAVAILABLE = (502, 503, 504)


class Fill:
    def __init__(
        self, load: PageLoad, client: Client, request: SharedRequest, receive: Receive, miss: str
    ) -> None:
        self._load = load
        self._section = load.section
        self._client = client
        self._request = request
        self._scope = client.scope
        self._is_head = client.scope["method"] == "HEAD"
        self._gate = Gate(receive, on_left=load.abandon)
        self._outcome = miss
        self._began = monotonic()
        self._draft = Draft(load.section, {"status": 500})  # until the app has sent a head
        self._is_held = False  # the draft is being held back
        self._is_decided = False  # it is too late for an older response to stand in
        self._has_served_its_own = False  # the client got this call's response, by way of the store
        self._lock = asyncio.Lock()  # between the app's messages and the timer's release
        self._timer: asyncio.TimerHandle | None = None
        self._release: asyncio.Task[None] | None = None
        self._watch: asyncio.Task[None] | None = None  # for a hang
        self._has_hung = False  # and the watch is answering the client, or has done so

    async def run(self, app: ASGIApp, page_key: str | None, patience: float | None, go_on: GoOn) -> None:
        """Calls `go_on` if the response is of no use to its client: with the reason, or another's variant."""
        self._retry = Retry(go_on, self._gate)
        self._filling = self._request.scope[FILLING] = Filling(page_key)
        if self._load.former is not None:
            self._request.scope["headers"] += self._load.former.validators
        if not (is_reload := self._client.is_answered):
            # Once nobody waits for it any more, a long poll should learn that its client has left.
            self._gate.open_in(self._section.policy.options.takeover if patience is None else patience)
            if self._load.has_fallback:
                self._watch = asyncio.create_task(self._hide_a_hang())
        with closing(self._retry):
            try:
                await self._call(app)
                if self._release is not None:
                    await self._release
                if self._watch is not None and self._has_hung:
                    await self._watch
            finally:
                await self._clean_up(is_reload)
            await self._retry.finish()

    async def _clean_up(self, is_reload: bool) -> None:
        for pending in (self._timer, self._release, self._watch):
            if pending is not None:
                pending.cancel()
        self._retry.stop_waiting()
        self._gate.open()
        if is_reload or self._has_hung or self._retry.is_due:
            await end_unsent(self._request.scope, self._draft.status)
        if not self._retry.is_due:
            self._request.show_routing()

    async def _call(self, app: ASGIApp) -> None:
        try:
            with self._load.running():
                await app(self._request.scope, after_an_empty_request(self._gate.hear), self._send)
        except Exception as error:
            async with self._lock:
                if not await self._recover(error):
                    raise
        else:
            async with self._lock:
                await (self._store() if self._is_held and self._draft.has_ended else self._give_up())

    async def _send(self, message: Message) -> None:
        async with self._lock:
            if message["type"] == START and not self._retry.is_due:
                await self._on_head(message)
            elif message["type"] == BODY and self._is_held:
                await self._on_chunk(message.get("body", b""), message.get("more_body", False))
            else:
                await self._client.relay(message)

    async def _on_head(self, head: Message) -> None:
        self._draft, former = Draft(self._section, head), self._load.former
        status = head["status"]
        if former is not None:
            self._outcome += f"; fwd-status={status:d}"
        if reports_overload(self._draft.head):
            return await self._shed()
        if status in FAILED and await self._hide(status):
            return
        if status == 304 and former is not None and former.validators:
            await self._renew(former)
        elif (reason := self._draft.refusal(monotonic() - self._began)) is None:
            self._is_held = True
            self._release_in(_HOLD)
        elif reason == "too-large" and self._client.wants_less(status, self._draft.headers):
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
        self._client.mark_answered()  # The 304's own empty body is still to come.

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
            if self._load.load is not None:
                self._section.policy.counters.count_error()
            self._load.release_waiters()
        is_failure = is_outage and not self._is_held
        if self._may_mislead(500) and not self._client.is_answered:
            # It may have missed what it was not shown. If not, the client's own request raises again.
            self._stop_holding()
            self._load.is_in_doubt = is_failure
            self._dismiss("error")
        elif is_failure:
            await self._load.fail(500, self._whose_failure(500))

    async def _hide(self, error: Exception | int) -> bool:
        if (stored := await self._load.fallback_for(error)) is None:
            return False
        self._stop_holding()
        self._request.show_routing()
        await self._client.answer_stale(stored, self._outcome)
        self._gate.open()
        return True

    async def _shed(self) -> None:
        self._stop_holding()
        self._request.show_routing()
        if (stored := await self._load.shed()) is not None:
            await self._client.answer_stale(stored, self._outcome)
        elif not self._client.is_answered:
            self._section.policy.counters.count_shed()
            self._client.mark_answered()
            await send_overloaded(self._client.send, cache_status(self._outcome))
        self._gate.open()

    async def _hide_a_hang(self) -> None:
        """From a task of its own, so that a slow client cannot keep the new page from being stored.

        Outer middleware is shown nothing of the call's scope: it would close a session that is still in use.
        """
        found = await self._load.until_it_hangs()
        async with self._lock:
            if found is None or self._is_decided:
                return
        self._has_hung = True
        self._gate.close()
        self._section.policy.counters.count_answer(found.source, found.is_stale)
        await self._client.answer_stale(found.value, self._outcome)

    async def _store(self) -> None:
        request, draft = self._request, self._draft
        status, headers, body = draft.status, draft.headers, draft.body
        request.look_for_the_address(headers, body)
        if reason := request.obstacle() or request.personal_use() or await draft.veto():
            return await self._refuse(reason)
        if request.shows_own_token(headers, body):
            return await self._refuse("state")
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
        self._request.show_routing()
        outcome = cache_status(f"{self._outcome}; stored" if is_stored else self._outcome)
        await self._client.answer(answer, outcome, draft.freshness.age or None)
        self._gate.open()

    async def _give_up(self) -> None:
        """The response is broken. Its client gets what it would have got with no cache."""
        if not self._load.is_in_doubt:
            self._load.release_waiters()
        if self._is_held:
            await self._let_go("incomplete")

    async def _let_go(self, reason: str) -> None:
        body = self._stop_holding()
        await self._end_unshared(reason)
        self._gate.open()
        self._request.show_routing()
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
            self._load.is_in_doubt = True
        else:
            self._retry.keep_a_place(self._section)
            await self._end_unshared(reason)
        self._dismiss(reason)

    async def _end_unshared(self, reason: str) -> None:
        if (status := self._draft.status) in FAILED:
            await self._load.fail(status, self._whose_failure(status), reason)
        else:
            await self._load.keep_private(status, reason, self._scope["path"])

    def _whose_failure(self, status: int) -> Fingerprint:
        if status in _UNAVAILABLE and self._section.is_anonymous:
            return EVERYONE
        return RELOAD if self._client.is_answered else Fingerprint.of(self._scope)

    def _dismiss(self, reason: str | Stored) -> None:
        """Its client has no use for this call."""
        if not self._client.is_answered:
            self._gate.cancel_timer()
            self._retry.plan(reason)
        self._client.mark_answered()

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

        self._gate.cancel_timer()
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
