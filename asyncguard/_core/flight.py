"""Single-flight: the callers in this process that want one key, and the one who leads them.

A flight has at most one leader, whose `Load` it is. The others wait for an `Outcome`:

    the leader has a value or an error   every waiter gets a copy of that
    the leader is cancelled              the newest waiter leads, under the same lock, and the rest wait on.
                                         With no waiter, the lock is released
    its load passes `takeover`           the same, but the new leader competes for a new lock

Only the present leader can end the flight or release its lock, so one that was replaced does no harm.
"""

import asyncio
import copy
import enum
import math
import threading
from collections.abc import Callable, Iterable, MutableMapping
from time import monotonic
from types import MemberDescriptorType, TracebackType
from typing import NamedTuple, Protocol, TypeAlias

from msgspec import Struct

from asyncguard._core.lifetimes import REST
from asyncguard._core.limits.slots import Slot
from asyncguard._core.policy import Policy
from asyncguard._core.request import Found, Request
from asyncguard._core.scheduling import Waiter
from asyncguard._core.store import Lock
from asyncguard._core.variants import Terms


class Shared(Struct, frozen=True):
    """The leader's answer. It was current at `found.since`, so it suits the calls that began before."""

    found: Found
    owner: Policy  # whose own object `found.value` is


class Failed(NamedTuple):
    error: Exception  # as it was before the leader's caller got it
    traceback: TracebackType | None


def copy_error(error: Exception) -> Exception:
    """An error for one more caller. Handlers change theirs, and aiohttp's can be sent only once.

    `copy.copy` would call `__init__`, which may take anything. An error whose state is out of reach, as
    in some extension modules, is given as it is.
    """
    cls = type(error)
    try:
        new = cls.__new__(cls, *error.args)
        for name in ("args", "__cause__", "__context__"):
            object.__setattr__(new, name, getattr(error, name))
        for name, value in vars(error).items():  # A handler may add to its headers or notes.
            vars(new)[name] = copy.copy(value) if isinstance(value, MutableMapping | list) else value
        for base in cls.__mro__:
            for name, member in vars(base).items():  # slots, and fields such as OSError's `errno`
                if type(member) is MemberDescriptorType and hasattr(error, name):
                    value = getattr(error, name)
                    if not hasattr(new, name) or getattr(new, name) != value:
                        member.__set__(new, value)
        return new if str(new) == str(error) else error
    except Exception:
        return error


class Next(enum.Enum):
    LEAD = enum.auto()
    LOOK_AGAIN = enum.auto()
    LOAD_ALONE = enum.auto()


LEAD, LOOK_AGAIN, LOAD_ALONE = Next
Outcome: TypeAlias = Shared | Failed | Next


class Leader(Protocol):
    """What a flight's waiters know of it: a `Load`, or the bundle that leads many flights."""

    slot: Slot
    loop: asyncio.AbstractEventLoop

    @property
    def is_committing(self) -> bool: ...

    def is_hopeless(self, key: str) -> bool:
        """Whether a new caller would wait in vain. From any thread."""


class Flight(Struct, eq=False):
    key: str
    terms: Terms
    began_at: float
    may_have_value: bool = False  # to serve meanwhile, so a new caller looks before it joins
    is_refresh: bool = False
    leader: Leader | None = None  # None between two leaders
    lock: Lock | None = None  # what the last leader has left to the next
    waiters: dict[Waiter[Outcome], None] | None = None
    waiting_loads: dict[Slot, None] | None = None  # the slots of the loads inside which its waiters wait

    def needs(self, loop: asyncio.AbstractEventLoop) -> bool:
        """Whether it may be unable to go on while that loop is blocked."""
        leader = self.leader
        return leader is None or leader.loop is loop


class Flights(dict[str, Flight]):
    """The flights that a new caller may join. Shared by all threads."""

    __slots__ = ("_mutex",)

    def __init__(self) -> None:
        self._mutex = threading.RLock()

    def is_first_load(self, key: str) -> bool:
        """Whether there is no more to find than a flight's value. One that is hopeless is retired first."""
        if (flight := self.get(key)) is None:
            return False
        if (leader := flight.leader) is not None:
            # A loads v1; B writes v2 and invalidates; C begins. C could not take v1, so it does not wait.
            if leader.is_hopeless(key):
                self.retire(flight)
                return False
            # The store has the value by now, and the loop that would hear so may be blocked by its caller.
            if leader.is_committing and leader.loop is not asyncio._get_running_loop():
                return False
        return not flight.may_have_value

    def has_other_variant(self, request: Request) -> bool:
        flight = self.get(request.key)
        return flight is not None and not flight.terms.is_like(request.terms)

    def start(self, request: Request, may_have_value: bool) -> Flight | None:
        """A new flight for the caller to lead, unless the key has one."""
        new = Flight(request.key, request.terms, monotonic(), may_have_value)
        return new if self.setdefault(request.key, new) is new else None

    def join(self, request: Request) -> tuple[Flight, Waiter[Outcome]] | None:
        """None if the flight has ended meanwhile in another thread, or loads another variant."""
        with self._mutex:
            if (flight := self.get(request.key)) is None or not flight.terms.is_like(request.terms):
                return None
            waiter: Waiter[Outcome] = Waiter()
            flight.waiters = flight.waiters or {}
            flight.waiters[waiter] = None
            return flight, waiter

    def lead_free(self, requests: list[Request], leader: Leader) -> dict[str, Flight]:
        """Start a flight for each key that has none."""
        now = monotonic()
        new = [Flight(each.key, each.terms, now, False, False, leader) for each in requests]
        return {flight.key: flight for flight in new if self.setdefault(flight.key, flight) is flight}

    def supersede(self, request: Request) -> Flight:
        """A refresh's flight, which new callers join in place of the present one."""
        with self._mutex:
            flight = self[request.key] = Flight(
                request.key, request.terms, monotonic(), True, is_refresh=True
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
        # for ever. So B is told, and may borrow A's. We write and then read, as does a new leader.
        if inside is not None:
            with self._mutex:
                flight.waiting_loads = flight.waiting_loads or {}
                flight.waiting_loads[inside] = None
        if (leader := flight.leader) is not None:
            leader.slot.on_joined(() if inside is None else (inside,))
        # A leader in another thread blocks its loop, so its own timer for `takeover` never fires.
        is_elsewhere = leader is not None and leader.loop is not waiter.future.get_loop()
        left, watch = until - monotonic(), math.inf
        if is_elsewhere and leader is not None:
            watch = REST if leader.is_committing else takeover + REST
        try:
            await waiter.wait(None if left == watch == math.inf else min(left, watch))
        except BaseException:
            # A is cancelled and makes B the leader; B is cancelled before it wakes; C must not wait on.
            if self._leave(flight, waiter) is LEAD:
                self.pass_on(flight, flight.lock)
            raise
        outcome = waiter.outcome or self._leave(flight, waiter)
        if outcome is None and watch < left:
            self.retire(flight)
            return LOOK_AGAIN
        return outcome

    def end(self, flights: Iterable[Flight], outcome_of: Callable[[str], Outcome]) -> None:
        """`outcome_of` is asked only about the keys that somebody waits for."""
        with self._mutex:
            for flight in flights:
                flight.leader = None
                if self.get(flight.key) is flight:
                    del self[flight.key]
                if waiters := flight.waiters:
                    flight.waiters, outcome = None, outcome_of(flight.key)
                    for waiter in waiters:
                        waiter.wake(outcome)

    def pass_on(self, flight: Flight, lock: Lock | None) -> None:
        """Make the newest waiter lead, as the oldest is about to time out too. It gets the lock."""
        with self._mutex:
            flight.leader, flight.lock = None, lock
            while flight.waiters:
                waiter, _ = flight.waiters.popitem()
                if waiter.is_waiting:
                    waiter.wake(LEAD)
                    return
            self.retire(flight)
        if lock is not None:
            lock.release()

    def _leave(self, flight: Flight, waiter: Waiter[Outcome]) -> Outcome | None:
        with self._mutex:
            if flight.waiters:
                flight.waiters.pop(waiter, None)
            return waiter.outcome
