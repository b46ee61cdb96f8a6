"""A GET or HEAD under a rule: it passes the cache by, or memory answers it, or else a `Visit` does."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from os.path import commonprefix

from msgspec import DecodeError, json
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from asyncguard._core.context.nesting import FRAME, enclosing_dependencies, only_reads
from asyncguard._core.flight import Failed
from asyncguard._core.limits.waiting import Overloaded
from asyncguard._core.load import Load
from asyncguard._core.request import NOTHING, Found, Request
from asyncguard._core.stats.records import FLIGHT
from asyncguard._http.filling.client import Client, after_an_empty_request
from asyncguard._http.filling.draft import Draft
from asyncguard._http.filling.fill import Fill
from asyncguard._http.filling.load import AppFailed, AppOverloaded, PageLoad
from asyncguard._http.routing.targets import Target
from asyncguard._http.rules.fields import HIT, Header, cache_status, decoded
from asyncguard._http.rules.freshness import is_passing
from asyncguard._http.rules.stored import Stored, Unshared
from asyncguard._http.section import PathInfo, Section
from asyncguard._http.sending.forward import Permit, forward, send_error, send_overloaded, send_to_nobody
from asyncguard._http.sending.listener import ClientLeft, Listener
from asyncguard._http.sending.messages import (
    BODY,
    DISCONNECT,
    FILLING,
    START,
    Filling,
    end_unsent,
    for_the_method,
    labelled,
    watching,
)
from asyncguard._http.sharing.anonymous import SharedRequest
from asyncguard._http.sharing.decision import Admitted, decide
from asyncguard._http.sharing.headers import IMPERSONAL
from asyncguard._http.sharing.refusals import Refusal, because, because_of_the_response
from asyncguard._tokens import tick
from asyncguard._verify.check import Check, is_chosen
from asyncguard._verify.compare import where

_MOST_LOOKUPS = 4  # each after the first is for an app whose Vary differs between responses
_MOST_FAILURES = 8  # of other requests, that one waits through before it asks for itself
_HEAD_START = 0.05
_NOT_FOUND = PlainTextResponse("Not Found", 404)
_REJECTED = cache_status("hit", "rejected")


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
        return _verified(app, section, scope, decision, answer)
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
    _place: PathInfo
    _request: Request  # the latest that it has asked the core

    def __init__(
        self, app: ASGIApp, section: Section, scope: Scope, receive: Receive, send: Send, admitted: Admitted
    ) -> None:
        self._app = app
        self._section = section
        self._scope = scope
        self._listener = Listener(receive)
        self._receive: Receive = self._listener.receive
        self._send = for_the_method(scope, send)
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
            await send_error(self._send, error.status, cache_status(self._miss, "failing"))
        elif isinstance(error, ClientLeft):
            await send_to_nobody(self._send)
        else:
            await send_overloaded(self._send, cache_status(self._miss))

    async def _go_on(self, reason: str | Stored, receive: Receive, load: PageLoad | None = None) -> None:
        """A response is not for this client: for a reason, or because it is another variant."""
        self._receive = receive
        if isinstance(reason, str):
            status = cache_status(self._miss, reason)
            if load is None or not load.is_in_doubt:
                return await self._forward(status)
            with load.judging_the_retry(self._app, self._scope) as app:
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
        now = engine.clock.now()
        if isinstance(found.value, Stored) and found.value.is_reusable and found.is_servable(now):
            return found.as_answer(now)
        if status is not None:
            raise _KeepsFailing(status)
        return None

    async def _use(self, key: str, found: Found) -> None:
        section, page = self._section, found.value
        if page is None:
            section.policy.counters.count_answer(found.source, found.is_stale)
            self._tell_outer_load(found)
            response = section.rule._not_found or _NOT_FOUND
            rejection = watching(response, lambda head: head.update(labelled(head, _REJECTED)))
            await rejection(self._scope, self._receive, self._send)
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
        permit = Permit(self._section)
        try:
            await permit.take(self._listener)
        except (Overloaded, ClientLeft) as error:
            if isinstance(error, ClientLeft) or (spare := await load.shed()) is None:
                return await self._go_without(error)
            self._tell_outer_load(NOTHING)
            return await self._client().answer_stale(spare, "fwd=stale")
        self._tell_outer_load(found)  # The app may answer 304, and make none of its cached calls.
        with permit:
            await self._fill(watching(self._app, lambda _: permit.end()), load, self._client(), None)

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
        client.mark_answered()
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
        fill = Fill(load, client, request, self._receive, self._miss)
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
        return Client(self._section, self._scope, self._send, self._conditions)

    def _tell_outer_load(self, found: Found) -> None:
        """A page inside another page, or one that a loader has asked the app for, is a cached call too."""
        if (dependencies := enclosing_dependencies()) is not None:
            dependencies.add_answer(self._section.engine.tiers, self._request, found)

    async def _forward(self, why: Refusal | Header) -> None:
        await forward(self._app, self._section, self._scope, self._receive, self._send, why)


async def _verified(
    app: ASGIApp, section: Section, scope: Scope, admitted: Admitted, answer: Callable[[], Awaitable[None]]
) -> None:
    """For a request that `verify=` has chosen. Once its client is answered, the app is asked again.

    It compares the status and the body. Headers hold dates and request ids, which always differ.
    """
    check, asked = Check(section.engine, scope["path"]), dict(scope)  # a copy, as routing edits the scope
    (page_key, keyed, _), place = admitted, section.place(scope)
    await answer()
    if place is None:
        return
    key = section.variant_key(page_key, asked)
    await check.find_hits(
        [Request(section.policy, key, place.tags, place.member, tick(), section.terms)],
        lambda page: isinstance(page, Stored) and page.is_reusable and section.is_for(page, asked),
    )
    with check.second_load(section.caps_loads) as has_room:
        if has_room:
            page = section.policy.decode(check.hits[0].entry, key)
            request = SharedRequest(section, asked, keyed, {IMPERSONAL, *page.vary})
            draft = await _ask_again(app, section, request.scope)
            difference = _difference(page, draft, section.engine.options.max_size)
            request.look_for_the_address(draft.headers, draft.body)
            # What a fill would not have stored says nothing about the page that is stored.
            if difference and not (request.personal_use() or request.is_echoed_in(draft.headers, draft.body)):
                check.note_difference(check.hits[0], difference)
    await check.judge()


async def _ask_again(app: ASGIApp, section: Section, scope: Scope) -> Draft:
    draft, has_ended = Draft(section, {"status": 500}), asyncio.Event()

    async def leave_at_the_end() -> Message:
        await has_ended.wait()
        return {"type": DISCONNECT}

    async def send(message: Message) -> None:
        nonlocal draft
        if message["type"] == START:
            draft = Draft(section, message)
        elif message["type"] == BODY:
            has_room = draft.add(message.get("body", b""), message.get("more_body", False))
            if not has_room:
                raise OSError("the response is too large to compare")
        if draft.has_ended:
            has_ended.set()

    try:
        async with asyncio.timeout(section.policy.options.takeover):
            await app(scope, after_an_empty_request(leave_at_the_end), send)
    finally:
        await end_unsent(scope, draft.status)
    return draft


def _difference(page: Stored, draft: Draft, max_size: int) -> str | None:
    """Says where. A response that is cut short, or that reports an outage, tells nothing."""
    if not draft.has_ended or is_passing(draft.status):
        return None
    if draft.status != page.status:
        return "status"
    # Decoded, as gzip writes the time into its output.
    old, new = decoded(page.headers, page.body, max_size) or page.body, draft.content
    if old == new:
        return None
    try:
        return f"body{where(json.decode(old), json.decode(new))}"
    except (DecodeError, UnicodeDecodeError, RecursionError):
        return f"byte {len(commonprefix([old, new]))} of the body"  # noqa: RUF071 - these are no paths
