from hishel import AsyncRedisStorage
from hishel.asgi import ASGICacheMiddleware
from redis.asyncio import Redis

from benchmarks.adapters.base import TTL
from benchmarks.setups import Tier


def install(app, url, tier):
    storage = AsyncRedisStorage(Redis.from_url(url, socket_timeout=None), default_ttl=TTL)
    app.add_middleware(ASGICacheMiddleware, storage=storage, rfc=tier is Tier.GUARDED)
