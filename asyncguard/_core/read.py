"""The path of a call. It ends with either the answer that was `Found`, or a `Load` for the caller to run.

    look in memory and the store ---fresh, or rejected by the filter---> Found
      |
      |--- a caller here leads a flight for the key --> follow --> its value or error; or lead; or look again
      |
      '--- lead (see lead.py): take a slot, ask for the lock
             |--- another process holds it --> wait, look again --> Found, or ask again
             '--- it is ours --> Load

A caller that has a value to serve, however stale, never waits for another's load. It serves that value,
or it gets the `Load`, which its feature may run in the background. Any other wait lasts as long as the
caller's `Patience`; under `stale_if_error`, only until the load seems to hang.
"""

import asyncio
from collections.abc import Callable
from time import monotonic

from asyncguard._codec import Undecodable
from asyncguard._core.contest import FORCE, LOCK, UNLOCKED, Contest
from asyncguard._core.dependencies import Dependencies
from asyncguard._core.entry import Entry
from asyncguard._core.flight import Failed, Flight, Flights, Leader, Next, Outcome
from asyncguard._core.holder import innermost_slot
from asyncguard._core.jobs import Jobs
from asyncguard._core.lead import acquire, ignore, lead
from asyncguard._core.limits import Limit
from asyncguard._core.load import Load
from asyncguard._core.nesting import FRAME, refuse_recursion
from asyncguard._core.patience import ENDLESS, Patience
from asyncguard._core.policy import Policy
from asyncguard._core.request import NOTHING, READ, TURNED_AWAY, Found, Request
from asyncguard._core.stats import FILTER, FLIGHT, RIVAL
from asyncguard._core.store import REJECTED, Denied, Held, Lookups, Member, Reply
from asyncguard._core.tags import Tags
from asyncguard._core.tiers import Tiers
from asyncguard._core.transactions import TRANSACTIONS, unless_starving
from asyncguard._core.variants import Terms
from asyncguard._core.waiter import Waiter
from asyncguard._core.waiting import Waiting
from asyncguard._tokens import tick

_LEAD, _LOOK_AGAIN, _LOAD_ALONE = Next
_COLD = 4  # misses in a row


class Reader:
    """Reads keys from one set of tiers, with one flight to a key.

    After `alone_after` seconds of waiting for another's load, a caller gets a load of its own. Without
    `needs_slot`, the caller sees to `max_loads` itself.
    """

    def __init__(self, tiers: Tiers, jobs: Jobs, limit: Limit) -> None:
        self.tiers = tiers
        self.flights = Flights(tiers.store)
        self.jobs = jobs
        self.waiting = Waiting(tiers, limit)
        self._limit = limit

    async def get(
        self,
        policy: Policy,
        key: str,
        tags: Tags,
        member: Member | None,
        terms: Terms,
        alone_after: float | None = None,
        needs_slot: bool = True,
    ) -> Found | Load:
        """As `read`, and count the answer. A fresh entry in the store or a rejected id takes a fast path."""
        tiers, began = self.tiers, tick()
        policy.counters.reads.add()
        if key in self.flights or self.jobs.are_waiting or policy.rivalry.is_known or tiers.memory.get(key):
            request, found = Request(policy, key, tags, member, began, terms), None
        elif policy.misses.in_a_row >= _COLD and self._may_skip_the_look(policy, key, member):
            request, found = Request(policy, key, tags, member, began, terms), NOTHING
        else:
            lookups = tiers.store.lookups()
            reply = await lookups.one(key, tags, member)
            if reply is REJECTED and _is_turned_away(policy, key, tags, member):
                policy.counters.rejected.add()
                return TURNED_AWAY
            found = tiers.decoded(policy, terms, key, reply, lookups.since) if type(reply) is Entry else None
            if reply is None or policy.misses.in_a_row:
                policy.misses.note(reply is None)
            if found is not None and found.is_young(tiers.clock.now()):
                policy.counters.redis_hits.add()
                return found
            request = Request(policy, key, tags, member, began, terms)
            found = await self._first_look(request, found, reply, lookups)
        result = await self.read(request, found, self.waiting.patience(policy, alone_after), needs_slot)
        if type(result) is Found:
            policy.counters.count_answer(result.source, result.is_stale)
        return result

    def hit_blocking(
        self, loop: asyncio.AbstractEventLoop, policy: Policy, key: str, tags: Tags, terms: Terms
    ) -> Found | None:
        """The fast path of `get` for a thread whose calls run in `loop`. None if it takes `get`."""
        tiers, since = self.tiers, tick()
        if policy.misses.in_a_row or self.jobs.are_waiting or key in self.flights or tiers.memory.get(key):
            return None
        if (entry := tiers.store.look_blocking(loop, key, tags)) is None:
            return None
        found = tiers.decoded(policy, terms, key, entry, since)
        if found is None or not found.is_young(tiers.clock.now()):
            return None
        policy.counters.reads.add()
        policy.counters.redis_hits.add()
        return found

    def _may_skip_the_look(self, policy: Policy, key: str, member: Member | None) -> bool:
        """While a function only misses, ask for the lock at once: if there is an entry, that tells us too.

        Not if the caller would queue for a slot that a hit does not need, or if a filter or a copy may
        have the answer.
        """
        has_room = policy.limit.has_room and self._limit.has_room
        return has_room and member is None and not self.tiers.memory.get(key, even_unconfirmed=True)

    async def _first_look(
        self, request: Request, found: Found | None, reply: Reply, lookups: Lookups
    ) -> Found:
        if found is None:
            return self.tiers.found_in(request, reply, lookups)
        return await self.tiers.prolonged(request.key, found) if found.entry and found.entry.warm else found

    async def get_for(
        self,
        dependencies: Dependencies,
        request: Request,
        alone_after: float | None = None,
        needs_slot: bool = True,
    ) -> Found | Load:
        """As `get`, inside a load. What the caller loads itself, its own `Load` adds."""
        try:
            result = await self.get(
                request.policy,
                request.key,
                request.tags,
                request.member,
                request.terms,
                alone_after,
                needs_slot,
            )
        except BaseException:
            dependencies.add_failure()
            raise
        if type(result) is Found:
            dependencies.add_answer(self.tiers, request, result)
        return result

    async def read(
        self,
        request: Request,
        found: Found | None,
        patience: Patience,
        needs_slot: bool,
        on_wait: Callable[[], None] = ignore,
        may_starve: bool = True,
    ) -> Found | Load:
        """`found` saves the first look. Whoever passes the answer on to a user counts it.

        Calls `on_wait` before it waits for a slot or for another's load, and so never for a hit.
        """
        if may_starve and TRANSACTIONS.get():
            reading = self.read(request, found, patience, needs_slot, on_wait, may_starve=False)
            if result := await unless_starving(reading):
                return result
            found, patience, needs_slot = None, patience._replace(load_alone_at=0), False
        while (result := await self.attempt(request, found, patience, needs_slot, on_wait)) is None:
            found = None
        return result

    async def attempt(
        self,
        request: Request,
        found: Found | None,
        patience: Patience | None,
        needs_slot: bool,
        on_wait: Callable[[], None] = ignore,
    ) -> Found | Load | None:
        """One round of `read`. None says to look again or, with no `patience`, that it would have waited."""
        if self.jobs.are_waiting:
            self.jobs.start()
        is_loading, is_known = self.flights.is_first_load(request.key), found is not None
        if found is None and not request.policy.rivalry.is_known:
            # While the first load of a key runs there is nothing to find, so a crowd sends no reads.
            found = NOTHING if is_loading else await self.tiers.look(request)
        if (
            found is None
            or found.source is RIVAL
            or request.policy.rivalry.is_known
            or self.flights.is_rival(request)
        ):
            request, found = await self.place(request, found)
        if (
            found.source is FILTER
            and not is_known
            and _is_turned_away(request.policy, request.key, request.tags, request.member)
        ):
            return found
        now = self.tiers.clock.now()
        if (request.purpose is READ and found.is_young(now)) or found.is_resting(now):
            return found.as_answer(now)
        return await self._join(request, found, now, patience, needs_slot, on_wait)

    async def locate(self, request: Request) -> tuple[Request, Found]:
        """What a read would find, and the request for the place where it is or belongs."""
        found = await self.tiers.look(request)
        if found.source is RIVAL or request.policy.rivalry.is_known:
            return await self.place(request, found)
        return request, found

    async def place(self, request: Request, found: Found | None = None) -> tuple[Request, Found]:
        """Choose between the key and the place aside of it (see variants.py), and look there."""
        tiers, aside = self.tiers, request.aside()
        if (there := tiers.recall(aside)) is not None and there.is_young(tiers.clock.now()):
            return aside, there
        if found is None:
            found, there = await tiers.look_at_both(request, aside)
        elif found.entry is None and found.source is not FILTER:
            there = await tiers.look(aside)
        is_taken = found.source is RIVAL or self.flights.is_rival(request)
        if is_taken:
            request.policy.rivalry.note()
        if found.is_young(tiers.clock.now()) or found.source is FILTER:
            return request, found
        if is_taken or (found.entry is None and there is not None and there.entry is not None):
            return aside, there or NOTHING
        return request, found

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
        leader = self._leader(request, self.flights.supersede(request), needs_slot=True)
        try:
            await self.waiting.queue(request.policy, leader.slot)
            fence = await acquire(tiers, leader, request, former, FORCE)
        except BaseException:
            leader.resign()
            raise
        assert not isinstance(fence, Held | Denied)
        return Load(tiers, request, former, leader, fence)

    async def _join(
        self,
        request: Request,
        found: Found,
        now: float,
        patience: Patience | None,
        needs_slot: bool,
        on_wait: Callable[[], None],
    ) -> Found | Load | None:
        """Lead the key's flight, or follow it."""
        is_servable, hides_errors = found.is_servable(now), found.hides_errors(now)
        if not is_servable and FRAME.get() is not None:
            refuse_recursion(self.tiers, request)
        joined = self.flights.join(request, is_renewal=hides_errors, wait=bool(patience) and not is_servable)
        if joined is None:
            return found.as_answer(now) if is_servable else None
        flight, waiter = joined
        if patience is None:
            return await lead(
                self.tiers, self._leader(request, flight, needs_slot), request, found, Contest(None, LOCK)
            )

        limit = (
            patience if patience is ENDLESS else patience._replace(give_up_at=self.waiting.deadline(patience))
        )
        if hides_errors:
            # Once the flight seems to hang, all its callers take the stale value, new ones at once.
            hangs_at = flight.began_at + request.policy.limit.throttle.hang
            limit = patience._replace(give_up_at=min(patience.give_up_at, hangs_at))
        step = _LEAD if waiter is None else await self._follow(request, flight, waiter, limit, on_wait)
        if type(step) is Found:
            return step
        if step is _LOOK_AGAIN:
            return None
        if step is not None:
            flight, mode = (flight, LOCK) if step is _LEAD else (self.flights.alone(request), UNLOCKED)
            leader = self._leader(request, flight, needs_slot)
            if result := await lead(self.tiers, leader, request, found, Contest(limit, mode), on_wait):
                return result
        return await self.waiting.give_up(request, found, patience)

    async def lead_if_free(self, request: Request, flight: Flight) -> Found | Load | None:
        """The rest of an `attempt` with no patience, for a batch that has the flight of a missing key."""
        leader = self._leader(request, flight, needs_slot=False)
        return await lead(self.tiers, leader, request, NOTHING, Contest(None, LOCK))

    def _leader(self, request: Request, flight: Flight, needs_slot: bool) -> Leader:
        return Leader(self.flights, flight, self.waiting.slot(request.policy, needs_slot))

    async def _follow(
        self,
        request: Request,
        flight: Flight,
        waiter: Waiter[Outcome],
        patience: Patience,
        on_wait: Callable[[], None],
    ) -> Found | Next | None:
        """None if the caller gives up."""
        takeover = request.policy.options.takeover
        # A load that is not going to wait must not lend its place: it would run on beside the borrower.
        inside = innermost_slot() if patience.ends_at > monotonic() else None
        on_wait()
        request.policy.counters.waits_begun.add()
        try:
            outcome = await self.flights.follow(flight, waiter, patience.ends_at, takeover, inside)
        finally:
            request.policy.counters.waits_ended.add()
        if outcome is None:
            return None if patience.gives_up else _LOAD_ALONE
        return _take(request, outcome)


def _is_turned_away(policy: Policy, key: str, tags: Tags, member: Member | None) -> bool:
    """Whether an id that the filter has rejected ends here, or goes on to be audited."""
    return (
        policy.audit is not None and member is not None and not policy.audit.lets_through(key, tags, member)
    )


def _take(request: Request, outcome: Outcome) -> Found | Next:
    """What the leader's outcome means for one waiter."""
    if isinstance(outcome, Next):
        return outcome
    if isinstance(outcome, Failed):
        raise outcome.error.with_traceback(outcome.traceback)
    policy, found, owner = request.policy, outcome.found, outcome.owner
    assert found.entry is not None
    # A loads v1 and sends its commit; B writes v2 and invalidates; we begin, and join A's flight before
    # the commit's answer arrives. v1 was current for A, but is not for us.
    if (
        request.began > found.since
        or not request.has_tags_of(found.entry)
        or not request.terms.suits(found.entry)
    ):
        return _LOOK_AGAIN
    try:
        value = (
            found.value if owner is policy and not policy.copy else policy.decode(found.entry, request.key)
        )
    except Undecodable:
        return _LOAD_ALONE
    return Found(FLIGHT, found.entry, value, is_stale=found.is_stale, is_stored=found.is_stored)
