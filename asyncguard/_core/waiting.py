"""How long a call waits for a slot or for another's load, and what it gets when that time is up."""

from time import monotonic

from asyncguard._core.alarms import TIMER_SLACK
from asyncguard._core.holder import innermost_slot
from asyncguard._core.lifetimes import REST
from asyncguard._core.limits import Limit
from asyncguard._core.nesting import FRAME, patience_inside_batches
from asyncguard._core.patience import Overloaded, Patience
from asyncguard._core.policy import Policy
from asyncguard._core.request import Found, Request
from asyncguard._core.slots import Slot
from asyncguard._core.tiers import Tiers


class Waiting:
    def __init__(self, tiers: Tiers, limit: Limit) -> None:
        """`limit` is the cache's."""
        self._tiers = tiers
        self._limit = limit

    def slot(self, policy: Policy, is_needed: bool = True) -> Slot:
        if policy.options.max_wait is not None or self._tiers.options.max_wait is not None:
            self._tiers.delays.want()
        return Slot(policy.limit, self._limit, innermost_slot(), is_needed)

    async def queue(self, policy: Policy, slot: Slot) -> None:
        """Take the slot, or raise `Overloaded`."""
        patience = self.patience(policy)
        while not await slot.take_unless_starving(self.deadline(patience)):
            self._shed_if_late(policy, patience)

    def patience(self, policy: Policy, alone_after: float | None = None) -> Patience:
        if FRAME.get() is not None and (in_batches := patience_inside_batches(policy)) is not None:
            alone_after = in_batches if alone_after is None else min(alone_after, in_batches)
        return Patience.within(alone_after, self._max_wait(policy))

    def _max_wait(self, policy: Policy) -> float | None:
        return self._tiers.options.max_wait if policy.options.max_wait is None else policy.options.max_wait

    async def give_up(self, request: Request, found: Found, patience: Patience) -> Found | None:
        """After a wait that has run out: a stale value, `Overloaded`, or None to look again."""
        tiers = self._tiers
        if found.hides_errors(tiers.clock.now()) and (former := await tiers.stand_in(request)) is not None:
            assert former.entry is not None
            tiers.memory.rest(
                request.key, former.entry, min(tiers.clock.now() + REST, former.entry.error_until)
            )
            return former
        self._shed_if_late(request.policy, patience)
        return None

    def deadline(self, patience: Patience) -> float:
        """When the call is `Overloaded`. It recedes while the store is slow."""
        return patience.give_up_at + self._tiers.delays.allowance()

    def _shed_if_late(self, policy: Policy, patience: Patience) -> None:
        if monotonic() + TIMER_SLACK >= self.deadline(patience):
            if patience.is_counted:
                policy.counters.count_shed()
            raise Overloaded(f"{policy.name} is overloaded: a call has waited for max_wait, and has no value")
