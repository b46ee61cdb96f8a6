"""Promise 5: whatever happens to Redis costs loads, never an error."""

import asyncio
import time

import pytest

from tests.redis.app import App, logged, running, timed
from tests.support import Proxy, RedisServer
from tests.support.counts import waiting

FAULTS = {
    "killed": (RedisServer.kill, RedisServer.start),
    "frozen": (RedisServer.freeze, RedisServer.thaw),
    "full": (RedisServer.fill, RedisServer.unfill),
    "read-only": (RedisServer.make_read_only, RedisServer.make_writable),
    "flushed": (lambda server: server.client.flushall(), None),
    "no scripts": (lambda server: server.client.script_flush(), None),
    "older snapshot": (RedisServer.restart, None),
    "connections cut": (RedisServer.cut_connections, None),
}


@pytest.mark.parametrize(
    ("fault", "memory_bytes"), [(fault, 0) for fault in FAULTS] + [("frozen", 1 << 20), ("full", 1 << 20)]
)
async def test_calls_are_answered_and_merge_and_caching_resumes(own_redis, fault, memory_bytes):
    async def all_get(app, id):
        return await asyncio.gather(*(app.get(id) for _ in range(100)))

    begin, end = FAULTS[fault]
    async with running(own_redis.url, memory_bytes=memory_bytes) as app:
        await app.get(1)
        own_redis.save()
        assert await app.update(1)
        await app.get(2)

        begin(own_redis)
        before = app.loads
        crowd, resume = await app.paused(all_get(app, 3))
        await waiting(app.cache, 99)
        resume.set()
        assert await crowd == ["old"] * 100
        assert app.loads == before + 1
        assert await app.get(1) == "new"
        await app.update(2)
        assert await app.get(2) == "new"

        if end:
            end(own_redis)
        await app.becomes("up")
        assert [await app.get(1), await app.get(2)] == ["new", "new"]
        async with running(own_redis.url, app.rows) as other:
            await app.get(4)
            assert await other.is_cached(4)
            assert [await other.get(1), await other.get(2)] == ["new", "new"]


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_fault_during_a_load_still_gives_its_callers_the_value(own_redis, fault):
    async def load():
        loads.append(1)
        FAULTS[fault][0](own_redis)
        return "row"

    loads = []
    async with running(own_redis.url) as app:
        calls = [app.cache.get_or_load("key", load, ttl=60) for _ in range(20)]
        assert await asyncio.gather(*calls) == ["row"] * 20
        assert len(loads) == 1


async def test_a_frozen_redis_costs_one_timeout(own_redis):
    async def load():
        return "row"

    async def call_in_turn():
        for number in range(50):
            await app.cache.get_or_load(f"key:{number}", load, ttl=60)
            assert await app.cache.invalidate(f"key:{number}") is False

    async with running(own_redis.url, redis_timeout=1.5) as app:
        own_redis.freeze()
        assert 1.35 < await timed(call_in_turn()) < 3
        # Nor does any call wait for the probes that go on meanwhile.
        until = time.monotonic() + 2
        while time.monotonic() < until:
            assert await timed(app.get(1)) < 1.35
        own_redis.thaw()


async def test_a_full_redis_still_serves_hits_and_takes_invalidations(own_redis, caplog):
    async with running(own_redis.url) as app:
        await asyncio.gather(*map(app.get, range(4)))
        own_redis.fill()
        assert await app.is_cached(0)
        app.rows.update({1: "new", 2: "new", 3: "new"})
        assert await app.get.invalidate(1) is True
        assert await app.get(1) == "new"
        assert await app.cache.invalidate_tags("row:2") is True
        assert await app.get(2) == "new"
        assert await app.cache.clear() is True
        assert await app.get(3) == "new"
        assert app.cache.stats().outages == 0
    assert len(logged(caplog)) == 1


async def test_a_load_that_ended_during_an_outage_leaves_no_lock_to_wait_for(own_redis):
    async with running(own_redis.url) as app:
        loading, resume = await app.paused_get(1)
        own_redis.freeze()
        await app.get(2)
        resume.set()
        await loading
        own_redis.thaw()
        await app.becomes("up")
        assert await timed(app.get(1)) < 1


async def test_redis_down_at_start_up_and_then_up(own_redis):
    own_redis.kill()
    app = App(own_redis.url)
    async with app.cache:
        assert await app.get(1) == "old"
        assert await app.update(1) is False
        own_redis.start()
        await app.caches()


async def test_a_network_that_drops_everything_is_an_outage_that_ends(redis):
    with Proxy(redis.port) as proxy:
        async with running(proxy.url) as app, running(redis.url, app.rows) as other:
            await app.get(1)
            proxy.blackhole()
            assert await app.update(1) is False
            await asyncio.sleep(0.3)  # A probe now hangs on a connection that will never answer.
            proxy.heal()
            await other.comes_to_read(1, "new", within=2)


async def test_an_idle_process_notices_a_frozen_redis_by_itself(own_redis):
    async with running(own_redis.url) as app:
        own_redis.freeze()
        await app.becomes("away")
        own_redis.thaw()
        await app.becomes("up")


async def test_a_slow_redis_is_not_away(redis):
    with Proxy(redis.port) as proxy:
        async with running(proxy.url, redis_timeout=1) as app:
            await app.get(1)
            proxy.delay = 0.3
            # Some command is unanswered all the time, for longer than the timeout.
            async with asyncio.TaskGroup() as calls:
                for _ in range(12):
                    calls.create_task(app.get(1))
                    await asyncio.sleep(0.1)
            assert (app.loads, app.cache.stats().outages) == (1, 0)


@pytest.mark.parametrize("turns", range(1, 4))
async def test_a_blocked_event_loop_is_not_an_outage(redis, caplog, turns):
    async with running(redis.url, redis_timeout=0.25) as app:
        await app.get(1)
        call = asyncio.create_task(app.get(1))
        for _ in range(turns):  # Before the command leaves, and while its answer is on the way.
            await asyncio.sleep(0)
        time.sleep(0.5)  # noqa: ASYNC251
        await call
        assert (app.loads, logged(caplog)) == (1, [])


@pytest.mark.parametrize("turn_length", [0.02, 0.04, 0.06])
async def test_a_loop_whose_every_turn_is_slow_still_connects(redis, caplog, turn_length):
    app = App(redis.url.replace(redis.host, "localhost"), redis_timeout=0.25)
    async with app.cache:
        # By then a connection is open and has been answered.
        for _ in range(20):
            time.sleep(turn_length)  # noqa: ASYNC251
            await asyncio.sleep(0)
        await app.caches()
    assert logged(caplog) == []


async def test_one_line_is_logged_when_redis_goes_and_one_when_it_returns(own_redis, caplog):
    async with running(own_redis.url) as app:
        own_redis.kill()
        for id in range(60):  # Longer than two probes.
            await app.get(id)
            await app.update(id)
        own_redis.start()
        await app.caches()
        assert app.cache.stats().outages == 1
    gone, back = logged(caplog)
    assert f"{own_redis.address} is away" in gone
    assert f"{own_redis.address} is back" in back


async def test_a_cut_connection_is_no_outage(own_redis, caplog):
    async with running(own_redis.url) as app:
        own_redis.cut_connections()
        await app.caches()
    assert logged(caplog) == []


async def test_closing_waits_for_a_frozen_redis_briefly_and_names_what_is_lost(own_redis, caplog):
    app, tasks = App(own_redis.url), asyncio.all_tasks()
    async with app.cache:
        await app.get(1)
        own_redis.freeze()
        await app.update(1)
        closing = time.monotonic()
    assert time.monotonic() - closing < 2
    assert "has not received 1 invalidation(s): key 'row:1'" in logged(caplog)[-1]
    assert asyncio.all_tasks() == tasks
