"""Runs asyncguard and its peers side by side. A full run rewrites docs/benchmarks.md."""

import argparse
import shutil
from fnmatch import fnmatch
from pathlib import Path

from .functions import drills as function_drills
from .functions.rows import MAIN_PATHS, OTHER_PATHS
from .functions.speed import SpeedRow
from .functions.stampede import StampedeRow
from .http import drills as page_drills
from .http.rows import PAGE_ROWS
from .report import tables
from .results import Effort, Race

SECTIONS = {
    "main_paths": MAIN_PATHS,
    "stampede": (StampedeRow(),),
    "other_paths": OTHER_PATHS,
    "pages": PAGE_ROWS,
    "function_drills": function_drills.DRILLS,
    "page_drills": page_drills.DRILLS,
}
ROWS = [row for section in SECTIONS.values() for row in section]
DOCS = Path(__file__).parents[1] / "docs"


def main():
    options, chosen = _parse_arguments()
    if options.list:
        print(*(f"{row.name:22}{row.title}" for row in chosen), sep="\n")
    elif options.profile:
        for row in chosen:
            print(row.name)
            row.profile()
    else:
        rounds, seconds = (1, 0.1) if options.quick else (5, 0.15)
        effort = Effort(rounds, seconds, peers=not options.no_peers)
        sections = _run(chosen, effort)
        if not (options.only or options.quick or options.no_peers):
            from .report import page  # Only the page needs matplotlib.

            page.write(sections, effort, DOCS)
            print(f"\nWrote {DOCS / 'benchmarks.md'}")


def _parse_arguments():
    epilog = "With any option, it prints its results and leaves the page alone."
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__, epilog=epilog)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="run these rows; * matches any text")
    parser.add_argument("--list", action="store_true", help="name the rows")
    parser.add_argument("--quick", action="store_true", help="one short round, to see that it works")
    parser.add_argument("--no-peers", action="store_true", help="run only asyncguard and its references")
    parser.add_argument("--profile", action="store_true", help="run only asyncguard, under cProfile")
    options = parser.parse_args()
    rows = [row for row in ROWS if isinstance(row, SpeedRow)] if options.profile else ROWS
    patterns = options.only or ["*"]
    for pattern in patterns:
        if not any(fnmatch(row.name, pattern) for row in rows):
            parser.error(f"no row matches {pattern!r}. Choose from: {', '.join(row.name for row in rows)}")
    chosen = [row for row in rows if any(fnmatch(row.name, pattern) for pattern in patterns)]
    if not options.list and any(row in PAGE_ROWS for row in chosen) and not shutil.which("wrk"):
        parser.error("the page rows need wrk. Install it, or run scripts/benchmark, which does")
    return options, chosen


def _run(chosen, effort):
    results = {}
    for number, row in enumerate(chosen, start=1):
        print(f"[{number}/{len(chosen)}] {row.name}", flush=True)
        results[row.name] = result = row.run(effort)
        for rate in result.rates if isinstance(result, Race) else ():
            print(f"    {rate.label:34}{tables.rounds_of(rate)}", flush=True)
    sections = {name: [results[row.name] for row in rows if row in chosen] for name, rows in SECTIONS.items()}
    for section in filter(None, sections.values()):
        print(f"\n{tables.summary(section)}")
    print("", *tables.shortfalls(results.values()), sep="\n")
    return sections


if __name__ == "__main__":
    main()
