"""An aiohttp service that caches an upstream API, and keeps answering while that API is down.

UPSTREAM_URL=https://rates.example/latest python -m examples.rates

It serves /rates/EUR from the JSON at UPSTREAM_URL/EUR. Set REDIS_URL to share the cache.
"""

import os
import sys
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import ClientError, ClientSession, ClientTimeout, web

from asyncguard import Cache


def create_app(upstream: str, cache: Cache, ttl: float = 60) -> web.Application:
    session_key = web.AppKey("session", ClientSession)

    # max_loads keeps a burst of different currencies from flooding the upstream API.
    @cache.cached(key="rates:{currency}", ttl=ttl, stale_if_error=3600, max_loads=4)
    async def get_rates(currency: str) -> dict[str, Any] | None:
        async with app[session_key].get(f"{upstream}/{currency}") as response:
            if response.status == 404:
                return None
            response.raise_for_status()
            rates: dict[str, Any] = await response.json()
            return rates

    async def show_rates(request: web.Request) -> web.Response:
        try:
            rates = await get_rates(request.match_info["currency"])
        except (ClientError, TimeoutError, ValueError):  # and there was no former answer to fall back on
            raise web.HTTPBadGateway from None
        if rates is None:
            raise web.HTTPNotFound
        return web.json_response(rates)

    async def lifespan(app: web.Application) -> AsyncIterator[None]:
        async with ClientSession(timeout=ClientTimeout(5)) as app[session_key], cache:
            yield

    app = web.Application()
    app.router.add_get("/rates/{currency:[A-Z]{3}}", show_rates)
    app.cleanup_ctx.append(lifespan)
    return app


if __name__ == "__main__":
    upstream = os.environ.get("UPSTREAM_URL") or sys.exit("Set UPSTREAM_URL to the API to cache.")
    url = os.environ.get("REDIS_URL")
    web.run_app(create_app(upstream, Cache(url, namespace="rates") if url else Cache()), host="127.0.0.1")
