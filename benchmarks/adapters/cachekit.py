import os
from functools import partial

# These variables can select its hosted back end. Here it must use our server and no other.
for _name in [name for name in os.environ if name.upper().startswith("CACHEKIT_")]:
    del os.environ[_name]

from cachekit import cache  # noqa: E402
from cachekit.backends.redis.config import RedisBackendConfig  # noqa: E402
from cachekit.backends.redis.provider import RedisBackendProvider  # noqa: E402

from . import Tier  # noqa: E402
from .base import TIMEOUT_SECONDS, TTL, BaseAdapter, host_and_port  # noqa: E402


class Adapter(BaseAdapter):
    async def open(self, url, tier, tuned=False):
        if tier is Tier.PROCESS:
            self._decorator = cache.local
            return
        host_and_port(url)
        os.environ["CACHEKIT_REDIS_URL"] = url
        config = RedisBackendConfig()
        if tier is Tier.GUARDED:
            config = RedisBackendConfig(
                socket_timeout=TIMEOUT_SECONDS, socket_connect_timeout=TIMEOUT_SECONDS
            )
            preset = partial(cache.production, serializer="auto")
        else:
            preset = partial(cache.minimal, serializer="orjson") if tuned else cache
        backend = RedisBackendProvider(url, config=config).get_shared_backend()
        self._decorator = partial(preset, backend=backend, l1_enabled=tier is not Tier.REDIS)

    def cached(self, function, key=None):
        options = {"key": key.build} if key else {}
        return self._decorator(ttl=TTL, **options)(function)

    def invalidator(self, cached):
        return cached.ainvalidate_cache
