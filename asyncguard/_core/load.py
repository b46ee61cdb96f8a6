"""One run of a loader, from the moment that it may begin until its waiters have their outcome.

    RUNNING ---commit, fail---> CONCLUDING ---> ENDED
       '-------abandon, release_waiters-----------^

The core calls no loader. A feature does, usually in its caller's own task or thread. If that caller is
cancelled, it abandons the load, and a waiter starts another (see flight.py).

The value inherits from every cached call that its loader makes (see dependencies.py), and commit.py
stores it.

Two things can befall a running load, and neither stops its loader:

- It passes `takeover`. Its leader steps aside, and a waiter starts a second load beside it.
- Its key or a tag is invalidated. Then its value is not stored. It goes to its own caller, and to the
  waiters whose calls began before the load did. The other waiters look again and start another load,
  even those who joined before the invalidation.
"""

import enum
import logging
import math
from collections.abc import Collection
from time import monotonic
from typing import Any, NamedTuple

from asyncguard._codec import Unencodable
from asyncguard._core.alarms import TIMER_SLACK
from asyncguard._core.commit import Commit
from asyncguard._core.dependencies import Dependencies
from asyncguard._core.flight import Failed, Leader, Next, Shared
from asyncguard._core.lifetimes import REST, Lifetime, is_client_error, is_timeout
from asyncguard._core.nesting import FRAME, Frame, Running, enclosing_dependencies, leave
from asyncguard._core.policy import Policy
from asyncguard._core.request import NOTHING, Found, Request
from asyncguard._core.slots import Slot
from asyncguard._core.stats import FILTER, Cause, Unstored
from asyncguard._core.store import Fence, Verdict
from asyncguard._core.tags import Tags
from asyncguard._core.throttle import OTHER, SHORTEST_WASTE, USED, WASTED, Ending
from asyncguard._core.tiers import Tiers
from asyncguard._core.tracing import Outcome, Span, Subject
from asyncguard._secrets import masked
from asyncguard._threads import call_soon
from asyncguard._tokens import tick

logger = logging.getLogger("asyncguard")

_LONGEST_BETWEEN_RENEWALS = 60.0  # a fence needs them too, whatever lock_ttl is
_LOG_EVERY = 1000


class State(enum.Enum):
    RUNNING = enum.auto()  # the loader runs; a timer keeps its lock and fence alive
    CONCLUDING = enum.auto()  # the loader is done, and the store is being asked
    ENDED = enum.auto()


RUNNING, CONCLUDING, ENDED = State
CURRENT, AWAY = Verdict.CURRENT, Verdict.AWAY


class Begun(NamedTuple):
    """When a load began that was until now part of a bundle (see bundle.py)."""

    tick: int
    started: float  # monotonic, like the next
    renew_at: float
    cause: Cause  # of the bundle's first key


class Load:
    """Run the loader inside `with load:`. Then end it, in the event loop that gave it."""

    __slots__ = (
        "_alarm",
        "_batch_keys",
        "_began",
        "_cause",
        "_dependencies",
        "_duration",
        "_entered",
        "_fence",
        "_frame",
        "_is_detached",
        "_leader",
        "_outer",
        "_span",
        "_started",
        "former",
        "is_answered",
        "loop",
        "request",
        "state",
        "tiers",
    )

    def __init__(
        self,
        tiers: Tiers,
        request: Request,
        former: Found,
        leader: Leader,
        fence: Fence,
        begun: Begun | None = None,
    ) -> None:
        tiers.odd_names.note((request.home, *request.tags[len(request.policy.tags) :]))
        self.tiers = tiers
        self.request = request
        self.former = former  # what this load replaces, expired or about to be
        self.is_answered = False  # its caller has what it gets, and no longer waits
        self.state = RUNNING
        self._is_detached = False
        self.loop = leader.loop
        self._leader = leader
        self._fence = fence
        self._outer = enclosing_dependencies()  # those of the load around its caller
        self._dependencies: Dependencies | None = None  # its own, once the loader runs
        self._frame: Frame | None = None
        self._batch_keys: Collection[str] = ()
        self._span: Span | None = None
        if begun is None:
            self._began, self._started, self._duration = tick(), monotonic(), 0.0
            self._keep_alive_within(request.policy.options.takeover)
            self._cause = tiers.cause_of_load(request, former, is_away=fence.verdict is AWAY)
            request.policy.counters.count_load(self._cause)
        else:
            self._began, self._started, self._duration = begun.tick, begun.started, 0.0
            self._cause = begun.cause
            self._keep_alive_within(max(0, begun.renew_at - monotonic()))
        leader.on_loading(self.check_history)

    def __enter__(self) -> None:
        if self._dependencies is None:
            self._dependencies = Dependencies(self.tiers, self.loop, self._fence.verdict is CURRENT)
        self._frame = Frame(
            Running(
                self.tiers,
                self.request,
                self._batch_keys,
                self._leader.slot,
                self._dependencies,
                self._began,
                self._is_detached,
            )
        )
        if self._is_detached and self.is_answered:
            self._frame.forget_outer_loads()
        if (start_span := self.tiers.tracing.start) is not None:
            self._span = start_span(self._subject())
        self._entered = FRAME.set(self._frame)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            leave(self._entered)
        except ValueError:
            return  # the coroutine is being closed by the garbage collector, in some other context
        if self._span is not None:
            self._span.leave(error)

    def detach(self) -> None:
        """Its loader will run in a task that may outlive its caller."""
        self._is_detached = True

    def join_batch(self, batch_keys: Collection[str], slot: Slot, first: "Load") -> None:
        """One call of the loader is loading all these keys, in this one slot."""
        self._leader.adopt(slot)
        self._batch_keys = batch_keys
        self._dependencies = first._dependencies or Dependencies(
            self.tiers, self.loop, self._fence.verdict is CURRENT, len(batch_keys) > 1
        )

    @property
    def inherits_nothing(self) -> bool:
        """Once it is sealed: its loader has made no cached call, and added no tag."""
        return self._dependencies is None or self._dependencies.is_empty

    def keep_former_dependencies(self) -> None:
        """The value is the former one, confirmed by a loader that has not read all that it is made of."""
        if self._dependencies is not None:
            self._dependencies.keep(self.request.key, self.former)

    def answer_caller(self, found: Found | None) -> None:
        """Note what its caller gets, None being an error. Only the first counts: a caller may leave early."""
        if not self.is_answered:
            self.is_answered = True
            if self._outer is not None:
                self._outer.add(self.tiers, self.request.key, found or NOTHING)

    async def seal(self) -> None:
        """Settle what the loader has read. A batch calls it first, as its commits share the result."""
        self._move_to(CONCLUDING, USED, "loaded")
        if self._dependencies is not None and self._dependencies.needs_sealing:
            await self._dependencies.seal()

    async def commit(
        self, value: Any, lifetime: Lifetime, late_tags: Tags = (), *, is_absent: bool = False
    ) -> bool:
        """Store the value unless it was invalidated meanwhile, and give it to the waiters. True if stored.

        `is_absent` says that a value other than None stands for a missing row.
        """
        request, policy = self.request, self.request.policy
        is_absent = is_absent or value is None
        is_a_note = self._dependencies is None  # in place of the value: see `skip_dependencies`
        self._move_to(CONCLUDING, USED, "absent" if is_absent else "unshared" if is_a_note else "loaded")
        try:
            if self._is_private:
                await self._refuse_as_private()
                return False
            if is_absent:
                policy.counters.count_absent()
            elif self.former.source is FILTER and policy.audit and request.member:
                await policy.audit.on_false_rejection(request.key, request.tags, request.member)
            try:
                payload = None if value is None else policy.codec.encode(value, request.key)
            except Unencodable as error:
                await self.refuse(Unstored.UNENCODABLE, error)
                return False
            commit, tags, dependencies = self._commit(), request.tags, self._dependencies
            if late_tags or tags is not policy.tags or not (dependencies is None or dependencies.is_empty):
                tags = await commit.guard_late_tags(late_tags)
            found = await commit.store(value, commit.entry(payload, lifetime, tags), lifetime)
            self.answer_caller(found)
            # A load that was taken over, and still ends first, serves its successor's waiters.
            self._leader.finish(Shared(found, policy), even_if_replaced=found.is_stored)
            self.state = ENDED
            return found.is_stored
        finally:
            self.abandon()

    async def refuse(self, reason: Unstored, error: Exception | None) -> None:
        """The value is good for its own caller alone: it can be neither stored nor shared."""
        policy = self.request.policy
        self._move_to(CONCLUDING, USED, "loaded")
        try:
            key, times = self.request.home, policy.counters.times_unstored(reason)
            if error is not None and (policy.refusals.is_news(str(error), key) or not times % _LOG_EVERY):
                logger.error("%s is not cached: %s (key %r)", policy.name, error, masked(key))
            await self._commit().note_unstored(reason)
            self.release_waiters()
        finally:
            self.abandon()

    def skip_dependencies(self) -> None:
        """What it will commit is not made of what the loader has read. Its caller's value is."""
        if self._outer is not None and self._dependencies is not None:
            self._outer.absorb(self._dependencies)
        self._dependencies, self.is_answered = None, True

    async def fail(self, error: Exception, *, log: bool = True) -> Found | None:
        """Give the waiters the error or, under `stale_if_error`, the former value. Returns the latter."""
        tiers, request = self.tiers, self.request
        self._move_to(CONCLUDING, WASTED if is_timeout(error) else OTHER, "error", error)
        request.policy.counters.count_error()
        try:
            if self._is_private:  # and so may its error be
                self._leader.finish(Next.LOAD_ALONE)
                return None
            may_hide = self.former.hides_errors(tiers.clock.now()) and not is_client_error(error)
            if not may_hide or (found := await tiers.stand_in(request)) is None:
                self._leader.finish(Failed(error, error.__traceback__))
                return None
            request.policy.counters.count_hidden_error()
            if log:
                logger.error("%s failed, so an older value is served", request.policy.name, exc_info=error)
            self.answer_caller(found)
            return serve_former(tiers, request, self._leader, found, REST, has_failed=True)
        finally:
            self.abandon()

    def release_waiters(self) -> None:
        """The result cannot be shared: every waiter loads for itself, at once."""
        self._move_to(ENDED, OTHER, "unshared")
        self._leader.finish(Next.LOAD_ALONE)

    def abandon(self) -> None:
        """Leave the load to a waiter. Does nothing once it has ended, so it belongs in a `finally`."""
        if self.state is not ENDED:
            self._move_to(ENDED, WASTED, "cancelled")
            self._leader.resign()

    @property
    def _is_private(self) -> bool:
        return self._dependencies is not None and self._dependencies.is_private

    async def _refuse_as_private(self) -> None:
        assert self._dependencies is not None
        if (reason := self._dependencies.why_private) is Unstored.TRANSACTION:
            self.request.policy.voids.on_private(self.request.policy.name)
        await self.refuse(reason, None)

    def _commit(self) -> Commit:
        return Commit(
            self.tiers,
            self.request,
            self.former,
            self._leader,
            self._fence,
            self._dependencies,
            self._began,
            self._started,
            self._duration,
        )

    def _subject(self) -> Subject:
        batch_size = len(self._batch_keys) or None
        return Subject(self.tiers.options.namespace, self.request.policy.name, self._cause, batch_size)

    def _move_to(
        self, state: State, ending: Ending, outcome: Outcome, error: Exception | None = None
    ) -> None:
        if self.state is RUNNING:
            policy = self.request.policy
            self._alarm.cancel(self)
            self._leader.on_loaded(ending, self._started)
            self._duration = monotonic() - self._started
            policy.counters.time_load(self._duration)
            if state is ENDED and ending is WASTED and self._duration >= SHORTEST_WASTE:
                policy.slow_keys.note(self.request.key, self._duration)
            elif policy.slow_keys and ending is USED:
                policy.slow_keys.on_loaded(self.request.key, self._duration)
            if self._frame is not None:
                self._frame.close()
            if self._span is not None:
                self._span.end(outcome, error)
        if state is ENDED and self._dependencies is not None:
            self.answer_caller(None)
        self.state = state

    # While it is RUNNING.

    def check_history(self) -> bool:
        """Whether this process knows it to be invalidated. If so the fence is asked, which frees the lock."""
        request = self.request
        if is_outdated := self.tiers.memory.history.changed(request.key, request.tags, self._began):
            call_soon(self.loop, self._renew)
        return is_outdated

    def _until_takeover(self) -> float:
        return self._started + self.request.policy.options.takeover - monotonic()

    def _keep_alive_within(self, longest: float) -> None:
        pause = renewal_pause(self.request.policy, longest)
        self._alarm = self.tiers.alarms.set(self.loop, pause, self, self._keep_alive)

    def _keep_alive(self) -> None:
        if self._leader.is_leading and self._until_takeover() < TIMER_SLACK:
            self._leader.step_aside(self._started)
        self._renew()
        self._keep_alive_within(self._until_takeover() if self._leader.is_leading else math.inf)

    def _renew(self) -> None:
        if self.state is RUNNING:
            lock_ttl = max(0, min(self.request.policy.options.lock_ttl, self._until_takeover()))
            self._fence.renew(lock_ttl, self._on_outdated)

    def _on_outdated(self) -> None:
        if self.state is RUNNING:
            self._leader.give_way()


def renewal_pause(policy: Policy, longest: float) -> float:
    return min(policy.options.lock_ttl / 3, _LONGEST_BETWEEN_RENEWALS, longest)


def serve_former(
    tiers: Tiers, request: Request, leader: Leader, found: Found, rest: float = 0, *, has_failed: bool = False
) -> Found:
    """End a flight with an entry that is there already. For `rest` seconds nobody here reloads it."""
    now = tiers.clock.now()
    if rest and (entry := found.entry) is not None:
        limit = entry.error_until if has_failed else entry.stale_until
        tiers.memory.rest(request.key, entry, min(now + rest, limit))
    found = found.as_answer(now)
    leader.finish(Shared(found, request.policy), rest=has_failed)
    return found
