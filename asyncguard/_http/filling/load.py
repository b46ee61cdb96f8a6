"""What becomes of a load, for each way in which the app can answer."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from time import monotonic

from starlette.types import ASGIApp, Receive, Scope, Send

from asyncguard._core.commit import commit
from asyncguard._core.context.nesting import HOLDER, innermost_slot
from asyncguard._core.lifetimes import is_client_error
from asyncguard._core.limits.slots import Slot
from asyncguard._core.limits.waiting import Overloaded
from asyncguard._core.load import Load
from asyncguard._core.request import Found
from asyncguard._core.stats.records import FILTER
from asyncguard._http.filling.hints import Fingerprint
from asyncguard._http.rules.freshness import FAILED, MISSING, Freshness, is_passing
from asyncguard._http.rules.stored import Stored, Unshared
from asyncguard._http.section import Section
from asyncguard._http.sending.forward import is_overload, reports_overload
from asyncguard._http.sending.messages import watching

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
        # The app may have failed for what it was not shown. The waiters wait for the client's own request.
        self.is_in_doubt = False

    @property
    def has_fallback(self) -> bool:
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
        self.section.hints.failures.pop(self._key, None)
        if (load := self._take_load()) is None:
            return False
        tags = self.section.engine.tags(stored.tags, of_key=self._key)
        return await commit(
            load, stored, stored.lifetime(freshness), tags, is_absent=self._is_absent(stored.status)
        )

    async def keep_private(self, status: int, reason: str, path: str) -> None:
        """Release the waiters, each to ask the app itself."""
        self.section.hints.failures.pop(self._key, None)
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

    async def fail(self, status: int, request: Fingerprint, reason: str | None = None) -> None:
        """The app has answered one of `FAILED`, which is not stored for `reason`, or has raised."""
        self.section.hints.failures.note(self._key, status, request, monotonic() - self._began)
        if (load := self._take_load()) is not None:
            if reason is not None:
                self._counters.count_unstored(reason)
            load.skip_dependencies()
            await load.fail(AppFailed(f"the app failed with {status}"), log=False)

    @contextmanager
    def judging_the_retry(self, app: ASGIApp, scope: Scope) -> Iterator[ASGIApp]:
        """Gives the app for the client's own request, which may borrow the load's place."""
        request, path, is_head = Fingerprint.of(scope), scope["path"], scope["method"] == "HEAD"

        async def judge(status: int, is_overloaded: bool) -> None:
            if not self.is_in_doubt:
                return
            self.is_in_doubt = False
            if is_overloaded:
                await self.shed()
            elif status in FAILED or (is_head and status == 405):  # which says nothing of the page
                await self.fail(status if status in FAILED else 500, request)
            else:
                # The first time it may have been a blip.
                if self._found.value == _ONLY_WORKS_IN_PERSON and self.section.hints.warnings.is_new():
                    logger.warning(_ADVICE, self.section.policy.name)
                await self.keep_private(status, _ONLY_WORKS_IN_PERSON.reason, path)

        async def judged(scope: Scope, receive: Receive, send: Send) -> None:
            checked = watching(app, lambda head: judge(head["status"], reports_overload(head)))
            try:
                await checked(scope, receive, send)
            except Exception as error:
                await judge(400 if is_client_error(error) else 500, is_overload(error))
                raise

        entered = HOLDER.set(self._slot)
        try:
            yield judged
        finally:
            HOLDER.reset(entered)

    async def fallback_for(self, error: Exception | int) -> Stored | None:
        """The response that may hide this exception or status, if there is one."""
        former, now = self.former, self.section.engine.clock.now()
        if self.load and self.has_fallback:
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
