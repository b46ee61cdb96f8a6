"""How long a leader competes for the lock before it loads without one.

If the holders' loads store nothing, as when the database fails, the fleet must not queue behind them.
"""

from time import monotonic

from msgspec import Struct
from msgspec.structs import replace

from asyncguard._core.clock import Clock
from asyncguard._core.flight import Leader
from asyncguard._core.patience import Patience
from asyncguard._core.request import Found
from asyncguard._core.stats import FLEET
from asyncguard._core.store import Denied, Held, Mode

_MOST_FRUITLESS_LOADS = 2
_MOST_USELESS_ENTRIES = 3
_PAST_EXPIRY = 0.002
LOCK, UNLESS_RESTING, UNLOCKED, FORCE = Mode


class Contest(Struct, eq=False):
    """With no `patience`, the leader does not wait for the lock at all."""

    patience: Patience | None
    _mode: Mode
    _holders: tuple[bytes, ...] = ()
    _useless_entries: int = 0

    def mode(self, found: Found, clock: Clock) -> Mode:
        may_rest = found.entry is not None and self._mode is LOCK and found.hides_errors(clock.now())
        return UNLESS_RESTING if may_rest else self._mode

    async def wait_for(self, held: Held, leader: Leader) -> bool:
        """False if the caller waits no longer."""
        if self.patience is None:
            return False
        leader.slot.give_back()
        if held.holder not in self._holders:
            self._holders += (held.holder,)
        left = self.patience.ends_at - monotonic()
        if left <= 0 and self.patience.gives_up:
            return False
        if left <= 0 or len(self._holders) > _MOST_FRUITLESS_LOADS:
            self._mode = UNLOCKED
            return True
        leader.slot.function.count_lock_wait(1)
        try:
            await leader.lock.wait(min(left, held.seconds_left) + _PAST_EXPIRY)
        finally:
            leader.slot.function.count_lock_wait(-1)
        return True

    def note(self, denied: Denied) -> None:
        # Two releases each store an entry that lacks a tag of the other, and would look again without end.
        self._useless_entries += denied is Denied.CHANGED
        if self._useless_entries > _MOST_USELESS_ENTRIES:
            self._mode = UNLOCKED

    def credit(self, found: Found) -> Found:
        """What the leader finds after a wait is another process's load, not a hit."""
        return replace(found, source=FLEET) if self._holders else found
