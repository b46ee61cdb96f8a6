"""How long a call waits for a slot or for another's load, and what it gets when that time is up."""

import math
from time import monotonic
from typing import NamedTuple

from asyncguard._core.context.nesting import FRAME, innermost_slot, patience_inside_batches
from asyncguard._core.lifetimes import REST
from asyncguard._core.limits.limit import Limit
from asyncguard._core.limits.slots import Slot
from asyncguard._core.policy import Policy
from asyncguard._core.request import Found, Request
from asyncguard._core.scheduling import TIMER_SLACK
from asyncguard._core.tiers import Tiers


class Overloaded(Exception):
    """A call has waited `max_wait` seconds in the queue, or for another caller's load."""


class Deadlines(NamedTuple):
    """When a call stops waiting, in monotonic time."""

    load_alone_at: float = math.inf  # it starts a load of its own
    give_up_at: float = math.inf  # it takes a stale value if it may, and is otherwise `Overloaded`
    is_counted: bool = True  # as shed. A batch counts itself, once for all its keys

    @property
    def first(self) -> float:
        return min(self.load_alone_at, self.give_up_at)

    @property
    def gives_up(self) -> bool:
        """Whether that comes first."""
        return self.give_up_at < self.load_alone_at


NEVER = Deadlines()


class Waiting:
    def __init__(self, tiers: Tiers, limit: Limit) -> None:
        self._tiers = tiers
        self.cache_limit = limit

    def slot(self, policy: Policy, is_needed: bool = True) -> Slot:
        return Slot.inside(innermost_slot(), policy.limit, self.cache_limit, is_needed)

    async def queue(self, policy: Policy, slot: Slot) -> None:
        """Take the slot, or raise `Overloaded`."""
        deadlines = self.deadlines(policy)
        while not await slot.take_unless_starving(self.overloaded_at(deadlines)):
            self._shed_if_late(policy, deadlines)

    def deadlines(self, policy: Policy, alone_after: float | None = None) -> Deadlines:
        if FRAME.get() is not None and (in_batches := patience_inside_batches(policy)) is not None:
            alone_after = in_batches if alone_after is None else min(alone_after, in_batches)
        if (max_wait := policy.options.max_wait) is None:
            max_wait = self._tiers.options.max_wait
        if alone_after is None and max_wait is None:
            return NEVER
        self._tiers.delays.are_timed |= max_wait is not None
        now = monotonic()
        alone_at, give_up_at = (math.inf if wait is None else now + wait for wait in (alone_after, max_wait))
        return Deadlines(alone_at, give_up_at)

    def overloaded_at(self, deadlines: Deadlines) -> float:
        """It recedes while the store is slow."""
        return deadlines.give_up_at + self._tiers.delays.allowance()

    def for_flight(self, deadlines: Deadlines, policy: Policy, found: Found, began_at: float) -> Deadlines:
        """Those of one wait in a flight that began then, by a caller who has found this."""
        if found.hides_errors(self._tiers.clock.now()):
            # Once the flight seems to hang, all its callers take the stale value, new ones at once.
            return deadlines._replace(
                give_up_at=min(deadlines.give_up_at, began_at + policy.limit.throttle.hang)
            )
        return (
            deadlines if deadlines is NEVER else deadlines._replace(give_up_at=self.overloaded_at(deadlines))
        )

    async def give_up(self, request: Request, found: Found, deadlines: Deadlines) -> Found | None:
        """After a wait that has run out: a stale value, `Overloaded`, or None to look again."""
        tiers = self._tiers
        if found.hides_errors(tiers.clock.now()) and (former := await tiers.stale_value(request)) is not None:
            assert former.entry is not None
            tiers.memory.rest(
                request.key, former.entry, min(tiers.clock.now() + REST, former.entry.error_until)
            )
            return former
        self._shed_if_late(request.policy, deadlines)
        return None

    def _shed_if_late(self, policy: Policy, deadlines: Deadlines) -> None:
        if monotonic() + TIMER_SLACK >= self.overloaded_at(deadlines):
            if deadlines.is_counted:
                policy.counters.count_shed()
            raise Overloaded(f"{policy.name} is overloaded: a call has waited for max_wait, and has no value")
