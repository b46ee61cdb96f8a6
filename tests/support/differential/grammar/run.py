"""Each round draws some queries on a few tables, and compares all their answers after each of its writes.

One task does all, so a seed gives the same run each time. The races are staged: a load may stop after a query
until a write has committed.
"""

import asyncio
import contextvars
import itertools
from collections import Counter
from contextlib import suppress
from random import Random

from sqlalchemy import create_engine, event, make_url
from sqlalchemy.exc import NoSuchColumnError
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session
from sqlalchemy.orm.exc import ObjectDeletedError
from sqlalchemy.util import await_only, greenlet_spawn

from asyncguard import Cache
from asyncguard.sqlalchemy import watch

from . import schema
from .orm import draw_orm
from .sql import draw_sql
from .writes import refill, write

_QUERIES, _WRITES = 12, 20  # in a round
_MOST_STATEMENTS = 300  # of one query
_LONG = 3600  # It outlasts the run, so expiry hides no stale value.


def engines(url, has_foreign_keys):
    """The engine to watch, and its sync face, which works under `greenlet_spawn` with any driver."""
    made = (create_async_engine if make_url(url).get_dialect().is_async else create_engine)(url)
    engine = getattr(made, "sync_engine", made)
    if engine.dialect.name == "sqlite":

        @event.listens_for(engine, "connect")
        def prepare(connection, _):
            for pragma in (f"foreign_keys = {has_foreign_keys}", "synchronous = OFF", "journal_mode = WAL"):
                connection.cursor().execute(f"PRAGMA {pragma}")

    return made, engine


def _answer(engine, query):
    statements = itertools.count()

    def stop_a_cycle(*_):
        if next(statements) > _MOST_STATEMENTS:
            raise RecursionError

    with Session(engine) as session:
        event.listen(session.connection(), "before_cursor_execute", stop_a_cycle)
        try:
            return query(session)
        except (NoSuchColumnError, RecursionError) as error:
            return type(error).__name__  # The ORM fails on a few mixtures of loaders, with no cache too.


class _Run:
    def __init__(self, cache, engine, unwatched, seed):
        self.counts, self.stale = Counter(), []
        self._engine, self._unwatched, self._random = engine, unwatched, Random(seed)
        self._queries, self._tables, self._written = [], (), []
        self._race_after = 0  # so many more statements
        event.listen(engine, "after_cursor_execute", self._after_statement)

        @cache.cached(key="call:{number}", ttl=_LONG)
        async def call(number: int) -> str:
            return await self._load(number)

        @cache.cached(key="nested:{number}", ttl=_LONG)
        async def nested(number: int) -> str:
            return await call(number)

        @cache.cached_many(key="batch:{number}", ttl=_LONG)
        async def batch(numbers: list[int]) -> dict[int, str]:
            return {number: await self._load(number) for number in numbers}

        async def in_a_batch(number):
            return (await batch([number]))[number]

        self._ways = [call] * 5 + [nested, in_a_batch]

    async def play_round(self):
        random, dialect = self._random, self._engine.dialect.name
        self._tables = random.choice(schema.GROUPS)
        await greenlet_spawn(refill, self._engine, random)
        numbers = range(len(self._queries), len(self._queries) + _QUERIES)
        for _ in numbers:
            is_orm = random.random() < 0.2
            drawn = draw_orm(random, self._tables) if is_orm else draw_sql(random, dialect, self._tables)
            self._queries.append(drawn)
        self.counts["queries"] += _QUERIES
        answers = {}
        for _ in range(_WRITES):
            for number in numbers:
                answer = await self._compare(number)
                self.counts["changed answers"] += answers.get(number, answer) != answer
                answers[number] = answer
            self._written.clear()
            await greenlet_spawn(self._write)

    async def _compare(self, number):
        described, query = self._queries[number]
        read = self._ways[number % len(self._ways)]
        if self._random.random() < 0.04:
            await self._race(read, number)
        loads = self.counts["loads"]
        cached, answer = await read(number), await greenlet_spawn(_answer, self._unwatched, query)
        self.counts["compared"] += 1
        self.counts["hits"] += self.counts["loads"] == loads
        if cached != answer:
            self.stale.append(f"{described}\n  after {self._written}\n  gave {cached}\n  not {answer}")
        return answer

    async def _load(self, number):
        self.counts["loads"] += 1
        return await greenlet_spawn(_answer, self._engine, self._queries[number][1])

    async def _race(self, read, number):
        """Commit during a load, whose own answer may then be old, or mixed."""
        await greenlet_spawn(self._write)  # so that there is more often a load
        self._race_after = self._random.choice([1, 1, 1, 2, 3])
        with suppress(ObjectDeletedError):
            await read(number)
        if self._race_after:  # The writes of a seed must not depend on what is a hit.
            self._race_after = 0
            await greenlet_spawn(self._write)

    def _after_statement(self, *_):
        if self._race_after:
            self._race_after -= 1
            if not self._race_after:
                self.counts["races"] += 1
                await_only(asyncio.create_task(greenlet_spawn(self._write), context=contextvars.Context()))

    def _write(self):
        self._written += write(self._engine, self._random, self._tables)
        self.counts["writes"] += 1


async def compare(redis_url, database_url, *, reads, seed, has_foreign_keys=True, **options):
    """Make the tables in this empty database, and compare so many reads. Gives counts and stale reads."""
    (watched, engine), (_, unwatched) = (engines(database_url, has_foreign_keys) for _ in range(2))

    def create():
        with unwatched.begin() as connection:
            schema.create(connection, has_foreign_keys=has_foreign_keys)

    await greenlet_spawn(create)
    await greenlet_spawn(unwatched.dispose)
    cache = Cache(redis_url, redis_timeout=10, memory_ttl=_LONG, settle=0, **options)
    watch(cache, watched)
    try:
        async with cache:
            run = _Run(cache, engine, unwatched, seed)
            while run.counts["compared"] < reads and not run.stale:
                await run.play_round()
    finally:
        for each in (engine, unwatched):
            await greenlet_spawn(each.dispose)
    return run.counts, run.stale
