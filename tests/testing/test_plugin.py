import subprocess
import sys

import httpx
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from asyncguard import Cache, CacheMiddleware, Rule
from asyncguard.testing import isolated

SUITE = """
import asyncio, time, pytest
from asyncguard import Cache

cache = Cache(URL, memory_bytes=0, redis_timeout=10)
rows = {}
ids = cache.bloom("ids", capacity=10, source=lambda: list(rows))

@cache.cached(key="user:{id}", ttl=60)
def get(id: int):
    return rows[id]

@pytest.fixture(scope="module")
def started():
    cache.configure(URL)
    cache.sync.get_or_load("start", str, ttl=60)
    yield
    cache.sync.invalidate("stop")

@pytest.mark.parametrize("name", ["ann", "bob"])
def test_sync(started, empty_caches, name):
    rows[1] = name
    assert get(1) == name
    rows[1] = "changed"
    assert get(1) == name
    assert cache.stats().loaders["test_app.get"].loads == 1
    while not ids.sync.info().whole:
        time.sleep(0.01)

@pytest.mark.asyncio
@pytest.mark.parametrize("name", ["ann", "bob"])
async def test_async(empty_caches, name):
    cache.configure(URL)
    for each in (cache, Cache(URL)):
        async with each:
            assert await each.get_or_load("k", lambda: name, ttl=60) == name
            assert await each.get_or_load("k", lambda: "changed", ttl=60) == name

def test_off(no_caching, empty_caches):
    for rows[1] in "ab":
        assert get(1) == rows[1]

@cache.cached(key="guarded:{id}", ttl=60, bloom=ids)
def guarded(id: int):
    return rows.get(id)

def test_a_row_that_no_filter_has_heard_of(no_filters):
    ids.sync.rebuild()
    rows[77] = "by SQL"
    assert guarded(77) == rows.pop(77) == guarded(77)

def test_filters_are_back(empty_caches):
    ids.sync.rebuild()
    rows[78] = "by SQL"
    assert guarded(78) is None

def test_afterwards_with_neither():
    assert cache.stats().redis == "unused"
"""


def test_the_fixtures_keep_a_suite_apart_and_off_redis(tmp_path, redis):
    # The module's fixture ends after the last test, which must thus be an isolated one.
    suite = f"URL = {redis.url!r}\n{SUITE}\ndef test_last(empty_caches): pass\n"
    (tmp_path / "test_app.py").write_text(suite)
    (tmp_path / "pytest.ini").write_text("[pytest]\nasyncio_default_fixture_loop_scope = function\n")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True, timeout=100
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "9 passed" in result.stdout
    assert not redis.commands()


def test_isolated_gives_the_cache_its_own_settings_back(on_redis):
    cache, row = on_redis(), "real"
    get = cache.cached(key="k", ttl=60)(lambda: row)
    assert get() == "real"
    with isolated():
        row = "mocked"
        assert get() == "mocked"
        with isolated(enabled=False):
            row = "direct"
            assert get() == "direct"
        assert cache.stats().redis == "none"
    assert get() == "real"


def test_a_cache_that_the_app_has_disabled_stays_disabled():
    cache = Cache(enabled=False)
    with isolated():
        assert [cache.sync.get_or_load("k", lambda n=n: n, ttl=60) for n in (1, 2)] == [1, 2]


async def test_with_filters_off_a_page_and_a_batch_find_every_row_and_are_still_cached(caplog):
    cache, rows = Cache(), {}
    ids = cache.bloom("ids", capacity=10, source=lambda: list(rows))
    get = cache.cached_many(key="row:{id}", ttl=60, bloom=ids)(lambda wanted: dict(rows))
    page = Route("/{id:int}", lambda request: PlainTextResponse(rows[1]))
    app = CacheMiddleware(Starlette(routes=[page]), cache, [Rule("/{id:int}", ttl=60, bloom=ids)])
    with isolated(filters=False):
        async with cache, httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            await ids.rebuild()
            for rows[1] in ("first", "second"):
                assert (await client.get("http://shop.test/1")).text == "first"
                assert get([1]) == {1: "first"}
            assert await ids.contains(2)
            assert (await ids.info()).reason == "switched off for this test"
    assert not caplog.records
