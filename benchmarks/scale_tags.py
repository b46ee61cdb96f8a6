"""How long it takes to invalidate a tag with ten entries, and one with a million.

Run as `python -m benchmarks.scale_tags`. Exits with 1 if the large tag takes over twice as long, or if
one of its entries survives.
"""

import argparse
import asyncio
import statistics
import sys
from time import perf_counter

from asyncguard import Cache
from tests.support import RedisServer

FEW = 10
ROUNDS = 200
PER_CALL = 1000


class Tagged:
    """So many entries under one tag."""

    def __init__(self, cache, name, size):
        self._cache, self._name, self._size = cache, name, size
        self._loaded = 0

        @cache.cached_many(key=name + ":{id}", tags=name, ttl=3600)
        async def get(ids: list[int]) -> dict[int, int]:
            self._loaded += len(ids)
            return {id: id for id in ids}

        self._get = get

    async def fill(self):
        for start in range(0, self._size, PER_CALL):
            await self._get(list(range(start, min(start + PER_CALL, self._size))))

    async def share_of_hits(self):
        sample, before = list(range(0, self._size, max(1, self._size // PER_CALL))), self._loaded
        await self._get(sample)
        return 1 - (self._loaded - before) / len(sample)

    async def invalidate(self):
        started = perf_counter()
        assert await self._cache.invalidate_tags(self._name)
        return perf_counter() - started


async def measure(server, entries):
    async with Cache(server.url, memory_bytes=0, settle=0, redis_timeout=10) as cache:
        few, many = Tagged(cache, "few", FEW), Tagged(cache, "many", entries)
        await many.fill()
        assert await many.share_of_hits() == 1
        # An entry can be invalidated only once, so each round puts the tag's token back.
        tokens = {key: server.client.dump(key) for key in server.client.keys("asyncguard:tag:{=*")}
        times = {few: [], many: []}
        for _ in range(ROUNDS):
            await few.fill()
            for key, token in tokens.items():
                server.client.restore(key, 0, token, replace=True)
            assert await many.share_of_hits() == 1
            await cache.invalidate_tags("warm-up")
            for tagged in (few, many):
                times[tagged].append(await tagged.invalidate())
        return statistics.median(times[few]), statistics.median(times[many]), await many.share_of_hits()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=1_000_000)
    entries = parser.parse_args().entries
    with RedisServer() as server:
        few, many, survivors = asyncio.run(measure(server, entries))
    print(f"median of {ROUNDS}: {few * 1e6:.0f} µs with {FEW} entries, {many * 1e6:.0f} µs with {entries:,}")
    print(f"{survivors:.0%} of a sample of its entries survived")
    return int(many > 2 * few or survivors > 0)


if __name__ == "__main__":
    sys.exit(main())
