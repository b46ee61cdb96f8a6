from functools import partial

import aiocache
import msgpack
from aiocache.serializers import BaseSerializer, PickleSerializer

from benchmarks.setups import Tier

from .base import TIMEOUT_SECONDS, USER_KEY, BaseAdapter, host_and_port, require_async


class Adapter(BaseAdapter):
    async def open(self, url, tier, tuned=False, serializer="pickle"):
        self._decorator = aiocache.cached
        self._options = options = {}
        if tuned:
            options["serializer"] = _MsgPack() if serializer == "msgpack" else PickleSerializer()
        if tier is Tier.PROCESS:
            options.update(cache=aiocache.Cache.MEMORY, timeout=None)
            return
        host, port = host_and_port(url)
        options.update(cache=aiocache.Cache.REDIS, endpoint=host, port=port)
        if tuned:
            options.update(timeout=None, connection_pool_kwargs={"socket_timeout": None})
        if tier is Tier.GUARDED:
            self._decorator = aiocache.cached_stampede
            options.update(timeout=TIMEOUT_SECONDS, serializer=PickleSerializer())
            # It merges no callers, so each needs a connection, and the default pool raises past 100.
            options.update(pool_max_size=1000)

    def cached(self, function, key=None):
        require_async(function)
        build = key and (lambda _, *args, **kwargs: key.build(*args, **kwargs))
        return self._decorator(ttl=self.ttl, key_builder=build, **self._options)(function)

    def invalidator(self, cached):
        return lambda user_id: cached.cache.delete(USER_KEY.build(user_id))

    def get_and_set(self):
        options = dict(self._options)
        cache = aiocache.Cache(options.pop("cache"), **options)
        return cache.get, partial(cache.set, ttl=self.ttl)

    def cached_many(self, function):
        return aiocache.multi_cached("user_ids", ttl=self.ttl, namespace="user", **self._options)(function)


class _MsgPack(BaseSerializer):
    """Its own `MsgPackSerializer` either decodes Redis's reply as UTF-8 or gives text back as bytes."""

    DEFAULT_ENCODING = None

    def dumps(self, value):
        return msgpack.dumps(value)

    def loads(self, value):
        return value and msgpack.loads(value)
