"""The overload drills that the scorecard runs. The others take too long, or have no peers."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

from benchmarks.results import OURS, OverloadResult

from .rows import ROWS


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
            runs = {library: pool.submit(_play, self.drill, library) for library in libraries}
            shares = {library: run.result() for library, run in runs.items()}
        served = {span: {each: round(shares[each][span], 4) for each in libraries} for span in shares[OURS]}
        return OverloadResult(self.name, self.title, served)


def _play(drill, library):
    from .play import shares_served  # It imports the peers, which the parent should not.

    return shares_served(drill, library)


OVERLOAD_ROWS = tuple(map(OverloadRow, ("outage", "flush", "clear")))
