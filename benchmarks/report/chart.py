"""Each row's ratio to the fastest peer, with its target."""

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from .tables import times

_MET, _MISSED, _LOST = "#2b7bba", "#e69f00", "#c0392b"


def draw(races, path):
    races = [race for race in races if race.best_peer]
    figure = Figure(figsize=(9, 1.2 + 0.27 * len(races)), layout="constrained")
    axes = figure.subplots()
    for position, race in enumerate(races):
        ratio = race.ratio_to(race.best_peer)
        target = next((target.ratio for target in race.targets if target.reference is None), None)
        colour = _LOST if ratio < 1 else _MISSED if target and ratio < target else _MET
        axes.barh(position, ratio - 1, left=1, height=0.6, color=colour)
        if target:
            axes.plot(target, position, "k|", markersize=12)
        label = f"{times(ratio)} {race.best_peer.label}"
        axes.text(1.01, position, label, transform=axes.get_yaxis_transform(), va="center", fontsize=8)
    axes.set_yticks(range(len(races)), [race.title.replace("`", "") for race in races], fontsize=8)
    axes.set_ylim(len(races) - 0.5, -0.5)
    axes.set_xscale("log")
    axes.set_xlim(left=0.8 * min(1, *(race.ratio_to(race.best_peer) for race in races)))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter("")
    axes.set_xlabel("asyncguard's rate over the fastest peer's, on a log scale", fontsize=9)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(handles=_legend(), loc="outside upper center", ncols=4, frameon=False, fontsize=8)
    with matplotlib.rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):  # Small, stable diffs.
        figure.savefig(path, metadata={"Date": None})


def _legend():
    return [
        Patch(color=_MET, label="faster"),
        Patch(color=_MISSED, label="faster, target missed"),
        Patch(color=_LOST, label="a peer wins"),
        Line2D([], [], color="black", marker="|", markersize=10, linestyle="", label="target"),
    ]
