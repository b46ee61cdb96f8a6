"""Promise 2, with a healthy Redis."""

import asyncio
from typing import NamedTuple

import pytest

from asyncguard import Cache
from asyncguard._core.store import Change
from tests.redis.app import INVALIDATIONS, App, running
from tests.support import Event, Worker, eventually
from tests.support.waiting import PATIENCE

MEMORY = pytest.mark.parametrize("memory_bytes", [0, 1 << 20], ids=["memory off", "memory on"])


class Post(NamedTuple):
    owner: str
    text: str


@MEMORY
@pytest.mark.parametrize("kind", INVALIDATIONS)
@pytest.mark.parametrize("invalidator", ["same process", "other process"])
async def test_a_load_that_read_the_old_row_and_paused_is_not_kept(redis, kind, invalidator, memory_bytes):
    async with running(redis.url, memory_bytes=memory_bytes) as a, running(redis.url, a.rows) as other:
        b = a if invalidator == "same process" else other
        paused, resume = await a.paused_get(1)
        b.rows[1] = "new"
        assert await INVALIDATIONS[kind](b) is True
        later = asyncio.create_task(a.get(1))
        await asyncio.sleep(0)
        resume.set()
        assert await paused == "old"
        assert [await later, await a.get(1), await other.get(1)] == ["new"] * 3


@pytest.mark.parametrize("kind", INVALIDATIONS)
async def test_a_later_call_does_not_wait_for_an_invalidated_load_of_its_process(redis, kind):
    async with running(redis.url) as app:
        paused, resume = await app.paused_get(1)
        app.rows[1] = "new"
        await INVALIDATIONS[kind](app)
        assert await asyncio.wait_for(app.get(1), 4) == "new"
        resume.set()
        await paused
        assert await app.get(1) == "new"


async def test_a_tag_from_the_result_voids_a_load_that_was_under_way(redis):
    has_read, resume, texts = asyncio.Event(), asyncio.Event(), ["old"]
    async with Cache(redis.url, settle=0) as cache, Cache(redis.url, settle=0) as other:

        @cache.cached(ttl=600, tags="owner:{result.owner}")
        async def post() -> Post:
            found = Post("ann", texts[-1])
            has_read.set()
            await resume.wait()
            return found

        paused = asyncio.create_task(post())
        await has_read.wait()
        texts.append("new")
        assert await other.invalidate_tags("owner:ann")
        resume.set()
        assert [(await paused).text, (await post()).text] == ["old", "new"]


@pytest.mark.parametrize("how", ["key", "tag"])
async def test_an_invalidated_value_is_not_served_as_a_stale_one(redis, how):
    async def old():
        return "old"

    async def broken():
        raise LookupError

    options = {"ttl": 0.01, "stale_if_error": 600, "stale_while_revalidate": 600, "tags": "t"}
    async with Cache(redis.url) as cache:
        await cache.get_or_load("k", old, **options)
        await asyncio.sleep(0.02)
        assert await cache.get_or_load("k", broken, **options) == "old"
        await (cache.invalidate("k") if how == "key" else cache.invalidate_tags("t"))
        with pytest.raises(LookupError):
            await cache.get_or_load("k", broken, **options)


@pytest.mark.parametrize("kind", INVALIDATIONS)
async def test_a_commit_that_follows_its_invalidation_shows_within_settle(redis, kind, clock):
    options = {"settle": 20, "memory_bytes": 1 << 20}
    async with (
        running(redis.url, **options) as handler,
        running(redis.url, handler.rows, **options) as reader,
    ):
        await INVALIDATIONS[kind](handler)
        assert [await reader.get(1), await handler.get(1)] == ["old", "old"]
        handler.rows[1] = "new"
        clock.skip(20)
        assert [await reader.get(1), await handler.get(1)] == ["new", "new"]


async def watch_copies(url, are_cached):
    async with running(url, memory_bytes=1 << 20, memory_ttl=600) as app:
        await app.get(1)
        app.rows[1] = "new"
        assert await app.get(1) == "old"
        are_cached.set()
        await app.comes_to_read(1, "new", within=10)


@pytest.mark.parametrize("kind", INVALIDATIONS)
async def test_another_process_drops_its_memory_copy(redis, kind):
    are_cached = Event()
    with Worker(watch_copies, redis.url, are_cached) as worker:
        await are_cached.wait()
        async with running(redis.url) as app:
            await INVALIDATIONS[kind](app)
        worker.result()


async def test_a_message_lost_with_its_connection_leaves_no_copy_behind(own_redis):
    async with running(own_redis.url, memory_bytes=1 << 20, memory_ttl=600) as app:
        await app.get(1)
        own_redis.client.client_kill_filter(_type="pubsub")
        app.rows[1] = "new"
        own_redis.client.delete("asyncguard:row:1")
        await app.comes_to_read(1, "new", within=PATIENCE)


async def test_junk_on_the_channel_is_ignored(redis):
    async with (
        running(redis.url, memory_bytes=1 << 20, memory_ttl=600) as app,
        running(redis.url, app.rows) as other,
    ):
        await app.get(1)
        (channel,) = redis.client.pubsub_channels()
        for junk in (b"", b"junk", b"\x92\xa1a\x01", b"\x92\xa1a\x91\xa1\xff"):
            redis.client.publish(channel, junk)
        await other.update(1)
        await app.comes_to_read(1, "new", within=PATIENCE)
        assert app.cache.stats().outages == 0


async def test_clearing_leaves_other_functions_and_other_keys_alone(redis):
    redis.client.mset({"session:1": "mine", "asyncguard:note": "mine"})
    async with running(redis.url) as app, running(redis.url, namespace="neighbour") as neighbour:
        await asyncio.gather(app.get(1), app.bystander_is_cached(), neighbour.get(1))
        await app.get.clear()
        assert [await app.is_cached(1), await app.bystander_is_cached()] == [False, True]
        await app.cache.clear()
        assert [await app.is_cached(1), await app.bystander_is_cached()] == [False, False]
        assert await neighbour.is_cached(1)
    assert redis.client.mget("session:1", "asyncguard:note") == [b"mine", b"mine"]


async def test_what_a_tag_costs_does_not_grow_with_the_entries_written_under_it(redis):
    async def load():
        return "row"

    async def cost_after(ids):
        await asyncio.gather(*(cache.get_or_load(f"row:{id}", load, ttl=0.05, tags="t") for id in ids))
        await eventually(lambda: not redis.client.keys("asyncguard:row:*"))
        return {key: redis.client.memory_usage(key) for key in redis.client.keys("*")}

    # With no memory, no heartbeat adds its token meanwhile.
    async with Cache(redis.url, memory_bytes=0) as cache:
        first = await cost_after(range(10))
        for start in range(10, 1500, 500):
            assert await cost_after(range(start, start + 500)) == first


@pytest.mark.parametrize("kind", ["tag", "function", "cache"])
async def test_invalidating_many_entries_takes_the_commands_that_one_does(redis, kind):
    async def commands_for(count):
        @app.cache.cached(key=f"many{count}:{{id}}", ttl=600, tags="row:1")
        async def get(id: int):
            return id

        app.get = get
        await asyncio.gather(*map(get, range(count)))
        await eventually(lambda: not app.cache._engine.reader.flights)
        redis.reset_commands()
        await INVALIDATIONS[kind](app)
        return {name: calls for name, calls in redis.commands().items() if name not in ("ping", "time")}

    async with running(redis.url) as app:
        await INVALIDATIONS[kind](app)  # The first also creates the log of tags, and the sum.
        assert await commands_for(1) == await commands_for(500)


@pytest.mark.parametrize("name", ["", "{}", "a}b{c", "\ud800", "a\r\nb", "*", "é" * 10_000], ids=range(7))
async def test_any_text_works_as_a_tag_and_a_key(cluster, name):
    async def load():
        loads.append(1)
        return len(loads)

    loads = []
    async with Cache(cluster.url, memory_bytes=0) as cache:
        for expected, invalidate in enumerate([cache.invalidate_tags, cache.invalidate, cache.invalidate], 1):
            for _ in range(2):
                assert await cache.get_or_load("k" + name, load, ttl=60, tags="k" + name) == expected
            assert await invalidate("k" + name) is True


async def test_a_worker_with_no_lifespan_that_starts_while_redis_is_down_loads_a_key_once(own_redis):
    own_redis.kill()
    app = App(own_redis.url, memory_bytes=1 << 20)
    assert [await app.get(1) for _ in range(500)] == ["old"] * 500
    assert app.loads == 1


@pytest.mark.parametrize("first", ["invalidation", "refresh"])
async def test_an_invalidation_and_a_refresh_in_one_batch_both_reach_other_processes(redis, first):
    options = {"memory_bytes": 1 << 20, "memory_ttl": 600}
    async with running(redis.url) as app, running(redis.url, app.rows, **options) as other:
        await asyncio.gather(other.get(1), other.get(2))
        app.rows[1] = "new"
        refresh, resume = await app.paused(app.get.refresh(1))
        if first == "refresh":
            resume.set()
        invalidation = asyncio.create_task(app.update(2))
        resume.set()
        assert [await refresh, await invalidation] == ["new", True]
        for id in (1, 2):
            await other.comes_to_read(id, "new", within=PATIENCE)


async def test_a_message_follows_an_invalidation_whose_script_redis_had_lost(own_redis):
    async with running(own_redis.url) as app:
        assert await app.update(1)
        await app.caches(1)
        own_redis.client.script_flush()
        with own_redis.client.monitor() as monitor:
            assert await app.update(1, "newer")
            assert await app.get(1) == "newer"
            own_redis.client.echo("done")
            commands = []
            while (command := monitor.next_command()["command"]) != "ECHO done":
                commands.append(command.split()[0])
    last_write = max(at for at, name in enumerate(commands) if name == "INCRBY")
    assert "PUBLISH" in commands[last_write:]


async def test_a_dropped_filter_takes_the_copies_that_were_built_on_its_rejections(redis):
    async with running(redis.url) as writer, running(redis.url, memory_bytes=1 << 20, memory_ttl=600) as app:
        ids = app.cache.bloom("ids", capacity=1000, error_rate=1e-6)
        await ids.rebuild([1])

        @app.cache.cached(ttl=600, bloom=ids)
        async def user(id: int) -> int | None:
            return id

        @app.cache.cached(ttl=600)
        async def exists(id: int) -> bool:
            return await user(id) is not None

        assert [await exists(2), await exists(2)] == [False, False]
        # As a watched commit does that adds too many ids to list.
        assert await writer.cache._engine.tiers.change([Change("filter", "ids")])
        await eventually(lambda: exists(2))
