"""Runs asyncguard and its peers side by side.

A full run saves its figures in docs/benchmarks.json, and writes docs/benchmarks.md from them.
Any other run only prints its results, unless you add --save.
"""

import argparse
import shutil
import sys
import time
from fnmatch import fnmatch
from pathlib import Path

from .functions import drills as function_drills
from .functions.rows import OTHER_CALLS, WITH_REDIS, WITHOUT_REDIS
from .functions.space import SPACE_ROWS
from .functions.speed import SpeedRow
from .functions.stampede import StampedeRow
from .http import drills as page_drills
from .http.rows import PAGE_ROWS
from .overload.scorecard import OVERLOAD_ROWS
from .report import tables, wins
from .report.data import FILE_NAME, Conditions, Scorecard
from .results import Effort, Race
from .traffic.rows import TRAFFIC_ROWS

SECTIONS = {
    "traffic": TRAFFIC_ROWS,
    "with_redis": WITH_REDIS,
    "without_redis": WITHOUT_REDIS,
    "other_calls": OTHER_CALLS,
    "pages": PAGE_ROWS,
    "space": SPACE_ROWS,
    "stampede": (StampedeRow(),),
    "overload": OVERLOAD_ROWS,
    "function_drills": function_drills.DRILLS,
    "page_drills": page_drills.DRILLS,
}
ROWS = [row for section in SECTIONS.values() for row in section]
DOCS = Path(__file__).resolve().parents[1] / "docs"


def main():
    options, chosen = _parse_arguments()
    if options.list:
        print(*(f"{row.name:22}{row.title}" for row in chosen), sep="\n")
    elif options.profile:
        for row in chosen:
            print(row.name)
            row.profile()
    elif options.page:
        _write_page(options.folder)
    else:
        rounds, seconds = (1, 0.1) if options.quick else (5, 0.15)
        effort = Effort(rounds, seconds, peers=not options.no_peers, against=options.against)
        if options.save or not (options.only or options.quick or options.no_peers or options.against):
            _print_tables(_saved(_run(chosen, effort), _scorecard(options, effort), options.folder))
            _write_page(options.folder)
        else:
            _print_tables(_run(chosen, effort))


def _parse_arguments():
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="run these rows; * matches any text")
    parser.add_argument("--only", nargs="+", default=[], metavar="ROW", help="the same")
    parser.add_argument("--list", action="store_true", help="name the rows")
    parser.add_argument("--quick", action="store_true", help="one short round, to see that it works")
    parser.add_argument("--no-peers", action="store_true", help="run only asyncguard and the limits")
    parser.add_argument("--against", type=_checkout, metavar="FOLDER", help="also run that checkout's code")
    parser.add_argument("--profile", action="store_true", help="run only asyncguard, under cProfile")
    parser.add_argument("--save", action="store_true", help="update these rows in the data file and the page")
    parser.add_argument("--page", action="store_true", help="run nothing; write the page from the data file")
    parser.add_argument("--folder", type=Path, default=DOCS, help="where both files are; by default, docs")
    options = parser.parse_args()
    options.only += options.rows
    if options.save and options.against:
        parser.error("--against gives no figures to publish. Leave out --save")
    rows = [row for row in ROWS if isinstance(row, SpeedRow)] if options.profile else ROWS
    patterns = options.only or ["*"]
    for pattern in patterns:
        if not any(fnmatch(row.name, pattern) for row in rows):
            parser.error(f"no row matches {pattern!r}. Choose from: {', '.join(row.name for row in rows)}")
    chosen = [row for row in rows if any(fnmatch(row.name, pattern) for pattern in patterns)]
    if options.save and (options.quick or options.no_peers) and options.folder.resolve() == DOCS:
        parser.error("--quick and --no-peers give no figures to publish. Save them in another --folder")
    if options.page and not (options.folder / FILE_NAME).exists():
        parser.error(f"there is no {options.folder / FILE_NAME} to write the page from. A full run makes it")
    if (
        not (options.list or options.page)
        and any(row in PAGE_ROWS for row in chosen)
        and not shutil.which("wrk")
    ):
        parser.error("the page rows need wrk. Install it, or run scripts/benchmark, which does")
    return options, chosen


def _checkout(text):
    if not (Path(text) / "asyncguard" / "__init__.py").exists():
        raise argparse.ArgumentTypeError(f"{text} is not a checkout of asyncguard")
    return Path(text).resolve()


def _scorecard(options, effort):
    """The saved one if only some rows are run, and otherwise an empty one."""
    conditions = Conditions.here(effort)
    if not (options.only and (options.folder / FILE_NAME).exists()):
        return Scorecard(conditions)
    scorecard = Scorecard.read(options.folder)
    if scorecard.conditions != conditions:
        sys.exit(
            f"The saved rows had {scorecard.conditions},\nand these would have {conditions}.\nRun them all."
        )
    return scorecard


def _run(rows, effort):
    started = time.monotonic()
    for number, row in enumerate(rows, start=1):
        print(f"[{number}/{len(rows)}, at {time.monotonic() - started:.0f} s] {row.name}", flush=True)
        result = row.run(effort)
        for rate in result.rates if isinstance(result, Race) else ():
            print(f"    {rate.label:34}{tables.rounds_of(rate)}", flush=True)
        yield result
    print(f"Took {time.monotonic() - started:.0f} s")


def _saved(results, scorecard, folder):
    """Saves after each row, so that a run which stops can be finished with --only and --save."""
    folder.mkdir(parents=True, exist_ok=True)
    for result in results:
        scorecard.add(result)
        scorecard.write(folder)
        yield result


def _print_tables(results):
    by_name = {result.name: result for result in results}
    for rows in SECTIONS.values():
        if section := [by_name[row.name] for row in rows if row.name in by_name]:
            print(f"\n{tables.summary(section)}")
    print("", *wins.lines(by_name.values()), sep="\n")


def _write_page(folder):
    from .report import page  # Only the page needs matplotlib.

    scorecard = Scorecard.read(folder)
    page.write(scorecard, SECTIONS, folder)
    print(f"Wrote {folder / 'benchmarks.md'}")
    if missing := [row.name for row in ROWS if row.name not in scorecard.results]:
        print("It lacks these rows:", *missing)


if __name__ == "__main__":
    main()
