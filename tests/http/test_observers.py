"""Real tracing and logging outside the middleware cost no hits. Each has a process, as they patch globals."""

import asyncio
import logging
from logging.handlers import BufferingHandler
from uuid import uuid4

import pytest
import sentry_sdk
import structlog
from asgi_correlation_id import CorrelationIdMiddleware, correlation_id
from fastapi import FastAPI
from opentelemetry.instrumentation.asgi import OpenTelemetryMiddleware
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sentry_sdk.integrations.asgi import SentryAsgiMiddleware
from sentry_sdk.transport import Transport
from starlette.responses import PlainTextResponse

from asyncguard import Cache, CacheMiddleware, Rule
from tests.http.support import Origin, visit
from tests.http.test_frameworks import django_site, litestar_site, quart_site, serving
from tests.support import Worker


def fastapi_site(cache, folder):
    app = FastAPI(lifespan=cache.lifespan)
    app.add_middleware(CacheMiddleware, cache=cache)

    @app.get("/posts/{id}")
    @cache.page(ttl=60)
    async def post(id: int):
        return "old"

    return app


def with_structlog(app):
    async def logged(scope, receive, send):
        structlog.contextvars.clear_contextvars()
        if scope["type"] == "http":
            structlog.contextvars.bind_contextvars(request_id=str(uuid4()), ip=scope["client"][0])
        await app(scope, receive, send)

    return logged


def observed(site, url, folder):
    envelopes, spans, provider = [], InMemorySpanExporter(), TracerProvider()

    class Kept(Transport):
        def capture_envelope(self, envelope):
            envelopes.append(envelope)

    async def main():
        async with serving(app) as served:
            outcomes = []
            for number in range(20):
                trace = f"00-{uuid4().hex}-{uuid4().hex[:16]}-01"
                reply = await visit(
                    served, "/posts/1", {"traceparent": trace}, client=(f"192.0.2.{number}", 1)
                )
                assert (reply.status, "x-request-id" in reply.headers) == (200, True)
                outcomes.append(reply.outcome)
            return outcomes

    sentry_sdk.init("http://key@127.0.0.1/1", transport=Kept, traces_sample_rate=1)
    provider.add_span_processor(SimpleSpanProcessor(spans))
    app = CorrelationIdMiddleware(with_structlog(site(Cache(url), folder)))
    app = SentryAsgiMiddleware(OpenTelemetryMiddleware(app, tracer_provider=provider), asgi_version=3)
    logging.getLogger("asyncguard").addHandler(log := BufferingHandler(100))
    outcomes = asyncio.run(main())
    sentry_sdk.flush()
    assert (outcomes[1:], [record.getMessage() for record in log.buffer]) == (["hit"] * 19, []), (
        outcomes,
        log.buffer,
    )
    assert envelopes
    assert len(spans.get_finished_spans()) >= 20


@pytest.mark.parametrize("site", [fastapi_site, django_site, litestar_site, quart_site])
def test_twenty_visitors_get_nineteen_hits(site, redis, tmp_path):
    with Worker(observed, site, redis.url, tmp_path) as worker:
        worker.result()


async def test_a_page_that_prints_its_correlation_id_is_not_shared(cache):
    origin = Origin(lambda request: PlainTextResponse(correlation_id.get()))
    app = CorrelationIdMiddleware(CacheMiddleware(origin, cache, [Rule("/", ttl=60)]))
    for _ in range(4):
        reply = await visit(app)
        assert reply.text == reply.headers["x-request-id"]
