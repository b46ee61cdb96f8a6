"""Calls that share a key, and yet must not get each other's values."""

import asyncio
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import StrEnum
from types import MappingProxyType, SimpleNamespace
from typing import Literal
from uuid import UUID

import pytest
from pydantic import BaseModel
from sqlalchemy import Column

from asyncguard import Cache
from asyncguard._keys import KeyPlan
from tests.support.counts import total


class Where(BaseModel, frozen=True, extra="allow"):
    parent: int | None = None


class Query(BaseModel):
    where: Where


@dataclass
class Search:
    sort: dict


class Colour(StrEnum):
    RED = "red"


class Word(str):
    """As rdflib's `Literal`, which keeps its language in a slot."""

    __slots__ = ("unit",)

    def __repr__(self):
        return f"{self:s} in {self.unit}"


class Weight(float):
    def __repr__(self):
        return f"{self:f} {self.unit}"


def with_unit(value, unit):
    value.unit = unit
    return value


AB, BA = {"a": 1, "b": 2}, {"b": 2, "a": 1}
SHAPES = {
    "unset field": (Where(), Where(parent=None)),
    "in a model": (Query(where=Where()), Query(where=Where(parent=None))),
    "in a set": ({Where()}, {Where(parent=None)}),
    "extra fields": (Where(**AB), Where(**BA)),
    "place in a list": ([Where(), Where(parent=None)], [Where(parent=None), Where()]),
    "dict": (AB, BA),
    "in a dict": ({"x": AB}, {"x": BA}),
    "in a tuple": ((1, [AB, BA]), (1, [BA, AB])),
    "in a dataclass": (Search(AB), Search(BA)),
    "proxy": (MappingProxyType(AB), MappingProxyType(BA)),
    "slot of a str": (with_unit(Word("chat"), "en"), with_unit(Word("chat"), "fr")),
    "slot in a list": ([with_unit(Word("chat"), "en")], [with_unit(Word("chat"), "fr")]),
}
TYPES = {
    "bool": (True, "True"),
    "int": (42, "42"),
    "negative": (-1, "-1"),
    "float": (1.5, "1.5"),
    "decimal": (Decimal(1), 1),
    "date": (date(2020, 1, 2), "2020-01-02"),
    "uuid": (UUID(int=2**128 - 1), str(UUID(int=2**128 - 1))),
    "enum": (Colour.RED, "red"),
    "attribute of a float": (with_unit(Weight(1), "kg"), with_unit(Weight(1), "lb")),
}


def describe(value):
    return repr((value, getattr(value, "model_fields_set", None), describe_parts(value)))


def describe_parts(value):
    if isinstance(value, Query):
        return describe(value.where)
    return [describe(item) for item in value] if isinstance(value, list | set) else None


@pytest.mark.parametrize(
    ("key", "pair"),
    [
        *(
            pytest.param(key, pair, id=f"{name} {key}")
            for name, pair in SHAPES.items()
            for key in (None, "v:{value}")
        ),
        *(pytest.param("v:{value}", pair, id=name) for name, pair in TYPES.items()),
    ],
)
async def test_each_call_has_its_own_value_and_one_invalidation_drops_both(cache, key, pair):
    loads = []

    @cache.cached(ttl=60, key=key)
    async def show(value):
        loads.append(value)
        return describe(value)

    async with cache:
        assert show.key(pair[0]) == show.key(pair[1])
        assert [await show(value) for value in pair * 2] == [describe(value) for value in pair * 2]
        assert len(loads) == 2
        await show.invalidate(pair[0])
        assert [await show(value) for value in pair[::-1]] == [describe(value) for value in pair[::-1]]
        assert len(loads) == 4


@pytest.mark.parametrize("key", [None, "v:{value}"])
async def test_a_slot_that_has_no_text_gives_no_hit_but_a_column_name_does(key):
    loads = []

    @Cache().cached(ttl=60, key=key)
    async def show(value):
        loads.append(value)

    for _ in range(2):
        await show(with_unit(Word("chat"), object()))
        await show(Column("id").name)
    assert loads == ["chat", "id", "chat"]


async def test_the_order_of_keywords_counts(cache):
    @cache.cached(ttl=60)
    async def order_by(**columns: int):
        return list(columns)

    async with cache:
        assert [await order_by(**AB), await order_by(**BA)] == [["a", "b"], ["b", "a"]]


@pytest.mark.parametrize(
    "options", [{"ignore": "self"}, {"key": "row:{self.tenant}:{id}"}, {"key": "row:{id}", "ignore": "self"}]
)
async def test_subclasses_have_their_own_rows(cache, options):
    class Table:
        name, tenant = "base", 1

        @cache.cached(ttl=60, **options)
        async def get(self, id: int):
            return self.name

    def subclass(table):
        class Made(Table):
            name = table

        return Made

    def with_a_closure(table):
        return type("Same", (Table,), {"name": property(lambda self: table)})

    classes = [subclass("users"), Table, subclass("orders"), with_a_closure("a"), with_a_closure("b")]
    async with cache:
        for _ in range(2):
            assert [await cls().get(1) for cls in classes] == ["users", "base", "orders", "a", "b"]
        assert total(cache, "loads") == 5


def test_a_blocking_classmethod_keeps_subclasses_apart(cache):
    class Table:
        @cache.cached(ttl=60, ignore="cls")
        @classmethod
        def get(cls, id: int):
            return cls.__name__

    class Users(Table): ...

    class Orders(Table): ...

    assert [cls.get(1) for cls in (Users, Orders, Table) * 2] == ["Users", "Orders", "Table"] * 2
    assert total(cache, "loads") == 3


@pytest.mark.parametrize("tags", ["org:{user.org_id}", "org:{user.org_id}:{result}", "org:{org_id}"])
async def test_a_user_who_moves_is_dropped_by_the_new_tag(cache, tags):
    user, pages = SimpleNamespace(id=1, org_id=1), iter(range(9))

    @cache.cached(ttl=60, key="home:{user.id}", ignore="org_id", tags=tags)
    async def home(user, org_id):
        return next(pages)

    async with cache:
        await home(user, 1)
        user.org_id = 2
        before = await home(user, 2)
        await cache.invalidate_tags("org:2", f"org:2:{before}")
        assert await home(user, 2) > before


async def test_a_batch_of_users_of_whom_one_moves(cache):
    @dataclass(frozen=True)
    class User:
        id: int
        org: str

    @cache.cached_many(ttl=60, key="home:{user.id}", tags="org:{user.org}")
    async def homes(users):
        return {user: user.org for user in users}

    async with cache:
        await homes([User(1, "a"), User(2, "a")])
        assert list((await homes([User(1, "a"), User(2, "b")])).values()) == ["a", "b"]
        assert total(cache, "loads") == 3


async def test_variants_that_are_asked_for_at_once_share_neither_values_nor_errors(cache):
    loads, release = [], asyncio.Event()

    @cache.cached(ttl=60)
    async def first(sort):
        loads.append(name := next(iter(sort)))
        if len(loads) == 2:
            release.set()
        await release.wait()
        if name == "a":
            raise LookupError
        return name

    async with cache, asyncio.timeout(10):
        results = await asyncio.gather(*map(first, [AB, BA] * 10), return_exceptions=True)
    assert results[1::2] == ["b"] * 10
    assert {type(result) for result in results[::2]} == {LookupError}
    assert loads.count("b") == 1


def test_annotations_that_rule_variants_out_cost_nothing():
    def flat(a: int, b: str | None, c: list[UUID], d: Colour, e: Literal["x", "y"], *f: date): ...

    def mixed(a: int | bool): ...

    assert KeyPlan(flat, key=None, tags="t:{a}").key_and_variant is None
    assert KeyPlan(flat, key="{a}:{b}:{c}:{d}:{e}:{f}").key_and_variant is None
    assert KeyPlan(mixed, key="{a}").key_and_variant is not None
