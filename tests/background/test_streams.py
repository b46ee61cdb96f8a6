import asyncio
import subprocess
from contextvars import ContextVar
from datetime import date
from uuid import UUID, uuid4

import pytest

from asyncguard import Cache
from tests.support import Barrier, Event, eventually, fleet
from tests.support.subjects import Refused, SharedDatabase, Subject, becomes, promptly, serves

STREAM = "row-updates"


@pytest.fixture
async def cache(redis):
    async with Cache(redis.url, settle=0) as cache:
        yield cache


def send(server, *messages):
    with server.client.pipeline() as together:
        for fields in messages:
            together.xadd(STREAM, fields)
        together.execute()


def groups(server):
    return server.client.xinfo_groups(STREAM) if server.client.exists(STREAM) else []


async def all_acknowledged(server):
    def is_done():
        last = server.client.xinfo_stream(STREAM)["last-generated-id"]
        states = {(group["last-delivered-id"], group["pending"]) for group in groups(server)}
        return states == {(last, 0)}

    await eventually(is_done, within=15)


async def test_a_message_is_acknowledged_only_after_its_refresh(subject, redis, db):
    get = subject.one()
    get.refresh_from(STREAM)
    await get(1)
    db.value, hold = "new", db.hold()
    send(redis, {"id": 1, "source": "admin", b"\xff": b"\xff"})
    await hold.entered()
    assert groups(redis)[0]["pending"] == 1
    assert await promptly(get(1)) == "old"
    hold.release()
    await all_acknowledged(redis)
    assert await get(1) == "new"
    assert db.calls == [1, 1]


async def test_fields_are_converted_by_the_annotations(cache, redis):
    seen, shop = [], uuid4()

    @cache.cached(ttl=60)
    async def sales(shop: UUID, day: date, page: int = 1, *, net: bool):
        seen.append((shop, day, page, net))

    sales.refresh_from(STREAM)
    send(redis, {"shop": str(shop), "day": "2024-02-29", "net": "true"})
    await all_acknowledged(redis)
    assert seen == [(shop, date(2024, 2, 29), 1, True)]


async def test_a_message_that_does_not_convert_is_logged_and_skipped(simple, redis, db, caplog):
    simple.one().refresh_from(STREAM)
    send(redis, {"id": "seven"}, {"other": 1}, {"id": b"\xff"}, {"id": 7})
    await all_acknowledged(redis)
    assert db.calls == [7]
    assert caplog.text.count("skips the message") == 3


async def test_a_burst_for_one_key_is_merged(simple, redis, db):
    simple.one().refresh_from(STREAM)
    send(redis, *[{"id": 1}] * 500, {"id": 2})
    await all_acknowledged(redis)
    assert sorted(db.calls) == [1, 2]


async def test_a_message_during_a_refresh_causes_another(simple, redis, db):
    get, hold = simple.one(), db.hold()
    get.refresh_from(STREAM)
    send(redis, {"id": 1})
    await hold.entered()
    db.value = "new"
    send(redis, *[{"id": 1}] * 10)
    await eventually(lambda: groups(redis)[0]["pending"] == 11)
    hold.release()
    await all_acknowledged(redis)
    assert await get(1) == "new"


async def test_a_flow_of_messages_for_one_key_never_leaves_it_cold(redis):
    running = most_at_once = 0

    async def load(id: int):
        nonlocal running, most_at_once
        running += 1
        most_at_once = max(most_at_once, running)
        await asyncio.sleep(0.03)
        running -= 1
        return id

    async with Cache(redis.url) as one, Cache(redis.url) as other:
        for cache in (one, other):
            get = cache.cached(key="row:{id}", ttl=60)(load)
            get.refresh_from(STREAM)
        await get(1)
        await eventually(lambda: redis.client.info("clients")["blocked_clients"] == 2)
        for _ in range(40):
            send(redis, {"id": 1})
            await asyncio.sleep(0.005)
            assert redis.client.exists("asyncguard:row:1")
        await all_acknowledged(redis)
        assert groups(redis)[0]["consumers"] == 2
    assert most_at_once == 1


async def test_a_message_whose_refresh_fails_is_tried_again(simple, redis, db, caplog):
    get = simple.one(lock_ttl=0.5)
    get.refresh_from(STREAM)
    db.error = OSError("down")
    send(redis, {"id": 1})
    await eventually(lambda: "will be tried again" in caplog.text)
    db.error = None
    await all_acknowledged(redis)
    assert (await get.inspect(1)).value == "old"


async def test_a_loader_that_is_cancelled_from_within_does_not_stop_the_refreshes_of_its_key(cache, redis):
    calls = []

    @cache.cached(ttl=60, lock_ttl=0.5)
    async def get(id: int):
        calls.append(id)
        if len(calls) == 1:
            raise asyncio.CancelledError  # as from a shared future that another caller has cancelled
        return "new"

    get.refresh_from(STREAM)
    send(redis, {"id": 1})
    await eventually(lambda: calls)
    send(redis, {"id": 1})
    await all_acknowledged(redis)
    assert await get.peek(1) == "new"


async def test_a_4xx_drops_the_entry_and_is_not_tried_again(simple, redis, db):
    get = simple.one()
    get.refresh_from(STREAM)
    await get(1)
    db.error = Refused()
    send(redis, {"id": 1})
    await all_acknowledged(redis)
    with pytest.raises(Refused):
        await get(1)


async def test_it_needs_the_name_of_a_stream(simple):
    with pytest.raises(TypeError, match="takes the name of a stream"):
        simple.one().refresh_from()


async def test_a_message_just_after_a_flush_is_not_lost(simple, redis, db):
    simple.one().refresh_from(STREAM)
    await eventually(lambda: groups(redis))
    redis.flush()
    send(redis, {"id": 1})
    await all_acknowledged(redis)
    assert db.calls == [1]


async def test_a_new_group_skips_old_messages(simple, redis, db):
    redis.client.xadd(STREAM, {"id": 1}, id="1-1")
    simple.one().refresh_from(STREAM)
    send(redis, {"id": 2})
    await all_acknowledged(redis)
    assert db.calls == [2]


async def test_a_consumer_carries_on_after_a_restart_of_redis(own_redis, db):
    async with Cache(own_redis.url) as cache:
        get = Subject(cache, db).one()
        get.refresh_from(STREAM)
        await eventually(lambda: groups(own_redis))
        own_redis.restart()
        send(own_redis, {"id": 1})
        await db.reaches(1)


async def test_a_stream_on_a_cluster_is_followed_to_another_node(cluster, db):
    async with Cache(cluster.url) as cache:
        get = Subject(cache, db).one()
        get.refresh_from(STREAM)
        for id in (1, 2):
            node = cluster.node_of(STREAM)
            send(node, {"id": id})
            await becomes(get, id, value="old")
            await all_acknowledged(node)
            cluster.move_slot(STREAM)


async def test_every_object_and_partition_gets_every_message(redis):
    tenant, seen = ContextVar("tenant"), set()
    async with Cache(redis.url, partition=tenant.get) as cache:

        class Table:
            def __init__(self, name):
                self.name = name

            @cache.cached(key="{self.name}:{id}", ttl=60)
            async def get(self, id: int):
                seen.add((tenant.get(), self.name))

        pairs = {(name, table) for name in ("ann", "bob") for table in ("users", "orders")}
        for name, table in pairs:
            tenant.set(name)
            Table(table).get.refresh_from(STREAM)
        send(redis, {"id": 1})
        await eventually(lambda: seen == pairs)


async def test_a_disabled_cache_invalidates_without_loading(simple, redis, db):
    get = simple.one()
    await get(1)
    async with Cache(redis.url, enabled=False) as disabled:
        Subject(disabled, db).one().refresh_from(STREAM)
        send(redis, {"id": 1})
        await becomes(get, 1, state="missing")
    assert db.calls == [1]


async def test_a_cache_with_no_redis_warns_and_works(db, caplog):
    async with Cache() as cache:
        get = Subject(cache, db).one()
        get.refresh_from(STREAM)
        await eventually(lambda: "has no Redis" in caplog.text)
        assert await get(1) == "old"


async def consume(url, ready, stop):
    db = SharedDatabase(url)
    async with Cache(url, memory_ttl=60) as cache:

        @cache.cached(key="row:{id}", ttl=60, lock_ttl=0.5)
        async def get(id: int):
            if (value := db.read()) == "hang":
                await asyncio.Event().wait()
            return value

        get.refresh_from(STREAM)
        assert await get(1) == "old"
        await ready.wait()
        await serves(get, 1, "new", within=20)
        await stop.wait()


async def test_an_xadd_from_redis_cli_is_one_load_and_every_process_serves_it(redis):
    db, ready, stop = SharedDatabase(redis.url), Barrier(4), Event()
    db.write("old")
    with fleet(3, consume, redis.url, ready, stop) as workers:
        await ready.wait()
        db.write("new")
        command = ["redis-cli", "-u", redis.url, "XADD", STREAM, "*", "id", "1"]
        await asyncio.to_thread(subprocess.run, command, check=True, capture_output=True)
        await all_acknowledged(redis)
        stop.set()
        workers.results()
    assert len(db.loaders()) == 2


async def test_a_consumer_killed_mid_refresh_loses_no_message(redis):
    db, ready, stop = SharedDatabase(redis.url), Barrier(3), Event()
    db.write("old")
    with fleet(2, consume, redis.url, ready, stop) as workers:
        await ready.wait()
        db.write("hang")
        send(redis, {"id": 1})
        await eventually(lambda: len(db.loaders()) == 2)
        victim, survivor = sorted(workers, key=lambda worker: worker.pid != db.loaders()[1])
        db.write("new")
        victim.kill()
        await all_acknowledged(redis)
        stop.set()
        survivor.result()
        assert db.loaders()[2:] == [survivor.pid]
