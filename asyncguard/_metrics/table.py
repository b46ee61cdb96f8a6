"""The metrics that every exporter publishes, read from `cache.stats()`. No label holds a key."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from asyncguard._cache import Cache
from asyncguard._core.stats.records import LoaderStats, Stats

Labels: TypeAlias = dict[str, str]
Readings: TypeAlias = Iterator[tuple[Labels, float]]
Snapshot: TypeAlias = list[tuple[Labels, Stats]]
Read: TypeAlias = Callable[[Snapshot], Readings]


class Metric(NamedTuple):
    name: str
    kind: Literal["counter", "gauge"]
    unit: str  # in UCUM. An exporter adds it to the name, unless it is in braces or ends the name already.
    description: str
    read: Read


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


def per_loader(field: str) -> Read:
    return lambda snapshot: ((labels, getattr(loader, field)) for labels, loader in loaders(snapshot))


def split_by(label: str, counts: Callable[[LoaderStats], Mapping[str, int]]) -> Read:
    return lambda snapshot: (
        ({**labels, label: value}, count)
        for labels, loader in loaders(snapshot)
        for value, count in counts(loader).items()
    )


def load_buckets(loader: LoaderStats) -> dict[str, int]:
    return {**{str(bound): count for bound, count in loader.load_times.items()}, "+Inf": loader.loads_ended}


def _per_cache(field: str) -> Read:
    return lambda snapshot: ((labels, getattr(stats, field)) for labels, stats in snapshot)


def _away(snapshot: Snapshot) -> Readings:
    return ((labels, int(stats.redis == "away")) for labels, stats in snapshot)


_hits = split_by("tier", lambda loader: {"memory": loader.memory_hits, "redis": loader.redis_hits})
_unstored = split_by("reason", lambda loader: loader.unstored)

_bypassed = split_by("reason", lambda loader: loader.bypassed)
_loads = split_by("cause", lambda loader: {"cold": 0, **loader.load_causes})


def _limits(snapshot: Snapshot) -> Readings:
    return ((labels, loader.limit) for labels, loader in loaders(snapshot) if loader.limit is not None)


def _invalidations(snapshot: Snapshot) -> Readings:
    for labels, stats in snapshot:
        for kind, count in stats.invalidations.items():
            yield {**labels, "kind": kind}, count


def _counter(name: str, unit: str, description: str, read: Read | None = None) -> Metric:
    return Metric(name, "counter", unit, description, read or per_loader(name))


def _gauge(name: str, unit: str, description: str, read: Read | None = None) -> Metric:
    return Metric(name, "gauge", unit, description, read or per_loader(name))


METRICS = (
    _counter("calls", "{call}", "All calls and requests."),
    _counter("hits", "{call}", "Calls served a fresh value.", _hits),
    _counter("merged", "{call}", "Calls served by another caller's load."),
    _counter("stale", "{call}", "Calls served a value past its ttl."),
    _counter("rejected", "{call}", "Ids that a filter turned away."),
    _counter("shed", "{call}", "Calls that gave up after max_wait."),
    _counter("bypassed", "{call}", "Calls that went past the cache.", _bypassed),
    _counter("mismatches", "{entry}", "Entries that verify found outdated."),
    _counter("loads", "{load}", "Loads begun.", _loads),
    _counter("absent", "{load}", "Loads that found no row."),
    _counter("errors", "{load}", "Loads that raised."),
    _counter("hidden_errors", "{load}", "Errors hidden by an older value."),
    _counter("unstored", "{load}", "Loaded values that were not stored.", _unstored),
    _gauge("loads_running", "{load}", "Loads that have a place under the limit.", per_loader("running")),
    _gauge("loads_queued", "{load}", "Loads that wait for a place.", per_loader("queued")),
    _gauge("loads_limit", "{load}", "The most loads that may run at once now.", _limits),
    _gauge("waiters", "{call}", "Callers that wait for another caller's load."),
    _counter(
        "invalidations", "{invalidation}", "Keys, tags and tables that were invalidated.", _invalidations
    ),
    _gauge("redis_away", "{state}", "1 while Redis is away.", _away),
    _counter("redis_outages", "{outage}", "Times that Redis went away.", _per_cache("outages")),
    _gauge("queued", "{change}", "Invalidations and additions that wait.", _per_cache("queued")),
    _gauge("memory_entries", "{entry}", "Entries in the memory tier.", _per_cache("memory_entries")),
    _gauge("memory_bytes", "By", "The memory tier's size.", _per_cache("memory_bytes")),
)
