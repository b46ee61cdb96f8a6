"""A tag for each item of a list in the result."""

import asyncio
import enum
from collections import deque
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from asyncguard._keys import KeyPlan
from asyncguard._keys.result_tags import MOST_RESULT_TAGS


class Post(NamedTuple):
    id: int
    author: str = "ann"


class Page(list):
    owner = 7


class Status(str, enum.Enum):  # noqa: UP042
    OPEN = "open"


def tags_of(template, result):
    def posts(page: int = 1): ...

    return sorted(KeyPlan(posts, key=None, tags=template).result_tags(result, (), {}))


@pytest.mark.parametrize("kind", [list, tuple, set, frozenset, deque, Page])
def test_each_kind_of_collection(kind):
    assert tags_of("post:{result.id}", kind([Post(1), Post(2)])) == ["post:1", "post:2"]
    assert tags_of("team:{result.team_ids}", {"team_ids": kind([1, 2])}) == ["team:1", "team:2"]
    assert tags_of("post:{result.id}", kind()) == []


@pytest.mark.parametrize(
    ("template", "result", "expected"),
    [
        ("{result}", [2, 1, 2], ["1", "2"]),
        ("{result}", "ab", ["ab"]),
        ("{result.id}", [[Post(1)], [], [(Post(2), None)], None], ["1", "2"]),
        ("{result.id}", Post(1), ["1"]),
        ("{result.id}", {"id": 1, "other": [2]}, ["1"]),
        ("{result.id}", [{"id": None}], ["None"]),
        ("{result.count}", [{"count": 1}, SimpleNamespace(count=2)], ["1", "2"]),
        ("{result.owner}", Page([Post(1)]), ["7"]),
        ("{result.items.id}:{page}", {"items": [Post(1), Post(2)]}, ["1:1", "2:1"]),
        ("{result.author}:{result.id}", [Post(1), Post(2, "bob")], ["ann:1", "bob:2"]),
        ("{result.a}:{result.a}", {"a": [1, 2]}, ["1:1", "2:2"]),
        ("{result.a}:{result.b}", {"a": [1, 2], "b": [3, 4]}, ["1:3", "1:4", "2:3", "2:4"]),
        ("{result.a}:{result.b}", [{"a": 1, "b": [3, 4]}, {"a": 2, "b": []}], ["1:3", "1:4"]),
        (["{result.a}", "b{result.b}"], {"a": [], "b": [1]}, ["b1"]),
        ("{result}", [Status.OPEN], ["Status.OPEN", "open"]),
    ],
)
def test_shapes(template, result, expected):
    assert tags_of(template, result) == expected


def test_an_item_without_the_field_is_named():
    with pytest.raises(AttributeError, match=r"\{result.id\} cannot be read: int has no"):
        tags_of("post:{result.id}", [Post(1), 2])


def test_a_record_is_no_id():
    with pytest.raises(TypeError, match="type Post has no text"):
        tags_of("post:{result}", [Post(1)])


async def test_any_item_drops_the_list(cache):
    loads = []

    @cache.cached(ttl=60, tags="post:{result.id}")
    async def newest(count: int) -> list[Post]:
        loads.append(count)
        return [Post(id) for id in range(count)]

    async with cache:
        await newest(2), await newest(MOST_RESULT_TAGS)
        await cache.invalidate_tags(f"post:{MOST_RESULT_TAGS}")
        await newest(2), await newest(MOST_RESULT_TAGS)
        assert loads == [2, MOST_RESULT_TAGS]
        await cache.invalidate_tags(f"post:{MOST_RESULT_TAGS - 1}")
        await newest(2), await newest(MOST_RESULT_TAGS)
        assert loads == [2, MOST_RESULT_TAGS, MOST_RESULT_TAGS]


async def test_in_a_batch(cache):
    loads = []

    @cache.cached_many(key="teams:{id}", ttl=60, tags="team:{result}")
    async def teams_of(ids: list[int]) -> dict[int, list[int]]:
        loads.append(ids)
        return {id: [id, id + 1] for id in ids}

    async with cache:
        await teams_of([1, 2, 3])
        await cache.invalidate_tags("team:2")
        await teams_of([1, 2, 3])
    assert loads == [[1, 2, 3], [1, 2]]


def test_the_limit_counts_distinct_tags():
    assert tags_of("{result.author}", [Post(id) for id in range(2 * MOST_RESULT_TAGS)]) == ["ann"]


def test_two_lists_of_repeated_values_cost_their_lengths_and_not_their_product():
    renderings = []

    class Size:
        def __str__(self):
            renderings.append(self)
            return "S"

    result = {"sizes": [Size()] * 100, "colours": [1, True, "red"] * 100}
    assert tags_of("{result.sizes}:{result.colours}", result) == ["S:1", "S:True", "S:red"]
    assert len(renderings) < 200


async def test_past_the_limit_a_value_is_returned_and_nothing_is_stored(cache, caplog):
    first = 0

    @cache.cached(ttl=60, tags="post:{result}")
    async def ids() -> list[int]:
        return list(range(first, first + MOST_RESULT_TAGS + 1))

    @cache.cached(ttl=60)
    async def lowest() -> int:
        return min(await ids())

    async with cache:
        assert await asyncio.gather(lowest(), lowest()) == [0, 0]
        first = 5
        assert await lowest() == 5
    assert {reason for stats in cache.stats().loaders.values() for reason in stats.unstored} == {
        "too many tags",
        "inner call not stored",
    }
    assert caplog.text.count("over 1,000 tags") == 1
