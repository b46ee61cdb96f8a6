"""The two limits on loads at once, a function's and its cache's, and the order of those who queue.

slots.py changes them, under its one mutex.
"""

import logging
import math
from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar
from weakref import WeakSet

from asyncguard._core.limits.throttle import Ending, Throttle

logger = logging.getLogger("asyncguard")

T = TypeVar("T")

_SHORT_WAIT = 0.1
_ONE_IN = 8
_LOG_EVERY = 60.0


class Limit:
    def __init__(self, size: float = math.inf) -> None:
        self.size = size
        self.running = 0
        self._callees: WeakSet[Limit] = WeakSet()  # whose loads have been waited for inside this one's

    @property
    def has_room(self) -> bool:
        return self.running < self.size

    def resize(self, size: float) -> None:
        self.size = size

    def note_call(self, callee: "Limit") -> None:
        if callee not in self._callees:
            self._callees.add(callee)

    def downstream(self) -> Iterator["Limit"]:
        """Every limit whose loads one of this limit's may be waiting for."""
        seen, unvisited = set[Limit](), [self]
        while unvisited:
            for callee in unvisited.pop()._callees:
                if callee not in seen:
                    seen.add(callee)
                    unvisited.append(callee)
                    yield callee


class FunctionLimit(Limit, Generic[T]):
    """Its size follows its throttle, and it has the queue."""

    def __init__(self, name: str, ceiling: int) -> None:
        super().__init__(ceiling)
        self._name = name
        self._ceiling = ceiling
        self.forget_loads()
        self.forget_overload()

    @property
    def is_lowered(self) -> bool:
        return self.size < self._ceiling

    def forget_overload(self) -> None:
        self.throttle, self.size = Throttle(self._ceiling), self._ceiling

    def forget_loads(self) -> None:
        """In the child of a fork, where the parent's never end."""
        self.running = 0
        self.starts = 0  # only to tell whether anything has moved
        self.waiting_for_locks = 0  # that other processes hold
        self.queue: OrderedDict[T, float] = OrderedDict()  # with when each came
        self._joined: OrderedDict[T, None] = OrderedDict()  # those in it that several callers wait for
        self._turns = 0
        self._logged_at = -math.inf

    def on_load_ended(self, ending: Ending, started: float, now: float) -> None:
        self.throttle.on_load_ended(ending, started, now, self.running)
        if self.size != self.throttle.size:
            self._follow_throttle(now)

    def on_load_overdue(self, started: float, now: float) -> None:
        if self.queue:
            self.throttle.on_load_overdue(started, now, self.running)
            self._follow_throttle(now)

    def _follow_throttle(self, now: float) -> None:
        former, self.size = self.size, self.throttle.size
        if self.size < former and now > self._logged_at + _LOG_EVERY:
            self._logged_at = now
            logger.warning(
                "%s is overloaded: its loads hang or outlast their callers, so for now only %d run at once",
                self._name,
                self.size,
            )

    def enqueue(self, item: T, now: float) -> None:
        self.queue[item] = now

    def dequeue(self, item: T) -> None:
        del self.queue[item]
        self._joined.pop(item, None)

    def move_forward(self, item: T) -> None:
        """Another caller waits for it."""
        if item in self.queue:
            self._joined[item] = None
            self._joined.move_to_end(item)

    def next_in_line(self, now: float) -> T:
        """The oldest while waits are short. Then the newest, as the oldest is about to time out, and first
        of all one that several callers wait for.

        One that has outwaited every caller who left has no timeout, and must not starve. It gets one turn
        in eight.
        """
        wait = now - next(iter(self.queue.values()))
        self._turns += 1
        is_owed = not self._turns % _ONE_IN and wait > 1.25 * self.throttle.patience(now)
        if wait < _SHORT_WAIT or is_owed:
            return next(iter(self.queue))
        return next(reversed(self._joined or self.queue))
