"""Two processes read the same keys while one of them, both, or another program commits.

Each round compares the cached values with uncached ones from before and after its write. A read that begins
once the write is *due* must equal the latter. A write is due

- in the process that made it, and in one with no memory tier, when `commit()` has returned;
- in another process with a memory tier, when a message has arrived that was sent after that;
- if another program made it, when the outbox is empty, and such a message has arrived.

The seed fixes the keys and the writes, but not how they interleave.
"""

import asyncio
import multiprocessing
from collections import Counter
from contextlib import suppress
from random import Random
from time import monotonic
from typing import NamedTuple

from sqlalchemy import create_engine, make_url, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm.exc import StaleDataError

from tests.support import Worker
from tests.support.waiting import PATIENCE

from . import forum, writes
from .site import WAYS, Site, engine_for

_KEYS = 12  # in a round
_TASKS = 3
_WRITERS = [(0,), (1,), "outside", (0, 1), *[(0,), (1,)] * 5]  # round by round


class Outcome(NamedTuple):
    counts: Counter
    hits: Counter  # by function or rule
    stale: list
    waits: dict  # the seconds from each commit's return until it was due, by the cause of the wait


class _Process:
    """Number 0 has a memory tier, and number 1 has none."""

    def __init__(self, number, pipe, redis_url, database_url, seed):
        self._number, self._pipe = number, pipe
        self._site = site = Site(redis_url, database_url, **({"memory_bytes": 0} if number else {}))
        self._outside = engine_for(database_url)
        self._plan, self._own = Random(seed), Random(f"{seed}/{number}")
        self._round = 0
        self._messages = site.cache.cached(key="round", ttl=3600)(self._present_round)
        self._outcome = Outcome(Counter(), Counter(), [], {"message": [], "outside": []})

    async def run(self, reads):
        site, counts = self._site, self._outcome.counts
        try:
            async with site.cache:
                if self._number == 0:
                    await self._messages()
                while counts["compared"] + await self._exchange(counts["compared"]) < reads:
                    await self._play_round()
                for name, stats in site.cache.stats().loaders.items():
                    if "_present_round" not in name:
                        self._outcome.hits[name.rpartition(".")[2]] += stats.memory_hits + stats.redis_hits
        finally:
            await site.close()
            await self._outside.dispose()
        return self._outcome

    async def _play_round(self):
        plan, site = self._plan, self._site
        keys = [
            (plan.choice(WAYS), plan.randrange(len(site.queries)), plan.choice(forum.IDS))
            for _ in range(_KEYS)
        ]
        writers = _WRITERS[self._round % len(_WRITERS)]
        if writers == "outside" and site.engine.dialect.name == "sqlite":  # where they are not seen
            writers = (0, 1)
        before = await self._uncached(keys)
        # The rest are first loaded while the commit is under way.
        self._compare([await self._read(key) for key in keys[: _KEYS // 2]], before, "before the write")
        await self._exchange()

        self._round += 1
        reads, is_over = [], asyncio.Event()
        async with asyncio.TaskGroup() as group:
            for _ in range(_TASKS):
                group.create_task(self._keep_reading(keys, reads, is_over))
            what, returned, due = await self._write(writers, keys, reads)
            is_over.set()
            reads += [await self._read(key) for key in keys]
        reads += [await self._read(key) for key in keys]  # once the loads that met the commit have ended

        after = await self._uncached(keys)
        self._compare([read for read in reads if read[0] >= due], after, what)
        counts = self._outcome.counts
        counts["changed results"] += sum(before[key] != after[key] for key in keys)
        counts["concurrent"] += sum(began < returned for began, _, _ in reads)
        cause = "old before the outbox" if writers == "outside" else "old before the message"
        counts[cause] += sum(returned <= began < due and value != after[key] for began, key, value in reads)

    async def _write(self, writers, keys, reads):
        """Gives what was written, when the last commit returned, and when that was due here."""
        what, returned = "", 0
        await asyncio.sleep(self._own.random() / 200)
        if writers == "outside":
            what, returned = await self._write_outside() if self._number else ("", 0)
        elif self._number in writers:
            what, returned = await self._commit(), monotonic()
            reads.append(await self._read(self._own.choice(keys)))
        theirs, their_return = await self._exchange((what, returned))
        due = returned = max(returned, their_return)
        if self._number == 1:
            due = monotonic() if writers == "outside" else due
            await self._messages.invalidate()
        else:
            await self._until(self._has_heard)
            if writers != (0,):
                due = monotonic()
                self._outcome.waits["outside" if writers == "outside" else "message"].append(due - returned)
        return what + " " + theirs, returned, due

    async def _commit(self):
        (write,) = self._own.choices([*writes.WEIGHTS], writes.WEIGHTS.values())
        with suppress(DBAPIError, StaleDataError):  # a duplicate, or a clash with the other writer
            async with AsyncSession(self._site.engine) as session:
                await session.run_sync(write, self._own)
                await session.commit()
                self._outcome.counts["writes"] += 1
        return write.__name__

    async def _write_outside(self):
        sql = writes.statement("postgresql", self._own)
        with suppress(DBAPIError):
            async with self._outside.begin() as connection:
                await connection.execute(text(sql))
            self._outcome.counts["outside writes"] += 1
        returned = monotonic()
        await self._until(self._outbox_is_empty)
        return f"outside: {sql}", returned

    async def _outbox_is_empty(self):
        async with self._outside.connect() as connection:
            is_empty = not await connection.scalar(text("SELECT count(*) FROM asyncguard.outbox"))
        await asyncio.sleep(0 if is_empty else 0.01)
        return is_empty

    async def _present_round(self) -> int:
        return self._round

    async def _has_heard(self):
        """The former round's number stays in memory until the other process's message drops it."""
        return await self._messages() == self._round

    async def _until(self, is_true):
        async with asyncio.timeout(PATIENCE):
            while not await is_true():  # noqa: ASYNC110
                await asyncio.sleep(0.001)

    async def _keep_reading(self, keys, reads, is_over):
        pause = 0.001
        while not is_over.is_set():
            reads.append(await self._read(self._site.chance.choice(keys)))
            await asyncio.sleep(pause := min(pause * 1.3, 0.01))

    async def _read(self, key):
        return monotonic(), key, await self._site.cached(*key)

    async def _uncached(self, keys):
        return {key: await self._site.uncached(*key[1:]) for key in keys}

    def _compare(self, reads, truth, what):
        self._outcome.counts["compared"] += len(reads)
        for _, key, value in reads:
            if value != truth[key]:
                way, query, id = key
                name = self._site.queries[query].name
                place = f"process {self._number}, round {self._round}, {what}"
                self._outcome.stale.append(f"{place}: {way} of {name!r} for {id}: {value}, not {truth[key]}")

    async def _exchange(self, message=None):
        """Returns once the other process is here too, with its message."""
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        self._pipe.send(message)
        loop.add_reader(self._pipe, readable.set)
        try:
            async with asyncio.timeout(3 * PATIENCE):
                await readable.wait()
        finally:
            loop.remove_reader(self._pipe)
        return self._pipe.recv()


async def _work(number, pipe, redis_url, database_url, seed, reads):
    return await _Process(number, pipe, redis_url, database_url, seed).run(reads)


def compare(redis_url, database_url, *, reads, seed, within=100):
    """Make the forum in this empty database, and play rounds until so many reads have been compared."""
    url = make_url(database_url)
    is_sqlite = url.get_backend_name() == "sqlite"
    engine = create_engine(url.set(drivername="sqlite" if is_sqlite else "postgresql+psycopg"))
    with engine.begin() as connection:
        setting = f"ALTER DATABASE {url.database} SET deadlock_timeout = '50 ms'"
        connection.exec_driver_sql("PRAGMA journal_mode = WAL" if is_sqlite else setting)
        forum.create(connection, Random(seed))
    engine.dispose()
    ours, theirs = multiprocessing.Pipe()
    shared = (redis_url, database_url, seed, reads)
    with ours, theirs, Worker(_work, 0, ours, *shared) as first, Worker(_work, 1, theirs, *shared) as second:
        a, b = first.result(within=within), second.result(within=within)
    return Outcome(a.counts + b.counts, a.hits + b.hits, a.stale + b.stale, a.waits)
