"""The clock of entries. It follows Redis's, so that hosts whose clocks differ agree on expiry."""

import time
from time import monotonic

MOST_SKEW = 2.0  # between the clocks of two healthy processes


class Clock:
    def __init__(self) -> None:
        self.offset = time.time() - monotonic()

    def now(self) -> float:
        return monotonic() + self.offset

    def observe(self, reading: float, asked: float, answered: float) -> None:
        """Move no further than needed to agree with a `reading` taken between two monotonic times."""
        self.offset = min(max(self.offset, reading - answered), reading - asked)
