from fastapi_cache import FastAPICache
from fastapi_cache.backends.inmemory import InMemoryBackend
from fastapi_cache.backends.redis import RedisBackend
from fastapi_cache.coder import JsonCoder, PickleCoder
from fastapi_cache.decorator import cache
from redis.asyncio import Redis

from benchmarks.adapters.base import TTL
from benchmarks.setups import Tier


def install(app, url, tier):
    backend = (
        InMemoryBackend() if tier is Tier.PROCESS else RedisBackend(Redis.from_url(url, socket_timeout=None))
    )
    FastAPICache.init(backend, coder=JsonCoder if tier is Tier.GUARDED else PickleCoder)
    return lambda path: lambda route: app.get(path)(cache(expire=TTL)(route))
