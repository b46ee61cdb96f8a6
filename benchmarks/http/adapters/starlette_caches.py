import re

from aiocache import RedisCache, SimpleMemoryCache
from aiocache.serializers import PickleSerializer
from starlette_caches.middleware import CacheMiddleware
from starlette_caches.rules import Rule

from benchmarks.adapters.base import TTL, host_and_port
from benchmarks.setups import Tier


def install(app, url, tier):
    if tier is Tier.PROCESS:
        cache = SimpleMemoryCache(timeout=None)
    else:
        host, port = host_and_port(url)
        pool = {"socket_timeout": None}
        cache = RedisCache(
            PickleSerializer(), endpoint=host, port=port, timeout=None, connection_pool_kwargs=pool
        )
    app.add_middleware(CacheMiddleware, cache=cache, rules=[Rule(re.compile("/cached/"), ttl=TTL)])
