"""Prometheus's multiprocess mode, in real processes."""

import os
import signal
import textwrap
from collections import Counter
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import eventually_sync, serve
from tests.support.ports import HOST, reserved_port
from tests.support.waiting import PATIENCE

PRELUDE = """
import asyncio, os, shutil, sys, time
from prometheus_client import REGISTRY, CollectorRegistry, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from asyncguard import Cache
from asyncguard.prometheus import CacheCollector

DIRECTORY = os.environ["PROMETHEUS_MULTIPROC_DIR"]
cache = Cache(namespace="shop")

@cache.cached(ttl=600)
def get(id: int):
    return id

def calls(registry=REGISTRY):
    return [s.value for m in registry.collect() for s in m.samples if s.name == "asyncguard_calls_total"]
"""


@pytest.fixture
def run(script, tmp_path, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path / "not" / "made"))
    return lambda source, **options: script(PRELUDE + textwrap.dedent(source), **options)


def fetch(url):
    with build_opener(ProxyHandler({})).open(url, timeout=PATIENCE) as response:
        return response.read().decode()


def totals(text):
    """By name, and `le`. Fails on a series that is there twice."""
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    assert len({(each.name, *sorted(each.labels.items())) for each in samples}) == len(samples)
    sums = Counter()
    for name, labels, value, *_ in samples:
        sums[name.removeprefix("asyncguard_") + labels.get("le", "")] += value
    return sums


@pytest.mark.parametrize("server", ["uvicorn", "gunicorn"])
def test_any_scrape_gives_the_totals_of_all_workers_as_they_die_and_are_replaced(server, tmp_path):
    calls, seen = Counter(), [0]

    def call_until_served_by(workers):
        eventually_sync(
            lambda: calls.update([fetch(f"{url}/call")]) or len(calls) == workers, within=PATIENCE
        )

    def has_totals(setup, alive):
        found = totals(fetch(f"{url}/metrics/{setup}"))
        assert seen[-1] <= found["calls_total"] <= calls.total()
        seen.append(found["calls_total"])
        expected = {
            "calls_total": calls.total(),
            "hits_total": calls.total() - len(calls),
            "load_seconds_count": len(calls),
            "load_seconds_bucket10.0": len(calls),
            "load_seconds_bucket+Inf": len(calls),
            "memory_entries": alive,
            "loads_limit": 7 * alive,
            "redis_away": 1,
        }
        return {name: found[name] for name in expected} == expected

    def check(alive):
        for setup in ("theirs", "both", "ours"):
            eventually_sync(lambda setup=setup: has_totals(setup, alive), within=PATIENCE)

    with reserved_port() as nobody:
        env = {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path), "REDIS_URL": f"redis://{HOST}:{nobody}"}
        with serve("tests.metrics.app:app", server=server, env=env, workers=2) as url:
            call_until_served_by(2)
            check(alive=2)
            os.kill(int(next(iter(calls))), signal.SIGKILL)
            eventually_sync(lambda: not _is_running(int(next(iter(calls)))), within=PATIENCE)
            check(alive=1)
            call_until_served_by(3)
            check(alive=2)
            assert totals(fetch(f"{url}/metrics/both"))["own_requests_total"] == calls.total()


def _is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_a_fork_does_not_count_its_parents_calls_again(run):
    result = run("""
        REGISTRY.register(CacheCollector(cache))
        get(1), get(1), get(1)
        print(calls(), flush=True)
        if not os.fork():
            get(1), get(1)
            sys.exit()
        os.wait()
        print(calls(), REGISTRY.get_sample_value("asyncguard_memory_entries", {"cache": "shop"}))
    """)
    assert result.stdout == "[3.0]\n[5.0] 1.0\n"


def test_the_last_counts_are_written_as_the_cache_closes(run):
    run("""
        async def main():
            async with cache:
                await cache.get_or_load("a", lambda: 1, ttl=60)
            os._exit(0)

        CacheCollector(cache)
        asyncio.run(main())
    """)
    assert run("print(sum(calls(MultiProcessCollector(None))))").stdout == "1.0\n"


def test_the_totals_of_one_process_are_what_it_gives_without_the_mode(run):
    result = run("""
        shared = CacheCollector(cache, other := Cache(namespace="shop"))
        del os.environ["PROMETHEUS_MULTIPROC_DIR"]
        slow = cache.cached(key="slow:{pause}", ttl=60)(lambda pause: time.sleep(pause))
        slow(0), slow(0.002), slow(0.003), slow(0.03)
        get(1), get(1), get.invalidate(1)

        def read(collector):
            samples = [s for family in collector.collect() for s in family.samples]
            return {(s.name, *sorted(s.labels.items())): s.value for s in samples}

        assert read(shared) == read(CacheCollector(cache, other))
        print(len(read(shared)))
    """)
    assert int(result.stdout) > 60


@pytest.mark.parametrize("order", ["", "reversed"])
def test_it_shares_the_default_registry_with_a_multiprocess_collector(run, order):
    result = run(f"""
        ours = CacheCollector(cache)
        get(1)
        list(ours.collect())
        for collector in {order}([ours, MultiProcessCollector(None)]):
            REGISTRY.register(collector)
        alone = CollectorRegistry()
        alone.register(ours)
        print(calls(), calls(alone))
    """)
    assert result.stdout == "[1.0] [1.0]\n"


def test_a_total_survives_the_emptying_of_the_directory(run):
    result = run("""
        REGISTRY.register(CacheCollector(cache))
        get(1), get(2)
        print(calls())
        get(3)
        for name in os.listdir(DIRECTORY):
            os.remove(os.path.join(DIRECTORY, name))
        print(calls())
    """)
    assert result.stdout == "[2.0]\n[3.0]\n"


def test_the_namespace_from_before_configure_leaves_no_series(run):
    result = run("""
        REGISTRY.register(CacheCollector(cache))
        get(1)
        calls()
        cache.configure(namespace="later")
        get(1)
        print(calls(), calls(MultiProcessCollector(None)))
    """)
    assert result.stdout == "[2.0] [2.0]\n"


def test_a_directory_that_has_gone_is_logged_once_and_fails_no_scrape(run):
    result = run("""
        REGISTRY.register(CacheCollector(cache))
        shutil.rmtree(DIRECTORY)
        get(1)
        print([calls() for _ in range(4)])
        os.mkdir(DIRECTORY)
        print(calls())
    """)
    assert result.stdout == "[[], [], [], []]\n[1.0]\n"
    assert result.stderr.count("Metrics cannot be written") == 1


def test_a_file_in_place_of_the_directory_is_refused(run):
    result = run('os.environ["PROMETHEUS_MULTIPROC_DIR"] = __file__; CacheCollector(cache)', status=1)
    assert "ValueError: PROMETHEUS_MULTIPROC_DIR must be a writable directory" in result.stderr
