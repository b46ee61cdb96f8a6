"""Hosted services and other servers, each imitated by a proxy in front of Redis."""

import asyncio
from zlib import crc32

import pytest

from tests.redis.app import INVALIDATIONS, logged, running
from tests.redis.client.test_odd_replies import IDS, open_shop
from tests.redis.test_managed_limits import exercise
from tests.support.imitation import Dragonfly, Enterprise


def loads(cache):
    return sum(loader.loads for loader in cache.stats().loaders.values())


class OwnSlots(Enterprise):
    """Hashes the same hash tags in another way."""

    @staticmethod
    def slot(key):
        return crc32(key.partition(b"{")[2].partition(b"}")[0] or key)


@pytest.mark.parametrize("service", [Enterprise, OwnSlots, Dragonfly])
async def test_everything_is_cached_and_invalidated(redis, service, caplog):
    with service(redis) as proxy:
        async with open_shop(proxy.url, takeover=10) as shop:
            for _ in range(3):
                assert all(await asyncio.gather(*map(shop.change, IDS)))
                await shop.check_all()
                await shop.check_all()  # a function's first late tag comes as a surprise
                before = loads(shop.cache)
                await shop.check_all()
                assert loads(shop.cache) == before
            assert shop.cache.stats().outages == 0
    assert logged(caplog) == []


async def test_a_crowd_on_hidden_shards_is_never_refused(redis):
    with OwnSlots(redis) as proxy:
        await exercise(proxy.url, 300, redis_timeout=10)
    assert proxy.refused == 1  # the question whether there are shards


async def test_hidden_shards_are_read_together(redis):
    with Enterprise(redis) as proxy:
        async with running(proxy.url, redis_timeout=10) as app:
            for _ in range(3):
                await asyncio.gather(*map(app.get, range(20)))
            redis.reset_commands()
            await asyncio.gather(*map(app.get, range(20)))
            assert redis.commands()["mget"] <= 2  # the first caller may go ahead


async def test_a_database_that_gets_shards_while_in_use(redis):
    with Enterprise(redis) as proxy:
        proxy.is_sharded = False
        async with running(proxy.url, redis_timeout=10) as app, running(redis.url, app.rows) as other:
            await asyncio.gather(app.get(1), app.get(2))
            proxy.is_sharded = True
            assert await asyncio.gather(app.update(1), app.update(2)) == [False, False]
            await other.comes_to_read(1, "new", within=10)
            assert await asyncio.gather(app.update(1), app.update(2)) == [True, True]


async def test_dragonfly_keeps_the_tag_log(redis):
    with Dragonfly(redis) as proxy:
        async with running(proxy.url, redis_timeout=10) as app:
            for tag in "abc":
                assert await app.cache.invalidate_tags(tag)
    assert redis.client.zcard("asyncguard:{tag-log}") == 4


@pytest.mark.parametrize("how", INVALIDATIONS)
async def test_a_lagging_row_is_not_kept_although_the_settle_token_is_evicted(redis, how):
    options = {"settle": 1, "redis_timeout": 10}
    async with running(redis.url, **options) as writer, running(redis.url, writer.rows, **options) as reader:
        assert await INVALIDATIONS[how](writer)
        redis.client.flushall()
        assert await reader.get(1) == "old"  # from a replica of the database, which then catches up
        writer.rows[1] = "new"
        await writer.comes_to_read(1, "new", within=5)
        await writer.caches(1)
