"""What the scorecard measures, apart from how it is measured or shown."""

import enum
import statistics
from dataclasses import dataclass, field

OURS = "asyncguard"


class CheckFailed(Exception):
    """An answer was wrong, or did not come from where the test says it does."""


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

    def fail(self, error):
        self.failure = str(error) if isinstance(error, CheckFailed) else f"raised {type(error).__name__}"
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
class Outcome:
    """What a drill observed, and whether an application would come through it unharmed."""

    text: str
    safe: bool | None


NOT_OFFERED = Outcome("not offered", None)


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
                try:
                    rate.rounds.append(measure())
                except Exception as error:
                    if rate.role is Role.OURS and not isinstance(error, CheckFailed):
                        raise
                    rate.fail(error)
