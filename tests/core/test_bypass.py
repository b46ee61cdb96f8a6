"""`cache.bypass()` reads and fills nothing, while invalidations still go out."""

import pytest

from asyncguard import Cache
from tests.core import test_dependencies
from tests.support.nesting import CACHES, Outer, Prices, invalidate, open_cache

cache, OUTERS = test_dependencies.cache, test_dependencies.OUTERS


@pytest.mark.parametrize(("where", "kind"), list(zip(CACHES * 2, OUTERS, strict=True)))
async def test_bypass_neither_reads_nor_fills(request, where, kind):
    async with open_cache(where, request.getfixturevalue) as cache:
        prices = Prices(cache)
        outer = Outer(cache, prices.first, kind)
        with cache.bypass():
            assert await outer.is_loaded(1)
        assert await outer.is_stored(1)
        prices.value = 2
        with cache.bypass():
            with cache.bypass():
                assert await outer.is_loaded(2)
            assert await outer.is_loaded(2)
        assert await outer.is_hit(1)


@pytest.mark.parametrize("change", ["key", "tag", "refresh"])
async def test_invalidations_go_out_of_a_bypass(cache, change):
    prices = Prices(cache)
    outer = Outer(cache, prices.first)
    assert await outer.is_stored(1)
    prices.value = "uncommitted"
    with cache.bypass():
        await invalidate(cache, prices, change, 1)
    prices.value = 2
    assert await outer.is_stored(2)


async def test_a_bypass_is_of_one_cache(cache):
    prices = Prices(cache)
    outer = Outer(cache, prices.first)
    with Cache().bypass():
        assert await outer.is_stored(1)
        prices.value = 2
        await prices.get.invalidate(1)
        assert await outer.is_stored(2)


async def test_a_bypassed_refresh_takes_keywords_and_defaults(cache):
    rows = {1: "old"}

    @cache.cached(ttl=60)
    async def get(id: int, language: str = "en"):
        return rows[id]

    await get(1)
    rows[1] = "new"
    with cache.bypass():
        assert await get.refresh(id=1) == "new"
    assert await get(1) == "new"
