import cachebox

from .base import TTL, BaseAdapter


class Adapter(BaseAdapter):
    async def open(self, url, tier, tuned=False, deep=False):
        postprocess = cachebox.postprocess_deepcopy if deep else None
        self._options = {"lock": False, "postprocess": postprocess} if tuned else {}

    def cached(self, function, key=None):
        """Its own key, which hashes `self` by identity, is faster than any text."""
        return cachebox.cached(cachebox.TTLCache(10_000, TTL), **self._options)(function)
