"""Keeps a key warm: one process in the fleet reloads it each period, and sooner if it has gone cold."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

from asyncguard._background.ports import Coordination
from asyncguard._core.engine import Engine
from asyncguard._core.jobs import cancel_once
from asyncguard._core.request import Request
from asyncguard._core.stats.records import FILTER
from asyncguard._secrets import masked
from asyncguard._tokens import new_token

logger = logging.getLogger("asyncguard")

# However long the period, each beat a keeper looks at its entry and says that it is alive.
_BEAT = 1.0
_MOST_BEATS_A_SECOND = 100  # of all the keepers in a process
_FIRST_RETRY, _LONGEST_RETRY = 0.5, 30.0
_GOLDEN_RATIO = 0.6180339887
_START_APART = 0.002


class Keeper:
    """One key in one process. `new_request` gives a request to reload it, and `reload` loads under one."""

    def __init__(
        self,
        engine: Engine,
        coordination: Coordination,
        key: str,
        every: float,
        new_request: Callable[[], Request],
        reload: Callable[[Request], Awaitable[object]],
    ) -> None:
        self._engine = engine
        self._key = key
        self._every = every
        self._new_request = new_request
        self._reload = reload
        self._name = new_token()
        self._coordination = coordination
        self._is_counted = False
        self._reloads: set[asyncio.Task[Any]] = set()

    async def run(self) -> None:
        loop, rank = asyncio.get_running_loop(), self._engine.warm_key_count
        self._count(True)
        try:
            await asyncio.sleep(rank * _START_APART % self._every)
            # Multiples of the golden ratio spread evenly over a period, for any number of keys.
            await self._keep(first_period=self._every * (1 - rank * _GOLDEN_RATIO % 1))
        finally:
            self._count(False)
            for task in self._reloads:
                cancel_once(task)
            self._coordination.turns.leave(loop, self._key, self._name)

    async def _keep(self, first_period: float) -> None:
        retry, was_cold, period = _FIRST_RETRY, False, first_period
        while True:
            beat = max(_BEAT, self._engine.warm_key_count / _MOST_BEATS_A_SECOND)
            wait = None
            if self._engine.options.enabled:
                good_for = await self._good_for(beat)
                is_cold = good_for <= 0
                if is_cold and not was_cold:
                    # Keys that went cold together, in a flush say, must spread out again.
                    retry, period = _FIRST_RETRY, first_period
                patience = min(self._every, retry if is_cold else math.inf)
                wait = await self._coordination.turns.take(
                    self._key, self._name, alive_for=2 * beat + 1, period=period, patience=patience
                )
                if wait == 0:
                    self._begin_reload()
                    retry = min(2 * retry, _LONGEST_RETRY)
                    wait = period
                if wait is not None and not is_cold:
                    wait = min(wait, good_for)
                was_cold, period = is_cold, self._every
            # A key that nobody can reload is not warm: its `ttl` applies meanwhile.
            self._count(wait is not None)
            await asyncio.sleep(beat if wait is None else min(wait, beat))

    async def _good_for(self, beat: float) -> float:
        """Seconds until the entry needs a reload out of turn."""
        request, found = await self._engine.reader.locate(self._new_request())
        self._move_to(request.key)
        entry, now = found.entry, self._engine.clock.now()
        if entry is None:
            return math.inf if found.source is FILTER else 0
        if entry.warm:
            # Its reload is overdue if the loader failed, or if the process whose turn it was has died.
            return entry.stored_at + self._every + beat - now
        # What is loaded within `settle` of an invalidation cannot be kept, however often it is loaded.
        is_settling = entry.renew_at == entry.kept_until
        return entry.renew_at - now if is_settling else 0

    def _move_to(self, key: str) -> None:
        """Each variant of a key has its own turns, and outlives its ttl only if it is kept itself."""
        if key != self._key:
            self._count(False)
            self._coordination.turns.leave(asyncio.get_running_loop(), self._key, self._name)
            self._key = key

    def _begin_reload(self) -> None:
        self._count(True)
        task = self._engine.jobs.spawn(self._reload_or_log())
        self._reloads.add(task)
        task.add_done_callback(self._reloads.discard)

    async def _reload_or_log(self) -> None:
        try:
            await self._reload(self._new_request())
        except Exception:
            logger.exception("the warm key %s could not be reloaded", masked(self._key))

    def _count(self, is_keeping: bool) -> None:
        if is_keeping != self._is_counted:
            self._is_counted = is_keeping
            self._engine.count_keeper(self._key, 1 if is_keeping else -1)


class LocalTurns:
    """For a cache with no store, where each keeper has only itself to take turns with."""

    def __init__(self) -> None:
        self._turns: dict[str, tuple[float, float]] = {}  # when each keeper's began, and its length

    async def take(
        self, key: str, keeper: str, *, alive_for: float, period: float, patience: float
    ) -> float | None:
        began, length = self._turns.get(keeper, (-math.inf, 0))
        wait = max(0, began + min(length, patience) - monotonic())
        if not wait:
            self._turns[keeper] = (monotonic(), period)
        return wait

    def leave(self, loop: asyncio.AbstractEventLoop, key: str, keeper: str) -> None:
        self._turns.pop(keeper, None)
