"""How many loads of one function should run at once, judged from how its recent loads have ended.

With a first-come queue at the database and callers that time out, every query that starts belongs to a
caller who is about to leave. Nothing is stored, so the overload feeds itself. The sign of that is wasted
work, not latency, which cannot tell a full database from a slow one.

So the size is halved when a third of the loads are wasted, and raised again while none are. Fewer loads
at once would not help in two cases, and there it stays:

- Some loads are still quick. A queue would hold up all of them; this back end is merely uneven.
- The wasted loads took no longer than the function's fastest do. It is simply slower than its callers.

Where callers never leave, nothing is wasted, but a load that passes `takeover` makes room for another. Lest
queries pile up in a database that hangs, the size is also halved when a quick function stands still.
"""

import enum
import math
from collections import deque

_WINDOW = 8  # loads, after which the size is judged
_MOST_WASTED = 3  # of them
_SLOW_IN_A_ROW = 32
SHORTEST_WASTE = 0.01  # a load that is dropped sooner says nothing of the database
_PATIENCE_LASTS = 10.0
_FASTEST_AGES = 1.08  # in each window, so that a function may become slower for good
_LEAST_HANG = 0.5


class Ending(enum.Enum):
    USED = enum.auto()
    WASTED = enum.auto()  # cancelled or timed out
    OTHER = enum.auto()


USED, WASTED, OTHER = Ending


class Throttle:
    """Has no lock and no clock of its own."""

    def __init__(self, ceiling: int) -> None:
        self.size = ceiling
        self._ceiling = ceiling
        self._fastest = math.inf
        self._patience, self._patience_seen_at = math.inf, -math.inf
        self._cut_at = self._used_at = -math.inf
        self._recent: deque[float] = deque(maxlen=_SLOW_IN_A_ROW)  # durations; infinite if wasted
        self._credit = 0.0  # towards one more
        self._ended = self._wasted = 0  # in this window, like the next
        self._slowest_used = 0.0

    @property
    def hang(self) -> float:
        """The seconds after which a load seems to hang."""
        return _LEAST_HANG if self._fastest == math.inf else max(_LEAST_HANG, 3 * self._fastest)

    def patience(self, now: float) -> float:
        """The longest that a caller has lately waited before it left. 0 if none has left."""
        return self._patience if now < self._patience_seen_at + _PATIENCE_LASTS else 0

    def on_caller_left(self, waited: float, now: float) -> None:
        if waited > self.patience(now):
            self._patience, self._patience_seen_at = waited, now

    def on_load_ended(self, ending: Ending, started: float, now: float, running: int) -> None:
        """`running` counts this load too."""
        duration = now - started
        if ending is USED:
            if duration < self._fastest:
                self._fastest = duration
            self._recent.append(duration)
            self._used_at = now
        elif ending is WASTED and duration >= SHORTEST_WASTE:
            self.on_caller_left(duration, now)
            self._recent.append(math.inf)
        else:
            return
        if started < self._cut_at:  # it tells of the former size
            return
        self._ended += 1
        if ending is USED:
            if duration > self._slowest_used:
                self._slowest_used = duration
        elif self._fastest == math.inf or duration > 2 * self._fastest:
            self._wasted += 1
        if self._ended == _WINDOW or self._wasted == _MOST_WASTED:
            self._judge(now, running)
            self._fastest *= _FASTEST_AGES
            self._ended, self._wasted, self._slowest_used = 0, 0, 0.0

    def on_load_overdue(self, started: float, now: float, running: int) -> None:
        """It has passed `takeover`, while others queue."""
        was_quick = max(filter(math.isfinite, self._recent), default=math.inf) < (now - started) / 2
        if was_quick and started >= max(self._used_at, self._cut_at):
            self._cut(now, running)

    def _cut(self, now: float, running: int) -> None:
        self.size, self._cut_at, self._credit = max(1, min(self.size, running) // 2), now, 0

    def _judge(self, now: float, running: int) -> None:
        if not self._wasted and self.size == self._ceiling:
            return
        is_queueing = len(self._recent) == _SLOW_IN_A_ROW and min(self._recent) >= self._patience / 2
        if is_queueing and self._wasted == _MOST_WASTED:
            self._cut(now, running)
        elif self.size < self._ceiling and not (is_queueing and self._wasted):
            self._credit += self._growth()
            self.size, self._credit = min(self._ceiling, self.size + int(self._credit)), self._credit % 1

    def _growth(self) -> float:
        """Fast while loads are far from their callers' patience, and by one a round of loads near it."""
        if self._wasted or self._slowest_used < self._patience / 8:
            return self.size
        return min(1, _WINDOW / self.size) if self._slowest_used > self._patience / 2 else 1
