import asyncio
import contextlib

import httpx
import pytest
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import Response
from starlette.routing import Route

from asyncguard import Cache, CacheMiddleware, Rule
from asyncguard.opentelemetry import instrument
from tests.support import eventually


class Spans:
    def __init__(self, cache):
        self.exporter, self.provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.start = self.provider.get_tracer("app").start_as_current_span
        instrument(cache, meter_provider=MeterProvider(shutdown_on_exit=False), tracer_provider=self.provider)

    def query(self):
        with self.start("query"):
            pass

    @property
    def loads(self):
        return [span for span in self.exporter.get_finished_spans() if span.name.startswith("load ")]

    def of(self, name):
        return [span.attributes.get(f"asyncguard.{name}") for span in self.loads]

    def paths(self):
        """For each span that is no parent, the first words of the names from its root down."""
        spans = {span.context.span_id: span for span in self.exporter.get_finished_spans()}
        parents = {span.parent.span_id for span in spans.values() if span.parent}

        def path(span):
            return (f"{path(spans[span.parent.span_id])} > " if span.parent else "") + span.name.split()[0]

        return [path(span) for id, span in spans.items() if id not in parents]


@pytest.fixture
def spans(cache):
    return Spans(cache)


async def test_a_load_has_a_span_around_its_queries_and_a_hit_or_a_waiter_has_none(cache, spans):
    @cache.cached(key="user:{name}", ttl=600)
    async def get(name: str):
        await asyncio.sleep(0)
        spans.query()
        return name

    with spans.start("request"):
        await asyncio.gather(get("secret"), get("secret"))
        await get("secret")
        await get.invalidate("secret")
        await get("secret")
        spans.query()
    assert spans.paths() == ["request > load > query", "request > load > query", "request > query"]
    (name,) = cache.stats().loaders
    assert spans.loads[0].name == f"load {name}"
    assert dict(spans.loads[0].attributes) == {
        "asyncguard.cache": "asyncguard",
        "asyncguard.loader": name,
        "asyncguard.cause": "cold",
        "asyncguard.outcome": "loaded",
    }
    assert spans.of("cause") == ["cold", "invalidated"]


def test_blocking_loads_nest(cache, spans):
    @cache.cached_many(key="row:{id}", ttl=600)
    def rows(ids: list[int]):
        spans.query()
        return {id: id for id in ids}

    @cache.cached(ttl=600)
    def outer():
        return len(rows([1, 2, 3]))

    with spans.start("request"):
        assert outer() == 3
        spans.query()
    assert spans.paths() == ["request > load > load > query", "request > query"]
    assert spans.of("batch_size") == [3, None]


async def test_a_batch_has_one_span_for_the_ids_that_it_loads(cache, spans):
    @cache.cached_many(key="row:{id}", ttl=600)
    async def rows(ids: list[int]):
        spans.query()
        return {id: 1 / id for id in ids if id != 1}

    await rows([1, 2])
    await rows(list(range(1, 300)))
    await rows.invalidate([5, 6, 7])
    await rows([5, 6, 7])
    with pytest.raises(ZeroDivisionError):
        await rows([0, -1])
    assert spans.paths() == ["load > query"] * 4
    assert spans.of("batch_size") == [2, 297, 3, 2]
    assert spans.of("cause") == ["cold", "cold", "invalidated", "cold"]
    assert spans.of("outcome") == ["loaded", "loaded", "loaded", "error"]


@pytest.mark.parametrize(
    ("result", "outcome"),
    [(1, "loaded"), (None, "absent"), (KeyError(), "absent"), (OSError(), "error")],
)
async def test_an_error_is_recorded_and_not_found_is_none(cache, spans, result, outcome):
    async def load():
        if isinstance(result, Exception):
            raise result
        return result

    with contextlib.suppress(KeyError, OSError):
        await cache.get_or_load("secret", load, ttl=600, not_found=KeyError)
    (span,), is_error = spans.loads, outcome == "error"
    assert (span.name, spans.of("outcome")) == ("load get_or_load", [outcome])
    assert span.status.is_ok is not is_error
    assert span.attributes.get("error.type") == ("OSError" if is_error else None)
    assert [event.name for event in span.events] == ["exception"] * is_error


async def test_a_cancelled_load_is_no_error(cache, spans):
    started = asyncio.Event()

    async def load():
        started.set()
        await asyncio.Event().wait()

    task = asyncio.create_task(cache.get_or_load("a", load, ttl=600))
    await started.wait()
    task.cancel()
    await asyncio.wait([task])
    assert spans.of("outcome") == ["cancelled"]
    assert spans.loads[0].status.is_ok


async def test_a_background_reload_belongs_to_the_request_that_began_it(cache, spans):
    @cache.cached(ttl=0.02, stale_while_revalidate=600)
    async def get():
        spans.query()
        return 1

    async def reloads():
        return await get() and len(spans.loads) > 1

    async with cache:
        with spans.start("request"):
            await eventually(reloads)
    assert spans.of("cause")[:2] == ["cold", "expired"]
    assert spans.paths()[:2] == ["request > load > query"] * 2


async def test_a_jobs_loads_do_not_join_the_trace_in_which_it_was_declared(cache, spans):
    @cache.cached(ttl=600)
    async def get():
        spans.query()
        return 1

    with spans.start("startup") as startup:
        get.keep_warm(every=600)
    async with cache:
        load, *_ = await eventually(lambda: spans.loads)
    assert spans.paths() == ["startup", "load > query"]
    assert [link.context for link in load.links] == [startup.get_span_context()]


@pytest.mark.parametrize(
    ("answer", "outcome", "error"),
    [
        ("200", "loaded", None),
        ("404", "absent", None),
        ("cookie", "unshared", None),
        ("500", "error", "AppFailed"),
        ("raise", "error", "OSError"),
    ],
)
async def test_a_page_has_a_span_under_its_rules_pattern(cache, spans, answer, outcome, error):
    async def page(request):
        spans.query()
        if answer == "raise":
            raise OSError
        if answer == "cookie":
            return Response("page", headers={"set-cookie": "a=b"})
        return Response("page", int(answer))

    middleware = Middleware(CacheMiddleware, cache=cache, rules=[Rule("/pages/{name}", ttl=600)])
    app = Starlette(routes=[Route("/pages/{name}", page)], middleware=[middleware])
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    async with cache, httpx.AsyncClient(transport=transport, base_url="http://shop") as client:
        with spans.start("request"):
            await client.get("/pages/secret")
    (span,) = spans.loads
    assert (span.name, spans.of("outcome")) == ("load /pages/{name}", [outcome])
    assert span.attributes.get("error.type") == error
    assert spans.paths()[0] == "request > load > query"
    assert "secret" not in span.to_json()


async def test_spans_outlive_configure_and_tell_of_an_outage(own_redis):
    spans = Spans(cache := Cache())
    own_redis.kill()
    cache.configure(own_redis.url)
    async with cache:
        await cache.get_or_load("a", lambda: 1, ttl=600)
    assert spans.of("cause") == ["Redis away"]


@pytest.mark.parametrize("method", ["on_start", "on_end"])
async def test_a_broken_span_processor_breaks_no_load(cache, spans, method, caplog):
    spans.provider.add_span_processor(type("Broken", (SpanProcessor,), {method: lambda *_, **__: 1 / 0})())
    assert await cache.get_or_load("a", lambda: 1, ttl=600) == 1
    assert await cache.get_or_load("a", lambda: 2, ttl=600) == 1
    assert "ZeroDivisionError" in caplog.text


async def test_with_spans_turned_off_queries_stay_under_their_request(cache, spans):
    meters = MeterProvider(shutdown_on_exit=False)
    instrument(cache, meter_provider=meters, tracer_provider=trace.NoOpTracerProvider())
    with spans.start("request"):
        await cache.get_or_load("a", spans.query, ttl=600)
    assert spans.paths() == ["request > query"]


async def test_every_instrument_has_a_unit_that_leaves_its_name_as_it_is():
    cache, reader = Cache(), InMemoryMetricReader()
    instrument(cache, meter_provider=MeterProvider([reader], shutdown_on_exit=False))
    await cache.get_or_load("a", lambda: 1, ttl=600)
    metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    units = {metric.name: metric.unit for metric in metrics if not metric.unit.startswith("{")}
    assert units == {"asyncguard.load_seconds": "s", "asyncguard.memory_bytes": "By"}


GLOBALS = """
import os
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from asyncguard import Cache
from asyncguard.opentelemetry import instrument

meters, tracers = MeterProvider([reader := InMemoryMetricReader()]), TracerProvider()
tracers.add_span_processor(SimpleSpanProcessor(exporter := InMemorySpanExporter()))
a, b = Cache(namespace="a"), Cache(namespace="b")

def labels(name):
    found = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    (metric,) = [each for each in found if each.name == "asyncguard.memory_entries"]
    return sorted(point.attributes[name] for point in metric.data.data_points)
"""
SET = "metrics.set_meter_provider(meters); trace.set_tracer_provider(tracers)"


@pytest.mark.parametrize(
    "steps",
    [
        f"instrument(a); {SET}; instrument(b); instrument(a)",
        f"instrument(a); instrument(b, meter_provider=meters); {SET}",
        f"instrument(a, meter_provider=meters); {SET}; instrument(b)",
    ],
    ids=["global", "named second", "named first"],
)
def test_caches_from_before_and_after_the_providers_were_set_are_kept(script, steps):
    result = script(f"""{GLOBALS}{steps}
for cache in (a, b):
    cache.cached(key="one", ttl=600)(lambda: 1)()
print(labels("cache"), [span.attributes["asyncguard.cache"] for span in exporter.get_finished_spans()])
""")
    assert result.stdout == "['a', 'b'] ['a', 'b']\n"


def test_a_forked_worker_has_series_of_its_own(script):
    result = script(f"""{GLOBALS}{SET}; instrument(a)
print(*labels("worker"), flush=True)
if not os.fork():
    print(*labels("worker"), flush=True)
    os._exit(0)
os.wait()
""")
    parent, child = result.stdout.split()
    assert parent != child


async def test_a_span_hides_a_token_that_an_error_quotes(cache, spans):
    @cache.cached(key="profile:{token}", ttl=600)
    async def profile(token: str):
        raise ConnectionError(f"no answer from /me?token={token}")

    with pytest.raises(ConnectionError):
        await profile("hunter" + str(2))
    assert "/me?token=<hidden>" in spans.loads[0].to_json()
    assert "hunter2" not in spans.loads[0].to_json()
