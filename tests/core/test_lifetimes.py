import asyncio
import time
from datetime import timedelta

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncguard import Cache
from asyncguard._core.lifetimes import Lifetime, expiry_times
from tests.core.gate import Gate
from tests.support import Worker


async def test_a_missing_row_is_cached_for_null_ttl(cache, clock):
    loads = []

    @cache.cached(ttl=60, null_ttl=20, jitter=0)
    async def get(id):
        loads.append(id)

    assert await asyncio.gather(*[get(1) for _ in range(50)]) == [None] * 50
    clock.skip(15)
    assert [await get(1) for _ in range(50)] == [None] * 50
    assert len(loads) == 1
    clock.skip(5)
    assert await get(1) is None
    assert len(loads) == 2


async def test_null_ttl_is_at_most_ttl(redis):
    gate = Gate()
    gate.open(None)
    async with Cache(redis.url) as cache:
        await cache.get_or_load("short", gate.load, ttl=timedelta(seconds=10))
        await cache.get_or_load("long", gate.load, ttl=3600)
    assert 8 <= redis.client.ttl("asyncguard:short") <= 10
    assert 269 <= redis.client.ttl("asyncguard:long") <= 300


async def test_keys_filled_together_expire_apart_and_within_ttl(redis):
    async with Cache(redis.url) as cache:

        @cache.cached(ttl=1000, key="row:{id}")
        async def get(id):
            return id

        began = time.monotonic()
        await asyncio.gather(*map(get, range(300)))
    lives = sorted(redis.client.pttl(f"asyncguard:row:{id}") / 1000 for id in range(300))
    assert 900 - (time.monotonic() - began) <= lives[0] < 910
    assert 990 < lives[-1] <= 1000
    assert 930 < lives[150] < 970


async def test_a_ttl_of_zero_stores_nothing(cache):
    gate = Gate()
    gate.open("row")
    assert [await cache.get_or_load("key", gate.load, ttl=0, stale_if_error=60) for _ in range(2)] == [
        "row"
    ] * 2
    assert len(gate.calls) == 2


async def read_with_a_clock_that_is_off(url, skew):
    true_time = time.time
    time.time = lambda: true_time() + skew
    gate = Gate()
    gate.open(skew)
    async with Cache(url) as cache:
        return await cache.get_or_load("key", gate.load, ttl=60)


def test_hosts_whose_clocks_differ_agree_on_expiry(redis):
    for skew in (-3600, 3600):
        with Worker(read_with_a_clock_that_is_off, redis.url, skew) as worker:
            assert worker.result() == -3600


spans = st.floats(0, 1e6)


@given(st.builds(Lifetime, spans, spans, spans, spans, st.booleans()), st.floats(0, 0.99), spans, spans)
def test_deadlines_are_ordered_and_never_longer_than_asked(lifetime, jitter, load_time, settles_at):
    times = expiry_times(lifetime, 0, jitter, load_time, settles_at)
    assert list(times) == sorted(times)
    assert times[1] / 2 <= times[0] and times[1] <= lifetime.fresh and times[-1] <= settles_at


@pytest.mark.parametrize(("status", "is_hidden"), [(403, False), (503, True)])
async def test_stale_if_error_does_not_hide_an_http_clients_4xx(cache, status, is_hidden):
    responses = [httpx.Response(code, request=httpx.Request("GET", "/")) for code in (status, 200)]

    async def load():
        return responses.pop().raise_for_status().status_code

    options = {"ttl": 0.001, "stale_if_error": 60}
    await cache.get_or_load("key", load, **options)
    await asyncio.sleep(0.002)
    (outcome,) = await asyncio.gather(cache.get_or_load("key", load, **options), return_exceptions=True)
    assert not responses
    assert outcome == 200 if is_hidden else type(outcome) is httpx.HTTPStatusError
