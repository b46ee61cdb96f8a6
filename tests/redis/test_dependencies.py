"""Dependencies between processes, in an outage, and what they cost."""

import asyncio
import itertools

import msgspec
import pytest

from asyncguard import Cache
from asyncguard._redis.links.messages import Channel
from tests.support import eventually
from tests.support.nesting import Outer, Prices, invalidate, open_cache, pairwise

CHANGES = ("key", "tag", "clear", "refresh")


def many_prices(prices, count):
    async def build():
        return (await asyncio.gather(*map(prices.get, range(count))))[0]

    return build


@pytest.mark.parametrize(
    ("where", "kind", "change", "count"),
    pairwise(("redis", "cluster"), ("function", "batch", "page"), CHANGES, (1, 140)),
)
async def test_a_value_built_on_an_outdated_copy_is_not_stored(
    request, monkeypatch, where, kind, change, count
):
    monkeypatch.setattr(Channel, "hear", lambda *_: ())
    fixture = request.getfixturevalue
    async with open_cache(where, fixture) as deaf, open_cache(where + " without memory", fixture) as writer:
        ours, theirs = Prices(deaf), Prices(writer)
        our_outer = Outer(deaf, many_prices(ours, count), kind)
        their_outer = Outer(writer, many_prices(theirs, count), kind)
        assert await their_outer.is_stored(1)
        assert await ours.get(0) == 1
        ours.value = theirs.value = 2
        await invalidate(writer, theirs, change, 0)
        assert await our_outer.is_loaded(1)
        assert await their_outer.is_stored(2)
        assert await our_outer.is_hit(2)


@pytest.mark.parametrize(("where", "change", "count"), pairwise(("redis", "cluster"), CHANGES, (1, 140)))
async def test_another_process_drops_its_copy(request, where, change, count):
    fixture = request.getfixturevalue
    async with open_cache(where, fixture) as reader, open_cache(where, fixture) as writer:
        ours, theirs = Prices(reader), Prices(writer)
        outer = Outer(reader, many_prices(ours, count))
        assert await outer.is_stored(1)
        ours.value = theirs.value = 2
        await invalidate(writer, theirs, change, 0)

        async def is_new():
            return await outer() == "2"

        await eventually(is_new)


async def test_nesting_does_not_stretch_memory_ttl_in_an_outage(request, clock):
    async with open_cache("redis away", request.getfixturevalue, memory_ttl=30) as cache:
        prices = Prices(cache)
        card = Outer(cache, prices.first, key="card")
        page = Outer(cache, card, "page")
        await prices.first()
        prices.value = 2  # by another process, which cannot tell us
        clock.skip(10)
        assert await card.is_stored(1)
        assert await page.is_stored(1)
        clock.skip(20)
        assert await page.is_stored(2)


async def test_an_invalidated_load_spares_the_copies_that_it_read_in_an_outage(request):
    async with open_cache("redis away", request.getfixturevalue) as cache:
        prices = Prices(cache)

        async def build():
            value = await prices.first()
            if outer.loads == 1:
                await outer.cached.invalidate()
            return value

        outer = Outer(cache, build)
        assert await outer.is_loaded(1)
        assert await outer.is_stored(1)
        assert prices.loads == 1


async def commands_of(servers, operation):
    before = servers.commands()
    assert await operation
    commands = servers.commands() - before
    del commands["ping"], commands["cluster"]  # the heartbeat
    return commands


@pytest.mark.parametrize("where", ["redis", "cluster"])
async def test_a_page_over_a_thousand_calls_stays_small(request, where):
    servers = request.getfixturevalue(where)
    options = {"memory_bytes": 0, "settle": 0, "redis_timeout": 10}
    async with Cache(servers.url, **options) as writer, Cache(servers.url, **options) as reader:
        prices = Prices(writer)
        assert await Outer(writer, many_prices(prices, 1000), "page").is_stored(1)
        nodes = servers.primaries if where == "cluster" else [servers]
        entries = [(node, key) for node in nodes for key in node.client.keys("*") if b"{" not in key]
        (stored,) = [node.client.get(key) for node, key in entries if b"price:" not in key]
        assert len(stored) < 1000
        assert any("price" in tag for tag in msgspec.msgpack.decode(stored)[10])

        await reader.get_or_load("connect", lambda: 1, ttl=60)
        page = Outer(reader, many_prices(prices, 1000), "page")
        assert 0 < (await commands_of(servers, page.is_hit(1))).total() < 10
        prices.value = 2
        await prices.get.invalidate(0)
        assert await page.is_stored(2)


@pytest.mark.parametrize("kind", ["function", "batch", "page"])
@pytest.mark.parametrize("count", [3, 140])
async def test_a_repeated_hit_takes_one_round_trip(request, redis, kind, count):
    async with open_cache("redis without memory", request.getfixturevalue) as cache:
        outer = Outer(cache, many_prices(Prices(cache), count), kind)
        assert await outer.is_stored(1)
        assert await commands_of(redis, outer.is_hit(1)) == {"mget": 1}


async def test_what_a_value_depends_on_lasts_as_long_as_it_does(request, redis):
    async with open_cache("redis without memory", request.getfixturevalue) as cache:
        prices = Prices(cache, ttl=0.1)
        outer = Outer(cache, prices.first, ttl=86400)
        assert await outer.is_stored(1)
        await asyncio.sleep(0.11)
        await prices.first()
        assert prices.loads == 2
        names = [name for name in redis.client.keys("*") if b":fence:" in name or b":tag:" in name]
        assert any(b":fence:" in name for name in names)
        assert all(redis.client.ttl(name) >= 86000 for name in names)


async def test_the_orders_in_which_loaders_call_functions_are_not_all_remembered(redis, monkeypatch):
    for module in ("names", "held_tags"):
        monkeypatch.setattr(f"asyncguard._redis.{module}.MOST_TAG_LISTS", 20)
    async with Cache(redis.url, redis_timeout=20) as cache:

        def part(number):
            async def get() -> int:
                return number

            get.__qualname__ = get.__name__ = f"part{number}"
            return cache.cached(ttl=600)(get)

        @cache.cached(ttl=600)
        async def whole(order: tuple[int, ...]) -> list[int]:
            return [await parts[number]() for number in order]

        parts = list(map(part, range(5)))
        for order in itertools.permutations(range(5)):
            assert await whole(order) == list(order)
        tier = cache._engine.tiers.store.tier
        assert len(tier.tag_holder._lately) <= 20
        assert len(tier.names._broad) <= 20
