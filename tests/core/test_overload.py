"""Limits on loads, `max_wait` and `Overloaded`, for each way to call the cache."""

import asyncio
from contextlib import closing
from functools import partial

import pytest

from asyncguard import Cache, Overloaded, SignedPickle
from tests.core.gate import start
from tests.core.scripted.virtual_time import Time, VirtualLoop
from tests.support import Proxy, eventually
from tests.support.subjects import Database, Subject, promptly, stats
from tests.support.waiting import PATIENCE

KINDS = ["async", "plain", "async batch", "plain batch", "get_or_load"]


@pytest.fixture
def db():
    database = Database()
    yield database
    database.release_all()


@pytest.fixture(params=KINDS)
def getter(request, db):
    """Makes an async function from an id to its row. A batch asks for two more ids beside it."""

    def make(cache, **options):
        if request.param == "get_or_load":
            return lambda id: cache.get_or_load(f"row:{id}", partial(db.load, id), ttl=60, **options)
        subject = Subject(cache, db, request.param.split()[0])
        if "batch" not in request.param:
            one = subject.one(**options)

        else:
            many = subject.many(**options)

            async def one(id):
                return (await many([id, id + 100, id + 200]))[id]

        async def get(id):
            return await one(id)

        return get

    return make


async def held(db, call):
    hold, (task,) = db.hold(), await start(call)
    await hold.entered()
    return hold, task


@pytest.mark.parametrize("behind", ["its function's limit", "its cache's limit", "a flight"])
async def test_a_call_is_shed_once_after_max_wait(new_cache, getter, db, behind):
    async with new_cache(max_loads=1 if "cache" in behind else None, max_wait=0.05) as cache:
        get = getter(cache, max_loads=1 if "function" in behind else 100)
        hold, first = await held(db, get(1))
        with pytest.raises(Overloaded, match="max_wait"):
            await promptly(get(1 if behind == "a flight" else 2))
        assert (stats(cache).shed, len(db.calls)) == (1, 1)
        hold.release()
        assert [await first, await get(2)] == ["old", "old"]


@pytest.mark.parametrize("server", ["redis", "cluster"])
async def test_a_call_is_shed_behind_a_lock_in_redis(request, getter, db, server):
    url = request.getfixturevalue(server).url
    async with Cache(url, redis_timeout=10) as holder, Cache(url, redis_timeout=10, max_wait=600) as cache:
        hold, first = await held(db, getter(holder)(1))
        get = getter(cache, max_wait=0.05)
        with pytest.raises(Overloaded):
            await promptly(get(1))
        assert stats(cache).shed == 1
        hold.release()
        assert [await first, await get(1), len(db.calls)] == ["old", "old", 1]


@pytest.mark.parametrize("ids", [[1], [1, 1, 1], [1, 2, 3]], ids=["alone", "flight", "queue"])
@pytest.mark.parametrize("fault", ["slow", "frozen"])
async def test_a_slow_redis_sheds_nothing(own_redis, getter, db, ids, fault):
    with Proxy(own_redis.port) as proxy:
        async with Cache(proxy.url, max_wait=0.05, redis_timeout=5 if fault == "slow" else 0.3) as cache:
            get = getter(cache, max_loads=1)
            await get(0)
            proxy.delay = 0.1
            if fault == "frozen":
                proxy.blackhole()
            assert await asyncio.gather(*map(get, ids)) == ["old"] * len(ids)
            assert stats(cache).shed == 0


async def test_a_refresh_is_shed_in_the_queue(cache, db):
    get = Subject(cache, db).one(max_loads=1, max_wait=0.05)
    hold, first = await held(db, get(1))
    with pytest.raises(Overloaded):
        await promptly(get.refresh(2))
    hold.release()
    assert [await first, await get(2)] == ["old", "old"]


class Gauge:
    def __init__(self):
        self.running = self.most = 0
        self.opened = asyncio.Event()

    async def query(self):
        self.running += 1
        self.most = max(self.most, self.running)
        await self.opened.wait()
        await asyncio.sleep(0.001)
        self.running -= 1
        return 1

    async def most_during(self, calls, *, reaches):
        done = asyncio.gather(*calls)
        await eventually(lambda: self.running >= reaches)
        self.opened.set()
        await done
        return self.most


async def test_a_limit_holds_under_a_cached_function_that_gathers(cache):
    gauge = Gauge()

    @cache.cached(ttl=60, max_loads=10)
    async def row(id: int):
        return await gauge.query()

    @cache.cached(ttl=60)
    async def page(number: int):
        return await asyncio.gather(*(row(number * 50 + id) for id in range(50)))

    assert await gauge.most_during(map(page, range(10)), reaches=10) == 10


async def test_a_limit_holds_with_a_new_codec_for_each_call(cache):
    gauge = Gauge()
    calls = [
        cache.get_or_load(f"k{id}", gauge.query, ttl=60, max_loads=10, codec=SignedPickle("s" * 32))
        for id in range(100)
    ]
    assert await gauge.most_during(calls, reaches=10) == 10


async def test_the_caches_limit_covers_all_kinds_together(new_cache):
    gauge, loop = Gauge(), asyncio.get_running_loop()
    async with new_cache(max_loads=3) as cache:

        @cache.cached(ttl=60)
        async def one(id: int):
            return await gauge.query()

        @cache.cached(ttl=60)
        def plain(id: int):
            return asyncio.run_coroutine_threadsafe(gauge.query(), loop).result()

        @cache.cached_many(key="many:{id}", ttl=60)
        async def many(ids: list[int]):
            return dict.fromkeys(ids, await gauge.query())

        calls = [
            call
            for id in range(1, 9)
            for call in (
                one(id),
                asyncio.to_thread(plain, id),
                many([id, -id]),
                cache.get_or_load(f"k{id}", gauge.query, ttl=60),
            )
        ]
        assert await gauge.most_during(calls, reaches=3) == 3


async def test_a_worker_that_starts_without_redis_or_a_lifespan_loads_a_key_once(own_redis, getter, db):
    own_redis.kill()
    get = getter(Cache(own_redis.url))
    assert [await get(1) for _ in range(500)] == ["old"] * 500
    assert len(db.calls) == 1


@pytest.fixture
def simulate(monkeypatch):
    """Runs a coroutine on virtual time."""
    time = Time()
    time.rule_the_core(monkeypatch)

    def run(work):
        with closing(VirtualLoop(time)) as loop:
            task = loop.create_task(work)
            loop.run_for(3600)
            return task.result()

    return run


def test_nobody_starves_while_newer_calls_keep_the_queue_full(simulate):
    cache, served = Cache(), []

    @cache.cached(ttl=60, max_loads=1)
    async def row(id: int):
        await asyncio.sleep(0.05)
        served.append(id)

    async def arrive_twice_as_fast():
        calls = []
        for id in range(2000):
            calls += await start(row(id))
            await asyncio.sleep(0.025)
        meanwhile = set(served)
        await asyncio.gather(*calls)
        return meanwhile

    assert simulate(arrive_twice_as_fast()) >= set(range(100))


@pytest.mark.parametrize("is_batch", [False, True])
def test_a_query_slower_than_every_timeout_ends_and_later_callers_hit(simulate, is_batch):
    cache, ended = Cache(), []

    async def load(id: int):
        await asyncio.sleep(1.5)
        ended.append(id)
        return "row"

    async def load_many(ids: list[int]):
        return dict.fromkeys(ids, await load(1))

    one, many = cache.cached(ttl=600)(load), cache.cached_many(key="m:{id}", ttl=600)(load_many)

    async def twenty_a_second():
        calls = []
        for _ in range(400):
            calls += await start(asyncio.wait_for(many([1, 2]) if is_batch else one(1), 1))
            await asyncio.sleep(0.05)
        return await asyncio.gather(*calls, return_exceptions=True)

    assert not any(isinstance(outcome, Exception) for outcome in simulate(twenty_a_second())[40:])
    assert ended == [1]


@pytest.mark.parametrize("how", ["tag", "clear"])
async def test_the_second_wave_after_a_wide_invalidation_is_spread(new_cache, db, how):
    async with new_cache(settle=60) as cache:
        get = Subject(cache, db).one(ttl=3600, tags="all")
        await (cache.invalidate_tags("all") if how == "tag" else cache.clear())
        await asyncio.gather(*map(get, range(300)))
        lives = [(await get.inspect(id)).life_left for id in range(300)]
    assert max(lives) < 121
    assert sum(life < 61 for life in lives) >= 100
    assert min(sum(low < life <= low + 20 for life in lives) for low in (61, 81, 101)) > 20


async def test_the_loads_of_a_batch_share_timers(cache, db):
    hold, call = await held(db, Subject(cache, db).many()(list(range(3000))))
    assert len(asyncio.get_running_loop()._scheduled) < 300
    hold.release()
    assert len(await call) == 3000


async def test_so_do_its_waits_for_locks_in_redis(on_redis, db):
    async with on_redis() as holder, on_redis() as cache:
        ids = list(range(1000))
        hold, first = await held(db, Subject(holder, db).many()(ids))
        (second,) = await start(Subject(cache, db).many()(ids))
        (policy,) = cache._engine.living_policies()
        await eventually(lambda: policy.limit.waiting_for_locks == len(ids), within=PATIENCE)
        assert len(asyncio.get_running_loop()._scheduled) < 300
        hold.release()
        assert await first == await second
