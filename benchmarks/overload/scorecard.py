"""The overload drills that the scorecard runs. The others take too long, or have no peers."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

from benchmarks.results import OURS, OverloadResult

from .rows import ROWS

_LONGEST_LAG_MS = 50  # a query's time


@dataclass(frozen=True)
class OverloadRow:
    drill: str

    @property
    def name(self):
        return f"overload-{self.drill}"

    @property
    def title(self):
        return ROWS[self.drill].title

    def run(self, effort):
        libraries = ROWS[self.drill].libraries if effort.peers else (OURS,)
        # Two at once, as one for each core leaves the database, and not the processor, as the limit.
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            shares, lags = zip(*pool.map(partial(_play, self.drill), libraries), strict=True)
        if max(lags) > _LONGEST_LAG_MS:
            print("    The processor was the limit. Run this row again on a quiet machine.")
        served = {
            span: {library: round(its[span], 4) for library, its in zip(libraries, shares, strict=True)}
            for span in shares[0]
        }
        return OverloadResult(self.name, self.title, served, dict(zip(libraries, lags, strict=True)))


def _play(drill, library):
    from .play import shares_and_lag  # It imports the peers, which the parent should not.

    return shares_and_lag(drill, library)


OVERLOAD_ROWS = tuple(map(OverloadRow, ("outage", "flush", "clear")))
