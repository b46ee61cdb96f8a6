"""Promise 1, where the loader hangs or fails."""

import asyncio
import math
import os
from time import monotonic

import pytest
from redis import Redis

from asyncguard import Cache
from asyncguard._core import load as loads
from asyncguard._core.lead import _Retries
from tests.redis.app import running
from tests.support import Barrier, Event, Worker, eventually, fleet
from tests.support.waiting import PATIENCE

OPTIONS = {"ttl": 600, "takeover": 0.6}


@pytest.mark.parametrize("redis_is", ["up", "away", "none"])
async def test_one_waiter_of_the_process_takes_over_a_hung_load(own_redis, redis_is):
    async def load():
        starts.append(monotonic())
        if len(starts) == 1:
            await hung.wait()
            return "from the hung load"
        return "from the second"

    starts, hung = [], asyncio.Event()
    if redis_is == "away":
        own_redis.kill()
    async with Cache() if redis_is == "none" else Cache(own_redis.url) as cache:
        first, *waiters = [asyncio.create_task(cache.get_or_load("k", load, **OPTIONS)) for _ in range(50)]
        assert await asyncio.gather(*waiters) == ["from the second"] * 49
        assert len(starts) == 2
        assert starts[1] - starts[0] > 0.5
        hung.set()
        assert await first == "from the hung load"
        assert await cache.get_or_load("k", load, **OPTIONS) == "from the second"


async def hang(url, everybody, is_loading):
    async def load():
        is_loading.set()
        await asyncio.Event().wait()

    async with running(url) as app:
        await everybody.wait()
        await asyncio.gather(app.cache.get_or_load("k", load, **OPTIONS))


async def wait_behind(url, everybody, is_loading):
    async def load():
        app.loads += 1
        await asyncio.sleep(0.05)
        return "row"

    async with running(url) as app:
        await everybody.wait()
        await is_loading.wait()
        rows = await asyncio.gather(*(app.cache.get_or_load("k", load, **OPTIONS) for _ in range(20)))
    assert rows == ["row"] * 20
    return app.loads


def test_one_waiter_of_the_fleet_takes_over_a_hung_load(redis):
    arguments = (redis.url, Barrier(5), Event())
    with Worker(hang, *arguments), fleet(4, wait_behind, *arguments) as waiters:
        assert sum(waiters.results()) == 1


async def fail_in_turn(url, size, in_turn, slow_failure, the_rest):
    """The first loads last until every other process has seen them. The rest must run at once."""
    wait_for, holders = _Retries._wait_for, set()

    def note_holder(retries, held):
        holders.add(held.holder)
        client.sadd(f"saw {len(holders)}", os.getpid())
        return wait_for(retries, held)

    async def load():
        if (turn := client.incr("loads")) <= in_turn:
            await eventually(lambda: client.scard(f"saw {turn}") == size - turn, within=PATIENCE)
        else:
            await the_rest.wait()
        raise LookupError

    _Retries._wait_for, loads._SLOW_FAILURE = note_holder, slow_failure
    with Redis.from_url(url) as client, pytest.raises(LookupError):
        async with running(url) as app:
            await app.cache.get_or_load("k", load, ttl=600, takeover=600)
    return len(holders)


def test_twelve_processes_on_a_failing_loader_wait_through_two_loads_at_most(redis):
    with fleet(12, fail_in_turn, redis.url, 12, 2, math.inf, Barrier(10)) as workers:
        assert sorted(workers.results()) == [0, 1, 2, *[3] * 9]


def test_eight_processes_wait_through_one_slow_failure_and_then_load_at_once(redis):
    with fleet(8, fail_in_turn, redis.url, 8, 1, 0, Barrier(7)) as workers:
        assert sorted(workers.results()) == [0, *[1] * 7]
