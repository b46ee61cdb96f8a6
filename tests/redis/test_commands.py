"""What each operation costs a cluster. docs/benchmarks.md gives these counts."""

import asyncio

from asyncguard import Cache
from tests.support import eventually


async def row(id: int):
    return {"owner": 1}


async def test_commands_per_operation(cluster, monkeypatch):
    monkeypatch.setattr("asyncguard._redis.links.heartbeat._LONGEST_PERIOD", 600)

    async def cost(operation):
        """The scripts run, and all commands, those inside scripts included."""
        before = cluster.commands()
        await operation
        await eventually(
            lambda: not cache._engine.reader.flights
        )  # A miss returns before its commit has run.
        commands = cluster.commands() - before
        del commands["ping"], commands["cluster"]  # the heartbeat
        return commands["eval"], commands.total()

    async with Cache(cluster.url, memory_bytes=0, settle=0) as cache:
        rows = cache.bloom("rows", capacity=1000)
        await rows.rebuild(range(100))
        plain = cache.cached(ttl=60, key="plain:{id}")(row)
        tagged = cache.cached(ttl=60, key="tagged:{id}", tags="row:{id}")(row)
        late = cache.cached(ttl=60, key="late:{id}", tags="owner:{result.owner}")(row)
        guarded = cache.cached(ttl=60, key="guarded:{id}", bloom=rows)(row)
        costs = {}
        for name, get in {"plain": plain, "tagged": tagged, "late": late}.items():
            await get(1)
            await get.invalidate(1)
            miss, hit_among_misses = await cost(get(1)), await cost(get(1))
            for _ in range(16):
                await get(1)
            costs[name] = miss, hit_among_misses, await cost(get(1))
        assert costs == {
            "plain": ((2, 12), (1, 4), (0, 2)),
            "tagged": ((4, 19), (2, 8), (0, 3)),
            "late": ((6, 27), (2, 9), (0, 3)),
        }
        assert await cost(guarded(5000)) == (1, 6)
        assert await cost(plain.invalidate(1)) == (2, 6)
        assert await cost(cache.invalidate_tags("row:1")) == (3, 13)
        assert await cost(plain.clear()) == (33, 68)


async def test_no_key_is_touched_by_every_read(cluster):
    async with Cache(cluster.url, memory_bytes=0) as cache:
        rows = cache.bloom("rows", capacity=1000)
        await rows.rebuild(range(300))
        get = cache.cached(ttl=60, key="row:{id}", bloom=rows)(row)
        await asyncio.gather(*map(get, range(300)))
        await eventually(lambda: not cache._engine.reader.flights)
        for node in cluster.primaries:
            node.reset_commands()
        for id in range(300):
            await get(id)
        commands = [node.commands() for node in cluster.primaries]
    assert all(100 < count["mget"] < 290 and not count["eval"] for count in commands), commands


async def test_the_invalidations_of_one_turn_share_a_script_and_a_message(own_redis):
    async with Cache(own_redis.url) as cache:
        get = cache.cached(ttl=60, key="row:{id}")(row)
        await get.invalidate(1)
        own_redis.reset_commands()
        assert all(await asyncio.gather(*map(get.invalidate, range(20))))
        commands = own_redis.commands()
    # The first goes ahead. The others share a script for their keys, and one for their families.
    assert (commands["eval"], commands["publish"]) == (1 + 2, 1 + 1)
