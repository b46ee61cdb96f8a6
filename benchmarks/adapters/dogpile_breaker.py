import pickle

from dogpile_breaker import CacheRegion, RedisStorageBackend
from dogpile_breaker.backends.circuit_breaker_fallback_backend import CircuitBreakerFallbackBackend

from benchmarks.setups import Tier

from .base import TIMEOUT_SECONDS, TTL, USER_KEY, BaseAdapter, host_and_port, require_async

_LOCK_SECONDS = 2  # As in its README. Its waiters poll four times in this period.


class Adapter(BaseAdapter):
    async def open(self, url, tier):
        host, port = host_and_port(url)
        settings = {"host": host, "port": port, "max_connections": 100}
        self._region = CacheRegion(pickle.dumps, pickle.loads, region_name="benchmark", stats_enabled=False)
        if tier is Tier.GUARDED:
            primary = RedisStorageBackend(**settings, socket_timeout=TIMEOUT_SECONDS)
            await self._region.configure(CircuitBreakerFallbackBackend, {"primary_storage": primary})
        else:
            await self._region.configure(RedisStorageBackend, {**settings, "socket_timeout": None})

    def cached(self, function, key=None):
        require_async(function)

        def build(function, *args, **kwargs):
            return key.build(*args, **kwargs) if key else f"{function.__name__}:{args}:{kwargs}"

        return self._region.cache_on_arguments(TTL, _LOCK_SECONDS, build)(function)

    def invalidator(self, cached):
        return lambda user_id: self._region.backend_storage.delete(USER_KEY.build(user_id))

    def get_or_load(self, function):
        get_or_create = self._region.get_or_create
        return lambda user_id: get_or_create(f"user:{user_id}", TTL, _LOCK_SECONDS, function, (user_id,), {})
