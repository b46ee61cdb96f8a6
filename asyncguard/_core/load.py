"""A load: one caller's turn at the head of a flight, from asking for the lock until its value is stored.

    COMPETING --begin--> RUNNING --commit, fail--> CONCLUDING --> COMMITTING --the store's verdict--> ENDED

The core calls no loader. A feature does, usually in its caller's own task or thread. If that caller is
cancelled before the commit is sent, it abandons the load, and a waiter starts another (see flight.py).
After a plain miss the caller goes on at once, and the load is COMMITTING without it.

Two things can befall a running load, and neither stops its loader:

- It passes `takeover`. It leads no more, and a waiter starts a second load beside it.
- Its key or a tag is invalidated. We read v1; B writes v2 and invalidates; we must not store v1. The lock's
  fence sees to that (see store.py), or this process's history where there is no fence.

Its own caller always gets the value. For the rest, the store's verdict decides:

    Verdict          Kept in memory      A waiter gets the value if its call began ...
    CURRENT, LOCAL   yes                 before the commit was sent
    AWAY             unless a refresh    the same; with no memory tier, before the load began
    OUTDATED         no                  before the load began

The other waiters look again, and start another load.
"""

import asyncio
import enum
import logging
import math
from collections.abc import Awaitable, Collection
from contextvars import Token
from functools import partial
from time import monotonic
from typing import Any
from zlib import crc32

from msgspec import Struct

from asyncguard._codec import Unencodable
from asyncguard._core.context.dependencies import Dependencies
from asyncguard._core.context.nesting import FRAME, Frame, Running, enclosing_dependencies, leave
from asyncguard._core.entry import Entry
from asyncguard._core.flight import LOAD_ALONE, Failed, Flight, Flights, Outcome, Shared, copy_error
from asyncguard._core.lifetimes import Lifetime, is_client_error, is_timeout, rest_after
from asyncguard._core.limits.slots import Slot
from asyncguard._core.limits.throttle import OTHER, SHORTEST_WASTE, USED, WASTED, Ending
from asyncguard._core.policy import Policy
from asyncguard._core.request import NOTHING, READ, UNSEEN, Found, Request
from asyncguard._core.scheduling import TIMER_SLACK, Alarm
from asyncguard._core.stats.records import FILTER, FLIGHT, Cause, Unstored
from asyncguard._core.stats.tracing import Result, Span, Subject
from asyncguard._core.store import (
    AWAY,
    CURRENT,
    LOCAL,
    LOCK,
    OUTDATED,
    UNLESS_RESTING,
    Denial,
    Lock,
    Mode,
    Verdict,
)
from asyncguard._core.storing import (
    drop_former,
    guard_late_tags,
    keep_copy,
    new_entry,
    obstacle_to,
    settles_at,
)
from asyncguard._core.tags import Tags
from asyncguard._core.tiers import Tiers
from asyncguard._secrets import masked
from asyncguard._threads import call_soon
from asyncguard._tokens import new_token, tick

logger = logging.getLogger("asyncguard")

_LOG_EVERY = 1000
# After a quicker failure, other processes lose little by waiting for one more load, which may well succeed.
_SLOW_FAILURE = 0.25


class State(enum.Enum):
    COMPETING = enum.auto()  # for a slot and the lock
    RUNNING = enum.auto()  # the loader runs, and a timer keeps the lock and its fence alive
    CONCLUDING = enum.auto()  # the loader is done
    COMMITTING = enum.auto()  # the store's reply will end it, whatever becomes of its caller
    ENDED = enum.auto()


COMPETING, RUNNING, CONCLUDING, COMMITTING, ENDED = State


class Load(Struct, eq=False):
    """Run the loader inside `with load:`. Then end it, in the event loop that gave it."""

    tiers: Tiers
    flights: Flights
    flight: Flight
    request: Request
    former: Found  # what it replaces, expired or about to be
    slot: Slot
    lock: Lock
    loop: asyncio.AbstractEventLoop
    outer: Dependencies | None  # those of the load around its caller
    state: State = COMPETING
    began: int = 0  # a tick
    started: float = 0  # the same moment, monotonic
    duration: float = 0
    cause: Cause = "cold"
    former_checksum: int | None = None  # of the invalidated value that it replaces, for the statistics
    dependencies: Dependencies | None = None  # its own, once the loader runs
    batch_keys: Collection[str] = ()
    is_answered: bool = False  # its caller has what it gets, and no longer waits
    is_detached: bool = False  # its loader runs in a task that may outlive its caller
    unstored: Unstored | None = None
    _alarm: Alarm | None = None
    _frame: Frame | None = None
    _entered: Token[Frame | None] | None = None
    _span: Span | None = None
    _is_given: bool = False  # its value, which is then encoded already
    _payload: bytes | None = None

    __repr__ = object.__repr__  # error trackers must not see a value

    @classmethod
    def leading(
        cls, tiers: Tiers, flights: Flights, flight: Flight, request: Request, former: Found, slot: Slot
    ) -> "Load":
        lock, flight.lock = flight.lock or tiers.store.lock(request.key), None
        outer = None if FRAME.get() is None else enclosing_dependencies()
        load = flight.leader = cls(
            tiers, flights, flight, request, former, slot, lock, asyncio.get_running_loop(), outer
        )
        if flight.waiting_loads:
            slot.on_joined([*flight.waiting_loads])
        return load

    # While it is COMPETING.

    def ask_for_lock(self, mode: Mode) -> Awaitable[Denial | None]:
        request, options = self.request, self.request.policy.options
        if (
            mode is LOCK
            and self.former.entry is not None
            and self.former.hides_errors(self.tiers.clock.now())
        ):
            mode = UNLESS_RESTING
        ttl = options.lock_ttl if options.lock_ttl < options.takeover else options.takeover
        asking = self.lock.acquire(
            mode, self.former.entry_id, ttl, request.tags, request.policy.expects_late_tags
        )
        return self.tiers.delays.timed(asking) if self.tiers.delays.are_timed else asking

    def begin_unless_loaded(self) -> "Found | Load":
        """We miss; A's load ends, and so does its flight; we lead a new one. The store's lock would have told
        us that the entry has changed. Without one, look once more.
        """
        if (newer := self.tiers.recall(self.request)) is not None:
            if self.request.purpose is READ and newer.is_young(self.tiers.clock.now()):
                return self.serve(newer)
            self.former = newer
        return self.begin()

    def begin(self) -> "Load":
        tiers, request, policy = self.tiers, self.request, self.request.policy
        tiers.odd_names.note_load(request.key, request.tags[len(policy.tags) :])
        self.former_checksum = tiers.memory.outdated_checksum(request.key)
        self.cause = tiers.cause_of_load(request, self.former, self.lock.verdict is AWAY)
        policy.counters.load_causes[self.cause] += 1
        policy.misses.note_miss()
        if self.former is UNSEEN:
            self.flight.may_have_value = False
        self.run_from(tick(), monotonic(), renewal_pause(policy, policy.options.takeover))
        return self

    def run_from(self, began: int, started: float, until_renewal: float) -> None:
        self.state, self.began, self.started = RUNNING, began, started
        self._alarm = self.tiers.alarms.set(self.loop, until_renewal, self, self._keep_alive)

    def serve(self, found: Found, rest: float = 0, *, has_failed: bool = False) -> Found:
        """End the flight with an entry that is there already. For `rest` seconds nobody here reloads it."""
        now = self.tiers.clock.now()
        if rest and (entry := found.entry) is not None:
            # After a failure it rests for as long as it hides errors, which a warm entry does for good.
            limit = math.inf if has_failed else entry.stale_until
            self.tiers.memory.rest(self.request.key, entry, min(now + rest, limit))
        found = found.as_answer(now)
        self.end(Shared(found, self.request.policy), rest=rest if has_failed else 0)
        return found

    # While it is RUNNING.

    def __enter__(self) -> None:
        if self.dependencies is None:
            self.dependencies = self._new_dependencies(1)
        tiers, request = self.tiers, self.request
        self._frame = Frame(
            Running(
                tiers, request, self.batch_keys, self.slot, self.dependencies, self.began, self.is_detached
            )
        )
        if self.is_detached and self.is_answered:
            self._frame.forget_outer_loads()
        if (start_span := tiers.tracing.start) is not None:
            size = len(self.batch_keys) or None
            self._span = start_span(Subject(tiers.options.namespace, request.policy.name, self.cause, size))
        self._entered = FRAME.set(self._frame)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._entered is not None
        try:
            leave(self._entered)
        except ValueError:
            return  # the coroutine is being closed by the garbage collector, in some other context
        if self._span is not None:
            self._span.leave(error)

    def join_batch(self, batch_keys: Collection[str], slot: Slot, first: "Load") -> None:
        """One call of the loader is loading all these keys, in this one slot."""
        self.slot, self.batch_keys = slot, batch_keys
        if self.flight.waiting_loads:
            slot.on_joined([*self.flight.waiting_loads])
        self.dependencies = first.dependencies or self._new_dependencies(len(batch_keys))

    def _new_dependencies(self, batch_size: int) -> Dependencies:
        tiers, has_tokens = self.tiers, self.lock.verdict is CURRENT
        return Dependencies(
            tiers,
            self.loop,
            has_tokens,
            tiers.store.data_position,
            self.started + tiers.clock.offset,
            batch_size,
        )

    @property
    def is_committing(self) -> bool:
        return self.state is COMMITTING

    def is_hopeless(self, key: str) -> bool:
        if self.state is RUNNING and self.tiers.memory.history.changed(key, self.request.tags, self.began):
            call_soon(self.loop, self._renew)  # which asks the fence, and so frees the lock
            return True
        return not self.loop.is_running()

    def _keep_alive(self) -> None:
        if self.flight.leader is self and self._until_takeover() < TIMER_SLACK:
            # Its lock expires about now, and its successor competes for a new one like any other process.
            self.slot.give_back_early()
            self.flights.pass_on(self.flight, None)
        self._renew()
        longest = self._until_takeover() if self.flight.leader is self else math.inf
        self._alarm = self.tiers.alarms.set(
            self.loop, renewal_pause(self.request.policy, longest), self, self._keep_alive
        )

    def _until_takeover(self) -> float:
        return self.started + self.request.policy.options.takeover - monotonic()

    def _renew(self) -> None:
        """Also asks the fence, and lets go of the lock if the load is outdated."""
        if self.state is RUNNING:
            lock_ttl = max(0, min(self.request.policy.options.lock_ttl, self._until_takeover()))
            self.lock.renew(lock_ttl, self._on_outdated)

    def _on_outdated(self) -> None:
        """Its value will not be stored, so no new caller and no other process should wait for it."""
        if self.state is RUNNING:
            self.flights.retire(self.flight)
            if self.flight.leader is self:
                self.lock.release()

    def answer_caller(self, found: Found | None) -> None:
        """Note what its caller gets, None being an error. Only the first counts: a caller may leave early."""
        if not self.is_answered:
            self.is_answered = True
            if self.outer is not None:
                self.outer.add(self.tiers, self.request.key, found or NOTHING)

    def keep_former_dependencies(self) -> None:
        """The value is the former one, confirmed by a loader that has not read all that it is made of."""
        if self.dependencies is not None:
            self.dependencies.keep(self.request.key, self.former)

    def skip_dependencies(self) -> None:
        """What it will commit is not made of what the loader has read. Its caller's value is."""
        if self.outer is not None and self.dependencies is not None:
            self.outer.absorb(self.dependencies)
        self.dependencies, self.is_answered = None, True

    # The ways to end it.

    async def commit(
        self,
        value: Any,
        lifetime: Lifetime,
        late_tags: Tags = (),
        *,
        is_absent: bool = False,
        waits: bool = True,
    ) -> bool:
        """Store the value unless it was invalidated meanwhile, and give it to the waiters. True if stored.

        `is_absent` says that a value other than None stands for a missing row. Without `waits`, it may
        return once the commit is on its way, and so before that is known.
        """
        request, is_absent = self.request, is_absent or value is None
        built_on = self._on_loaded(is_absent)
        try:
            if built_on is not None and built_on.is_private:
                return await self._refuse_private(built_on.why_private)
            if self.former.source is FILTER and not is_absent:
                await self._report_false_rejection()
            is_local = self.lock.verdict is LOCAL
            payload = self._payload if self._is_given else request.policy.encode(value, request.key, is_local)
            tags = request.tags
            if built_on is not None or late_tags or tags is not request.policy.tags:
                tags = await guard_late_tags(self.tiers, request, self.lock, built_on, late_tags)
            if sent := self._send(
                value, self._entry(payload, lifetime, tags, built_on), lifetime, built_on, waits
            ):
                await sent
        except Unencodable as error:
            return await self.refuse(Unstored.UNENCODABLE, error)
        finally:
            if self.state is not COMMITTING or self.outer is not None:
                self.abandon()
        return self.unstored is None or await self._after_storing_nothing(self.unstored)

    async def commit_given(
        self, value: Any, payload: bytes | None, lifetime: Lifetime, late_tags: Tags, data_tags: Tags
    ) -> bool:
        """For a value that its caller had in hand, and so with no loader. True if the store has it."""
        self._payload, self._is_given = payload, True
        # A load around the caller has read nothing here. Two that set one key would drop each other in turn.
        self.outer = None
        if data_tags:
            self.dependencies = self._new_dependencies(1)
            self.dependencies.depend_on(data_tags)
        await self.commit(value, lifetime, late_tags)
        # Memory declines what is beyond its budget, and may be the only tier.
        is_held = self.lock.verdict is not LOCAL or self.request.key in self.tiers.memory.copies
        return self.unstored is None and is_held

    async def refuse(self, reason: Unstored, error: Exception | None) -> bool:
        """The value is good for its own caller alone: it can be neither stored nor shared."""
        self.stop(USED, "loaded")
        try:
            if error is not None:
                self._log_unstored(reason, str(error))
            self.request.policy.counters.count_unstored(reason.value)
            await self._after_storing_nothing(reason)
            self.end(LOAD_ALONE)
        finally:
            self.abandon()
        return False

    async def fail(self, error: Exception, *, log: bool = True) -> Found | None:
        """Give the waiters the error or, under `stale_if_error`, the former value. Returns the latter."""
        tiers, request = self.tiers, self.request
        self.stop(WASTED if is_timeout(error) else OTHER, "error", error)
        request.policy.counters.count_error()
        try:
            if self.dependencies is not None and self.dependencies.is_private:  # and so may its error be
                self.end(LOAD_ALONE)
                return None
            is_warm = self.former.entry is not None and self.former.entry.warm  # and so outlives its times
            may_hide = (is_warm or self.former.hides_errors(tiers.clock.now())) and not is_client_error(error)
            if not may_hide or (found := await tiers.stale_value(request)) is None:
                self.end(Failed(copy_error(error), error.__traceback__))
                return None
            request.policy.counters.count_hidden_error()
            if log:
                logger.error("%s failed, so an older value is served", request.policy.name, exc_info=error)
            self.answer_caller(found)
            return self.serve(found, rest_after(error), has_failed=True)
        finally:
            self.abandon()

    def release_waiters(self) -> None:
        """The result cannot be shared: every waiter loads for itself, at once."""
        self.stop(OTHER, "unshared")
        self.end(LOAD_ALONE)

    def call_off(self, error: Exception) -> None:
        """The loader is not going to run. The waiters get this error."""
        self.stop(OTHER, "unshared")
        self.end(Failed(error, None))

    def abandon(self) -> None:
        """Leave the flight to a waiter. It does nothing once the load has ended, as in a `finally`."""
        if self.state is not ENDED:
            self.stop(WASTED, "cancelled")
            self._on_caller_done()
        if self.state is not ENDED and self.state is not COMMITTING:
            self.state = ENDED
            self.slot.give_back()
            if self.flight.leader is self:
                self.flights.pass_on(self.flight, self.lock.passed_on())
            else:
                self._release_lock()

    def end(self, outcome: Outcome, *, rest: float = 0) -> None:
        """Release the lock, and tell the waiters."""
        self.state = ENDED
        self._on_caller_done()
        self.slot.give_back()
        self._release_lock(rest, type(outcome) is Failed and self.duration >= _SLOW_FAILURE)
        if self.flight.leader is self:
            self.flights.end((self.flight,), lambda _: outcome)

    def stop(self, ending: Ending, result: Result, error: Exception | None = None) -> None:
        """The loader runs no more."""
        if self.state is not RUNNING:
            return
        self.state, policy, now = CONCLUDING, self.request.policy, monotonic()
        assert self._alarm is not None
        self._alarm.cancel(self)
        self.slot.give_back(ending, self.started)
        duration = self.duration = now - self.started
        policy.counters.time_load(duration)
        if result == "cancelled" and duration >= SHORTEST_WASTE:
            policy.slow_keys.put(self.request.key, duration)
        elif policy.slow_keys and ending is USED and duration < policy.slow_keys.get(self.request.key, 0):
            policy.slow_keys.pop(self.request.key, None)
        if self._frame is not None:
            self._frame.close()
        if self._span is not None:
            self._span.end(result, error)

    def _release_lock(self, rest: float = 0, has_failed: bool = False) -> None:
        """Unless it was replaced. The load that it has replaced may also have ended the flight for it."""
        if self.flight.leader is self or self.flight.leader is None:
            self.lock.release(rest=rest, has_failed=has_failed)

    def _on_caller_done(self) -> None:
        if self.dependencies is not None:
            self.answer_caller(None)

    async def _refuse_private(self, reason: Unstored) -> bool:
        if reason is Unstored.TRANSACTION:
            self.request.policy.voids.on_private(self.request.policy.name)
        return await self.refuse(reason, None)

    # The commit.

    def _on_loaded(self, is_absent: bool) -> Dependencies | None:
        """Gives what the value is built on, if anything."""
        dependencies = self.dependencies
        self.stop(USED, "absent" if is_absent else "unshared" if dependencies is None else "loaded")
        self.request.policy.counters.absent += is_absent
        return None if dependencies is None or dependencies.is_empty else dependencies

    async def _report_false_rejection(self) -> None:
        if (audit := (request := self.request).policy.audit) is not None and request.member is not None:
            await audit.on_false_rejection(request.key, request.tags, request.member)

    async def _after_storing_nothing(self, reason: Unstored) -> bool:
        """Says whether this process has kept the value all the same."""
        if self.request.purpose is not READ:
            await drop_former(self.tiers, self.request, self.lock, self.former, self.began, reason)
        return reason is Unstored.AWAY

    def _entry(
        self, payload: bytes | None, lifetime: Lifetime, tags: Tags, built_on: Dependencies | None
    ) -> Entry:
        tiers, lock, now = self.tiers, self.lock, self.tiers.clock.now()
        # A value that was given has no loader to bring it back once the key has settled.
        ends_at = (
            math.inf if self._is_given else settles_at(tiers, self.request.key, tags, lock, self.started, now)
        )
        if built_on is not None:
            ends_at = min(ends_at, built_on.ends_at)
            if built_on.inherited is not None:
                lock.inherit(*built_on.inherited)
                tags = tuple(dict.fromkeys((*tags, *built_on.inherited.tokens)))
        return new_entry(
            tiers,
            self.request,
            new_token(),
            lock.shard,
            payload,
            lifetime,
            tags,
            lock.tokens,
            now,
            self.duration,
            ends_at,
        )

    def _send(
        self, value: Any, entry: Entry, lifetime: Lifetime, built_on: Dependencies | None, waits: bool
    ) -> Awaitable[object] | None:
        tiers, is_read, since = self.tiers, self.request.purpose is READ, tick()
        self.unstored = obstacle_to(entry, lifetime, tiers.options.max_size)
        if (built_on is not None or tiers.origin.mark) and (doubt := self._doubt(entry, built_on)):
            self.unstored, since = self.unstored or doubt, self.began
        # Only a plain miss goes on without the verdict. A load around the caller must know what it has got,
        # and the caller's next call must not find the former value.
        # Nor may waiters depend on a loop that the caller is then free to block. We write and then read,
        # as does one that joins.
        self.state = COMMITTING
        is_plain = is_read and not (
            built_on or self.outer or self.unstored or self.former.entry or self.flight.waiters
        )
        waits = (
            waits or not is_plain or tiers.memory.history.changed(self.request.key, entry.tags, self.began)
        )
        if tiers.delays.are_timed:
            tiers.delays.begin(self)
        # Even with nothing to store, the verdict tells whether later callers may have the value.
        on_verdict = partial(self._on_verdict, value, entry, since)
        return self.lock.commit(
            None if self.unstored else tiers.origin.marked(entry, self.request.policy.has_loader),
            on_verdict,
            announce=not is_read,
            waits=waits,
        )

    def _doubt(self, entry: Entry, built_on: Dependencies | None) -> Unstored | None:
        """Why nothing would tell us when the value is outdated."""
        if self.began < self.tiers.origin.replaced_at:
            return Unstored.INVALIDATED
        if built_on is not None and not built_on.is_storable:
            return Unstored.INNER
        return Unstored.UNWATCHED if self.tiers.origin.lacks_watch_for(entry) else None

    def _on_verdict(self, value: Any, entry: Entry, since: int, verdict: Verdict) -> None:
        tiers, request, policy = self.tiers, self.request, self.request.policy
        if self.state is ENDED:
            return
        self.state = ENDED
        if tiers.delays.are_timed:
            tiers.delays.end(self)
        policy.counters.cache_seconds += monotonic() - self.started - self.duration
        if self.former_checksum is not None and self.cause == "invalidated":
            policy.counters.reloads += 1
            policy.counters.same_values += crc32(entry.payload or b"") == self.former_checksum
        if verdict is not CURRENT:
            since = self._on_doubtful_verdict(verdict, entry, since)
        is_stored = self.unstored is None or self.unstored is Unstored.AWAY
        try:
            if self.unstored is not None:
                self._note_unstored(self.unstored)
            if is_stored:
                keep_copy(tiers, request, entry, value, verdict, self.began, self.dependencies)
        finally:
            found = Found(FLIGHT, entry, value, since, b"", 0, False, is_stored)
            if self.outer is not None:
                self.answer_caller(found)
            self._release_lock()
            # A load that was taken over, and still ends first, serves its successor's waiters.
            if is_stored or self.flight.leader is self:
                self.flights.end((self.flight,), lambda _: Shared(found, policy))

    def _on_doubtful_verdict(self, verdict: Verdict, entry: Entry, since: int) -> int:
        """Gives the tick at which the value was last known to be current."""
        tiers, key = self.tiers, self.request.key
        # We pass `takeover`; our successor reads a newer row and stores it; then our loader returns.
        newer = None if self.flight.leader is self else tiers.memory.get(key)
        if (
            verdict is OUTDATED
            or (newer is not None and newer.entry.stored_at > self.started + tiers.clock.offset)
            or tiers.memory.history.changed(key, entry.tags, self.began)
        ):
            self.unstored = self.unstored or Unstored.INVALIDATED
            return self.began
        if verdict is AWAY:
            self.unstored = self.unstored or Unstored.AWAY
            if not tiers.memory.is_on:  # It is only as good as a memory copy, and the user wants none.
                return self.began
        return since

    def _log_unstored(self, reason: Unstored, cause: str) -> None:
        policy, key = self.request.policy, self.request.home
        if policy.refusals.is_news(cause, key) or not policy.counters.times_unstored(reason) % _LOG_EVERY:
            logger.error("%s is not cached: %s (key %r)", policy.name, cause, masked(key))

    def _note_unstored(self, reason: Unstored) -> None:
        policy = self.request.policy
        if reason is Unstored.TOO_LARGE:
            most = self.tiers.options.max_size
            self._log_unstored(reason, f"its value takes more than max_size, which is {most:,} bytes")
        policy.counters.count_unstored(reason.value)
        if reason is Unstored.INVALIDATED and self.dependencies is not None:
            policy.voids.on_voided(policy.name, partial(self.dependencies.changed_tables, self.began))
            self.dependencies.drop_copies()


def renewal_pause(policy: Policy, longest: float) -> float:
    return policy.renew_every if policy.renew_every < longest else longest
