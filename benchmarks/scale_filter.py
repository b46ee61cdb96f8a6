"""Fills a filter from a million ids and from 50 million, and replaces each with a rebuild.

    python -m benchmarks.scale_filter [--ids N]

Exits with 1 if the large fill's time is out of proportion, its peak memory is over three times
the bitmap plus 100 MB, or a Redis command takes over 10 ms. SLOWLOG counts the time for which
the system ran something else, so that is shown beside it where Linux tells.
"""

import argparse
import asyncio
import resource
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from asyncguard import Cache
from tests.support import RedisServer, Worker

BASELINE = 1_000_000
MOST_SLOWDOWN = 1.5  # per id: a large bitmap does not fit the processor's cache
SLOWEST_COMMAND_MS = 10
SAMPLE = 100_000


class Fill(NamedTuple):
    seconds: float
    cpu_seconds: float
    bitmap_mb: float
    peak_mb: float  # of the whole process
    longest_turn_ms: float  # of processor time, in the event loop's thread
    error_rate: float


async def fill(url, count):
    async def every_id():
        for id in range(count):
            yield id

    turns = [0.0]
    async with Cache(url, redis_timeout=5) as cache:
        ids = cache.bloom("ids", capacity=count)
        await ids.rebuild([])  # connects, and leaves a bitmap of full size to replace
        await ids.add(*range(count, count + SAMPLE // 10))
        timing = asyncio.create_task(time_turns(turns))
        started, cpu_started = time.perf_counter(), time.process_time()
        assert await ids.rebuild(every_id())
        seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
        timing.cancel()
        assert all(await ids.contains_many(range(0, count, max(1, count // SAMPLE))))
        passed = sum(await ids.contains_many(range(-SAMPLE, 0)))
        bits = (await ids.info()).bits
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Fill(seconds, cpu_seconds, bits / 8e6, peak / 1e6, turns[0] * 1000, passed / SAMPLE)


async def time_turns(longest):
    while True:
        before = time.thread_time()
        await asyncio.sleep(0.001)
        longest[0] = max(longest[0], time.thread_time() - before)


def measure(count):
    with RedisServer("slowlog-log-slower-than 500", "slowlog-max-len 100000") as redis:
        with Worker(fill, redis.url, count) as worker:
            result = worker.result(within=3600)
        commands = sorted((entry[2] / 1000, name_of(entry[3])) for entry in read_slowlog(redis))
        waited = seconds_runnable(redis.client.info("server")["process_id"])
    over = [f"{name} {ms:.1f} ms" for ms, name in commands if ms > SLOWEST_COMMAND_MS]
    slowest_ms, slowest = commands[-1] if commands else (0.5, "none")
    print(
        f"{count:,} ids: {result.seconds:.1f} s ({result.cpu_seconds:.1f} s of processor time),"
        f" {count / result.seconds:,.0f} ids/s, error rate {result.error_rate:.2%}\n"
        f"  bitmap {result.bitmap_mb:.1f} MB, peak memory {result.peak_mb:.0f} MB,"
        f" longest turn of the event loop {result.longest_turn_ms:.1f} ms\n"
        f"  slowest command {slowest_ms:.1f} ms ({slowest});"
        f" over {SLOWEST_COMMAND_MS} ms: {', '.join(over[-10:]) or 'none'}"
    )
    if waited is not None:
        print(f"  Redis waited {waited * 1000:.0f} ms in all for a processor")
    return result, slowest_ms


def read_slowlog(redis):
    redis.client.set_response_callback("SLOWLOG", lambda reply: reply)
    return redis.client.execute_command("SLOWLOG", "GET", 100_000)


def name_of(command):
    """SLOWLOG cuts a script short, so go by its arguments."""
    if command[0] != b"EVAL":
        return command[0].decode()
    steps = [step for step in ("upload", "install", "renew") if step.encode() in command]
    return steps[0] if steps else {b"1": "probe", b"4": "begin"}.get(command[2], "add")


def seconds_runnable(pid):
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/schedstat").read_text().split()[1]) / 1e9
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ids", type=int, default=50_000_000)
    count = parser.parse_args().ids
    (small, small_ms), (large, large_ms) = measure(BASELINE), measure(count)
    slowdown = (large.cpu_seconds / count) / (small.cpu_seconds / BASELINE)
    most_mb, slowest_ms = 3 * large.bitmap_mb + 100, max(small_ms, large_ms)
    checks = {
        f"processor time per id, against a million: {slowdown:.2f}x": slowdown <= MOST_SLOWDOWN,
        f"peak memory: {large.peak_mb:.0f} MB of {most_mb:.0f}": large.peak_mb < most_mb,
        f"slowest command: {slowest_ms:.1f} ms of {SLOWEST_COMMAND_MS}": slowest_ms <= SLOWEST_COMMAND_MS,
    }
    for check, is_met in checks.items():
        print("met   " if is_met else "MISSED", check)
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
