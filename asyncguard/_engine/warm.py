"""Keeps a key warm: one process in the fleet reloads it each period."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from asyncguard._engine.engine import Engine
from asyncguard._tiers.redis.warmth import take_turn

logger = logging.getLogger("asyncguard")

# However long the period, a keeper says this often that it is alive, and notices a flush.
_LONGEST_BEAT = 5.0
_GOLDEN_RATIO = 0.6180339887
_START_APART = 0.002


async def keep_warm(engine: Engine, key: str, every: float, reload: Callable[[], Awaitable[object]]) -> None:
    # Multiples of the golden ratio spread evenly over a period, for any number of keys.
    rank = len(engine.warm_keys)
    period = every * (1 - rank * _GOLDEN_RATIO % 1)
    beat = min(every, _LONGEST_BEAT)
    engine.warm_keys[key] += 1
    try:
        await asyncio.sleep(rank * _START_APART % every)
        while True:
            wait: float | None = 0
            if not engine.settings.enabled:
                wait = None
            elif engine.redis is not None:
                wait = await take_turn(engine.redis.link(), key, period, alive_for=2 * beat + 1)
            if wait == 0:
                engine.background.spawn(_reload(key, reload))
                wait, period = period, every
            wait = min(beat, 1) if wait is None else wait
            await asyncio.sleep(wait if engine.redis is None else min(wait, beat))
    finally:
        engine.warm_keys[key] -= 1
        if engine.warm_keys[key] <= 0:
            del engine.warm_keys[key]


async def _reload(key: str, reload: Callable[[], Awaitable[object]]) -> None:
    try:
        await reload()
    except Exception:
        logger.exception("the warm key %s could not be reloaded", key)
