"""A GET or HEAD under a rule: it passes the cache by, or memory answers it, or else a `Visit` does."""

import asyncio
from collections.abc import Awaitable
from functools import partial

from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from asyncguard._core.context.nesting import FRAME, enclosing_dependencies, only_reads
from asyncguard._core.flight import Failed
from asyncguard._core.limits.waiting import Overloaded
from asyncguard._core.load import Load
from asyncguard._core.request import NOTHING, Found, Request
from asyncguard._core.stats.records import FLIGHT
from asyncguard._http.filling.fill import Fill
from asyncguard._http.filling.load import AppFailed, AppOverloaded, PageLoad
from asyncguard._http.filling.verified import verified
from asyncguard._http.routing.targets import Target
from asyncguard._http.rules.fields import HIT, Header, cache_status
from asyncguard._http.rules.stored import Stored, Unshared
from asyncguard._http.section import Place, Section
from asyncguard._http.sending.client import Client, labelling
from asyncguard._http.sending.forward import Turn, forward, send_error, send_overloaded, send_to_nobody
from asyncguard._http.sending.listener import ClientLeft, Listener
from asyncguard._http.sending.messages import FILLING, Filling
from asyncguard._http.sharing.anonymous import SharedRequest
from asyncguard._http.sharing.decision import Admitted, decide
from asyncguard._http.sharing.refusals import Refusal, because, because_of_the_response
from asyncguard._tokens import tick
from asyncguard._verify.check import is_chosen

_MOST_LOOKUPS = 4  # each after the first is for an app whose Vary differs between responses
_MOST_FAILURES = 8  # of other requests, that one waits through before it asks for itself
_HEAD_START = 0.05
_NOT_FOUND = PlainTextResponse("Not Found", 404)


def read(app: ASGIApp, target: Target, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
    section = target.section
    engine = section.engine
    if (leaf := target.leaf) is not None:
        target.show_route(scope, leaf)
    if FILLING in scope:
        app = section.inside(scope, app)
    if section.is_excluded:
        decision: Admitted | Refusal = because("rule")
    elif target.security is not None and target.security.must_check(scope):
        decision = because("security")
    elif not engine.is_in_use():
        decision = because("disabled", engine.reason_for_bypass())
    else:
        decision = decide(section, scope)
    if type(decision) is Refusal:
        return forward(app, section, scope, receive, send, decision)
    if engine.partitions_or_verifies and is_chosen(engine, section.policy):
        answer = partial(_share, app, target, scope, receive, send, decision)
        return verified(app, section, scope, decision, answer)
    return _share(app, target, scope, receive, send, decision)


def _share(
    app: ASGIApp, target: Target, scope: Scope, receive: Receive, send: Send, admitted: Admitted
) -> Awaitable[None]:
    section, (key, _, conditions) = target.section, admitted
    engine, policy = section.engine, section.policy
    if key in section.hints.occupants:
        key = section.variant_key(key, scope)
    if FILLING not in scope and ((frame := FRAME.get()) is None or only_reads(frame)):
        make = engine.memory.hit(key, policy) or engine.memory.hit_aside(key, policy, section.terms)
        page = make and make()
        if type(page) is Stored and (page.is_plain or (page.is_reusable and section.suits(page, scope))):
            policy.counters.memory_hits.add()
            return section.delivery.send(scope, send, page, HIT, engine.clock.now() - page.born, conditions)
        if type(page) is Unshared:
            return forward(app, section, scope, receive, send, because_of_the_response(page.reason))
    return Visit(target.checking(app), section, scope, receive, send, admitted).serve()


class _KeepsFailing(AppFailed):
    def __init__(self, status: int) -> None:
        self.status = status


class Visit:
    _place: Place
    _request: Request  # the latest that it has asked the core

    def __init__(
        self, app: ASGIApp, section: Section, scope: Scope, receive: Receive, send: Send, admitted: Admitted
    ) -> None:
        self._app = app
        self._section = section
        self._scope = scope
        self._listener = Listener(receive)
        self._receive: Receive = self._listener.receive
        self._send = send
        self._page_key, self._keyed, self._conditions = admitted
        self._lookups_left = _MOST_LOOKUPS
        self._is_head = scope["method"] == "HEAD"
        self._miss = "fwd=uri-miss"
        self._patience: float | None = None
        self._outer: Filling | None = scope.get(FILLING)

    async def serve(self) -> None:
        if (place := self._section.place(self._scope)) is None:
            return await self._forward(because("path"))
        if self._outer is not None and self._outer.page_key == self._page_key:
            # It would wait for the outer lock.
            return await self._forward(because("nested"))
        self._place = place
        self._section.policy.counters.reads.add()
        try:
            await self._look()
        finally:
            self._listener.close()

    async def _look(self) -> None:
        section, place = self._section, self._place
        if (key := section.variant_key(self._page_key, self._scope)) != self._page_key:
            self._miss = "fwd=vary-miss"
        try:
            result = await self._read(
                Request(section.policy, key, place.tags, place.member, tick(), section.terms)
            )
        except (Overloaded, ClientLeft, AppFailed) as error:
            return await self._go_without(error)
        page = result.former.value if isinstance(result, Load) else result.value
        if self._outer is not None and isinstance(page, Stored):
            self._outer.tags.update(page.tags)
        try:
            if not isinstance(page, Stored) or section.suits(page, self._scope):
                return await (self._load(result) if isinstance(result, Load) else self._use(key, result))
        finally:
            if isinstance(result, Load):
                result.abandon()
        await self._go_on("redirect" if section.is_for(page, self._scope) else page, self._receive)

    async def _go_without(self, error: Exception) -> None:
        """The wait has ended with no page and no load."""
        if isinstance(error, AppFailed) and not isinstance(error, _KeepsFailing):
            return await self._forward(cache_status(self._miss))
        self._tell_outer_load(NOTHING)
        if isinstance(error, _KeepsFailing):
            self._section.policy.counters.count_shed()
            outcome = cache_status(self._miss, "failing")
            await send_error(self._send, error.status, outcome, is_head=self._is_head)
        elif isinstance(error, ClientLeft):
            await send_to_nobody(self._send)
        else:
            await send_overloaded(self._send, cache_status(self._miss), is_head=self._is_head)

    async def _go_on(self, reason: str | Stored, receive: Receive, load: PageLoad | None = None) -> None:
        """A response is not for this client: for a reason, or because it is another variant."""
        self._receive = receive
        if isinstance(reason, str):
            status = cache_status(self._miss, reason)
            if load is None or not load.is_in_doubt:
                return await self._forward(status)
            with load.second_opinion(self._app, self._scope) as app:
                return await forward(app, self._section, self._scope, receive, self._send, status)
        self._section.hints.note_other_variant(self._request.key, reason)
        self._lookups_left -= 1
        await (self._look() if self._lookups_left else self._forward(cache_status(self._miss)))

    async def _read(self, request: Request) -> Found | Load:
        section, self._request = self._section, request
        if section.defaults.ttl is None:
            self._patience = section.hints.patience(request.key, self._scope["path"])
        reader, listener, failures_left = section.engine.reader, self._listener, _MOST_FAILURES
        patience = reader.waiting.deadlines(section.policy, self._patience)
        while True:
            if section.hints.failures and (found := await self._spare_the_app(request)) is not None:
                return found
            try:
                with listener:
                    result = await reader.read(request, None, patience, section.caps_loads, listener.listen)
                if type(result) is Found or not section.hints.failures.status_for(request.key, self._scope):
                    return result
                # While we looked in the store, one more load has failed, and the page is now paused.
                result.release_waiters(Failed(AppFailed("the page keeps failing"), None))
            except AppOverloaded:  # The core counts only the waits that it ends itself.
                section.policy.counters.count_shed()
                raise
            except AppFailed:
                if not (failures_left := failures_left - 1):
                    raise

    async def _spare_the_app(self, request: Request) -> Found | None:
        """While a page keeps failing: a stored one that may be served, or `_KeepsFailing`, or None to ask."""
        failures, engine = self._section.hints.failures, self._section.engine
        if not failures.is_paused(request.key):
            return None
        status = failures.status_for(request.key, self._scope)
        _, found = await engine.reader.locate(request)
        if (
            isinstance(found.value, Stored)
            and found.value.is_reusable
            and found.is_servable(engine.clock.now())
        ):
            return found.as_answer(engine.clock.now())
        if status is not None:
            raise _KeepsFailing(status)
        return None

    async def _use(self, key: str, found: Found) -> None:
        section, page = self._section, found.value
        if page is None:
            section.policy.counters.count_answer(found.source, found.is_stale)
            self._tell_outer_load(found)
            rejected = labelling(self._send, cache_status("hit", "rejected"))
            await (section.not_found or _NOT_FOUND)(self._scope, self._receive, rejected)
        elif isinstance(page, Unshared):
            section.hints.note_outcome(key, self._scope["path"], is_shared=False)
            await self._forward(cache_status(self._miss, page.reason))
        elif page.is_reusable:
            section.hints.note_outcome(key, self._scope["path"], is_shared=True)
            await self._answer(found)
        elif self._is_head:
            await self._forward(cache_status("fwd=stale"))
        else:
            await self._revalidate(PageLoad(section, key, found), found)

    async def _revalidate(self, load: PageLoad, found: Found) -> None:
        """For a page that was never fresh, each request asks the app, and none waits for another."""
        turn = Turn(self._section)
        try:
            await turn.take(self._listener)
        except (Overloaded, ClientLeft) as error:
            if isinstance(error, ClientLeft) or (spare := await load.shed()) is None:
                return await self._go_without(error)
            self._tell_outer_load(NOTHING)
            age = self._section.engine.clock.now() - spare.born
            return await self._client().answer(spare, cache_status("fwd=stale", "stale-if-error"), age)
        self._tell_outer_load(found)  # The app may answer 304, and make none of its cached calls.
        with turn:
            await self._fill(turn.ending_with_the_head(self._app), load, self._client(), None)

    async def _load(self, load: Load) -> None:
        key, now = load.request.home, self._section.engine.clock.now()
        former = load.former.as_answer(now)
        # The head or a part of a download is not worth asking for the whole.
        if (self._is_head or self._conditions) and former.value == Unshared("too-large"):
            load.abandon()
            return await (
                self._use(key, former) if former.is_servable(now) else self._forward(cache_status(self._miss))
            )
        page_load, client = PageLoad(self._section, key, load), self._client()
        if page_load.former is None or not page_load.former.is_reusable or not former.is_servable(now):
            return await self._fill(self._app, page_load, client, self._page_key)

        # The reload follows the answer in the same call, like a background task, so whatever outer
        # middleware lends to a request is still valid. A slow client must not delay it.
        client.hang_up()
        load.answer_caller(former)
        answering = asyncio.create_task(self._answer(former))
        try:
            await asyncio.wait([answering], timeout=_HEAD_START)
            await self._fill(self._app, page_load, client, self._page_key)
            await answering
        finally:
            answering.cancel()

    async def _fill(self, app: ASGIApp, load: PageLoad, client: Client, page_key: str | None) -> None:
        varied = self._section.hints.varied(self._page_key, self._request.key)
        if load.former is not None:
            self._miss = "fwd=stale"
            varied.update(load.former.vary)
        request = SharedRequest(self._section, self._scope, self._keyed, varied)
        fill = Fill(load, client, request, self._scope, self._receive, self._miss)
        await fill.run(app, page_key, self._patience, partial(self._go_on, load=load))

    async def _answer(self, found: Found) -> None:
        """Only here is a page counted as a hit: a note, or another variant, answers no request."""
        stored, now, status = found.value, self._section.engine.clock.now(), HIT
        self._section.policy.counters.count_answer(found.source, found.is_stale)
        self._tell_outer_load(found)
        if found.source is FLIGHT:
            status = cache_status(f"{self._miss}; collapsed")
        elif found.entry is not None and found.is_stale:
            status = cache_status(f"hit; ttl={int(found.entry.fresh_until - now) - 1}")
        await self._section.delivery.send(
            self._scope, self._send, stored, status, now - stored.born, self._conditions
        )

    def _client(self) -> Client:
        return Client(self._section.delivery, self._scope, self._send, self._conditions)

    def _tell_outer_load(self, found: Found) -> None:
        """A page inside another page, or one that a loader has asked the app for, is a cached call too."""
        if (dependencies := enclosing_dependencies()) is not None:
            dependencies.add_answer(self._section.engine.tiers, self._request, found)

    async def _forward(self, why: Refusal | Header) -> None:
        await forward(self._app, self._section, self._scope, self._receive, self._send, why)
