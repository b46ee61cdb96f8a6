"""Runs one row: each set-up has a process and a Redis of its own, and they take turns."""

import asyncio
import cProfile
import pstats
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import uvloop

from benchmarks.adapters import SETUPS, open_adapter
from benchmarks.distance import delay_for, round_trip
from benchmarks.remote import Remote
from benchmarks.results import OURS, NotOffered, Race, Role, interleave
from benchmarks.setups import Setup, Tier, check_tier, keys_read, select, with_other_checkout
from tests.support import Proxy, RedisCluster, RedisServer

from .workloads import BatchHits, Hits, Workload


@dataclass(frozen=True)
class SpeedRow:
    name: str
    title: str
    workload: Workload
    tier: Tier
    limit: Setup | None = None
    unit: str = "calls/s"
    peer_tiers: tuple[Tier, ...] = ()
    with_defaults: bool = False
    cluster: bool = False
    round_trip: float = 0
    default_loop: bool = False

    def run(self, effort):
        setups = list(self._setups(effort))
        measured = self._measure_round_trip() if self.round_trip else None
        with ExitStack() as cleanup:
            cleanups = [cleanup.enter_context(ExitStack()) for _ in setups]
            with ThreadPoolExecutor(2) as pool:  # Starting takes as long as the rounds, and is not timed.
                entrants = list(filter(None, pool.map(partial(self._enter, effort), setups, cleanups)))
            interleave(entrants, effort.rounds)
        return Race(self.name, self.title, self.unit, [rate for rate, _ in entrants], measured)

    def profile(self):
        """Run asyncguard alone, in this process, and print where its time goes."""

        async def main(url):
            timer = _Timer(self.workload)
            await timer.start(select(SETUPS, self.tier, peers=False)[0], url, seconds=1)
            with cProfile.Profile() as profile:
                await timer.time()
            pstats.Stats(profile).strip_dirs().sort_stats("tottime").print_stats(35)

        with ExitStack() as cleanup:
            _, url = self._start_redis(cleanup)
            self._run_loop(main(url))

    @property
    def _run_loop(self):
        return asyncio.run if self.default_loop else uvloop.run

    def _setups(self, effort):
        yield from with_other_checkout(select(SETUPS, self.tier, peers=False), effort)
        if self.limit:
            yield self.limit
        for setup in select(SETUPS, *self.peer_tiers or [self.tier], peers=effort.peers):
            if setup.role is Role.PEER or (setup.at_defaults and self.with_defaults):
                yield setup

    def _enter(self, effort, setup, cleanup):
        """Give the set-up's rate and what measures a round of it, or None if it lacks the feature."""
        is_ambiguous = len(self.peer_tiers) > 1 and setup.library != OURS
        rate = setup.new_rate(f"{setup.label}, {setup.tier.name.lower()}" if is_ambiguous else None)
        redis, url = self._start_redis(cleanup)
        timer = cleanup.enter_context(Remote(_Timer(self.workload), deadline=120, run_loop=self._run_loop))
        try:
            with rate.noting_failure():
                timer.ask("start", setup, url, effort.seconds)
        except NotOffered:
            return None
        only_hits = isinstance(self.workload, Hits | BatchHits)
        return rate, partial(_measure, timer, redis, setup.tier if only_hits else None)

    def _start_redis(self, cleanup):
        redis = cleanup.enter_context(RedisCluster() if self.cluster else RedisServer())
        if not self.round_trip:
            return redis, redis.url
        return redis, cleanup.enter_context(Proxy(redis.port, delay=delay_for(self.round_trip))).url

    def _measure_round_trip(self):
        with RedisServer() as redis, Proxy(redis.port, delay=delay_for(self.round_trip)) as proxy:
            return round(round_trip(proxy.port) * 1e6)


def _measure(timer, redis, tier_of_hits):
    timer.ask("warm")
    reads_before = keys_read(redis)
    units, seconds = timer.ask("time")
    check_tier(tier_of_hits, hits=units, reads=keys_read(redis) - reads_before)
    return units / seconds


class _Timer:
    def __init__(self, workload):
        self._workload = workload

    async def start(self, setup, url, seconds):
        """Also finds how many calls each caller makes in about `seconds`."""
        adapter = await open_adapter(setup, url)
        self._tenant = adapter.tenant("north")
        self._tenant.__enter__()  # For as long as the process lives.
        self._workload.drain = adapter.drain
        await self._workload.start(adapter)
        length = 1
        await self._workload.run(length)  # Opens connections.
        while (taken := (await self._workload.run(length))[1]) < seconds / 8:
            length *= 3
        self._length = max(1, round(length * seconds / taken))

    async def warm(self):
        """The wait for its turn has cooled the processor's caches, and aged a memory tier."""
        if self._length >= 10:
            await self._workload.run(self._length // 10)

    async def time(self):
        return await self._workload.run(self._length)
