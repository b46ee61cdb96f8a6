"""Results as Markdown, for the terminal and the page alike."""

import math

from benchmarks.results import DrillResult, OverloadResult, Race, Role, StampedeResult

_NAMED_PEERS = ("async-lru (defaults)", "cachebox (defaults)")


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def summary(results):
    """The table for results of one kind."""
    by_kind = {Race: _races, StampedeResult: _stampede, OverloadResult: _overload, DrillResult: _drills}
    return by_kind[type(results[0])](results)


def times(ratio):
    """Rounded down, so that a loss never reads as a tie."""
    digits = 2 if ratio < 10 else 1
    return f"{math.floor(ratio * 10**digits) / 10**digits:.{digits}f}x"


def figure(rate):
    return f"{float(f'{rate:.3g}'):,.0f}"


def milliseconds(seconds):
    return f"{seconds * 1000:,.1f} ms"


def rounds_of(rate):
    if rate.failure:
        return rate.failure
    if len(rate.rounds) == 1:
        return figure(rate.median)
    return f"{figure(rate.median)} ({figure(min(rate.rounds))} to {figure(max(rate.rounds))})"


def _races(races):
    """Columns that no row fills are left out."""
    rows = [_race_cells(race) for race in races]
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return table(header, [[row[name] for name in header] for row in rows])


def _race_cells(race):
    def against(rival):
        return times(race.ratio_to(rival)) if rival else ""

    named = {f"Against {label}": against(race.labelled(label)) for label in _NAMED_PEERS}
    at_defaults = None if any(named.values()) else race.fastest(Role.PEER_AT_DEFAULTS)
    return {
        "Work": race.title,
        "Per second": figure(race.ours.median),
        **named,
        "Against the fastest peer": f"{against(race.best_peer)} {race.best_peer.label}"
        if race.best_peer
        else "",
        "Against peers' defaults": against(at_defaults),
        "Share of the limit": f"{race.ratio_to(race.limit):.0%}" if race.limit else "",
    }


def _stampede(results):
    [result] = results
    rows = [
        [library, f"{one.loads:,}", f"{one.failed_calls:,}", milliseconds(one.wait), f"{one.commands:,}"]
        for library, one in result.libraries.items()
    ]
    return table(["Library", "Loads", "Failed calls", "Last answer, after the load", "Redis commands"], rows)


def _overload(results):
    rows = [
        ["" if number else result.title, span, *(f"{share:.1%}" for share in shares.values())]
        for result in results
        for number, (span, shares) in enumerate(result.served.items())
    ]
    libraries, *_ = results[0].served.values()
    return table(["Drill", "When", *libraries], rows)


def _drills(drills):
    def cell(outcome):
        return f"**{outcome.text}**" if outcome.safe is False else outcome.text

    rows = [[drill.title, *map(cell, drill.outcomes.values())] for drill in drills]
    return table(["Drill", *drills[0].outcomes], rows)
