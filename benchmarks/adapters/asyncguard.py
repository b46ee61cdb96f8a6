import asyncio
from functools import partial

from asyncguard import Cache
from benchmarks.setups import Tier

from .base import TENANT, USER_KEY, BaseAdapter


def new_cache(url, tier):
    if tier is Tier.PROCESS:
        return Cache()
    return Cache(url, memory_bytes=0) if tier is Tier.REDIS else Cache(url)


class Adapter(BaseAdapter):
    ids_per_fill = 1_000_000

    async def open(self, url, tier):
        self._cache = new_cache(url, tier)

    def cached(self, function, key=None, **options):
        return self._cache.cached(ttl=self.ttl, key=key and key.template, **options)(function)

    def shared(self, function):
        return self.cached(function, copy=False)

    def tagged(self, function, key, tags):
        return self.cached(function, key, tags=tags)

    def partitioned(self, function):
        self._cache.configure(partition=TENANT.get)
        return self.cached(function, USER_KEY)

    def invalidator(self, cached):
        return cached.invalidate

    def get_or_load(self, function):
        get_or_load = self._cache.get_or_load
        return lambda user_id: get_or_load(f"user:{user_id}", partial(function, user_id), ttl=self.ttl)

    def get_and_set(self):
        return self._cache.get, partial(self._cache.set, ttl=self.ttl)

    async def drain(self):
        """A miss returns once its commit is written. Its flight ends when Redis has answered."""
        while self._cache._engine.reader.flights:  # noqa: ASYNC110
            await asyncio.sleep(0)

    def forget_copies(self):
        self._cache._engine.memory.clear()

    def cached_many(self, function):
        return self._cache.cached_many(key=USER_KEY.template, ttl=self.ttl)(function)

    def filtered(self, function, capacity):
        users = self._cache.bloom("users", capacity=capacity, error_rate=0.01)

        async def fill(source):
            await users.rebuild(source())

        return self.cached(function, USER_KEY, bloom=users), fill
