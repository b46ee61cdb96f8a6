"""`Cache()` with no Redis, in a server with several workers."""

import os
import signal
import time
from contextlib import contextmanager

import httpx
import pytest

from asyncguard import Cache
from tests.support.asgi_server import serve

MEMORY_TTL = 0.2
WRITE_AND_READ = """
    import multiprocessing, os, time
    from asyncguard import Cache

    def work(is_writer, turn):
        {setup}
        cache, rows = Cache(memory_ttl=0.05), {{1: "old"}}
        ids = cache.bloom("ids", capacity=100, source=lambda: list(rows))
        row = cache.cached(key="row:{{id}}", ttl=3600, bloom=ids)(lambda id: rows.get(id))
        ids.sync.rebuild()
        row(1)
        rows.update({{1: "new", 2: "added"}})
        turn.wait()
        if is_writer:
            {write}
        turn.wait()
        if not is_writer:
            row.invalidate(9)
            time.sleep(0.06)
            print(row(2), row(1))

    if __name__ == "__main__":
        context = multiprocessing.get_context("fork")
        turn = context.Barrier(2)
        workers = [context.Process(target=work, args=(each, turn)) for each in (True, False)]
        [each.start() for each in workers], [each.join() for each in workers]
    """


@contextmanager
def frozen(pid):
    """So that the other worker takes the connection."""
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize("server", ["uvicorn", "gunicorn"])
def test_the_other_worker_is_stale_for_at_most_memory_ttl(server, tmp_path):
    (row := tmp_path / "row").write_text("old")
    env = {"ROW": str(row), "TMPDIR": str(tmp_path)}
    with serve("tests.support.lone_app:app", server=server, env=env, workers=2) as url:

        def ask(method, without):
            with frozen(without):
                return httpx.request(method, url, timeout=20).json()["row"]

        one = httpx.get(url, timeout=20).json()["pid"]
        with frozen(one):
            other = httpx.get(url, timeout=20).json()["pid"]
        row.write_text("new")
        time.sleep(MEMORY_TTL)
        assert (ask("GET", one), ask("GET", other)) == ("old", "old")  # Nobody has invalidated.
        assert ask("POST", other) == "new"
        time.sleep(MEMORY_TTL)
        assert ask("GET", one) == "new"
        row.write_text("newer")
        assert ask("GET", other) == "new"  # Its own write cost it nothing else.
    assert (tmp_path / "log").read_text().count("Give the cache a Redis URL") == 1


@pytest.mark.parametrize(
    ("setup", "write", "read"),
    [
        ("pass", "pass", "None old"),
        ("pass", "row.refresh(1)", "added new"),
        ("pass", "cache.sync.set('row:1', 'new', ttl=60)", "added new"),
        ("pass", "ids.sync.add(2)", "added new"),
        ("os.environ['PYTEST_XDIST_WORKER'] = f'gw{is_writer}'", "cache.sync.clear()", "None old"),
        ("import pathlib; pathlib.Path.mkdir = lambda *_: open('/', 'w')", "pass", "added new"),
    ],
    ids=["no write", "refresh", "set", "filter", "xdist", "no writable folder"],
)
def test_what_counts_as_a_write(script, setup, write, read):
    assert script(WRITE_AND_READ.format(setup=setup, write=write)).stdout.strip() == read


@pytest.mark.parametrize("kind", ["link", "open to all"])
def test_a_folder_that_is_not_private_is_left_alone(script, tmp_path, monkeypatch, kind):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    folder = tmp_path / f"asyncguard-{os.geteuid()}"
    if kind == "link":
        (tmp_path / "target").mkdir(0o700)
        folder.symlink_to(tmp_path / "target")
    else:
        folder.mkdir()
        folder.chmod(0o777)
    script("from asyncguard import Cache; assert Cache().sync.clear()")
    assert list(folder.iterdir()) == []


def test_the_caches_of_one_process_are_no_siblings():
    cache, other = Cache(memory_ttl=0), Cache()
    assert cache.sync.get_or_load("k", lambda: "old", ttl=60) == "old"
    other.sync.clear()
    time.sleep(0.06)
    assert cache.sync.get_or_load("k", lambda: "new", ttl=60) == "old"
