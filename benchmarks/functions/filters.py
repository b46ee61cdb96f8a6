"""The timed work of a Bloom filter."""

import time

from benchmarks import values
from benchmarks.results import require

from .workloads import Workload


def source_of(ids):
    async def source():
        for user_id in ids:
            yield user_id

    return source


class AbsentIds(Workload):
    """The filter is filled to its capacity, so about 1% of absent ids get through to a load."""

    _ROWS = 10_000

    def __init__(self):
        super().__init__(callers=64, value_of=self._row)
        self._next_id = self._ROWS

    def _row(self, user_id):
        return values.small_dict(user_id) if user_id < self._ROWS else None

    async def start(self, adapter):
        self.call, fill = adapter.filtered(self.database.loader(), self._ROWS)
        await fill(source_of(range(self._ROWS)))
        present = [[user_id] for user_id in range(self.callers)]
        self.check_answers(present, await self.sweep(self.call, present))

    async def check(self, lanes, last_answers, loads):
        require(not any(last_answers), "found a row that does not exist")
        require(loads <= 10 + 0.05 * sum(map(len, lanes)), "let absent ids through")


class Fill(Workload):
    _CAPACITY = 1_000_000

    async def start(self, adapter):
        self.call, self._fill = adapter.filtered(self.database.loader(), self._CAPACITY)
        self.units_per_call = adapter.ids_per_fill

    async def run(self, length):
        [ids] = await self.lanes(self.units_per_call)
        started = time.perf_counter()
        await self._fill(source_of(ids))
        seconds = time.perf_counter() - started
        for user_id in ids[:: len(ids) // 20]:
            require(await self.call(user_id) == self.database.value_of(user_id), "rejected a real id")
        passed = [await self.call(-user_id - 1) for user_id in ids[:20]]
        require(sum(map(bool, passed)) < 10, "let absent ids through")
        return len(ids), seconds
