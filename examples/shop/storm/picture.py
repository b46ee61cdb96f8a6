"""Draws queries per second over time, with one panel a failure."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .outcome import STEP, Outcome, Outcomes
from .plan import GUARDED, SIDES, UNGUARDED, Failure, Plan

_INK, _GREY, _FAINT = "#1f2328", "#59636e", "#e4e7eb"
_COLOURS = {UNGUARDED: "#d9540f", GUARDED: "#0b69c7"}
_STYLE = {
    "font.size": 11,
    "text.color": _INK,
    "axes.edgecolor": _GREY,
    "axes.labelcolor": _GREY,
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.axisbelow": True,
    "grid.color": _FAINT,
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "ytick.left": False,
}
_MARGIN = 0.045
_COLUMNS = (0, 0.48, 0.7, 1)


def draw(plan: Plan, outcomes: Outcomes, path: Path) -> None:
    with rc_context(_STYLE):
        figure = Figure(figsize=(13, 6.3), dpi=130)
        figure.subplots_adjust(left=_MARGIN, right=0.98, top=0.77, bottom=0.37, wspace=0.14)
        failures = plan.failures()
        for axes, failure in zip(figure.subplots(ncols=len(failures), sharey=True), failures, strict=True):
            _draw_panel(axes, failure, outcomes)
        figure.text(_MARGIN, 0.92, "Database queries per second", size=19, weight="bold")
        figure.text(_MARGIN, 0.03, plan.conditions(), size=10, color=_GREY, linespacing=1.5)
        keys = [Patch(color=_COLOURS[side], label=side) for side in SIDES]
        figure.legend(handles=keys, loc=(0.755, 0.905), ncols=2, frameon=False, fontsize=12)
        figure.savefig(path)


def _draw_panel(axes: Axes, failure: Failure, outcomes: Outcomes) -> None:
    axes.set_title(failure.name, loc="left", size=14, weight="bold", pad=28)
    axes.text(0, 1.05, failure.story, transform=axes.transAxes, size=10.5, color=_GREY)
    axes.set_xlabel("seconds", size=10, labelpad=1)
    axes.grid(axis="y")
    axes.margins(x=0)
    _write_row(axes, 0, ["", "queries", "peak/s", "p99"], color=_GREY, size=10)
    for row, side in enumerate(SIDES, start=1):
        outcome, colour = outcomes[failure.name, side], _COLOURS[side]
        rates = outcome.query_rates()
        edges = [step * STEP for step in range(len(rates) + 1)]
        axes.stairs(rates, edges, fill=True, color=colour, alpha=0.18, linewidth=0)
        axes.stairs(rates, edges, baseline=None, color=colour, linewidth=2, clip_on=False, zorder=3)
        _write_row(axes, row, [side, *_figures(outcome)], color=colour, weight="bold")


def _figures(outcome: Outcome) -> list[str]:
    queries, peak = len(outcome.query_times), max(outcome.query_rates())
    return [f"{queries:,}", f"{peak:,.0f}", f"{outcome.latency_ms(99):,.0f} ms"]


def _write_row(axes: Axes, row: int, cells: list[str], **style: object) -> None:
    for x, cell in zip(_COLUMNS, cells, strict=True):
        axes.text(x, -0.29 - 0.1 * row, cell, transform=axes.transAxes, ha="right" if x else "left", **style)
