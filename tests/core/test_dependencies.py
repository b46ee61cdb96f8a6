"""A value goes when what it was built from goes."""

import asyncio
from contextlib import suppress
from contextvars import copy_context

import pytest

from asyncguard import Cache
from tests.support import eventually
from tests.support.nesting import CACHES, FUNCTIONS, PAGES, Outer, Prices, invalidate, open_cache, pairwise

OUTERS = FUNCTIONS + PAGES


@pytest.fixture(params=CACHES)
async def cache(request):
    async with open_cache(request.param, request.getfixturevalue) as cache:
        yield cache


def can_happen(where, outer, state, call, change):
    if call == "batch" and change == "refresh":
        return False
    if state == "rejected":
        return change != "result tag" and where != "redis away"
    if state == "redis hit" and where in ("no redis", "redis away"):
        return False
    return change != "filter add" and (state, change) != ("absent", "result tag")


MATRIX = pairwise(
    CACHES,
    OUTERS,
    ("memory hit", "redis hit", "miss", "merged", "absent", "rejected"),
    ("async", "blocking", "child task", "worker thread", "batch"),
    ("key", "tag", "result tag", "clear", "refresh", "filter add"),
    allowed=can_happen,
)


def inner_function(cache, call, read, **options):
    """The cached function, and a way to await its value for the id 1."""
    options = {"ttl": 60, "tags": ["item", "owner:{result.owner}"], **options}

    async def one(id: int) -> dict | None:
        return await asyncio.to_thread(read)

    async def many(ids: list[int]) -> dict[int, dict | None]:
        return dict.fromkeys(ids, await asyncio.to_thread(read))

    def blocking(id: int) -> dict | None:
        return read()

    if call == "batch":
        inner = cache.cached_many(key="inner:{id}", **options)(many)
    else:
        is_blocking = call in ("blocking", "worker thread")
        inner = cache.cached(key="inner:{id}", **options)(blocking if is_blocking else one)

    async def get():
        if call == "batch":
            return (await inner([1])).get(1)
        if call == "worker thread":
            return await asyncio.to_thread(inner, 1)
        if call == "child task":
            return await asyncio.create_task(inner(1))
        return inner(1) if call == "blocking" else await inner(1)

    return inner, get


@pytest.mark.parametrize(("where", "kind", "state", "call", "change"), MATRIX)
async def test_an_invalidation_drops_what_stands_on_it(request, where, kind, state, call, change):
    row = None if state in ("absent", "rejected") else {"owner": 7, "price": 1}
    loop, reads, has_joined = asyncio.get_running_loop(), [], asyncio.Event()

    def read():
        reads.append(row)
        if state == "merged" and len(reads) == 1 and call != "blocking":
            asyncio.run_coroutine_threadsafe(has_joined.wait(), loop).result()
        return row

    async def build():
        loop.call_later(0.02, has_joined.set)
        return await get()

    async with open_cache(where, request.getfixturevalue) as cache:
        ids = cache.bloom("ids", capacity=100) if state == "rejected" else None
        inner, get = inner_function(cache, call, read, **({"bloom": ids} if ids else {}))
        outer, leader = Outer(cache, build, kind), None
        if ids:
            await ids.rebuild([2])
        elif state == "memory hit":
            await get()
        elif state == "redis hit":
            async with open_cache(where, request.getfixturevalue) as other:
                await inner_function(other, call, read)[1]()
        elif state == "merged":
            leader = asyncio.create_task(get())
            await eventually(lambda: reads)
        assert await outer.is_stored(row)
        assert len(reads) == (state != "rejected")
        assert leader is None or await leader == row

        row = {"owner": 7, "price": 2}
        if change in ("tag", "result tag"):
            await cache.invalidate_tags("item" if change == "tag" else "owner:7")
        elif change == "filter add":
            await ids.add(1)
        else:
            method = getattr(inner, "invalidate" if change == "key" else change)
            arguments = () if change == "clear" else ([1] if call == "batch" else 1,)
            is_blocking = call in ("blocking", "worker thread")
            await (asyncio.to_thread(method, *arguments) if is_blocking else method(*arguments))
        assert await outer.is_stored(row)


@pytest.mark.parametrize("change", ["key", "tag", "clear", "refresh"])
async def test_three_levels_and_a_page(cache, change):
    prices = Prices(cache)
    card = Outer(cache, prices.first, "get_or_load", key="card")
    shelf = Outer(cache, card, "batch", key="shelf")
    page = Outer(cache, shelf, "page")
    assert await page.is_stored(1)
    await prices.get.invalidate(2)
    await cache.invalidate_tags("item:2")
    assert await page.is_hit(1)
    prices.value = 2
    await invalidate(cache, prices, change, 1)
    assert await page.is_stored(2)


# Inner values that may not be kept.


@pytest.mark.parametrize("kind", ["function", "batch", "page"])
@pytest.mark.parametrize("fault", ["raises", "unencodable", "no ttl"])
async def test_nothing_is_kept_of_an_inner_call_that_is_not(cache, kind, fault):
    prices = Prices(cache, ttl=lambda value: 0 if value == 0 else 60)

    async def build():
        with suppress(LookupError):
            return await prices.first() == 1
        return False

    outer = Outer(cache, build, kind)
    assert await outer.is_stored(True)
    prices.value = {"raises": LookupError(), "unencodable": object(), "no ttl": 0}[fault]
    await prices.get.invalidate(1)
    assert await outer.is_loaded(False)
    prices.value = 1
    assert await outer.is_stored(True)


@pytest.mark.parametrize("window", ["stale_while_revalidate", "stale_if_error"])
async def test_what_is_built_on_a_stale_value_ends_with_it(cache, window, clock):
    prices = Prices(cache, ttl=lambda value: 1 if value == 1 else 60, **{window: 20})
    outer = Outer(cache, prices.first)
    await prices.first()
    clock.skip(1)
    prices.value = LookupError()
    assert await outer.is_stored(1)
    prices.value = 2
    clock.skip(20)
    assert await outer.is_stored(2)


@pytest.mark.parametrize("where", CACHES[:4])
@pytest.mark.parametrize("change", ["key", "tag"])
async def test_what_is_built_on_a_lagging_replica_ends_with_settle(request, where, change, clock):
    async with open_cache(where, request.getfixturevalue, settle=20) as cache:
        prices = Prices(cache)
        outer = Outer(cache, Outer(cache, prices.first, key="card"), "page")
        assert await outer.is_stored(1)
        await invalidate(cache, prices, change, 1)
        assert await outer.is_loaded(1)
        prices.value = 2
        clock.skip(20.05)
        assert await outer() == "2"


async def test_an_outer_load_that_outlasts_settle_keeps_nothing_of_it(request):
    async with open_cache("redis", request.getfixturevalue, settle=0.15) as cache:
        prices = Prices(cache)

        async def build():
            value = await prices.first()
            await asyncio.sleep(0.2 if value == 1 else 0)
            return value

        outer = Outer(cache, build, tags="item:1")
        await cache.invalidate_tags("item:1")
        assert await outer.is_loaded(1)
        prices.value = 2
        await asyncio.sleep(0.15)
        assert await outer.is_stored(2)


@pytest.mark.parametrize("when", ["during the load", "afterwards"])
@pytest.mark.parametrize("is_reloaded", [False, True])
async def test_expiry_of_the_inner_value_leaves_the_outer_alone(cache, when, is_reloaded, clock):
    prices = Prices(cache, ttl=20)

    async def expire():
        clock.skip(20)
        if is_reloaded:
            await prices.first()
            assert prices.loads == 2

    async def build():
        value = await prices.first()
        if when == "during the load" and value == 1:
            await expire()
        return value

    outer = Outer(cache, build)
    assert await outer.is_stored(1)
    if when == "afterwards":
        await expire()
    assert await outer.is_hit(1)
    prices.value = 2
    await prices.get.invalidate(1)
    assert await outer.is_stored(2)


@pytest.mark.parametrize("cache", CACHES[:4], indirect=True)
async def test_renewal_of_a_warm_inner_value_leaves_the_outer_alone(cache):
    prices = Prices(cache, ttl=0.3)
    outer = Outer(cache, prices.first)
    prices.get.keep_warm(1, every=0.1)
    await eventually(lambda: prices.loads)
    assert await outer.is_stored(1)
    loads = prices.loads
    await eventually(lambda: prices.loads >= loads + 2)
    assert await outer.is_hit(1)
    prices.value = 2
    await prices.get.invalidate(1)
    assert await outer() == "2"


async def test_an_inner_call_on_another_cache_bounds_the_lifetime(cache, clock):
    prices = Prices(Cache(), ttl=lambda value: 20 if value == 1 else 60)
    outer = Outer(cache, prices.first)
    assert await outer.is_stored(1)
    prices.value = 2
    clock.skip(20)
    assert await outer.is_stored(2)


# More dependencies than an entry lists.


@pytest.mark.parametrize(
    ("where", "kind", "shape", "change", "phase"),
    pairwise(
        CACHES,
        ("function", "batch", "page"),
        ("one family", "many families", "partition", "two levels"),
        ("key", "tag", "clear", "refresh"),
        ("before its read", "after its read", "at the end", "afterwards"),
    ),
)
async def test_too_many_to_list(request, where, kind, shape, change, phase):
    options = {"partition": lambda: "tenant 7"} if shape == "partition" else {}
    async with open_cache(where, request.getfixturevalue, **options) as cache:
        prices, is_armed = Prices(cache), False

        async def reach(point):
            nonlocal is_armed
            if is_armed and point == phase:
                is_armed, prices.value = False, 2
                await asyncio.create_task(invalidate(cache, prices, change, 0), context=outside)

        def other(id):
            if shape == "many families":
                return cache.get_or_load(f"{'x' * id}:1", lambda: 0, ttl=60)
            return prices.get(id)

        async def build():
            await reach("before its read")
            value = await prices.get(0)
            await reach("after its read")
            await asyncio.gather(*map(other, range(1, 140)))
            await reach("at the end")
            return value

        outside = copy_context()
        middle = Outer(cache, build, key="middle")
        outer = Outer(cache, middle if shape == "two levels" else build, kind)
        assert await outer.is_stored(1)
        is_armed = True
        if phase != "afterwards":
            await prices.get.invalidate(0)
            await outer()
        await reach("afterwards")
        assert not is_armed
        assert await outer() == "2"
        assert await outer() == "2"
        assert await outer.is_hit(2)


async def test_a_family_is_left_alone_by_other_families(cache):
    prices, others = Prices(cache), Prices(cache, key="stock:{id}", tags="shelf:{id}")

    async def build():
        return sum(await asyncio.gather(*map(prices.get, range(140))))

    outer = Outer(cache, build)
    assert await outer.is_stored(140)
    await cache.invalidate_tags("shelf:1")
    for change in ("key", "clear", "refresh"):
        await invalidate(cache, others, change, 1)
    assert await outer.is_hit(140)


# add_tags, track and bypass.


@pytest.mark.parametrize(("where", "kind", "in_thread"), pairwise(CACHES, OUTERS, (False, True)))
async def test_add_tags(request, where, kind, in_thread):
    async with open_cache(where, request.getfixturevalue) as cache:
        value, is_raced = 1, False

        async def build():
            nonlocal value, is_raced
            read = value
            if is_raced:
                value, is_raced = 3, False
                await cache.invalidate_tags("a b")
            if in_thread:
                await asyncio.to_thread(cache.add_tags, "a b", "c")
            else:
                cache.add_tags("a b", "c")
            return read

        outer = Outer(cache, build, kind)
        above = Outer(cache, outer, key="above")
        assert await above.is_stored(1)
        assert await outer.is_hit(1)
        value, is_raced = 2, True
        await cache.invalidate_tags("c")
        assert await above.is_loaded(2)
        assert await above.is_stored(3)


async def test_a_first_load_is_not_stored_if_its_added_tag_was_invalidated(cache):
    async def build():
        if outer.loads == 1:
            await cache.invalidate_tags("a")
        cache.add_tags("a")
        return outer.loads

    outer = Outer(cache, build)
    assert await outer.is_loaded(1)
    assert await outer.is_stored(2)


async def test_add_tags_outside_a_load_and_with_a_list(cache):
    assert cache.add_tags("a") is None
    with pytest.raises(TypeError, match=r'add_tags\("a", "b"\)'):
        cache.add_tags(["a"])


@pytest.mark.parametrize("kind", ["function", "batch", "get_or_load", "page"])
async def test_an_untracked_value_lives_by_its_own_tags(cache, kind):
    prices = Prices(cache)
    outer = Outer(cache, prices.first, kind, track=False, tags=["own"])
    above = Outer(cache, outer, key="above")
    assert await above.is_stored(1)
    prices.value = 2
    await prices.get.invalidate(1)
    await cache.invalidate_tags("item:1")
    assert await outer.is_hit(1)
    assert await above.is_hit(1)
    await cache.invalidate_tags("own")
    assert await above.is_stored(2)


@pytest.mark.parametrize("where", CACHES[:4])
@pytest.mark.parametrize(
    ("count", "shown"),
    [(2, {"price:0", "price:1"}), (140, {"any key like price:...", "any tag like item:..."})],
)
async def test_inspect_shows_dependencies(request, where, count, shown):
    async with open_cache(where, request.getfixturevalue) as cache:
        prices = Prices(cache)
        outer = Outer(cache, lambda: asyncio.gather(*map(prices.get, range(count))))
        assert await outer.is_stored([1] * count)
        info = await outer.cached.inspect()
        assert (info.state, set(info.depends_on)) == ("fresh", shown)
        await prices.get.invalidate(1)
        assert (await outer.cached.inspect()).state == ("missing" if where == "no redis" else "invalidated")


@pytest.mark.parametrize("where", CACHES[:4])
@pytest.mark.parametrize("prefix", ["v2:price:", "s3:obj:", "price:v2:"])
async def test_a_digit_in_a_name_does_not_merge_families(request, where, prefix):
    async with open_cache(where, request.getfixturevalue) as cache:
        get = cache.cached(key=prefix + "{id}", ttl=60)(lambda id: 1)
        outer = Outer(cache, lambda: asyncio.to_thread(lambda: sum(map(get, range(140)))))
        assert await outer.is_stored(140)
        for other in ("v2:stock:1", "s3:acl:1", "price:v3:1", "7"):
            await cache.invalidate(other)
        info = await outer.cached.inspect()
        assert (info.state, info.depends_on) == ("fresh", (f"any key like {prefix}...",))
        await cache.invalidate(prefix + "1")
        assert (await outer.cached.inspect()).state != "fresh"


@pytest.mark.parametrize("where", ["redis", "cluster"])
async def test_an_invalidation_changes_the_family_that_earlier_releases_know(request, where):
    redis = request.getfixturevalue(where)
    async with Cache(redis.url, redis_timeout=10) as cache:
        await cache.invalidate("first")
        redis.client.set("asyncguard:tag:{~}~#price:", "token")
        await cache.invalidate("price:v2:1")
        assert not redis.client.exists("asyncguard:tag:{~}~#price:")
