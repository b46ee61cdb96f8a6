"""How much a process grows under a flood of distinct keys, and whether its hot keys stay in memory.

Run as `python -m benchmarks.scale_memory`. Exits with 1 if it grows by more than 1.5 times
`memory_bytes`, or if a hot key has to be loaded again.
"""

import asyncio
import resource
import sys
from functools import partial

from starlette.responses import JSONResponse

from asyncguard import Cache, CacheMiddleware, Rule
from tests.support import RedisServer, Worker

KEYS = 1_000_000
HOT = 1000
CALLERS = 64
MEMORY_BYTES = 64 << 20


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def function(cache, note, *, missing=False, reads=1):
    @cache.cached(ttl=3600, key="row:{id}", tags="row:{id}" if reads > 1 else ())
    async def get(id: int):
        note(id)
        return None if missing and id >= HOT else {"id": id, "name": f"row {id}", "roles": ["reader"]}

    async def read(id):
        for _ in range(reads):
            await get(id)

    return read


def page(cache, note):
    async def app(scope, receive, send):
        note(int(scope["query_string"]))
        await JSONResponse({"text": "x" * 300})(scope, receive, send)

    async def receive():
        await asyncio.Event().wait()

    async def send(message):
        pass

    middleware = CacheMiddleware(app, cache, [Rule("/page", ttl=3600)])
    scope = {"type": "http", "method": "GET", "scheme": "http", "path": "/page", "raw_path": b"/page"}
    return lambda id: middleware(scope | {"query_string": b"%d" % id, "headers": []}, receive, send)


FLOODS = {
    "distinct keys": function,
    "distinct tagged keys, each read 10 times": partial(function, reads=10),
    "missing ids": partial(function, missing=True),
    "unique URLs": page,
}


async def flood(name, url):
    hot_loads = []
    async with Cache(*[url] * bool(url), memory_bytes=MEMORY_BYTES) as cache:
        read = FLOODS[name](cache, lambda id: hot_loads.append(id) if id < HOT else None)
        for id in [*range(HOT)] * 2:
            await read(id)
        before = peak_bytes()
        ids = iter(range(HOT, HOT + KEYS))

        async def caller():
            for id in ids:
                await read(id)
                if id % 10 == 0:
                    await read(id // 10 % HOT)
                if id % 100 == 0:
                    await asyncio.sleep(0)

        await asyncio.gather(*[caller() for _ in range(CALLERS)])
        return (peak_bytes() - before) / MEMORY_BYTES, len(hot_loads) - HOT


def main():
    failed = False
    with RedisServer() as redis:
        for name in FLOODS:
            for url in (None, redis.url):
                redis.flush()
                with Worker(flood, name, url) as worker:
                    growth, reloads = worker.result(within=1200)
                where = "Redis" if url else "Cache()"
                print(f"{name}, {where}: grew {growth:.2f} x memory_bytes; {reloads} hot keys loaded again")
                failed |= growth > 1.5 or reloads > 0
    return failed


if __name__ == "__main__":
    sys.exit(main())
