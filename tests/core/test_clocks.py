"""No jump of a clock makes a miss an answer, or lets a value outlast its ttl."""

import time
from datetime import UTC, datetime, timedelta

import pytest
from freezegun import freeze_time

from tests.redis.app import App, running
from tests.support import eventually
from tests.support.imitation import Imitation


def frozen(days):
    return freeze_time(datetime.now(UTC) + timedelta(days=days), real_asyncio=True)


def counting(cache, ttl):
    loads = []

    @cache.cached(key="n:{id}", ttl=ttl)
    async def get(id: int) -> int:
        loads.append(id)
        return len(loads)

    return get


@pytest.mark.parametrize("days", [7, -7])
@pytest.mark.parametrize("connects_frozen", [True, False])
async def test_a_miss_runs_the_loader(cache, days, connects_frozen):
    get = counting(cache, 60)
    if not connects_frozen:
        await get(0)
    with frozen(days):
        first = await get(1)
    async with cache:
        assert [first, await get(2)] == ([1, 2] if connects_frozen else [2, 3])


async def test_what_is_loaded_while_time_is_frozen_ends_with_its_ttl(cache):
    get = counting(cache, 1.5)
    async with cache:
        await get(0)
        with frozen(7):
            assert {await get(1) for _ in range(20)} == {2}

        async def is_reloaded():
            return await get(1) > 2

        await eventually(is_reloaded)


async def test_moving_frozen_time_past_the_ttl_ends_a_value(cache):
    get = counting(cache, 60)
    async with cache:
        with frozen(7) as clock:
            assert [await get(1) for _ in range(3)] == [1] * 3
            clock.tick(61)
            assert await get(1) == 2


async def test_an_entry_from_the_future_is_a_miss(redis):
    async with running(redis.url) as ahead, running(redis.url, ahead.rows) as other:
        with frozen(7):
            await ahead.get(1)
        assert not await other.is_cached(1)
        assert await other.is_cached(1)


async def test_when_the_clock_of_redis_is_set_back_the_cache_is_cleared(redis):
    class SetBack(Imitation):
        seconds = 0

        async def answer(self, command, ask):
            if command[0] == b"TIME":
                return [b"%d" % part for part in divmod((time.time() - self.seconds) * 1e6, 1e6)]
            return await ask(command)

    with SetBack(redis) as server:
        app = App(server.url, memory_bytes=1 << 20, memory_ttl=0.5)
        async with app.cache:
            await app.caches(1)
            server.seconds = 100
            await eventually(lambda: not redis.client.exists("asyncguard:tag:{0}*"), within=10)
