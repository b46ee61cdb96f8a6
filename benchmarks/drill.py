"""Runs one fault drill alike on every library."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tests.support import RedisServer

from .results import CheckFailed, DrillResult, NotOffered, Outcome
from .setups import Setup, Tier, select


@dataclass(frozen=True)
class Drill:
    name: str
    title: str
    play: Callable[[Setup, RedisServer], Outcome]
    setups: Sequence[Setup]
    # Most drills only wait, so the libraries can take them at the same time.
    at_once: int = 5

    def run(self, effort):
        setups = select(self.setups, Tier.GUARDED, peers=effort.peers)
        with ThreadPoolExecutor(self.at_once) as pool:
            outcomes = dict(zip((s.library for s in setups), pool.map(self._observe, setups), strict=True))
        return DrillResult(self.name, self.title, outcomes)

    def _observe(self, setup):
        with RedisServer() as redis:
            try:
                return self.play(setup, redis)
            except NotOffered:
                return Outcome("not offered", None)
            except CheckFailed as error:
                return Outcome(str(error), False)


def count_of(number, noun):
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
