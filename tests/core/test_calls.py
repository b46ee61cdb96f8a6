"""Which calls share an entry, and what a hit gives back."""

import asyncio
import enum
import functools
import logging
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, create_model
from sqlmodel import Field, SQLModel

from asyncguard import Cache
from tests.core.gate import Gate, start
from tests.support import Worker

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncSession


class Status(enum.Enum):
    PAID = "paid"


class Invoice(BaseModel):
    id: UUID
    total: Decimal
    status: Status
    due: datetime


INVOICE = Invoice(
    id=UUID(int=7),
    total=Decimal("9.90"),
    status=Status.PAID,
    due=datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
)


class Hero(SQLModel, table=True):
    id: int = Field(primary_key=True)


def counting(cache, **options):
    loads = []

    @cache.cached(ttl=60, **options)
    async def load(a, b=None):
        loads.append((a, b))
        return len(loads)

    return load


async def test_different_arguments_never_share(cache):
    f = counting(cache)
    calls = [("Ann",), ("ann",), (1,), ("1",), (True,), ("a:b", "c"), ("a", "b:c")]
    for _ in range(2):
        assert [await f(*args) for args in calls] == [1, 2, 3, 4, 5, 6, 7]


async def test_a_template_keeps_separators_in_values_apart(cache):
    f = counting(cache, key="pair:{a}:{b}")
    calls = [("a:b", "c"), ("a", "b:c"), ("x", None), ("x", "None"), ("{x}", 1)]
    for _ in range(2):
        assert [await f(*args) for args in calls] == [1, 2, 3, 4, 5]


async def test_ways_to_pass_one_argument_share(cache):
    gate = Gate()
    gate.open("row")

    @cache.cached(ttl=60)
    async def g(id: int = 1):
        return await gate.load(id)

    assert [await g(1), await g(id=1), await g(), await g("1")] == ["row"] * 4
    assert len(gate.calls) == 1
    assert await g.invalidate("1") is True
    await g()
    assert len(gate.calls) == 2


async def test_methods_of_one_name_are_separate(cache):
    class User:
        @staticmethod
        @cache.cached(ttl=60)
        async def get(id):
            return "user"

    class Order:
        @staticmethod
        @cache.cached(ttl=60)
        async def get(id):
            return "order"

    assert [await User.get(1), await Order.get(1), await User.get(1)] == ["user", "order", "user"]


def test_two_closures_of_one_name_need_keys():
    cache = Cache()
    counting(cache)
    with pytest.raises(ValueError, match="key="):
        counting(cache)
    counting(Cache())


async def test_an_argument_with_no_stable_value(cache):
    @cache.cached(ttl=60)
    async def get(session, id): ...

    with pytest.raises(TypeError) as raised:
        await get(object(), 1)
    for part in ("session", "ignore=", "key=", "partition="):
        assert part in str(raised.value)


async def test_annotations_that_exist_only_for_type_checkers(cache):
    @cache.cached(ttl=60, ignore="db")
    async def get(db: "AsyncSession", id: int) -> "list[AsyncSession | int]":
        return [db, id]

    assert await get(0, 1) == [0, 1]
    assert await get(5, "1") == [0, 1]


async def test_invalidating_one_page_by_omission_points_to_tags(cache):
    @cache.cached(ttl=60, key="posts:{author}:{page}")
    async def list_posts(author: str, page: int = 1): ...

    with pytest.raises(TypeError, match="tags"):
        await list_posts.invalidate("ann")


async def test_the_redis_key_is_the_namespace_and_the_template(redis):
    async with Cache(redis.url, namespace="shop") as cache:
        await counting(cache, key="user:{a}", ignore="b")(42)
    assert [key for key in redis.client.keys("*") if b"{" not in key] == [b"shop:user:42"]


async def test_get_or_load_shares_a_key_and_its_invalidation(cache):
    gate = Gate()
    gate.open("row")
    for key in ("user:1", "user:1", "a {b}", "a {b}", "a%20%7Bb%7D"):
        assert await cache.get_or_load(key, gate.load, ttl=60) == "row"
    assert len(gate.calls) == 3
    assert await cache.invalidate("a {b}") is True
    await cache.get_or_load("a {b}", gate.load, ttl=60)
    assert len(gate.calls) == 4


async def _read_invoice(url):
    async with Cache(url) as cache:

        @cache.cached(ttl=60, key="invoice", version=1)
        async def get() -> Invoice:
            raise AssertionError("it is cached")

        return repr(await get())


async def test_a_model_keeps_its_types_on_a_hit_and_in_another_process(redis):
    async with Cache(redis.url) as cache:

        @cache.cached(ttl=60, key="invoice", version=1)
        async def get() -> Invoice:
            return INVOICE

        assert [repr(await get()) for _ in range(20)] == [repr(INVOICE)] * 20
    with Worker(_read_invoice, redis.url) as worker:
        assert worker.result() == repr(INVOICE)


async def test_one_callers_changes_reach_no_other(cache):
    @dataclass
    class Basket:
        items: list

    gate = Gate()

    @cache.cached(ttl=60)
    async def get():
        return await gate.load()

    callers = await start(get(), get(), get())
    (await gate.entered()).set_result({"basket": Basket([1])})
    values = await asyncio.gather(*callers)
    for _ in range(30):
        value = values.pop() if values else await get()
        assert value == {"basket": Basket([1])}
        value["basket"].items.append(2)
        value["more"] = True


@pytest.mark.parametrize("value", [0, "", [], False])
async def test_falsy_values_are_ordinary(cache, value):
    gate = Gate()
    gate.open(value)
    for _ in range(3):
        found = await cache.get_or_load("key", gate.load, ttl=60, null_ttl=0)
        assert found == value and type(found) is type(value)
    assert len(gate.calls) == 1


@pytest.mark.parametrize("junk", [b"", b"junk", b"\x9d\x01" + b"\xff" * 40, b"\x80\x04K\x01.", "a hash"])
async def test_junk_under_the_key_is_one_load(redis, junk):
    if junk == "a hash":
        redis.client.hset("asyncguard:key", "field", 1)
    else:
        redis.client.set("asyncguard:key", junk)
    gate = Gate()
    gate.open("row")
    for _ in range(2):
        async with Cache(redis.url) as cache:
            calls = [cache.get_or_load("key", gate.load, ttl=60) for _ in range(50)]
            assert await asyncio.gather(*calls) == ["row"] * 50
    assert len(gate.calls) == 1


async def _store_last_releases_model(url):
    old = create_model("Invoice", __module__=__name__, id=(int, 1))

    async def load():
        return old()

    async with Cache(url) as cache:
        await cache.get_or_load("invoice", load, ttl=60)


async def test_last_releases_model_is_one_load(redis):
    with Worker(_store_last_releases_model, redis.url) as worker:
        worker.result()
    assert redis.client.exists("asyncguard:invoice")
    gate = Gate()
    gate.open(INVOICE)
    async with Cache(redis.url) as cache:
        calls = [cache.get_or_load("invoice", gate.load, ttl=60) for _ in range(50)]
        assert await asyncio.gather(*calls) == [INVOICE] * 50
    assert len(gate.calls) == 1


def test_a_table_row_as_the_return_type_is_refused():
    with pytest.raises(TypeError, match="Hero"):

        @Cache().cached(ttl=60)
        async def get(id: int) -> Hero | None: ...


async def test_a_value_that_cannot_be_encoded_is_neither_stored_nor_shared(cache, caplog):
    class Handle: ...

    async def load():
        await asyncio.sleep(0)
        return Handle()

    with caplog.at_level(logging.ERROR, "asyncguard"):
        values = await asyncio.gather(*[cache.get_or_load("key", load, ttl=60) for _ in range(5)])
    assert len(set(map(id, values))) == 5
    assert len(caplog.records) == 1 and "Handle" in caplog.text


async def test_a_value_past_max_size_is_returned_but_not_stored(cache):
    cache.configure(max_size=1000)
    gate = Gate()
    gate.open("x" * 1001)
    assert [await cache.get_or_load("key", gate.load, ttl=60) for _ in range(2)] == ["x" * 1001] * 2
    assert len(gate.calls) == 2
    assert cache.stats().loaders["get_or_load"].unstored == {"too large": 2}


async def test_a_key_typed_by_hand_finds_the_entry_of_a_template(cache):
    f = counting(cache, key="user:{a}:{b}")
    assert await f("Ann Lee", "50%/x") == 1
    await cache.invalidate("user:Ann Lee:50%/x")
    assert await f("Ann Lee", "50%/x") == 2


async def get_number(id):
    return id


def test_a_function_and_its_wrapper_need_keys():
    @functools.wraps(get_number)
    async def get_text(id):
        return str(await get_number(id))

    cached = Cache().cached(ttl=60)
    cached(get_number)
    cached(get_number)
    with pytest.raises(ValueError, match="key="):
        cached(get_text)
