"""All the middleware's features at once, for clients that come, leave and are cancelled at random."""

import asyncio
import gzip
import json
import random
import re

import pytest
from fastapi import FastAPI, Request, Response
from starlette.middleware.gzip import GZipMiddleware

from asyncguard import Cache, CacheMiddleware
from tests.http.support import visit
from tests.support import eventually

MAX_LOADS = 3
SECRETS = ["authorization", "baggage", "cf-ipcity", "referer", "x-foo", "x-request-id"]


class Shop:
    def __init__(self, cache, chance):
        self.rows = dict.fromkeys(range(4), 0)
        self.running = self.peak = 0

        @cache.cached(ttl=60, max_loads=2)
        async def row(id: int) -> int:
            version = self.rows[id]
            await asyncio.sleep(chance.random() / 500)
            return version

        app = FastAPI()
        ttl = chance.choice([0.02, 60])

        @app.api_route("/{id}", methods=["GET", "HEAD"])
        @cache.page(
            ttl=ttl, stale_while_revalidate=60, max_loads=MAX_LOADS, query=[], anyone=chance.random() < 0.5
        )
        async def page(id: int, request: Request, response: Response):
            self.running += 1
            self.peak = max(self.peak, self.running)
            try:
                version = await row(id)
                await asyncio.sleep(chance.random() / 500)
            finally:
                self.running -= 1
            if id == 3:
                response.headers["cache-control"] = "private"
            seen = repr((request.headers.items(), request.url.query, request.client))
            return {"id": id, "version": version, "seen": seen, "padding": "x" * 600}

        is_outside = chance.random() < 0.5
        self.middleware = CacheMiddleware(app, cache, compress=not is_outside, shared=["client"])
        self.app = GZipMiddleware(self.middleware) if is_outside else self.middleware
        self.row = row
        self.oldest = dict(self.rows)  # that a new request may get

    async def write(self, id):
        self.rows[id] = version = self.rows[id] + 1
        await self.row.invalidate(id)
        self.oldest[id] = max(self.oldest[id], version)


async def browse(shop, chance, secret, outcomes):
    id, method = chance.randrange(4), chance.choice(["GET", "GET", "GET", "HEAD"])
    headers = dict.fromkeys(chance.sample(SECRETS, chance.randrange(3)), secret)
    headers["accept-encoding"] = chance.choice(["gzip", "identity"])
    oldest = shop.oldest[id]
    reply = visit(shop.app, f"/{id}?utm={secret}", headers, method=method, client=(secret, 1))
    if chance.random() < 0.2:
        await asyncio.sleep(chance.random() / 200)
        chance.choice([reply.left.set, reply.task.cancel])()
        await asyncio.wait([reply.task])
        assert reply.task.cancelled() or reply.task.exception() is None
        return
    await reply
    assert reply.status == 200
    outcomes.add(reply.outcome.partition(";")[0])
    if method == "HEAD":
        assert reply.body == b""
        return
    is_gzip = reply.headers.get("content-encoding") == "gzip"
    assert not is_gzip or headers["accept-encoding"] == "gzip"
    assert int(reply.headers["content-length"]) == len(reply.body)
    page = json.loads(gzip.decompress(reply.body) if is_gzip else reply.body)
    assert (page["id"], page["version"] >= oldest) == (id, True)
    assert set(re.findall(r"secret\d+", page["seen"])) <= {secret}


@pytest.mark.parametrize("is_away", [False, True])
@pytest.mark.parametrize("seed", range(4))
async def test_pages_are_right_and_limits_hold(request, seed, is_away):
    redis = request.getfixturevalue("own_redis" if is_away else "redis")
    chance, outcomes = random.Random(seed), set()
    async with Cache(redis.url, max_loads=chance.choice([None, MAX_LOADS])) as cache:
        shop = Shop(cache, chance)

        async def client(number):
            for turn in range(20):
                if is_away and (number, turn) == (0, 5):
                    redis.kill()
                if chance.random() < 0.05:
                    await shop.write(chance.randrange(4))
                await browse(shop, chance, f"secret{number * 100 + turn}", outcomes)

        await asyncio.gather(*map(client, range(12)))
        assert shop.peak == MAX_LOADS
        assert {"hit", "fwd=uri-miss"} <= outcomes
        await eventually(lambda: cache.stats().loaders["/{id}"].running == 0)
        pages = cache.stats().loaders["/{id}"]
        assert (pages.calls, pages.queued, pages.waiters) == (12 * 20, 0, 0)
        assert 0 < pages.missed < pages.calls
