"""A wrong option fails where it is written, and names the cause."""

import asyncio
from datetime import timedelta

import msgspec
import pytest
import redis

from asyncguard import Cache


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (None, "unset"),
        ("", "unset"),
        ("localhost:6379", "scheme"),
        ("http://localhost", "scheme"),
        ("redis://", "no host"),
        ("redis://:secret@localhost:port", "port"),
        ("redis://:secret@localhost/zero", "database"),
        ("redis://:secret@a:1,b:2", "several hosts"),
        (redis.Redis(), "redis.asyncio"),
    ],
)
def test_a_wrong_url(url, cause):
    with pytest.raises((ValueError, TypeError), match=cause) as raised:
        Cache(url)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    "option",
    [
        {"memory_ttl": -1},
        {"settle": "5"},
        {"redis_timeout": 0},
        {"memory_bytes": 1.5},
        {"max_size": 0},
        {"namespace": "a{b}"},
        {"partition": "acme"},
        {"enabled": "false"},
        {"memory_size": 1},
    ],
    ids=str,
)
def test_a_wrong_cache_option(option):
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        Cache(**option)


@pytest.mark.parametrize(
    "option",
    [
        {"ttl": -1},
        {"ttl": timedelta(seconds=-1)},
        {"ttl": "5m"},
        {"ttl": None},
        {"ttl": True},
        {"ttl": float("nan")},
        {"ttl": float("inf")},
        {"ttl": 10**400},
        {"ttl": asyncio.sleep},
        {"null_ttl": -1},
        {"jitter": 10},
        {"lock_ttl": 0},
        {"takeover": -1},
        {"max_loads": 0},
        {"stale_if_error": -1},
        {"version": 1.5},
        {"copy": None},
        {"codec": "pickle"},
        {"codec": msgspec.msgpack},
        {"codec": msgspec.json.Decoder()},
        {"bloom": "users"},
        {"not_found": 404},
        {"nul_ttl": 5},
    ],
    ids=lambda option: str(option).partition(" at 0x")[0][:40],
)
async def test_a_wrong_load_option(option):
    cache = Cache()
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        cache.cached(**{"ttl": 60} | option)
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        await cache.get_or_load("key", list, **{"ttl": 60} | option)


@pytest.mark.parametrize(
    ("key", "cause"), [("user:{uid}:{page}", "uid.*user_id"), ("user:{user_id}", "page.*ignore=")]
)
def test_a_template_must_name_the_parameters_and_all_of_them(key, cause):
    async def get(user_id, page): ...

    with pytest.raises(ValueError, match=cause):
        Cache().cached(ttl=60, key=key)(get)
