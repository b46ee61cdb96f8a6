"""Invalidations that Redis missed, or took and then lost."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from asyncguard._redis.links import ledger
from tests.redis.app import INVALIDATIONS, App, running
from tests.support import AclRedisServer, Proxy, eventually


async def delivered(app):
    await eventually(lambda: app.cache.stats().queued == 0, within=2)


async def fresh_process_reads(server, rows, id):
    async with running(server.url, rows) as app:
        return await app.get(id)


@pytest.mark.parametrize("kind", INVALIDATIONS)
async def test_an_invalidation_made_during_an_outage_arrives_within_two_seconds(own_redis, kind):
    async with running(own_redis.url, memory_bytes=1 << 20) as app:
        await app.get(1)
        own_redis.save()
        own_redis.kill()
        await app.becomes("away")
        app.rows[1] = "new"
        assert await INVALIDATIONS[kind](app) is False
        assert await app.get(1) == "new"
        own_redis.start()
        await delivered(app)
        assert await fresh_process_reads(own_redis, app.rows, 1) == "new"


async def test_a_replay_drops_the_memory_copies_of_other_processes(redis):
    with Proxy(redis.port) as proxy:
        options = {"memory_bytes": 1 << 20, "memory_ttl": 600}
        async with running(proxy.url) as app, running(redis.url, app.rows, **options) as other:
            await other.get(1)
            proxy.blackhole()
            assert await app.update(1) is False
            assert await other.get(1) == "old"
            proxy.heal()
            await other.comes_to_read(1, "new", within=2)


async def test_a_full_queue_arrives_within_two_seconds(own_redis):
    async with running(own_redis.url) as app:
        await app.get(0)
        await app.loses(own_redis)
        for id in reversed(range(ledger.MOST_CHANGES)):
            await app.update(id)
        own_redis.thaw()
        await delivered(app)
        assert await fresh_process_reads(own_redis, app.rows, 0) == "new"


async def test_a_steady_flow_of_invalidations_does_not_keep_redis_away(own_redis):
    with Proxy(own_redis.port, delay=0.02) as proxy:
        async with running(proxy.url) as app:
            await app.loses(own_redis)
            own_redis.thaw()
            async with asyncio.timeout(10):
                while not await app.update(1):  # noqa: ASYNC110
                    await asyncio.sleep(0)


async def test_overflow_clears_the_function_concerned_and_no_other(own_redis, monkeypatch):
    monkeypatch.setattr(ledger, "MOST_CHANGES", 10)
    async with running(own_redis.url) as app:
        await asyncio.gather(*map(app.get, range(50)), app.bystander_is_cached())
        await app.loses(own_redis)
        for id in range(50):
            assert await app.update(id) is False
        assert app.cache.stats().queued == 11
        own_redis.thaw()
        await app.becomes("up")
        assert await asyncio.gather(*map(app.get, range(50))) == ["new"] * 50
        assert await app.bystander_is_cached()


async def test_overflow_of_tags_clears_the_cache(own_redis, monkeypatch):
    monkeypatch.setattr(ledger, "MOST_CHANGES", 10)
    async with running(own_redis.url) as app:
        await app.get(49)
        await app.loses(own_redis)
        app.rows[49] = "new"
        assert await app.cache.invalidate_tags(*(f"row:{id}" for id in range(50))) is False
        own_redis.thaw()
        await app.becomes("up")
        assert await app.get(49) == "new"


async def test_overflow_of_additions_rejects_none_of_them(own_redis, monkeypatch):
    monkeypatch.setattr(ledger, "MOST_CHANGES", 10)
    async with running(own_redis.url) as app:
        ids = app.cache.bloom("ids", capacity=1000)
        await ids.rebuild([0])
        await app.loses(own_redis)
        for id in range(50):
            assert await ids.add(id) is False
        own_redis.thaw()
        await delivered(app)
        async with running(own_redis.url) as other:
            assert all(await other.cache.bloom("ids", capacity=1000).contains_many(range(50)))


@pytest.mark.parametrize(
    "forgotten_by", [{}, {"_RECENT": 0}, {"MOST_CHANGES": 2}], ids=["none", "age", "number"]
)
async def test_no_running_process_reads_what_an_older_snapshot_brought_back(
    own_redis, monkeypatch, forgotten_by
):
    for name, value in forgotten_by.items():
        monkeypatch.setattr(ledger, name, value)
    async with running(own_redis.url) as reader, running(own_redis.url, reader.rows) as writer:
        await reader.get(0)
        own_redis.save()
        for id in range(5):
            assert await writer.update(id)
        own_redis.restart()
        while not await reader.is_cached(1000):
            assert await reader.get(0) == "new"
        assert await reader.get(0) == "new"


async def test_a_reader_that_returns_first_waits_for_the_replay_of_a_slower_process(own_redis):
    with Proxy(own_redis.port) as proxy:
        async with running(own_redis.url) as reader, running(proxy.url, reader.rows) as writer:
            await reader.get(0)
            own_redis.save()
            assert await writer.update(0)
            proxy.delay = 0.03
            own_redis.restart()
            while not await reader.is_cached(1000):
                assert await reader.get(0) == "new"
            assert await reader.get(0) == "new"


async def test_a_restore_is_healed_for_a_user_who_may_not_run_info():
    with AclRedisServer(rules="~* &* +@all -@dangerous") as server:
        async with running(server.url) as app:
            await app.get(1)
            server.save()
            assert await app.update(1)
            server.restart()
            await app.caches()
            assert await app.get(1) == "new"


async def test_an_invalidation_whose_caller_is_cancelled_is_still_replayed(own_redis):
    async with running(own_redis.url) as app:
        await app.get(1)
        own_redis.save()
        own_redis.freeze()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(app.update(1), 0.05)
        own_redis.restart()
        await app.caches()
        assert await app.get(1) == "new"


async def test_closing_tries_once_more_to_deliver(own_redis):
    async with running(own_redis.url) as app:
        await app.get(1)
        own_redis.make_read_only()
        assert await app.update(1) is False
        await app.becomes("away")
        own_redis.make_writable()
    assert await fresh_process_reads(own_redis, app.rows, 1) == "new"


def test_what_one_event_loop_queued_is_replayed_before_the_next_reads(own_redis):
    app = App(own_redis.url)
    asyncio.run(app.get(1))
    own_redis.make_read_only()
    assert asyncio.run(app.update(1)) is False
    own_redis.make_writable()
    assert asyncio.run(app.get(1)) == "new"


async def test_what_another_thread_queued_holds_for_a_batch_that_is_already_open(own_redis):
    async with running(own_redis.url) as app:
        await app.get(1)
        own_redis.client.config_set("maxclients", 3)  # Ours go on working, and the thread gets none.

        async def update_in_a_thread_and_read():
            with ThreadPoolExecutor() as threads:
                assert threads.submit(lambda: asyncio.run(app.update(1))).result() is False
            return await app.get(1)

        assert (await asyncio.gather(app.get(2), update_in_a_thread_and_read()))[1] == "new"
