from async_lru import alru_cache

from .base import TTL, BaseAdapter, require_async


class Adapter(BaseAdapter):
    async def open(self, url, tier, tuned=False):
        self._options = {"maxsize": None} if tuned else {}

    def cached(self, function, key=None):
        """Its own key, which hashes `self` by identity, is faster than any text."""
        require_async(function)
        return alru_cache(ttl=TTL, **self._options)(function)
