"""`cache.get` and `cache.set`, `f.peek` and `f.set`."""

import asyncio
import random
from contextvars import Context, ContextVar
from dataclasses import dataclass

import pytest
from sqlalchemy import NullPool, create_engine, text
from sqlalchemy.orm import Session

from asyncguard import Cache
from asyncguard.sqlalchemy import watch
from tests.support import eventually
from tests.support.nesting import CACHES, FUNCTIONS, Outer, Prices, open_cache


@dataclass
class Basket:
    items: list[str]


@pytest.fixture(params=CACHES[:4])
async def cache(request):
    async with open_cache(request.param, request.getfixturevalue) as cache:
        yield cache


@pytest.mark.parametrize("is_blocking", [False, True])
async def test_it_behaves_as_a_dict_whose_values_are_copies(cache, is_blocking):
    def call(name, *args, **kwargs):
        if is_blocking:
            return asyncio.to_thread(getattr(cache.sync, name), *args, **kwargs)
        return getattr(cache, name)(*args, **kwargs)

    draw, model = random.Random(1), {}
    for step in range(150):
        key, action = draw.choice(["a", "a b", "user:7"]), draw.random()
        if action < 0.3:
            model[key] = draw.choice([None, 0, (step, b"x"), Basket([str(step)])])
            assert await call("set", key, model[key], ttl=60, tags=f"of {key}") is True
        elif action < 0.4:
            model.pop(key, None)
            await (cache.invalidate(key) if action < 0.35 else cache.invalidate_tags(f"of {key}"))
        else:
            value = await call("get", key, "nothing")
            assert value == model.get(key, "nothing")
            if isinstance(value, Basket):
                value.items.clear()


async def test_a_set_voids_the_load_under_way_and_needs_no_slot(cache):
    has_begun, may_end = asyncio.Event(), asyncio.Event()

    @cache.cached(key="k:{id}", ttl=60, max_loads=1)
    async def get(id):
        has_begun.set()
        await may_end.wait()
        return "old"

    loading = asyncio.create_task(get(1))
    await has_begun.wait()
    assert await get.peek(1) is None
    assert await get.set("new", 1)
    may_end.set()
    assert await loading == "old"
    assert [await get(1), await get.peek(id=1), await cache.get("k:1")] == ["new"] * 3


async def test_a_set_reaches_the_memory_of_another_process(on_redis):
    async with on_redis(memory_ttl=60) as one, on_redis(memory_ttl=60) as other:
        for value in range(3):
            await one.set("k", value, ttl=60)

            async def is_seen(value=value):
                return await other.get("k") == value

            await eventually(is_seen)


async def test_a_set_just_after_an_invalidation_keeps_its_whole_ttl(new_cache):
    async with new_cache(settle=5) as cache:
        prices = Prices(cache)
        await cache.clear()
        await prices.get.invalidate(1)
        assert await prices.get.set(9, 1)
        assert (await prices.get.inspect(1)).life_left > 40


async def test_a_stale_value_counts_as_nothing(cache):
    prices = Prices(cache, ttl=0.05, stale_while_revalidate=60)
    await prices.first()

    async def is_gone():
        return await prices.get.peek(1) is None

    await eventually(is_gone)
    assert ((await prices.get.inspect(1)).state, prices.loads) == ("stale", 1)


@pytest.mark.parametrize("kind", [*FUNCTIONS, "page"])
async def test_a_load_depends_on_what_it_gets_found_or_not(cache, kind):
    outer = Outer(cache, lambda: cache.get("flag"), kind)
    assert await outer.is_stored(None)
    for value in ("on", "off"):
        await cache.set("flag", value, ttl=60)
        assert await outer.is_stored(value)
    await cache.invalidate("flag")
    assert await outer.is_stored(None)


async def test_a_load_that_found_nothing_is_not_stored_if_the_key_is_set_meanwhile(cache):
    async def build():
        value = await cache.get("flag")
        await asyncio.create_task(cache.set("flag", "on", ttl=60), context=outside)
        return value

    outside, outer = Context(), Outer(cache, build)
    assert [await outer(), await outer()] == ["None", "on"]


async def test_what_is_built_on_a_value_ends_with_it(cache):
    outer = Outer(cache, lambda: cache.get("ban"))
    await cache.set("ban", "yes", ttl=10)
    assert await outer.is_stored("yes")
    assert (await outer.cached.inspect()).life_left <= 10


async def test_a_value_that_cannot_be_stored_changes_nothing(cache):
    await cache.set("k", 1, ttl=60)
    with pytest.raises(TypeError, match="cannot store"):
        await cache.set("k", (each for each in ()), ttl=60)
    with pytest.raises((TypeError, ValueError), match="ttl"):
        await cache.set("k", 2, ttl="soon")
    assert await cache.get("k") == 1


async def test_a_set_that_stores_nothing_leaves_no_former_value(new_cache):
    async with new_cache(max_size=100) as cache:
        await cache.set("large", 1, ttl=60)
        await cache.set("bypassed", 1, ttl=60)
        assert await cache.set("large", "x" * 200, ttl=60) is False
        with cache.bypass():
            assert await cache.get("bypassed") is None
            assert await cache.set("bypassed", 2, ttl=60) is False
        assert [await cache.get("large"), await cache.get("bypassed")] == [None, None]


async def test_with_redis_away(request):
    async with open_cache("redis away", request.getfixturevalue) as cache:
        prices = Prices(cache)
        await prices.first()
        assert [await cache.set("k", 1, ttl=60), await prices.get.set(2, 1)] == [False, False]
        assert [await cache.get("k", "default"), await prices.get.peek(1)] == ["default", None]


async def test_a_set_tells_the_filter_and_takes_tags_from_the_value(cache):
    await (ids := cache.bloom("ids", capacity=100)).rebuild([1])
    prices = Prices(cache, bloom=ids, tags="owner:{result.owner}")
    assert await prices.get(2) is None
    await prices.get.set({"owner": "ann"}, 2)
    assert await prices.get(2) == {"owner": "ann"}
    await cache.invalidate_tags("owner:ann")
    prices.value = {"owner": "bob"}
    assert await prices.get(2) == {"owner": "bob"}


def test_a_plain_method_in_a_partition(new_cache):
    tenant = ContextVar("tenant", default="a")
    cache = new_cache(partition=tenant.get)

    class Shop:
        @cache.cached(key="price:{id}", ttl=60, ignore="self")
        def price(self, id):
            return "loaded"

    assert Shop().price.set("given", 1)
    assert [Shop().price.peek(1), Shop().price.sync.peek(1), cache.sync.get("price:1")] == ["given"] * 3
    with pytest.raises(TypeError, match="takes the value"):
        Shop().price.set()
    tenant.set("b")
    assert [Shop().price.peek(1), cache.sync.get("price:1")] == [None, None]


def test_a_transaction_that_has_written_shares_nothing(new_cache):
    cache = new_cache()
    cache.sync.set("k", "committed", ttl=60)
    with Session(create_engine("sqlite://", poolclass=NullPool)) as session:
        session.execute(text("CREATE TABLE t (a)"))
        session.execute(text("INSERT INTO t VALUES (1)"))
        assert cache.sync.get("k") is None
        assert cache.sync.set("k", "uncommitted", ttl=60) is False
        session.rollback()
    assert cache.sync.get("k") is None


def test_under_watch_a_write_drops_what_was_set(new_cache, tmp_path):
    cache, engine = new_cache(), create_engine(f"sqlite:///{tmp_path}/db")
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE t AS SELECT 'old' AS a"))
    watch(cache, engine)

    @cache.cached(ttl=60)
    def read():
        with engine.connect() as connection:
            return connection.scalar(text("SELECT a FROM t"))

    assert read.set("given") and read() == "given"
    with engine.begin() as connection:
        connection.execute(text("UPDATE t SET a = 'new'"))
    assert read() == "new"


async def test_what_is_set_is_found_whichever_databases_are_watched(on_redis, tmp_path):
    async with on_redis(memory_bytes=0) as worker, on_redis(memory_bytes=0) as web:
        await web.set("before", 1, ttl=60)
        watch(web, engine := create_engine(f"sqlite:///{tmp_path}/db"))
        await web.set("after", 2, ttl=60)
        await worker.set("webhook", 3, ttl=60)
        for cache in (web, worker):
            assert [await cache.get(key) for key in ("before", "after", "webhook")] == [1, 2, 3]
            assert await cache.get_or_load("webhook", lambda: "loaded", ttl=60) == 3
        assert await Prices(worker).get.set("no write would drop this", 1)
        assert await Prices(web).first() == 1
        engine.dispose()


async def test_a_set_value_lasts_for_its_whole_ttl(cache):
    prices = Prices(cache, ttl=100_000, tags=())
    for id in range(10):
        await cache.set(f"price:{id}", 1, ttl=10_000)
        assert (await prices.get.inspect(id)).life_left > 9_900


async def test_with_no_redis_a_set_says_whether_memory_has_kept_it():
    cache = Cache(memory_bytes=100_000)
    assert await cache.set("k", "small", ttl=60) is True
    assert await cache.set("k", "x" * 200_000, ttl=60) is False
    assert await cache.get("k") is None


async def test_a_live_object_can_be_set_where_it_could_be_loaded(on_redis):
    async with Cache() as local, on_redis() as shared:
        prices, client = Prices(local, copy=False), object()
        assert await prices.get.set(client, 1)
        assert await prices.get.peek(1) is await prices.first() is client
        with pytest.raises(TypeError, match="cannot store"):
            await Prices(shared, copy=False).get.set(client, 1)


@pytest.mark.parametrize("kind", [*FUNCTIONS, "page"])
async def test_loads_that_set_one_key_do_not_drop_each_other(cache, kind):
    prices = Prices(cache)
    one, other = (Outer(cache, lambda: prices.get.set(7, 1), kind, key=key) for key in ("one", "other"))
    assert await one.is_stored(True) and await other.is_stored(True)
    assert await one.is_hit(True)
    assert await prices.first() == 7


async def test_a_load_that_sets_what_it_found_missing_still_depends_on_it(cache):
    async def build():
        if (token := await cache.get("token")) is None:
            await cache.set("token", token := "first", ttl=60)
        return token

    outer = Outer(cache, build)
    assert await outer() == "first"
    await cache.set("token", "second", ttl=60)
    assert await outer.is_stored("second")


@pytest.mark.parametrize("tags", [[["a", "b"]], b"ab", [b"ab"]], ids=ascii)
async def test_tags_that_no_invalidation_could_name_are_refused(cache, tags):
    with pytest.raises(TypeError, match="tags= takes a string or a list of strings"):
        await cache.set("k", 1, ttl=60, tags=tags)
    with pytest.raises(TypeError, match="tags= takes a string or a list of strings"):
        await cache.get_or_load("k", lambda: 1, ttl=60, tags=tags)
    assert await cache.get("k") is None
