"""Random programs of cached functions that call each other under tiny limits, on virtual time."""

import asyncio
import random
from collections import Counter
from contextlib import closing, contextmanager
from contextvars import ContextVar

import pytest

from asyncguard import Cache
from tests.core.scripted.virtual_time import Time, VirtualLoop

FUNCTIONS, IDS, LEAF = 4, 7, 0
LOADING = ContextVar("rows that are being loaded around the caller", default=frozenset())
NEVER = 1_000_000  # as `takeover`, so that it resolves no deadlock


class Program:
    """A row needs rows of any function but with lower ids, so that none depends on itself."""

    def __init__(self, seed):
        self.random = dice = random.Random(seed)
        self.cache_limit = dice.choice([None, 1, 2, 3])
        self.cache = Cache(max_loads=self.cache_limit)
        self.limits = [dice.randint(1, 2) for _ in range(FUNCTIONS)]
        self.is_batch = [dice.random() < 0.3 for _ in range(FUNCTIONS)]
        self.needs = {
            (function, id): [
                (dice.randrange(FUNCTIONS), dice.randrange(id))
                for _ in range(dice.randint(0, 3) if id and function != LEAF else 0)
            ]
            for function in range(FUNCTIONS)
            for id in range(IDS)
        }
        self.functions = [self._define(function) for function in range(FUNCTIONS)]
        self.querying, self.most = Counter(), Counter()

    def _define(self, function):
        async def many(ids: list[int]):
            await self._query(function)
            # A batch may not ask for a row that it is loading, even through other functions.
            loading = LOADING.get() | {(function, id) for id in ids}
            needs = [need for id in ids for need in self.needs[function, id] if need not in loading]
            token = LOADING.set(loading)
            if self.random.random() < 0.5:
                await asyncio.gather(*(self.call(callee, [id]) for callee, id in needs))
            else:
                for callee, id in needs:
                    await self.call(callee, [id])
            LOADING.reset(token)
            await self._query(function)
            return {id: [function, id] for id in ids}

        async def one(id: int):
            return (await many([id]))[id]

        options = {"key": f"f{function}:{{id}}", "ttl": NEVER, "takeover": NEVER}
        decorator, loader = (
            (self.cache.cached_many, many) if self.is_batch[function] else (self.cache.cached, one)
        )
        return decorator(max_loads=self.limits[function], **options)(loader)

    @contextmanager
    def _counted(self, name):
        self.querying[name] += 1
        self.most[name] = max(self.most[name], self.querying[name])
        try:
            yield
        finally:
            self.querying[name] -= 1

    async def _query(self, function):
        with self._counted(function), self._counted("all"):
            await asyncio.sleep(self.random.choice([0.001, 0.02, 0.2]))

    async def call(self, function, ids):
        cached = self.functions[function]
        if self.is_batch[function]:
            assert await cached(ids) == {id: [function, id] for id in ids}
        else:
            assert await asyncio.gather(*map(cached, ids)) == [[function, id] for id in ids]

    async def visit(self):
        dice = self.random
        await asyncio.sleep(dice.choice([0, 0, dice.random()]))
        timeout = asyncio.timeout(dice.random() if dice.random() < 0.3 else None)
        try:
            async with timeout:
                await self.call(dice.randrange(FUNCTIONS), dice.sample(range(IDS), dice.randint(1, 3)))
        except TimeoutError:
            assert timeout.expired()

    async def run(self):
        async with self.cache:
            await asyncio.gather(*(self.visit() for _ in range(12)))
            await asyncio.sleep(100)  # for the loads that outlive their callers
            assert len(asyncio.all_tasks()) == 1
            engine = self.cache._engine
            assert engine._limit.running == 0
            assert [(each.limit.running, len(each.limit.queue)) for each in engine.living_policies()] == [
                (0, 0)
            ] * FUNCTIONS


@pytest.mark.parametrize("first_seed", [0, 200, 300, 700])
def test_every_call_ends_within_the_limits_and_leaves_no_place_taken(monkeypatch, first_seed):
    time = Time()
    time.rule_the_core(monkeypatch)
    for seed in range(first_seed, first_seed + 100):
        program = Program(seed)
        with closing(VirtualLoop(time)) as loop:
            task = loop.create_task(program.run())
            loop.run_for(300)
            assert task.done(), f"seed {seed} deadlocks"
            assert task.exception() is None, f"seed {seed}"
        assert program.most[LEAF] <= program.limits[LEAF], f"seed {seed}"
        assert program.most["all"] <= (program.cache_limit or NEVER), f"seed {seed}"
