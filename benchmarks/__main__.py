"""Runs asyncguard and its peers side by side."""

import argparse
from fnmatch import fnmatch

from .functions.rows import MAIN_PATHS, OTHER_PATHS
from .results import Effort

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", metavar="NAME", default=["*"])
parser.add_argument("--quick", action="store_true")
parser.add_argument("--no-peers", action="store_true")
parser.add_argument("--profile", action="store_true")
options = parser.parse_args()
effort = Effort(1 if options.quick else 5, 0.1 if options.quick else 0.2, not options.no_peers)
for row in (*MAIN_PATHS, *OTHER_PATHS):
    if not any(fnmatch(row.name, pattern) for pattern in options.only):
        continue
    if options.profile:
        row.profile(1)
        continue
    race = row.run(effort)
    print(race.name, race.ratio_to(race.best_peer), race.targets)
    for rate in race.rates:
        print(f"  {rate.label:36}", rate.failure or f"{rate.median:,.0f}", flush=True)
