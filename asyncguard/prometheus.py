"""Prometheus metrics: `REGISTRY.register(CacheCollector(cache))`."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from asyncguard._cache import Cache
from asyncguard._metrics.table import Caches

try:
    from prometheus_client import CollectorRegistry, Metric
    from prometheus_client.multiprocess import MultiProcessCollector
    from prometheus_client.registry import Collector, RestrictedRegistry
except ImportError as error:
    raise ImportError("asyncguard.prometheus needs an extra: pip install 'asyncguard[prometheus]'") from error

from asyncguard._metrics.families import families
from asyncguard._metrics.multiprocess import shared_publisher

__all__ = ["CacheCollector"]


class CacheCollector(Collector):
    """Gives the counts of `cache.stats()` to Prometheus, as `asyncguard_hits_total` and so on.

    Make it once, where each worker imports it: `REGISTRY.register(CacheCollector(cache))`. It adds nothing
    to a cached call, and does not use Redis.

    With several workers on one port, start the server with `PROMETHEUS_MULTIPROC_DIR` naming a directory
    for this application alone. Each worker then writes its counts there once a second, and any scrape gives
    the totals of all. That also holds if `MultiProcessCollector` or prometheus-fastapi-instrumentator
    serves the scrape, and nothing is counted twice.

    Counters keep what a dead worker had written. Gauges leave it out after about six seconds. They are
    sums, except that `asyncguard_redis_away` is 1 if Redis is away for any worker.

    Args:
        *caches: One or more caches. The label `cache` is each one's namespace, with `#2` added if the
            second repeats an earlier one, and so on.

    Raises:
        ValueError: `PROMETHEUS_MULTIPROC_DIR` is set, and that directory cannot be made or written to.
    """

    def __init__(self, *caches: Cache) -> None:
        self._caches = Caches(caches)
        self._publisher = shared_publisher()
        if self._publisher is not None:
            self._publisher.add(self._caches)

    def describe(self) -> list[Metric]:
        """The registry calls this to learn which collector a scrape with `?name[]=` should ask."""
        if self._publisher is None:
            return list(families([]))
        # With names, the registry would refuse a MultiProcessCollector that finds them too. So join the
        # collectors that it asks for any name.
        registry = _variables_of(CollectorRegistry.register).get("self")
        if self not in (nameless := getattr(registry, "_collectors_without_names", [])):
            nameless.append(self)
        return []

    def collect(self) -> Iterator[Metric]:
        """The registry calls this at each scrape."""
        if self._publisher is None:
            yield from families(self._caches.snapshot())
            return
        self._publisher.publish()
        if _scrape_reads_the_files():
            return
        names = set(self._caches.names().values())
        for family in self._publisher.totals():
            family.samples = [sample for sample in family.samples if sample.labels["cache"] in names]
            yield family


def _scrape_reads_the_files() -> bool:
    """Whether this scrape also asks a `MultiProcessCollector`, which gives our totals too."""
    scrape = _variables_of(CollectorRegistry.collect, RestrictedRegistry.collect)
    return any(isinstance(collector, MultiProcessCollector) for collector in scrape.get("collectors", ()))


def _variables_of(*callers: Callable[..., Any]) -> Mapping[str, Any]:
    """A collector is never told its registry, and may be in several. So only the stack can say."""
    frame, codes = inspect.currentframe(), [caller.__code__ for caller in callers]
    while frame is not None and frame.f_code not in codes:
        frame = frame.f_back
    return {} if frame is None else frame.f_locals
