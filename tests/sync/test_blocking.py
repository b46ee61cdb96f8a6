import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest

from asyncguard import Cache
from tests.support import eventually_sync

PATIENCE = 30


def only(cache):
    (stats,) = cache.stats().loaders.values()
    return stats


def test_a_plain_function_stays_plain_and_loads_in_its_callers_thread(cache):
    threads = []

    @cache.cached(key="user:{id}", ttl=60)
    def get(id: int):
        threads.append(threading.current_thread())
        return [id, len(threads)]

    assert get(1) == get(1) == get.sync(1) == [1, 1]
    assert get.inspect(1).state == "fresh"
    assert get.invalidate("1") is True
    assert get(1) == [1, 2]
    assert get.refresh(1) == get(1) == [1, 3]
    assert get.clear() is True
    assert get(1) == [1, 4]
    assert set(threads) == {threading.current_thread()}


def test_threads_that_miss_together_cause_one_load(cache):
    arrived = threading.Semaphore(0)

    @cache.cached(ttl=60)
    def get():
        for _ in range(20):
            assert arrived.acquire(timeout=PATIENCE)
        return ["row"]

    def call(_):
        arrived.release()
        return get()

    with ThreadPoolExecutor(20) as pool:
        values = list(pool.map(call, range(20)))
    assert values == [["row"]] * 20
    assert len(set(map(id, values))) == 20
    assert only(cache).loads == 1


@pytest.mark.parametrize("error", [KeyError("x"), StopIteration(), SystemExit(3)])
def test_a_plain_loaders_exception_arrives_as_it_is(cache, error):
    outcomes = [error]

    @cache.cached(ttl=60)
    def get():
        if outcomes:
            raise outcomes.pop()
        return "row"

    with pytest.raises(type(error)) as raised:
        get()
    assert raised.value is error
    assert get() == "row"


def test_sync_gives_an_async_functions_methods_in_blocking_form(cache):
    rows, suffix = {1: "a"}, ContextVar("suffix")

    @cache.cached(key="user:{id}", ttl=60, tags="users")
    async def get(id: int):
        return rows[id] + suffix.get()

    suffix.set("!")
    assert get.sync(1) == "a!"
    for drop in (
        lambda: get.sync.invalidate(1),
        get.sync.clear,
        cache.sync.clear,
        lambda: cache.sync.invalidate("user:1"),
        lambda: cache.sync.invalidate_tags("users"),
        lambda: get.sync.refresh(1),
    ):
        rows[1] += "a"
        assert get.sync(1) != rows[1] + "!"
        assert drop()
        assert get.sync(1) == rows[1] + "!"


def test_get_or_load_takes_either_kind_of_loader(cache):
    async def load():
        return "async"

    assert cache.sync.get_or_load("a", load, ttl=60) == "async"
    assert cache.sync.get_or_load("b", threading.get_ident, ttl=60) == threading.get_ident()
    assert cache.sync.get_or_load("a", str, ttl=60) == "async"
    with pytest.raises(TypeError, match="async def"):
        cache.sync.get_or_load("c", lambda: load(), ttl=60)


def test_a_filter_works_with_no_event_loop(cache):
    async def source():
        yield inner()

    inner = cache.cached(key="inner", ttl=60)(lambda: 1)
    ids = cache.bloom("ids", capacity=100, error_rate=1e-6, source=source)
    eventually_sync(lambda: ids.sync.info().whole, within=PATIENCE)
    assert ids.sync.add(2)
    assert ids.sync.contains_many([1, 2, 3]) == [True, True, False]


def test_an_async_loader_that_was_called_in_blocking_form_may_call_a_plain_one(cache):
    @cache.cached(ttl=60, max_loads=1)
    def inner():
        return "row"

    @cache.cached(ttl=60)
    async def outer():
        return inner()

    assert outer.sync() == "row"


def test_an_async_loader_that_exits_leaves_the_cache_working(cache):
    @cache.cached(ttl=60)
    async def get(fail: bool):
        if fail:
            raise SystemExit
        return "row"

    with pytest.raises(SystemExit):
        get.sync(True)
    assert get.sync(False) == "row"


@pytest.mark.parametrize("form", ["plain", "sync"])
async def test_a_blocking_call_in_a_loop_does_not_wait_for_that_loops_load(cache, form):
    started, finish = asyncio.Event(), asyncio.Event()

    @cache.cached(key="k", ttl=60, lock_ttl=0.3)
    async def slow():
        started.set()
        await finish.wait()
        return "row"

    async def quick():
        return "row"

    loading = asyncio.create_task(slow())
    await started.wait()
    assert cache.sync.get_or_load("k", quick if form == "sync" else lambda: "row", ttl=60) == "row"
    assert cache.sync.invalidate("other") is True
    finish.set()
    assert await loading == "row"


async def test_under_a_lifespan_async_loaders_run_in_its_loop(cache):
    loop = asyncio.get_running_loop()

    @cache.cached(ttl=60)
    async def get(id: int):
        return asyncio.get_running_loop() is loop

    async with cache:
        assert await asyncio.to_thread(get.sync, 1)
        with pytest.raises(RuntimeError, match="await it"):
            get.sync(2)


def test_a_lifespan_whose_loop_stands_still_is_not_waited_for(cache):
    @cache.cached(ttl=60)
    async def get():
        return "row"

    with asyncio.Runner() as runner:
        runner.run(cache.__aenter__())
        assert get.sync() == "row"
        runner.run(cache.__aexit__())


def test_an_interrupted_waiter_leaves_nothing_behind(on_redis, redis, request):
    # A shell's background jobs start with SIGINT ignored.
    former = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, former))
    started, finish = threading.Event(), threading.Event()
    holder, cache = on_redis(), on_redis()

    def hold():
        started.set()
        assert finish.wait(PATIENCE)
        raise KeyError

    def interrupt():
        eventually_sync(lambda: redis.client.get("asyncguard:lock:{asyncguard:k}").endswith(b"+"))
        os.kill(os.getpid(), signal.SIGINT)

    with ThreadPoolExecutor(2) as pool:
        held = pool.submit(holder.sync.get_or_load, "k", hold, ttl=60)
        assert started.wait(PATIENCE)
        with pytest.raises(KeyboardInterrupt):
            pool.submit(interrupt)
            cache.sync.get_or_load("k", lambda: "interrupted", ttl=60, takeover=600)
        finish.set()
        assert isinstance(held.exception(), KeyError)
    assert cache.sync.get_or_load("k", lambda: "row", ttl=60) == "row"


def test_one_cache_serves_successive_loops_and_threads_with_a_loop_each(cache):
    @cache.cached(ttl=60)
    async def get(id: int):
        await asyncio.sleep(0)
        return id

    async def many(ids):
        return await asyncio.gather(*map(get, ids))

    for _ in range(3):
        assert asyncio.run(many(range(5))) == list(range(5))
    assert only(cache).loads == 5
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: asyncio.run(many(range(50))), "ab")) == [list(range(50))] * 2
    assert only(cache).loads == 50


def test_methods_bind_their_object():
    cache, rows = Cache(), {"a": 1, "b": 2}

    class Repository:
        def __init__(self, tenant):
            self.tenant = tenant

        @cache.cached(key="{self.tenant}:{id}", ttl=60)
        def get(self, id: int):
            return rows[self.tenant]

        @cache.cached(key="async:{self.tenant}", ttl=60)
        async def count(self):
            return rows[self.tenant]

        @classmethod
        @cache.cached(key="class:{id}", ttl=60, ignore="cls")
        def under(cls, id: int):
            return rows["a"]

        @cache.cached(ttl=60)
        @classmethod
        def over(cls, id: int):
            return rows["a"]

    a, b = Repository("a"), Repository("b")
    assert (a.get(1), b.get(1), a.count.sync(), Repository.under(1), Repository.over(1)) == (1, 2, 1, 1, 1)
    rows.update(a=3, b=4)
    assert a.get.invalidate(1) and a.count.sync.invalidate()
    assert Repository.under.invalidate(1) and Repository.over.invalidate(1)
    assert (a.get(1), b.get(1), a.count.sync(), Repository.under(1), Repository.over(1)) == (3, 2, 3, 3, 3)
    assert a.get == a.get != b.get
