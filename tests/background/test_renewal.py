import asyncio
import itertools
import time
from contextvars import ContextVar

from asyncguard import Cache
from tests.support import Barrier, fleet
from tests.support.subjects import promptly

TTL, LOAD, DURATION = 2, 0.08, 10


async def test_one_reader_renews_an_entry_while_the_rest_get_the_current_value(simple, db, clock):
    get, slow = simple.one(ttl=60, jitter=0, lock_ttl=60, takeover=60), db.hold()
    first = asyncio.create_task(get(1))
    await slow.entered()
    clock.skip(10)  # a load this long is renewed half way through its life
    slow.release()
    await first
    clock.skip(30)
    db.value, hold = "new", db.hold()
    renewing = asyncio.create_task(get(1))
    await hold.entered()
    assert await promptly(get(1)) == "old"
    hold.release()
    assert await renewing == await get(1) == "new"
    assert len(db.calls) == 2


async def read_a_hot_key(url, memory_bytes, ready):
    loads, oldest, did_load = [], 0, ContextVar("did_load")
    async with Cache(url, memory_bytes=memory_bytes) as cache:

        @cache.cached(key="hot", ttl=TTL)
        async def get():
            did_load.set(True)
            began = time.monotonic()
            await asyncio.sleep(LOAD)
            loads.append((began, time.monotonic()))
            return loads[-1][1]

        async def reader(end):
            nonlocal oldest
            while (began := time.monotonic()) < end:
                did_load.set(False)
                oldest = max(oldest, began - await get())
                if not did_load.get():
                    waits.append(time.monotonic() - began)
                await asyncio.sleep(0.01)

        await get()
        await ready.wait()
        waits, merged_at_start = [], merged(cache)
        await asyncio.gather(*[reader(time.monotonic() + DURATION) for _ in range(25)])
        return loads, oldest, merged(cache) - merged_at_start, len(waits), max(waits)


def merged(cache):
    return sum(loader.merged for loader in cache.stats().loaders.values())


def test_fifty_readers_in_two_processes_never_wait_for_a_hot_key(redis):
    other_database = redis.url.removesuffix("0") + "1"
    with (
        fleet(2, read_a_hot_key, redis.url, 1 << 20, Barrier(2)) as with_memory,
        fleet(2, read_a_hot_key, other_database, 0, Barrier(2)) as without_memory,
    ):
        for workers in (with_memory, without_memory):
            loads, oldest, waited_for_a_load, reads, longest = zip(*workers.results(), strict=True)
            loads = sorted(itertools.chain(*loads))
            print(f"{len(loads)=} {sum(reads)=} {max(oldest)=:.3f} {max(longest)=:.3f}")
            assert DURATION / TTL <= len(loads) <= DURATION / TTL + 3
            assert all(later[0] - earlier[1] > TTL / 3 for earlier, later in itertools.pairwise(loads))
            assert sum(waited_for_a_load) == 0
            assert max(oldest) <= TTL
