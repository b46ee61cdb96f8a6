"""Forks, and the end of a script."""

import textwrap

import pytest

from tests.support.ports import reserved_port

START = """
import asyncio, atexit, multiprocessing, os, sys, threading
from asyncguard import Cache

cache = Cache(os.environ["REDIS_URL"], redis_timeout=10)

@cache.cached(key="user:{id}", ttl=60)
def get(id: int):
    return os.getpid()

@cache.cached(key="async:{id}", ttl=60)
async def fetch(id: int):
    return os.getpid()
"""

ENDINGS = {
    "blocking": "get.invalidate(42)",
    "async": "asyncio.run(cache.invalidate('user:42'))",
    "in atexit": "atexit.register(get.invalidate, 42)",
    "in a thread that outlives main": """
        threading.Thread(target=lambda: (threading.main_thread().join(), get.invalidate(42))).start()
    """,
    "in a forked worker": """
        worker = multiprocessing.get_context("fork").Process(target=get.invalidate, args=(42,))
        worker.start()
        worker.join()
    """,
}


def by_name(url):
    """A name needs resolving, for which asyncio uses a thread pool that ends early."""
    return url.replace("127.0.0.1", "localhost")


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_script_that_invalidates_and_exits_delivers(script, redis, ending):
    redis.client.set("asyncguard:user:42", "old")
    result = script(START + textwrap.dedent(ENDINGS[ending]), url=by_name(redis.url))
    assert result.stderr == ""
    assert not redis.client.exists("asyncguard:user:42")


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_script_that_cannot_deliver_names_what_is_lost(script, ending):
    with reserved_port() as port:
        result = script(START + textwrap.dedent(ENDINGS[ending]), url=f"redis://127.0.0.1:{port}")
    away, lost = result.stderr.splitlines()
    assert "is away" in away
    assert "has not received 1 invalidation(s): key 'user:42'" in lost


def test_so_does_a_script_that_leaves_its_event_loop_open(script):
    ending = "asyncio.new_event_loop().run_until_complete(cache.invalidate('user:42'))"
    with reserved_port() as port:
        result = script(START + ending, url=f"redis://127.0.0.1:{port}")
    assert result.stderr.count("has not received 1 invalidation(s): key 'user:42'") == 1


def test_a_queued_invalidation_is_delivered_at_exit_if_redis_is_back(script, own_redis):
    own_redis.client.set("asyncguard:user:42", "old")
    own_redis.make_read_only()
    ending = """
        import redis
        assert get.invalidate(42) is False
        with redis.Redis.from_url(os.environ["REDIS_URL"]) as admin:
            admin.replicaof("NO", "ONE")
    """
    result = script(START + textwrap.dedent(ending), url=by_name(own_redis.url))
    assert "has not received" not in result.stderr
    assert not own_redis.client.exists("asyncguard:user:42")


def test_parent_and_child_of_a_fork_both_go_on_with_no_warning(script, redis):
    ending = """
        parent = os.getpid()
        assert get(1) == fetch.sync(1) == asyncio.run(fetch(2)) == parent
        if not (child := os.fork()):
            assert get(1) == fetch.sync(1) == asyncio.run(fetch(2)) == parent
            assert get(3) == fetch.sync(3) == os.getpid()
            assert cache.stats().loaders["__main__.get"].loads == 1
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        assert get(3) == fetch.sync(3) == child
        assert get(4) == fetch.sync(4) == parent
        assert cache.stats().outages == 0
    """
    assert script(START + textwrap.dedent(ending), url=redis.url).stderr == ""


def test_importing_starts_no_thread_and_loads_nothing_optional(script):
    source = """
        import sys, threading, asyncguard
        asyncguard.Cache("redis://127.0.0.1").bloom("ids", capacity=10)
        assert threading.active_count() == 1
        optional = {"numpy", "starlette", "typer", "pytest", "pydantic", "prometheus_client"}
        assert not optional & sys.modules.keys(), optional & sys.modules.keys()
    """
    script(source)


@pytest.mark.parametrize(
    ("package", "use", "extra"),
    [
        ("typer", "import runpy; runpy.run_module('asyncguard', run_name='__main__')", "cli"),
        ("prometheus_client", "import asyncguard.prometheus", "prometheus"),
        ("opentelemetry", "import asyncguard.opentelemetry", "opentelemetry"),
    ],
)
def test_a_missing_extra_is_named(script, package, use, extra):
    lines = script(f"import sys; sys.modules[{package!r}] = None; {use}", status=1).stderr.splitlines()
    assert f"pip install 'asyncguard[{extra}]'" in lines[-1]
    assert extra != "cli" or len(lines) == 1


def test_a_child_nests_loads_though_a_thread_was_noting_a_dependency_at_the_fork(script, redis):
    ending = """
        import signal
        from asyncguard._core.context.nesting import enclosing_dependencies

        @cache.cached(ttl=60)
        def reads_a_table():
            enclosing_dependencies().depend_on(tags_that_take_long())

        def tags_that_take_long():
            is_noting.set()
            has_forked.wait()
            yield "$users"

        @cache.cached(ttl=60)
        def in_the_child():
            enclosing_dependencies().depend_on(["$users"])
            return get(1)

        is_noting, has_forked = threading.Event(), threading.Event()
        threading.Thread(target=reads_a_table).start()
        is_noting.wait()
        if not (child := os.fork()):
            signal.alarm(10)
            os._exit(in_the_child() != os.getpid())
        has_forked.set()
        print(os.waitpid(child, 0)[1])
    """
    assert script(START + textwrap.dedent(ending), url=redis.url).stdout.split() == ["0"]
