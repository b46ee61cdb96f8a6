"""What the leader of a flight does until its load may begin: take a slot, and win the lock."""

from collections.abc import Callable
from time import monotonic

from msgspec.structs import replace

from asyncguard._core.flight import LOOK_AGAIN
from asyncguard._core.lifetimes import REST
from asyncguard._core.limits.waiting import NEVER, Deadlines, Waiting
from asyncguard._core.load import Load
from asyncguard._core.request import READ, UNSEEN, Found
from asyncguard._core.stats.records import FLEET, OTHER_VARIANT
from asyncguard._core.store import (
    CURRENT,
    LOCK,
    UNLOCKED,
    Changed,
    Denial,
    Held,
    Mode,
    Resting,
)

# If others' loads store nothing that we can use, as when the database fails, the fleet must not queue
# behind them. After this many, a leader loads without the lock.
_MOST_FRUITLESS_LOADS = 2
_MOST_USELESS_ENTRIES = 3
_PAST_EXPIRY = 0.002


async def win_lock(
    load: Load, mode: Mode, waiting: Waiting, deadlines: Deadlines | None, on_wait: Callable[[], None]
) -> Found | Load | None:
    """Gives the load once it has begun, or a value that makes it needless. None says to look again.

    With no `deadlines`, it does not wait for a lock that another process holds.
    """
    retries = None
    try:
        while True:
            # The slot comes first, or a queue in this process would hold up the whole fleet.
            if not load.slot.try_take():
                if load.request.purpose is READ and load.former.is_servable(load.tiers.clock.now()):
                    return load.serve(load.former)
                load.lock.release()  # which the last leader may have left to it
                on_wait()
                if not await load.slot.take(_limited(load, waiting, deadlines or NEVER).give_up_at):
                    break
            if (denial := await load.ask_for_lock(mode)) is None:
                return load.begin() if load.lock.verdict is CURRENT else load.begin_unless_loaded()
            retries = retries or _Retries(load, waiting, deadlines, on_wait)
            if type(step := await retries.after(denial)) is Found:
                return step
            if not isinstance(step, Mode):
                break
            mode = step
    except BaseException:
        load.abandon()
        raise
    load.abandon()
    return None if deadlines is None else await waiting.give_up(load.request, load.former, deadlines)


class _Retries:
    """A leader that has been denied the lock."""

    def __init__(
        self, load: Load, waiting: Waiting, deadlines: Deadlines | None, on_wait: Callable[[], None]
    ) -> None:
        self._load = load
        self._waiting = waiting
        self._deadlines = deadlines
        self._on_wait = on_wait
        self._mode = LOCK
        self._began = monotonic()
        self._holders: set[tuple[bytes, float]] = set()
        self._useless_entries = 0

    async def after(self, denial: Denial) -> Found | Mode | None:
        """The answer, or how to ask next. None if the caller leaves the flight."""
        load, tiers, request = self._load, self._load.tiers, self._load.request
        if type(denial) is Held:
            if load.former.is_servable(tiers.clock.now()):
                return load.serve(load.former, min(REST, denial.seconds_left))
            load.flight.may_have_value &= load.former is not UNSEEN
            if not await self._wait_for(denial):
                return None
        if type(denial) is Changed and denial.since:
            found = await tiers.prolonged(request.key, tiers.found_in(request, *denial))
        else:
            found = await tiers.look(request, in_memory=False)
        if found.source is OTHER_VARIANT and not request.is_aside:
            request.policy.variants.are_many = True
            load.end(LOOK_AGAIN)  # or the waiters would take turns at finding this out
            return None
        return self._after_look(found, denial)

    def _after_look(self, found: Found, denial: Denial) -> Found | Mode:
        load, now = self._load, self._load.tiers.clock.now()
        if load.request.purpose is READ and found.is_young(now):
            # What it finds after a wait is another process's load, not a hit.
            return load.serve(replace(found, source=FLEET) if self._holders else found)
        if type(denial) is Resting and found.hides_errors(now):
            return load.serve(found, REST / 4, has_failed=True)
        load.flight.may_have_value = found.hides_errors(now)
        load.former = found
        # Two releases each store an entry that lacks a tag of the other, and would look again without end.
        self._useless_entries += type(denial) is Changed
        return UNLOCKED if self._useless_entries > _MOST_USELESS_ENTRIES else self._mode

    async def _wait_for(self, held: Held) -> bool:
        """False if the caller waits no longer."""
        load = self._load
        self._on_wait()
        if self._deadlines is None:
            return False
        load.slot.give_back()
        # A lock that passes from one cancelled leader to the next counts as another load each `takeover`.
        self._holders.add((held.holder, (monotonic() - self._began) // load.request.policy.options.takeover))
        deadlines = _limited(load, self._waiting, self._deadlines)
        if (left := deadlines.first - monotonic()) <= 0 and deadlines.gives_up:
            return False
        if left <= 0 or len(self._holders) > _MOST_FRUITLESS_LOADS:
            self._mode = UNLOCKED
            return True
        load.slot.function.waiting_for_locks += 1
        try:
            await load.lock.wait(min(left, held.seconds_left) + _PAST_EXPIRY)
        finally:
            load.slot.function.waiting_for_locks -= 1
        return True


def _limited(load: Load, waiting: Waiting, deadlines: Deadlines) -> Deadlines:
    return waiting.for_flight(deadlines, load.request.policy, load.former, load.flight.began_at)
