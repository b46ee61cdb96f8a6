"""The metrics that every exporter publishes, read from `cache.stats()`. No label holds a key."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from asyncguard._cache import Cache
from asyncguard._core.stats import LoaderStats, Stats

Labels: TypeAlias = dict[str, str]
Readings: TypeAlias = Iterator[tuple[Labels, float]]
Snapshot: TypeAlias = list[tuple[Labels, Stats]]


class Metric(NamedTuple):
    name: str
    kind: Literal["counter", "gauge"]
    description: str
    read: Callable[[Snapshot], Readings]


class Caches:
    """The caches of one exporter, each labelled with its namespace."""

    def __init__(self, caches: Sequence[Cache]) -> None:
        self._caches: list[Cache] = []
        self.add(caches)

    def add(self, caches: Sequence[Cache]) -> None:
        if not caches or not all(isinstance(cache, Cache) for cache in caches):
            raise TypeError("pass one or more Cache objects, each as an argument of its own")
        self._caches = list(dict.fromkeys([*self._caches, *caches]))

    def snapshot(self) -> Snapshot:
        # Read late, as `configure` may set it after the exporter was made.
        names = [cache._engine.options.namespace for cache in self._caches]
        return [
            ({"cache": f"{name}#{index + 1}" if name in names[:index] else name}, cache.stats())
            for index, (name, cache) in enumerate(zip(names, self._caches, strict=True))
        ]


def loaders(snapshot: Snapshot) -> Iterator[tuple[Labels, LoaderStats]]:
    for labels, stats in snapshot:
        for name, loader in stats.loaders.items():
            yield {**labels, "loader": name}, loader


def per_loader(field: str) -> Callable[[Snapshot], Readings]:
    return lambda snapshot: ((labels, getattr(loader, field)) for labels, loader in loaders(snapshot))


def split_by(
    label: str, counts: Callable[[LoaderStats], Mapping[str, int]]
) -> Callable[[Snapshot], Readings]:
    return lambda snapshot: (
        ({**labels, label: value}, count)
        for labels, loader in loaders(snapshot)
        for value, count in counts(loader).items()
    )


def load_buckets(loader: LoaderStats) -> dict[str, int]:
    return {**{str(bound): count for bound, count in loader.load_times.items()}, "+Inf": loader.loads_ended}


def _per_cache(read: Callable[[Stats], float]) -> Callable[[Snapshot], Readings]:
    return lambda snapshot: ((labels, read(stats)) for labels, stats in snapshot)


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


METRICS = (
    Metric("calls", "counter", "All calls and requests.", per_loader("calls")),
    Metric("hits", "counter", "Calls served a fresh value.", _hits),
    Metric("merged", "counter", "Calls served by another caller's load.", per_loader("merged")),
    Metric("stale", "counter", "Calls served a value past its ttl.", per_loader("stale")),
    Metric("rejected", "counter", "Ids that a filter turned away.", per_loader("rejected")),
    Metric("shed", "counter", "Calls that gave up after max_wait.", per_loader("shed")),
    Metric("bypassed", "counter", "Calls that went past the cache.", _bypassed),
    Metric("mismatches", "counter", "Entries that verify found outdated.", per_loader("mismatches")),
    Metric("loads", "counter", "Loads begun.", _loads),
    Metric("absent", "counter", "Loads that found no row.", per_loader("absent")),
    Metric("errors", "counter", "Loads that raised.", per_loader("errors")),
    Metric("hidden_errors", "counter", "Errors hidden by an older value.", per_loader("hidden_errors")),
    Metric("unstored", "counter", "Loaded values that were not stored.", _unstored),
    Metric("loads_running", "gauge", "Loads that have a place under the limit.", per_loader("running")),
    Metric("loads_queued", "gauge", "Loads that wait for a place.", per_loader("queued")),
    Metric("loads_limit", "gauge", "The most loads that may run at once now.", _limits),
    Metric("waiters", "gauge", "Callers that wait for another caller's load.", per_loader("waiters")),
    Metric("invalidations", "counter", "Keys, tags and tables that were invalidated.", _invalidations),
    Metric("redis_away", "gauge", "1 while Redis is away.", _per_cache(lambda s: int(s.redis == "away"))),
    Metric("redis_outages", "counter", "Times that Redis went away.", _per_cache(lambda s: s.outages)),
    Metric("queued", "gauge", "Invalidations and additions that wait.", _per_cache(lambda s: s.queued)),
    Metric("memory_entries", "gauge", "Entries in the memory tier.", _per_cache(lambda s: s.memory_entries)),
    Metric("memory_bytes", "gauge", "The memory tier's size.", _per_cache(lambda s: s.memory_bytes)),
)
