"""The path of a call. It ends with either the answer that was `Found`, or a `Load` for the caller to run.

    look in memory and the store ---fresh, or rejected by the filter---> Found
      |
      |--- a caller here leads a flight for the key --> follow --> its value or error; or lead; or look again
      |
      '--- lead: take a slot, and ask for the lock
             |--- it is ours --> Load
             |--- there is an entry after all --> Found, or ask again
             '--- another process holds it --> wait, look again --> Found, or ask again

Asking for the lock also tells what the store holds. So while a function often misses, its calls skip the
look in the store, and a miss waits for one trip.

A caller that has a value to serve, however stale, never waits for another's load. It serves that value,
or it gets the `Load`, which its feature may run in the background. Any other wait lasts until the
caller's `Deadlines`; under `stale_if_error`, only until the load seems to hang.
"""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import cast

from msgspec.structs import replace

from asyncguard._codec import Undecodable
from asyncguard._core.context.nesting import FRAME, enclosing_dependencies, innermost_slot, refuse_recursion
from asyncguard._core.context.transactions import TRANSACTIONS, unless_starving
from asyncguard._core.flight import LEAD, LOAD_ALONE, LOOK_AGAIN, Failed, Flight, Flights, Next, Outcome
from asyncguard._core.jobs import Jobs
from asyncguard._core.lifetimes import REST
from asyncguard._core.limits.limit import Limit
from asyncguard._core.limits.waiting import NEVER, Deadlines, Waiting
from asyncguard._core.load import Load
from asyncguard._core.request import NOTHING, READ, Found, Request
from asyncguard._core.scheduling import Waiter
from asyncguard._core.stats.records import FILTER, FLEET, FLIGHT, OTHER_VARIANT, STORE
from asyncguard._core.store import (
    CURRENT,
    FORCE,
    LOCK,
    UNLESS_RESTING,
    UNLOCKED,
    Changed,
    Denial,
    Held,
    Mode,
    Resting,
)
from asyncguard._core.tiers import Tiers

# If others' loads store nothing that we can use, as when the database fails, the fleet must not queue
# behind them. After this many, a leader loads without the lock.
_MOST_FRUITLESS_LOADS = 2
_MOST_USELESS_ENTRIES = 3
_PAST_EXPIRY = 0.002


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
                reply = await tiers.store.look(request.key, request.tags, request.member)
                found = tiers.found_in(request, reply, request.began)
            if (
                found is None
                or found is NOTHING
                or not (found.is_young(tiers.clock.now()) or _is_turned_away(request, found))
            ):
                result = await self.read(
                    request, found, self.waiting.deadlines(policy, alone_after), needs_slot
                )
                if type(result) is not Found:
                    return result
                found = result
        except BaseException:
            if outer is not None:
                outer.add_failure()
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
        if (entry := tiers.store.look_blocking(loop, key, request.tags)) is None:
            return None
        if not (found := tiers.found_in(request, entry, request.began)).is_young(tiers.clock.now()):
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
        reading = cast(
            "Awaitable[Found | Load]", self.attempt(request, found, deadlines, needs_slot, on_wait)
        )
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
            if found is not NOTHING or request.policy.variants.are_many or request.key in self.flights:
                request, found, is_answer = await self._look(at_home, found)
                if is_answer:
                    return found
            joined = self._join(request, found, deadlines)
            if type(joined) is not tuple:
                result: Found | Load | None = cast("Found | None", joined)
            elif joined[1] is None:
                result = await self._lead(request, found, joined[0], LOCK, deadlines, needs_slot, on_wait)
            else:
                assert deadlines is not None
                result = await self._follow(
                    request, found, joined[0], joined[1], deadlines, needs_slot, on_wait
                )
            if result is not None or deadlines is None:
                return result
            request, found = at_home, None

    async def lead_if_free(self, request: Request, flight: Flight) -> Found | Load | None:
        """The rest of an `attempt` with no deadlines, for a batch that has the flight of a missing key."""
        return await self._lead(request, NOTHING, flight, LOCK, None, False, _ignore)

    async def refresh(self, request: Request) -> Load:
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
        slot = self.waiting.slot(request.policy)
        load = Load.leading(tiers, self.flights, self.flights.supersede(request), request, former, slot)
        try:
            await self.waiting.queue(request.policy, slot)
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
        """What this process knows of the key. None if the store has to be asked."""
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
        # The caller must not queue for a slot that a hit does not need, or lock what a filter would reject.
        if policy.misses.are_likely and request.member is None and request.purpose is READ:
            return NOTHING if policy.limit.has_room and self.waiting.cache_limit.has_room else None
        return None

    async def _look(self, request: Request, found: Found | None) -> tuple[Request, Found, bool]:
        """Also says whether what it has found answers the call."""
        is_new = found is None
        if (found := found or self._look_here(request)) is not None and found.entry and found.entry.warm:
            found = await self.tiers.prolonged(request.key, found)
        request, found = await self.locate(request, found)
        now = self.tiers.clock.now()
        if (request.purpose is READ and found.is_young(now)) or found.is_resting(now):
            return request, found.as_answer(now), True
        return request, found, is_new and _is_turned_away(request, found)

    def _join(
        self, request: Request, found: Found, deadlines: Deadlines | None
    ) -> tuple[Flight, Waiter[Outcome] | None] | Found | None:
        """The flight to lead or to follow. A caller that will not follow gets its stale value, if any."""
        is_servable = is_renewal = False
        if found.entry is not None:
            now = self.tiers.clock.now()
            is_servable, is_renewal = found.is_servable(now), found.hides_errors(now)
        if not is_servable and FRAME.get() is not None:
            refuse_recursion(self.tiers, request)
        joined = self.flights.join(request, is_renewal, deadlines is not None and not is_servable)
        return joined or (found.as_answer(now) if is_servable else None)

    async def _lead(
        self,
        request: Request,
        found: Found,
        flight: Flight,
        mode: Mode,
        deadlines: Deadlines | None,
        needs_slot: bool,
        on_wait: Callable[[], None],
    ) -> Found | Load | None:
        """Win the lock, or find the value that its holder has stored. None says to look again."""
        tiers, slot = self.tiers, self.waiting.slot(request.policy, needs_slot)
        denials: list[Denial] = []
        load = Load.leading(tiers, self.flights, flight, request, found, slot)
        try:
            # The slot comes first, or a queue in this process would hold up the whole fleet.
            while slot.try_take() or await self._queue(load, deadlines, on_wait):
                may_rest = mode is LOCK and flight.is_renewal and load.former.hides_errors(tiers.clock.now())
                if (denial := await load.ask_for_lock(UNLESS_RESTING if may_rest else mode)) is None:
                    return load.begin() if load.lock.verdict is CURRENT else load.begin_unless_loaded()
                denials.append(denial)
                result = await self._after_denial(load, denials, deadlines, on_wait)
                if not isinstance(result, Mode):
                    break
                mode = result
            else:
                result = None
                if request.purpose is READ and load.former.is_servable(tiers.clock.now()):
                    return load.serve(load.former)
        except BaseException:
            load.abandon()
            raise
        load.abandon()
        if result is None and deadlines is not None:
            return await self.waiting.give_up(request, load.former, deadlines)
        return result

    async def _queue(self, load: Load, deadlines: Deadlines | None, on_wait: Callable[[], None]) -> bool:
        """For a slot. False if the caller has a stale value to serve instead, or its time is up."""
        if load.request.purpose is READ and load.former.is_servable(self.tiers.clock.now()):
            return False
        on_wait()
        return await load.slot.take(
            self._limited(deadlines or NEVER, load.request, load.former, load.flight).give_up_at
        )

    async def _after_denial(
        self, load: Load, denials: list[Denial], deadlines: Deadlines | None, on_wait: Callable[[], None]
    ) -> Found | Mode | None:
        """The answer, or how to ask for the lock next. None if the caller leaves the flight."""
        tiers, request, denial, mode = self.tiers, load.request, denials[-1], LOCK
        if type(denial) is Held:
            if load.former.is_servable(tiers.clock.now()):
                return load.serve(load.former, min(REST, denial.seconds_left))
            on_wait()
            if deadlines is None or (waited := await self._wait_for_lock(load, denials, deadlines)) is None:
                return None
            mode = waited
        if type(denial) is Changed and denial.since:
            found = await tiers.prolonged(request.key, tiers.found_in(request, denial.reply, denial.since))
        else:
            found = await tiers.look(request, in_memory=False)
        if found.source is OTHER_VARIANT and not request.is_aside:
            request.policy.variants.are_many = True
            load.end(LOOK_AGAIN)  # or the waiters would take turns at finding this out
            return None
        return self._after_look(load, found, denials) or mode

    def _after_look(self, load: Load, found: Found, denials: list[Denial]) -> Found | Mode | None:
        now, kinds = self.tiers.clock.now(), [type(denial) for denial in denials]
        if load.request.purpose is READ and found.is_young(now):
            # What it finds after a wait is another process's load, not a hit.
            return load.serve(replace(found, source=FLEET) if Held in kinds else found)
        if found.hides_errors(now):
            if kinds[-1] is Resting:
                return load.serve(found, REST / 4, has_failed=True)
            self.flights.turn_into_renewal(load.flight)
        load.former = found
        # Two releases each store an entry that lacks a tag of the other, and would look again without end.
        return UNLOCKED if kinds.count(Changed) > _MOST_USELESS_ENTRIES else None

    async def _wait_for_lock(self, load: Load, denials: list[Denial], deadlines: Deadlines) -> Mode | None:
        """Gives how to ask next, or None if the caller gives up."""
        holders = [denial for denial in denials if type(denial) is Held]
        load.slot.give_back()
        deadlines = self._limited(deadlines, load.request, load.former, load.flight)
        left = deadlines.first - monotonic()
        if left <= 0 and deadlines.gives_up:
            return None
        if left <= 0 or len({held.holder for held in holders}) > _MOST_FRUITLESS_LOADS:
            return UNLOCKED
        load.slot.function.waiting_for_locks += 1
        try:
            await load.lock.wait(min(left, holders[-1].seconds_left) + _PAST_EXPIRY)
        finally:
            load.slot.function.waiting_for_locks -= 1
        return LOCK

    async def _follow(
        self,
        request: Request,
        found: Found,
        flight: Flight,
        waiter: Waiter[Outcome],
        deadlines: Deadlines,
        needs_slot: bool,
        on_wait: Callable[[], None],
    ) -> Found | Load | None:
        """Wait for the leader, or take its place. None says to look again."""
        policy, limited = request.policy, self._limited(deadlines, request, found, flight)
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
        return await self._lead(
            request, found, flight, LOCK if step is LEAD else UNLOCKED, deadlines, needs_slot, on_wait
        )

    def _limited(self, deadlines: Deadlines, request: Request, found: Found, flight: Flight) -> Deadlines:
        """Those of one wait."""
        if found.hides_errors(self.tiers.clock.now()):
            # Once the flight seems to hang, all its callers take the stale value, new ones at once.
            hangs_at = flight.began_at + request.policy.limit.throttle.hang
            return deadlines._replace(give_up_at=min(deadlines.give_up_at, hangs_at))
        return (
            deadlines
            if deadlines is NEVER
            else deadlines._replace(give_up_at=self.waiting.overloaded_at(deadlines))
        )

    async def _unless_starving(
        self, reading: Awaitable[Found | Load], request: Request, deadlines: Deadlines
    ) -> Found | Load:
        """A caller whose connection the running loads are waiting for loads by itself, with no slot."""
        result = await unless_starving(reading) or await self.attempt(
            request, None, deadlines._replace(load_alone_at=0), needs_slot=False
        )
        assert result is not None
        return result


def _is_turned_away(request: Request, found: Found) -> bool:
    """Whether the filter has rejected the id, and the call ends here. Now and then one is audited."""
    if found.source is not FILTER or (audit := request.policy.audit) is None or request.member is None:
        return False
    return not audit.lets_through(request.key, request.tags, request.member)


def _take(request: Request, outcome: Outcome) -> Found | Next:
    """What the leader's outcome means for one waiter."""
    if isinstance(outcome, Next):
        return outcome
    if isinstance(outcome, Failed):
        raise outcome.error.with_traceback(outcome.traceback)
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
    source = STORE if found.source is STORE else FLIGHT  # The leader may only have looked.
    return Found(source, entry, value, is_stale=found.is_stale, is_stored=found.is_stored)
