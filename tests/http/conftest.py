import pytest

from asyncguard import Cache


@pytest.fixture
async def cache(redis):
    async with Cache(redis.url) as cache:
        yield cache


@pytest.fixture
async def other_cache(redis):
    """The same cache, as a second worker has it."""
    async with Cache(redis.url, memory_bytes=0) as cache:
        yield cache
