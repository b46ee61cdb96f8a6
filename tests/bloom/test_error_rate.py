"""The measured error rate is within a quarter of the one asked for."""

import random
from uuid import UUID

import numpy as np
import pytest

from asyncguard import Cache
from asyncguard._bloom.arithmetic import HEADER, Header, digests

from .helpers import BITMAP, OPTIONS

MEMBERS = 100_000


def ids_of(kind, start, stop):
    if kind == "uuid":
        chance = random.Random(start)
        return [UUID(int=chance.getrandbits(128)) for _ in range(start, stop)]
    return (
        list(range(start, stop)) if kind == "int" else [f"user-{n}@example.com" for n in range(start, stop)]
    )


def passing(stored, ids):
    """Those that a stored bitmap lets through. Asking Redis about millions would take too long."""
    header, bits = Header.unpack(stored[: HEADER.size]), np.frombuffer(stored, np.uint8, offset=HEADER.size)
    parts = np.frombuffer(digests(ids), [("a", "<i8"), ("b", "<u4"), ("c", "<u4")])
    n = np.arange(header.hashes)[:, None]
    positions = (parts["a"] % 2**48 + n * parts["b"] + n * (n - 1) // 2 * parts["c"]) % header.bits
    return [ids[index] for index in np.flatnonzero(np.unpackbits(bits)[positions].all(axis=0))]


@pytest.mark.parametrize("kind", ["int", "uuid", "text"])
async def test_at_one_percent(cache, kind):
    users = cache.bloom("users", capacity=MEMBERS)
    await users.rebuild(ids_of(kind, 0, MEMBERS))
    rate = np.mean(await users.contains_many(ids_of(kind, MEMBERS, MEMBERS + 50_000)))
    print(f"measured {rate:.3%}")
    assert rate == pytest.approx(0.01, rel=0.25)


@pytest.mark.parametrize(
    ("kind", "members"), [("int", MEMBERS), ("uuid", MEMBERS), ("text", MEMBERS), ("int", 450)]
)
async def test_at_a_hundredth_of_a_percent(redis, kind, members):
    error_rate, lookups = 1e-4, 1_500_000
    async with Cache(redis.url, **OPTIONS) as cache:
        filters = [each.bloom("users", capacity=members, error_rate=error_rate) for each in (cache, Cache())]
        for users in filters:
            await users.rebuild(ids_of(kind, 0, members))
        stored, passed = redis.client.get(BITMAP), []
        for start in range(members, members + lookups, 100_000):
            ids = ids_of(kind, start, start + 100_000)
            passed += passing(stored, ids)
        for users in filters:
            assert await users.contains_many(passed) == [True] * len(passed)
            assert await users.contains_many(ids[:2000]) == [id in passed for id in ids[:2000]]
    print(f"measured {len(passed) / lookups:.4%}")
    assert len(passed) / lookups == pytest.approx(error_rate, rel=0.25)


@pytest.mark.parametrize(("capacity", "error_rate"), [(1, 0.01), (10, 0.01), (50, 1e-4), (200, 1e-9)])
async def test_a_tiny_filter_is_no_worse_than_asked(redis, capacity, error_rate):
    async with Cache(redis.url, **OPTIONS) as cache:
        await cache.bloom("users", capacity=capacity, error_rate=error_rate).rebuild(range(capacity))
    assert len(passing(redis.client.get(BITMAP), range(-200_000, 0))) <= 200_000 * error_rate
