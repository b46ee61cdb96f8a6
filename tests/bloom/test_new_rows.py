"""An invalidation that would drop a cached None also gets a new row past the filter."""

import asyncio

import httpx
import pytest
from sqlalchemy import NullPool, create_engine, text
from starlette.responses import Response

from asyncguard import Cache, CacheMiddleware, Rule
from asyncguard.sqlalchemy import watch
from tests.support import eventually

from .helpers import OPTIONS, whole

WAYS = {
    "key": lambda cache, user: cache.invalidate("user:2"),
    "own tag": lambda cache, user: cache.invalidate_tags("person:2"),
    "common tag": lambda cache, user: cache.invalidate_tags("people"),
    "cache.clear": lambda cache, user: cache.clear(),
    "f.clear": lambda cache, user: user.clear(),
}


class App:
    def __init__(self, cache, rows, **options):
        self.loads = []
        self.ids = cache.bloom("users", capacity=1000, source=lambda: list(rows), **options)

        @cache.cached(key="user:{id}", ttl=60, tags=["person:{id}", "people"], bloom=self.ids)
        async def user(id: int) -> str | None:
            self.loads.append(id)
            return rows.get(id)

        @cache.cached_many(key="user:{id}", ttl=60, tags=["person:{id}", "people"], bloom=self.ids)
        async def users(ids: list[int]) -> dict[int, str]:
            return {id: rows[id] for id in ids if id in rows}

        self.user, self.users = user, users


@pytest.mark.parametrize("is_batch", [False, True])
@pytest.mark.parametrize("way", WAYS)
async def test_in_the_same_process(cache, way, is_batch, caplog):
    app = App(cache, rows := {1: "Ann"})
    await whole(app.ids)
    assert (await app.user(2), app.loads) == (None, [])
    rows[2] = "Bob"
    await WAYS[way](cache, app.user)
    assert ((await app.users([1, 2])).get(2) if is_batch else await app.user(2)) == "Bob"
    assert await app.ids.contains(2)
    assert "does not add its id" not in caplog.text


@pytest.mark.parametrize("way", WAYS)
async def test_from_a_cache_that_has_no_filter(redis, way):
    async with Cache(redis.url, **OPTIONS) as cache, Cache(redis.url, **OPTIONS) as writer:
        app = App(cache, rows := {1: "Ann"}, audit_every=3600)
        await whole(app.ids)
        rows[2] = "Bob"

        @writer.cached(key="user:{id}", ttl=60)
        async def user(id: int): ...

        await WAYS[way](writer, user)
        assert await eventually(lambda: app.user(2), within=10) == "Bob"


async def test_a_page_after_invalidate_path(cache):
    ids = cache.bloom("users", capacity=100, source=lambda: [1])
    app = CacheMiddleware(Response("Bob"), cache=cache, rules=[Rule("/users/{id}", ttl=60, bloom=ids)])
    await whole(ids)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test") as client:
        assert (await client.get("/users/2")).status_code == 404
        await cache.invalidate_path("/users/2")
        assert (await client.get("/users/2")).text == "Bob"


async def test_other_invalidations_let_nothing_through(cache):
    app = App(cache, {1: "Ann"})
    await whole(app.ids)
    await app.user.invalidate(1)
    await cache.invalidate("order:2")
    await cache.invalidate_tags("person:1")
    assert (await app.user(2), app.loads) == (None, [])


async def test_after_clear_it_is_rebuilt_and_rejects_again(cache):
    app, absent = App(cache, {1: "Ann"}, audit_every=0.1), iter(range(2, 10_000))
    await whole(app.ids)
    await cache.clear()

    async def rejects():
        await app.user(id := next(absent))
        return id not in app.loads

    assert not await rejects()
    await eventually(rejects, within=20)


@pytest.mark.parametrize(
    "source",
    [
        "cache.sync.invalidate('user:2')",
        "cache.sync.clear()",
        "user.clear()",
        "sys.argv = ['asyncguard', 'invalidate', 'key', 'user:2']; main()",
    ],
)
async def test_for_a_process_that_starts_later(redis, script, source):
    setup = """
        import os, sys
        from asyncguard import Cache
        from asyncguard._cli import main
        cache = Cache(os.environ["REDIS_URL"], redis_timeout=10)
        ids = cache.bloom("users", capacity=1000, source=lambda: [1])
        user = cache.cached(key="user:{id}", ttl=60, bloom=ids)(lambda id: None)
        assert ids.sync.rebuild()
        """
    await asyncio.to_thread(script, setup + source, url=redis.url)
    async with Cache(redis.url, **OPTIONS) as cache:
        assert await App(cache, {1: "Ann", 2: "Bob"}).user(2) == "Bob"


async def test_for_a_cache_that_opens_after_another_has_closed(redis):
    async with Cache(redis.url, **OPTIONS) as cache:
        await whole(App(cache, {1: "Ann"}).ids)
        await cache.clear()
    async with Cache(redis.url, **OPTIONS) as cache:
        assert await App(cache, {1: "Ann", 2: "Bob"}).user(2) == "Bob"


@pytest.mark.parametrize("has_loaded", [False, True])
def test_a_watched_commit_with_a_plain_source(new_cache, tmp_path, has_loaded):
    # No pool, as the filter's early rebuild may connect after the test has ended.
    cache, engine, loads = new_cache(), create_engine(f"sqlite:///{tmp_path}/db", poolclass=NullPool), []

    def run(sql):
        with engine.begin() as connection:
            result = connection.execute(text(sql))
            return result.scalars().all() if result.returns_rows else None

    run("CREATE TABLE users (id INTEGER PRIMARY KEY, name TEXT)")
    run("CREATE TABLE logs (id INTEGER PRIMARY KEY)")
    run("INSERT INTO users VALUES (1, 'Ann')")
    watch(cache, engine)
    ids = cache.bloom("users", capacity=100, source=lambda: run("SELECT id FROM users"))

    @cache.cached(ttl=60, bloom=ids)
    def names(id: int):
        loads.append(id)
        return run(f"SELECT name FROM users WHERE id = {id}") or None

    assert ids.sync.rebuild()
    if has_loaded:
        assert names(1) == ["Ann"]
        run("INSERT INTO logs VALUES (1)")
    assert names(2) is None
    assert 2 not in loads
    run("INSERT INTO users VALUES (2, 'Bob')")
    assert names(2) == ["Bob"]


async def test_the_audit_prefers_an_id_that_is_asked_for_again(cache):
    app, flood = App(cache, rows := {1: "Ann"}, audit_every=1), iter(range(100, 1_000_000))
    await whole(app.ids)
    rows[2] = "Bob"
    assert [await app.user(2), await app.user(2)] == [None, None]

    async def amid_a_flood():
        for _ in range(20):
            await app.user(next(flood))
        return await app.user(2)

    assert await eventually(amid_a_flood, within=20) == "Bob"
    assert app.loads[0] == 2
