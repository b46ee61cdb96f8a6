"""The one FastAPI app that every response cache wraps. Its routes do almost no work."""

import asyncio
import logging
import os
import secrets

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from benchmarks.adapters.base import TTL
from benchmarks.setups import Setup, Tier

from . import adapters, pages

logging.getLogger().addHandler(logging.NullHandler())  # Quiets the peers, and leaves uvicorn's log.

app = FastAPI()
setup = Setup(os.environ["BENCHMARK_LIBRARY"], "", Tier[os.environ["BENCHMARK_TIER"]], "")
install = setup.module_in(adapters.__name__).install
cached_get = install(app, os.environ["BENCHMARK_REDIS"], setup.tier) or app.get
calls = 0


def respond(content, cache_control=f"max-age={TTL}"):
    global calls
    calls += 1
    return JSONResponse(content, headers={"cache-control": cache_control})


@cached_get(pages.SMALL)
async def small():
    return respond(pages.PAGES[pages.SMALL])


@cached_get(pages.LARGE)
async def large():
    return respond(pages.PAGES[pages.LARGE])


@app.get(pages.NO_RULE)
async def no_rule():
    return respond(pages.PAGES[pages.NO_RULE])


@cached_get(pages.UNCACHEABLE)
async def uncacheable():
    return respond(pages.PAGES[pages.UNCACHEABLE], "no-store")


@cached_get(pages.SLOW)
async def slow():
    await asyncio.sleep(1)
    return respond("slow")


@cached_get(pages.ME)
async def me(request: Request):
    return respond([request.headers.get(name) for name in ("x-api-key", "cookie", "authorization")])


@cached_get(pages.SESSION)
async def session():
    response = respond("welcome")
    response.set_cookie("session", secrets.token_hex())
    return response


@app.post(pages.CALLS)  # No cache stores the answer to a POST.
async def count_calls():
    return calls
