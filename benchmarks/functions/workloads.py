"""The timed work, with the checks that it did what its row says."""

import asyncio
import itertools
import time

from benchmarks import values
from benchmarks.results import NotOffered, require

from . import styles
from .styles import Database


class Workload:
    """`callers` tasks each await `call(id)` for every id of their own lane."""

    units_per_call = 1
    drain = None  # the adapter's

    def __init__(self, *, callers=1, value_of=values.small_dict):
        self.callers = callers
        self.database = Database(value_of)
        self._next_id = 0

    async def start(self, adapter):
        raise NotImplementedError

    async def lanes(self, length):
        """By default, ids that were never used."""
        first, self._next_id = self._next_id, self._next_id + length * self.callers
        return [range(first + lane, self._next_id, self.callers) for lane in range(self.callers)]

    async def check(self, lanes, last_answers, loads):
        raise NotImplementedError

    async def run(self, length):
        """Give the units done and the seconds taken, with `length` calls by each caller."""
        lanes = await self.lanes(length)
        loads_before = self.database.loads
        started = time.perf_counter()
        last_answers = await self.sweep(self.call, lanes)
        seconds = time.perf_counter() - started
        await self.check(lanes, last_answers, self.database.loads - loads_before)
        return length * self.callers * self.units_per_call, seconds

    async def sweep(self, call, lanes):
        async def caller(lane):
            for user_id in lane:
                answer = await call(user_id)
            return answer  # Keeping them all would time the garbage collector.

        last_answers = await asyncio.gather(*map(caller, lanes))
        await self.drain()
        return last_answers

    def check_answers(self, lanes, last_answers):
        expected = [self.database.value_of(lane[-1]) for lane in lanes]
        require(last_answers == expected, "gave a wrong answer")


class Hits(Workload):
    """No two callers share a key, so no call is saved by merging it with another."""

    def __init__(self, style=styles.positional, *, keys=100, own_copy=False, **options):
        super().__init__(**options)
        self._style, self._keys, self._own_copy = style, keys, own_copy

    async def start(self, adapter):
        self.call = self._style(adapter, self.database)
        for _ in ("miss", "hit"):
            for first in range(0, self._keys, self.callers):
                lanes = [[user_id] for user_id in range(self._keys)[first : first + self.callers]]
                self.check_answers(lanes, await self.sweep(self.call, lanes))
        require(self.database.loads == self._keys, "did not cache the value")
        if self._own_copy and (await self.call(0))[0] is (await self.call(0))[0]:  # a row of the value
            raise NotOffered

    async def lanes(self, length):
        own_keys = (range(lane, self._keys, self.callers) for lane in range(self.callers))
        return [list(itertools.islice(itertools.cycle(keys), length)) for keys in own_keys]

    async def check(self, lanes, last_answers, loads):
        require(loads == 0, "called the loader on what should be a hit")
        self.check_answers(lanes, last_answers)


class BlockingHits(Hits):
    """A plain function, called in a thread that has no event loop."""

    def __init__(self):
        super().__init__(styles.blocking)

    async def sweep(self, call, lanes):
        def caller(lane):
            for user_id in lane:
                answer = call(user_id)
            return answer

        return await asyncio.gather(*(asyncio.to_thread(caller, lane) for lane in lanes))


class Misses(Workload):
    def __init__(self, style=styles.positional, **options):
        super().__init__(**options)
        self._style = style

    async def start(self, adapter):
        self.call = self._style(adapter, self.database)

    async def check(self, lanes, last_answers, loads):
        require(loads == sum(map(len, lanes)), "did not load each key once")
        self.check_answers(lanes, last_answers)
        loads_before = self.database.loads
        await self.sweep(self.call, [lane[-1:] for lane in lanes])
        require(self.database.loads == loads_before, "did not store what it loaded")


class MissesAmongHits(Misses):
    """Each caller has a hit in Redis between any two misses, as a cache may act on what came before.

    The misses are charged with all the time by which this exceeds the same hits on their own. That includes
    work that goes on after a miss has returned, and whatever misses make a hit cost.
    """

    async def start(self, adapter):
        await super().start(adapter)
        self._forget_copies = adapter.forget_copies
        self._stored = []

    async def run(self, length):
        hits = await self._stored_lanes(length)
        while True:
            misses = await self.lanes(length)
            self._forget_copies()
            loads_before = self.database.loads
            seconds, last_answers = await self._time_misses(hits, misses)
            await self.check(misses, last_answers, self.database.loads - loads_before)
            if seconds > 0:  # Otherwise the process lost the processor during the hits.
                return length * self.callers, seconds

    async def _stored_lanes(self, length):
        if (lacking := length - len(self._stored) // self.callers) > 0:
            lanes = await self.lanes(lacking)
            await self.sweep(self.call, lanes)
            self._stored += itertools.chain(*lanes)
        return [self._stored[lane :: self.callers][:length] for lane in range(self.callers)]

    async def _time_misses(self, hits, misses):
        async def caller(number):
            own_hits, own_misses = hits[number], misses[number]
            # Half of them begin with a miss, or hits and misses would come in waves.
            if number % 2:
                for miss, hit in zip(own_misses, own_hits, strict=True):
                    answer = await self.call(miss)
                    await self.call(hit)
            else:
                for hit, miss in zip(own_hits, own_misses, strict=True):
                    await self.call(hit)
                    answer = await self.call(miss)
            return answer

        started = time.perf_counter()
        last_answers = await asyncio.gather(*map(caller, range(self.callers)))
        await self.drain()
        both = time.perf_counter() - started
        self._forget_copies()
        started = time.perf_counter()
        await self.sweep(self.call, hits)
        return both - (time.perf_counter() - started), last_answers


class LoneMisses(MissesAmongHits):
    """How long one caller waits for a miss that follows a hit in Redis. It is a latency, not a throughput."""

    async def _time_misses(self, hits, misses):
        seconds = 0
        for hit, miss in zip(*hits, *misses, strict=True):
            await self.call(hit)
            started = time.perf_counter()
            answer = await self.call(miss)
            seconds += time.perf_counter() - started
        await self.drain()
        return seconds, [answer]


class FirstHits(Workload):
    """Hits on what Redis holds and this process has not seen, as after another process has loaded it."""

    async def start(self, adapter):
        self._forget_copies = adapter.forget_copies
        self.call = styles.positional(adapter, self.database)

    async def lanes(self, length):
        lanes = await super().lanes(length)
        await self.sweep(self.call, lanes)
        self._forget_copies()
        return lanes

    async def check(self, lanes, last_answers, loads):
        require(loads == 0, "called the loader on what should be a hit")
        self.check_answers(lanes, last_answers)


class Invalidations(Workload):
    async def start(self, adapter):
        self._get = styles.template(adapter, self.database)
        self.call = adapter.invalidator(self._get)

    async def lanes(self, length):
        lanes = await super().lanes(length)
        ids = [user_id for lane in lanes for user_id in lane]
        await self.sweep(self._get, [ids[first::64] for first in range(min(64, len(ids)))])
        return lanes

    async def check(self, lanes, last_answers, loads):
        loads_before = self.database.loads
        await self.sweep(self._get, [lane[-1:] for lane in lanes])
        require(self.database.loads - loads_before == len(lanes), "served an invalidated value")


class Gets(Hits):
    async def start(self, adapter):
        get, store = adapter.get_and_set()
        for user_id in range(self._keys):
            await store(f"user:{user_id}", self.database.value_of(user_id))
        self.call = lambda user_id: get(f"user:{user_id}")


class Sets(Workload):
    async def start(self, adapter):
        self._get, store = adapter.get_and_set()
        self.call = lambda user_id: store(f"user:{user_id}", self.database.value_of(user_id))

    async def check(self, lanes, last_answers, loads):
        self.check_answers(lanes, [await self._get(f"user:{lane[-1]}") for lane in lanes])


class Batches(Workload):
    """Each call is for a list of ids that were never used."""

    def __init__(self, size):
        super().__init__()
        self.units_per_call = size

    async def start(self, adapter):
        async def get_users(user_ids: list[int]):
            return {user_id: self.database.load(user_id) for user_id in user_ids}

        self.call = adapter.cached_many(get_users)

    async def lanes(self, length):
        size = self.units_per_call
        [ids] = await super().lanes(length * size)
        return [[list(ids[first : first + size]) for first in range(0, len(ids), size)]]

    def check_answers(self, lanes, last_answers):
        [lane], [answer] = lanes, last_answers
        right = all(answer.get(user_id) == self.database.value_of(user_id) for user_id in lane[-1])
        require(right, "gave a wrong answer")


class BatchMisses(Batches):
    async def check(self, lanes, last_answers, loads):
        require(loads == len(lanes[0]) * self.units_per_call, "did not load each key once")
        self.check_answers(lanes, last_answers)
        loads_before = self.database.loads
        await self.call(lanes[0][-1])
        require(self.database.loads == loads_before, "did not store what it loaded")


class FirstBatchHits(FirstHits, Batches):
    async def start(self, adapter):
        self._forget_copies = adapter.forget_copies
        await Batches.start(self, adapter)


class BatchHits(Batches):
    async def start(self, adapter):
        await super().start(adapter)
        self._ids = list(range(self.units_per_call))
        for first in range(0, len(self._ids), 10_000):  # Larger fills pass some peers' default timeouts.
            await self.call(self._ids[first : first + 10_000])

    async def lanes(self, length):
        return [[self._ids] * length]

    async def check(self, lanes, last_answers, loads):
        require(loads == 0, "called the loader on what should be a hit")
        self.check_answers(lanes, last_answers)
