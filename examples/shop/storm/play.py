"""Plays each failure against one side, and counts what reaches the database."""

import time
from pathlib import Path

from .. import query_log
from . import traffic
from .outcome import Outcome, Outcomes
from .plan import GUARDED, Plan
from .terminal import Progress


async def play(side: str, workers: list[str], plan: Plan, log: Path) -> Outcomes:
    outcomes = {}
    async with traffic.open_session() as session:
        if side == GUARDED:
            await traffic.wait_for_filter(session, workers[0])
        for failure in plan.failures():
            progress = Progress(f"{failure.name}, {side}")
            await traffic.warm_up(session, workers, failure)
            began = time.time()
            answers = await traffic.send(session, workers, failure, plan, progress.advance)
            query_times = [query.at - began for query in query_log.read(log) if query.at >= began]
            progress.finish(f"{len(query_times):,} queries")
            outcomes[failure.name, side] = Outcome(answers, query_times, plan.seconds)
    return outcomes
