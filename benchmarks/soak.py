"""Ten minutes of calls on ever new keys while Redis fails again and again. Nothing may grow.

Run as `python -m benchmarks.soak`. After each fault it lets the calls end and takes a reading. Exits
with 1 if a call raised or hung, or if the last third of the readings is above the middle third. The
first third is for what is bounded to fill up, so a shorter run may report growth that would end.
"""

import argparse
import asyncio
import gc
import itertools
import logging
import os
import random
import resource
import statistics
import sys
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from asyncguard import Cache
from tests.support import RedisServer, eventually
from tests.support.waiting import PATIENCE

CALLERS = 32
CALLS_PER_ROUND = 8000  # at most, so that a faster machine fills Redis no faster
ROUND_SECONDS = 5
HOT = 200
OWNERS = 500
FAULTS = {
    "cut": (RedisServer.cut_connections, None),
    "frozen": (RedisServer.freeze, RedisServer.thaw),
    "full": (RedisServer.fill, RedisServer.unfill),
    "read-only": (RedisServer.make_read_only, RedisServer.make_writable),
    "no scripts": (lambda server: server.client.script_flush(), None),
    # From a snapshot of that moment: an empty server would hide keys that pile up.
    "killed": (lambda server: (server.save(), server.kill()), RedisServer.start),
}


class Reading(NamedTuple):
    tasks: int
    descriptors: int
    connections: int
    megabytes: int
    objects: int
    bookkeeping_keys: int
    immortal_keys: int


# How far above the middle third the last may be: a factor, and then an amount.
LEEWAY = {"megabytes": (1.05, 2), "objects": (1.02, 0), "bookkeeping_keys": (1.05, 50)}


class Row(NamedTuple):
    id: int
    owner: int
    text: str


class LoadFailed(Exception):
    pass


class Traffic:
    def __init__(self, cache):
        self._cache = cache
        self._random = random.Random(1)
        self._new_ids = itertools.count(HOT)
        ids = cache.bloom("ids", capacity=10_000, source=lambda: range(HOT), rebuild_every=30)

        @cache.cached(ttl=2, key="row:{id}", tags="owner:{result.owner}", stale_while_revalidate=1)
        async def row(id: int) -> Row:
            return await self._load(id)

        @cache.cached(ttl=2, key="guarded:{id}", bloom=ids)
        async def guarded(id: int) -> Row | None:
            return await self._load(id) if id < HOT else None

        @cache.cached_many(ttl=2, key="batched:{id}")
        async def batched(ids: list[int]) -> dict[int, Row]:
            return {id: Row(id, 0, "") for id in ids}

        self._row, self._guarded, self._batched = row, guarded, batched
        row.keep_warm(0, every=1)

    async def run(self, seconds):
        async def caller():
            while monotonic() < until:
                pace = asyncio.sleep(CALLERS * ROUND_SECONDS / CALLS_PER_ROUND)
                with suppress(LoadFailed):
                    await asyncio.gather(pace, self._call())

        until = monotonic() + seconds
        await asyncio.gather(*(caller() for _ in range(CALLERS)))

    async def _load(self, id):
        await asyncio.sleep(self._random.random() / 200)
        if self._random.random() < 0.01:
            raise LoadFailed
        return Row(id, id % OWNERS, "x" * 200)

    async def _call(self):
        chance = self._random.random()
        id = self._random.randrange(HOT) if self._random.random() < 0.5 else next(self._new_ids)
        if chance < 0.2:
            await self._row.invalidate(id)
        elif chance < 0.22:
            await self._cache.invalidate_tags(f"owner:{id % OWNERS}")
        elif chance < 0.24:
            await self._row.refresh(id)
        elif chance < 0.3:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._row(id), 0.002)
        elif chance < 0.35:
            await self._batched([id, id + 1, id + 2])
        elif chance < 0.5:
            await self._guarded(id)
        else:
            assert (await self._row(id)).id == id


def take_reading(server):
    gc.collect()
    keyspace = server.client.info("keyspace").get("db0", {"keys": 0, "expires": 0})
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Reading(
        tasks=len(asyncio.all_tasks()),
        descriptors=len(os.listdir("/dev/fd")),
        connections=server.client.info("clients")["connected_clients"],
        megabytes=peak >> (20 if sys.platform == "darwin" else 10),
        objects=sys.getallocatedblocks(),
        bookkeeping_keys=len(server.client.keys("*{*")),  # An entry's key has no braces.
        immortal_keys=keyspace["keys"] - keyspace["expires"],
    )


async def suffer(server, fault):
    begin, end = FAULTS[fault]
    await asyncio.sleep(0.5)
    begin(server)
    await asyncio.sleep(1)
    if end:
        end(server)


async def soak(server, seconds):
    readings, started = [], monotonic()
    print(f"{'second':>6} {'fault':>10}", *Reading._fields)
    async with Cache(server.url, memory_bytes=4 << 20, settle=1) as cache:
        traffic = Traffic(cache)
        for fault in itertools.cycle(FAULTS):
            if monotonic() - started >= seconds and len(readings) >= 3:
                break
            async with asyncio.timeout(PATIENCE):
                await asyncio.gather(traffic.run(ROUND_SECONDS), suffer(server, fault))
            await eventually(
                lambda: cache.stats().redis == "up" and not cache.stats().queued, within=PATIENCE
            )
            await asyncio.sleep(0.1)  # for the reloads in the background
            readings.append(take_reading(server))
            cells = (f"{value:>{len(name)}}" for name, value in readings[-1]._asdict().items())
            print(f"{monotonic() - started:6.0f} {fault:>10}", *cells, flush=True)
    return readings


def growth(readings):
    third = len(readings) // 3
    for name, values in zip(Reading._fields, zip(*readings, strict=True), strict=True):
        # What is bounded rises and falls, so the usual of the last third faces the peak of the middle one.
        middle, last = max(values[-2 * third : -third]), statistics.median_low(values[-third:])
        factor, amount = LEEWAY.get(name, (1, 0))
        if last > middle * factor + amount:
            yield f"{name} grew from {middle:,} to {last:,}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    seconds = parser.parse_args().seconds
    logging.disable(logging.ERROR)  # Redis and the loaders fail on purpose.
    with RedisServer() as server:
        grown = list(growth(asyncio.run(soak(server, seconds))))
    print(*grown or ["nothing grew"], sep="\n")
    return int(bool(grown))


if __name__ == "__main__":
    sys.exit(main())
