"""`asyncguard stats`."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from time import monotonic
from typing import Annotated, Any

import typer

from asyncguard._cache import Cache
from asyncguard._cli.fleet import Fleet
from asyncguard._cli.namespaces import advice_if_mistyped
from asyncguard._cli.options import NAMESPACE, Failure, Json, Namespace, Url, Wait, with_cache
from asyncguard._cli.output import counted, print_json, print_rows, size
from asyncguard._core.stats.records import LoaderStats, Stats
from asyncguard._fleet.roll_call import STATS

_COLUMNS = ["CALLS", "HITS", "LOADS", "MEAN LOAD", "RUN/QUEUE/LIMIT", "WAITERS", "SHED", "ERRORS"]
_MOST_REASONS = 5
_WHY_SILENT = "release 0.1 does not, nor does a process whose event loop is blocked for longer than --wait"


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
    if json:
        print_json(_document(fleet, by_process))
        return
    print_rows([[line] for line in _heading(fleet)])
    for name, each in fleet.processes.values() if by_process else [("", fleet.total)]:
        print_rows([[""], [f"Process {name}"]] if by_process else [[""]])
        _Table(fleet.seconds).print(each)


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
        print_rows(
            [
                ["invalidations", self._reasons(stats.invalidations) or "none"],
                *([["changed tables", tables]] if (tables := self._reasons(stats.changed_tables)) else []),
                [
                    "memory",
                    f"{counted(stats.memory_entries, 'entry', 'entries')}, {size(stats.memory_bytes)}",
                ],
                ["Redis", ", ".join(redis)],
            ]
        )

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
            *(("coarse", f"{remark} ({self._count(count)})") for remark, count in coarse),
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


def _document(fleet: Fleet, by_process: bool) -> dict[str, Any]:
    document = {
        "processes": len(fleet.processes),
        "silent_listeners": fleet.silent,
        "seconds": fleet.seconds,
        "left_out": fleet.left_out,
        **_plain(fleet.total),
    }
    if by_process:
        document["by_process"] = [
            {"process": name, **_plain(each)} for name, each in fleet.processes.values()
        ]
    return document


def _plain(stats: Stats) -> dict[str, Any]:
    loaders = {
        name: vars(each)
        | {"hit_rate": _hit_rate(each), "mean_load_seconds": _mean_load(each), "advice": each.advice}
        for name, each in stats.loaders.items()
    }
    return vars(stats) | {"loaders": loaders}
