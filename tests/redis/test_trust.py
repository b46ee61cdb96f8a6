"""A copy in memory needs no second read while no invalidation can have been missed, and only then."""

import asyncio
import threading
import time
from contextlib import asynccontextmanager

import msgspec
import pytest

from asyncguard._core.memory import tier
from asyncguard._redis.links.messages import Channel
from tests.redis.app import running
from tests.redis.test_acl import LEAST_RULES
from tests.support import eventually
from tests.support.counts import total
from tests.support.events import Event
from tests.support.imitation import Enterprise
from tests.support.redis_variants import AclRedisServer

TTL = 0.5
OPTIONS = {"memory_bytes": 1 << 20, "memory_ttl": TTL, "redis_timeout": 10}


@pytest.fixture
def lost(monkeypatch):
    """The messages that name one of these keys reach nobody."""
    keys, hear = set(), Channel.hear

    def hear_others(self, data, count):
        return hear(self, data, count) if keys.isdisjoint(msgspec.msgpack.decode(data)[1]) else ()

    monkeypatch.setattr(Channel, "hear", hear_others)
    return keys


@asynccontextmanager
async def trusting(url):
    """An app that has a copy of row 1 which is vouched for, and another that writes."""
    async with running(url, **OPTIONS) as app, running(url, app.rows, redis_timeout=10) as writer:
        await eventually(lambda: app.cache._engine.memory._vouched, within=10)
        await app.get(1)
        await has_copies(app)
        yield app, writer


async def has_copies(app):
    await eventually(lambda: not app.cache._engine.reader.flights)


async def reads_redis_later(app, id=1):
    await has_copies(app)
    await asyncio.sleep(TTL)  # which must run out
    before = asked(app)
    await app.get(id)
    return asked(app) > before


def asked(app):
    return total(app.cache, "redis_hits") + app.loads


@pytest.fixture
def least_rights():
    with AclRedisServer(rules=LEAST_RULES) as server:
        yield server


@pytest.mark.parametrize("kind", ["redis", "cluster", "sentinel", "least_rights"])
async def test_it_is_trusted_among_other_writes_until_a_message_is_lost(request, kind, lost):
    async with trusting(request.getfixturevalue(kind).url) as (app, writer):

        async def write():
            while True:
                await asyncio.gather(writer.update(2), app.update(3), writer.cache.invalidate_tags("other"))
                await writer.get.refresh(4)

        writing = asyncio.create_task(write())

        async def is_trusted():
            return not await reads_redis_later(app)

        await eventually(is_trusted, within=10)
        lost.add("row:1")
        assert await writer.update(1)
        await asyncio.sleep(TTL)
        assert await app.get(1) == "new"
        await eventually(is_trusted, within=10)
        writing.cancel()


async def test_the_loss_of_a_refresh_or_of_one_part_of_a_long_list_shows(redis, lost):
    lost.add("row:1")
    for write in (lambda get: get.refresh(1), lambda get: get.invalidate(list(range(1, 1200)))):
        redis.flush()
        async with trusting(redis.url) as (app, writer):
            app.rows[1] = "new"
            await write(writer.get)
            await asyncio.sleep(TTL)
            assert await app.get(1) == "new"


async def test_so_does_an_invalidation_by_an_earlier_release(redis):
    async with trusting(redis.url) as (app, writer):
        app.rows[1] = "new"
        redis.client.unlink("asyncguard:row:1", "asyncguard:tag:{~}~#row:", "asyncguard:tag:{~}~")
        await writer.update(2)  # which makes the sum again
        await asyncio.sleep(TTL)
        assert await app.get(1) == "new"


async def test_and_a_loss_while_redis_is_full(own_redis, lost):
    async with trusting(own_redis.url) as (app, writer):
        own_redis.fill()
        lost.add("row:1")
        assert await writer.update(1)
        await asyncio.sleep(TTL)
        assert await app.get(1) == "new"


async def test_a_flush_of_any_one_primary_ends_the_trust(cluster):
    async with trusting(cluster.url) as (app, _):
        node = next(each for each in cluster.primaries if each is not cluster.node_of("{~}"))
        id = next(id for id in range(100) if cluster.node_of(f"asyncguard:row:{id}") is node)
        await app.get(id)
        await has_copies(app)
        app.rows[id] = "new"
        node.client.flushall()
        await asyncio.sleep(TTL)
        assert await app.get(id) == "new"


async def test_a_loop_that_is_blocked_vouches_for_nothing(redis):
    async with trusting(redis.url) as (app, writer):
        thread = threading.Thread(target=asyncio.run, args=(writer.update(1),))
        thread.start()
        thread.join()
        time.sleep(TTL)  # noqa: ASYNC251
        assert await app.get(1) == "new"


async def test_each_loop_of_a_process_counts_for_itself(redis, lost):
    done = Event()

    async def stay(app):
        await app.get(2)
        await done.wait()

    async with trusting(redis.url) as (app, writer):
        other_loop = asyncio.create_task(asyncio.to_thread(asyncio.run, stay(app)))
        await eventually(lambda: len(app.cache._engine.memory._vouched) == 2, within=10)
        assert await writer.update(3)
        assert not await reads_redis_later(app)
        lost.add("row:1")
        assert await writer.update(1)
        await asyncio.sleep(TTL)
        assert await app.get(1) == "new"
        done.set()
        await other_loop


async def test_an_evicted_entry_is_missed_in_the_end(redis, monkeypatch):
    async with trusting(redis.url) as (app, _):
        redis.client.delete("asyncguard:row:1")
        monkeypatch.setattr(tier, "LONGEST_TRUST", TTL)
        assert await reads_redis_later(app)


async def test_a_copy_whose_tag_was_evicted_goes_once_something_is_built_on_it(redis):
    async with trusting(redis.url) as (app, _):

        @app.cache.cached(key="outer", ttl=600)
        async def outer() -> str:
            return await app.get(1)

        assert redis.client.delete("asyncguard:tag:{=row%3A1}")
        await outer()
        await outer()
        assert (await outer.inspect()).state == "fresh"


async def test_behind_hidden_shards_every_copy_is_read_again(redis):
    with Enterprise(redis) as server:
        async with running(server.url, **OPTIONS) as app:
            await asyncio.sleep(2 * TTL)  # four heartbeats
            await app.get(1)
            assert await reads_redis_later(app)
