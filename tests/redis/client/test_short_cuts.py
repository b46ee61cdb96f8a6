"""Each short cut around the pipeline is taken, and keeps the promises."""

import asyncio
import os
import time
from collections import defaultdict
from decimal import Decimal

import httpx
import pytest
from starlette.responses import PlainTextResponse

from asyncguard import Cache, CacheMiddleware, Rule, SignedPickle
from asyncguard._sync.portal import PORTAL
from tests.redis.app import running
from tests.support import eventually_sync


class Plain:
    """A plain function whose thread has come to read by itself."""

    def __init__(self, url, monkeypatch, **options):
        self.cache = Cache(url, memory_bytes=0, settle=0, **options)
        self.rows, self.loads, self.own_reads = defaultdict(lambda: "old"), 0, 0

        @self.cache.cached(key="row:{id}", tags="row:{id}", ttl=600)
        def get(id: int) -> str:
            self.loads += 1
            return self.rows[id]

        store = self.cache._engine.tiers.store
        look = store.look_blocking

        def counted(*args):
            entry = look(*args)
            self.own_reads += entry is not None
            return entry

        monkeypatch.setattr(store, "look_blocking", counted)
        self.get = get
        self.reads_by_itself()

    def reads_by_itself(self):
        before = self.own_reads
        eventually_sync(lambda: self.get(1) and self.own_reads > before)


@pytest.fixture
def plain(monkeypatch):
    made = []

    def make(url, **options):
        made.append(Plain(url, monkeypatch, **options))
        return made[-1]

    yield make
    for each in made:
        asyncio.run(each.cache.__aexit__(None, None, None))


@pytest.mark.parametrize("server", ["redis", "cluster"])
def test_a_thread_sees_every_kind_of_invalidation(request, plain, server):
    app = plain(request.getfixturevalue(server).url)
    drops = [lambda: app.get.invalidate(1), lambda: app.cache.sync.invalidate_tags("row:1"), app.get.clear]
    for number, drop in enumerate(drops):
        app.rows[1] = f"new {number}"
        assert drop()
        assert app.get(1) == f"new {number}"
        app.reads_by_itself()


def test_a_thread_does_not_read_ahead_of_a_queued_invalidation(own_redis, plain):
    app = plain(own_redis.url)
    own_redis.make_read_only()
    app.rows[1] = "new"
    assert app.get.invalidate(1) is False
    assert app.get(1) == "new"


def test_a_thread_waits_once_for_a_frozen_server(own_redis, plain):
    app = plain(own_redis.url, redis_timeout=0.3)
    own_redis.freeze()
    assert app.get(1) == "old"
    assert (app.cache.stats().redis, app.loads) == ("away", 2)
    own_redis.thaw()
    app.reads_by_itself()


def test_a_thread_does_not_read_a_restored_server_before_the_replay(own_redis, plain):
    app = plain(own_redis.url)
    own_redis.save()
    app.rows[1] = "new"
    assert app.get.invalidate(1)
    app.reads_by_itself()
    own_redis.restart()
    before = app.own_reads
    while app.own_reads == before:
        assert app.get(1) == "new"
        time.sleep(0.005)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_the_child_of_a_fork_leaves_its_parents_connection_alone(redis, plain):
    app = plain(redis.url)
    app.rows[2] = "two"
    app.get(2)
    if (child := os.fork()) == 0:
        os._exit(int({app.get(2) for _ in range(300)} != {"two"}))
    assert {app.get(1) for _ in range(300)} == {"old"}
    assert os.waitpid(child, 0)[1] == 0


async def test_a_cancelled_lone_read_leaves_its_reply_to_nobody(redis):
    async with running(redis.url) as app:
        app.rows[2] = "two"
        for id in (1, 2, 1):
            await app.get(id)
        first = asyncio.create_task(app.get(1))
        await asyncio.sleep(0)
        first.cancel()
        assert (await app.get(2), app.loads) == ("two", 2)


async def test_a_function_that_only_missed_still_finds_what_is_stored(redis):
    async with running(redis.url) as one, running(redis.url, one.rows) as other:
        await other.get(100)
        for id in range(10):
            await one.get(id)
        redis.reset_commands()
        assert await one.is_cached(100)
        assert redis.commands()["eval"], "it asked for the lock at once"
        for _ in range(16):
            assert await one.is_cached(100)
        redis.reset_commands()
        assert await one.is_cached(100)
        assert not redis.commands()["eval"]


@pytest.mark.parametrize("loss", ["clear", "flush"])
async def test_a_load_is_stored_though_the_broad_tags_changed_since_they_were_held(redis, loss):
    async with running(redis.url) as one, running(redis.url, one.rows) as other:
        await one.get(1)
        await other.cache.clear() if loss == "clear" else redis.flush()
        await one.get(2)
        assert await other.is_cached(2)


async def test_a_clear_during_a_load_voids_it_though_its_tags_were_only_read(redis):
    async with running(redis.url) as one, running(redis.url, one.rows) as other:
        await one.get(1)
        call, resume = await one.paused_get(2)
        one.rows[2] = "new"
        await other.cache.clear()
        resume.set()
        await call
        assert await other.get(2) == "new"


@pytest.mark.parametrize("size", [10, 1 << 20])
async def test_a_confirmed_copy_is_still_each_callers_own_and_still_invalidated(redis, size):
    async with Cache(redis.url, memory_ttl=0.02, settle=0) as cache:
        rows = ["x" * size]

        @cache.cached(ttl=600, tags="rows")
        async def get() -> list[str]:
            return list(rows)

        for _ in range(3):
            for _ in range(20):
                (await get()).append("mine")
            await asyncio.sleep(0.03)  # memory_ttl must run out
            assert await get() == rows
        rows.append("new")
        await cache.invalidate_tags("rows")
        assert await get() == rows


LARGE = "x" * 200_000


@pytest.mark.parametrize("memory_bytes", [0, 1 << 24])
@pytest.mark.parametrize("codec", [{}, {"codec": SignedPickle("k" * 64)}], ids=["built in", "pickle"])
@pytest.mark.parametrize(
    "value", [LARGE, LARGE.encode(), (Decimal(1), LARGE.encode()), [{"a": LARGE}]], ids=type
)
async def test_a_large_value_is_decoded_in_place(redis, value, codec, memory_bytes):
    loads = []

    async def load():
        loads.append(1)
        return value

    for _ in range(2):
        async with Cache(redis.url, compress=False, memory_bytes=memory_bytes) as cache:
            get = cache.cached(key="large", ttl=60, **codec)(load)
            for _ in range(20):
                assert repr(await get()) == repr(value)
    assert len(loads) == 1


async def test_a_large_page_is_a_hit_and_passes_verification(redis, caplog):
    for verify in (0, 0, 1):
        async with Cache(redis.url, compress=False, verify=verify) as cache:
            app = CacheMiddleware(PlainTextResponse(LARGE), cache=cache, rules=[Rule("/", ttl=60)])
            async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://x") as client:
                answers = [await client.get("/", headers={"accept-encoding": "identity"}) for _ in range(2)]
        assert [answer.text for answer in answers] == [LARGE] * 2
    assert "hit" in answers[0].headers["cache-status"]
    assert not caplog.records


def test_a_thread_whose_lone_server_has_just_been_lost_leaves_the_read_to_the_loop(redis, plain):
    app = plain(redis.url)
    reads = app.cache._engine.tiers.store.links.get(PORTAL.loop).blocking_reads
    PORTAL.end_tasks()  # between the thread's choice of the connections and its read
    assert reads.mget(["asyncguard:row:1"]) is None
