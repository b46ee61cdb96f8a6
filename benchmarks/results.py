"""What the scorecard measures, apart from how it is measured or shown."""

import enum
import statistics
from contextlib import contextmanager
from dataclasses import dataclass, field

OURS = "asyncguard"


class CheckFailed(Exception):
    """A library raised or hung, or its answer was wrong or did not come from where it should."""


class NotOffered(Exception):
    """The library has no such feature."""


def require(condition, otherwise):
    if not condition:
        raise CheckFailed(otherwise)


class Role(enum.Enum):
    OURS = enum.auto()
    PEER = enum.auto()
    PEER_AT_DEFAULTS = enum.auto()
    REFERENCE = enum.auto()


@dataclass(frozen=True)
class Effort:
    rounds: int
    seconds: float
    peers: bool


@dataclass(frozen=True)
class Target:
    """A ratio to the fastest peer, or to the named reference."""

    ratio: float
    reference: str | None = None


@dataclass
class Rate:
    """One entrant's rounds, or the reason that it has none."""

    label: str
    role: Role
    rounds: list[float] = field(default_factory=list)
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
            if self.role in (Role.OURS, Role.REFERENCE):
                raise
            self.failure = str(error)
            self.rounds.clear()


@dataclass(frozen=True)
class Race:
    """One row's rates, taken side by side."""

    name: str
    title: str
    unit: str
    targets: tuple[Target, ...]
    rates: list[Rate]

    def fastest(self, *roles):
        finished = [rate for rate in self.rates if rate.role in roles and rate.rounds]
        return max(finished, key=lambda rate: rate.median, default=None)

    @property
    def ours(self):
        return self.fastest(Role.OURS)

    @property
    def best_peer(self):
        return self.fastest(Role.PEER, Role.PEER_AT_DEFAULTS)

    def rival(self, target):
        if target.reference is None:
            return self.best_peer
        return next((rate for rate in self.rates if rate.label == target.reference and rate.rounds), None)

    def ratio_to(self, rival):
        return self.ours.median / rival.median if self.ours and rival else None


@dataclass(frozen=True)
class Stampede:
    """What one library did about a cold key: the worst round's loads, and the medians of the rest."""

    loads: int
    failed_calls: int
    wait: float
    commands: int


@dataclass(frozen=True)
class StampedeResult:
    name: str
    title: str
    longest_wait: float
    most_commands: int
    libraries: dict[str, Stampede]


@dataclass(frozen=True)
class Outcome:
    """What a drill observed, and whether an application would come through it unharmed."""

    text: str
    safe: bool | None


@dataclass(frozen=True)
class DrillResult:
    name: str
    title: str
    outcomes: dict[str, Outcome]


def interleave(entrants, rounds):
    """Fill each rate from its `measure()`, taking turns so that a slow spell falls on all alike."""
    for _ in range(rounds):
        for rate, measure in entrants:
            if rate.failure is None:
                with rate.noting_failure():
                    rate.rounds.append(measure())
