"""A miss waits for one trip to Redis, and keeps the promises while its caller has gone on."""

import asyncio
import threading

import pytest

from asyncguard import Cache
from tests.redis.app import running
from tests.support import eventually, eventually_sync
from tests.support.imitation import Imitation


class Holding(Imitation):
    """Runs each commit, and keeps its reply back until `go_on` is set."""

    def __init__(self, server):
        super().__init__(server)
        self.go_on, self.names = threading.Event(), []
        self.go_on.set()

    async def answer(self, command, ask):
        self.names.append(command[0])
        reply = await ask(command)
        if any(b"the value" in part for part in command):
            await asyncio.to_thread(self.go_on.wait, 10)
        return reply


def counted(cache, loads, **options):
    @cache.cached(key="row:{id}", ttl=600, **options)
    async def get(id: int) -> str:
        loads.append(id)
        return "the value"

    return get


@pytest.mark.parametrize("memory_bytes", [0, 1 << 20])
async def test_the_caller_has_its_value_before_the_commits_reply_and_the_next_waits(redis, memory_bytes):
    with Holding(redis) as proxy:
        async with Cache(proxy.url, memory_bytes=memory_bytes, redis_timeout=20) as cache:
            get = counted(cache, loads := [])
            await get(0)
            await get(0)
            proxy.go_on.clear()
            assert await get(1) == "the value"
            again = asyncio.create_task(get(1))
            await eventually(lambda: redis.client.exists("asyncguard:row:1"))
            assert not again.done()
            proxy.go_on.set()
            assert (await again, loads) == ("the value", [0, 1])


async def test_an_invalidation_right_after_a_miss_leaves_no_copy(redis):
    async with running(redis.url, memory_bytes=1 << 20) as app:
        for id in range(20):
            assert await app.get(id) == "old"
            assert await app.update(id)
            assert await app.get(id) == "new"


async def test_a_refresh_waits_for_the_reply(redis):
    with Holding(redis) as proxy:
        async with Cache(proxy.url, redis_timeout=20) as cache:
            proxy.go_on.clear()
            refresh = asyncio.create_task(counted(cache, []).refresh(1))
            await eventually(lambda: redis.client.exists("asyncguard:row:1"))
            assert not refresh.done()
            proxy.go_on.set()
            await refresh


@pytest.mark.parametrize("server", ["redis", "cluster"])
@pytest.mark.parametrize(("callers", "size"), [(1, 10), (30, 10), (1, 7 << 20)])
async def test_a_caller_that_blocks_its_loop_does_not_hold_back_the_commit(request, server, callers, size):
    server = request.getfixturevalue(server)
    async with Cache(server.url, redis_timeout=20) as cache:

        @cache.cached(key="row:{id}", ttl=600)
        async def get(id: int) -> str:
            return "x" * size

        async def miss_and_block(id):
            await get(id)
            nodes = getattr(server, "primaries", [server])
            eventually_sync(lambda: any(node.client.keys(f"asyncguard:row:{id}") for node in nodes))

        await asyncio.gather(*map(miss_and_block, range(callers)))
        assert sum(each.loads for each in cache.stats().loaders.values()) == callers


async def test_a_blocking_call_right_after_a_miss_is_a_hit(redis):
    async with Cache(redis.url) as cache:
        loads = []

        def plain():
            loads.append("plain")

        get = counted(cache, loads)
        await get(1)
        eventually_sync(lambda: redis.client.exists("asyncguard:row:1"))
        assert (cache.sync.get_or_load("row:1", plain, ttl=60), loads) == ("the value", [1])


async def test_while_a_function_misses_its_first_read_takes_the_lock(redis):
    with Holding(redis) as proxy:
        async with Cache(proxy.url, memory_bytes=0, redis_timeout=20) as cache:
            get = counted(cache, [])
            for id in (0, 0, 1, 0, 2, 0):
                await get(id)
            proxy.names.clear()
            await get(3)
            await eventually(lambda: redis.client.exists("asyncguard:row:3"))
            assert proxy.names[:3] == [b"EVALSHA", b"MGET", b"EVALSHA"]  # the lock, the tags, the commit


@pytest.mark.parametrize("server", ["redis", "cluster"])
async def test_losing_the_scripts_costs_no_load(request, server):
    server = request.getfixturevalue(server)
    async with running(server.url) as app:
        for id in range(12):
            call, resume = await app.paused_get(id)
            for node in getattr(server, "primaries", [server]):
                node.client.script_flush()
            resume.set()
            await call
            assert await app.is_cached(id)
            assert await app.update(id) and await app.get(id) == "new"


@pytest.mark.parametrize(("callers", "locks"), [(1, True), (20, False)])
async def test_after_misses_a_lone_hit_asks_for_the_lock_and_the_hits_of_a_crowd_do_not(
    redis, callers, locks
):
    async with Cache(redis.url, memory_bytes=0, redis_timeout=20) as cache:
        get = counted(cache, loads := [])
        for ids in (range(callers), range(100, 100 + callers), range(200, 200 + callers)):
            await asyncio.gather(*map(get, ids))
        await eventually(lambda: not cache._engine.reader.flights)
        redis.reset_commands()
        assert await asyncio.gather(*map(get, range(callers))) == ["the value"] * callers
        # No other script reads a part of an entry.
        assert (redis.commands()["getrange"] > 0, len(loads)) == (locks, 3 * callers)
