"""A link as it connects, is replaced and closes, at awkward moments."""

import asyncio
import contextlib
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from asyncguard import Cache
from tests.support import TlsRedisServer, eventually


async def row():
    return "row"


async def test_a_cache_closes_while_a_task_goes_on_reading(redis):
    cache = Cache(redis.url, memory_bytes=0)
    has_read = asyncio.Event()

    async def read_for_ever():
        while await cache.get_or_load("key", row, ttl=60):
            has_read.set()

    async with asyncio.timeout(5), cache:
        reader = asyncio.create_task(read_for_ever())
        await has_read.wait()
    assert reader.cancel()
    await asyncio.wait([reader])


async def test_a_host_name_connects_while_the_loops_executor_is_full(redis):
    loop, release = asyncio.get_running_loop(), threading.Event()
    loop.set_default_executor(ThreadPoolExecutor(1))
    busy = loop.run_in_executor(None, release.wait)
    try:
        async with Cache(f"redis://localhost:{redis.port}") as cache:
            assert await cache.invalidate("key") is True
    finally:
        release.set()
        await busy


async def test_a_name_lookup_slower_than_the_timeout_serves_the_next_probe(redis, monkeypatch):
    resolve = socket.getaddrinfo

    def slowly(host, *args, **kwargs):
        time.sleep(0.3)
        return resolve(redis.host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", slowly)
    async with Cache(f"redis://slow.test:{redis.port}", redis_timeout=0.1) as cache:
        await eventually(lambda: cache.stats().redis == "up")


async def test_a_certificate_is_checked_against_the_name_and_not_its_address(monkeypatch, caplog):
    resolve = socket.getaddrinfo
    with TlsRedisServer() as server:
        monkeypatch.setattr(socket, "getaddrinfo", lambda _, *args, **kw: resolve(server.host, *args, **kw))
        async with Cache(server.url) as cache:
            assert await cache.invalidate("key") is True
        url = server.url.replace(server.host, "impostor.test", 1) + "&ssl_check_hostname=true"
        async with Cache(url) as cache:
            assert await cache.invalidate("key") is False
    assert "impostor.test" in caplog.text and "mismatch" in caplog.text


@pytest.mark.parametrize("turns", range(1, 25))
async def test_one_slow_turn_does_not_lose_the_watchdog(turns):
    async def silent_after_the_handshake(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(9999):
                writer.write(b"+OK\r\n" * data.count(b"CLIENT"))

    async with await asyncio.start_server(silent_after_the_handshake, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        async with Cache(f"redis://127.0.0.1:{port}", redis_timeout=0.05) as cache:
            call = asyncio.create_task(cache.get_or_load("key", row, ttl=60))
            for _ in range(turns):
                await asyncio.sleep(0)
            time.sleep(0.011)  # noqa: ASYNC251 (just over one tick of the watchdog)
            assert await asyncio.wait_for(call, 5) == "row"
        await eventually(lambda: len(asyncio.all_tasks()) == 1)


def test_loops_that_are_closed_with_their_tasks_pending_leave_no_connections(redis):
    script = f"""
import asyncio, asyncguard, redis
cache = asyncguard.Cache({redis.url!r})
admin = redis.Redis(port={redis.port})
before = len(admin.client_list())
for _ in range(20):
    loop = asyncio.new_event_loop()
    assert loop.run_until_complete(cache.invalidate("key"))
    loop.close()
print(len(admin.client_list()) - before)
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert int(printed) <= 2


def test_loops_that_are_closed_before_the_reply_to_a_commit_are_not_kept(redis):
    script = f"""
import asyncio, asyncguard, gc
cache = asyncguard.Cache({redis.url!r}, redis_timeout=20)

@cache.cached(ttl=600)
async def get(id: int):
    loads.append(id)
    return id

loads = []
for id in [*range(10), 0]:
    loop = asyncio.new_event_loop()
    assert loop.run_until_complete(get(id)) == id
    loop.close()
gc.collect()
print(len(loads), sum(isinstance(each, asyncio.BaseEventLoop) for each in gc.get_objects()))
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    loads, loops = map(int, printed.split())
    assert loads == 10
    assert loops <= 2


async def test_a_read_under_way_at_configure_stays_out_of_the_new_memory(redis):
    async def other():
        return "other"

    async with Cache(redis.url, namespace="a") as writer:
        await writer.get_or_load("key", row, ttl=60)
    async with Cache(redis.url, namespace="a") as cache:
        await cache.invalidate("connect")
        reading = asyncio.create_task(cache.get_or_load("key", row, ttl=60))
        await asyncio.sleep(0)
        cache.configure(namespace="b")
        await reading
        assert await cache.get_or_load("key", other, ttl=60) == "other"


async def test_a_restore_does_not_undo_a_refresh(own_redis):
    table = {"row": "old"}
    async with Cache(own_redis.url, memory_bytes=0) as cache:

        @cache.cached(ttl=600)
        async def get():
            return table["row"]

        await get()
        own_redis.save()
        table["row"] = "new"
        await get.refresh()
        own_redis.restart()
        await eventually(lambda: cache.stats().outages and cache.stats().redis == "up", within=10)
        assert await get() == "new"
