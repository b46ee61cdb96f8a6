"""Processes full of callers that all miss one key."""

import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass

from benchmarks.adapters import SETUPS
from benchmarks.results import Stampede, StampedeResult
from benchmarks.setups import Tier, select
from tests.support import RedisServer

from .application import application

PROCESSES = 4
CALLERS = 250
# They differ, so that a library which polls is not measured at one lucky or unlucky phase.
_LOAD_SECONDS = (0.77, 0.55, 0.66, 0.88, 0.99)


@dataclass(frozen=True)
class StampedeRow:
    name = "stampede"
    title = f"{PROCESSES} processes of {CALLERS} callers on one cold key"

    def run(self, effort):
        libraries = {}
        for setup in select(SETUPS, Tier.GUARDED, peers=effort.peers):
            with RedisServer() as redis:
                libraries[setup.library] = stampede(setup, redis, effort.rounds)
        return StampedeResult(self.name, self.title, libraries)


def stampede(setup, redis, rounds):
    with ExitStack() as cleanup:
        fleet = [cleanup.enter_context(application(setup, redis)) for _ in range(PROCESSES)]
        _round(fleet, redis, user_id=0, load_seconds=0.05)  # Opens connections, and loads scripts.
        played = [_round(fleet, redis, *turn) for turn in enumerate(_LOAD_SECONDS[:rounds], start=1)]
    return Stampede(
        loads=max(one.loads for one in played),
        failed_calls=max(one.failed_calls for one in played),
        wait=statistics.median(one.wait for one in played),
        commands=statistics.median_low(one.commands for one in played),
    )


def _round(fleet, redis, user_id, load_seconds):
    redis.reset_commands()
    start_at = time.monotonic() + 0.05
    for process in fleet:
        process.tell("crowd", user_id, CALLERS, load_seconds, start_at)
    loads_ended, last_answers, failed_calls = zip(*(process.answer() for process in fleet), strict=True)
    ends = [end for ends in loads_ended for end in ends]
    return Stampede(len(ends), sum(failed_calls), max(last_answers) - min(ends), redis.commands().total())
