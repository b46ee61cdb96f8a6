"""What a release has stored must open in every later one. Add to these bytes; never edit them."""

import random
from datetime import timedelta

import pytest

from asyncguard import Cache
from tests.core.gate import Gate

TOKEN = b"0123456789abcdef"
YEAR_2200 = b"\xcb\x41\xfb\x09\xe1\x90\x00\x00\x00"
ENTRY_1 = (
    b"\x9d\x01\xb0fedcba9876543210\xa12\xc2\xcb\x41\xda\x00\x00\x00\x00\x00\x00"
    + YEAR_2200 * 5
    + b"\x93\xa1*\xac*user%3A%25s\xa9=team%3A7\xc4\x30"
    + TOKEN * 3
    + b"\xc4\x05\x81\xa2id\x2a"
)
ENTRY_2 = b"\x9d\x02" + ENTRY_1[2:-7] + bytes.fromhex("c41528b52ffd604f035d000020da044c61010048fc8008")
TAGS_1 = ("asyncguard:tag:{0}*", "asyncguard:tag:{0}*user%3A%25s", "asyncguard:tag:{=team%3A7}")


def get_user(cache, gate):
    @cache.cached(ttl=timedelta(days=36500), key="user:{id}", tags="team:7", version=2)
    async def get(id: int):
        return await gate.load(id)

    gate.open("loaded")
    return get


async def test_an_entry_of_format_1_is_a_hit(redis):
    redis.client.mset({"asyncguard:user:42": ENTRY_1} | dict.fromkeys(TAGS_1, TOKEN))
    async with Cache(redis.url) as cache:
        assert await get_user(cache, Gate())(42) == {"id": 42}


async def test_an_entry_of_format_2_is_a_hit(redis):
    redis.client.mset({"asyncguard:user:42": ENTRY_2} | dict.fromkeys(TAGS_1, TOKEN))
    async with Cache(redis.url) as cache:
        assert await get_user(cache, Gate())(42) == "a" * 1100


@pytest.mark.parametrize("entry", [ENTRY_1, ENTRY_2], ids=["plain", "compressed"])
async def test_a_damaged_entry_is_a_miss_or_a_value_but_never_an_error(redis, entry):
    chance = random.Random(7)
    redis.client.mset(dict.fromkeys(TAGS_1, TOKEN))
    outcomes = set()
    async with Cache(redis.url, memory_bytes=0) as cache:
        get = get_user(cache, Gate())
        for _ in range(1000):
            damaged = bytearray(entry)
            at = chance.randrange(len(damaged))
            damaged[at : at + chance.randrange(4)] = chance.randbytes(chance.randrange(4))
            redis.client.set("asyncguard:user:42", bytes(damaged))
            outcomes.add(await get(42) == "loaded")
        assert cache.stats().outages == 0
    assert outcomes == {True, False}
