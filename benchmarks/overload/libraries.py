"""Each library as one worker of the model. The peers have their stampede protection on."""

from contextlib import AsyncExitStack, asynccontextmanager

import aiocache
import cashews
from aiocache.serializers import PickleSerializer

from benchmarks.adapters.base import TIMEOUT_SECONDS, host_and_port
from benchmarks.adapters.cashews import CLIENT_SIDE
from tests.support.overload import FUNCTIONS, Worker, guarded, uncached


@asynccontextmanager
async def with_cashews(url, query, model):
    async def load(key):
        return await query(key)

    cache = cashews.Cache()
    cache.setup(url, socket_timeout=TIMEOUT_SECONDS, **CLIENT_SIDE)
    await cache.init()

    def protected(key):
        # Its own lock=True locks hits too, polls without a pause, and leaves a lost lock for a whole ttl.
        cached = cache(ttl=model.ttl, key=key)
        return cached(
            cache.locked(key=f"lock:{key}", ttl=2, check_interval=0.05)(
                cache(ttl=model.ttl, key=key, protected=False)(load)
            )
        )

    try:
        yield Worker([protected(f"f{number}:{{key}}") for number in range(FUNCTIONS)], cache.clear)
    finally:
        await cache.close()


@asynccontextmanager
async def with_aiocache(url, query, model):
    host, port = host_and_port(url)
    functions = [
        aiocache.cached_stampede(
            ttl=model.ttl,
            key_builder=lambda _, key, number=number: f"f{number}:{key}",
            cache=aiocache.Cache.REDIS,
            endpoint=host,
            port=port,
            serializer=PickleSerializer(),
            timeout=TIMEOUT_SECONDS,
            pool_max_size=1000,  # each caller needs a connection, and the default pool raises past 100
        )(query)
        for number in range(FUNCTIONS)
    ]
    async with AsyncExitStack() as stack:
        for function in functions:
            stack.push_async_callback(function.cache.close)
        yield Worker(functions, functions[0].cache.clear)


LIBRARIES = {"asyncguard": guarded, "cashews": with_cashews, "aiocache": with_aiocache, "none": uncached}
