"""A script's cached functions, sent to joblib's workers."""

import pickle

import pytest

from asyncguard import Cache

PROGRAM = """
import os
from joblib import Parallel, delayed
from asyncguard import Cache

cache = Cache(os.environ["REDIS_URL"], namespace="script", redis_timeout=10, memory_bytes=0)

@cache.cached(ttl=60, key="depth:{n}:{step}")
def depth(n: int, step: int = 1):
    cache.add_tags("all")
    return (depth(n - step)[0] + 1 if n else 0), os.getpid()

@cache.cached_many(ttl=60, key="square:{n}")
def squares(ns: list[int]):
    return {n: (n * n, os.getpid()) for n in ns}

def forget(n):
    return depth.invalidate(n, 1)

def tripler():
    @cache.cached(ttl=60)
    async def triple(n: int):
        return 3 * n
    return lambda n: triple.sync(n)

with Parallel(n_jobs=2, batch_size=1) as parallel:
    here = depth(0)
    there = parallel(delayed(depth)(n) for n in range(4))
    assert [found for found, _ in there] == [0, 1, 2, 3]
    assert [pid == os.getpid() for _, pid in there] == [True, False, False, False]
    assert [depth(n) for n in range(4)] == there
    assert parallel([delayed(squares)([2, 3])]) == [squares([2, 3])]
    assert parallel([delayed(forget)(3)]) == [True]
    assert depth(3) == (3, os.getpid())
    assert parallel(map(delayed(tripler()), range(5))) == [0, 3, 6, 9, 12]
print("done")
"""


def test_workers_share_the_scripts_entries(script, redis):
    assert script(PROGRAM, url=redis.url).stdout == "done\n"


def test_in_its_own_process_a_cache_unpickles_as_itself():
    cache = Cache()
    assert pickle.loads(pickle.dumps(cache)) is cache


def test_a_cache_with_a_filter_says_why_it_cannot_be_sent():
    cache = Cache()
    cache.bloom("ids", capacity=10)
    with pytest.raises(TypeError, match="in a module that the worker imports"):
        pickle.dumps(cache)
