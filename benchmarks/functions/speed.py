"""Runs one row: each set-up has a process and a Redis of its own, and they take turns."""

import asyncio
import cProfile
import pstats
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial

import uvloop

from benchmarks.adapters import SETUPS, open_adapter
from benchmarks.remote import Remote
from benchmarks.results import NotOffered, Race, Rate, Role, Target, interleave
from benchmarks.setups import Tier, check_tier, keys_read, select
from tests.support import Proxy, RedisCluster, RedisServer

from .workloads import BatchHits, Hits, Workload


@dataclass(frozen=True)
class SpeedRow:
    name: str
    title: str
    workload: Workload
    tier: Tier
    targets: tuple[Target, ...] = ()
    unit: str = "calls/s"
    peer_tiers: tuple[Tier, ...] = ()
    with_defaults: bool = False
    references: dict[str, Workload] = field(default_factory=dict)
    cluster: bool = False
    delay: float = 0
    default_loop: bool = False

    def run(self, effort):
        rates, entrants = [], []
        with ExitStack() as cleanup:
            for rate, setup, workload in self._entries(effort):
                with suppress(NotOffered):
                    with rate.noting_failure():
                        entrants.append((rate, self._enter(setup, workload, effort.seconds, cleanup)))
                    rates.append(rate)
            interleave(entrants, effort.rounds)
        return Race(self.name, self.title, self.unit, self.targets, rates)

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

    def _entries(self, effort):
        [ours] = select(SETUPS, self.tier, peers=False)
        yield Rate(ours.label, Role.OURS), ours, self.workload
        for label, workload in self.references.items():
            yield Rate(label, Role.REFERENCE), ours, workload
        tiers = self.peer_tiers or (self.tier,)
        for setup in select(SETUPS, *tiers, peers=effort.peers):
            if setup.role is Role.PEER or (setup.at_defaults and self.with_defaults):
                label = f"{setup.label}, {setup.tier.name.lower()}" if len(tiers) > 1 else setup.label
                yield Rate(label, setup.role), setup, self.workload

    def _enter(self, setup, workload, seconds, cleanup):
        redis, url = self._start_redis(cleanup)
        timer = cleanup.enter_context(Remote(_Timer(workload), deadline=120, run_loop=self._run_loop))
        timer.ask("start", setup, url, seconds)
        return partial(_measure, timer, redis, setup.tier if isinstance(workload, Hits | BatchHits) else None)

    def _start_redis(self, cleanup):
        redis = cleanup.enter_context(RedisCluster() if self.cluster else RedisServer())
        front = cleanup.enter_context(Proxy(redis.port, delay=self.delay)) if self.delay else redis
        return redis, front.url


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
