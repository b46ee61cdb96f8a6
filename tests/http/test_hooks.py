"""Litestar closes a request's database session in a `before_send` hook, outside every middleware."""

import asyncio

import pytest
from litestar import Litestar, Request, Response, get
from litestar.middleware import DefineMiddleware

from asyncguard import Cache, CacheMiddleware, Rule
from tests.http.support import visit


class Shop:
    """Keeps its sessions as advanced-alchemy does."""

    def __init__(self, cache, headers=None, **rule):
        self.opened, self.closed, self.may_answer = 0, [], asyncio.Event()
        self.may_answer.set()

        @get("/")
        async def page(request: Request) -> Response[str]:
            self.opened += 1
            request.scope.setdefault("_sessions", {})["session"] = self.opened
            await self.may_answer.wait()
            return Response("page", headers=headers)

        async def close(message, scope):
            if message["type"] == "http.response.start" and scope.setdefault("_sessions", {}):
                self.closed.append((scope["_sessions"].pop("session"), message["status"]))

        middleware = DefineMiddleware(CacheMiddleware, cache=cache, rules=[Rule("/", **rule)])
        self.app = Litestar([page], middleware=[middleware], before_send=[close], logging_config=None)


async def test_a_reload(cache, clock):
    shop = Shop(cache, {"cache-control": "max-age=20"}, stale_while_revalidate=60)
    await visit(shop.app)
    clock.skip(20)
    assert (await visit(shop.app)).outcome.startswith("hit")
    assert shop.closed == [(1, 200), (2, 200)]


async def test_a_call_that_is_discarded(cache):
    shop = Shop(cache, {"cache-control": "private"}, ttl=60)
    await visit(shop.app)
    assert shop.closed == [(1, 200), (2, 200)]


async def test_a_call_that_hangs_keeps_its_session_until_it_ends(cache, clock):
    shop = Shop(cache, {"cache-control": "max-age=20"}, stale_if_error=60)
    await visit(shop.app)
    clock.skip(20)
    shop.may_answer.clear()
    await asyncio.wait_for((reply := visit(shop.app)).answered.wait(), 5)
    assert shop.closed == [(1, 200)]
    shop.may_answer.set()
    await reply
    assert shop.closed == [(1, 200), (2, 200)]


@pytest.mark.parametrize("verify", [0, 1])
async def test_a_hit(redis, verify):
    async with Cache(redis.url, verify=verify) as cache:
        shop = Shop(cache, {"cache-control": "max-age=60"})
        for _ in range(2):
            await visit(shop.app)
        assert shop.closed == [(1, 200), (2, 200)][: 1 + verify]


@pytest.mark.parametrize("ttl", [60, None])
async def test_what_outer_middleware_has_parsed_is_not_shown(cache, ttl):
    def parsing(app):
        async def parse(scope, receive, send):
            request = Request(scope)
            assert request.query_params and request.headers and request.cookies
            await app(scope, receive, send)

        return parse

    @get("/")
    async def page(request: Request) -> Response[str]:
        seen = request.query_params.get("utm"), request.headers.get("cf-ipcity"), request.cookies.get("_ga")
        return Response(str(seen), headers={"cache-control": "max-age=60"})

    caching = DefineMiddleware(CacheMiddleware, cache=cache, rules=[Rule("/", ttl=ttl, query=[])])
    app = Litestar([page], middleware=[parsing, caching], logging_config=None)
    replies = [await visit(app, f"/?utm={n}", {"cf-ipcity": n, "cookie": f"_ga={n}"}) for n in "12"]
    assert ({reply.text for reply in replies}, replies[1].outcome) == ({"(None, None, None)"}, "hit")
