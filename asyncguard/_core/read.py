"""The path of a call. It ends with either the answer that was `Found`, or a `Load` for the caller to run.

    look in memory and the store ---fresh, or rejected by the filter---> Found
      |
      |--- a caller here leads a flight for the key --> follow --> its value or error; or lead; or look again
      |
      '--- lead (see lead.py): take a slot, and ask for the lock
             |--- it is ours --> Load
             |--- there is an entry after all --> Found, or ask again
             '--- another process holds it --> wait, look again --> Found, or ask again

Asking for the lock also tells what the store holds. So while a function often misses, its calls skip the
look in the store, and a miss waits for one trip. The calls of a crowd share their trips, and always look.

A caller that has a value to serve, however stale, never waits for another's load. It serves that value,
or it gets the `Load`, which its feature may run in the background. Any other wait lasts until the
caller's `Deadlines`; under `stale_if_error`, only until the load seems to hang.
"""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

from asyncguard._codec import Undecodable
from asyncguard._core.context.nesting import FRAME, enclosing_dependencies, innermost_slot, refuse_recursion
from asyncguard._core.context.transactions import TRANSACTIONS, unless_starving
from asyncguard._core.flight import (
    LEAD,
    LOAD_ALONE,
    LOOK_AGAIN,
    Failed,
    Flight,
    Flights,
    Next,
    Outcome,
    copy_error,
)
from asyncguard._core.jobs import Jobs
from asyncguard._core.lead import win_lock
from asyncguard._core.limits.limit import Limit
from asyncguard._core.limits.waiting import Deadlines, Waiting
from asyncguard._core.load import Load
from asyncguard._core.request import NOTHING, READ, UNSEEN, Found, Request
from asyncguard._core.stats.records import FILTER, FLIGHT, OTHER_VARIANT
from asyncguard._core.store import (
    FORCE,
    LOCK,
    UNLOCKED,
)
from asyncguard._core.tiers import Tiers


def _ignore() -> None:
    pass


class Reader:
    """Reads keys from one set of tiers, with one flight to a key.

    Without `needs_slot`, the caller sees to `max_loads` itself. `on_wait` is called before the caller waits
    for a slot or for another's load, and so never for a hit.
    """

    def __init__(self, tiers: Tiers, jobs: Jobs, limit: Limit) -> None:
        self.tiers = tiers
        self.flights = Flights()
        self.jobs = jobs
        self.waiting = Waiting(tiers, limit)

    async def get(
        self, request: Request, alone_after: float | None = None, needs_slot: bool = True
    ) -> Found | Load:
        """Look up, else load. Counts the answer, and the load around the caller depends on it.

        After `alone_after` seconds of waiting for another's load, the caller gets a load of its own.
        """
        tiers, policy = self.tiers, request.policy
        next(policy.counters.reads.counter)
        outer = None if FRAME.get() is None else enclosing_dependencies()
        try:
            if (found := self._look_here(request)) is None and not policy.variants.are_many:
                asked_at = monotonic()
                reply = await tiers.store.look(request.key, request.tags, request.member)
                found = tiers.found_in(request, reply, request.began, asked_at)
            if found is None or not (
                tiers.clock.now() < found.entry.renew_at
                if found.entry
                else found.source is FILTER and _is_turned_away(request)
            ):
                result = await self.read(
                    request, found, self.waiting.deadlines(policy, alone_after), needs_slot
                )
                if type(result) is not Found:
                    return result
                found = result
        except BaseException as error:
            if outer is not None:
                outer.add_failure()
            if type(error) is RuntimeError:
                require_asyncio()
            raise
        policy.counters.count_answer(found.source, found.is_stale)
        if outer is not None:
            outer.add_answer(tiers, request, found)
        return found

    def hit_blocking(self, loop: asyncio.AbstractEventLoop, request: Request) -> Found | None:
        """A hit in the store, read by a thread itself. None if it takes `get`, in the `loop` of its calls."""
        tiers, policy, key = self.tiers, request.policy, request.key
        if policy.misses.are_likely or self.jobs.are_waiting or key in self.flights or tiers.memory.get(key):
            return None
        asked_at = monotonic()
        if (entry := tiers.store.look_blocking(loop, key, request.tags)) is None:
            return None
        if not (found := tiers.found_in(request, entry, request.began, asked_at)).is_young(tiers.clock.now()):
            return None
        policy.counters.reads.add()
        policy.counters.redis_hits.add()
        if (outer := enclosing_dependencies()) is not None:
            outer.add(tiers, key, found)
        return found

    def read(
        self,
        request: Request,
        found: Found | None,
        deadlines: Deadlines,
        needs_slot: bool,
        on_wait: Callable[[], None] = _ignore,
    ) -> Awaitable[Found | Load]:
        """As `get`, but its caller counts the answer. `found` saves the first look."""
        reading: Any = self.attempt(request, found, deadlines, needs_slot, on_wait)
        return self._unless_starving(reading, request, deadlines) if TRANSACTIONS.get() else reading

    async def attempt(
        self,
        request: Request,
        found: Found | None,
        deadlines: Deadlines | None,
        needs_slot: bool,
        on_wait: Callable[[], None] = _ignore,
    ) -> Found | Load | None:
        """As `read`. With no `deadlines`, it gives None where it would have waited for another's load."""
        at_home = request
        while True:
            is_nothing = found is UNSEEN or found is NOTHING
            if (
                found is None
                or not is_nothing
                or request.key in self.flights
                or request.policy.variants.are_many
            ):
                request, found, is_answer = await self._look(at_home, found)
                if is_answer:
                    return found
            if FRAME.get() is not None and not found.is_servable(self.tiers.clock.now()):
                refuse_recursion(self.tiers, request)
            may_have_value = found.hides_errors(self.tiers.clock.now()) if found.entry else found is UNSEEN
            if (flight := self.flights.start(request, may_have_value)) is not None:
                load = self._lead(request, found, flight, needs_slot)
                result = await win_lock(load, LOCK, self.waiting, deadlines, on_wait)
            else:
                result = await self._follow(request, found, deadlines, needs_slot, on_wait)
            if result is not None or deadlines is None:
                return result
            request, found = at_home, None

    async def lead_if_free(self, request: Request, flight: Flight) -> Found | Load | None:
        """The rest of an `attempt` with no deadlines, for a batch that has the flight of a missing key."""
        return await win_lock(self._lead(request, NOTHING, flight, False), LOCK, self.waiting, None, _ignore)

    async def peek(self, request: Request) -> Found:
        """What is fresh, or nothing. The load around the caller depends on it either way."""
        tiers, counters = self.tiers, request.policy.counters
        next(counters.reads.counter)
        outer = None if FRAME.get() is None else enclosing_dependencies()
        try:
            request, found = await self.locate(request)
        except BaseException:
            if outer is not None:
                outer.add_failure()
            raise
        if found.entry is None or found.entry.fresh_until <= tiers.clock.now():
            if outer is not None:
                outer.add_absence(tiers, request, found)
            return NOTHING
        counters.count_answer(found.source, False)
        if outer is not None:
            outer.add_until_expiry(tiers, request.key, found)
        return found

    async def refresh(self, request: Request, needs_slot: bool = True) -> Load:
        """Void the loads under way and load the key, whatever it holds. Readers keep the former value.

        An earlier refresh stands until this one is stored. Otherwise, under a steady flow of refreshes,
        none would ever be.
        """
        tiers, key = self.tiers, request.key
        refuse_recursion(tiers, request)
        copy, earlier = tiers.memory.get(key), self.flights.get(key)
        former = NOTHING if copy is None else Found(entry_id=copy.entry.id)
        if earlier is None or not earlier.is_refresh:
            tiers.memory.void_loads(key)
        load = self._lead(request, former, self.flights.supersede(request), needs_slot)
        try:
            await self.waiting.queue(request.policy, load.slot)
            await load.ask_for_lock(FORCE)
        except BaseException:
            load.abandon()
            raise
        return load.begin()

    async def locate(self, request: Request, found: Found | None = None) -> tuple[Request, Found]:
        """What a read finds, and its request: for the key, or the place aside of it (see variants.py)."""
        tiers, variants = self.tiers, request.policy.variants
        if found is None and not variants.are_many:
            found = await tiers.look(request)
        is_taken = self.flights.has_other_variant(request)
        if found is not None and not (variants.are_many or is_taken or found.source is OTHER_VARIANT):
            return request, found
        return await tiers.look_aside(request, found, is_taken)

    def _look_here(self, request: Request) -> Found | None:
        """What this process knows of the key, or `UNSEEN` to skip the look. None to look in the store."""
        if self.jobs.are_waiting:
            self.jobs.start()
        key, policy, tiers = request.key, request.policy, self.tiers
        if policy.variants.are_many:
            return None
        if key in self.flights:
            # While the first load of a key runs there is nothing to find, so a crowd sends no reads.
            return NOTHING if self.flights.is_first_load(key) else tiers.recall(request)
        if key in tiers.memory.copies and tiers.may_recall(key):
            return tiers.recall(request)
        if not policy.misses.are_likely or request.member is not None or request.purpose is not READ:
            return None  # Only a look asks the filter, and what that rejects must not be locked.
        # Asking for the lock takes a slot, for which a hit must not queue. And it is twice a look's work,
        # which in a crowd costs more than the trip that it saves.
        has_room = policy.limit.has_room and self.waiting.cache_limit.has_room
        return UNSEEN if has_room and not tiers.store.is_crowded else None

    async def _look(self, request: Request, found: Found | None) -> tuple[Request, Found, bool]:
        """Also says whether what it has found answers the call."""
        is_new = found is None
        if (found := found or self._look_here(request)) is not None and found.entry and found.entry.warm:
            found = await self.tiers.prolonged(request.key, found)
        request, found = await self.locate(request, found)
        now = self.tiers.clock.now()
        if (request.purpose is READ and found.is_young(now)) or (
            found.is_resting(now) and found.hides_errors(now)
        ):
            return request, found.as_answer(now), True
        return request, found, is_new and found.source is FILTER and _is_turned_away(request)

    def _lead(self, request: Request, found: Found, flight: Flight, needs_slot: bool) -> Load:
        slot = self.waiting.slot(request.policy, needs_slot)
        try:
            return Load.leading(self.tiers, self.flights, flight, request, found, slot)
        except RuntimeError:
            self.flights.pass_on(flight, None)  # or later callers would wait for it for ever
            require_asyncio()
            raise

    async def _follow(
        self,
        request: Request,
        found: Found,
        deadlines: Deadlines | None,
        needs_slot: bool,
        on_wait: Callable[[], None],
    ) -> Found | Load | None:
        """Wait for the leader, or take its place. None says to look again."""
        if found.is_servable(now := self.tiers.clock.now()):
            return found.as_answer(now)
        if deadlines is None:
            return None
        if request.is_aside and self.flights.has_other_variant(request):  # There is nowhere else to go.
            load = self._lead(request, found, Flight(request.key, request.terms, monotonic()), needs_slot)
            return await win_lock(load, LOCK, self.waiting, deadlines, on_wait)
        if (joined := self.flights.join(request)) is None:
            return None
        (flight, waiter), policy = joined, request.policy
        limited = self.waiting.for_flight(deadlines, policy, found, flight.began_at)
        # A load that is not going to wait must not lend its place: it would run on beside the borrower.
        inside = innermost_slot() if limited.first > monotonic() else None
        on_wait()
        policy.counters.waits_begun.add()
        try:
            outcome = await self.flights.follow(
                flight, waiter, limited.first, policy.options.takeover, inside
            )
        finally:
            policy.counters.waits_ended.add()
        if outcome is None and limited.gives_up:
            return await self.waiting.give_up(request, found, deadlines)
        step = LOAD_ALONE if outcome is None else _take(request, outcome)
        if not isinstance(step, Next) or step is LOOK_AGAIN:
            return step if isinstance(step, Found) else None
        if step is LOAD_ALONE:  # in a flight that nobody else can join
            flight = Flight(request.key, request.terms, flight.began_at)
        load = self._lead(request, found, flight, needs_slot)
        return await win_lock(load, LOCK if step is LEAD else UNLOCKED, self.waiting, deadlines, on_wait)

    async def _unless_starving(
        self, reading: Awaitable[Found | Load], request: Request, deadlines: Deadlines
    ) -> Found | Load:
        """A caller whose connection the running loads are waiting for loads by itself, with no slot."""
        result = await unless_starving(reading) or await self.attempt(
            request, None, deadlines._replace(load_alone_at=0), needs_slot=False
        )
        assert result is not None
        return result


def require_asyncio() -> None:
    """A read asks only once it has met a `RuntimeError`, so that the others pay nothing."""
    if asyncio._get_running_loop() is None:
        raise RuntimeError(
            "asyncguard needs asyncio, and this coroutine is run by something else, such as trio. "
            "Use asyncio, or cache a plain function and call it in a worker thread"
        ) from None


def _is_turned_away(request: Request) -> bool:
    """Whether the call ends with the filter's rejection. Now and then one is audited."""
    if (audit := request.policy.audit) is None or request.member is None:
        return False
    return not audit.lets_through(request.key, request.tags, request.member)


def _take(request: Request, outcome: Outcome) -> Found | Next:
    """What the leader's outcome means for one waiter."""
    if isinstance(outcome, Next):
        return outcome
    if isinstance(outcome, Failed):
        raise copy_error(outcome.error).with_traceback(outcome.traceback)
    policy, found, entry = request.policy, outcome.found, outcome.found.entry
    assert entry is not None
    # A loads v1 and sends its commit; B writes v2 and invalidates; we begin, and join A's flight before
    # the commit's answer arrives. v1 was current for A, but is not for us.
    if request.began > found.since or not request.has_tags_of(entry) or not request.terms.suits(entry):
        return LOOK_AGAIN
    try:
        value = (
            found.value if outcome.owner is policy and not policy.copy else policy.decode(entry, request.key)
        )
    except Undecodable:
        return LOAD_ALONE
    return Found(FLIGHT, entry, value, is_stale=found.is_stale, is_stored=found.is_stored)
