"""Changes that Redis has not confirmed yet, and confirmed ones that a failover could lose."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from time import monotonic

from asyncguard._core.store import Change
from asyncguard._redis.client.pipeline import slot_of

MOST_CHANGES = 20_000
_RECENT = 60.0


@dataclass(eq=False, slots=True)
class Owed:
    """What is left to write of a change: the keys that `failed`, and after them the `rest`."""

    failed: frozenset[str] = frozenset()
    rest: frozenset[str] | None = None  # None is all of its keys
    # Set by the ledger. A lone server has the one slot 0.
    failed_slots: frozenset[int] = frozenset({0})
    slots: frozenset[int] = frozenset({0})

    def joined(self, other: "Owed") -> "Owed":
        if self.rest is None or other.rest is None:
            return Owed()
        return Owed(self.failed | other.failed, self.rest | other.rest)


class Ledger:
    """Shared by a process's links. None of them may read a slot that is `held`."""

    def __init__(self) -> None:
        self.queued: dict[Change, Owed] = {}
        self.held: Counter[int] = Counter()
        self._heard_at = monotonic()  # when every primary last answered
        self._is_one_away = False  # since then, while the others go on
        self._keys_of: Callable[[Change], frozenset[str]] | None = None
        self._recent: OrderedDict[Change, float] = OrderedDict()
        self._crowded_out: dict[Change, float] = {}
        self._lock = threading.Lock()

    def hold_slots(self, keys_of: Callable[[Change], frozenset[str]]) -> None:
        """Call it once the address is known to be a cluster's."""
        with self._lock:
            self._keys_of = keys_of
            for change in list(self.queued):
                self._put(change, Owed())

    def queue(self, changes: Iterable[Change]) -> None:
        self.owe({change: Owed() for change in changes})

    def owe(self, changes: Mapping[Change, Owed]) -> None:
        with self._lock:
            for change, owed in changes.items():
                if (former := self.queued.get(change)) is not None:
                    self._put(change, former.joined(owed))
                elif len(self.queued) < MOST_CHANGES:
                    self._put(change, owed)
                elif owed.rest == frozenset() and len(self.queued) < 2 * MOST_CHANGES:
                    # It lacks only its last stage, so no entry need go for it.
                    for family in change.families():
                        self._put(Change("tag", family), Owed())
                else:
                    self._put(change.widened(), Owed())

    def snapshot(self) -> dict[Change, Owed]:
        with self._lock:
            return dict(self.queued)

    def settle(self, snapshot: Mapping[Change, Owed], left: Mapping[Change, Owed | None]) -> None:
        with self._lock:
            for change, owed in left.items():
                # Queued again since the snapshot, it is a later write, which the replay did not cover.
                if self.queued.get(change) is snapshot[change]:
                    self._put(change, owed)

    def _put(self, change: Change, owed: Owed | None) -> None:
        former = self.queued.get(change)
        if owed is None:
            del self.queued[change]
        else:
            if self._keys_of is not None:
                owed.failed_slots = frozenset(map(slot_of, owed.failed))
                rest = self._keys_of(change) if owed.rest is None else owed.rest
                owed.slots = owed.failed_slots.union(map(slot_of, rest))
            self.held.update(owed.slots)  # before the former are let go, as readers take no lock
            self.queued[change] = owed
        for slot in former.slots if former else ():
            self.held[slot] -= 1
            if not self.held[slot]:
                del self.held[slot]

    def confirm(self, changes: Iterable[Change]) -> None:
        now, recent = monotonic(), self._recent
        with self._lock:
            for change in changes:
                recent[change] = now
                recent.move_to_end(change)
            while recent and (len(recent) > MOST_CHANGES or next(iter(recent.values())) <= now - _RECENT):
                oldest, when = recent.popitem(last=False)
                if when > (self._heard_at if self._is_one_away else now) - _RECENT:
                    self._crowded_out[oldest.widened()] = when

    def on_all_heard(self) -> None:
        self._heard_at, self._is_one_away = monotonic(), False

    def on_one_away(self) -> None:
        self._is_one_away = True

    def queue_again(self) -> None:
        """Another server has taken over, and may lack the last moments."""
        with self._lock:
            confirmed = (self._crowded_out | self._recent).items()
            changes = [change for change, when in confirmed if when > self._heard_at - _RECENT]
        self.queue(changes)
