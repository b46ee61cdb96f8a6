"""The app that test_servers.py runs. Redis counts its calls, so that all workers add up."""

import asyncio
import os
from contextlib import asynccontextmanager
from email.utils import formatdate

from redis.asyncio import Redis
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import FileResponse, PlainTextResponse, StreamingResponse
from starlette.routing import Route, WebSocketRoute

from asyncguard import Cache, CacheMiddleware, Rule

cache = Cache(os.environ["REDIS_URL"])
counters = Redis.from_url(os.environ["REDIS_URL"])


async def page(request):
    calls = await counters.incr(f"calls:{request.url.path}")
    await asyncio.sleep(float(request.query_params.get("takes", 0)))
    headers = {"date": formatdate(usegmt=True)} if "dated" in request.query_params else {}
    return PlainTextResponse(f"call {calls}", headers=headers)


async def file(request):
    return FileResponse(__file__)


async def events(request):
    async def stream():
        yield "data: first\n\n"
        while True:
            await asyncio.sleep(0.05)
            yield ":\n\n"

    return StreamingResponse(stream(), media_type="text/event-stream")


async def echo(websocket):
    await websocket.accept()
    await websocket.send_text(await websocket.receive_text())
    await websocket.close()


@asynccontextmanager
async def lifespan(app):
    async with cache, counters:
        yield


rules = [Rule("/stale", ttl=0.2, stale_while_revalidate=60), Rule("/{rest:path}", ttl=60)]
app = Starlette(
    routes=[
        Route("/file", file),
        Route("/events", events),
        WebSocketRoute("/echo", echo),
        Route("/{name}", page, methods=["GET", "POST"]),
    ],
    middleware=[Middleware(CacheMiddleware, cache=cache, rules=rules)],
    lifespan=lifespan,
)
