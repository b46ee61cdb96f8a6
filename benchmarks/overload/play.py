"""Plays one row with one library, and puts the result into words."""

import asyncio
import logging
import resource
import sys
from dataclasses import replace
from statistics import median

from tests.support.overload import Run

from .libraries import LIBRARIES
from .rows import ROWS


def play(name, library, options):
    row = ROWS[name]
    model = replace(
        row.model, seed=options.seed, options={} if options.default_options else row.model.options
    )
    timeline = _timeline(row, model, library)
    lags = _lags(timeline)
    failures = ", ".join(f"{n:,} {kind}" for kind, n in timeline.outcomes().items() if kind != "served")
    lines = [
        row.figures(timeline),
        f"failed: {failures or 'none'}; worst lag in a second: median {median(lags):.0f} ms,"
        f" most {max(lags):.0f} ms",
        *(_each_second(timeline) if options.timeline else ()),
    ]
    return f"\n{'':14}".join(lines)


def shares_and_lag(name, library):
    row = ROWS[name]
    timeline = _timeline(row, row.model, library)
    return row.figures.shares(timeline), round(median(_lags(timeline)))


def _lags(timeline):
    """The worst of each second, in milliseconds."""
    return [1000 * second.peaks["lag"] for second in timeline.values()]


def _timeline(row, model, library):
    logging.disable()  # the peers log a traceback for each call that finds Redis dead
    with row.redis() as redis:
        return asyncio.run(Run(model, redis, LIBRARIES[library], {"MB": _peak_megabytes}).play())


def _peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def _each_second(timeline):
    gauges = ("queued", "waiters", "tasks", "MB")
    yield "".join(f"{cell:>9}" for cell in ("second", "served", "p50 ms", "queries", *gauges, "lag ms"))
    for at, second in sorted(timeline.items()):
        figures = [1000 * timeline.percentile(50, at, at + 1), second.queries]
        figures += [*(second.peaks[gauge] for gauge in gauges), 1000 * second.peaks["lag"]]
        yield f"{at:9}{timeline.served(at, at + 1):9.1%}" + "".join(f"{figure:9.0f}" for figure in figures)
