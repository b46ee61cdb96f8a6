import compileall
import contextvars
import gc
import os
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from asyncguard import Cache
from asyncguard._sync.portal import LOADERS, PORTAL
from tests.support import RedisCluster, RedisServer, SentinelSet
from tests.support.clock import SkippingClock

settings.register_profile(
    "quick",
    max_examples=50,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_configure(config):
    """Hundreds of processes import these. Under PYTHONDONTWRITEBYTECODE, each would compile them again."""
    if not hasattr(config, "workerinput"):
        for folder in ("asyncguard", "examples", "tests"):
            compileall.compile_dir(Path(__file__).parents[1] / folder, quiet=2)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The modules and tests stay to the end. A collector that went over them would stall a test for long."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.set_threshold(10_000)
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """What a test leaves to the collector must not end, and be logged, in the middle of another."""
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()  # so that the next collection goes over the next test's objects only


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """A variable that a plain test left set in the main thread would join the keys of later tests' pages."""
    test = pyfuncitem.obj
    pyfuncitem.obj = partial(contextvars.copy_context().run, test)
    try:
        return (yield)
    finally:
        pyfuncitem.obj = test


@pytest.fixture(scope="session")
def _shared_redis():
    with RedisServer() as server:
        yield server


@pytest.fixture
def redis(_shared_redis):
    """An empty server that other tests use too, so it must not be broken."""
    _shared_redis.flush()
    return _shared_redis


@pytest.fixture
def own_redis():
    """A fresh server that the test may break."""
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def _shared_cluster():
    with RedisCluster() as servers:
        yield servers


@pytest.fixture
def cluster(_shared_cluster):
    """An empty cluster that other tests use too. Its slots may be moved, but its nodes not broken."""
    _shared_cluster.flush()
    return _shared_cluster


@pytest.fixture
def sentinel():
    """A fresh Sentinel set that the test may break."""
    with SentinelSet() as servers:
        yield servers


@pytest.fixture(autouse=True)
def _close_portals_links():
    """Or they would go on probing servers that have ended, and log it in later tests."""
    yield
    LOADERS.end_tasks()
    PORTAL.end_tasks()


@pytest.fixture
def clock(monkeypatch):
    return SkippingClock(monkeypatch)


@pytest.fixture
def on_redis(redis):
    """Makes caches that a busy machine cannot make give up on Redis."""
    return lambda **options: Cache(redis.url, **{"redis_timeout": 10, **options})


@pytest.fixture(params=["memory", "redis"])
def new_cache(request, on_redis):
    return on_redis if request.param == "redis" else Cache


@pytest.fixture
def cache(new_cache):
    """A cache that is not open yet. Folders that need an open one define their own."""
    return new_cache()


@pytest.fixture
def script(tmp_path):
    """Runs source in a new interpreter that shows every warning."""

    def run(source, *, url="", status=0):
        path = tmp_path / "script.py"
        path.write_text(textwrap.dedent(source))
        result = subprocess.run(
            [sys.executable, "-W", "always", path],
            env={**os.environ, "REDIS_URL": url},
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert result.returncode == status, result.stderr
        return result

    return run
