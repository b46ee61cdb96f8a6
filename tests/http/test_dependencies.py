"""What only pages do with their dependencies. tests/core/test_dependencies.py has the rest."""

import asyncio

import pytest
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse, Response

from asyncguard import CacheMiddleware, Rule
from tests.support import eventually
from tests.support.counts import total
from tests.support.nesting import CACHES, Outer, Prices, invalidate, open_cache, text_of


@pytest.fixture(params=CACHES)
async def cache(request):
    async with open_cache(request.param, request.getfixturevalue) as cache:
        yield cache


class Revalidating:
    """It answers 304 without the cached call that its body was built from."""

    def __init__(self, prices, control):
        self.prices, self.statuses = prices, []
        self.headers = {"etag": '"same"', "cache-control": control}
        self.busy = asyncio.Event()

    async def __call__(self, scope, receive, send):
        if scope["path"] == "/busy":
            self.statuses.append("busy")
            await self.busy.wait()
            response = PlainTextResponse("")
        elif "if-none-match" in Headers(scope=scope):
            response = Response(status_code=304, headers=self.headers)
        else:
            response = PlainTextResponse(str(await self.prices.first()), headers=self.headers)
        self.statuses.append(response.status_code)
        await response(scope, receive, send)


async def expired_page(app, origin, clock):
    assert [await text_of(app, "/p") for _ in range(2)] == ["1", "1"]
    assert origin.statuses == [200]
    origin.headers["cache-control"] = "max-age=60"
    clock.skip(20)


@pytest.mark.parametrize(
    ("cache", "change"),
    list(zip(CACHES, ["key", "tag", "key", "clear", "tag"], strict=True)),
    indirect=["cache"],
)
async def test_a_304_keeps_the_dependencies(cache, change, clock):
    prices = Prices(cache)
    origin = Revalidating(prices, "max-age=20")
    app = CacheMiddleware(origin, cache, [Rule("/{name}")])
    await expired_page(app, origin, clock)
    assert [await text_of(app, "/p") for _ in range(2)] == ["1", "1"]
    assert origin.statuses == [200, 304]
    prices.value = 2
    await invalidate(cache, prices, change, 1)
    assert await text_of(app, "/p") == "2"


@pytest.mark.parametrize("cache", ["no redis", "redis"], indirect=True)
async def test_a_304_does_not_revive_a_page_that_was_dropped_while_it_queued(cache, clock):
    prices = Prices(cache)
    origin = Revalidating(prices, "max-age=20")
    app = CacheMiddleware(origin, cache, [Rule("/{name}", max_loads=1)])
    await expired_page(app, origin, clock)
    busy = asyncio.create_task(text_of(app, "/busy"))
    await eventually(lambda: "busy" in origin.statuses)
    queued = asyncio.create_task(text_of(app, "/p"))
    await eventually(lambda: total(cache, "queued"))
    prices.value = 2
    await prices.get.invalidate(1)
    origin.busy.set()
    await asyncio.gather(busy, queued)
    assert await text_of(app, "/p") == "2"


async def test_a_value_built_on_a_page_that_is_revalidated_each_time(cache):
    prices = Prices(cache)
    origin = Revalidating(prices, "no-cache")
    app = CacheMiddleware(origin, cache, [Rule("/{name}")])
    outer = Outer(cache, lambda: text_of(app, "/p"))
    assert await text_of(app, "/p") == "1"
    assert await outer.is_stored(1)
    assert origin.statuses == [200, 304]
    prices.value = 2
    await prices.get.invalidate(1)
    assert await outer.is_stored(2)


@pytest.mark.parametrize("change", ["key", "added tag"])
async def test_a_value_built_on_a_page_that_is_not_shared(cache, change):
    prices = Prices(cache, tags=())

    async def origin(scope, receive, send):
        cache.add_tags("added")
        price = await prices.first() if change == "key" else prices.value
        await PlainTextResponse(str(price), headers={"cache-control": "private"})(scope, receive, send)

    app = CacheMiddleware(origin, cache, [Rule("/{name}", ttl=60)])
    outer = Outer(cache, lambda: text_of(app, "/p"))
    assert await outer.is_stored(1)
    prices.value = 2
    await (prices.get.invalidate(1) if change == "key" else cache.invalidate_tags("added"))
    assert await outer() == "2"
    assert await outer() == "2"
    assert await outer.is_hit(2)


@pytest.mark.parametrize("is_warm", [False, True])
async def test_a_value_built_on_a_page_goes_with_its_path(cache, is_warm):
    prices = Prices(cache, ttl=60)

    async def read():
        return prices.value

    page = Outer(cache, read, "page", key="inner")
    outer = Outer(cache, page)
    assert not is_warm or await page.is_stored(1)
    assert await outer.is_stored(1)
    prices.value = 2
    await cache.invalidate_path("/inner")
    assert await outer.is_stored(2)
