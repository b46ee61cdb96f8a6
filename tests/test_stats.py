"""The statistics account for every call, and say why each load ran."""

import asyncio
import contextlib
import dataclasses
import gc
import random

import pytest

from asyncguard import Cache, Overloaded
from asyncguard._core.stats.counters import ClientNames
from tests.support import eventually


def only(cache):
    (loader,) = cache.stats().loaders.values()
    return loader


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("style", ["async", "plain", "batch", "get_or_load"])
async def test_every_call_is_in_one_field(new_cache, style, seed):
    cache, draw, runs, errors = new_cache(memory_ttl=0.01, settle=0), random.Random(seed), [], []
    ids = cache.bloom("ids", capacity=100, error_rate=1e-6, audit_every=600)
    await ids.rebuild(range(8))

    def row(id):
        runs.append(id)
        return id or None

    async def load(id):
        await asyncio.sleep(0)
        return row(id)

    async def load_many(wanted):
        return {id: await load(id) for id in wanted}

    options = {"key": "row:{id}", "ttl": 60, "bloom": ids}
    if style == "plain":
        blocking = cache.cached(**options)(row)
        call = lambda id: asyncio.to_thread(blocking, id)  # noqa: E731
    elif style == "batch":
        many = cache.cached_many(**options)(load_many)
        call = lambda id: many([id])  # noqa: E731
    elif style == "get_or_load":
        call = lambda id: cache.get_or_load(f"row:{id}", lambda: load(id), ttl=60, bloom=ids, member=id)  # noqa: E731
    else:
        call = cache.cached(**options)(load)

    async def caller():
        for _ in range(40):
            id, action = draw.randrange(10), draw.random()
            if action < 0.1:
                await cache.invalidate(f"row:{id}")
            with cache.bypass() if action > 0.9 else contextlib.nullcontext():
                errors.append(await call(id) not in (id, None, {}, {id: id}))

    await asyncio.gather(*(caller() for _ in range(5)))
    stats = only(cache)
    assert (stats.calls, any(errors)) == (200, False)
    assert stats.missed + stats.bypassed["cache.bypass()"] == len(runs)
    assert stats.missed == stats.loads == sum(stats.load_causes.values())
    assert stats.hit_rate == (200 - len(runs)) / 200
    assert (stats.running, stats.queued, stats.waiters) == (0, 0, 0)


async def test_counts_outlive_their_function():
    cache = Cache()

    async def declare_and_call(key):
        @cache.cached(key=key, ttl=60)
        async def get():
            return None

        await get(), await get()
        with cache.bypass():
            await get()
        return only(cache)

    for times in (1, 2, 3):
        before = await declare_and_call(f"key{times}")
        cache._engine.memory.clear()
        await eventually(lambda: gc.collect() >= 0 and not cache._engine.living_policies())
        assert only(cache) == dataclasses.replace(before, limit=None)
        assert (before.calls, before.loads, before.absent) == (3 * times, times, times)
    cache._engine.reset_policies()
    assert not cache.stats().loaders


async def test_a_cache_that_is_switched_off_counts_its_calls():
    cache = Cache(enabled=False)
    get = cache.cached_many(key="row:{id}", ttl=60)(lambda ids: {})
    assert only(cache).hit_rate is None
    get([1, 2, 3])
    assert (only(cache).calls, only(cache).bypassed, only(cache).hit_rate) == (3, {"enabled=False": 3}, 0)


@pytest.mark.parametrize("batch", [False, True], ids=["one", "batch"])
async def test_why_each_load_ran(new_cache, batch, clock):
    cache, ttl = new_cache(settle=0), 60
    options = {"key": "row:{id}", "tags": "rows", "ttl": lambda _: ttl}

    @cache.cached_many(**options)
    async def many(ids: list[int]):
        return {id: id for id in ids}

    async def cause_after(change):
        before = sum((each.loads for each in cache.stats().loaders.values()), 0), dict(causes())
        await change
        while sum(each.loads for each in cache.stats().loaders.values()) == before[0]:
            await (many([1, 2]) if batch else many([1]))
            await asyncio.sleep(0.005)
        return [cause for cause, count in causes().items() if count > before[1].get(cause, 0)]

    def causes():
        return only(cache).load_causes

    assert await cause_after(asyncio.sleep(0)) == ["cold"]
    assert await cause_after(many.invalidate([1, 2])) == ["invalidated"]
    assert await cause_after(cache.invalidate_tags("rows")) == ["invalidated"]
    ttl = 20
    assert await cause_after(many.clear()) == ["invalidated"]
    ttl = 60
    clock.skip(20)
    assert await cause_after(asyncio.sleep(0)) == ["expired"]
    assert cache.stats().invalidations == {"key": 2, "tag": 2}


async def test_loads_that_redis_or_the_application_causes(own_redis):
    cache = Cache(own_redis.url, memory_ttl=0.01, redis_timeout=10)

    @cache.cached(key="row:{id}", ttl=60)
    async def get(id: int):
        return id

    async def has_loaded_again():
        return await get(1) and only(cache).loads == 3

    await get(1)
    await get.refresh(1)
    own_redis.client.delete("asyncguard:row:1")
    await eventually(has_loaded_again)
    own_redis.kill()
    await get(2)
    assert only(cache).load_causes == {"cold": 1, "refresh": 1, "evicted": 1, "Redis away": 1}


async def test_the_queue_and_the_waiters_while_the_database_hangs(new_cache):
    cache, finish = new_cache(), asyncio.Event()

    @cache.cached(key="row:{id}", ttl=60, max_loads=2)
    async def get(id: int):
        await finish.wait()
        return id

    def state():
        stats = only(cache)
        return stats.running, stats.queued, stats.waiters, stats.limit

    calls = [asyncio.create_task(get(id)) for id in [1, 2, 3, 4, 5] * 3]
    await eventually(lambda: state() == (2, 3, 10, 2))
    calls.pop().cancel()
    await eventually(lambda: state() == (2, 3, 9, 2))
    finish.set()
    await asyncio.gather(*calls)
    assert state() == (0, 0, 0, 2)
    assert (only(cache).calls, only(cache).merged, only(cache).missed) == (15, 9, 6)


async def test_a_shed_call_is_no_miss():
    cache, finish = Cache(max_wait=0.01), asyncio.Event()
    get = cache.cached(key="row", ttl=60)(finish.wait)
    leader = asyncio.create_task(get())
    await eventually(lambda: only(cache).running)
    with pytest.raises(Overloaded):
        await get()
    finish.set()
    await leader
    assert (only(cache).calls, only(cache).shed, only(cache).missed) == (2, 1, 1)


def test_labels_stay_few_and_junk_leaves_room_for_a_name_that_recurs():
    names = ClientNames()
    labels = {names.label("header", f"x-{number}") for number in range(5000)}
    assert len(labels) == 11
    assert [names.label("cookie", "consent") for _ in range(20)][-1] == "cookie:consent"
    labels |= {names.label("header", f"y-{number // 20}") for number in range(5000)}
    assert len(labels) == 30
    assert names.label("cookie", 'a"\n') == "cookie:*"
