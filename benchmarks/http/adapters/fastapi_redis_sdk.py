import os

from fastapi import Depends
from redis_fastapi import FastAPIRedis, cache

from benchmarks.adapters.base import TTL


def install(app, url, tier):
    # These override a `.env` file or inherited variables, which could name another server.
    os.environ.update(
        REDIS_URL=url, REDIS_CLUSTER="false", REDIS_SENTINEL="false", REDIS_OTEL_ENABLED="false"
    )
    FastAPIRedis(app).lifespan().caching()
    return lambda path: app.get(path, dependencies=[Depends(cache(ttl=TTL))])
