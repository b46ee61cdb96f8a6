import aiocache
from aiocache.serializers import MsgPackSerializer, PickleSerializer

from . import Tier
from .base import LOCK_SECONDS, TIMEOUT_SECONDS, TTL, USER_KEY, BaseAdapter, host_and_port, require_async


class Adapter(BaseAdapter):
    async def open(self, url, tier, tuned=False, msgpack=False):
        self._decorator = aiocache.cached
        self._options = options = {"ttl": TTL}
        if tuned:
            options["serializer"] = _BinaryMsgPack() if msgpack else PickleSerializer()
        if tier is Tier.PROCESS:
            options.update(cache=aiocache.Cache.MEMORY, timeout=None)
            return
        host, port = host_and_port(url)
        options.update(cache=aiocache.Cache.REDIS, endpoint=host, port=port)
        if tuned:
            options.update(timeout=None, connection_pool_kwargs={"socket_timeout": None})
        if tier is Tier.GUARDED:
            self._decorator = aiocache.cached_stampede
            options.update(lease=LOCK_SECONDS, timeout=TIMEOUT_SECONDS, serializer=PickleSerializer())
            # It merges no callers, so each needs a connection, and the default pool raises past 100.
            options.update(pool_max_size=1000)

    def cached(self, function, key=None):
        require_async(function)
        build = key and (lambda _, *args, **kwargs: key.build(*args, **kwargs))
        return self._decorator(key_builder=build, **self._options)(function)

    def invalidator(self, cached):
        return lambda user_id: cached.cache.delete(USER_KEY.build(user_id))

    def cached_many(self, function):
        return aiocache.multi_cached("user_ids", namespace="user", **self._options)(function)


class _BinaryMsgPack(MsgPackSerializer):
    """As shipped, it has the Redis reply decoded as UTF-8, which fails, or else returns text as bytes."""

    DEFAULT_ENCODING = None
    loads = staticmethod(lambda data: data and aiocache.serializers.serializers.msgpack.loads(data))
