"""Single-flight: the callers in this process that want one key, and the one who leads them.

A flight has one lock and at most one `Leader`. The others wait for an `Outcome`. A leader's turn ends
in one of three ways:

    finish       it has a value or an error: every waiter gets that, and the lock is released
    resign       it was cancelled: the newest waiter leads under the same lock, and the rest wait on.
                 With no waiter, the lock is released
    step_aside   its load has passed `takeover`: the newest waiter leads under a new lock

Only the present leader can end the flight or release its lock, so one that was replaced does no harm.
`give_way` ends no turn: it frees the lock, and closes the flight to new callers.
"""

import asyncio
import enum
import math
import threading
from collections.abc import Callable, Iterable
from time import monotonic
from types import TracebackType
from typing import NamedTuple, Protocol, TypeAlias

from msgspec import Struct, field

from asyncguard._core.lifetimes import REST
from asyncguard._core.null_store import NullLock
from asyncguard._core.policy import Policy
from asyncguard._core.request import Found, Request
from asyncguard._core.slots import Slot
from asyncguard._core.store import Lock, Store
from asyncguard._core.throttle import WASTED, Ending
from asyncguard._core.variants import Terms
from asyncguard._core.waiter import Waiter


class Shared(Struct, frozen=True):
    """The leader's answer. It was current at `found.since`, so it suits the calls that began before."""

    found: Found
    owner: Policy  # whose own object `found.value` is


class Failed(NamedTuple):
    error: Exception
    traceback: TracebackType | None


class Next(enum.Enum):
    LEAD = enum.auto()
    LOOK_AGAIN = enum.auto()
    LOAD_ALONE = enum.auto()


Outcome: TypeAlias = Shared | Failed | Next


_NO_LOCK_YET = NullLock()


class Head(Protocol):
    """What a flight's waiters know of its leader: a `Leader`, or the bundle that leads many flights."""

    slot: Slot
    loop: asyncio.AbstractEventLoop

    def is_hopeless(self, key: str) -> bool: ...


class Flight(Struct, eq=False):
    key: str
    terms: Terms
    lock: Lock
    is_renewal: bool = False  # there may be a value to serve meanwhile
    is_refresh: bool = False
    began_at: float = field(default_factory=lambda: monotonic())  # which a test may replace
    leader: Head | None = None  # None between two leaders
    waiters: dict[Waiter[Outcome], None] = field(default_factory=dict)
    # The slots of the loads inside which its waiters wait.
    waiting_loads: dict[Slot, None] = field(default_factory=dict)

    def use_lock(self, lock: Lock) -> None:
        """For one that a bundle has begun, and that now goes on alone."""
        self.lock = lock

    def needs(self, loop: asyncio.AbstractEventLoop) -> bool:
        """Whether it may be unable to go on while that loop is blocked."""
        leader = self.leader
        return leader is None or leader.loop is loop


class Flights(dict[str, Flight]):
    """The flights that a new caller may join. Shared by all threads."""

    __slots__ = ("_mutex", "_store")

    def __init__(self, store: Store) -> None:
        self._store = store
        self._mutex = threading.RLock()

    def is_first_load(self, key: str) -> bool:
        """Whether a flight is loading a key that had no value. One that is hopeless is retired first."""
        if (flight := self.get(key)) is None:
            return False
        # A loads v1; B writes v2 and invalidates; C begins. C could not take v1, so it does not wait for it.
        if (leader := flight.leader) is not None and leader.is_hopeless(key):
            self.retire(flight)
            return False
        return not flight.is_renewal

    def is_rival(self, request: Request) -> bool:
        """Whether a flight is loading another variant of the key."""
        flight = self.get(request.key)
        return flight is not None and not flight.terms.is_like(request.terms)

    def join(
        self, request: Request, *, is_renewal: bool, wait: bool
    ) -> tuple[Flight, Waiter[Outcome] | None] | None:
        """Give a new flight to lead, or the flight and a waiter; None if the caller will not wait for it."""
        key = request.key
        with self._mutex:
            if (flight := self.get(key)) is None:
                flight = self[key] = Flight(key, request.terms, self._store.lock(key), is_renewal)
                return flight, None
            if not wait:
                return None
            if not flight.terms.is_like(request.terms):  # Aside, there is nowhere else to go.
                return (self.alone(request), None) if request.is_aside else None
            waiter: Waiter[Outcome] = Waiter()
            flight.waiters[waiter] = None
            return flight, waiter

    def lead_free(self, requests: list[Request], head: Head) -> dict[str, Flight]:
        """Start a flight for each key that has none. `head` gives one its lock before it passes it on."""
        with self._mutex:
            new = {
                each.key: Flight(each.key, each.terms, _NO_LOCK_YET)
                for each in requests
                if each.key not in self
            }
            for flight in new.values():
                flight.leader = head
            self.update(new)
        return new

    def end_all(self, flights: Iterable[Flight], outcome_of: Callable[[str], Outcome]) -> None:
        """For flights whose locks are released already."""
        with self._mutex:
            for flight in flights:
                flight.leader = None
                if flight.waiters:
                    self._end(flight, outcome_of(flight.key))
                elif self.get(flight.key) is flight:
                    del self[flight.key]

    def alone(self, request: Request) -> Flight:
        """A flight that nobody else can join."""
        return Flight(request.key, request.terms, self._store.lock(request.key))

    def supersede(self, request: Request) -> Flight:
        """A flight that new callers join in place of the present one."""
        key = request.key
        with self._mutex:
            flight = self[key] = Flight(
                key, request.terms, self._store.lock(key), is_renewal=True, is_refresh=True
            )
            return flight

    def retire(self, flight: Flight) -> None:
        """Let nobody else join. Those who have joined stay."""
        with self._mutex:
            if self.get(flight.key) is flight:
                del self[flight.key]

    async def follow(
        self, flight: Flight, waiter: Waiter[Outcome], until: float, takeover: float, inside: Slot | None
    ) -> Outcome | None:
        """Wait for the leader. None if the monotonic time `until` comes first.

        `inside` is the slot of the load inside which the caller waits.
        """
        # A's load holds the last slot and joins B's flight, while B queues for a slot: both would wait
        # for ever. So B is told, and may borrow A's.
        with self._mutex:
            if inside is not None:
                flight.waiting_loads[inside] = None
            leader = flight.leader
        if leader is not None:
            leader.slot.on_joined(() if inside is None else (inside,))
        # A leader in another thread blocks its loop, so its own timer for `takeover` never fires.
        is_elsewhere = leader is not None and leader.loop is not waiter.future.get_loop()
        left, watch = until - monotonic(), takeover + REST if is_elsewhere else math.inf
        try:
            await waiter.wait(None if left == watch == math.inf else min(left, watch))
        except BaseException:
            # A is cancelled and makes B the leader; B is cancelled before it wakes; C must not wait on.
            if self._leave(flight, waiter) is Next.LEAD:
                self.pass_on(flight, waiter.future.get_loop())
            raise
        outcome = waiter.outcome or self._leave(flight, waiter)
        if outcome is None and watch < left:
            self.retire(flight)
            return Next.LOOK_AGAIN
        return outcome

    def _leave(self, flight: Flight, waiter: Waiter[Outcome]) -> Outcome | None:
        with self._mutex:
            flight.waiters.pop(waiter, None)
            return waiter.outcome

    def _end(self, flight: Flight, outcome: Outcome) -> None:
        self.retire(flight)
        if flight.waiters:  # to which nobody can add any more
            with self._mutex:
                for waiter in flight.waiters:
                    waiter.wake(outcome)
                flight.waiters.clear()

    def pass_on(self, flight: Flight, loop: asyncio.AbstractEventLoop) -> None:
        """Make the newest waiter lead, as the oldest is about to time out too."""
        with self._mutex:
            flight.leader = None
            while flight.waiters:
                waiter, _ = flight.waiters.popitem()
                if waiter.is_waiting:
                    waiter.wake(Next.LEAD)
                    return
            self.retire(flight)
        flight.lock.release(loop)


class Leader:
    """One caller's turn at the head of a flight."""

    __slots__ = ("_flight", "_flights", "_is_outdated", "lock", "loop", "slot")

    def __init__(self, flights: Flights, flight: Flight, slot: Slot) -> None:
        self._flights = flights
        self._flight = flight
        self._is_outdated: Callable[[], bool] | None = None
        self.lock = flight.lock
        self.slot = slot
        self.loop = asyncio.get_running_loop()
        with flights._mutex:
            flight.leader = self
            waiting_loads = [*flight.waiting_loads] if flight.waiting_loads else None
        if waiting_loads:
            slot.on_joined(waiting_loads)

    @property
    def is_leading(self) -> bool:
        return self._flight.leader is self

    def on_loading(self, is_outdated: Callable[[], bool]) -> None:
        """Its loader begins. From any thread, `is_outdated` tells if that load has been invalidated."""
        self._is_outdated = is_outdated

    def on_loaded(self, ending: Ending, started: float) -> None:
        self._is_outdated = None
        self.slot.give_back(ending, started)

    def adopt(self, slot: Slot) -> None:
        """Hold the slot of a whole batch."""
        self.slot = slot
        if self._flight.waiting_loads:
            slot.on_joined([*self._flight.waiting_loads])

    def is_hopeless(self, key: str) -> bool:
        """Whether a new caller would wait in vain. From any thread."""
        is_outdated = self._is_outdated
        return (is_outdated is not None and is_outdated()) or not self.loop.is_running()

    def finish(self, outcome: Outcome, *, rest: bool = False, even_if_replaced: bool = False) -> None:
        self.slot.give_back()
        if self._flight.leader is self:
            self.lock.release(self.loop, rest=rest)
            self._flight.leader = None
        elif not even_if_replaced:
            return
        self._flights._end(self._flight, outcome)

    def resign(self) -> None:
        """Does nothing once its turn has ended."""
        self.slot.give_back()
        if self._flight.leader is self:
            self._flights.pass_on(self._flight, self.loop)

    def step_aside(self, started: float) -> None:
        """Its lock expires about now, and its successor competes for a new one like any other process."""
        self.slot.give_back(WASTED, started)
        self._flight.lock = self._flights._store.lock(self._flight.key)
        self.resign()

    def give_way(self) -> None:
        """Its value will not be stored, so no new caller and no other process should wait for it."""
        self._flights.retire(self._flight)
        if self.is_leading:
            self.lock.release(self.loop)
