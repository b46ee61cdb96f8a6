"""Two processes read the same keys while one of them, both, or another program commits.

Each round compares the cached values with uncached ones from before and after its write. A read that begins
once the write is *due* must equal the latter. A write is due

- in the process that made it, and in one with no memory tier, when `commit()` has returned;
- in another process with a memory tier, when a message has arrived that was sent after that;
- if another program made it, when the outbox is empty, and such a message has arrived;
- if the operator made it, likewise, once the cache shows that operation in the operator's log.

The seed fixes the keys and the writes, but not how they interleave.
"""

import asyncio
import multiprocessing
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, suppress
from random import Random
from time import monotonic
from typing import NamedTuple

from sqlalchemy import create_engine, make_url, text
from sqlalchemy.exc import DBAPIError, IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm.exc import StaleDataError

from tests.support import Worker
from tests.support.waiting import PATIENCE

from . import forum, writes
from .operator import LOG, OPERATIONS, Operator
from .site import WAYS, Site, engine_for

_KEYS = 12  # in a round
_TASKS = 3
_WRITERS = [(0,), (1,), "outside", (0, 1), *[(0,), (1,)] * 5]  # round by round


class Outcome(NamedTuple):
    counts: Counter
    hits: Counter  # by function or rule
    stale: list
    failed_writes: list
    waits: dict  # the seconds from each commit's return until it was due, by the cause of the wait


class _Process:
    """Number 0 has a memory tier, and number 1 has none."""

    def __init__(self, number, pipe, operator, redis_url, database_url, seed, operate_every):
        self._number, self._pipe, self._operator, self._operate_every = number, pipe, operator, operate_every
        self._urls = redis_url, database_url
        self._outside = engine_for(database_url, pool_pre_ping=bool(operate_every))
        self._plan, self._own = Random(seed), Random(f"{seed}/{number}")
        self._round = self._operations = 0
        self._app = AsyncExitStack()
        self._outcome = Outcome(Counter(), Counter(), [], [], defaultdict(list))

    async def run(self, reads):
        counts, operations = self._outcome.counts, len(OPERATIONS) if self._operate_every else 0
        try:
            await self._start_app()
            while (
                counts["compared"] + await self._exchange(counts["compared"]) < reads
                or self._operations < operations
            ):
                await self._play_round()
        finally:
            await self._app.aclose()
            await self._outside.dispose()
        return self._outcome

    async def _start_app(self):
        options = {"memory_bytes": 0} if self._number else {}
        self._site = site = Site(*self._urls, pings=bool(self._operate_every), **options)
        self._messages = site.cache.cached(key="round", ttl=3600)(self._present_round)
        self._app.push_async_callback(site.close)
        await self._app.enter_async_context(site.cache)
        self._app.callback(self._count_hits)
        if self._number == 0:
            await self._messages()

    def _count_hits(self):
        for name, stats in self._site.cache.stats().loaders.items():
            if "_present_round" not in name and "last_operation" not in name:
                self._outcome.hits[name.rpartition(".")[2]] += stats.memory_hits + stats.redis_hits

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
        operation = None
        if self._operate_every and self._round % self._operate_every == self._operate_every - 1:
            operation = OPERATIONS[self._operations % len(OPERATIONS)]
            await site.last_operation()
        await self._exchange()

        self._round += 1
        reads, is_over = [], asyncio.Event()
        async with asyncio.TaskGroup() as group:
            for _ in range(0 if operation and operation.app.startswith("is ") else _TASKS):
                may_fail = operation and operation.app == "only reads"
                group.create_task(self._keep_reading(keys, reads, is_over, may_fail))
            playing = (
                self._operate(operation, keys, reads) if operation else self._write(writers, keys, reads)
            )
            what, returned, due = await playing
            is_over.set()
            reads += [await self._read(key) for key in keys]
        reads += [await self._read(key) for key in keys]  # once the loads that met the commit have ended

        after = await self._uncached(keys)
        self._compare([read for read in reads if read[0] >= due], after, what)
        counts = self._outcome.counts
        counts["changed results"] += sum(before[key] != after[key] for key in keys)
        counts["concurrent"] += sum(began < returned for began, _, _ in reads)
        cause = "old before the outbox" if operation or writers == "outside" else "old before the message"
        old = [began - returned for began, key, value in reads if began >= returned and value != after[key]]
        counts[cause] += sum(late < due - returned for late in old)
        if operation and old:
            self._outcome.waits[f"last old read, {operation.name}"].append(max(old))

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

    async def _operate(self, operation, keys, reads):
        """As `_write`. Process 1 asks the operator, and process 0 commits meanwhile."""
        self._operations += 1
        if operation.app == "is stopped":
            await self._app.aclose()
            await self._exchange()
        if self._number == 0:
            while operation.app == "writes" and not self._pipe.poll():
                await self._commit(is_alone=True)
        else:
            await _ask(self._operator, (operation.name, self._operations))
            self._outcome.counts["operations"] += 1
        returned = monotonic()
        if self._number == 1 and operation.name == "freeze":
            due = await self._follow_operation(operation, returned)
            reads += [await self._read(key) for key in keys]
            await _ask(self._operator, ("thaw", self._operations))
            await self._exchange(returned)
        else:
            theirs = await self._exchange(returned)
            returned = max(returned, theirs)
            if operation.app == "is stopped":
                await self._start_app()
            due = await self._follow_operation(operation, returned)
        await self._until(self._outbox_is_empty)
        await self._exchange()
        await (self._messages.invalidate() if self._number else self._until(self._has_heard))
        return operation.name, returned, due if self._number and operation.name == "freeze" else monotonic()

    async def _follow_operation(self, operation, returned):
        async def is_in_the_log():
            with suppress(DBAPIError, OSError):  # It may have joined a load from before a restart.
                return await self._site.last_operation() == self._operations

        await self._until(is_in_the_log)
        if self._number == 1:
            self._outcome.waits[operation.name].append(monotonic() - returned)
        if operation.takes_a_second:
            await asyncio.sleep(returned + 1 - monotonic())
        return monotonic()

    async def _commit(self, *, is_alone=False):
        (write,) = self._own.choices([*writes.WEIGHTS], writes.WEIGHTS.values())
        try:
            async with AsyncSession(self._site.engine) as session:
                await session.run_sync(write, self._own)
                await session.commit()
                self._outcome.counts["writes"] += 1
        except (IntegrityError, StaleDataError):  # a duplicate, or a row that another writer has deleted
            pass
        except DBAPIError as error:
            if not _is_a_clash(error, is_alone=is_alone):
                self._outcome.failed_writes.append(f"round {self._round}, {write.__name__}: {error}")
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
            is_there = await connection.scalar(text("SELECT to_regclass('asyncguard.outbox') IS NOT NULL"))
            is_empty = not (
                is_there and await connection.scalar(text("SELECT count(*) FROM asyncguard.outbox"))
            )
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

    async def _keep_reading(self, keys, reads, is_over, may_fail):
        pause = 0.001
        while not is_over.is_set():
            with suppress(*[Exception] if may_fail else []):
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
        return await _ask(self._pipe, message)


async def _ask(pipe, message):
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    pipe.send(message)
    loop.add_reader(pipe, readable.set)
    try:
        async with asyncio.timeout(3 * PATIENCE):
            await readable.wait()
    finally:
        loop.remove_reader(pipe)
    return pipe.recv()


def _is_a_clash(error, *, is_alone):
    """Whether it would have failed with no cache too. A deadlock with `install` is over a whole table."""
    if getattr(error.orig, "sqlstate", None) != "40P01":
        return "database is locked" in str(error)
    return not is_alone or "on relation" not in str(error) or "TRUNCATE" in str(error)


async def _work(number, pipe, operator, reads, *shared):
    try:
        return await _Process(number, pipe, operator, *shared).run(reads)
    finally:
        if number == 1:
            operator.send(None)


def compare(redis_url, database_url, *, reads, seed, within=100, server=None, operate_every=0):
    """Make the forum in this empty database, and play rounds until so many reads have been compared.

    With an `OperatedServer`, every so many rounds are the operator's, until it has done all that it can.
    """
    url = make_url(database_url)
    is_sqlite = url.get_backend_name() == "sqlite"
    engine = create_engine(url.set(drivername="sqlite" if is_sqlite else "postgresql+psycopg"))
    with engine.begin() as connection:
        setting = f"ALTER DATABASE {url.database} SET deadlock_timeout = '{1000 if server else 50} ms'"
        connection.exec_driver_sql("PRAGMA journal_mode = WAL" if is_sqlite else setting)
        forum.create(connection, Random(seed), LOG)
    engine.dispose()
    (ours, theirs), (orders, asking) = multiprocessing.Pipe(), multiprocessing.Pipe()
    shared = (asking, reads, redis_url, database_url, seed, operate_every)
    with (
        ours,
        theirs,
        orders,
        asking,
        Worker(_work, 0, ours, *shared) as first,
        Worker(_work, 1, theirs, *shared) as second,
    ):
        operator = server and Operator(server, url.database, first.pid)
        while orders.poll(within) and (order := orders.recv()):
            orders.send(operator.perform(*order))
        a, b = first.result(within=within), second.result(within=within)
    return Outcome(
        a.counts + b.counts,
        a.hits + b.hits,
        a.stale + b.stale,
        a.failed_writes + b.failed_writes,
        b.waits | a.waits,
    )
