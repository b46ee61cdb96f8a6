"""The memory tier, as callers see it."""

import asyncio
import gc
import weakref

from asyncguard import Cache
from tests.support import eventually


def rows(cache, **options):
    loads = []

    @cache.cached(ttl=600, key="row:{id}", **options)
    async def get(id: int):
        loads.append(id)
        return {"id": id} if id >= 0 else None

    return get, loads


async def test_a_hit_sends_nothing_and_awaits_nothing(redis):
    async with Cache(redis.url) as cache:
        get, _ = rows(cache)
        await get(1)
        await get(1)  # which waits for the commit's reply
        try:
            get(1).send(None)
        except StopIteration as done:
            assert done.value == {"id": 1}
        else:
            raise AssertionError("the hit was suspended")


async def test_a_key_that_was_flushed_is_served_for_at_most_memory_ttl(redis, clock):
    async with Cache(redis.url, memory_ttl=20) as cache:
        get, loads = rows(cache)
        await get(1)
        redis.client.flushall()
        await get(1)
        assert loads == [1]
        clock.skip(20)
        await get(1)
        assert loads == [1, 1]


async def test_floods_stay_within_the_budget_and_spare_the_hot_keys():
    cache = Cache(memory_bytes=500_000)
    get, loads = rows(cache)
    for id in [*range(100)] * 2:
        await get(id)
    for id in range(1000, 6000):
        await get(id)
        await get(-id)
        await get(-id)
    assert 400_000 < cache.stats().memory_bytes <= 500_000
    loads.clear()
    for id in range(100):
        await get(id)
    assert loads == []


async def test_a_batch_larger_than_the_budget_spares_the_hot_keys(redis):
    async with Cache(redis.url, memory_bytes=200_000, memory_ttl=600) as cache:
        get, _ = rows(cache)

        @cache.cached_many(ttl=600, key="other:{id}")
        async def many(ids: list[int]):
            return {id: {"id": id} for id in ids if id % 2}

        for id in [*range(100)] * 2:
            await get(id)
        assert len(await many(range(2000))) == 1000
        assert 190_000 < cache.stats().memory_bytes <= 200_000
        for id in range(100):
            await get(id)
        [stats] = [each for each in cache.stats().loaders.values() if each.loads == 100]
        assert (stats.memory_hits, stats.redis_hits) == (200, 0)


async def test_copies_give_the_garbage_collector_nothing_to_do():
    cache = Cache()
    get, _ = rows(cache)
    await get(0)
    gc.collect()
    before = len(gc.get_objects())
    for id in range(5000):
        await get(id)
    gc.collect()
    assert cache.stats().memory_entries == 5000
    assert len(gc.get_objects()) - before < 2500


async def test_a_shared_value_that_refers_to_its_cache_does_not_keep_it_alive():
    def refers_to(cache):
        class Kept:
            def encode(self, value, key):
                return b"kept"

            def decode(self, payload, key):
                return [cache]

        @cache.cached(ttl=600, key="k", copy=False, codec=Kept())
        async def get():
            return [cache]

        return get, weakref.ref(cache)

    get, cache = refers_to(Cache())
    assert await get() is await get()
    del get
    await eventually(lambda: gc.collect() >= 0 and cache() is None)


async def test_new_hot_keys_replace_old_ones():
    get, loads = rows(Cache(memory_bytes=200_000))
    for generation in range(10):
        for _ in range(5):
            loads.clear()
            for id in range(100):
                await get(generation * 100 + id)
        assert loads == []


async def test_a_long_run_of_invalidations_forgets_none_and_spares_hot_keys():
    cache = Cache(settle=0)
    get, loads = rows(cache, tags="tag:{id}")
    await get(1)
    await get(2)
    await cache.invalidate_tags("tag:1")
    for batch in range(60):
        await cache.invalidate_tags(*[f"other:{batch}:{n}" for n in range(1000)])
        await get(2)
    await get(1)
    assert loads == [1, 2, 1]


async def test_another_caches_invalidation_drops_the_copy(redis):
    async with Cache(redis.url, memory_ttl=600) as reader, Cache(redis.url) as writer:
        get, loads = rows(reader)
        await get(1)
        await writer.invalidate("row:1")

        async def loaded_again():
            return await get(1) and len(loads) == 2

        await eventually(loaded_again)


async def test_a_first_blocking_call_does_not_empty_the_memory_tier(redis):
    async with Cache(redis.url) as cache:
        get, _ = rows(cache)
        await get(1)
        await asyncio.to_thread(cache.sync.invalidate, "another key")
        await get(1)
        (stats,) = cache.stats().loaders.values()
        assert (stats.memory_hits, stats.redis_hits) == (1, 0)
