import os
from functools import partial

from cachekit import cache
from cachekit.backends.redis import RedisBackend
from cachekit.backends.redis.config import RedisBackendConfig
from cachekit.backends.redis.provider import RedisBackendProvider
from cachekit.config.singleton import reset_settings

from benchmarks.setups import Tier

from .base import TIMEOUT_SECONDS, BaseAdapter, host_and_port


class Adapter(BaseAdapter):
    async def open(self, url, tier, tuned=False):
        _point_environment_at(url)
        self._listens = tier is Tier.TRAFFIC
        if self._listens:  # By default, its memory never hears of another process's invalidation.
            os.environ["CACHEKIT_INVALIDATION_LISTENER_ENABLED"] = "true"
            reset_settings()  # It has read the environment on import.
        if tier is Tier.PROCESS:
            self._decorator = cache.local
            return
        host_and_port(url)  # Refuses a cluster.
        if tier is Tier.GUARDED:
            config = RedisBackendConfig(
                socket_timeout=TIMEOUT_SECONDS, socket_connect_timeout=TIMEOUT_SECONDS
            )
            preset = partial(cache.production, serializer="auto")
        else:
            config = RedisBackendConfig()
            preset = partial(cache.minimal, serializer="orjson") if tuned else cache
        # The provider's back end is the one that its environment variable selects. Only that one locks
        # and listens.
        backend = (
            RedisBackend(url)
            if tuned and not self._listens
            else RedisBackendProvider(url, config=config).get_shared_backend()
        )
        self._decorator = partial(preset, backend=backend, l1_enabled=tier is not Tier.REDIS)

    def cached(self, function, key=None):
        # With a key function, each invalidation would empty the other processes' memory.
        options = {"key": key.build} if key and not self._listens else {}
        return self._decorator(ttl=self.ttl, **options)(function)

    def cached_record(self, function, record_type):
        """Its serializers give back only plain data, so cache the fields and rebuild the record."""

        @self.cached
        async def fields(user_id):
            return vars(await function(user_id))

        async def record(user_id):
            return record_type(**await fields(user_id))

        return record

    def invalidator(self, cached):
        return cached.ainvalidate_cache


def _point_environment_at(url):
    """Its variables can select a hosted back end, and without them it falls back to port 6379."""
    for name in [name for name in os.environ if name.upper().startswith("CACHEKIT_")]:
        del os.environ[name]
    os.environ["CACHEKIT_REDIS_URL"] = url
