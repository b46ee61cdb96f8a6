import asyncio
import itertools
import time

import pytest
from redis import Redis

from asyncguard import Cache
from tests.support import Barrier, eventually, fleet
from tests.support.counts import waiting
from tests.support.subjects import Subject, becomes, promptly


async def held(db, call):
    hold = db.hold()
    task = asyncio.create_task(call)
    await hold.entered()
    return hold, task


async def test_a_batch_loads_what_is_free_and_waits_for_the_rest(subject, db):
    one, many = subject.one(), subject.many()
    hold, single = await held(db, one(2))
    batch = asyncio.create_task(many([1, 2, 3]))
    await db.reaches(2)
    hold.release()
    assert (await single, len(await batch)) == ("old", 3)
    assert db.calls == [2, [1, 3]]


async def ask_for(url, ids_by_turn, start, both_loading):
    calls = []
    async with Cache(url) as cache:

        @cache.cached_many(key="row:{id}", ttl=60)
        async def get(ids: list[int]):
            calls.append(ids)
            await both_loading.wait()
            return {id: -id for id in ids}

        async with asyncio.timeout(20):
            with Redis.from_url(url) as client:
                ids = ids_by_turn[client.incr("turn") - 1]
            await start.wait()
            assert await get(ids) == {id: -id for id in ids}
    return calls


def test_two_processes_with_overlapping_lists_in_opposite_orders(redis):
    lists = [list(range(1500)), list(range(1999, 499, -1))]
    with fleet(2, ask_for, redis.url, lists, Barrier(2), Barrier(2)) as workers:
        (first,), (second,) = workers.results()
    assert sorted(first + second) == list(range(2000))


async def test_many_overlapping_batches_under_one_slot(simple, db):
    get = simple.many(max_loads=1)
    lists = [list(ids) for ids in itertools.permutations(range(6), 3)]
    results = await promptly(asyncio.gather(*map(get, lists)))
    assert [list(result) for result in results] == lists
    assert sorted(itertools.chain(*db.calls)) == list(range(6))


async def test_max_loads_counts_calls_and_holds_up_only_those_who_need_a_load(simple, cache, db):
    rows = cache.bloom("rows", capacity=1000)
    await rows.rebuild([1, 2, 3, 4])
    get = simple.many(ttl=0.02, stale_while_revalidate=60, max_loads=1, bloom=rows)
    await get([1])
    await asyncio.sleep(0.02)
    hold, first = await held(db, get([2, 3]))
    queued = asyncio.create_task(get([4]))
    assert await promptly(get([1, 99])) == {1: "old"}
    assert db.calls == [[1], [2, 3]]
    hold.release()
    await promptly(asyncio.gather(first, queued))


async def test_a_load_that_hangs_gives_up_its_slot_at_takeover(simple, db):
    get = simple.many(max_loads=1, takeover=0.1)
    hold, hung = await held(db, get([1, 2]))
    assert len(await promptly(get([1, 2]))) == 2
    hold.release()
    await hung


async def test_a_waiting_batch_takes_over_from_a_cancelled_one_in_one_call(simple, db):
    get = simple.many()
    _, first = await held(db, get([1, 2, 3]))
    second = asyncio.create_task(get([4, 3, 2, 1]))
    await db.reaches(2)
    await becomes(get, 4, state="fresh")
    first.cancel()
    assert len(await promptly(second)) == 4
    assert db.calls == [[1, 2, 3], [4], [3, 2, 1]]


async def test_a_batch_holds_no_lock_that_it_is_not_loading(simple, db):
    one, many = simple.one(), simple.many()
    (_, first), (_, second) = await held(db, one(1)), await held(db, one(2))
    batch = asyncio.create_task(many([1, 2, 3]))
    await becomes(many, 3, state="fresh")
    hold = db.hold()
    first.cancel()
    await hold.entered()
    second.cancel()
    await asyncio.wait([first, second])
    assert await promptly(one(2)) == "old"
    hold.release()
    assert len(await batch) == 3


async def test_the_error_of_a_load_reaches_the_batch_that_waits_for_it(simple, db):
    one, many = simple.one(), simple.many()
    db.error = error = OSError("down")
    hold, single = await held(db, one(1))
    db.error = None
    batch = asyncio.create_task(many([1, 2]))
    await becomes(many, 2, state="fresh")
    await waiting(simple.cache, 1)
    hold.release()
    errors = await asyncio.gather(single, batch, return_exceptions=True)
    assert list(map(repr, errors)) == [repr(error)] * 2


@pytest.mark.parametrize("rival", [False, True], ids=["alone", "with a rival"])
async def test_a_cancellation_at_any_step_leaves_no_lock_slot_or_task(cache, rival):
    @cache.cached_many(key="row:{id}", ttl=60, max_loads=2, lock_ttl=60)
    async def get(ids: list[int]):
        for _ in range(10):
            await asyncio.sleep(0)
        return {id: id for id in ids}

    async def after(steps):
        for _ in range(steps):
            await asyncio.sleep(0)

    await get([-1])
    tasks = asyncio.all_tasks()
    for steps in range(100):
        ids = [3 * steps, 3 * steps + 1, 3 * steps + 2]
        rivals = [asyncio.create_task(get(ids[1:]))] if rival else []
        victim = asyncio.create_task(get(ids))
        await after(steps)
        victim.cancel()
        await asyncio.wait([victim])
        assert await promptly(get(ids)) == {id: id for id in ids}
        await promptly(asyncio.gather(*rivals))
    await eventually(lambda: asyncio.all_tasks() <= tasks)


async def test_a_loader_may_use_other_keys_but_not_its_own(cache):
    @cache.cached_many(key="row:{id}", ttl=60, max_loads=1)
    async def get(ids: list[int]):
        if ids == [1, 2]:
            await get([3])
        if ids == [4, 5]:
            await get([5])
        return {id: id for id in ids}

    assert await promptly(get([1, 2])) == {1: 1, 2: 2}
    with pytest.raises(RecursionError):
        await promptly(get([4, 5]))


async def test_a_plain_batch_called_in_the_loop_does_not_wait_for_that_loop(cache, db):
    @cache.cached_many(key="row:{id}", ttl=60)
    def many(ids: list[int]):
        return db.load_blocking(ids)

    many([2])
    hold, single = await held(db, Subject(cache, db).one()(1))
    began = time.monotonic()
    assert len(many([1, 2, 3])) == 3
    assert time.monotonic() - began < 4
    hold.release()
    await single
