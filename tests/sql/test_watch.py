"""`watch`, on each kind of database."""

import asyncio

import pytest
from sqlalchemy import (
    Column,
    ForeignKey,
    Integer,
    MetaData,
    String,
    Table,
    create_engine,
    event,
    func,
    select,
    text,
)
from sqlalchemy.ext.asyncio import create_async_engine

from asyncguard import Cache
from asyncguard.sqlalchemy import install, watch

METADATA = MetaData()
USERS = Table(
    "users", METADATA, Column("id", Integer, primary_key=True), Column("name", String(50), unique=True)
)
POSTS = Table(
    "posts",
    METADATA,
    Column("id", Integer, primary_key=True),
    Column("user_id", ForeignKey("users.id", ondelete="CASCADE")),
)


class Site:
    def __init__(self, cache, engine):
        self.cache, self.engine, self.db = cache, engine, watch(cache, engine)
        self.name = cache.cached(key="name:{id}", ttl=60)(self._name)
        self.count = cache.cached(key="count", ttl=60)(self._count)

    async def _name(self, id: int):
        async with self.engine.connect() as connection:
            return await connection.scalar(select(USERS.c.name).where(USERS.c.id == id))

    async def _count(self):
        async with self.engine.connect() as connection:
            return await connection.scalar(select(func.count()).select_from(USERS))

    async def write(self, sql):
        async with self.engine.begin() as connection:
            await connection.execute(text(sql))

    @property
    def loads(self):
        return sum(each.loads for each in self.cache.stats().loaders.values())


@pytest.fixture(params=["asyncpg", "aiosqlite"])
async def engine(request, tmp_path):
    if request.param == "aiosqlite":
        url = f"sqlite+aiosqlite:///{tmp_path}/app.db"
    else:
        server = request.getfixturevalue("postgres")
        url = server.url(server.new_database(), request.param)
    engine = create_async_engine(url)
    async with engine.begin() as connection:
        await connection.run_sync(METADATA.create_all)
        await connection.execute(text("INSERT INTO users VALUES (1, 'ann'), (2, 'bob')"))
        await connection.run_sync(install)
    yield engine
    await engine.dispose()


@pytest.fixture
async def site(new_cache, engine):
    site = Site(new_cache(), engine)
    async with site.cache:
        yield site


async def test_a_commit_drops_what_was_read_from_its_rows_and_no_more(site):
    assert [await site.name(1), await site.name(2), await site.name(3), await site.count()] == [
        "ann",
        "bob",
        None,
        2,
    ]
    await site.write("UPDATE users SET name = 'Ann' WHERE name = 'ann'")
    await site.write("INSERT INTO users VALUES (3, 'cy')")
    await site.write("INSERT INTO posts VALUES (1, 2)")
    for _ in range(2):
        assert [await site.name(1), await site.name(2), await site.name(3), await site.count()] == [
            "Ann",
            "bob",
            "cy",
            3,
        ]
    assert site.loads == 4 + 3


@pytest.fixture
def sync_engine(engine):
    """A second engine, whose address is spelled in another way."""
    url = engine.url
    if url.get_backend_name() == "sqlite":
        url = url.set(drivername="sqlite", database=url.database.replace("/app.db", "/./app.db"))
    else:
        url = url.set(drivername="postgresql+psycopg", host="localhost")
    yield (second := create_engine(url))
    second.dispose()


@pytest.mark.parametrize("order", ["watched first", "watched last"])
async def test_a_filter_gets_the_ids_of_any_engine_before_their_commit(new_cache, engine, sync_engine, order):
    cache, seen, loop = new_cache(settle=0), [], asyncio.get_running_loop()
    if order == "watched first":
        watch(cache, sync_engine)
    site = Site(cache, engine)
    ids = cache.bloom("users", capacity=1000, error_rate=1e-6, source=site.db.ids(USERS.c.id))
    if order == "watched last":
        watch(cache, sync_engine)

    def insert():
        with sync_engine.begin() as connection:
            event.listen(connection, "commit", lambda _: seen.append(contains(77)))
            connection.execute(text("INSERT INTO users VALUES (77, 'di')"))

    def contains(id):
        return asyncio.run_coroutine_threadsafe(ids.contains(id), loop).result()

    async with cache:
        await ids.rebuild()
        await asyncio.to_thread(insert)
        await site.write("INSERT INTO users VALUES (78, 'ed')")
        assert seen == [True]
        assert [await ids.contains(id) for id in (1, 78, 79)] == [True, True, False]


async def test_a_filter_gets_no_id_of_another_database(engine, tmp_path):
    site = Site(Cache(settle=0), engine)
    ids = site.cache.bloom("users", capacity=1000, error_rate=1e-6, source=site.db.ids(USERS.c.id))
    METADATA.create_all(other := create_engine(f"sqlite:///{tmp_path}/other.db"))
    watch(site.cache, other)
    async with site.cache:
        await ids.rebuild()
        with other.begin() as connection:
            connection.execute(text("INSERT INTO users VALUES (77, 'di')"))
        assert not await ids.contains(77)
    other.dispose()


async def test_watching_again_changes_nothing(engine):
    async def invalidations_of_a_write():
        before = site.cache.stats().invalidations.get("table", 0)
        await site.write("UPDATE users SET name = 'ann' WHERE id = 1")
        return site.cache.stats().invalidations["table"] - before

    async with (site := Site(Cache(), engine)).cache:
        once = await invalidations_of_a_write()
        watch(site.cache, engine)
        watch(site.cache, engine.sync_engine)
        assert await invalidations_of_a_write() == once


async def test_two_caches_on_one_engine(engine):
    one, other = Site(Cache(), engine), Site(Cache(), engine)
    async with one.cache, other.cache:
        assert [await one.name(1), await other.name(1)] == ["ann", "ann"]
        await one.write("UPDATE users SET name = 'Ann' WHERE id = 1")
        assert [await one.name(1), await other.name(1)] == ["Ann", "Ann"]
