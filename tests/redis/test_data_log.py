"""Data tags that a load learns from its results, and the log that tells if one was written meanwhile."""

import asyncio
from contextlib import AsyncExitStack
from contextvars import Context

import pytest

from asyncguard import Cache
from asyncguard._core.context.nesting import enclosing_dependencies
from asyncguard._core.store import Change
from tests.support.history import withhold_messages


class Process:
    """It hears no messages, so only Redis can tell it of another's write."""

    def __init__(self, url):
        self.cache = Cache(url, memory_bytes=0, redis_timeout=10) if url else Cache()
        self.cache._engine.origin.note(self, "a database")
        self.loads, self.reads, self.meanwhile = 0, [], None
        if url:
            withhold_messages(self.cache)

        @self.cache.cached(key="one", ttl=600)
        async def one() -> int:
            return await self.load()

        @self.cache.cached_many(key="many:{id}", ttl=600)
        async def many(ids: list[int]) -> dict[int, int]:
            return dict.fromkeys(ids, await self.load())

        self.one, self.many = one, many

    async def load(self):
        self.loads += 1
        if (meanwhile := self.meanwhile) is not None:
            self.meanwhile = None
            await asyncio.create_task(meanwhile(), context=Context())
        enclosing_dependencies().depend_on(self.reads)
        return self.loads

    async def write(self, *rows):
        tags = {*rows, *(row.partition(":")[0] for row in rows)}
        assert await self.cache._engine.tiers.change([Change("tag", tag, settle=0) for tag in tags])


@pytest.fixture(params=["redis", "cluster", "no Redis"])
async def both(request):
    url = None if request.param == "no Redis" else request.getfixturevalue(request.param).url
    reader = Process(url)
    writer = Process(url) if url else reader
    async with AsyncExitStack() as stack:
        for each in (reader, writer):
            await stack.enter_async_context(each.cache)
        yield reader, writer


def rows(table, count):
    return [f"${table}:id={id}" for id in range(count)]


@pytest.mark.parametrize("is_batch", [False, True])
@pytest.mark.parametrize("when", ["during", "after"])
@pytest.mark.parametrize(("row", "loads"), [("$a:id=1", 2), ("$a:id=2", 1), ("$b:id=1", 1)])
async def test_only_a_write_to_what_it_has_read_drops_it(both, row, loads, when, is_batch):
    reader, writer = both
    reader.reads = ["$a:id=1"]
    call = (lambda: reader.many([1, 2, 3])) if is_batch else reader.one
    await writer.write("$a:id=1")  # before the load, so it does not count
    reader.meanwhile = (lambda: writer.write(row)) if when == "during" else None
    await call()
    if when == "after":
        await writer.write(row)
    await call()
    await call()
    assert reader.loads == loads


@pytest.mark.parametrize(("table", "loads"), [("a", 2), ("b", 1)])
async def test_a_log_that_overflows_falls_back_to_tables(redis, table, loads):
    reader, writer = Process(redis.url), Process(redis.url)
    async with reader.cache, writer.cache:
        reader.reads, reader.meanwhile = ["$a:id=0"], lambda: writer.write(*rows(table, 12_000))
        for _ in range(3):
            await reader.one()
    assert (reader.loads, redis.client.zcard("asyncguard:{data-log}")) == (loads, 10_002)


async def test_a_log_that_was_lost_voids_the_load(redis):
    reader, writer = Process(redis.url), Process(redis.url)

    async def write_and_lose_the_log():
        await writer.write("$a:id=1")
        redis.client.delete("asyncguard:{data-log}")
        await writer.write("$b:id=1")

    async with reader.cache, writer.cache:
        reader.reads, reader.meanwhile = ["$a:id=1"], write_and_lose_the_log
        assert [await reader.one() for _ in range(3)] == [1, 2, 2]


async def test_with_too_many_rows_the_table_with_the_most_stands_for_them(both):
    reader, writer = both
    reader.reads = [*rows("a", 1000), *rows("b", 5)]
    await reader.one()
    await writer.write("$b:id=other")
    assert await reader.one() == 1
    await writer.write("$a:id=other")
    assert await reader.one() == 2
    await writer.write("$b:id=4")
    assert await reader.one() == 3
