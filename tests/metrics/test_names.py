"""A scrape that asks for some series by name."""

from importlib.metadata import version

import pytest

PROGRAM = """
import os
if {directory!r}:
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = {directory!r}

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.multiprocess import MultiProcessCollector
from asyncguard import Cache
from asyncguard.prometheus import CacheCollector

cache = Cache()
cache.sync.get_or_load("key", int, ttl=60)
collector = CacheCollector(cache)
for auto_describe in (False, True):
    for reads_files in (False, True) if {directory!r} else (False,):
        registry = CollectorRegistry(auto_describe)
        registry.register(collector)
        if reads_files:
            MultiProcessCollector(registry)
        request = dict(REQUEST_METHOD="GET", PATH_INFO="/", QUERY_STRING="name[]=asyncguard_calls_total")
        [body] = make_wsgi_app(registry)(request, lambda *_: None)
        [series] = [line for line in body.decode().splitlines() if not line.startswith("#")]
        assert series.startswith("asyncguard_calls_total") and series.endswith(" 1.0"), series
        registry.unregister(collector)
        if not reads_files:
            assert make_wsgi_app(registry)(request, lambda *_: None) == [b""]
print("done")
"""


needs_nameless_collectors = pytest.mark.skipif(
    tuple(map(int, version("prometheus-client").split(".")[:2])) < (0, 25),
    reason="before 0.25, prometheus-client cannot pick by name from several workers",
)


@pytest.mark.parametrize("has_workers", [False, pytest.param(True, marks=needs_nameless_collectors)])
def test_it_gets_that_series_once(script, tmp_path, has_workers):
    ended = script(PROGRAM.format(directory=str(tmp_path / "metrics") if has_workers else ""))
    assert ended.stdout == "done\n", ended.stderr
