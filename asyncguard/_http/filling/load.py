"""What becomes of a load, for each way in which the app can answer."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from time import monotonic

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from asyncguard._core.commit import commit
from asyncguard._core.context.nesting import HOLDER, innermost_slot
from asyncguard._core.lifetimes import is_client_error
from asyncguard._core.limits.slots import Slot
from asyncguard._core.limits.waiting import Overloaded
from asyncguard._core.load import Load
from asyncguard._core.request import Found
from asyncguard._core.stats.records import FILTER
from asyncguard._http.filling.hints import Asker
from asyncguard._http.filling.retry import Line
from asyncguard._http.rules.fields import cache_status
from asyncguard._http.rules.freshness import FAILED, MISSING, Freshness, is_passing
from asyncguard._http.rules.stored import Stored, Unshared
from asyncguard._http.section import Section
from asyncguard._http.sending.client import Client
from asyncguard._http.sending.forward import is_overload, reports_overload, send_overloaded
from asyncguard._http.sending.messages import START, rereadable

logger = logging.getLogger("asyncguard")

_ONLY_WORKS_IN_PERSON = Unshared("error")
_ADVICE = (
    "%s is not cached: the app fails when it sees only what is in the page's key, and works with the client's"
    " whole request. Name the header or cookie that it needs in the rule's vary, or let it do without"
)


class AppFailed(Exception):
    """Stands for the app's error towards waiters, who never get that: it was raised for another request.

    They look again, and one of them asks the app, until the page counts as failing (see hints.py).
    """


class AppOverloaded(Overloaded):
    """Tells waiters that the app was overloaded. They get 503, as their own calls would only add to it."""


class PageLoad:
    """One call of the app for a page. With no load, as after its first outcome, it stores nothing.

    `former` is the stored response for this same variant, if there is one.
    """

    def __init__(self, section: Section, key: str, found: Found | Load) -> None:
        self.section = section
        self.load: Load | None = found if isinstance(found, Load) else None
        self._found = found.former if isinstance(found, Load) else found
        self.former: Stored | None = self._found.value if isinstance(self._found.value, Stored) else None
        self._key = key
        self._counters = section.policy.counters
        self._began = monotonic()
        self._slot: Slot | None = None
        self.is_in_doubt = False  # the app has failed, and the client's own request will tell why

    @property
    def can_be_spared(self) -> bool:
        """Whether `stale_if_error` covers it, as far as the last look has shown."""
        former, now = self.former, self.section.engine.clock.now()
        return former is not None and former.is_reusable and self._found.hides_errors(now)

    @contextmanager
    def running(self) -> Iterator[None]:
        with self.load or nullcontext():
            self._slot = innermost_slot()
            yield

    async def share(self, stored: Stored, freshness: Freshness, path: str) -> bool:
        """True if it was stored."""
        self.section.hints.note_outcome(self._key, path, is_shared=stored.is_reusable)
        self.section.hints.failures.forget(self._key)
        if (load := self._take_load()) is None:
            return False
        tags = self.section.engine.tags(stored.tags, of_key=self._key)
        return await commit(
            load, stored, stored.lifetime(freshness), tags, is_absent=self._is_absent(stored.status)
        )

    async def keep_private(self, status: int, reason: str, path: str) -> None:
        """Release the waiters, each to ask the app itself."""
        self.section.hints.failures.forget(self._key)
        if status < 400:
            self.section.hints.note_outcome(self._key, path, is_shared=False)
        if (load := self._take_load()) is None:
            return
        self._counters.count_unstored(reason)
        load.skip_dependencies()
        if is_passing(status):
            # An `Unshared` note would send the whole crowd to an app that is just recovering.
            load.release_waiters()
        else:
            note = Unshared(reason)
            await commit(load, note, note.lifetime(self._found.value), is_absent=self._is_absent(status))

    async def fail(self, status: int, asker: Asker, reason: str | None = None) -> None:
        """The app has answered one of `FAILED`, which is not stored for `reason`, or has raised."""
        self.section.hints.failures.note(self._key, status, asker, monotonic() - self._began)
        if (load := self._take_load()) is not None:
            if reason is not None:
                self._counters.count_unstored(reason)
            load.skip_dependencies()
            await load.fail(AppFailed(f"the app failed with {status}"), log=False)

    def doubt(self) -> None:
        """The app may have failed for what it was not shown. The waiters wait on, for `second_opinion`."""
        self.is_in_doubt = True

    @contextmanager
    def second_opinion(self, app: ASGIApp, scope: Scope) -> Iterator[ASGIApp]:
        """Gives the app for the client's own request, which may borrow the load's place."""
        asker, path, is_head = Asker.of(scope), scope["path"], scope["method"] == "HEAD"

        async def judge(status: int, is_overloaded: bool) -> None:
            if not self.is_in_doubt:
                return
            self.is_in_doubt = False
            if is_overloaded:
                await self.shed()
            elif status in FAILED or (is_head and status == 405):  # which says nothing of the page
                await self.fail(status if status in FAILED else 500, asker)
            else:
                await self._leave_to_clients(status, path)

        async def judged(scope: Scope, receive: Receive, send: Send) -> None:
            async def judge_and_send(message: Message) -> None:
                if message["type"] == START:
                    message = rereadable(message)
                    await judge(message["status"], reports_overload(message))
                await send(message)

            try:
                await app(scope, receive, judge_and_send)
            except Exception as error:
                await judge(400 if is_client_error(error) else 500, is_overload(error))
                raise

        entered = HOLDER.set(self._slot)
        try:
            yield judged
        finally:
            HOLDER.reset(entered)

    async def _leave_to_clients(self, status: int, path: str) -> None:
        # The first time it may have been a blip.
        if self._found.value == _ONLY_WORKS_IN_PERSON and self.section.hints.warnings.is_new():
            logger.warning(_ADVICE, self.section.policy.name)
        await self.keep_private(status, _ONLY_WORKS_IN_PERSON.reason, path)

    async def stand_in(self, error: Exception | int) -> Stored | None:
        """The response that may hide this exception or status, if there is one."""
        former, now = self.former, self.section.engine.clock.now()
        if self.load and self.can_be_spared:
            failure = AppFailed(f"the app answered {error}" if isinstance(error, int) else "the app raised")
            failure.__cause__ = error if isinstance(error, Exception) else None
            load, self.load = self.load, None
            return self._if_former(await load.fail(failure))
        is_hidden = former is not None and not former.is_reusable and now < former.spare_until
        if is_hidden or self.load is None:  # Otherwise the load counts it as it fails.
            self._counters.count_error()
        if is_hidden:
            self._counters.count_hidden_error()
            self.release_waiters()
            return former
        return None

    async def shed(self) -> Stored | None:
        """The app is overloaded. Gives the response that may hide that; if none, the waiters get 503."""
        former, now = self.former, self.section.engine.clock.now()
        found = None if (load := self._take_load()) is None else await load.fail(AppOverloaded(), log=False)
        if former is None or former.is_reusable:
            return self._if_former(found)
        return former if now < former.spare_until else None

    async def until_it_hangs(self) -> Found | None:
        """Wait until the load seems to hang. Gives `former` if that may still stand in for it."""
        await asyncio.sleep(self.section.policy.limit.throttle.hang)
        found = None if (load := self.load) is None else await load.tiers.stale_value(load.request)
        return found if found is not None and found.value == self.former else None

    def break_off(self) -> None:
        """The app has raised in the middle of a response."""
        if self.load is not None:
            self._counters.count_error()
        self.release_waiters()

    def release_waiters(self) -> None:
        if (load := self._take_load()) is not None:
            load.release_waiters()

    def abandon(self) -> None:
        if (load := self._take_load()) is not None:
            load.abandon()

    def _if_former(self, found: Found | None) -> Stored | None:
        """The core has looked again, and may have found another entry than ours, or none."""
        if found is None or found.value != self.former:
            return None
        self._counters.count_answer(found.source, found.is_stale)
        return self.former

    def _take_load(self) -> Load | None:
        load, self.load = self.load, None
        return load

    def _is_absent(self, status: int) -> bool:
        # When the filter audits a rejection, a redirect or a refusal does not prove that the id exists.
        return status in MISSING or (status >= 300 and self._found.source is FILTER)


class StandIns:
    """Gives the client of a fill the former page, or 503. `outcome` is the `Cache-Status` so far."""

    def __init__(self, load: PageLoad, client: Client, line: Line, outcome: str) -> None:
        self._load = load
        self._client = client
        self._line = line
        self._outcome = outcome
        self._watch: asyncio.Task[None] | None = None
        self.has_hung = False  # and the watch is answering the client, or has done so

    async def for_an_error(self, stored: Stored, outcome: str) -> None:
        await self._answer(stored, outcome)
        self._line.open()

    async def for_overload(self, outcome: str) -> None:
        if (stored := await self._load.shed()) is not None:
            await self._answer(stored, outcome)
        elif not self._client.is_answered:
            self._load.section.policy.counters.count_shed()
            await self._client.answer_by(partial(send_overloaded, cache_status=cache_status(outcome)))
        self._line.open()

    def watch_for_a_hang(self, is_too_late: Callable[[], Awaitable[bool]]) -> None:
        if self._load.can_be_spared:
            self._watch = asyncio.create_task(self._hide_a_hang(is_too_late))

    async def finish(self) -> None:
        if self._watch is not None and self.has_hung:
            await self._watch

    def close(self) -> None:
        if self._watch is not None:
            self._watch.cancel()

    async def _hide_a_hang(self, is_too_late: Callable[[], Awaitable[bool]]) -> None:
        """From a task of its own, so that a slow client cannot keep the new page from being stored.

        Outer middleware is shown nothing of the call's scope: it would close a session that is still in use.
        """
        if (found := await self._load.until_it_hangs()) is None or await is_too_late():
            return
        self.has_hung = True
        self._line.mute()
        self._load.section.policy.counters.count_answer(found.source, found.is_stale)
        await self._answer(found.value, self._outcome)

    async def _answer(self, stored: Stored, outcome: str) -> None:
        age = self._load.section.engine.clock.now() - stored.born
        await self._client.answer(stored, cache_status(outcome, "stale-if-error"), age)
