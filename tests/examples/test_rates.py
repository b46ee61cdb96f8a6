import asyncio
from collections import Counter

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from asyncguard import Cache
from examples.rates import create_app
from tests.support import eventually


class Upstream:
    def __init__(self):
        self.rates = {"EUR": {"USD": 1.1}}
        self.is_down = False
        self.calls = Counter()

    async def answer(self, request):
        currency = request.match_info["currency"]
        self.calls[currency] += 1
        if self.is_down:
            raise web.HTTPServiceUnavailable
        if currency not in self.rates:
            raise web.HTTPNotFound
        return web.json_response(self.rates[currency])


@pytest.fixture
async def upstream():
    upstream, app = Upstream(), web.Application()
    app.router.add_get("/latest/{currency}", upstream.answer)
    async with TestServer(app) as server:
        upstream.url = str(server.make_url("/latest"))
        yield upstream


def service(upstream, redis, **options):
    return TestClient(TestServer(create_app(upstream.url, Cache(redis.url, redis_timeout=10), **options)))


async def get(client, currency):
    async with client.get(f"/rates/{currency}") as response:
        return await response.json() if response.ok else response.status


async def test_two_services_ask_once_for_a_currency_and_once_for_a_missing_one(upstream, redis):
    async with service(upstream, redis) as first, service(upstream, redis) as second:
        for currency, expected in [("EUR", {"USD": 1.1}), ("XXX", 404)]:
            answers = await asyncio.gather(*(get(client, currency) for client in [first, second] * 20))
            assert answers == [expected] * 40
    assert upstream.calls == {"EUR": 1, "XXX": 1}


async def test_an_expired_answer_is_served_until_the_upstream_is_back(upstream, redis):
    async with service(upstream, redis, ttl=0.05) as client:
        await get(client, "EUR")
        upstream.is_down, upstream.rates["EUR"] = True, {"USD": 1.2}

        async def has_outlived_its_ttl():
            assert await get(client, "EUR") == {"USD": 1.1}
            # The first failure may be an early renewal. The second comes a second later.
            return upstream.calls["EUR"] >= 3

        await eventually(has_outlived_its_ttl, within=20)
        upstream.is_down = False

        async def is_current():
            return await get(client, "EUR") == {"USD": 1.2}

        await eventually(is_current, within=20)
    assert upstream.calls["EUR"] == 4


async def test_an_error_with_no_former_answer_is_a_502_and_is_not_kept(upstream, redis):
    async with service(upstream, redis) as client:
        upstream.is_down = True
        assert await get(client, "EUR") == 502
        upstream.is_down = False
        assert await get(client, "EUR") == {"USD": 1.1}
