"""No id that was added is ever rejected, and the filter becomes whole again unaided."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from asyncguard import Cache
from asyncguard._bloom import build
from asyncguard._redis import bitmap
from tests.support import Event, RedisCluster, RedisServer, Worker, eventually
from tests.support.waiting import PATIENCE

from .helpers import (
    BITMAP,
    BUILDER,
    JOURNAL,
    OPTIONS,
    STAGING,
    Table,
    assert_heals,
    never_rejecting,
    rejected,
    whole,
)

LARGE = 3_000_000  # a capacity whose bitmap travels on a connection of its own


@asynccontextmanager
async def watched(url, *, capacity=2000, **options):
    """A whole filter whose rows are looked up throughout the block, and which must heal after it."""
    table = Table(range(300))
    async with Cache(url, **OPTIONS | options) as cache:
        users = cache.bloom("users", capacity=capacity, source=table.scan)
        await whole(users)
        async with never_rejecting(users, table.ids):
            yield table, users
            await assert_heals(users, table.ids)


def before_step(monkeypatch, step, action):
    """Run `action` once, just before a builder's first step of this kind."""
    original, actions = bitmap._Build._step, [action]

    async def intercept(self, name, at=0, data=b""):
        if name == step and (at or step != "upload") and actions:
            actions.pop()()
        return await original(self, name, at, data)

    monkeypatch.setattr(bitmap._Build, "_step", intercept)


async def test_flushall_followed_by_one_add(redis):
    async with watched(redis.url) as (table, users):
        redis.client.flushall()
        assert await table.insert(users, "new")
    assert table.scans == 2


async def test_a_flush_between_an_add_and_its_commit(redis):
    async with watched(redis.url, settle=2) as (table, users):
        await users.add("uncommitted")
        redis.client.flushall()
        await eventually(lambda: redis.client.exists(BUILDER, BITMAP), within=PATIENCE)
        await users.contains(1)
        table.ids.add("uncommitted")


async def test_eviction():
    with RedisServer("maxmemory-policy allkeys-random") as redis:
        async with watched(redis.url) as (table, users):
            redis.client.config_set("maxmemory", 1)
            await eventually(lambda: not redis.client.exists(BITMAP), within=PATIENCE)
            await table.insert(users, "new")
            redis.client.config_set("maxmemory", 0)
            assert redis.client.info("stats")["evicted_keys"]


async def build_half_way(url, phase, is_half_way):
    async def stop():
        is_half_way.set()
        await asyncio.Event().wait()

    async def source():
        for id in range(1000):
            if id == 500 and phase == "scan":
                await stop()
            yield id

    async def upload(self, name, at=0, data=b""):
        return await (stop() if name == "upload" and at > 100 else original(self, name, at, data))

    original, bitmap._Build._step, bitmap.BUILDER_TTL = bitmap._Build._step, upload, 2
    await Cache(url, **OPTIONS).bloom("users", capacity=1_000_000).rebuild(source())


@pytest.mark.parametrize("phase", ["scan", "upload"])
async def test_a_builder_killed_half_way(redis, phase):
    table, is_half_way = Table(), Event()
    async with Cache(redis.url, **OPTIONS) as cache:
        with Worker(build_half_way, redis.url, phase, is_half_way) as builder:
            await is_half_way.wait()
            users = cache.bloom("users", capacity=2000, source=table.scan)
            await users.add("uncommitted")
            builder.kill()
        async with never_rejecting(users, ["uncommitted", *range(0, 1000, 10)]):
            await assert_heals(users, table.ids)
    assert not redis.client.exists(STAGING, BUILDER)


@pytest.mark.parametrize(
    ("key", "step"), [(STAGING, "upload"), (STAGING, "install"), (JOURNAL, "install"), (BUILDER, "install")]
)
async def test_a_key_lost_during_a_build(redis, monkeypatch, key, step):
    async with watched(redis.url) as (table, users):
        before_step(monkeypatch, step, lambda: redis.client.delete(key))
        table.hold()
        redis.client.delete(BITMAP)
        await table.is_held.wait()
        await table.insert(users, "new")
        table.release()
    assert table.scans == 3


async def test_a_builder_that_lost_its_lock_cannot_slip_in_its_bitmap(redis, monkeypatch):
    async with watched(redis.url) as (table, users):
        outdated = redis.client.get(BITMAP)
        before_step(monkeypatch, "install", lambda: redis.client.set(STAGING, outdated))
        assert await users.rebuild([*table.ids, "imported"]) is False


async def test_a_scan_ends_once_its_build_is_lost(redis, monkeypatch):
    monkeypatch.setattr(build, "_RENEW_EVERY", 0.02)
    async with watched(redis.url) as (table, users):
        table.hold()
        rebuilding = asyncio.create_task(users.rebuild())
        await table.is_held.wait()
        redis.client.flushall()
        assert await rebuilding is False
        table.release()


async def test_a_failed_rebuild_leaves_the_former_filter(redis):
    def failing():
        yield 1
        raise OSError("down")

    async with watched(redis.url) as (_, users):
        with pytest.raises(OSError, match="down"):
            await users.rebuild(failing())
        assert (await users.info()).whole


async def test_additions_while_redis_is_frozen(own_redis):
    async with watched(own_redis.url, redis_timeout=0.5) as (table, users):
        own_redis.freeze()
        assert await table.insert(users, "sent") is False
        assert await table.insert(users, "queued") is False
        assert (await users.info()).reason == "Redis is away"
        assert await users.rebuild() is False
        own_redis.thaw()
    async with Cache(own_redis.url, **OPTIONS) as other:
        assert await rejected(other.bloom("users", capacity=2000), table.ids) == []


async def test_more_additions_than_the_queue_holds(own_redis, monkeypatch):
    monkeypatch.setattr("asyncguard._redis.links.ledger.MOST_CHANGES", 5)
    async with watched(own_redis.url, redis_timeout=0.5) as (table, users):
        own_redis.freeze()
        for id in range(1000, 1020):
            assert await table.insert(users, id) is False
        own_redis.thaw()


@pytest.mark.parametrize("is_lost_too", [False, True])
async def test_additions_while_redis_is_full(own_redis, is_lost_too):
    async with watched(own_redis.url) as (table, users):
        own_redis.fill()
        if is_lost_too:
            own_redis.client.delete(BITMAP)
        assert await users.add("new")
        table.ids.add("new")
        assert await users.contains("new")
        assert await users.rebuild() is False
        own_redis.unfill()


@pytest.mark.parametrize("fault", ["fill", "kill"])
async def test_redis_fails_before_a_large_upload(own_redis, fault):
    async def ids():
        yield 1
        getattr(own_redis, fault)()

    async with Cache(own_redis.url, **OPTIONS) as cache:
        users = cache.bloom("users", capacity=LARGE)
        assert await users.rebuild(ids()) is False
        assert await users.contains(2)


async def test_a_restart_from_an_older_snapshot(own_redis):
    async with watched(own_redis.url) as (table, _):
        own_redis.save()
        async with Cache(own_redis.url, **OPTIONS) as writer:  # gone by the restart, so it replays nothing
            assert await writer.bloom("users", capacity=2000).add("new")
        table.ids.add("new")
        own_redis.restart()
        assert own_redis.client.exists(BITMAP)
    assert table.scans == 2


async def test_a_restored_filter_with_no_source_says_why_it_is_not_whole(own_redis):
    async with Cache(own_redis.url, **OPTIONS) as cache:
        await cache.bloom("users", capacity=100).rebuild([1])
    own_redis.save()
    own_redis.restart()
    async with Cache(own_redis.url, **OPTIONS) as cache:
        users = cache.bloom("users", capacity=100)
        assert await users.contains(2)
        assert (await users.info()).reason == "built on another server"


async def test_a_sentinel_failover(sentinel):
    async with watched(sentinel.url, capacity=LARGE) as (table, users):
        successor = await asyncio.to_thread(sentinel.failover)
        await table.insert(users, "new")
    assert successor.client.getrange(BITMAP, 48, 87).decode() == successor.client.info("server")["run_id"]


async def test_a_cluster_that_moves_the_slot_and_is_flushed(cluster):
    async with watched(cluster.url, capacity=LARGE) as (table, users):
        await asyncio.to_thread(cluster.move_slot, BITMAP)
        await table.insert(users, "moved")
        await assert_heals(users, table.ids)
        cluster.flush()
        await table.insert(users, "flushed")


async def test_a_cluster_failover():
    with RedisCluster(replicas=1) as cluster:
        async with watched(cluster.url) as (table, users):
            await asyncio.to_thread(cluster.failover, BITMAP)
            await table.insert(users, "new")


async def test_the_loss_of_a_filter_with_no_source_is_logged_once(redis, caplog):
    async with Cache(redis.url, **OPTIONS) as cache:
        users = cache.bloom("users", capacity=100)
        assert await users.contains(2)  # Never built, which is no loss.
        await users.rebuild([1])
        assert not await users.contains(2)
        assert "is lost" not in caplog.text
        redis.flush()
        assert [await users.contains(2) for _ in range(3)] == [True] * 3
        assert caplog.text.count("'users' is lost or over its capacity") == 1
