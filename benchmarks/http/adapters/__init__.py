"""One module for each response cache, and the set-ups in which they run.

Each module has `install(app, url, tier)`. One that caches route by route returns its own `app.get`.
"""

from benchmarks.results import OURS
from benchmarks.setups import Setup, Tier

SETUPS = (
    Setup(OURS, "", Tier.MEMORY, "`CacheMiddleware` on `Cache(url)`"),
    Setup(OURS, "", Tier.REDIS, "the same with `memory_bytes=0`"),
    Setup("starlette-caches", "", Tier.REDIS, "aiocache with pickle and no timeouts"),
    Setup("hishel", "", Tier.REDIS, "`rfc=False`, which skips the caching rules; no timeouts"),
    Setup("fastapi-cache2", "", Tier.REDIS, "`PickleCoder`, so that a hit is not encoded again; no timeouts"),
    Setup("fastapi-redis-sdk", "", Tier.REDIS, "its `cache()` dependency"),
    Setup(OURS, "", Tier.PROCESS, "`CacheMiddleware` on `Cache()`"),
    Setup("starlette-caches", "", Tier.PROCESS, "aiocache's memory back end, with no timeout"),
    Setup("fastapi-cache2", "", Tier.PROCESS, "`InMemoryBackend` and `PickleCoder`"),
    Setup(OURS, "", Tier.GUARDED, "`CacheMiddleware` on `Cache(url)`"),
    Setup("starlette-caches", "", Tier.GUARDED, "as for speed"),
    Setup("hishel", "", Tier.GUARDED, "its default RFC 9111 mode"),
    Setup("fastapi-cache2", "", Tier.GUARDED, "its default JSON coder"),
    Setup("fastapi-redis-sdk", "", Tier.GUARDED, "as for speed"),
)

CONSTANT_BYTES = Setup(
    "constant-bytes", "", Tier.PROCESS, "a middleware that sends ready-made messages", is_limit=True
)
NO_MIDDLEWARE = Setup("no-middleware", "", Tier.PROCESS, "the app alone", is_limit=True)
