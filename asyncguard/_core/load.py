"""A load: one caller's turn at the head of a flight, from asking for the lock until its value is stored.

    COMPETING --begin--> RUNNING --commit, fail--> CONCLUDING --> COMMITTING --the store's verdict--> ENDED

The core calls no loader. A feature does, usually in its caller's own task or thread. If that caller is
cancelled before the commit is sent, it abandons the load, and a waiter starts another (see flight.py).
After a plain miss, which has no waiter, former value or dependency, the caller goes on at once, and the load
is COMMITTING without it.

Two things can befall a running load, and neither stops its loader:

- It passes `takeover`. It leads no more, and a waiter starts a second load beside it.
- Its key or a tag is invalidated, so its value is not stored (see commit.py). Once this process has heard
  of that, or a renewal has found it out, no new caller joins it and its lock is released.
"""

import asyncio
import enum
import logging
import math
from collections.abc import Awaitable, Collection
from contextvars import Token
from time import monotonic

from msgspec import Struct

from asyncguard._core.context.dependencies import MUTEX, Dependencies
from asyncguard._core.context.nesting import FRAME, Frame, leave
from asyncguard._core.flight import LOAD_ALONE, Failed, Flight, Flights, Outcome, Shared, copy_error
from asyncguard._core.lifetimes import is_client_error, is_timeout, rest_after
from asyncguard._core.limits.slots import Slot
from asyncguard._core.limits.throttle import OTHER, SHORTEST_WASTE, USED, WASTED, Ending
from asyncguard._core.request import NOTHING, READ, UNSEEN, Found, Request
from asyncguard._core.scheduling import TIMER_SLACK, Alarm
from asyncguard._core.stats.records import Cause
from asyncguard._core.stats.tracing import Result, Span, Subject
from asyncguard._core.store import (
    AWAY,
    CURRENT,
    LOCK,
    OUTDATED,
    UNLESS_RESTING,
    Denial,
    Lock,
    Mode,
)
from asyncguard._core.tiers import Tiers
from asyncguard._threads import call_soon
from asyncguard._tokens import tick

logger = logging.getLogger("asyncguard")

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
    former_checksum: int | None = None  # of the invalidated value that it replaces, if this process had it
    batch_keys: Collection[str] = ()
    has_run: bool = False  # its loader has begun, and what it commits depends on what that reads
    is_answered: bool = False  # its caller has what it gets, and no longer waits
    is_detached: bool = False  # its loader runs in a task that may outlive its caller
    _dependencies: Dependencies | None = None
    _position: bytes = b""  # of the store's log of data tags, as it began
    _alarm: Alarm | None = None
    _frame: Frame | None = None
    _entered: Token[Frame | None] | None = None
    _span: Span | None = None

    __repr__ = object.__repr__  # error trackers must not see a value

    @classmethod
    def leading(
        cls, tiers: Tiers, flights: Flights, flight: Flight, request: Request, former: Found, slot: Slot
    ) -> "Load":
        lock, flight.lock = flight.lock or tiers.store.lock(request.key), None
        outer = None if (frame := FRAME.get()) is None else frame.dependencies()
        load = flight.leader = cls(
            tiers, flights, flight, request, former, slot, lock, asyncio.get_running_loop(), outer
        )
        if flight.waiting_loads:
            slot.on_joined([*flight.waiting_loads])
        return load

    # While it is COMPETING.

    def ask_for_lock(self, mode: Mode) -> Awaitable[Denial | None]:
        former, request, tiers = self.former, self.request, self.tiers
        if former.entry is not None and mode is LOCK and former.hides_errors(tiers.clock.now()):
            mode = UNLESS_RESTING
        policy, seen = request.policy, None if former is UNSEEN else former.entry_id
        asking = self.lock.acquire(mode, seen, policy.lock_ttl, request.tags, policy.expects_late_tags)
        return tiers.delays.timed(asking) if tiers.delays.are_timed else asking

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
        tiers, request = self.tiers, self.request
        policy, key = request.policy, request.key
        tiers.odd_names.note_load(key, request.tags[len(policy.tags) :])
        self.cause, self.former_checksum = tiers.cause_of_load(
            request, self.former, self.lock.verdict is AWAY
        )
        policy.counters.load_causes[self.cause] += 1
        policy.misses.note_miss()
        if self.former is UNSEEN:
            self.flight.may_have_value = False
        self.run_from(tick(), monotonic(), policy.first_renewal)
        return self

    def run_from(self, began: int, started: float, until_renewal: float) -> None:
        self.state, self.began, self.started = RUNNING, began, started
        # An early renewal does no harm, and lets the loads of a second share one timer.
        self._alarm = self.tiers.alarms.set(
            self.loop, until_renewal, self, self._keep_alive, until_renewal / 2
        )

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
        tiers, outer = self.tiers, FRAME.get()
        if not self.has_run:
            self.has_run, self._position = True, tiers.store.data_position
        # If nobody waits for it, its sessions and writes say nothing about the loads around its caller.
        is_awaited = not (self.is_detached and self.is_answered)
        self._frame = Frame(self, outer if is_awaited else None, outer.bypassed if outer else ())
        if (start_span := tiers.tracing.start) is not None:
            size, name = len(self.batch_keys) or None, self.request.policy.name
            self._span = start_span(Subject(tiers.options.namespace, name, self.cause, size))
        self._entered = FRAME.set(self._frame)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._entered is not None
        try:
            leave(self._entered)
        except ValueError:
            return  # the coroutine is being closed by the garbage collector, in some other context
        if self._span is not None:
            self._span.leave(error)

    @property
    def dependencies(self) -> Dependencies:
        """Made on first use, as most loaders read nothing from the cache. From any thread."""
        if (read := self._dependencies) is None:
            tiers, has_tokens = self.tiers, self.lock.verdict in (CURRENT, OUTDATED)
            position = self._position if self.has_run else tiers.store.data_position
            began_at, size = self.started + tiers.clock.offset, len(self.batch_keys) or 1
            new = Dependencies(tiers, self.loop, has_tokens, position, began_at, size)
            with MUTEX:
                read = self._dependencies = self._dependencies or new
        return read

    def join_batch(self, batch_keys: Collection[str], slot: Slot, first: "Load") -> None:
        """One call of the loader is loading all these keys, in this one slot."""
        self.slot, self.batch_keys = slot, batch_keys
        if self.flight.waiting_loads:
            slot.on_joined([*self.flight.waiting_loads])
        self._dependencies, self.has_run = first.dependencies, True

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
            self.slot.give_back_early(self.started)
            self.flights.pass_on(self.flight, None)
        self._renew()
        longest = self._until_takeover() if self.flight.leader is self else math.inf
        pause = min(self.request.policy.renew_every, longest)
        self._alarm = self.tiers.alarms.set(self.loop, pause, self, self._keep_alive)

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
        self.dependencies.keep(self.request.key, self.former)

    def skip_dependencies(self) -> None:
        """What it will commit is not made of what the loader has read. Its caller's value is."""
        if self._frame is not None:
            self._frame.load = None
        if self.outer is not None and self._dependencies is not None:
            self.outer.absorb(self._dependencies)
        self._dependencies, self.has_run, self.is_answered = None, False, True

    # The ways to end it. The usual one is in commit.py.

    def conclude(self, is_absent: bool) -> Dependencies | None:
        """The loader has returned, and a commit follows. Gives what the value is built on, if anything."""
        self.stop(USED, "absent" if is_absent else "loaded" if self.has_run else "unshared")
        if is_absent:
            self.request.policy.counters.absent += 1
        return None if self._dependencies is None or self._dependencies.is_empty else self._dependencies

    async def fail(self, error: Exception, *, log: bool = True) -> Found | None:
        """Give the waiters the error or, under `stale_if_error`, the former value. Returns the latter."""
        tiers, request = self.tiers, self.request
        self.stop(WASTED if is_timeout(error) else OTHER, "error", error)
        request.policy.counters.count_error()
        try:
            if self._dependencies is not None and self._dependencies.is_private:  # and so may its error be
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

    def release_waiters(self, outcome: Outcome = LOAD_ALONE) -> None:
        """There is no result to share. By default every waiter loads for itself, at once."""
        self.stop(OTHER, "unshared")
        self.end(outcome)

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
                self.release_lock()

    def end(self, outcome: Outcome, *, rest: float = 0) -> None:
        """Release the lock, and tell the waiters."""
        self.state = ENDED
        self._on_caller_done()
        self.slot.give_back()
        self.release_lock(rest, type(outcome) is Failed and self.duration >= _SLOW_FAILURE)
        if self.flight.leader is self:
            self.flights.end((self.flight,), lambda _: outcome)

    def stop(self, ending: Ending, result: Result, error: Exception | None = None) -> None:
        """The loader runs no more."""
        if self.state is not RUNNING:
            return
        self.state, policy = CONCLUDING, self.request.policy
        duration = self.duration = monotonic() - self.started
        assert self._alarm is not None
        self._alarm.cancel(self)
        self.slot.give_back(ending, self.started)
        policy.counters.time_load(duration)
        if ending is WASTED or policy.slow_keys:
            self._note_duration(ending, result)
        if self._frame is not None:
            self._frame.load = None
        if self._span is not None:
            self._span.end(result, error)

    def release_lock(self, rest: float = 0, has_failed: bool = False) -> None:
        """Unless it was replaced. The load that it has replaced may also have ended the flight for it."""
        if self.flight.leader is self or self.flight.leader is None:
            self.lock.release(rest=rest, has_failed=has_failed)

    def _note_duration(self, ending: Ending, result: Result) -> None:
        """The next load of a key whose caller has given up runs in a task of its own."""
        slow_keys, key = self.request.policy.slow_keys, self.request.key
        if result == "cancelled" and self.duration >= SHORTEST_WASTE:
            slow_keys.put(key, self.duration)
        elif ending is USED and self.duration < slow_keys.get(key, 0):
            slow_keys.pop(key, None)

    def _on_caller_done(self) -> None:
        if self.has_run:
            self.answer_caller(None)
