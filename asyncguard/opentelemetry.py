"""OpenTelemetry metrics and spans: `instrument(cache)`."""

import logging
import os
import socket
from functools import partial
from traceback import format_exception
from weakref import WeakKeyDictionary

from asyncguard._cache import Cache
from asyncguard._core.context.transactions import Borrowed
from asyncguard._core.stats.tracing import Result, Subject
from asyncguard._metrics.table import METRICS, Caches, Metric, counter, load_buckets
from asyncguard._secrets import masked_text

try:
    from opentelemetry import context, trace
    from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation, get_meter_provider
    from opentelemetry.trace import TracerProvider
except ImportError as error:
    raise ImportError(
        "asyncguard.opentelemetry needs an extra: pip install 'asyncguard[opentelemetry]'"
    ) from error

__all__ = ["instrument"]

logger = logging.getLogger("asyncguard")

# OpenTelemetry has no histogram that can be observed, so its parts are counters.
_LOAD_TIMES = (
    counter("load_seconds", "s", "Time spent in loads."),
    counter("loads_within", "{load}", "Loads that took at most `le` seconds.", load_buckets, by="le"),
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
    start = partial(_start_span, trace.get_tracer("asyncguard", tracer_provider=tracer_provider))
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
    return [
        Observation(value, labels | worker) for labels, value in metric.readings(Caches(caches).snapshot())
    ]


def _start_span(tracer: trace.Tracer, subject: Subject) -> "_LoadSpan | None":
    attributes = {
        f"asyncguard.{name}": value for name, value in subject._asdict().items() if value is not None
    }
    parent, links = None, []
    # A job runs in the context where it was declared. Its reloads must not add to that trace for days.
    if subject.cause == "refresh" and _has_ended(current := trace.get_current_span()):
        parent = trace.set_span_in_context(trace.INVALID_SPAN)
        links = [trace.Link(current.get_span_context())]
    try:
        span = tracer.start_span(f"load {subject.loader}", parent, attributes=attributes, links=links)
    except Exception:  # from the application's sampler or span processor
        logger.exception("The span of a load of %s could not be started", subject.loader)
        return None
    # With no tracer provider it is a dummy, which must not hide the caller's span from the loader.
    return _LoadSpan(span) if span.get_span_context().is_valid else None


class _LoadSpan:
    def __init__(self, span: trace.Span) -> None:
        self._span = span
        self._raised: Exception | None = None
        self._has_ended = False
        self._token = context.attach(trace.set_span_in_context(span))

    def leave(self, error: BaseException | None) -> None:
        context.detach(self._token)
        if isinstance(error, Exception) and not self._has_ended:
            self._raised = error

    def end(self, outcome: Result, error: Exception | None) -> None:
        # What a page's app has raised says more than the error that its waiters get, if they get any.
        error, self._raised, self._has_ended = self._raised or error, None, True
        if isinstance(error, Borrowed):  # the load starts again, in its caller's task
            outcome = "cancelled"
        elif error is not None and outcome != "absent":
            outcome = "error"
        try:
            self._span.set_attribute("asyncguard.outcome", outcome)
            if outcome == "error" and error is not None:
                self._span.set_attribute("error.type", type(error).__qualname__)
                self._span.set_status(trace.StatusCode.ERROR)
                texts = {
                    "exception.message": str(error),
                    "exception.stacktrace": "".join(format_exception(error)),
                }
                self._span.record_exception(error, {name: masked_text(text) for name, text in texts.items()})
            self._span.end()
        except Exception:  # the load has yet to release its lock and its waiters
            logger.exception("The span of a load could not be ended")


def _has_ended(span: trace.Span) -> bool:
    ids = span.get_span_context()
    return ids.trace_flags.sampled and not ids.is_remote and not span.is_recording()
