import asyncio
from functools import partial

import cashews
from redis.asyncio import ConnectionPool

from benchmarks.setups import Tier

from .base import TIMEOUT_SECONDS, USER_KEY, BaseAdapter, Key, require_async

# With redis-py's default protocol, its client-side cache hears no invalidation.
CLIENT_SIDE = {"client_side": True, "protocol": 2}
_FILLERS = 64


class Adapter(BaseAdapter):
    # It sends a command for each id, so a million would take minutes. Rates are per id.
    ids_per_fill = 4_000

    async def open(self, url, tier, tuned=False, client_side=False):
        self._cache = cashews.Cache()
        self._options = {"protected": not tuned, "lock": tier is Tier.GUARDED}
        settings = (
            {"socket_timeout": None, "health_check_interval": 0, "max_connections": 100} if tuned else {}
        )
        if tier is Tier.GUARDED:
            settings["socket_timeout"] = TIMEOUT_SECONDS
        if tier is Tier.PROCESS:
            self._cache.setup("mem://")
        elif url.startswith("redis+cluster"):
            self._cache.setup(url.replace("+cluster", ""), cluster=True, **settings)
        else:
            if tuned:
                settings["connection_pool_class"] = ConnectionPool
            if client_side or tier is Tier.MEMORY:
                settings.update(CLIENT_SIDE)
            self._cache.setup(url, **settings)
        await self._cache.init()

    def cached(self, function, key=None, **options):
        require_async(function)
        return self._cache(ttl=self.ttl, key=key and key.template, **self._options, **options)(function)

    def tagged(self, function, key, tags):
        return self.cached(function, key, tags=tags)

    def partitioned(self, function):
        return self.cached(function, Key(template="{@:get(tenant)}:user:{user_id}"))

    def tenant(self, name):
        return cashews.key_context(tenant=name)

    def invalidator(self, cached):
        return lambda user_id: self._cache.delete(USER_KEY.build(user_id))

    def get_or_load(self, function):
        get_or_set = self._cache.get_or_set
        return lambda user_id: get_or_set(f"user:{user_id}", partial(function, user_id), expire=self.ttl)

    def get_and_set(self):
        return self._cache.get, partial(self._cache.set, expire=self.ttl)

    def filtered(self, function, capacity):
        async def known_to_exist(user_id):
            return True

        def behind_filter(function):
            return self._cache.bloom(capacity=capacity, false_positives=1, name=USER_KEY.template)(function)

        # `set` calls the function that it guards, and a fill should not pay for loads.
        add = behind_filter(known_to_exist).set

        async def add_all(ids):
            for user_id in ids:
                await add(user_id)

        async def fill(source):
            ids = [user_id async for user_id in source()]
            await asyncio.gather(*(add_all(ids[first::_FILLERS]) for first in range(_FILLERS)))

        return behind_filter(self.cached(function, USER_KEY)), fill
