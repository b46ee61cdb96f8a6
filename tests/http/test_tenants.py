"""Pages of a cache whose partition is set inside the middleware."""

from contextvars import ContextVar, copy_context
from functools import partial

import pytest
from fastapi import Depends, FastAPI, Request, Response

from asyncguard import Cache, CacheMiddleware, Rule
from tests.http.support import Origin, get

A, B = {"host": "a"}, {"host": "b"}


def site(cache, tenant, header="host", **options):
    async def choose(request: Request):
        tenant.set(request.headers.get(header, "public"))

    app = FastAPI(dependencies=[Depends(choose)])
    app.add_middleware(CacheMiddleware, cache=cache)

    @cache.cached(ttl=60)
    async def name():
        return tenant.get()

    @app.get("/")
    @cache.page(ttl=60, tags=["rule"], **options)
    async def home(response: Response):
        response.headers["cache-tag"] = "header"
        cache.add_tags("added")
        return await name()

    @app.post("/")
    async def write(): ...

    @app.post("/drop/{what}")
    async def drop(what: str):
        if what == "call":
            await name.invalidate()
        else:
            await (cache.invalidate_path("/") if what == "path" else cache.invalidate_tags(what))

    return app


@pytest.mark.parametrize(
    "url", ["/", *(f"/drop/{what}" for what in ("path", "rule", "header", "added", "call"))]
)
@pytest.mark.parametrize("kind", ["no default", "default", "function", "replaced"])
async def test_tenants_get_their_own_pages_and_can_drop_them(redis, kind, url):
    tenant = ContextVar("tenant") if kind == "no default" else ContextVar("tenant", default="public")
    if kind == "replaced":
        tenant.set("outer")
    async with Cache(
        redis.url, partition=(lambda: tenant.get()) if kind == "function" else tenant.get
    ) as cache:
        app = site(cache, tenant)
        replies = [await get(app, "/", host) for host in (A, B) * 3]
        assert [reply.text for reply in replies] == ['"a"', '"b"'] * 3
        assert [reply.outcome for reply in replies[4:]] == ["hit", "hit"]
        assert (await get(app, url, A, method="POST")).status == 200
        assert (await get(app, "/", A)).outcome != "hit"


@pytest.mark.parametrize(
    "reading",
    [
        lambda tenant: tenant.get,
        lambda tenant: lambda: tenant.get("public"),
        lambda tenant: lambda: copy_context().get(tenant, "public"),
        lambda tenant: partial(tenant.get, "public"),
    ],
)
async def test_anyone_does_not_reach_across_tenants(redis, reading):
    tenant = ContextVar("tenant")
    async with Cache(redis.url, partition=reading(tenant)) as cache:
        app = site(cache, tenant, "x-tenant", anyone=True)
        replies = [await get(app, "/", headers) for headers in ({}, {"x-tenant": "a"}, {"x-tenant": "b"}, {})]
        assert [reply.text for reply in replies] == ['"public"', '"a"', '"b"', '"public"']


async def test_a_partition_that_is_set_outside_keeps_its_invalidations_to_itself(redis):
    tenant = ContextVar("tenant")
    async with Cache(redis.url, partition=tenant.get) as cache:
        app = site(cache, tenant)
        tenant.set("a")
        await get(app, "/", A)
        tenant.set("b")
        await get(app, "/", B, method="POST")
        await cache.invalidate_tags("rule")
        tenant.set("a")
        assert (await get(app, "/", A)).outcome == "hit"


class Settings:
    region = "eu"

    def get_region(self):
        return self.region.upper()


@pytest.mark.parametrize("partition", [lambda: "eu", lambda: Settings.region, Settings().get_region])
async def test_a_constant_partition_is_not_told_from_a_default(redis, partition, caplog):
    async with Cache(redis.url, partition=partition) as cache:
        app = CacheMiddleware(Origin(), cache, [Rule("/", ttl=60, anyone=True)])
        assert [(await get(app, "/")).text for _ in range(2)] == ["1", "1"]
        assert [(await get(app, "/", {"authorization": name})).text for name in "ab"] == ["2", "3"]
        await cache.invalidate_path("/")
        assert (await get(app, "/")).text == "4"
    assert caplog.text.count("Cache(namespace=...)") == 1
