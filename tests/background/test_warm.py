import asyncio
import os
import threading
import time
from contextvars import ContextVar

import pytest

from asyncguard import Cache
from asyncguard._background import warm
from tests.support import Event, eventually, fleet
from tests.support.subjects import Refused, SharedDatabase, Subject, becomes, promptly, serves

KEY = "asyncguard:row:1"


@pytest.fixture(autouse=True)
def _quick_beats(monkeypatch):
    monkeypatch.setattr(warm, "_BEAT", 0.05)
    monkeypatch.setattr(warm, "_FIRST_RETRY", 0.1)


async def warmed(get, every=3600):
    job = get.keep_warm(1, every=every)
    await becomes(get, 1, warm=True)
    return job


async def test_a_warm_key_is_loaded_unasked_and_again_each_period(subject, db):
    get = subject.one()
    await warmed(get, every=0.05)
    db.value = "new"
    await becomes(get, 1, value="new")


async def test_a_warm_key_outlives_its_ttl(simple, db):
    get = simple.one(ttl=0.05)
    await warmed(get)
    await asyncio.sleep(0.1)
    assert await get(1) == "old"
    assert db.calls == [1]


async def test_a_warm_key_has_no_expiry_until_its_last_keeper_stops(redis, db):
    async with Cache(redis.url) as reader:
        read = Subject(reader, db).one(ttl=0.05)
        async with Cache(redis.url) as last:
            async with Cache(redis.url) as first:
                await warmed(Subject(first, db).one(ttl=0.05))
                await warmed(Subject(last, db).one(ttl=0.05))
                await eventually(lambda: redis.client.zcard(f"asyncguard:warm:{{{KEY}}}") == 2)
            db.value = "new"
            await asyncio.sleep(0.1)
            assert redis.client.ttl(KEY) == -1
            assert await read(1) == "old"
        assert redis.client.ttl(KEY) > 0
        await serves(read, 1, "new")


async def test_ttl_applies_again_once_the_job_is_cancelled(db):
    async with Cache() as cache:
        get = Subject(cache, db).one(ttl=0.05)
        (await warmed(get)).cancel()
        db.value = "new"
        await serves(get, 1, "new")
        assert not (await get.inspect(1)).warm


async def test_reloads_longer_than_the_period_neither_overlap_nor_hold_up_readers(simple, db):
    get = simple.one(ttl=0.05)
    await warmed(get, every=0.02)
    hold = db.hold()
    await hold.entered()
    loads = len(db.calls)
    await asyncio.sleep(0.2)
    assert await promptly(get(1)) == "old"
    assert len(db.calls) == loads


async def test_a_warm_key_survives_a_failing_loader(simple, db, caplog):
    get = simple.one(ttl=0.05)
    await warmed(get, every=0.05)
    db.error = OSError("down")
    await eventually(lambda: any(record.exc_info for record in caplog.records))
    await asyncio.sleep(0.1)
    assert await get(1) == "old"
    db.error, db.value = None, "new"
    await becomes(get, 1, value="new", warm=True)


async def test_a_first_load_that_fails_is_tried_again_before_the_period_ends(simple, db):
    db.error, get = OSError("down"), simple.one()
    get.keep_warm(1, every=3600)
    await db.reaches(1)
    db.error = None
    await becomes(get, 1, warm=True)


async def test_a_4xx_ends_a_warm_value(simple, db):
    get = simple.one()
    await warmed(get, every=0.05)
    db.error = Refused()
    with pytest.raises(Refused):
        await serves(get, 1, "never")


@pytest.mark.parametrize("value", [object(), "x" * 2000], ids=["unencodable", "too large"])
async def test_a_value_that_cannot_be_stored_ends_the_former(simple, cache, db, value):
    cache.configure(max_size=1000)
    get = simple.one()
    await warmed(get, every=0.05)
    db.value = value
    await serves(get, 1, value)


@pytest.mark.parametrize("way", ["key", "tag"])
async def test_a_warm_key_comes_back_after_an_invalidation_has_settled(simple, cache, db, way):
    cache.configure(settle=0.2)
    get = simple.one(tags="rows")
    await warmed(get)
    db.value = "new"
    await (get.invalidate(1) if way == "key" else cache.invalidate_tags("rows"))
    await becomes(get, 1, value="new", warm=True, state="fresh")


@pytest.mark.parametrize("servers", ["redis", "cluster"])
async def test_a_warm_key_comes_back_after_a_flush(request, servers, db):
    servers = request.getfixturevalue(servers)
    async with Cache(servers.url) as cache:
        get = Subject(cache, db).one()
        await warmed(get)
        db.value = "new"
        servers.flush()
        await becomes(get, 1, value="new", warm=True)


async def test_a_key_that_a_mere_reader_refreshed_is_made_warm_again(redis, db):
    async with Cache(redis.url) as keeper, Cache(redis.url) as script:
        await warmed(Subject(keeper, db).one())
        db.value = "new"
        await Subject(script, db).one().refresh(1)
        await eventually(lambda: redis.client.ttl(KEY) == -1)


async def test_a_key_that_a_full_redis_cannot_reload_is_not_served_for_ever(own_redis, db):
    async with Cache(own_redis.url, memory_ttl=0.1) as cache:
        get = Subject(cache, db).one(ttl=0.05)
        await warmed(get, every=0.1)
        own_redis.fill()
        db.value = "new"
        await serves(get, 1, "new")
        own_redis.unfill()
        await becomes(get, 1, value="new", warm=True)


async def test_the_reloads_of_many_keys_are_spread_over_the_period(cache):
    times = {id: [] for id in range(20)}

    @cache.cached(ttl=60)
    async def get(id: int):
        times[id].append(time.monotonic())
        return id

    for id in times:
        get.keep_warm(id, every=3)
    await eventually(lambda: all(len(seen) > 1 for seen in times.values()), within=10)
    seconds = [seen[1] for seen in times.values()]
    assert max(sum(0 <= other - one < 0.3 for other in seconds) for one in seconds) <= 8


async def keep(url, every, stop):
    db = SharedDatabase(url)
    async with Cache(url) as cache:

        @cache.cached(key="row:{id}", ttl=0.1, lock_ttl=0.5, version=1)
        async def get(id: int):
            value = db.read()
            if value == f"hang {len(db.loaders())}":
                await asyncio.Event().wait()
            return f"{value} from {os.getpid()}"

        get.keep_warm(1, every=every)
        await stop.wait()


async def test_one_process_in_the_fleet_reloads_each_period(redis):
    db, stop = SharedDatabase(redis.url), Event()
    with fleet(3, keep, redis.url, 0.2, stop) as workers:
        await eventually(lambda: len(db.loaders()) >= 2, within=10)
        began, before = time.monotonic(), len(db.loaders())
        await eventually(lambda: len(db.loaders()) >= before + 6)
        assert time.monotonic() - began >= 5 * 0.2 - 0.1
        stop.set()
        workers.results()


async def test_a_warm_key_survives_the_death_of_the_process_that_was_reloading_it(redis, db):
    shared = SharedDatabase(redis.url)
    shared.write("hang 3")
    async with Cache(redis.url, memory_bytes=0) as cache:
        read = Subject(cache, db).one(ttl=0.1, version=1)
        with fleet(2, keep, redis.url, 0.2, Event()) as workers:
            await eventually(lambda: len(shared.loaders()) == 3, within=10)
            victim, survivor = sorted(workers, key=lambda worker: worker.pid != shared.loaders()[2])
            victim.kill()
            assert redis.client.ttl(KEY) == -1
            shared.write("new")
            await serves(read, 1, f"new from {survivor.pid}")
            assert db.calls == []
            survivor.kill()
            await serves(read, 1, "old")


async def test_each_partition_keeps_its_own_key_warm():
    tenant = ContextVar("tenant")
    async with Cache(partition=tenant.get) as cache:

        @cache.cached(ttl=60)
        async def get(id: int):
            return tenant.get()

        for name in ("ann", "bob"):
            tenant.set(name)
            get.keep_warm(1, every=60)
        for name in ("ann", "bob"):
            tenant.set(name)
            await becomes(get, 1, value=name)


async def test_a_tenant_that_the_loaders_thread_cannot_see_gets_no_other_tenants_value(caplog):
    local = threading.local()
    async with Cache(partition=lambda: getattr(local, "tenant", "nobody")) as cache:

        @cache.cached(ttl=60)
        def get():
            return getattr(local, "tenant", "nobody")

        local.tenant = "ann"
        get.keep_warm(every=60)
        await eventually(lambda: "ContextVar" in caplog.text)
        assert get.inspect().state == "missing"


@pytest.mark.parametrize("options", [{"key": "row", "ignore": "request"}, {"key": "row:{request.path}"}])
def test_background_work_refuses_what_may_belong_to_a_request(options):
    @Cache().cached(ttl=60, **options)
    async def get(request): ...

    with pytest.raises(TypeError, match="may belong to a request"):
        get.keep_warm(object(), every=1)
    with pytest.raises(TypeError, match="may belong to a request"):
        get.refresh_from("updates")


def test_a_wrong_period_or_argument_fails_where_it_is_written(db):
    get = Subject(Cache(), db).one()
    with pytest.raises(ValueError, match="every"):
        get.keep_warm(1, every=0)
    with pytest.raises(TypeError, match="id"):
        get.keep_warm(every=1)


async def test_asking_again_gives_the_same_job_until_it_is_cancelled(db):
    async with Cache() as cache:
        get = Subject(cache, db).one()
        job = get.keep_warm(1, every=60)
        assert get.keep_warm("1", every=60) is job
        job.cancel()
        assert get.keep_warm(1, every=60) is not job


async def test_each_variant_that_is_asked_for_is_kept_warm(cache):
    loaded = set()

    @cache.cached(key="flag:{value}", ttl=60)
    async def get(value):
        loaded.add(value)
        return value

    async with cache:
        job = get.keep_warm(True, every=3600)
        assert get.keep_warm("True", every=3600) is not job
        assert get.keep_warm(True, every=3600) is job
        await eventually(lambda: loaded == {True, "True"})


async def test_a_job_that_is_declared_in_a_bypass_follows_its_dependencies(cache):
    rows = ["old"]

    @cache.cached(key="inner:{id}", ttl=60)
    async def inner(id):
        return rows[0]

    @cache.cached(key="outer:{id}", ttl=60)
    async def outer(id):
        return await inner(id)

    async with cache:
        with cache.bypass():
            await warmed(outer)
        rows[0] = "new"
        await inner.invalidate(1)
        assert await outer(1) == "new"
