"""OpenTelemetry metrics and spans: `instrument(cache)`."""

import os
import socket
from functools import partial
from weakref import WeakKeyDictionary

from asyncguard._cache import Cache
from asyncguard._metrics.table import METRICS, Caches, Metric, load_buckets, per_loader, split_by

try:
    from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation, get_meter_provider
    from opentelemetry.trace import TracerProvider, get_tracer
except ImportError as error:
    raise ImportError(
        "asyncguard.opentelemetry needs an extra: pip install 'asyncguard[opentelemetry]'"
    ) from error

from asyncguard._metrics.spans import start_span

__all__ = ["instrument"]

# OpenTelemetry has no histogram that can be observed, so its parts are counters.
_within = split_by("le", load_buckets)
_LOAD_TIMES = (
    Metric("load_seconds", "counter", "s", "Time spent in loads.", per_loader("load_seconds")),
    Metric("loads_within", "counter", "{load}", "Loads that took at most `le` seconds.", _within),
)
# The global provider is a stand-in until the application sets one, so its caches are kept apart.
_ON_THE_GLOBAL_PROVIDER: list[Cache] = []
_ON_OTHER_PROVIDERS: WeakKeyDictionary[MeterProvider, list[Cache]] = WeakKeyDictionary()


def instrument(
    *caches: Cache, meter_provider: MeterProvider | None = None, tracer_provider: TracerProvider | None = None
) -> None:
    """Give OpenTelemetry the counts of `cache.stats()`, and a span for each load.

    Call it before or after you set the global providers, and again for more caches. It adds nothing to a
    hit: the counts are read at each collection.

    The metrics are `asyncguard.hits` and so on. Each process reports its own, with its host name and
    process id in the attribute `worker`, so add them up in your queries.

    A span is named `load` and the function's name or the rule's pattern. It is current while the loader
    runs, so the spans of its queries are its children. A batch has one span for each call of its loader.
    The attributes hold no key or argument:

    - `asyncguard.cache` and `asyncguard.loader`: the namespace, and that name or pattern.
    - `asyncguard.cause`: as in `LoaderStats.load_causes`. For a batch, that of one of its ids.
    - `asyncguard.batch_size`: for a batch, the number of ids that its loader was given.
    - `asyncguard.outcome`: `loaded`, `absent` (None, `not_found`, or a missing page), `unshared` (a page
      that is for its own client alone), `cancelled` or `error`.

    An error also sets the span's status and `error.type`, and is recorded with its message and traceback.

    Args:
        *caches: One or more caches. The metrics' attribute `cache` is each one's namespace, with `#2` added
            if the second repeats an earlier one, and so on.
        meter_provider: Where the metrics go. By default, the global provider.
        tracer_provider: Where the spans go. By default, the one that an earlier call gave for the cache, or
            else the global provider. Pass `NoOpTracerProvider()` to have no spans.
    """
    checked = list(Caches(caches))
    _add_metrics(checked, meter_provider or get_meter_provider())
    start = partial(start_span, get_tracer("asyncguard", tracer_provider=tracer_provider))
    for cache in checked:
        if tracer_provider is not None or cache._engine.tracing.start is None:
            cache._engine.tracing.start = start


def _add_metrics(caches: list[Cache], provider: MeterProvider) -> None:
    is_global = provider is get_meter_provider()
    if not _caches_of(provider):  # a meter ignores a second instrument of one name
        meter = provider.get_meter("asyncguard")
        for metric in (*METRICS, *_LOAD_TIMES):
            name = f"asyncguard.{metric.name}"
            callbacks = [partial(_observe, None if is_global else provider, metric)]
            if metric.kind == "gauge":
                meter.create_observable_gauge(name, callbacks, metric.unit, metric.description)
            else:
                meter.create_observable_counter(name, callbacks, metric.unit, metric.description)
    (_ON_THE_GLOBAL_PROVIDER if is_global else _ON_OTHER_PROVIDERS.setdefault(provider, [])).extend(caches)


def _caches_of(provider: MeterProvider) -> list[Cache]:
    """Another provider may have become the global one."""
    own = _ON_OTHER_PROVIDERS.get(provider, [])
    return [*_ON_THE_GLOBAL_PROVIDER, *own] if provider is get_meter_provider() else own


def _observe(provider: MeterProvider | None, metric: Metric, options: CallbackOptions) -> list[Observation]:
    if not (caches := _caches_of(provider or get_meter_provider())):
        return []  # `instrument` is still at work in another thread
    # The resource may not tell workers apart: older SDKs give it no `service.instance.id`, and one that is
    # configured is the same for all the workers of a server.
    worker = {"worker": f"{socket.gethostname()}:{os.getpid()}"}
    return [Observation(value, labels | worker) for labels, value in metric.read(Caches(caches).snapshot())]
