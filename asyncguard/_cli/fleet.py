"""What the running processes have answered, and the arithmetic on their statistics."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any, NamedTuple, TypeVar

from msgspec import DecodeError, msgpack

from asyncguard._cache import Cache
from asyncguard._core.stats.records import LoaderStats, Stats
from asyncguard._fleet.roll_call import Answer, RollCall

T = TypeVar("T")
Record = TypeVar("Record", Stats, LoaderStats)

# These describe the present. All others only rise.
_GAUGES = frozenset({"running", "queued", "waiters", "limit", "redis", "memory_entries", "memory_bytes"})


class Process(NamedTuple):
    name: str
    stats: Stats


class Fleet(NamedTuple):
    processes: dict[str, Process]  # by `Answer.process`
    silent: int | None  # listeners
    seconds: float | None = None  # that the counts cover. None is since each process began
    left_out: int = 0  # processes that answered only at the start or the end of those

    @classmethod
    def of(cls, call: RollCall) -> "Fleet":
        caches: dict[tuple[str, str], dict[int, Stats]] = {}
        answers = _bodies(call, Stats)
        for answer, stats in answers:
            caches.setdefault((answer.name, answer.process), {})[answer.cache] = stats
        processes = {
            id: Process(name, total([*each.values()])) for (name, id), each in sorted(caches.items())
        }
        unreadable = len(call.answers) - len(answers)
        return cls(processes, None if call.silent is None else call.silent + unreadable)

    def since(self, before: "Fleet", seconds: float) -> "Fleet":
        processes = {
            id: Process(name, _difference(stats, before.processes[id].stats))
            for id, (name, stats) in self.processes.items()
            if id in before.processes
        }
        return Fleet(processes, self.silent, seconds, len(self.processes.keys() ^ before.processes.keys()))

    @property
    def total(self) -> Stats:
        return total([process.stats for process in self.processes.values()])


async def look_up(
    cache: Cache, topic: str, names: Collection[str], kind: type[dict[str, T]], wait: float
) -> dict[str, T]:
    """What any process knows of these names. Nothing, if the channel is refused."""
    try:
        async with cache._backend.survey() as server:
            call = await server.ask(topic, sorted(names), wait)
    except ConnectionError:
        return {}
    return {name: item for _, body in _bodies(call, kind) for name, item in body.items()}


def _bodies(call: RollCall, kind: type[T]) -> list[tuple[Answer, T]]:
    """Those that are of this kind. Another release's may not be."""
    found = []
    for answer in call.answers:
        with suppress(DecodeError, UnicodeDecodeError, RecursionError):
            found.append((answer, msgpack.decode(answer.body, type=kind)))
    return found


def total(records: Sequence[Record]) -> Record:
    """Of one or more."""
    names = [field.name for field in fields(records[0])]
    return type(records[0])(**{name: _sum([getattr(each, name) for each in records]) for name in names})


def _sum(values: list[Any]) -> Any:
    first = values[0]
    if isinstance(first, LoaderStats):
        return total(values)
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
