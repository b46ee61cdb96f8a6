"""`asyncguard stats`: the counts of all running processes, added up."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from time import monotonic
from typing import Annotated, Any, NamedTuple

import typer

from asyncguard._cache import Cache
from asyncguard._cli.output import counted, print_json, print_rows, size
from asyncguard._cli.shared import (
    NAMESPACE,
    Failure,
    Json,
    Namespace,
    Url,
    Wait,
    advice_if_mistyped,
    bodies,
    with_cache,
)
from asyncguard._core.stats.records import LoaderStats, Stats
from asyncguard._fleet import STATS, Answers

_COLUMNS = ["CALLS", "HITS", "LOADS", "MEAN LOAD", "RUN/QUEUE/LIMIT", "WAITERS", "SHED", "ERRORS"]
_MOST_REASONS = 5
_WHY_SILENT = "release 0.1 does not, nor does a process whose event loop is blocked for longer than --wait"
# These describe the present. All others only rise.
_GAUGES = frozenset({"running", "queued", "waiters", "limit", "redis", "memory_entries", "memory_bytes"})


class Fleet(NamedTuple):
    processes: dict[tuple[str, str], Stats]  # by `Answer.name` and `Answer.process`
    silent: int | None  # listeners
    seconds: float | None = None  # that the counts cover. None is since each process began
    left_out: int = 0  # processes that answered only at the start or the end of those

    @classmethod
    def of(cls, answers: Answers) -> "Fleet":
        caches: dict[tuple[str, str], dict[int, Stats]] = {}
        readable = bodies(answers, Stats)
        for answer, stats in readable:
            caches.setdefault((answer.name, answer.process), {})[answer.cache] = stats
        processes = {process: _sum([*each.values()]) for process, each in sorted(caches.items())}
        unreadable = len(answers.heard) - len(readable)
        return cls(processes, None if answers.silent is None else answers.silent + unreadable)

    def since(self, before: "Fleet", seconds: float) -> "Fleet":
        now, then = self.processes, before.processes
        processes = {process: _difference(now[process], then[process]) for process in now if process in then}
        return Fleet(processes, self.silent, seconds, len(now.keys() ^ then.keys()))


def stats(
    redis: Url = "",
    namespace: Namespace = NAMESPACE,
    over: Annotated[
        float | None,
        typer.Option(
            min=0.1, max=3600, metavar="SECONDS", help="Watch this long, and show rates, not totals."
        ),
    ] = None,
    by_process: Annotated[bool, typer.Option("--by-process", help="Show each process by itself.")] = False,
    wait: Wait = 2,
    json: Json = False,
) -> None:
    """Show what all running processes have counted."""
    fleet = with_cache(lambda cache: _ask(cache, over, wait), redis, namespace)
    total = _sum([*fleet.processes.values()])
    if json:
        print_json(_document(fleet, total, by_process))
        return
    print_rows([[line] for line in _heading(fleet)])
    if by_process:
        for (name, _), each in fleet.processes.items():
            print_rows([[""], [f"Process {name}"]])
            _Table(fleet.seconds).print(each)
    else:
        print_rows([[""]])
        _Table(fleet.seconds).print(total)


async def _ask(cache: Cache, over: float | None, wait: float) -> Fleet:
    async def call() -> tuple[float, Fleet]:
        async with cache._backend.survey() as server:  # anew, as a server may close an idle connection
            return monotonic(), Fleet.of(await server.ask(STATS, (), wait))

    began, fleet = await call()
    if over is not None and fleet.processes:
        await asyncio.sleep(began + over - monotonic())
        ended, later = await call()
        fleet = later.since(fleet, ended - began)
    if not fleet.processes:
        advice = (
            f"{counted(fleet.silent, 'listener')} did not answer: {_WHY_SILENT}"
            if fleet.silent
            else await advice_if_mistyped(cache)
            or "Check --namespace and the database's number. A process listens once it has used the cache"
        )
        raise Failure(f"no process of the namespace {cache._engine.options.namespace} answered. {advice}")
    return fleet


def _sum(values: list[Any]) -> Any:
    first = values[0]
    if isinstance(first, Stats | LoaderStats):
        return type(first)(**_sum([vars(each) for each in values]))
    if isinstance(first, Mapping):
        keys = dict.fromkeys(key for each in values for key in each)
        return {key: _sum([each[key] for each in values if key in each]) for key in keys}
    if isinstance(first, str):  # the state of Redis
        return "away" if "away" in values else first
    return None if None in values else sum(values)  # None is no limit


def _difference(after: Any, before: Any) -> Any:
    if before is None:
        return after
    if isinstance(after, Stats | LoaderStats):
        counts = {name: value for name, value in vars(after).items() if name not in _GAUGES}
        return type(after)(**vars(after) | _difference(counts, vars(before)))
    if isinstance(after, Mapping):
        return {key: _difference(value, before.get(key)) for key, value in after.items()}
    return max(0, after - before)  # `missed` falls when a call that was waiting is answered


def _heading(fleet: Fleet) -> list[str]:
    span = (
        "Totals since each began."
        if fleet.seconds is None
        else f"Rates over {fleet.seconds:.1f} s. Running, queued and waiting are as at the end."
    )
    lines = [f"{counted(len(fleet.processes), 'process', 'processes')} answered. {span}"]
    if fleet.silent is None:
        lines.append("This Redis does not count its listeners, so there may be more.")
    elif fleet.silent:
        lines.append(f"{counted(fleet.silent, 'listener')} did not answer: {_WHY_SILENT}.")
    if fleet.left_out:
        lines.append(f"Left out: {counted(fleet.left_out, 'process', 'processes')} that answered only once.")
    return lines


class _Table:
    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds

    def print(self, stats: Stats) -> None:
        used = [(name, each) for name, each in stats.loaders.items() if _is_used(each)]
        used.sort(key=lambda row: (-row[1].loads, -row[1].calls, row[0]))
        if used:
            rows = [[name, *self._cells(each), self._reasons(each.load_causes, 6)] for name, each in used]
            print_rows([["FUNCTION OR RULE", *_COLUMNS, "LOADS BY CAUSE"], *rows, [""]])
        else:
            print_rows([["No calls."], [""]])
        if remarks := [[name, *remark] for name, each in used for remark in self._remarks(each)]:
            print_rows([*remarks, [""]])
        redis = [
            "away, in whole or in part, for at least one process" if stats.redis == "away" else "up",
            counted(stats.outages, "outage"),
            f"{counted(stats.queued, 'change')} queued",
        ]
        memory = f"{counted(stats.memory_entries, 'entry', 'entries')}, {size(stats.memory_bytes)}"
        summary = [
            ["invalidations", self._reasons(stats.invalidations) or "none"],
            ["changed tables", self._reasons(stats.changed_tables)],
            ["memory", memory],
            ["Redis", ", ".join(redis)],
        ]
        print_rows([row for row in summary if row[1]])

    def _cells(self, each: LoaderStats) -> list[str]:
        rate, mean = _hit_rate(each), _mean_load(each)
        return [
            self._count(each.calls),
            "-" if rate is None else f"{rate:.1%}",
            self._count(each.loads),
            "-" if mean is None else f"{mean * 1000:,.1f} ms",
            f"{each.running}/{each.queued}/{'-' if each.limit is None else each.limit}",
            f"{each.waiters:,}",
            self._count(each.shed),
            self._count(each.errors),
        ]

    def _remarks(self, each: LoaderStats) -> list[tuple[str, str]]:
        others = {
            "served stale": each.stale,
            "errors hidden": each.hidden_errors,
            "found outdated": each.mismatches,
            "rejected by the filter": each.rejected,
            "no such row": each.absent,
        }
        groups = {"bypassed": each.bypassed, "not stored": each.unstored, "also": others}
        coarse = (+Counter(each.coarse)).most_common(_MOST_REASONS)
        return [
            *((name, text) for name, counts in groups.items() if (text := self._reasons(counts))),
            *(("coarse", f"{remark} (loads: {self._count(count)})") for remark, count in coarse),
            *(("advice", sentence) for sentence in each.advice),
        ]

    def _reasons(self, counts: Mapping[str, int], most: int = _MOST_REASONS) -> str:
        ranked = (+Counter(counts)).most_common()
        if rest := sum(count for _, count in ranked[most:]):
            ranked[most:] = [("others", rest)]
        return ", ".join(f"{reason} {self._count(count)}" for reason, count in ranked)

    def _count(self, count: int) -> str:
        if self._seconds is None or not count:
            return f"{count:,}"
        rate = count / self._seconds
        return f"{rate:,.0f}/s" if rate >= 10 else f"{rate:.2g}/s"


def _is_used(each: LoaderStats) -> bool:
    return any((each.calls, each.loads, each.loads_ended, each.running, each.queued, each.waiters, each.shed))


def _hit_rate(each: LoaderStats) -> float | None:
    """Calls that began before a watch may be answered within it."""
    return None if each.hit_rate is None else min(1.0, each.hit_rate)


def _mean_load(each: LoaderStats) -> float | None:
    return each.load_seconds / each.loads_ended if each.loads_ended else None


def _document(fleet: Fleet, total: Stats, by_process: bool) -> dict[str, Any]:
    document = {
        "processes": len(fleet.processes),
        "silent_listeners": fleet.silent,
        "seconds": fleet.seconds,
        "left_out": fleet.left_out,
        **_plain(total),
    }
    if by_process:
        document["by_process"] = [
            {"process": name, **_plain(each)} for (name, _), each in fleet.processes.items()
        ]
    return document


def _plain(stats: Stats) -> dict[str, Any]:
    loaders = {
        name: vars(each)
        | {"hit_rate": _hit_rate(each), "mean_load_seconds": _mean_load(each), "advice": each.advice}
        for name, each in stats.loaders.items()
    }
    return vars(stats) | {"loaders": loaders}
