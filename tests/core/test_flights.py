"""Callers in one process: merging, cancellation, errors and `max_loads`."""

import asyncio
import contextvars
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import uvloop

from asyncguard import Cache
from tests.core.gate import Gate, start
from tests.support import Proxy, eventually
from tests.support.waiting import PATIENCE


def cached_gate(cache, **options):
    gate = Gate()

    @cache.cached(ttl=60, key="row:{id}", ignore="caller", **options)
    async def get(id, caller=None):
        return await gate.load(id, caller)

    return gate, get


def bookkeeping(redis):
    return redis.client.keys("asyncguard:lock:*") + redis.client.keys("asyncguard:fence:*")


async def test_callers_that_miss_together_cause_one_load(cache):
    gate, get = cached_gate(cache)
    early = await start(*[get(1) for _ in range(50)])
    load = await gate.entered()
    late = await start(*[get(1) for _ in range(50)])
    load.set_result("row")
    assert await asyncio.gather(*early, *late) == ["row"] * 100
    assert len(gate.calls) == 1


async def test_a_load_runs_in_its_callers_task_and_context(cache):
    request = contextvars.ContextVar("request")

    async def load():
        request.set("set by the loader")
        return asyncio.current_task().get_name()

    assert await cache.get_or_load("key", load, ttl=60) == asyncio.current_task().get_name()
    assert request.get() == "set by the loader"


async def test_the_newest_waiter_takes_over_from_a_cancelled_caller(cache):
    gate, get = cached_gate(cache)
    first, *others = await start(*[get(1, caller) for caller in range(10)])
    await gate.entered()
    first.cancel()
    (await gate.entered()).set_result("row")
    assert await asyncio.gather(*others) == ["row"] * 9
    assert gate.calls == [(1, 0), (1, 9)]


async def test_a_successor_cancelled_before_it_wakes_passes_the_load_on(cache):
    gate, get = cached_gate(cache)
    first, second, third = await start(*[get(1, caller) for caller in range(3)])
    await gate.entered()
    first.cancel()
    await asyncio.sleep(0)
    third.cancel()
    (await gate.entered()).set_result("row")
    assert await second == "row"


@pytest.mark.parametrize("turns", range(14))
@pytest.mark.parametrize("style", ["native", "anyio"])
async def test_cancelling_all_at_any_phase_leaves_no_task_or_lock(redis, turns, style):
    async with Cache(redis.url) as cache:
        gate, get = cached_gate(cache, lock_ttl=60, max_loads=1)
        gate.open("row")
        await get(0)
        before = asyncio.all_tasks()
        scopes = [anyio.CancelScope() for _ in range(10)]

        async def call(scope):
            with scope:
                await get(1)

        callers = await start(*map(call, scopes))
        for _ in range(turns):
            redis.client.ping()  # by its answer, Redis has answered the cache too
            await asyncio.sleep(0)
        for target in callers if style == "native" else scopes:
            target.cancel()
        await asyncio.wait(callers)
        await get(2)  # its commands follow those of the cancelled callers
        await eventually(lambda: not bookkeeping(redis) and asyncio.all_tasks() <= before, within=PATIENCE)
        async with asyncio.timeout(PATIENCE):
            assert await get(1) == "row"


async def test_cancelling_all_during_the_load_releases_the_lock(redis):
    async with Cache(redis.url) as cache:
        gate, get = cached_gate(cache, lock_ttl=60)
        callers = await start(*[get(1) for _ in range(10)])
        await gate.entered()
        assert bookkeeping(redis)
        for caller in callers:
            caller.cancel()
        await eventually(lambda: not bookkeeping(redis), within=PATIENCE)
        gate.open("row")
        async with asyncio.timeout(PATIENCE):
            assert await get(1) == "row"


def test_a_loop_that_ends_during_a_load_releases_the_lock(redis):
    async def main():
        gate, get = cached_gate(Cache(redis.url), lock_ttl=60)
        await start(get(1))
        await gate.entered()
        assert bookkeeping(redis)

    asyncio.run(main())
    assert not bookkeeping(redis)


async def test_survivors_of_random_cancellation_get_their_own_values(redis):
    chance = random.Random(1)
    with Proxy(redis.port, delay=0.01) as proxy:
        async with Cache(proxy.url, memory_bytes=0, redis_timeout=5) as cache:

            @cache.cached(ttl=60)
            async def double(id: int):
                return id * 2

            async def read(id, delay, patience):
                await asyncio.sleep(delay)
                async with asyncio.timeout(patience):
                    return await double(id)

            await asyncio.gather(*map(double, range(0, 200, 2)))
            ids = [chance.randrange(200) for _ in range(500)]
            calls = [
                read(id, chance.random() / 10, chance.choice([None, chance.random() / 50])) for id in ids
            ]
            results = await asyncio.gather(*calls, return_exceptions=True)
    survivors = [
        (id, value) for id, value in zip(ids, results, strict=True) if type(value) is not TimeoutError
    ]
    assert 200 < len(survivors) < 450
    assert all(value == id * 2 for id, value in survivors)


async def test_an_error_goes_to_every_waiter_and_is_not_stored(cache):
    gate, get = cached_gate(cache)
    callers = await start(*[get(1) for _ in range(10)])
    error = OSError("the database is down")
    (await gate.entered()).set_exception(error)
    errors = await asyncio.gather(*callers, return_exceptions=True)
    assert list(map(repr, errors)) == [repr(error)] * 10
    assert len(set(errors)) == 10 and error in errors
    gate.open("row")
    assert await get(1) == "row"
    assert len(gate.calls) == 2


async def test_a_loader_that_calls_itself_gets_an_error(cache):
    @cache.cached(ttl=60)
    async def a(id):
        return await asyncio.create_task(b(id))

    @cache.cached(ttl=60)
    async def b(id):
        return await a(id)

    with pytest.raises(RecursionError, match="same key"):
        await a(1)


async def test_max_loads_caps_the_loads_of_a_function(cache):
    gate, get = cached_gate(cache, max_loads=3)
    callers = await start(*map(get, range(10)))
    running = [await gate.entered() for _ in range(3)]
    callers.pop().cancel()  # in the queue
    for started in range(3, 9):
        await cache.get_or_load(f"round trip {started}", _nothing, ttl=60)
        assert len(gate.calls) == started
        running.pop().set_result("row")
        running.append(await gate.entered())
    for load in running:
        load.set_result("row")
    assert await asyncio.gather(*callers) == ["row"] * 9


async def _nothing():
    return None


async def test_a_load_inside_another_needs_no_slot(cache):
    @cache.cached(ttl=60, max_loads=1)
    async def factorial(n: int):
        return n * await factorial(n - 1) if n else 1

    async with asyncio.timeout(5):
        assert await factorial(5) == 120


async def test_a_call_after_an_invalidation_does_not_join_the_older_load(cache):
    gate, get = cached_gate(cache)
    (before,) = await start(get(1))
    old_load = await gate.entered()
    await get.invalidate(1)
    (after,) = await start(get(1))
    (await gate.entered()).set_result("new")
    assert await after == "new"
    old_load.set_result("old")
    assert await before == "old"
    assert await get(1) == "new"


async def test_twenty_thousand_cold_keys_at_once(redis):
    loads = []
    connections = redis.client.info("stats")["total_connections_received"]
    async with Cache(redis.url) as cache:

        @cache.cached(ttl=600)
        async def get(id: int):
            loads.append(id)
            await asyncio.sleep(0)
            return id

        assert await asyncio.gather(*map(get, range(20_000))) == list(range(20_000))
        assert cache.stats().outages == 0
    assert sorted(loads) == list(range(20_000))
    assert redis.client.info("stats")["total_connections_received"] - connections <= 3
    assert sum(b"{" not in key for key in redis.client.keys("*")) == 20_000


async def test_loads_that_hold_every_slot_can_wait_for_one_that_is_queued(cache):
    @cache.cached(ttl=60, max_loads=3)
    async def category(id: int):
        if id == 0:
            return "root"
        await root_is_queued.wait()
        return f"{await category(0)}/{id}"

    root_is_queued = asyncio.Event()
    callers = await start(*map(category, [1, 2, 3, 0]))
    await cache.get_or_load("a round trip", _nothing, ttl=60)
    root_is_queued.set()
    async with asyncio.timeout(5):
        assert await asyncio.gather(*callers) == ["root/1", "root/2", "root/3", "root"]


async def test_a_blocking_call_does_not_queue_behind_the_loads_of_its_own_loop(cache):
    gate = Gate()
    (holder,) = await start(cache.get_or_load("slow", gate.load, ttl=60, max_loads=1))
    load = await gate.entered()
    assert cache.sync.get_or_load("quick", lambda: "row", ttl=60, max_loads=1) == "row"
    load.set_result("row")
    await holder


async def test_a_waiter_in_another_thread_takes_over_from_a_blocked_loop():
    cache, gate = Cache(), Gate()
    (leader,) = await start(cache.get_or_load("key", gate.load, ttl=60, takeover=0.1))
    load = await gate.entered()
    with ThreadPoolExecutor() as threads:
        waiter = threads.submit(cache.sync.get_or_load, "key", lambda: "second", ttl=60, takeover=0.1)
        assert waiter.result(10) == "second"  # blocks the leader's loop
    load.set_result("first")
    assert await leader == "first"


def eager_loop():
    loop = asyncio.new_event_loop()
    loop.set_task_factory(asyncio.eager_task_factory)
    return loop


@pytest.mark.parametrize("new_loop", [uvloop.new_event_loop] + [eager_loop] * (sys.version_info >= (3, 12)))
def test_other_kinds_of_loop(redis, new_loop):
    async def main():
        async with Cache(redis.url) as cache:
            gate, get = cached_gate(cache)
            first, *others = await start(*[get(1) for _ in range(100)])
            await gate.entered()
            first.cancel()
            (await gate.entered()).set_result("old")
            assert await asyncio.gather(*others) == ["old"] * 99
            gate.open("new")
            assert [await get(1), await get.invalidate(1), await get(1)] == ["old", True, "new"]
            assert len(gate.calls) == 3

    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(main())
    assert redis.client.keys("asyncguard:lock:*") == []


async def test_a_call_outside_asyncio_says_why_it_fails_and_leaves_no_flight(cache):
    gate, get = cached_gate(cache)
    gate.open("row")
    with pytest.raises(RuntimeError, match=r"needs asyncio.*trio"):
        await asyncio.to_thread(get(1).send, None)  # as trio runs a coroutine
    with pytest.raises(RuntimeError, match=r"needs asyncio.*trio"):
        await asyncio.to_thread(cache.__aenter__().send, None)
    assert await get(1) == "row"
