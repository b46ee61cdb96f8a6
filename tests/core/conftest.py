import pytest

from asyncguard import Cache


@pytest.fixture(params=["no redis", "redis", "redis without memory"])
async def cache(request):
    if request.param == "no redis":
        cache = Cache()
    else:
        memory = {"memory_bytes": 0} if "without" in request.param else {}
        cache = Cache(request.getfixturevalue("redis").url, **memory)
    async with cache:
        yield cache
