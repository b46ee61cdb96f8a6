"""Results as Markdown, for the terminal and the page alike."""

import math

from benchmarks.results import (
    DrillResult,
    OverloadResult,
    Race,
    Role,
    SpaceResult,
    StampedeResult,
    TrafficResult,
)

_MOST_BUSY_PERCENT = 70
_NAMED_PEERS = ("async-lru (defaults)", "cachebox (defaults)")


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def summary(results):
    """The table for results of one kind."""
    by_kind = {
        Race: _races,
        TrafficResult: _traffic,
        SpaceResult: _space,
        StampedeResult: _stampede,
        OverloadResult: _overload,
        DrillResult: _drills,
    }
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
        "Work": race.title + (f" (measured: {race.round_trip_us} µs)" if race.round_trip_us else ""),
        "Per second": figure(race.ours.median),
        "Against the other checkout": against(race.fastest(Role.OTHER_CHECKOUT)),
        **named,
        "Against the fastest peer": f"{against(race.best_peer)} {race.best_peer.label}"
        if race.best_peer
        else "",
        "Against peers' defaults": against(at_defaults),
        "Share of the limit": f"{race.ratio_to(race.limit):.0%}" if race.limit else "",
    }


def _traffic(results):
    header = ["Set-up", "Added latency", "Its p99", "CPU", "Loads", "Trips", "Stale reads", "Failed calls"]
    return "\n\n".join(
        f"{_traffic_verdict(result)}\n\n{table(header, list(map(_cost_cells, result.costs)))}"
        for result in results
    )


def _traffic_verdict(result):
    sentences = [
        f"**{result.title}.** A round trip to Redis took {result.round_trip_us} µs,",
        f"and the cores were {result.busy_percent}% busy.",
    ]
    if result.busy_percent > _MOST_BUSY_PERCENT:
        sentences.append("**That is too busy for these figures to mean much.**")
    for whom, role in (("the best peer", Role.PEER), ("the other checkout", Role.OTHER_CHECKOUT)):
        ratios = [
            f"{times(result.ratio_to(rival, measure))} {rival.label} in {name}"
            for measure, name in result.MEASURES.items()
            if (rival := result.least(measure, role))
        ]
        if ratios:
            sentences.append(f"Against {whom}: {', and '.join(ratios)}.")
    return " ".join(sentences)


def _cost_cells(cost):
    return [
        cost.label,
        *(f"{figure(us)} µs" for us in (cost.median("added_us"), cost.p99_us, cost.median("cpu_us"))),
        f"{cost.loads / cost.calls:.1%}",
        f"{cost.trips / cost.calls:.2f}",
        *(f"**{count:,}**" if count else "0" for count in (cost.stale_reads, cost.failed_calls)),
    ]


def _space(results):
    rows = [
        [
            one.title,
            *(f"{size:,}" for size in one.bytes_per_key.values()),
            f"{one.share:.0%}" if one.share else "",
        ]
        for one in results
    ]
    return table(["Bytes for each key", *results[0].bytes_per_key, "Share of the smallest peer's"], rows)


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
