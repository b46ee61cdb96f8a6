"""The lock across real processes. In one process, single-flight would hide a broken lock."""

import asyncio
import os
import time

import pytest

from asyncguard import Cache
from tests.support import Barrier, Event, Worker, eventually_sync, fleet


def note_load(log):
    with log.open("a") as file:
        print(os.getpid(), time.time(), file=file)


def loads_in(log):
    return [(int(pid), float(when)) for pid, when in map(str.split, log.read_text().splitlines())]


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "loads"
    path.touch()
    return path


async def stampede(url, log, callers, duration, *, fails=False, blocks=False, barriers=(), **options):
    async def load():
        note_load(log)
        time.sleep(duration) if blocks else await asyncio.sleep(duration)  # noqa: ASYNC251
        if fails:
            raise LookupError(os.getpid())
        return os.getpid()

    async with Cache(url) as cache:
        if barriers:
            await cache.invalidate("connect")
        for barrier in barriers:
            await barrier.wait()
        calls = [cache.get_or_load("hot", load, ttl=60, **options) for _ in range(callers)]
        return await asyncio.gather(*calls, return_exceptions=fails)


def test_four_processes_of_250_callers_cause_one_load(redis, log):
    with fleet(4, stampede, redis.url, log, 250, 0.3) as workers:
        results = workers.results()
    ((loader, _),) = loads_in(log)
    assert results == [[loader] * 250] * 4


def test_waiting_through_a_slow_load_takes_tens_of_commands(redis, log):
    connected, go = Barrier(5), Event()
    with fleet(4, stampede, redis.url, log, 100, 2, barriers=(connected, go)) as workers:
        connected.wait_sync()
        redis.reset_commands()
        go.set()
        workers.results()
    assert len(loads_in(log)) == 1
    assert redis.commands().total() < 100, redis.commands()


def test_a_load_three_times_as_long_as_lock_ttl_is_the_only_one(redis, log):
    with fleet(3, stampede, redis.url, log, 10, 3, lock_ttl=1) as workers:
        results = workers.results()
    ((loader, _),) = loads_in(log)
    assert results == [[loader] * 10] * 3


def test_exactly_one_process_takes_over_from_a_killed_holder(redis, log):
    with Worker(stampede, redis.url, log, 1, 60, lock_ttl=1) as holder:
        eventually_sync(lambda: loads_in(log))
        with fleet(3, stampede, redis.url, log, 10, 0.2, lock_ttl=1) as waiters:
            lock = "asyncguard:lock:{asyncguard:hot}"
            eventually_sync(lambda: redis.client.get(lock).endswith(b"+"))
            holder.kill()
            killed_at = time.time()
            results = waiters.results()
    _, (successor, began_at) = loads_in(log)
    assert results == [[successor] * 10] * 3
    assert 0 < began_at - killed_at < 1 + 1


def test_a_failing_loader_is_tried_at_most_once_per_process(redis, log):
    with fleet(4, stampede, redis.url, log, 50, 0.2, fails=True) as workers:
        for worker, errors in zip(workers, workers.results(), strict=True):
            assert [repr(error) for error in errors] == [repr(LookupError(worker.pid))] * 50
        assert sorted(pid for pid, _ in loads_in(log)) == sorted(worker.pid for worker in workers)


def test_a_loader_that_blocks_its_loop_past_lock_ttl_is_still_stored(redis, log):
    for _ in range(2):
        with Worker(stampede, redis.url, log, 1, 0.7, blocks=True, lock_ttl=0.2) as worker:
            worker.result()
    assert len(loads_in(log)) == 1


async def load_until(url, began, may_end, fails):
    async def load():
        began.set()
        await may_end.wait()
        if fails:
            raise LookupError
        return "row"

    async with Cache(url) as cache:
        return await asyncio.gather(
            cache.get_or_load("hot", load, ttl=60, lock_ttl=0.3), return_exceptions=True
        )


@pytest.mark.parametrize("fails", [False, True])
def test_only_its_owner_renews_or_releases_a_lock(redis, fails):
    began, may_end = Event(), Event()
    lock, stranger = "asyncguard:lock:{asyncguard:hot}", b"0123456789abcdef@elsewhere:1"
    with Worker(load_until, redis.url, began, may_end, fails) as worker:
        began.wait_sync()
        redis.client.set(lock, stranger, ex=600)
        redis.reset_commands()
        eventually_sync(lambda: redis.commands()["eval"] >= 4)  # it has tried to renew
        may_end.set()
        worker.result()
    assert redis.client.get(lock) == stranger
    assert redis.client.ttl(lock) > 500


async def test_hits_never_touch_the_lock(redis):
    async def load():
        return "row"

    async with Cache(redis.url, memory_bytes=0) as cache:
        for _ in ("miss", "hit"):
            await cache.get_or_load("hot", load, ttl=60)
        redis.reset_commands()
        await asyncio.gather(*[cache.get_or_load("hot", load, ttl=60) for _ in range(100)])
        commands = redis.commands()
    del commands["ping"]
    assert commands == {"mget": 2}  # the first caller leaves at once, and the other 99 together
