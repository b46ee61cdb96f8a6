from asyncguard import CacheMiddleware, Rule
from benchmarks.adapters.asyncguard import new_cache
from benchmarks.adapters.base import TTL


def install(app, url, tier):
    app.add_middleware(CacheMiddleware, cache=new_cache(url, tier), rules=[Rule("/cached/{page}", ttl=TTL)])
