"""Each row's ratio to the fastest peer, and the limit's."""

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from .tables import times

_WON, _LOST = "#2b7bba", "#c0392b"


def draw(races, path):
    figure = Figure(figsize=(9, 1.2 + 0.27 * len(races)), layout="constrained")
    axes = figure.subplots()
    for position, race in enumerate(races):
        ratio = race.ratio_to(race.best_peer)
        axes.barh(position, ratio - 1, left=1, height=0.6, color=_LOST if ratio < 1 else _WON)
        if race.limit:
            axes.plot(race.limit.median / race.best_peer.median, position, "k|", markersize=12)
        label = f"{times(ratio)} {race.best_peer.label}"
        axes.text(1.01, position, label, transform=axes.get_yaxis_transform(), va="center", fontsize=8)
    axes.set_yticks(range(len(races)), [race.title.replace("`", "") for race in races], fontsize=8)
    axes.set_ylim(max(1, len(races)) - 0.5, -0.5)
    axes.set_xscale("log")
    axes.set_xlim(left=0.8 * min([1, *(race.ratio_to(race.best_peer) for race in races)]))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter("")
    axes.set_xlabel("asyncguard's rate over the fastest peer's, on a log scale", fontsize=9)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(handles=_legend(), loc="outside upper center", ncols=3, frameon=False, fontsize=8)
    with matplotlib.rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):  # Small, stable diffs.
        figure.savefig(path, metadata={"Date": None})


def _legend():
    return [
        Patch(color=_WON, label="asyncguard is faster"),
        Patch(color=_LOST, label="a peer wins"),
        Line2D([], [], color="black", marker="|", markersize=10, linestyle="", label="the limit"),
    ]
