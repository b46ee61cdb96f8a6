"""The metrics that every exporter publishes, read from `cache.stats()`. No label holds a key."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

from asyncguard._cache import Cache
from asyncguard._core.stats.records import LoaderStats, Stats

Labels: TypeAlias = dict[str, str]
Snapshot: TypeAlias = list[tuple[Labels, Stats]]


class Metric(NamedTuple):
    kind: Literal["counter", "gauge"]
    name: str
    unit: str  # in UCUM. An exporter adds it to the name, unless it is in braces or ends the name already.
    description: str
    read: Callable[[Any], Any] | None = None  # by default, the field that has its name
    by: str = ""  # the label, where the value is a mapping
    of: type = LoaderStats

    def readings(self, snapshot: Snapshot) -> Iterator[tuple[Labels, float]]:
        for labels, record in snapshot if self.of is Stats else loaders(snapshot):
            value = self.read(record) if self.read else getattr(record, self.name)
            if self.by:
                yield from (({**labels, self.by: part}, count) for part, count in value.items())
            elif value is not None:
                yield labels, value


class Caches:
    """The caches of one exporter, each labelled with its namespace."""

    def __init__(self, caches: Sequence[Cache]) -> None:
        if not caches or not all(isinstance(cache, Cache) for cache in caches):
            raise TypeError("pass one or more Cache objects, each as an argument of its own")
        self._caches = list(dict.fromkeys(caches))

    def __iter__(self) -> Iterator[Cache]:
        return iter(self._caches)

    def names(self) -> dict[Cache, str]:
        # Read late, as `configure` may set it after the exporter was made.
        names = [cache._engine.options.namespace for cache in self._caches]
        return {
            cache: f"{name}#{index + 1}" if name in names[:index] else name
            for index, (name, cache) in enumerate(zip(names, self._caches, strict=True))
        }

    def snapshot(self) -> Snapshot:
        return [({"cache": name}, cache.stats()) for cache, name in self.names().items()]


def loaders(snapshot: Snapshot) -> Iterator[tuple[Labels, LoaderStats]]:
    for labels, stats in snapshot:
        for name, loader in stats.loaders.items():
            yield {**labels, "loader": name}, loader


def load_buckets(loader: LoaderStats) -> dict[str, int]:
    return {**{str(bound): count for bound, count in loader.load_times.items()}, "+Inf": loader.loads_ended}


def _hits(loader: LoaderStats) -> dict[str, int]:
    return {"memory": loader.memory_hits, "redis": loader.redis_hits}


counter, gauge = partial(Metric, "counter"), partial(Metric, "gauge")

METRICS = (
    counter("calls", "{call}", "All calls and requests."),
    counter("hits", "{call}", "Calls served a fresh value.", _hits, by="tier"),
    counter("merged", "{call}", "Calls served by another caller's load."),
    counter("stale", "{call}", "Calls served a value past its ttl."),
    counter("rejected", "{call}", "Ids that a filter turned away."),
    counter("shed", "{call}", "Calls that gave up after max_wait."),
    counter("bypassed", "{call}", "Calls that went past the cache.", by="reason"),
    counter("mismatches", "{entry}", "Entries that verify found outdated."),
    counter("loads", "{load}", "Loads begun.", lambda each: {"cold": 0, **each.load_causes}, by="cause"),
    counter("absent", "{load}", "Loads that found no row."),
    counter("errors", "{load}", "Loads that raised."),
    counter("hidden_errors", "{load}", "Errors hidden by an older value."),
    counter("unstored", "{load}", "Loaded values that were not stored.", by="reason"),
    gauge("loads_running", "{load}", "Loads that have a place under the limit.", lambda each: each.running),
    gauge("loads_queued", "{load}", "Loads that wait for a place.", lambda each: each.queued),
    gauge("loads_limit", "{load}", "The most loads that may run at once now.", lambda each: each.limit),
    gauge("waiters", "{call}", "Callers that wait for another caller's load."),
    counter(
        "invalidations", "{invalidation}", "Keys, tags and tables that were invalidated.", by="kind", of=Stats
    ),
    gauge(
        "redis_away", "{state}", "1 while Redis is away.", lambda each: int(each.redis == "away"), of=Stats
    ),
    counter("redis_outages", "{outage}", "Times that Redis went away.", lambda each: each.outages, of=Stats),
    gauge("queued", "{change}", "Invalidations and additions that wait.", of=Stats),
    gauge("memory_entries", "{entry}", "Entries in the memory tier.", of=Stats),
    gauge("memory_bytes", "By", "The memory tier's size.", of=Stats),
)
