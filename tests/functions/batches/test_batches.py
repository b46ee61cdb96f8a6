import asyncio
from collections import deque

import pytest

from asyncguard import Cache
from tests.support.subjects import Subject, becomes, stats


def old(*ids):
    return dict.fromkeys(ids, "old")


async def test_one_call_loads_only_what_is_missing(subject, db):
    get = subject.many()
    assert await get([1, 2]) == old(1, 2)
    assert list(await get([4, 2, 3, 1])) == [4, 2, 3, 1]
    assert await get([1, 2, 3, 4]) == old(1, 2, 3, 4)
    assert await get([]) == {}
    assert db.calls == [[1, 2], [4, 3]]


async def test_an_id_that_is_left_out_is_cached_as_absent(subject, db):
    get = subject.many()
    assert await get([1, -1]) == await get([1, -1]) == old(1)
    assert db.calls == [[1, -1]]
    assert 50 < (await get.inspect(-1)).life_left <= 60


async def test_an_absent_id_is_asked_for_again_after_null_ttl(simple, db):
    get = simple.many(null_ttl=0.02)
    await get([1, -1])
    await asyncio.sleep(0.02)
    await get([1, -1])
    assert db.calls == [[1, -1], [-1]]


async def test_duplicates_and_ids_as_text_are_loaded_once_and_answered_as_given(subject, db):
    get = subject.many()
    for _ in range(2):
        assert await get([1, "1", 1, "2", 2]) == old(1, "1", "2", 2)
    assert db.calls == [[1, "2"]]


async def test_falsy_values_are_values_and_no_caller_sees_anothers_changes(cache):
    rows = {1: 0, 2: "", 3: False, 4: []}

    @cache.cached_many(key="row:{id}", ttl=60)
    async def get(ids: list[int]):
        return {**rows, 4: [], 99: "unasked"}

    for _ in range(3):
        result = await get(iter(rows))
        assert result == rows
        result[4].append("changed")


async def test_entries_are_shared_with_a_cached_function(subject, db):
    one, many = subject.one(), subject.many()
    await one(1)
    assert await many([1, 2, -1]) == old(1, 2)
    assert (await one(2), await one(-1)) == ("old", None)
    db.value = "new"
    await one.invalidate(1)
    assert await many([1, 2]) == {1: "new", 2: "old"}
    await many.invalidate([1, 2])
    assert await one(2) == "new"
    await one.clear()
    await many([2])
    assert db.calls == [1, [2, -1], [1], 2, [2]]


async def test_entries_with_more_tags_are_shared_and_still_invalidated(simple, cache, db):
    one, many = simple.one(tags="rows"), simple.many()
    await one(1)
    assert await many([1]) == old(1)
    db.value = "new"
    await cache.invalidate_tags("rows")
    assert await many([1]) == {1: "new"}
    assert db.calls == [1, [1]]


async def test_a_warm_entry_is_a_hit_past_its_ttl(simple, db):
    one = simple.one(ttl=0.02)
    one.keep_warm(1, every=60)
    await becomes(one, 1, warm=True)
    await asyncio.sleep(0.02)
    assert await simple.many()([1]) == old(1)
    assert db.calls == [1]


async def test_the_filter_keeps_unknown_ids_from_the_loader(subject, cache, db):
    rows = cache.bloom("rows", capacity=1000)
    await rows.rebuild([1, 2])
    get = subject.many(bloom=rows)
    assert await get([1, 3, "2", 4]) == old(1, "2")
    assert await get([3, 4]) == {}
    assert stats(cache).rejected == 4
    await get.invalidate([3])
    assert await get([3, 4]) == old(3)
    assert db.calls == [[1, "2"], [3]]


@pytest.mark.parametrize(("template", "tag"), [("of:{id}", "of:2"), ("of:{result.real}", "of:20")])
async def test_a_tag_drops_only_its_own_ids_even_during_their_load(cache, db, template, tag):
    @cache.cached_many(key="row:{id}", ttl=60, tags=template)
    async def get(ids: list[int]):
        return {id: id * 10 for id in await db.load(ids)}

    hold = db.hold()
    loading = asyncio.create_task(get([1, 2, -1]))
    await hold.entered()
    await cache.invalidate_tags(tag)
    hold.release()
    assert await loading == await get([1, 2, -1]) == await get([1, 2]) == {1: 10, 2: 20}
    await cache.invalidate_tags(tag)
    await get([1, 2])
    assert db.calls == [[1, 2, -1], [2], [2]]


async def test_the_fence_refuses_only_the_id_that_was_invalidated(subject, db):
    get, hold = subject.many(), db.hold()
    loading = asyncio.create_task(get([1, 2]))
    await hold.entered()
    db.value = "new"
    await get.invalidate(2)
    hold.release()
    await loading
    assert await get([1, 2]) == {1: "old", 2: "new"}


class Ids(list):
    pass


@pytest.mark.parametrize("container", [deque, dict.fromkeys, Ids])
@pytest.mark.parametrize("is_batch", [False, True])
async def test_invalidate_takes_other_containers_of_ids(cache, container, is_batch):
    @cache.cached(key="row:{id}", ttl=60)
    async def one(id: int):
        return "one"

    @cache.cached_many(key="row:{id}", ttl=60)
    async def many(ids):
        return dict.fromkeys(ids, "many")

    await many([1, 2, 3])
    await (many if is_batch else one).invalidate(container([1, 2]))
    assert [await one(id) for id in (1, 2, 3)] == ["one", "one", "many"]


async def test_an_error_is_raised_and_not_stored(subject, db):
    get, db.error = subject.many(), OSError("down")
    with pytest.raises(OSError, match="down") as raised:
        await get(list(range(100)))
    assert len(raised.traceback) < 40
    db.error = None
    assert await get([1]) == old(1)


async def test_an_error_is_hidden_only_if_every_id_has_an_older_value(simple, db, caplog):
    get = simple.many(ttl=0.02, stale_if_error=60)
    await get([1, 2])
    await asyncio.sleep(0.02)
    db.error = OSError("down")
    assert await get([1, 2]) == old(1, 2)
    assert caplog.text.count("older value is served") == 1
    with pytest.raises(OSError, match="down"):
        await get([1, 2, 3])


async def test_a_ttl_function_that_fails_for_one_row_does_not_lose_the_others(cache):
    @cache.cached_many(key="row:{id}", ttl=lambda value: 60 / value)
    async def get(ids: list[int]):
        return {id: id for id in ids}

    with pytest.raises(ZeroDivisionError):
        await get([1, 0, 2])
    assert [(await get.inspect(id)).value for id in (1, 2)] == [1, 2]


async def test_wrong_arguments_and_results_are_named(cache):
    @cache.cached_many(key="row:{id}", ttl=60)
    async def get(ids: list[int]):
        return list(ids)

    with pytest.raises(TypeError, match="list of ids"):
        await get(1)
    with pytest.raises(TypeError, match="must return a dict"):
        await get([1])


async def test_junk_and_other_versions_are_misses(redis, db):
    async with Cache(redis.url, memory_bytes=0) as cache:
        get = Subject(cache, db).many()
        await Subject(cache, db).many(version=2)([5])
        await get([1, 2, 3, 4])
        redis.client.set("asyncguard:row:1", "junk")
        redis.client.set("asyncguard:row:2", "")
        redis.client.setrange("asyncguard:row:3", redis.client.strlen("asyncguard:row:3") - 4, b"\xc1")
        for _ in range(2):
            assert await get([1, 2, 3, 4, 5]) == old(1, 2, 3, 4, 5)
        assert db.calls[2:] == [[1, 2, 3, 5]]


@pytest.mark.parametrize("memory_bytes", [0, 1 << 26])
@pytest.mark.parametrize("servers", ["redis", "cluster"])
async def test_a_long_list_keeps_each_value_with_its_id(request, servers, memory_bytes):
    url, calls = request.getfixturevalue(servers).url, []
    ids = list(range(3001 if servers == "redis" else 1100))

    async def load(ids: list[int]):
        calls.append(ids)
        return {id: [id] for id in ids}

    async with Cache(url) as other, Cache(url, memory_bytes=memory_bytes) as cache:
        get = cache.cached_many(key="row:{id}", ttl=60)(load)
        await other.cached_many(key="row:{id}", ttl=60)(load)(ids[::3])
        await get(ids[1::3])
        for _ in range(2):
            assert await get(ids) == {id: [id] for id in ids}
    assert calls == [ids[::3], ids[1::3], ids[2::3]]


async def test_hits_from_redis_take_one_command_for_hundreds_of_ids(redis, db):
    async with Cache(redis.url, memory_bytes=0) as cache:
        get = Subject(cache, db).many()
        await get(list(range(1000)))
        redis.reset_commands()
        await get(list(range(1000)))
        commands = redis.commands()
        assert (commands["mget"], commands["eval"]) == (2, 0)


async def test_a_batch_works_while_redis_is_away(own_redis, db):
    async with Cache(own_redis.url) as cache:
        get = Subject(cache, db).many()
        await get([1])
        own_redis.kill()
        assert await asyncio.gather(get([2, 3]), get([3, 2])) == [old(2, 3)] * 2
        assert await get([2, 3]) == old(2, 3)
        assert sorted(id for call in db.calls for id in call) == [1, 2, 3]


@pytest.mark.parametrize("version", [None, 2, "v" * 40])
async def test_values_of_every_size_are_hits_in_one_command(redis, version):
    rows = {size: "x" * size for size in (0, 250, 260, 70_000)}
    async with Cache(redis.url, memory_bytes=0) as cache:

        @cache.cached_many(key="row:{id}", ttl=60, version=version)
        async def get(ids: list[int]):
            return rows

        await get([*rows, -1])
        redis.reset_commands()
        assert await get([*rows, -1]) == rows
        commands = redis.commands()
        assert (commands["mget"], commands["eval"]) == (1, 0)
