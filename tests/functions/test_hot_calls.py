"""A call that is made often is answered by its arguments, with no key. Every promise must still hold."""

import functools
import gc
import inspect
import pickle
import weakref
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta, timezone
from enum import IntEnum
from uuid import UUID

import pytest
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from asyncguard import Cache
from tests.support import eventually

OFTEN = 20


async def heat(call, *args, **kwargs):
    """The answer of many calls, which must all agree."""
    answers = []
    for _ in range(OFTEN):
        answer = call(*args, **kwargs)
        answers.append(await answer if inspect.isawaitable(answer) else answer)
    assert answers == answers[:1] * OFTEN
    return answers[0]


def counting(cache, is_async=True, **options):
    """A function whose value is the number of its load."""
    loads = []

    def load(id: int):
        loads.append(id)
        return [len(loads)]

    async def load_async(id: int):
        return load(id)

    return cache.cached(**{"ttl": 600, "key": "row:{id}", **options})(load_async if is_async else load)


@pytest.mark.parametrize("annotation", [inspect.Parameter.empty, bool, float, UUID])
@pytest.mark.parametrize("key", [None, "pair:{first}:{second}"])
async def test_equal_arguments_of_other_types_keep_their_own_values(annotation, key):
    async def describe(first, second):
        return repr((first, second))

    if annotation is not inspect.Parameter.empty:
        describe.__annotations__ = {"first": annotation}
    cached = Cache().cached(ttl=600, key=key)(describe)
    values = [1, True, 1.0, 0, False, "a", None, UUID(int=1), UUID(int=0)]
    if key and annotation is not inspect.Parameter.empty:  # a template takes the annotation's word
        values = {bool: [True, False, None], float: [1.5, 0.5], UUID: values[-3:]}[annotation]
    for _ in range(2):
        for first in values:
            for second in (1, True, "a"):
                assert await heat(cached, first, second) == repr((first, second))


class Size(IntEnum):
    SMALL = 1


async def test_containers_and_other_values_that_are_equal_keep_their_own_values():
    @Cache().cached(ttl=600)
    async def describe(value):
        return repr(value)

    noon = datetime(2030, 1, 1, 12, tzinfo=UTC)
    values = [
        *([1], (1,), [True], [1.0], [Size.SMALL], [[1]], [[True]], [], (), {}, (int, 1), ["a", 1]),
        *({"a": 1}, {"a": True}, {"a": 1, "b": 2}, {"b": 2, "a": 1}, {1: "a"}, {True: "a"}),
        *(1, Size.SMALL, 0.0, -0.0, noon.date(), noon, noon.astimezone(timezone(timedelta(hours=1)))),
    ]
    for value in values * 2:
        assert await heat(describe, value) == repr(value)
    changing = [5]
    await heat(describe, changing)
    changing.append(6)
    assert await describe(changing) == "[5, 6]"


async def test_a_hot_call_goes_past_the_cache_once_its_transaction_has_written():
    engine = create_async_engine("sqlite+aiosqlite://")
    get = counting(Cache())
    async with AsyncSession(engine) as session:
        await session.execute(text("SELECT 1"))
        assert await heat(get, 1) == [1]
        await session.execute(text("CREATE TABLE users (id integer)"))
        await session.execute(text("INSERT INTO users VALUES (1)"))
        assert [await get(1), await get(1)] == [[2], [3]]
    assert await get(1) == [1]
    await engine.dispose()


@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize("how", ["key", "spelling", "tag", "function", "cache", "refresh"])
async def test_every_invalidation_reaches_a_hot_call(new_cache, how, is_async):
    async with new_cache(settle=0) as cache:
        get = counting(cache, is_async, tags=["owner:{id}"])
        assert await heat(get, 7) == await heat(get, "7") == await heat(get, id=7) == [1]
        done = {
            "key": lambda: get.invalidate(7),
            "spelling": lambda: get.invalidate("7"),
            "tag": lambda: cache.invalidate_tags("owner:7"),
            "function": get.clear,
            "cache": cache.clear,
            "refresh": lambda: get.refresh(7),
        }[how]()
        if inspect.isawaitable(done):
            await done
        assert await heat(get, 7) == await heat(get, "7") == [2]


async def test_a_hot_call_expires(clock):
    get = counting(Cache(), ttl=20)
    [before] = [await get(1) for _ in range(OFTEN)][-1]
    clock.skip(20)
    assert await get(1) == [before + 1]


async def test_a_hot_call_is_counted_and_copied_and_can_be_bypassed():
    cache = Cache()
    get = counting(cache)
    await heat(get, 1)
    (await get(1)).append("mine")
    with cache.bypass():
        assert await get(1) == [2]
    assert await get(1) == [1]
    [stats] = cache.stats().loaders.values()
    assert (stats.calls, stats.memory_hits) == (OFTEN + 3, OFTEN + 1)


async def test_a_hot_value_goes_with_the_hot_value_that_it_was_built_on(new_cache):
    async with new_cache(settle=0) as cache:
        inner = counting(cache)

        @cache.cached(ttl=600)
        async def outer():
            return await inner(1)

        assert await heat(inner, 1) == await heat(outer) == [1]
        await inner.invalidate(1)
        assert await heat(outer) == [2]


async def test_partitions_and_subclasses_keep_their_own_hot_values():
    tenant = ContextVar("tenant")
    cache = Cache(partition=tenant.get)

    class Shop:
        def __init__(self, name):
            self.name = name

        @cache.cached(ttl=600, key="{self.name}:{id}")
        async def get(self, id: int):
            return [tenant.get(), type(self).__name__, self.name, id]

    class Outlet(Shop): ...

    for name in ["north", "south"] * 2:
        tenant.set(name)
        for shop in (Shop("a"), Outlet("a"), Shop("b")):
            assert await heat(shop.get, 1) == [name, type(shop).__name__, shop.name, 1]


async def test_a_tag_that_the_key_does_not_settle_keeps_its_own_hot_value():
    @Cache().cached(ttl=600, ignore="owner", tags=["owner:{owner}"])
    async def get(id: int, owner: str):
        return owner

    assert [await heat(get, 1, owner) for owner in "abab"] == list("abab")


async def test_verify_still_checks_hot_calls():
    cache, loads = Cache(verify=1), []

    @cache.cached(ttl=600)
    async def get(id: int):
        loads.append(id)
        return id

    await heat(get, 1)
    assert len(loads) == OFTEN


async def test_hot_values_that_are_evicted_are_freed():
    class Row:
        pass

    class Codec:
        def encode(self, value, key):
            return b"row"

        def decode(self, payload, key):
            return Row()

    cache, alive = Cache(memory_bytes=50_000), weakref.WeakSet()

    @cache.cached(ttl=600, copy=False, codec=Codec())
    async def get(id: int):
        return Row()

    for id in range(500):
        alive.update([await get(id) for _ in range(4)])
    gc.collect()
    assert 0 < len(alive) <= cache.stats().memory_entries < 100


async def test_a_long_argument_counts_in_the_budget():
    cache = Cache(memory_bytes=100_000)

    @cache.cached(ttl=600)
    async def length(text: str):
        return len(text)

    for letter in "abcdefghijklmnopqrstuvwxyz":
        await heat(length, letter * 10_000)
    assert cache.stats().memory_entries < 10


async def test_a_huge_argument_evicts_neither_its_own_value_nor_others():
    cache, loads = Cache(memory_bytes=100_000), []

    @cache.cached(ttl=600)
    async def length(text: str):
        loads.append(len(text))
        return len(text)

    for argument in ["a", "b", "c" * 200_000] * 2:
        await heat(length, argument)
    assert loads == [1, 1, 200_000]


@pytest.mark.parametrize("how", ["key", "tag"])
async def test_a_message_from_another_cache_reaches_a_hot_call(on_redis, how):
    async with on_redis(settle=0, memory_ttl=600) as cache, on_redis(settle=0) as other:
        get = counting(cache, tags=["owner:{id}"])
        assert await heat(get, 7) == [1]
        await (other.invalidate("row:7") if how == "key" else other.invalidate_tags("owner:7"))

        async def is_reloaded():
            return await get(7) == [2]

        await eventually(is_reloaded)


async def test_configure_forgets_hot_calls():
    cache = Cache()
    get = counting(cache)
    assert await heat(get, 1) == [1]
    cache.configure(enabled=False)
    assert [await get(1), await get(1)] == [[2], [3]]
    cache.configure(enabled=True)
    assert await heat(get, 1) == [4]


def test_the_child_of_a_fork_forgets_hot_calls(script):
    source = """
        import os
        from asyncguard import Cache

        get = Cache().cached(ttl=600, key="pid:{id}")(lambda id: os.getpid())
        assert {get(1) for _ in range(20)} == {os.getpid()}
        if os.fork() == 0:
            os._exit(get(1) != os.getpid())
        assert os.wait()[1] == 0
    """
    script(source)


async def test_a_decorator_underneath_gets_the_arguments_as_they_were_given():
    def spy(func):
        @functools.wraps(func)
        async def wrapper(*args, **kwargs):
            return [list(args), kwargs]

        return wrapper

    @Cache().cached(ttl=600)
    @spy
    async def get(id: int, locale: str = "en"): ...

    assert await heat(get, id=1) == [[], {"id": 1}]


async def test_a_hot_call_still_refuses_an_id_in_the_place_of_an_injected_session():
    async def get(session: AsyncSession, id: int = 1):
        return id

    @functools.wraps(get)
    async def injecting(*args):
        return await get(None, *args[1:])

    cached = Cache().cached(ttl=600, ignore="session")(injecting)
    assert await heat(cached, None) == 1
    with pytest.raises(TypeError, match="which is ignored"):
        await cached(2)


async def test_parameters_may_have_any_name():
    @Cache().cached(ttl=600)
    async def get(next, /, copy, *engine, type=1, prefix=2, **memory):
        return [next, copy, list(engine), type, prefix, memory]

    assert await heat(get, 1, 2, 3, type=4, next=5) == [1, 2, [3], 4, 2, {"next": 5}]


class Pickled:
    @Cache().cached(ttl=600, ignore="self")
    def double(self, number: int):
        return 2 * number


def test_a_bound_method_can_be_pickled():
    assert pickle.loads(pickle.dumps(Pickled().double))(4) == 8
