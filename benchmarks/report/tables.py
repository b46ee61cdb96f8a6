"""Results as Markdown, for the terminal and the page alike."""

import math

from benchmarks.results import OURS, DrillResult, Race, Role, StampedeResult


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def summary(results):
    """The table for results of one kind."""
    by_kind = {Race: _races, StampedeResult: _stampede, DrillResult: _drills}
    return by_kind[type(results[0])](results)


def times(ratio):
    """Rounded down, so that a miss never reads as its target."""
    digits = 2 if ratio < 10 else 1
    return f"{math.floor(ratio * 10**digits) / 10**digits:.{digits}f}x"


def figure(rate):
    return f"{float(f'{rate:.3g}'):,.0f}"


def rounds_of(rate):
    if rate.failure:
        return rate.failure
    if len(rate.rounds) == 1:
        return figure(rate.median)
    return f"{figure(rate.median)} ({figure(min(rate.rounds))} to {figure(max(rate.rounds))})"


def every_rate(races):
    rows = [
        [f"`{race.name}`" if rate is race.rates[0] else "", rate.label, rounds_of(rate)]
        for race in races
        for rate in race.rates
    ]
    return table(["Row", "Set-up", "Median (slowest to fastest round)"], rows)


def shortfalls(results):
    """One line for each missed target, each row that a peer wins, and each drill that we fail."""
    by_kind = {Race: _race_shortfalls, StampedeResult: _stampede_shortfalls, DrillResult: _drill_shortfalls}
    return [f"- {result.title}: {line}." for result in results for line in by_kind[type(result)](result)]


def _races(races):
    header = ["Work", OURS, "Beside", "Its rate", "Ratio", "Target"]
    rows = [(race, target) for race in races for target in race.targets or [None]]
    cells = [_race_cells(race, target) for race, target in rows]
    if any(race.fastest(Role.PEER_AT_DEFAULTS) for race in races):
        header.append("Ratio to peers at their defaults")
        for line, (race, _) in zip(cells, rows, strict=True):
            ratio = race.ratio_to(race.fastest(Role.PEER_AT_DEFAULTS))
            line.append(times(ratio) if ratio else "")
    return table(header, cells)


def _race_cells(race, target):
    rival = race.rival(target) if target else race.best_peer
    ours = [race.title, f"{figure(race.ours.median)} {race.unit}"]
    if rival is None:
        return [*ours, "no peer ran", "", "", f"{target.ratio:g}x" if target else "none"]
    ratio = race.ratio_to(rival)
    verdict = f"{target.ratio:g}x, {_verdict(ratio >= target.ratio)}" if target else "none"
    return [*ours, rival.label, figure(rival.median), times(ratio), verdict]


def _verdict(met):
    return "met" if met else "**missed**"


def _race_shortfalls(race):
    for target in race.targets:
        rival = race.rival(target)
        if rival and race.ratio_to(rival) < target.ratio:
            yield f"{times(race.ratio_to(rival))} of {rival.label}, against a target of {target.ratio:g}x"
    if race.best_peer and race.ratio_to(race.best_peer) < 1:
        yield f"**{race.best_peer.label} wins**, at {times(1 / race.ratio_to(race.best_peer))} our rate"


def _stampede(results):
    [result] = results
    rows = [
        [library, f"{one.loads:,}", f"{one.failed_calls:,}", _milliseconds(one.wait), f"{one.commands:,}"]
        for library, one in result.libraries.items()
    ]
    ours = result.libraries[OURS]
    wait = f"under {result.longest_wait * 1000:g} ms, {_verdict(ours.wait < result.longest_wait)}"
    commands = f"under {result.most_commands}, {_verdict(ours.commands < result.most_commands)}"
    rows.append(["Our target", f"1, {_verdict(ours.loads == 1)}", "", wait, commands])
    return table(["Library", "Loads", "Failed calls", "Last caller, after the load", "Redis commands"], rows)


def _stampede_shortfalls(result):
    ours = result.libraries[OURS]
    if ours.loads > 1 or ours.failed_calls:
        yield f"{ours.loads} loads and {ours.failed_calls} failed calls"
    if ours.wait >= result.longest_wait or ours.commands >= result.most_commands:
        yield f"{_milliseconds(ours.wait)} at {ours.commands} commands misses the target"
    for library, peer in result.libraries.items():
        if peer.loads == 1 and not peer.failed_calls:
            if peer.wait < ours.wait:
                waits = f"{_milliseconds(peer.wait)} to our {_milliseconds(ours.wait)}"
                yield f"**{library} answers sooner**, in {waits}"
            if peer.commands < ours.commands:
                yield f"**{library} sends fewer commands**, {peer.commands} to our {ours.commands}"


def _milliseconds(seconds):
    return f"{seconds * 1000:,.1f} ms"


def _drills(drills):
    def cell(outcome):
        return f"**{outcome.text}**" if outcome.safe is False else outcome.text

    rows = [[drill.title, *map(cell, drill.outcomes.values())] for drill in drills]
    return table(["Drill", *drills[0].outcomes], rows)


def _drill_shortfalls(drill):
    if not drill.outcomes[OURS].safe:
        yield drill.outcomes[OURS].text
