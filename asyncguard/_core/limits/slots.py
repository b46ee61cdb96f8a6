"""A load's place under its function's limit and its cache's. Shared by all threads and event loops.

A slot takes both places at once or neither, so nobody holds one while it queues for the other.

A load inside another load queues like any other, while its parent holds a place and waits. That can
deadlock only where limits wait for each other in a circle: a function that calls itself, directly or
through others, and always the cache's limit, under which parent and child both fall. So in a circle a
load may borrow the place of a load that is waiting for it. Each lends to one borrower at a time.
"""

import math
import threading
from collections.abc import Iterable
from time import monotonic
from typing import Any

from msgspec import Struct

from asyncguard._core.context.transactions import TRANSACTIONS, unless_starving
from asyncguard._core.limits.limit import FunctionLimit, Limit
from asyncguard._core.limits.throttle import OTHER, Ending
from asyncguard._core.scheduling import Waiter
from asyncguard._threads import at_fork

_RECHECK = 1.0


class _Queues:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.mutex = threading.RLock()
        # Each function that has a queue, with its cache's limit. They take turns.
        self.functions: dict[FunctionLimit[Slot], Limit] = {}
        self.idle_lenders: dict[Slot, None] = {}  # whose borrowers wait for room in their own function

    def admit(self) -> None:
        """Start all that can start."""
        for lender in list(self.idle_lenders):
            lender._lend()
        while ready := [f for f, cache in self.functions.items() if f.has_room and cache.has_room]:
            self.functions[ready[0]] = self.functions.pop(ready[0])
            ready[0].next_in_line(monotonic())._start_and_wake()


_QUEUES = _Queues()
at_fork(after_in_child=_QUEUES.reset)


def resize(limit: Limit, size: int | None) -> None:
    with _QUEUES.mutex:
        limit.resize(math.inf if size is None else size)
        _QUEUES.admit()


class Slot(Struct, eq=False):
    function: "FunctionLimit[Slot]"
    _cache: Limit
    _parent: "Slot | None"  # that of the load inside which this one is asked for
    _is_needed: bool  # if not, it counts as taken, and occupies nothing
    _waiting_loads: "tuple[Slot, ...]" = ()
    _is_held: bool = False
    _is_overdue: bool = False  # its load runs on without it
    _places: Iterable[Limit] = ()  # its own, not those borrowed
    _lender: "Slot | None" = None
    _borrower: "Slot | None" = None
    _waiter: Waiter[bool] | None = None  # while it queues
    _offers: "list[Slot] | tuple[()]" = ()  # the lenders at which it queues too
    _borrowers: "dict[FunctionLimit[Any], dict[Slot, None]] | None" = None  # that queue for its place

    @classmethod
    def inside(
        cls, parent: "Slot | None", function: "FunctionLimit[Slot]", cache: Limit, is_needed: bool
    ) -> "Slot":
        if parent is None:
            return cls(function, cache, None, is_needed)
        slot = cls(function, cache, parent, is_needed, (parent,))
        with _QUEUES.mutex:
            slot._lenders()
        return slot

    def is_inside(self, other: "Slot") -> bool:
        slot = self._parent
        while slot is not None and slot is not other:
            slot = slot._parent
        return slot is not None

    def try_take(self) -> bool:
        if self._is_held or not self._is_needed:
            return True
        with _QUEUES.mutex:
            return self._start()

    async def take(self, until: float = math.inf) -> bool:
        """False if it is still in the queue at the monotonic time `until`."""
        if self.try_take():
            return True
        queued_at, starts = monotonic(), None
        try:
            while waiter := self._queue(until, starts):
                # A circle may close after we have queued, so a load that others wait for checks again.
                left = until - monotonic()
                is_recheck = bool(self._waiting_loads) and left > _RECHECK
                starts = self.function.starts
                await waiter.wait(_RECHECK if is_recheck else None if left == math.inf else left)
                if waiter.outcome is not None:
                    starts = None
                elif not is_recheck:
                    until = -math.inf
        except BaseException:
            self._give_up(queued_at)
            raise
        if not self._is_held:
            self._give_up(queued_at)
        return self._is_held

    async def take_unless_starving(self, until: float) -> bool:
        """A caller whose connection the running loads are waiting for goes on without a place."""
        is_taken = await (unless_starving(self.take(until)) if TRANSACTIONS.get() else self.take(until))
        self._is_needed &= is_taken is not None
        return is_taken is not False

    def on_joined(self, waiting_loads: Iterable["Slot"]) -> None:
        """Another caller now waits for this slot's load, perhaps inside loads of its own. From any thread."""
        with _QUEUES.mutex:
            self.function.move_forward(self)
            if new := [slot for slot in waiting_loads if slot not in self._waiting_loads]:
                self._waiting_loads = (*(slot for slot in self._waiting_loads if slot._holder()), *new)
                self._lenders()
                if self._waiter is not None:
                    self._waiter.wake(False)

    def give_back(self, ending: Ending = OTHER, started: float = 0) -> None:
        """With how its load has ended, and when that started."""
        if not self._is_held and not self._is_overdue:
            return
        with _QUEUES.mutex:
            # A child may outlive its parent. The place is then freed with the child's.
            slot: Slot | None = self if self._is_held else None
            self._is_held = self._is_overdue = False
            if ending is not OTHER:
                self.function.on_load_ended(ending, started, monotonic())
            while slot is not None and not slot._is_held and slot._borrower is None:
                slot = slot._vacate()
            if slot is not None and slot._borrowers:
                slot._lend()
            if _QUEUES.functions:
                _QUEUES.admit()

    def give_back_early(self, started: float) -> None:
        """Its load runs on, and only the end of that will tell whether it was wasted."""
        if self._is_held:
            with _QUEUES.mutex:
                self.function.on_load_overdue(started, monotonic())
            self.give_back()
            self._is_overdue = True

    # All below runs under the mutex.

    def _start(self, is_stuck: bool = False) -> bool:
        function, cache = self.function, self._cache
        if self._waiting_loads:
            for lender in self._lenders():
                if lender._borrower is None and self._borrow(lender, is_stuck):
                    return True
        if function.running >= function.size or cache.running >= cache.size:
            return False
        self._hold((function, cache))
        return True

    def _borrow(self, lender: "Slot", is_stuck: bool) -> bool:
        """Its function's place is borrowed only if it is full, its cache's whenever it can be."""
        function, cache = self.function, self._cache
        own: list[Limit] = []
        if function.has_room:
            own.append(function)
        elif not is_stuck and lender.function not in function.downstream():
            return False
        if not self._shares_cache_limit_with(lender):
            if own or not cache.has_room:  # there is nothing to borrow, or not enough
                return False
            own.append(cache)
        self._lender, lender._borrower = lender, self
        self._hold(own)
        return True

    def _shares_cache_limit_with(self, lender: "Slot") -> bool:
        return self._cache.size < math.inf and lender._cache in self._cache.downstream()

    def _hold(self, places: Iterable[Limit]) -> None:
        self._is_held, self._places = True, places
        self.function.starts += 1
        for limit in places:
            limit.running += 1

    def _vacate(self) -> "Slot | None":
        """Gives the lender, whose place is its own again."""
        for limit in self._places:
            limit.running -= 1
        lender, self._lender, self._places = self._lender, None, ()
        if lender is not None:
            lender._borrower = None
        return lender

    def _holder(self) -> "Slot | None":
        """This slot, or the nearest around it that holds a place."""
        slot: Slot | None = self
        while slot is not None and not slot._is_held:
            slot = slot._parent
        return slot

    def _lenders(self) -> list["Slot"]:
        """The slots that are held by loads which wait for this one. Notes that their limits wait for ours."""
        lenders = [holder for slot in self._waiting_loads if (holder := slot._holder()) is not None]
        for lender in lenders:
            lender.function.note_call(self.function)
            lender._cache.note_call(self._cache)
        return lenders

    def _queue(self, until: float, starts: int | None) -> Waiter[bool] | None:
        """None if it has started, or if time is up. `starts` is the function's count a second ago."""
        function = self.function
        with _QUEUES.mutex:
            if self._is_held:
                return None
            stands_still = starts == function.starts
            if self._start(stands_still and self._may_circle_through_the_fleet()) or (
                stands_still and self._borrow_from_afar()
            ):
                self._leave_queue()
                return None
            if monotonic() >= until:
                return None
            if self._waiter is None:
                function.enqueue(self, monotonic())
                _QUEUES.functions[function] = self._cache
            self._waiter = Waiter()
            self._withdraw_offers()
            self._offers = [each for each in self._lenders() if self._may_borrow_from(each)]
            for lender in self._offers:
                lender._borrowers = lender._borrowers or {}
                lender._borrowers.setdefault(function, {})[self] = None
                if lender._borrower is None:
                    _QUEUES.idle_lenders[lender] = None
            return self._waiter

    def _borrow_from_afar(self) -> bool:
        """A batch waits for A's load, which waits for another row of that batch. To break the circle the
        batch loads A's key itself, but A has the only place. A waits for us too, through the batch.
        """
        seen, unvisited = {self}, [self]
        while unvisited:
            for lender in unvisited.pop()._lenders():
                if lender not in seen:
                    if lender._borrower is None and self._borrow(lender, is_stuck=False):
                        return True
                    seen.add(lender)
                    unvisited.append(lender)
        return False

    def _may_borrow_from(self, lender: "Slot") -> bool:
        return self._shares_cache_limit_with(lender) or lender.function in self.function.downstream()

    def _may_circle_through_the_fleet(self) -> bool:
        """Here f holds every place and waits for g, which another process has locked. There g waits for h,
        whose places are held by loads that wait for i, which we have locked. And i waits for a place of f.
        Neither process sees a circle. So if f stands still while it waits for a lock, one a second borrows.
        """
        return any(
            isinstance(each, FunctionLimit) and each.waiting_for_locks for each in self.function.downstream()
        )

    def _lend(self) -> None:
        if self._is_held and self._borrower is None:
            for queue in list((self._borrowers or {}).values()):
                # They are all of one function, so if the first cannot start, none can.
                while queue and self._borrower is None and next(iter(queue))._start_and_wake():
                    pass
        if self._is_held and self._borrower is None and self._borrowers:
            _QUEUES.idle_lenders[self] = None
        else:
            _QUEUES.idle_lenders.pop(self, None)

    def _start_and_wake(self) -> bool:
        """False if it stays in the queue."""
        waiter = self._waiter
        assert waiter is not None
        if not waiter.future.get_loop().is_closed() and not self._start():
            return False
        self._leave_queue()
        waiter.wake(True)
        return True

    def _give_up(self, queued_at: float) -> None:
        with _QUEUES.mutex:
            now = monotonic()
            self.function.throttle.on_caller_left(now - queued_at, now)
            self._leave_queue()
            self.give_back()

    def _leave_queue(self) -> None:
        if self._waiter is not None:
            self._waiter = None
            self._withdraw_offers()
            self.function.dequeue(self)
            if not self.function.queue:
                _QUEUES.functions.pop(self.function, None)

    def _withdraw_offers(self) -> None:
        for lender in self._offers:
            if lender._borrowers and (queue := lender._borrowers.get(self.function)) is not None:
                queue.pop(self, None)
                if not queue:
                    del lender._borrowers[self.function]
            if not lender._borrowers:
                _QUEUES.idle_lenders.pop(lender, None)
        self._offers = ()
