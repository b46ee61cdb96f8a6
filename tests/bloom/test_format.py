"""Releases share a filter, so its stored form must not change unnoticed."""

import hashlib
import random
from itertools import chain
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncguard import Cache
from asyncguard._bloom.arithmetic import HEADER, MOST_BITS, Header, digest, digests, digests_of, positions
from asyncguard._bloom.bitset import Bitset

from .helpers import BITMAP, OPTIONS, assert_heals

MEMBERS = [42, -7, "ann", "żółć", "", UUID("12345678-1234-5678-1234-567812345678")]


def ones_in(data):
    return {
        index * 8 + bit for index, byte in enumerate(data) if byte for bit in range(8) if byte & 128 >> bit
    }


async def test_the_stored_format(redis):
    async with Cache(redis.url, **OPTIONS) as cache:
        users = cache.bloom("users", capacity=1000)
        await users.rebuild(MEMBERS[:3])
        await users.add(*MEMBERS[3:])
    stored = redis.client.get(BITMAP)

    assert stored[:40].hex(" ", -4) == (
        "41474231 00000007 00000000 00002572 00000000 000003e8 00000000 00000006 00000000 00000024"
    )
    assert abs(int.from_bytes(stored[40:48]) / 1000 - redis.client.time()[0]) < 60
    assert stored[48:88].decode() == redis.client.info("server")["run_id"]
    assert len(stored) == 88 + 1199
    assert hashlib.sha256(stored[88:]).hexdigest()[:32] == "fa97067f95264ee77bf93996bcdb6b69"
    assert redis.client.ttl(BITMAP) == -1


def test_the_positions_of_a_member():
    assert digest(42).hex() == "6c4f323f22da8fb6e34f80c61be7a689"
    assert list(positions(digest(42), 9586, 7)) == [1110, 7505, 269, 8160, 2420, 2221, 7563]


@given(st.lists(st.integers() | st.text(st.characters()) | st.uuids()))
def test_many_digests_are_the_single_ones(members):
    assert digests(members) == b"".join(digests_of(str(member)) for member in members)
    assert all(digests_of(member).startswith(digest(str(member))) for member in members)


@given(st.lists(st.binary(min_size=16, max_size=16)), st.integers(1, 50_000), st.integers(1, 30))
def test_a_fill_and_additions_set_the_bits_that_the_format_names(members, bits, hashes):
    filled, added = (Bitset.empty(Header(hashes, bits, 1, 0, 0)) for _ in range(2))
    list(chain(filled.reserve(), filled.fill(b"".join(members)), filled.recount(len(members))))
    added.add(b"".join(members))
    expected = {at for member in members for at in positions(member, bits, hashes)}
    assert ones_in(filled.data) == ones_in(added.data) == expected
    assert filled.header.ones == added.header.ones == len(expected)


def test_a_fill_reaches_all_of_the_largest_bitmap():
    members = [b"\xff" * 16, bytes(16), *map(digest, range(500))]
    bitset = Bitset.empty(Header(30, MOST_BITS, 1, 0, 0))  # its pages cost nothing until they are touched
    list(bitset.fill(b"".join(members)))
    view = bitset.data
    assert all(view[at >> 3] & 128 >> (at & 7) for one in members for at in positions(one, MOST_BITS, 30))


async def test_a_bitmap_of_many_steps_is_what_earlier_releases_built(redis):
    async with Cache(redis.url, **OPTIONS) as cache:
        await cache.bloom("users", capacity=2_000_000).rebuild([*range(20_000), "Ann", "007"])
    stored = redis.client.get(BITMAP)
    assert hashlib.sha256(stored[:40] + stored[88:]).hexdigest()[:32] == "50ee385a592a40eca259cc0e79b80382"


@pytest.mark.parametrize("seed", range(12))
async def test_a_build_and_lua_agree(redis, seed):
    chance = random.Random(seed)
    capacity, error_rate = chance.randrange(200, 20_000), 10 ** -chance.uniform(0.31, 9)
    members = [chance.choice([chance.getrandbits(70), chance.randbytes(9).hex()]) for _ in range(200)]
    async with Cache(redis.url, **OPTIONS) as cache:
        users = cache.bloom("users", capacity=capacity, error_rate=error_rate)
        await users.rebuild(members)
        by_build = redis.client.get(BITMAP)
        await users.rebuild([])
        await users.add(*members)
        by_lua = redis.client.get(BITMAP)
        verdicts = await users.contains_many([*members, *range(500)])

    header = Header.unpack(by_lua[: HEADER.size])

    def bits_of(member):
        return set(positions(digest(member), header.bits, header.hashes))

    by_python = set().union(*map(bits_of, members))
    assert ones_in(by_build[HEADER.size :]) == ones_in(by_lua[HEADER.size :]) == by_python
    assert Header.unpack(by_build[: HEADER.size]).ones == header.ones == len(by_python)
    assert verdicts == [bits_of(member) <= by_python for member in [*members, *range(500)]]


@pytest.mark.parametrize("suffix", ["", ":journal", ":builder", ":staging"])
@pytest.mark.parametrize("junk", ["text", "zeros", "hash", "list"])
async def test_junk_under_any_key_is_replaced(redis, suffix, junk):
    key = BITMAP + suffix
    if junk == "hash":
        redis.client.hset(key, "a", "b")
    elif junk == "list":
        redis.client.rpush(key, "x")
    else:
        redis.client.set(key, b"junk" if junk == "text" else b"AGB1" + bytes(200))
    async with Cache(redis.url, **OPTIONS) as cache:
        users = cache.bloom("users", capacity=100, source=lambda: range(100))
        assert await users.contains(7)
        await assert_heals(users, range(100))


async def test_a_bitmap_cut_short_is_not_whole(redis):
    async with Cache(redis.url, **OPTIONS) as cache:
        users = cache.bloom("users", capacity=1000)
        await users.rebuild(range(1000))
        redis.client.set(BITMAP, redis.client.get(BITMAP)[:500])
        assert all(await users.contains_many(range(2000)))
        assert (await users.info()).reason == "unreadable"
