"""A second load has given another value. A writer may have committed, and be about to invalidate.

So it is a mismatch only if the same entry is still valid after a grace.
"""

import asyncio
import contextvars
import logging
from typing import NamedTuple

from asyncguard._core.engine import Engine
from asyncguard._core.entry import Entry
from asyncguard._core.request import Request
from asyncguard._core.store import Contents
from asyncguard._core.tiers import Tiers

logger = logging.getLogger("asyncguard")

SHORTEST_GRACE = 1.0


class Hit(NamedTuple):
    tiers: Tiers
    request: Request
    entry: Entry
    shown_as: str  # its key or, as a page's is a digest, its path and key
    differs_at: str = ""

    def is_invalidated_here(self) -> bool:
        return self.tiers.memory.history.changed(self.request.key, self.entry.tags, self.request.began)

    def report(self) -> str:
        """Count and log it as a mismatch. The values may be private, and are left out."""
        policy = self.request.policy
        policy.counters.count_mismatch()
        message = f"{policy.name} served an outdated value for {self.shown_as}, at {self.differs_at}"
        logger.error("%s: a second load gave another, and nothing invalidated it", message)
        return message


IN_GRACE: dict[str, "asyncio.Task[None]"] = {}  # by the entry's id


def judge_after_grace(engine: Engine, hit: Hit) -> None:
    if hit.entry.id not in IN_GRACE and not engine.jobs.are_stopped:
        task = IN_GRACE[hit.entry.id] = engine.jobs.spawn(_judge(engine, hit), contextvars.Context())
        task.add_done_callback(lambda _: IN_GRACE.pop(hit.entry.id, None))


async def _judge(engine: Engine, hit: Hit) -> None:
    tiers, key = hit.tiers, hit.request.key
    await asyncio.sleep(max(SHORTEST_GRACE, tiers.options.settle))
    if engine.tiers is not tiers:  # it has been configured anew
        return
    copy = tiers.memory.get(key)
    stored = await tiers.store.inspect(key, Contents(copy.entry if copy else None, True, False, None))
    if stored is None or stored.entry is None or stored.entry.id != hit.entry.id:
        return
    if stored.is_valid and not hit.is_invalidated_here():
        hit.report()
        await tiers.change([hit.request.policy.invalidation(key)])
