"""An app for several workers. Its Redis is away, and it keeps time fast."""

import os

from prometheus_client import REGISTRY, CollectorRegistry, Counter, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from asyncguard import Cache
from asyncguard._metrics import multiprocess
from asyncguard.prometheus import CacheCollector

multiprocess.INTERVAL, multiprocess.DEAD_AFTER = 0.05, 1.0

cache = Cache(os.environ["REDIS_URL"], namespace="shop", memory_ttl=600)
REGISTRY.register(CacheCollector(cache))
OWN = Counter("own_requests", "The app's own metric.")


@cache.cached(ttl=600, max_loads=7)
async def get(id: int):
    return id


async def call(request):
    OWN.inc()
    await get(1)
    return Response(str(os.getpid()))


async def metrics(request):
    if (setup := request.path_params["setup"]) == "ours":
        return Response(generate_latest())
    registry = CollectorRegistry()
    MultiProcessCollector(registry)
    if setup == "both":
        registry.register(CacheCollector(cache))
    return Response(generate_latest(registry))


app = Starlette(routes=[Route("/call", call), Route("/metrics/{setup}", metrics)], lifespan=cache.lifespan)
