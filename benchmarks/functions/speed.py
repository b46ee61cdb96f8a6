"""Runs one row: each set-up has a process and a Redis of its own, and they take turns."""

import asyncio
import cProfile
import multiprocessing
import pstats
import traceback
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import uvloop

from benchmarks.adapters import Tier, setups
from benchmarks.adapters.base import NotOffered
from benchmarks.results import Race, Rate, Role, Target, interleave, require
from tests.support import Proxy, RedisCluster, RedisServer, Worker

from .workloads import BatchHits, Hits, Workload

_DEADLINE = 120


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
        with ExitStack() as cleanup:
            rates, entrants = [], []
            for rate, setup, workload in self._entries(effort):
                try:
                    entrants.append((rate, _Runner(self, setup, workload, effort.seconds, cleanup).measure))
                except NotOffered:
                    continue
                except Exception as error:
                    if rate.role is Role.OURS:
                        raise
                    rate.fail(error)
                rates.append(rate)
            interleave(entrants, effort.rounds)
        return Race(self.name, self.title, self.unit, self.targets, rates)

    def profile(self, seconds):
        """Run asyncguard alone, in this process, and print where its time goes."""

        async def main(url):
            adapter = await setups(self.tier, peers=False)[0].open(url)
            with adapter.tenant("north"):
                await self.workload.start(adapter)
                length = await _calibrate(self.workload, seconds)
                with cProfile.Profile() as profile:
                    await self.workload.run(length)
            pstats.Stats(profile).strip_dirs().sort_stats("tottime").print_stats(35)

        with ExitStack() as cleanup:
            _, url = self.start_redis(cleanup)
            self.run_loop(main(url))

    def start_redis(self, cleanup):
        redis = cleanup.enter_context(RedisCluster() if self.cluster else RedisServer())
        front = cleanup.enter_context(Proxy(redis.port, delay=self.delay)) if self.delay else redis
        return redis, front.url

    def run_loop(self, main):
        return (asyncio.run if self.default_loop else uvloop.run)(main)

    def _entries(self, effort):
        [ours] = setups(self.tier, peers=False)
        yield Rate(ours.label, Role.OURS), ours, self.workload
        for label, workload in self.references.items():
            yield Rate(label, Role.REFERENCE), ours, workload
        tiers = self.peer_tiers or (self.tier,)
        for setup in setups(*tiers, peers=effort.peers):
            if setup.role is Role.PEER or (setup.at_defaults and self.with_defaults):
                label = f"{setup.label}, {setup.tier.name.lower()}" if len(tiers) > 1 else setup.label
                yield Rate(label, setup.role), setup, self.workload


class _Runner:
    """The parent's end of one set-up's process."""

    def __init__(self, row, setup, workload, seconds, cleanup):
        self._redis, url = row.start_redis(cleanup)
        self._tier = setup.tier if isinstance(workload, Hits | BatchHits) else None
        self._orders, far_end = multiprocessing.Pipe()
        cleanup.enter_context(self._orders)
        with far_end:
            worker = Worker(_serve_rounds, row, setup, workload, url, seconds, far_end)
            cleanup.enter_context(worker)
        self._ask("start")

    def measure(self):
        self._ask("warm")
        reads_before = self._reads()
        units, seconds = self._ask("time")
        reads = self._reads() - reads_before
        if self._tier is Tier.REDIS:
            require(reads >= units, "did not read Redis for every hit")
        elif self._tier is Tier.MEMORY:
            require(reads <= units / 4, "read Redis for what should be memory hits")
        return units / seconds

    def _reads(self):
        nodes = getattr(self._redis, "nodes", [self._redis])
        return sum(node.client.info("stats")["keyspace_hits"] for node in nodes)

    def _ask(self, order):
        self._orders.send(order)
        if not self._orders.poll(_DEADLINE):
            raise TimeoutError(f"no answer to {order!r} within {_DEADLINE} s")
        answer = self._orders.recv()
        if isinstance(answer, Exception):
            raise answer
        return answer


def _serve_rounds(row, setup, workload, url, seconds, orders):
    async def obey():
        await next_order()
        adapter = await setup.open(url)
        with adapter.tenant("north"):
            await workload.start(adapter)
            length = await _calibrate(workload, seconds)
            orders.send(None)
            while True:
                if await next_order() == "time":
                    orders.send(await workload.run(length))
                else:
                    # The wait for its turn has cooled the processor's caches, and aged a memory tier.
                    orders.send(await workload.run(length // 10) if length >= 10 else None)

    next_order = partial(asyncio.to_thread, orders.recv)

    async def main():
        try:
            await obey()
        except Exception as error:
            error.add_note("".join(traceback.format_exception(error)))
            orders.send(error)
            await asyncio.Event().wait()  # Not every peer shuts down quietly, so wait to be killed.

    row.run_loop(main())


async def _calibrate(workload, seconds):
    """Find how many calls each caller makes in about `seconds`. This is also the warm-up."""
    length = 1
    await workload.run(length)  # Opens connections.
    while (taken := (await workload.run(length))[1]) < seconds / 8:
        length *= 3
    return max(1, round(length * seconds / taken))
