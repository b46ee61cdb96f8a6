"""One run of a loader, from the moment that it may begin until its waiters have their outcome.

    RUNNING ---commit, fail---> CONCLUDING ---> ENDED
       '-------abandon, release_waiters-----------^

The core calls no loader. A feature does, usually in its caller's own task or thread. If that caller is
cancelled, it abandons the load, and a waiter starts another (see flight.py).

The value inherits from every cached call that its loader makes (see dependencies.py).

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
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from asyncguard._codec import Unencodable
from asyncguard._core.alarms import TIMER_SLACK
from asyncguard._core.dependencies import Dependencies
from asyncguard._core.entry import Entry, id_naming
from asyncguard._core.flight import Failed, Leader, Next, Shared
from asyncguard._core.lifetimes import REST, Lifetime, deadlines, is_client_error, is_timeout
from asyncguard._core.nesting import FRAME, Frame, Running, enclosing_dependencies, leave
from asyncguard._core.policy import Policy
from asyncguard._core.request import NOTHING, READ, REFRESH, Found, Request
from asyncguard._core.slots import Slot
from asyncguard._core.stats import FILTER, FLIGHT, Cause, Unstored
from asyncguard._core.store import Fence, Verdict
from asyncguard._core.tags import Tags, key_tag, plain_tags
from asyncguard._core.throttle import OTHER, SHORTEST_WASTE, USED, WASTED, Ending
from asyncguard._core.tiers import Tiers
from asyncguard._core.tracing import Outcome, Span, Subject
from asyncguard._threads import call_soon
from asyncguard._tokens import new_token, tick

logger = logging.getLogger("asyncguard")

_LONGEST_BETWEEN_RENEWALS = 60.0  # a fence needs them too, whatever lock_ttl is
_LOG_EVERY = 1000
_UNSTORABLE = (
    Unstored.UNENCODABLE,
    Unstored.TOO_LARGE,
    Unstored.TOO_MANY_TAGS,
    Unstored.NO_LIFETIME,
    Unstored.INNER,
    Unstored.TRANSACTION,
)


class State(enum.Enum):
    RUNNING = enum.auto()  # the loader runs; a timer keeps its lock and fence alive
    CONCLUDING = enum.auto()  # the loader is done, and the store is being asked
    ENDED = enum.auto()


RUNNING, CONCLUDING, ENDED = State
CURRENT, OUTDATED, AWAY, LOCAL = Verdict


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
        is_a_note = self._dependencies is None  # in place of a page: see `skip_dependencies`
        self._move_to(CONCLUDING, USED, "absent" if is_absent else "unshared" if is_a_note else "loaded")
        try:
            if self._is_private:
                policy.voids.on_private(policy.name)
                await self.refuse(Unstored.TRANSACTION, None)
                return False
            if is_absent:
                policy.counters.count_absent()
            elif self.former.source is FILTER and policy.audit and request.member:
                await policy.audit.on_false_rejection(request.member)
            try:
                payload = None if value is None else policy.codec.encode(value, request.key)
            except Unencodable as error:
                await self.refuse(Unstored.UNENCODABLE, error)
                return False
            tags, dependencies = request.tags, self._dependencies
            if late_tags or tags is not policy.tags or not (dependencies is None or dependencies.is_empty):
                tags = await self._guard_late_tags(late_tags)
            return await self._store(value, self._entry(payload, lifetime, tags), lifetime)
        finally:
            self.abandon()

    async def refuse(self, reason: Unstored, error: Exception | None) -> None:
        """The value is good for its own caller alone: it can be neither stored nor shared."""
        policy = self.request.policy
        self._move_to(CONCLUDING, USED, "loaded")
        try:
            key, times = self.request.home, policy.counters.times_unstored(reason)
            if error is not None and (policy.refusals.is_news(str(error), key) or not times % _LOG_EVERY):
                logger.error("%s is not cached: %s (key %r)", policy.name, error, key)
            await self._not_stored(reason)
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

    # While it is CONCLUDING.

    def _entry(self, payload: bytes | None, lifetime: Lifetime, tags: Tags) -> Entry:
        tiers, key, policy, fence = self.tiers, self.request.key, self.request.policy, self._fence
        dependencies, now = self._dependencies, tiers.clock.now()
        ends_at = self._settles_at(tags, now)
        if dependencies is not None and dependencies.ends_at < ends_at:
            ends_at = dependencies.ends_at
        if dependencies is not None and (inherited := dependencies.inherited) is not None:
            fence.inherit(*inherited)
            tags = tuple(dict.fromkeys((*tags, *inherited.tokens)))
        terms = self.request.terms
        is_warm = key in tiers.warm_keys and lifetime.fresh > 0 and ends_at == math.inf
        if is_warm:
            lifetime = lifetime._replace(renew_early=False)
        times = deadlines(lifetime, now, policy.options.jitter, self._duration, ends_at)
        bound = 0 if ends_at == math.inf else ends_at
        return Entry(
            id_naming(fence.shard, new_token()),
            terms.version,
            is_warm,
            now,
            *times,
            tags,
            fence.tokens,
            payload,
            bound,
            terms.variant,
        )

    async def _guard_late_tags(self, tags: Tags) -> Tags:
        """Guard these, those that the loader has added, and the plain spellings of all. Gives all its own."""
        known, policy = self.request.tags, self.request.policy
        if (dependencies := self._dependencies) is not None:
            tags = (*tags, *dependencies.added_tags)
            if dependencies.added_tags:
                policy.late_tags.expect()
            if dependencies.needs_sealing:
                await dependencies.seal()
        if plain := plain_tags((*known, *tags)):
            policy.late_tags.expect()
        if late := tuple(tag for tag in dict.fromkeys((*tags, *plain)) if tag not in known):
            self.tiers.odd_names.note(late)
            await self._fence.add_tags(late)
        return known + late

    def _settles_at(self, tags: Tags, now: float) -> float:
        """A invalidates, and commits its row a moment later; in between we read the old row. So what is
        loaded within `settle` of an invalidation lasts only until that time has passed.
        """
        tiers, fence = self.tiers, self._fence
        history, started = tiers.memory.history, self._started + tiers.clock.offset
        if history.last_settles_at <= started and fence.tags_settle_at == math.inf:
            return fence.settles_at
        by_tags = min(fence.tags_settle_at, history.settles_at(tags, started))
        if by_tags < math.inf:
            by_tags = tiers.waves.end_of_next(by_tags, now)
        return min(by_tags, fence.settles_at, history.settles_at((key_tag(self.request.key),), started))

    async def _store(self, value: Any, entry: Entry, lifetime: Lifetime) -> bool:
        """The race: we read v1; B writes v2 and invalidates; we store v1, for its whole ttl.

        Verdict          Kept in memory      Given to the waiters that began before
        CURRENT, LOCAL   yes                 the commit was sent
        AWAY             unless a refresh    the commit was sent; with no memory tier, the load began
        OUTDATED         no                  the load began
        """
        tiers, request = self.tiers, self.request
        obstacle, since, dependencies = (
            obstacle_to(entry, lifetime, tiers.options.max_size),
            tick(),
            self._dependencies,
        )
        if dependencies is not None and not dependencies.is_storable:
            obstacle, since = obstacle or Unstored.INNER, self._began
        # Even with nothing to store, the verdict tells whether later callers may have the value.
        commit = self._fence.commit(None if obstacle else entry, announce=request.purpose is not READ)
        verdict = await tiers.delays.timed(commit)
        if verdict is OUTDATED or (verdict is not CURRENT and self._is_outdated_here(entry.tags)):
            verdict, since, obstacle = OUTDATED, self._began, obstacle or Unstored.INVALIDATED
        elif verdict is AWAY and not tiers.memory.is_on:
            since = self._began  # unconfirmed, it is only as good as a memory copy, and the user wants none
        if obstacle or verdict is AWAY:
            await self._not_stored(obstacle or Unstored.AWAY)
        if not obstacle:
            self._remember(value, entry, verdict)
        found = Found(FLIGHT, entry, value, since, is_stored=not obstacle)
        self.answer_caller(found)
        # A load that was taken over, and still ends first, serves its successor's waiters.
        self._leader.finish(Shared(found, request.policy), even_if_replaced=not obstacle)
        self.state = ENDED
        return not obstacle

    def _remember(self, value: Any, entry: Entry, verdict: Verdict) -> None:
        memory, request, now = self.tiers.memory, self.request, self.tiers.clock.now()
        request.policy.voids.on_stored()
        if request.purpose is not REFRESH:
            # Where the store has not confirmed what it was built on, each level would add a `memory_ttl`.
            until = self._dependencies.confirmed_until if self._dependencies and verdict is AWAY else math.inf
            memory.admit(request.key, entry, request.policy, value, self._began, now, until)
        elif verdict is not AWAY:
            # A read of the former entry may be on its way from the store. With no store there is none,
            # and a refresh that began after this one stands.
            voids_before = self._began if verdict is LOCAL else tick()
            memory.replace(request.key, entry, request.policy, value, self._began, now, voids_before)

    async def _not_stored(self, reason: Unstored) -> None:
        request = self.request
        request.policy.counters.count_unstored(reason.value)
        if reason is Unstored.INVALIDATED and self._dependencies is not None:
            tables = partial(self._dependencies.changed_tables, self._began)
            request.policy.voids.on_voided(request.policy.name, tables)
            self._dependencies.drop_copies()
        if request.purpose is not READ:
            await self._drop_former(reason)

    async def _drop_former(self, reason: Unstored) -> None:
        """If it is known to be outdated, or would never expire."""
        request, memory = self.request, self.tiers.memory
        if not (request.purpose is REFRESH or reason in _UNSTORABLE):
            return
        if self._fence.verdict is LOCAL:
            # Refresh A begins; refresh B begins and stores; A ends, void. B's value must stay.
            # If instead A stores and B's value cannot be, A's must go, and so must A if it still runs.
            if request.purpose is REFRESH and not memory.history.changed(request.key, (), self._began):
                memory.void_loads(request.key, self._began)
                memory.drop(request.key)
            elif (copy := memory.get(request.key)) is not None and copy.entry.id == self.former.entry_id:
                memory.drop(request.key)
            if request.purpose is REFRESH:
                memory.outdate_dependents(request.key)
        elif self._fence.has_committed:  # which has dropped it from the store
            memory.invalidate(request.key, 0, is_tag=False)
        else:
            await self.tiers.change([request.policy.invalidation(request.key)])

    def _is_outdated_here(self, tags: Tags) -> bool:
        """Stands in for the fence where the store cannot be asked."""
        tiers, key = self.tiers, self.request.key
        # We pass `takeover`; our successor reads a newer row and stores it; then our loader returns.
        newer = None if self._leader.is_leading else tiers.memory.get(key)
        if newer is not None and newer.entry.stored_at > self._started + tiers.clock.offset:
            return True
        return tiers.memory.history.changed(key, tags, self._began)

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


def obstacle_to(entry: Entry, lifetime: Lifetime, max_size: int) -> Unstored | None:
    if entry.payload is not None and len(entry.payload) > max_size:
        return Unstored.TOO_LARGE
    if entry.kept_until <= entry.stored_at:
        return Unstored.INVALIDATED if lifetime.fresh else Unstored.NO_LIFETIME
    return None
