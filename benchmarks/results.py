"""What the scorecard measures, apart from how it is measured or shown."""

import enum
import statistics
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

OURS = "asyncguard"


class CheckFailed(Exception):
    """A library raised or hung, or its answer was wrong or did not come from where it should."""


class NotOffered(Exception):
    """The library has no such feature."""


def require(condition, otherwise):
    if not condition:
        raise CheckFailed(otherwise)


class Role(enum.Enum):
    OURS = "ours"
    OTHER_CHECKOUT = "another checkout of ours"
    PEER = "peer"
    PEER_AT_DEFAULTS = "peer at its defaults"
    LIMIT = "limit"  # the least that any cache on the same libraries could do


@dataclass(frozen=True)
class Effort:
    rounds: int
    seconds: float
    peers: bool
    against: Path | None = None  # another checkout, which then takes part

    @property
    def is_quick(self):
        return self.rounds == 1


class Rate(Struct, omit_defaults=True):
    """One entrant's rounds, or the reason that it has none."""

    label: str
    role: Role
    setup: str
    rounds: list[float] = []
    failure: str | None = None

    @property
    def median(self):
        return statistics.median(self.rounds)

    @contextmanager
    def noting_failure(self):
        """A peer's failure is a result. Ours is a bug, and stops the run."""
        try:
            yield
        except CheckFailed as error:
            if self.role in (Role.OURS, Role.LIMIT):
                raise
            self.failure = str(error)
            self.rounds.clear()


class Result(Struct, frozen=True, tag=True, tag_field="kind"):
    """What one row of the scorecard found."""

    name: str
    title: str


class Race(Result, frozen=True, omit_defaults=True):
    """Rates that were taken side by side."""

    unit: str
    rates: list[Rate]
    round_trip_us: int | None = None  # as measured, if a proxy stands before Redis

    def fastest(self, *roles):
        finished = [rate for rate in self.rates if rate.role in roles and rate.rounds]
        return max(finished, key=lambda rate: rate.median, default=None)

    @property
    def ours(self):
        return self.fastest(Role.OURS)

    @property
    def best_peer(self):
        return self.fastest(Role.PEER, Role.PEER_AT_DEFAULTS)

    @property
    def limit(self):
        return self.fastest(Role.LIMIT)

    def labelled(self, label):
        return next((rate for rate in self.rates if rate.label == label and rate.rounds), None)

    def ratio_to(self, rival):
        return self.ours.median / rival.median if self.ours and rival else None


class Cost(Struct, frozen=True):
    """What some traffic cost one set-up. The lists have a mean for each round. The counts are totals."""

    label: str
    role: Role
    setup: str
    added_us: list[float]
    cpu_us: list[float]
    p99_us: float
    calls: int
    loads: int
    trips: int
    stale_reads: int
    failed_calls: int

    def median(self, measure):
        return statistics.median(getattr(self, measure))


class TrafficResult(Result, frozen=True):
    MEASURES = {"added_us": "added latency", "cpu_us": "CPU"}

    round_trip_us: int
    busy_percent: int  # of all the cores
    costs: list[Cost]

    def least(self, measure, role):
        costs = [cost for cost in self.costs if cost.role is role]
        return min(costs, key=lambda cost: cost.median(measure), default=None)

    def ratio_to(self, rival, measure):
        """Above 1, ours costs less."""
        return rival.median(measure) / self.least(measure, Role.OURS).median(measure)


@dataclass(frozen=True)
class Stampede:
    """What one library did about a cold key: the worst round's loads, and the medians of the rest."""

    loads: int
    failed_calls: int
    wait: float
    commands: int


class StampedeResult(Result, frozen=True):
    libraries: dict[str, Stampede]


class SpaceResult(Result, frozen=True):
    bytes_per_key: dict[str, int]  # by library

    @property
    def share(self):
        """Ours, of the smallest peer's."""
        peers = [size for library, size in self.bytes_per_key.items() if library != OURS]
        return self.bytes_per_key[OURS] / min(peers) if peers else None


class OverloadResult(Result, frozen=True):
    served: dict[str, dict[str, float]]  # the share of calls, by span of time and then by library
    lag_ms: dict[str, int]  # of each one's event loop. If it is long, the processor was the limit


@dataclass(frozen=True)
class Outcome:
    """What a drill observed, and whether an application would come through it unharmed."""

    text: str
    safe: bool | None


class DrillResult(Result, frozen=True):
    outcomes: dict[str, Outcome]


def interleave(entrants, rounds):
    """Fill each rate from its `measure()`, taking turns so that a slow spell falls on all alike."""
    for _ in range(rounds):
        for rate, measure in entrants:
            if rate.failure is None:
                with rate.noting_failure():
                    rate.rounds.append(round(measure(), 1))
