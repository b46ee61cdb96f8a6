import asyncio
import math
from types import SimpleNamespace

import httpx
import pytest
from starlette.responses import PlainTextResponse

from asyncguard import Cache, CacheMiddleware, Rule
from asyncguard._verify import verdict
from asyncguard._verify.compare import same, where
from tests.support import eventually


@pytest.fixture(autouse=True)
def _short_grace(monkeypatch):
    monkeypatch.setattr(verdict, "SHORTEST_GRACE", 0.2)


@pytest.fixture(params=["memory", "both", "redis"])
async def cache(request, on_redis):
    make = Cache if request.param == "memory" else on_redis
    async with make(verify=1, settle=0, memory_bytes=0 if request.param == "redis" else 1 << 20) as cache:
        yield cache


def mismatches(cache):
    return sum(loader.mismatches for loader in cache.stats().loaders.values())


def readers(cache, load):
    async def one(id=1):
        return load()

    async def many(ids):
        return {id: load() for id in ids}

    async def app(scope, receive, send):
        await PlainTextResponse(load())(scope, receive, send)

    async def page():
        transport = httpx.ASGITransport(
            CacheMiddleware(app, cache, [Rule("/", ttl=60)]) if not site else site[0]
        )
        site[:] = [transport.app]
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            return (await client.get("/")).text

    async def batch():
        return (await batched(iter([1])))[1]

    site, batched = [], cache.cached_many(key="a:{id}", ttl=60)(many)
    blocking_batch = cache.cached_many(key="b:{id}", ttl=60)(lambda ids: {id: load() for id in ids})
    blocking = cache.cached(key="c", ttl=60)(lambda: load())
    return {
        "async": cache.cached(key="d:{id}", ttl=60)(one),
        "blocking": lambda: asyncio.to_thread(blocking),
        "batch": batch,
        "blocking batch": lambda: asyncio.to_thread(lambda: blocking_batch([1])[1]),
        "get_or_load": lambda: cache.get_or_load("e", one, ttl=60, tags=iter(["t"])),
        "blocking get_or_load": lambda: asyncio.to_thread(cache.sync.get_or_load, "f", load, ttl=60),
        "page": page,
    }


async def test_an_outdated_hit_is_logged_counted_and_invalidated(cache, caplog):
    row = "secret-a"
    reads = readers(cache, lambda: row).values()
    assert {await read() for read in reads for _ in range(2)} == {"secret-a"}
    assert not verdict.IN_GRACE
    row = "secret-b"
    assert {await read() for read in reads} == {"secret-a"}
    await eventually(lambda: not verdict.IN_GRACE)
    assert mismatches(cache) == len(reads)
    assert "'d:1', at value" in caplog.text
    assert "at byte 7 of the body" in caplog.text
    assert "secret" not in caplog.text
    assert {await read() for read in reads} == {"secret-b"}


async def test_a_second_load_that_raises_harms_nobody(cache):
    rows = ["a"]
    reads = readers(cache, lambda: rows[0]).values()
    assert {await read() for read in reads} == {"a"}
    rows.clear()
    assert {await read() for read in reads} == {"a"}
    assert not verdict.IN_GRACE


async def test_a_write_that_invalidates_within_the_grace_is_no_mismatch(cache):
    row = "a"
    get = readers(cache, lambda: row)["async"]
    await get()
    row = "b"
    assert await get() == "a"
    assert verdict.IN_GRACE
    await get.invalidate(1)
    assert await get() == "b"
    await eventually(lambda: not verdict.IN_GRACE)
    assert mismatches(cache) == 0


async def test_a_deleted_row_is_a_mismatch_and_a_row_still_absent_is_none(cache):
    rows = {1: "a"}
    get = cache.cached(key="k:{id}", ttl=60, not_found=KeyError("gone"))(lambda id: rows[id])
    for _ in range(2):
        with pytest.raises(KeyError, match="gone"):
            await asyncio.to_thread(get, 2)
    assert not verdict.IN_GRACE
    await asyncio.to_thread(get, 1)
    rows.clear()
    assert await asyncio.to_thread(get, 1) == "a"
    await eventually(lambda: mismatches(cache) == 1)


async def test_a_value_that_many_stand_on_is_checked_once_in_a_call():
    calls = []

    @Cache(verify=1).cached(key="fib:{n}", ttl=60, max_loads=1)
    async def fib(n):
        calls.append(n)
        return n if n < 2 else await fib(n - 1) + await fib(n - 2)

    await fib(15)
    calls.clear()
    assert await fib(15) == 610
    assert sorted(calls) == list(range(16))


async def test_a_settling_value_is_not_checked():
    calls = []
    get = readers(Cache(verify=1), lambda: calls.append(1) or "a")["async"]
    await get.invalidate(1)
    assert await get() == await get()
    assert calls == [1]


async def test_with_no_room_there_is_no_second_load(cache):
    calls, go = [], asyncio.Event()

    @cache.cached(key="k:{id}", ttl=60, max_loads=1)
    async def get(id):
        calls.append(id)
        return id == 1 or await go.wait()

    await get(1)
    slow = asyncio.create_task(get(2))
    await eventually(lambda: 2 in calls)
    await get(1)
    go.set()
    await slow
    assert calls == [1, 2]
    await get(1)
    assert calls == [1, 2, 1]


def test_data_is_compared_whatever_its_eq_says():
    class Row:
        def __init__(self, score):
            self.scores, self.itself = {"a": [score]}, self

    assert same(Row(float("nan")), Row(float("nan")))
    assert same({Row(1), Row(2)}, {Row(2), Row(1)})
    assert not same(Row(math.nan), Row(1.0))
    assert not same({Row(1), Row(2)}, {Row(1), Row(1)})


@pytest.mark.parametrize("share", [-0.1, 2, math.nan, "0.1", True])
def test_a_wrong_share_is_refused(share):
    with pytest.raises((TypeError, ValueError), match="verify must be"):
        Cache(verify=share)


async def test_a_fallback_for_a_check_that_timed_out_is_not_stored(new_cache):
    timeouts = []
    async with new_cache(verify=1) as cache:

        @cache.cached(key="inner", ttl=60)
        async def inner():
            if timeouts:
                timeouts.pop().reschedule(0)
                await asyncio.Event().wait()
            return "row"

        @cache.cached(key="outer", ttl=60)
        async def outer():
            try:
                async with asyncio.timeout(None) as timeout:
                    timeouts.append(timeout)
                    return await inner()
            except TimeoutError:
                return "fallback"

        await inner()
        assert await outer() == "fallback"
        assert (await outer.inspect()).value is None


@pytest.mark.parametrize(
    ("make", "way"),
    [
        (lambda x: x, ""),
        (lambda x: {"same": math.nan, "lines": [0, SimpleNamespace(price=x)]}, "['lines'][1].price"),
        (lambda x: {"ann@example.com": {"8f3a9c": (x,)}}, "[...][...][0]"),
        (lambda x: {"lines": [0] * x}, "['lines'] (in its length)"),
        (lambda x: [{x: 0}], "[0] (in its keys)"),
    ],
)
def test_a_difference_is_located_without_showing_data(make, way):
    assert where(make(1), make(2)) == way
