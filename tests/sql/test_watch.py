"""`watch`, on each kind of database and driver."""

import pytest
from sqlalchemy import Column, ForeignKey, Integer, MetaData, String, Table, func, select, text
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


@pytest.fixture(params=["asyncpg", "psycopg", "aiosqlite"])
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


@pytest.fixture(params=["redis", "no redis"])
async def site(request, redis, engine):
    site = Site(Cache(redis.url) if request.param == "redis" else Cache(), engine)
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


async def test_a_filter_gets_each_new_id(new_cache, engine):
    site = Site(new_cache(settle=0), engine)
    ids = site.cache.bloom("users", capacity=1000, source=site.db.ids(USERS.c.id))
    async with site.cache:
        await ids.rebuild()
        assert [await ids.contains(id) for id in (1, 77)] == [True, False]
        await site.write("INSERT INTO users VALUES (77, 'di')")
        assert [await ids.contains(id) for id in (77, 78)] == [True, False]
