"""The rows of docs/migrating.md. One story is told with a peer and with asyncguard, and must end alike."""

import asyncio
from dataclasses import dataclass
from typing import Annotated
from uuid import uuid4

import aiocache
import cashews
import pytest
from aiocache.plugins import HitMissRatioPlugin
from aiocache.serializers import PickleSerializer
from fastapi import Depends, FastAPI
from fastapi_cache import FastAPICache
from fastapi_cache.backends.inmemory import InMemoryBackend
from fastapi_cache.coder import PickleCoder
from fastapi_cache.decorator import cache as route_cache

from asyncguard import Cache, CacheMiddleware, SignedPickle
from tests.support import eventually

from .test_fastapi import client

# The peers use deprecated parts of the standard library.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
ROWS = {1: "ann", 2: None, 3: "", 4: {4}}


@pytest.fixture
async def peer():
    cache = cashews.Cache()
    cache.setup("mem://")
    yield cache
    await cache.close()


async def story(decorate, write=None, ids=(1, 2, 3), callers=1):
    """Gives the answers and the loads of two rounds of reads, with a write between them."""
    loads, answers = [], []

    async def user(id):
        loads.append(id)
        await asyncio.sleep(0)
        return ROWS[id]

    cached = decorate(user)
    for is_first in (True, False):
        for id in ids:
            answers += await asyncio.gather(*(cached(id=id) for _ in range(callers)))
        if is_first and write:
            await write(cached)
    return answers, loads


def invalidating(peer):
    @peer.invalidate("user:{id}")
    async def rename(id): ...

    return rename(1)


async def switch_off(step):
    step()


KEY = {"key": "user:{id}"}
TAGGED = KEY | {"tags": ["team:{id}"]}
# Their options and write, and then ours.
CASHEWS = {
    "key": (KEY, None, KEY, None),
    "lock": (KEY | {"lock": True}, None, KEY, None),
    "not none": (KEY | {"condition": cashews.NOT_NONE}, None, {"null_ttl": 0}, None),
    "condition": (
        KEY | {"condition": lambda value, *_, **__: bool(value)},
        None,
        {"ttl": lambda value: 600 if value else 0, "null_ttl": 0},
        None,
    ),
    "tags": (TAGGED, lambda c: c.delete_tags("team:1"), TAGGED, lambda c, f: c.invalidate_tags("team:1")),
    "delete": (KEY, lambda c: c.delete("user:1"), KEY, lambda c, f: c.invalidate("user:1")),
    "delete_match": (KEY, lambda c: c.delete_match("user:*"), KEY, lambda c, f: f.clear()),
    "invalidate": (KEY, invalidating, KEY, lambda c, f: f.invalidate(1)),
    "disable": (
        KEY,
        lambda c: switch_off(c.disable),
        KEY,
        lambda c, f: switch_off(lambda: c.configure(enabled=False)),
    ),
}


@pytest.mark.parametrize("row", CASHEWS)
async def test_cashews(peer, row):
    options, write, our_options, our_write = CASHEWS[row]
    cache = Cache(settle=0)
    theirs = await story(peer(ttl="10m", **options), write and (lambda f: write(peer)))
    ours = await story(
        cache.cached(**{"ttl": 600} | our_options), our_write and (lambda f: our_write(cache, f))
    )
    assert ours == theirs


async def test_cashews_early(peer):
    theirs = await story(peer.early(ttl=600, early_ttl=500), ids=[1])
    assert await story(Cache().cached(ttl=500, stale_while_revalidate=100), ids=[1]) == theirs


async def test_cashews_soft_and_failover(peer):
    for decorate in (
        peer.failover(ttl=60),
        peer.soft(ttl=60, soft_ttl=0.01),
        Cache().cached(ttl=0.01, stale_if_error=60),
    ):
        assert await _outlives_a_failure(decorate) == "ann"


async def _outlives_a_failure(decorate):
    loads = []

    @decorate
    async def user():
        loads.append(True)
        if len(loads) > 1:
            raise ConnectionError
        return "ann"

    async def has_failed():
        await user()
        return len(loads) > 1

    await eventually(has_failed)
    return await user()


async def test_get_and_set(peer):
    async def use(cache, lifetime):
        missing = await cache.get("k", "default")
        stored = await cache.set("k", {"a": 1}, **{lifetime: 60})
        return missing, stored, await cache.get("k", "default")

    assert await use(Cache(), "ttl") == await use(peer, "expire") == await use(aiocache.Cache(), "ttl")


async def test_cashews_get_or_set(peer):
    cache = Cache()
    theirs = await story(lambda f: lambda id: peer.get_or_set(f"k:{id}", _of(f, id), expire=60), ids=[1])
    assert (
        await story(lambda f: lambda id: cache.get_or_load(f"k:{id}", _of(f, id), ttl=60), ids=[1]) == theirs
    )


def _of(load, id):
    async def bound():
        return await load(id)

    return bound


BUILDER = {"key_builder": lambda f, id: f"user:{id}"}
AIOCACHE = {
    "plain": ({}, None, {}, None),
    "skip": (
        {"skip_cache_func": lambda it: not it},
        None,
        {"ttl": lambda it: 60 * bool(it), "null_ttl": 0},
        None,
    ),
    "pickle": ({"serializer": PickleSerializer()}, None, {"codec": SignedPickle("s" * 32)}, None),
    "refresh": ({}, lambda f: f(id=1, cache_read=False), {}, lambda f: f.refresh(1)),
    "delete": (BUILDER, lambda f: f.cache.delete("user:1"), KEY, lambda f: f.invalidate(1)),
}


@pytest.mark.parametrize("row", AIOCACHE)
async def test_aiocache(row):
    options, write, our_options, our_write = AIOCACHE[row]
    theirs = await story(aiocache.cached(ttl=60, **options), write, ids=(1, 3, 4))
    ours = await story(Cache(settle=0).cached(**{"ttl": 60} | our_options), our_write, ids=(1, 3, 4))
    assert ours == theirs


async def test_aiocache_stampede():
    theirs = await story(aiocache.cached_stampede(lease=2, ttl=60), ids=[1], callers=5)
    assert await story(Cache().cached(ttl=60), ids=[1], callers=5) == theirs == (["ann"] * 10, [1])


async def test_aiocache_hit_ratio():
    plugged, cache = [], Cache()

    async def keep(f):
        plugged.append(f)

    await story(aiocache.cached(ttl=60, plugins=[HitMissRatioPlugin()]), keep, ids=[1])
    await story(cache.cached(ttl=60), keep, ids=[1])
    (stats,) = cache.stats().loaders.values()
    assert stats.hit_rate == plugged[0].cache.hit_miss_ratio["hit_ratio"] == 0.5


async def test_aiocache_batches_and_methods():
    async def use(batch, method):
        loads = []

        @batch
        async def users(ids):
            loads.append(list(ids))
            return dict.fromkeys(ids, "row")

        class Shop:
            @method
            async def price(self, id):
                loads.append(id)
                return 5

        answers = [await users(ids=["a"]), await users(ids=["a", "b"])]
        return answers, [await Shop().price(1), await Shop().price(1)], loads

    cache = Cache()
    ours = await use(cache.cached_many(key="user:{id}", ttl=60), cache.cached(ttl=60, ignore="self"))
    assert ours == await use(aiocache.multi_cached("ids", ttl=60), aiocache.cached(ttl=60, noself=True))


@dataclass
class Paging:
    page: int = 1


class PlainPaging:
    def __init__(self, page: int = 1):
        self.page = page


async def visit(decorate, method="GET", write=None, cache=None):
    """Gives the answers to three requests, of which the last is for another page, and the loads."""
    app, loads = FastAPI(), []
    if cache is not None:
        app.add_middleware(CacheMiddleware, cache=cache)

    async def items(paging: Annotated[Paging, Depends()]):
        loads.append(paging.page)
        return {"page": paging.page}

    app.api_route("/", methods=[method])(decorate(items))
    async with client(app) as http:
        first = await http.request(method, "/")
        if write:
            await write()
        later = [await http.request(method, path) for path in ("/", "/?page=2")]
        if tag := later[0].headers.get("etag"):
            assert (await http.get("/", headers={"if-none-match": tag})).status_code == 304
    return [each.json() for each in (first, *later)], loads


@pytest.fixture
def init():
    yield lambda **options: FastAPICache.init(InMemoryBackend(), prefix=uuid4().hex, **options)
    FastAPICache.reset()


async def test_fastapi_cache2(init):
    init()
    cache, theirs = Cache(settle=0), await visit(route_cache(expire=60))
    assert await visit(cache.cached(ttl=60)) == theirs == ([{"page": 1}, {"page": 1}, {"page": 2}], [1, 2])
    assert await visit(cache.page(ttl=60), cache=cache) == theirs


async def test_fastapi_cache2_pickles(init):
    init()
    ours = await visit(Cache().cached(ttl=60, codec=SignedPickle("s" * 32)))
    assert ours == await visit(route_cache(expire=60, coder=PickleCoder))


async def test_fastapi_cache2_caches_no_post(init):
    init()
    assert await visit(lambda route: route, "POST") == await visit(route_cache(expire=60), "POST")
    assert (await visit(Cache().cached(ttl=60), "POST"))[1] == [1, 2]  # as the guide warns


async def test_fastapi_cache2_namespaces(init):
    init()
    cache = Cache(settle=0)
    theirs = await visit(route_cache(expire=60, namespace="items"), write=lambda: FastAPICache.clear("items"))
    assert (
        await visit(cache.cached(ttl=60, tags="items"), write=lambda: cache.invalidate_tags("items"))
        == theirs
    )


async def test_fastapi_cache2_switched_off(init):
    init(enable=False)
    assert await visit(Cache(enabled=False).cached(ttl=60)) == await visit(route_cache(expire=60))


def test_a_plain_class_as_a_dependency_is_refused_when_the_route_is_decorated():
    async def by_default(paging: PlainPaging = Depends()): ...  # noqa: B008

    async def annotated(paging: "Annotated[PlainPaging, Depends()]"): ...

    for route in (by_default, annotated):
        with pytest.raises(TypeError, match="Make it a dataclass"):
            Cache().cached(ttl=60)(route)
        Cache().cached(ttl=60, key="page:{paging.page}")(route)
        Cache().cached(ttl=60, ignore="paging")(route)
