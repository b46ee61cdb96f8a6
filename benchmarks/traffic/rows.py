"""Plays the same traffic to every set-up at the same time, so that a slow spell falls on all alike."""

import itertools
import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass

import psutil

from benchmarks.adapters import SETUPS
from benchmarks.distance import SAME_ZONE, delay_for, round_trip
from benchmarks.remote import Remote
from benchmarks.results import Cost, TrafficResult
from benchmarks.setups import Tier, select, with_other_checkout
from tests.support import Proxy, RedisServer

from .model import PROCESSES, TTL, Traffic, count_stale
from .player import Player

ROUND_SECONDS = 12
_QUICK_SECONDS = 4
_STAGGER = 0.037  # between set-ups, or they would all want a core at the same instant
_PING_PAUSE = 0.005


@dataclass(frozen=True)
class TrafficRow:
    name: str
    title: str
    traffic: Traffic

    def run(self, effort):
        # Only after a whole `ttl` do entries expire as fast as they are stored.
        warm_up, each_round = (_QUICK_SECONDS, _QUICK_SECONDS) if effort.is_quick else (TTL, ROUND_SECONDS)
        bounds = [0, *(warm_up + number * each_round for number in range(effort.rounds + 1))]
        arrivals = [_split(self.traffic.arrivals(bounds[-1], seed=seed), bounds) for seed in range(PROCESSES)]
        setups = with_other_checkout(select(SETUPS, Tier.TRAFFIC, peers=effort.peers), effort)
        with ExitStack() as cleanup:
            fleets = [_Fleet(setup, self.traffic.rows(), cleanup) for setup in (None, *setups)]
            idle, *entrants = fleets
            start_at = time.monotonic() + 1
            for number, fleet in enumerate(fleets):
                fleet.play(arrivals, start_at + number * _STAGGER)
            time.sleep(max(0, start_at + warm_up - time.monotonic()))
            for fleet in fleets:
                fleet.redis.reset_commands()
            psutil.cpu_percent()  # The next call covers the time since this one.
            pings = int((bounds[-1] - warm_up) / 2 / _PING_PAUSE)  # so that they end before the traffic
            measured_trip = round_trip(idle.proxy.port, pings=pings, pause=_PING_PAUSE)
            time.sleep(max(0, start_at + bounds[-1] + len(fleets) * _STAGGER - time.monotonic()))
            busy_percent = round(psutil.cpu_percent())
            for fleet in fleets:
                fleet.finish()
        costs = [fleet.cost(idle) for fleet in entrants]
        return TrafficResult(self.name, self.title, round(measured_trip * 1e6), busy_percent, costs)


def _split(arrivals, bounds):
    return [
        [each for each in arrivals if start <= each.at < end] for start, end in itertools.pairwise(bounds)
    ]


class _Fleet:
    """One set-up's processes, with their own Redis behind its own proxy."""

    def __init__(self, setup, rows, cleanup):
        self._setup, enter = setup, cleanup.enter_context
        self.redis = enter(RedisServer())
        self.proxy = enter(Proxy(self.redis.port, delay=delay_for(SAME_ZONE, pause=_PING_PAUSE)))
        self._players = [enter(Remote(Player(rows), deadline=60)) for _ in range(PROCESSES)]
        for player in self._players:
            player.tell("start", setup, self.proxy.url)
        for player in self._players:
            player.answer()

    def play(self, arrivals, start_at):
        for player, own_arrivals in zip(self._players, arrivals, strict=True):
            player.tell("play", own_arrivals, start_at)

    def finish(self):
        self._trips = self.redis.client.info("stats")["total_reads_processed"]
        self._warm_up, *self._rounds = zip(*(player.answer() for player in self._players), strict=True)

    def cost(self, idle):
        spans = [span for each in self._rounds for span in each]
        calls = sum(span.calls for span in spans)
        reads = [read for span in spans for read in span.reads]
        writes = [write for span in (*self._warm_up, *spans) for write in span.writes]
        cpu = zip(self._cpu_by_round(), idle._cpu_by_round(), strict=True)
        return Cost(
            self._setup.label,
            self._setup.role,
            self._setup.description,
            added_us=[_microseconds(_mean_added(each)) for each in self._rounds],
            cpu_us=[_microseconds(total - players_own) for total, players_own in cpu],
            p99_us=_microseconds(statistics.quantiles((read.added for read in reads), n=100)[-1]),
            calls=calls,
            loads=sum(span.loads for span in spans),
            trips=self._trips,
            stale_reads=count_stale(reads, writes),
            failed_calls=sum(span.failed_calls for span in spans),
        )

    def _cpu_by_round(self):
        return [
            sum(span.cpu_seconds for span in spans) / sum(span.calls for span in spans)
            for spans in self._rounds
        ]


def _mean_added(spans):
    return statistics.fmean(read.added for span in spans for read in span.reads)


def _microseconds(seconds):
    return round(seconds * 1e6, 1)


TRAFFIC_ROWS = (
    TrafficRow("read-mostly", "Read-mostly: Zipf 1.2, 300 B, 0.2% writes", Traffic(1.2, 300, 0.002)),
    TrafficRow("mixed", "Mixed: Zipf 1.1, 2.4 kB, 2% writes", Traffic(1.1, 2400, 0.02)),
)
