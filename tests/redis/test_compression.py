"""Entries are compressed in Redis, and nowhere else."""

import asyncio
import random
import tracemalloc

import httpx
import pytest
from msgspec import ValidationError, msgpack
from redis import RedisCluster
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import HTMLResponse
from starlette.routing import Route

from asyncguard import Cache, CacheMiddleware, Rule
from asyncguard._core.entry import unpack_entry, zstd

KEY = "asyncguard:text:1"
PAYLOAD = 12


def text(size, seed=0):
    chance = random.Random(seed)
    return "".join(f"<li>item {chance.randrange(1000)}</li>" for _ in range(size // 10))[:size]


def reader(cache, value):
    @cache.cached(ttl=60, key="text:{id}", version=1)
    async def get(id: int):
        return value

    return get


async def store(cache, value):
    async with cache:
        await reader(cache, value).refresh(1)


async def read(cache):
    async with cache:
        return await reader(cache, "loaded")(1)


@pytest.mark.parametrize("size", [1001, 2400, 65_536, 1 << 20])
@pytest.mark.parametrize("compress", [True, False])
async def test_any_cache_reads_what_another_has_compressed(redis, on_redis, size, compress):
    await store(on_redis(), text(size))
    assert redis.client.strlen(KEY) < size / 2
    assert await read(on_redis(compress=compress, max_size=100)) == text(size)


@pytest.mark.parametrize(
    ("value", "compress"),
    [(text(990), True), (random.Random(1).randbytes(5000), True), (text(5000), False)],
    ids=["small", "incompressible", "switched off"],
)
async def test_the_rest_stays_in_format_1(redis, on_redis, value, compress):
    await store(on_redis(compress=compress), value)
    assert unpack_entry(redis.client.get(KEY)).payload == msgpack.encode(value)


async def test_a_reader_of_format_1_alone_finds_no_entry_but_its_id(redis, on_redis):
    await store(on_redis(), text(5000))
    stored = redis.client.get(KEY)
    with pytest.raises(ValidationError):
        unpack_entry(stored)
    assert stored[3:19].decode() == msgpack.decode(stored)[1]  # where the scripts read it


async def test_a_batch_on_a_cluster_is_compressed_and_a_blocking_call_reads_it(cluster):
    async with Cache(cluster.url, redis_timeout=10, memory_bytes=0) as cache:

        @cache.cached_many(ttl=60, key="text:{id}", version=1)
        async def get_many(ids: list[int]):
            return {id: text(5000, id) for id in ids}

        @cache.cached(ttl=60, key="text:{id}", version=1)
        def get(id: int):
            return "loaded"

        values = await get_many([1, 2, 3])
        assert await get_many([1, 2, 3]) == values
        assert await asyncio.to_thread(get, 2) == values[2]
    with RedisCluster.from_url(cluster.url.replace("+cluster", "")) as client:
        assert 0 < client.strlen(KEY) < 2500


async def test_a_page_is_compressed(redis, on_redis):
    page, calls = text(700_000), []

    async def home(request):
        calls.append(request)
        return HTMLResponse(page)

    async with on_redis(memory_bytes=0) as cache:
        middleware = Middleware(CacheMiddleware, cache=cache, rules=[Rule("/", ttl=60)])
        transport = httpx.ASGITransport(Starlette(routes=[Route("/", home)], middleware=[middleware]))
        async with httpx.AsyncClient(transport=transport, base_url="http://site") as client:
            assert [(await client.get("/")).text == page for _ in range(2)] == [True, True]
    [key] = redis.client.keys("asyncguard:http:*")
    assert len(calls) == 1
    assert redis.client.strlen(key) < 120_000


def without_a_size(data):
    compressor = zstd.ZstdCompressor()
    return compressor.compress(data) + compressor.flush()


def understated(data):
    frame = zstd.compress(data)
    assert frame[6:10] == len(data).to_bytes(4, "little")
    return frame[:6] + (5000).to_bytes(4, "little") + frame[10:]


@pytest.mark.parametrize("frame_of", [zstd.compress, without_a_size, understated])
async def test_a_frame_past_the_bound_is_a_miss_and_is_not_inflated(redis, on_redis, frame_of):
    await store(on_redis(), text(5000))
    items = msgpack.decode(redis.client.get(KEY))
    items[PAYLOAD] = frame_of(msgpack.encode(bytes(64 << 20)))
    redis.client.set(KEY, msgpack.encode(items))
    tracemalloc.start()
    try:
        assert await read(on_redis()) == "loaded"
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


async def test_a_frame_that_is_cut_short_is_a_miss(redis, on_redis):
    async with on_redis(memory_bytes=0) as cache:
        await reader(cache, text(300_000)).refresh(1)
        items, get = msgpack.decode(redis.client.get(KEY)), reader(cache, "loaded")
        frame = items[PAYLOAD]
        for end in [0, 3, len(frame) - 1, *random.Random(2).sample(range(len(frame)), 20)]:
            items[PAYLOAD] = frame[:end]
            redis.client.set(KEY, msgpack.encode(items))
            assert await get(1) == "loaded"
        assert cache.stats().outages == 0


def test_compress_is_true_or_false():
    with pytest.raises(TypeError, match="compress must be True or False"):
        Cache(compress="false")
