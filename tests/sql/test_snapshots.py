"""A load that saw an older snapshot, or an object that its session already held, is not stored."""

from itertools import product

import pytest
from sqlalchemy import event, select, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, joinedload, selectinload

from asyncguard import Cache
from tests.sql import roles
from tests.sql.roles import (
    POSTGRES,
    PROMOTE_SQL,
    Post,
    User,
    afresh,
    loads,
    on,
)

database, engine, sync_engine, role_of = roles.database, roles.engine, roles.sync_engine, roles.role_of


def begin_with(engine, *statements):
    @event.listens_for(engine.sync_engine, "begin")
    def begin(connection):
        for statement in statements:
            connection.exec_driver_sql(statement)


async def check_not_stored(database, engine, getter, session):
    database.execute(PROMOTE_SQL)
    assert await getter(session, 1) == "guest"
    assert await afresh(engine, getter, 1) == "admin"


@pytest.mark.parametrize(
    ("database", "how"),
    [
        *product(["asyncpg", "psycopg"], ["engine", "option", "text", "listener"]),
        ("psycopg", "connection"),  # SQLAlchemy 2.0.30 names the level in each of asyncpg's BEGINs
    ],
    indirect=["database"],
)
async def test_an_older_snapshot(database, role_of, how):
    options = {"isolation_level": "REPEATABLE READ"} if how == "engine" else {}
    engine = create_async_engine(database.url, **options)
    if how == "listener":
        begin_with(engine, "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ", "SELECT 1")
    if how == "connection":
        async with engine.begin() as connection:
            await connection.execute(text("SET default_transaction_isolation = 'serializable'"))
    async with AsyncSession(engine) as job:
        await job.connection(execution_options={"isolation_level": "SERIALIZABLE"} if how == "option" else {})
        if how == "text":
            await job.execute(text("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"))
        if how != "listener":
            await job.execute(select(User.id))
        await check_not_stored(database, engine, role_of, job)
    await engine.dispose()


async def test_an_older_snapshot_of_sqlite(database, engine, role_of):
    begin_with(engine, "BEGIN")
    async with AsyncSession(engine) as job:
        await job.execute(select(User.id))
        await check_not_stored(database, engine, role_of, job)


@POSTGRES
async def test_a_snapshot_that_the_load_itself_takes_is_stored(cache, engine):
    @cache.cached(key="roles", ttl=60, ignore="session")
    async def both(session):
        return [(await session.get(User, id)).role for id in (1, 2, 1)]

    await afresh(engine.execution_options(isolation_level="SERIALIZABLE"), both)
    assert (await afresh(engine, both), loads(cache)) == (["guest"] * 3, 1)


async def by_get(session, id):
    return (await session.get(User, id)).role


async def by_select(session, id):
    return (await session.scalar(select(User).where(User.id == id))).role


async def by_a_lazy_relationship(session, id):
    return await session.run_sync(lambda session: session.get(Post, id).author.role)


async def by_a_join(session, id):
    return (await session.get(Post, id, options=[joinedload(Post.author)])).author.role


async def by_a_second_select(session, id):
    return (await session.get(Post, id, options=[selectinload(Post.author)])).author.role


async def after_overwriting_another(session, id):
    await session.get(User, 2, populate_existing=True)
    return await by_get(session, id)


@on("aiosqlite", "asyncpg")
@pytest.mark.parametrize(
    "read",
    [by_get, by_select, by_a_lazy_relationship, by_a_join, by_a_second_select, after_overwriting_another],
)
async def test_an_object_that_the_session_held(cache, database, engine, read):
    getter = cache.cached(key="role:{id}", ttl=60, ignore="session")(read)
    async with AsyncSession(engine, expire_on_commit=False) as job:
        job.info["held"] = (await job.scalars(select(User))).all()
        await job.commit()
        await check_not_stored(database, engine, getter, job)


async def test_an_object_that_an_earlier_load_has_read(cache, database, engine, role_of):
    @cache.cached(key="first", ttl=60, ignore="session")
    async def first(session):
        session.info["held"] = await session.get(User, 1)

    async with AsyncSession(engine) as job:
        await first(job)
        await check_not_stored(database, engine, role_of, job)


@pytest.mark.parametrize("how", ["expired", "overwritten", "closed", "twice"])
async def test_an_object_that_is_read_anew_is_stored(cache, database, engine, how):
    @cache.cached(key="role", ttl=60, ignore="session")
    async def role(session):
        user = await session.scalar(select(User).execution_options(populate_existing=how == "overwritten"))
        return (await session.get(User, user.id)).role

    async with AsyncSession(engine) as job:
        job.info["held"] = None if how == "twice" else await job.get(User, 1)
        await {"expired": job.commit, "closed": job.close}.get(how, job.flush)()
        database.execute(PROMOTE_SQL)
        assert await role(job) == "admin"
    assert (await afresh(engine, role), loads(cache)) == ("admin", 1)


async def test_a_function_that_is_never_stored_is_logged_once(engine, role_of, caplog):
    async with AsyncSession(engine) as job:
        job.info["held"] = await job.get(User, 1)
        for _ in range(45):
            await role_of(job, 1)
    assert caplog.text.count("role_of is not being cached: 20 loads in a row saw") == 1


@on("pysqlite")
def test_a_long_session_forgets_the_objects_that_it_has_let_go(database, sync_engine):
    database.execute(
        "WITH n(i) AS (SELECT 3 UNION SELECT i + 1 FROM n LIMIT 5000) INSERT INTO users SELECT i, '' FROM n"
    )

    @Cache().cached(key="{start}", ttl=60, ignore="session")
    def count(session, start):
        return len(session.scalars(select(User).where(User.id.between(start, start + 99))).all())

    with Session(sync_engine) as job:
        assert sum(count(job, start) for start in range(1, 5000, 100)) == 5000
        assert len(job.identity_map._asyncguard_reads._ticks) < 1500
