"""With no `version`, a function's values belong to its code."""

import asyncio
import functools
import itertools
import os
import subprocess
import sys
import textwrap

import pytest

from asyncguard import Cache
from asyncguard._functions.code_version import code_version

SOURCE = """
def load(id):
    try:
        if id in {"a", "b", "c", (1, "d")}:
            return [lambda: part for part in id]
    except KeyError:
        pass
    return find(id, limit=1)
"""


def defined(source, **names):
    exec(textwrap.dedent(source), names := {"__name__": "app", **names})
    return names["load"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("def load(id):\n", "\n\n# moved\ndef load(id: int) -> list:\n"),
        ("def load(id):\n", 'def load(id):\n    """Documented."""\n'),
        ("find(id, limit=1)", "find(\n        id,  # why\n        limit=1,\n    )"),
    ],
)
def test_layout_and_words_change_nothing(old, new):
    assert code_version(defined(SOURCE.replace(old, new))) == code_version(defined(SOURCE))


def test_each_edit_gives_another_version():
    edits = [("", ""), ("=1", "=2"), ("=1", "=1.0"), ("=1", "=True"), ("limit", "skip"), ("find", "fetch")]
    edits += [
        ('"d"', '"e"'),
        ("lambda: part", "lambda: -part"),
        ("KeyError", "OSError"),
        (" in {", " not in {"),
    ]
    assert len({code_version(defined(SOURCE.replace(*edit))) for edit in edits}) == len(edits)


def test_it_is_the_same_under_any_hash_seed():
    program = f"{SOURCE}\nfrom asyncguard._functions.code_version import *\nprint(code_version(load), end='')"
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed}
        printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
        assert printed == code_version(defined(SOURCE))


DEFAULTS = """
from datetime import date, timedelta
from decimal import Decimal
from http import HTTPStatus
def load(id={}, *, limit={}): pass
"""


def test_each_edit_of_an_ignored_default_gives_another_version():
    defaults = ["10", "20", "10.0", "'10'", "None", "(1, 2)", "(2, 1)", "frozenset('ab')", "frozenset('ac')"]
    defaults += ["HTTPStatus.OK", "HTTPStatus.GONE", "Decimal(10)", "timedelta(1)", "date(2020, 1, 1)"]
    versions = {code_version(defined(DEFAULTS.format(1, each)), ["limit"]) for each in defaults}
    assert len(versions) == len(defaults)


def test_a_default_counts_neither_in_the_key_nor_without_a_stable_text():
    edits = [(1, "object()"), (2, "object()"), (1, "[id(object())]"), (1, "lambda: 0")]
    loads = [defined(DEFAULTS.format(*edit)) for edit in edits]
    assert len({code_version(load, ["limit"]) for load in loads}) == 1


def test_defaults_are_the_same_in_any_process():
    source = DEFAULTS.format(1, "(frozenset('abcdef'), frozenset([object(), 'a']), HTTPStatus.OK, print)")
    program = (
        f"{source}from asyncguard._functions.code_version import *\nprint(code_version(load, ['limit']))"
    )
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed}
        printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
        assert printed == code_version(defined(source), ["limit"]) + "\n"


@pytest.mark.parametrize("is_batch", [False, True])
async def test_an_edited_default_is_not_served_the_old_value(on_redis, is_batch):
    async def answer(limit):
        async with on_redis() as cache:
            load = defined(f"async def load(id{'s' * is_batch}, limit={limit}):\n    return {{1: limit}}")
            decorator = cache.cached_many if is_batch else cache.cached
            return await decorator(key="top:{id}", ignore="limit", ttl=60)(load)([1] if is_batch else 1)

    assert [await answer(10), await answer(20)] == [{1: 10}, {1: 20}]


def test_it_is_that_of_the_code_under_wrappers():
    load = defined(SOURCE)
    traced = functools.wraps(load)(lambda id: load(id))
    again = functools.wraps(functools.partial(traced))(lambda id: load(id))
    assert {code_version(each) for each in (traced, functools.partial(traced, 1), again)} == {
        code_version(load)
    }


def test_an_object_goes_by_its_call():
    class One:
        def __call__(self):
            return 1

    class Two:
        def __call__(self):
            return 2

    assert code_version(One()) == code_version(One()) != code_version(Two())


def program(cache, name, loads, **options):
    load = defined(f"async def load(id):\n    loads.append({name!r})\n    return {name!r}", loads=loads)
    return cache.cached(key="user:{id}", ttl=60, **options)(load)


@pytest.mark.parametrize("memory_bytes", [0, 1 << 20])
async def test_programs_that_use_one_key_keep_their_own_values_and_one_invalidation_drops_all(
    on_redis, memory_bytes
):
    names, loads = ["shop", "wiki", "blog"], []
    caches = [on_redis(memory_bytes=size, settle=0) for size in (0, 0, memory_bytes)]
    async with caches[0], caches[1], caches[2]:
        functions = [program(*each, loads) for each in zip(caches, names, strict=True)]
        for _ in range(2):
            assert [await get(1) for get in functions] == names
        assert loads == names
        await functions[2].invalidate(1)
        assert [await get(1) for get in functions] == names
        assert loads == names * 2


async def test_a_function_that_is_edited_and_run_again_has_its_own_values(cache):
    async with cache:
        before, after = program(cache, "before", []), program(cache, "after", [])
        for id, order in enumerate(itertools.permutations([(before, "before"), (after, "after")])):
            assert [await get(id) for get, _ in order * 2] == [name for _, name in order * 2]


async def test_a_version_of_the_users_outlasts_an_edit(on_redis):
    async with on_redis() as old, on_redis() as new:
        assert await program(old, "before", [], version=1)(1) == "before"
        assert await program(new, "after", [], version=1)(1) == "before"
        assert (await program(new, "other", []).inspect(2)).version is None


async def test_functions_of_one_cache_that_share_a_template_accept_each_other(cache):
    @cache.cached(key="user:{id}", ttl=60)
    async def one(id: int) -> str:
        return "alone"

    @cache.cached_many(key="user:{id}", ttl=60)
    async def many(ids: list[int]) -> dict[int, str]:
        return dict.fromkeys(ids, "in a batch")

    async def literal():
        return "literal"

    async with cache:
        assert await one(1) == "alone"
        assert await many([1, 3]) == {1: "alone", 3: "in a batch"}
        assert [await one(3), await cache.get_or_load("user:3", literal, ttl=60)] == ["in a batch"] * 2
        assert await cache.get_or_load("user:3", literal, ttl=60, version=2) == "literal"
        assert (await one.inspect(1)).version is None


async def test_unlike_functions_that_want_one_place_aside_do_not_wait_for_each_other():

    cache, is_loading, resume = Cache(), asyncio.Event(), asyncio.Event()

    @cache.cached(key="{kind}:{id}", ttl=60)
    async def slow(kind, id):
        is_loading.set()
        await resume.wait()
        return "slow"

    @cache.cached(key="user:{id}", ttl=60)
    async def quick(id):
        return "quick"

    await quick(1)
    waiting = asyncio.create_task(slow("user", "1"))
    await is_loading.wait()
    assert await quick("1") == "quick"
    resume.set()
    assert await waiting == "slow"
