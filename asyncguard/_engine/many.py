"""The read path for many keys whose misses are loaded in one call."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from asyncguard._engine.call import LOADING, Call
from asyncguard._engine.claim import Claim
from asyncguard._engine.engine import Engine
from asyncguard._engine.policy import Policy
from asyncguard._engine.read import BUSY, read
from asyncguard._engine.slots import Slots
from asyncguard._pure.codec import Undecodable
from asyncguard._pure.entry import Entry


class ManyRead:
    """Call `advance` until it gives no claims, end each claim that it gives, and always `close`.

    It claims what is free before it waits for anything, and never waits while it holds a claim, so
    two callers with overlapping keys cannot deadlock. `values` maps each key to its value.
    """

    def __init__(self, engine: Engine, policy: Policy) -> None:
        self.values: dict[str, Any] = {}
        self._engine = engine
        self._policy = policy
        self._missing: list[Call] = []
        self._busy: list[Call] = []
        self._tasks: dict[asyncio.Task[Any], Call] = {}
        self._finished: list[asyncio.Task[Any]] = []
        self._has_finished = asyncio.Event()
        self._claims: list[Claim] = []
        self._slots: Slots | None = None

    def recall(self, keys: list[str]) -> list[str]:
        """Take the hits in memory, and give the other keys, each once."""
        memory, policy, values = self._engine.memory, self._policy, self.values
        unique = list(dict.fromkeys(keys))
        if not len(memory):
            return unique
        for key in unique:
            if make := memory.hit(key, policy):
                values[key] = make()
        return [key for key in unique if key not in values]

    async def look(
        self, keys: list[str], tags: list[tuple[str, ...]], member: Callable[[str], bytes | None]
    ) -> None:
        """Take the plain hits in Redis, at less cost than the read path would."""
        engine, policy, values = self._engine, self._policy, self.values
        if engine.background.is_waiting:
            engine.background.start()
        if engine.redis is not None:
            lookups = engine.redis.link().lookups()
            entries = await lookups.many(keys, tags)
            now, version, decode = engine.clock.now(), policy.version, policy.decode
            before, has_memory = len(values), engine.settings.memory_bytes > 0
            for key, entry in zip(keys, entries, strict=True):
                if type(entry) is Entry and now < entry.renew_at and entry.version == version:
                    try:
                        values[key] = decode(entry, key)
                    except Undecodable:
                        continue
                    if has_memory:
                        engine.remember(key, entry, policy, values[key], lookups.since)
            policy.redis_hits += len(values) - before
            if len(values) - before == len(keys):
                return
        self._missing = [
            Call(engine, policy, key, tags[index], member(key) if policy.filter else None)
            for index, key in enumerate(keys)
            if key not in values
        ]

    async def advance(self) -> list[Claim]:
        self._free_slot()
        self._claims = []
        if self._missing:
            await self._take_slot()
            self._start(self._missing, wait=False)
            self._missing = []
            while self._tasks:
                await self._collect()
            if self._claims:
                return self._claims
            self._free_slot()
        self._start(self._busy, wait=True)
        self._busy = []
        while self._tasks and not self._claims:
            await self._collect()
        if self._claims:
            await self._take_slot()
        return self._claims

    def close(self) -> None:
        self._free_slot()
        for claim in self._claims:
            claim.abandon()
        for task in self._tasks:
            task.cancel()
            task.add_done_callback(_abandon_result)
        self._tasks = {}

    def _start(self, calls: list[Call], *, wait: bool) -> None:
        for call in calls:
            task = asyncio.create_task(read(call, wait=wait, has_slot=True))
            self._tasks[task] = call
            task.add_done_callback(partial(_note, self._finished, self._has_finished))

    async def _collect(self) -> None:
        await self._has_finished.wait()
        self._has_finished.clear()
        while self._finished:
            task = self._finished.pop()
            call = self._tasks.pop(task)
            found = task.result()
            if type(found) is Claim:
                self._claims.append(found)
            elif found is BUSY:
                self._busy.append(call)
            else:
                self.values[call.key] = found
        self._claims.sort(key=_began)

    async def _take_slot(self) -> None:
        parent = LOADING.get()
        if parent is None or not parent.is_loading:
            slots = self._policy.slots
            await slots.take()
            self._slots = slots

    def _free_slot(self) -> None:
        if self._slots is not None:
            self._slots.give_back()
            self._slots = None


def _began(claim: Claim) -> int:
    return claim.call.began


def _note(finished: list["asyncio.Task[Any]"], event: asyncio.Event, task: "asyncio.Task[Any]") -> None:
    finished.append(task)
    event.set()


def _abandon_result(task: "asyncio.Task[Any]") -> None:
    if not task.cancelled() and task.exception() is None and type(claim := task.result()) is Claim:
        claim.abandon()
