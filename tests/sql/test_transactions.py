"""With no set-up, a transaction that has written reads past the cache, and stores and shares nothing."""

import asyncio
import contextlib
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar
from typing import Annotated

import pytest
import sqlmodel
from fastapi import Depends, FastAPI
from sqlalchemy import func, select, text, update
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, async_sessionmaker
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from asyncguard import Cache, CacheMiddleware, Rule
from asyncguard._core.context.nesting import FRAME
from asyncguard._core.context.transactions import TRANSACTIONS
from asyncguard._sql.statements import classify
from tests.http.support import visit
from tests.sql import roles
from tests.sql.roles import (
    ASYNC,
    POSTGRES,
    PROMOTE,
    PROMOTE_SQL,
    SYNC,
    Post,
    User,
    afresh,
    apart,
    loads,
    on,
)

database, engine, sync_engine, role_of = roles.database, roles.engine, roles.sync_engine, roles.role_of


async def by_statement(session):
    await session.execute(PROMOTE)


async def by_core(session):
    await (await session.connection()).execute(User.__table__.update().values(role="admin"))


async def by_text(session):
    await session.execute(text("/* why */  update users SET role = 'admin'"))


async def by_attribute(session):
    session.info["kept"] = user = await session.get(User, 1)
    user.role = "admin"


async def in_a_child_task(session):
    await asyncio.create_task(by_statement(session))


async def in_another_context(session):
    await apart(by_statement(session))


async def in_a_savepoint(session):
    await session.execute(update(Post).values(author_id=1))  # or SQLite's driver begins no transaction
    async with session.begin_nested():
        await by_statement(session)


WRITES = [by_statement, by_core, by_text, by_attribute, in_a_child_task, in_another_context, in_a_savepoint]


async def check_writer(engine, getter, write):
    """First with a cold cache, and then with a warm one."""
    for _ in range(2):
        async with AsyncSession(engine) as session:
            await write(session)
            assert await getter(session, 1) == "admin"
            assert await afresh(engine, getter, 1) == "guest"
            await session.rollback()
            assert await getter(session, 1) == "guest"


@ASYNC
@pytest.mark.parametrize("write", WRITES)
async def test_a_writer_sees_its_row_and_nobody_else_does(cache, engine, role_of, write):
    await check_writer(engine, role_of, write)
    assert loads(cache) == 1


@POSTGRES
@pytest.mark.parametrize(
    "sql",
    ["SELECT promote(true)", 'SELECT "Promote"()', f"WITH done AS ({PROMOTE_SQL} RETURNING 1) TABLE done"],
)
async def test_a_select_may_write(engine, role_of, sql):
    async with engine.connect() as connection:  # which must not pass for harmless from now on
        await connection.execute(text("SELECT promote(false)"))
        await connection.execute(text('SELECT "lower"(role) FROM users'))
    await check_writer(engine, role_of, lambda session: session.execute(text(sql)))


@on("psycopg")
async def test_a_function_that_cannot_write_is_asked_about_once(cache, database, engine):
    async with engine.connect() as connection:
        pid, lasts = await connection.scalar(select(func.pg_backend_pid())), []
        for _ in range(2):
            await connection.execute(text("SELECT md5(role) FROM users"))
            lasts += database.execute(f"SELECT query FROM pg_stat_activity WHERE pid = {pid}")[0]
    assert ["txid" in last for last in lasts] == [True, False]


def as_a_batch(cache):
    @cache.cached_many(key="role:{id}", ttl=60, ignore="session")
    async def roles_of(session, ids):
        return {id: (await session.get(User, id)).role for id in ids}

    async def getter(session, id):
        return (await roles_of(session, [id, 2]))[id]

    return getter


def by_get_or_load(cache):
    async def getter(session, id):
        return await cache.get_or_load("role", lambda: session.scalar(select(User.role).limit(1)), ttl=60)

    return getter


def nested(cache):
    return cache.cached(key="outer:{id}", ttl=60, ignore="session")(as_a_batch(cache))


def by_a_repository(cache):
    class Users:
        def __init__(self, session):
            self.session = session

        @cache.cached(key="role:{id}", ttl=60, ignore="self")
        async def role(self, id):
            return (await self.session.get(User, id)).role

    return lambda session, id: Users(session).role(id)


def among_keywords(cache):
    @cache.cached(key="role:{id}", ttl=60, ignore="context")
    async def role(id, **context):
        return (await context["session"].get(User, id)).role

    return lambda session, id: role(id, session=session)


@pytest.mark.parametrize("make", [as_a_batch, by_get_or_load, nested, by_a_repository, among_keywords])
async def test_a_session_is_found_however_it_is_passed(cache, engine, make):
    getter = make(cache)
    for _ in range(2):
        async with AsyncSession(engine) as session:
            await session.execute(PROMOTE)
            assert await apart(getter(session, 1)) == "admin"
            assert await afresh(engine, getter, 1) == "guest"


async def test_on_a_cluster(cluster, engine):
    async with Cache(cluster.url, redis_timeout=10) as cache:
        await check_writer(engine, getter := nested(cache), by_statement)
        async with AsyncSession(engine) as session:
            await session.execute(PROMOTE)
            await cache.clear()
            assert await afresh(engine, getter, 1) == "guest"
            await session.commit()
        assert await afresh(engine, getter, 1) == "admin"


@pytest.mark.parametrize("write", [by_statement, by_attribute, in_a_child_task])
async def test_a_session_in_a_context_variable(cache, engine, write):
    current = ContextVar("session")

    @cache.cached(ttl=60)
    async def role(id):
        return (await current.get().get(User, id)).role

    def getter(session, id):
        current.set(session)
        return role(id)

    await check_writer(engine, getter, write)


@on("asyncpg")
async def test_a_hidden_writer_stores_nothing(cache, engine):
    async with engine.connect() as connection:

        @cache.cached(ttl=60)
        async def role():
            return await connection.scalar(select(User.role))

        await connection.execute(PROMOTE)
        assert await apart(role()) == "admin"
        await connection.rollback()
        assert await role() == "guest"


async def test_a_write_that_was_begun_in_a_load_outlasts_it(cache, engine):
    async with engine.connect() as connection:

        @cache.cached(ttl=60)
        async def role():
            return await connection.scalar(select(User.role))

        @cache.cached(ttl=60)
        async def promote():
            await connection.execute(PROMOTE)

        await role()
        await connection.commit()
        await promote()
        assert await role() == "admin"


async def test_a_connection(cache, engine):
    @cache.cached(key="role", ttl=60, ignore="connection")
    async def role(connection):
        return await connection.scalar(select(User.role))

    async with engine.connect() as connection:
        assert await role(connection) == "guest"
        await connection.execute(PROMOTE)
        assert await apart(role(connection)) == "admin"


async def test_a_scoped_session(engine, role_of):
    scoped = async_scoped_session(async_sessionmaker(engine), lambda: "one scope")
    await afresh(engine, role_of, 1)
    await scoped.execute(PROMOTE)
    assert await apart(role_of(scoped, 1)) == "admin"
    await scoped.remove()
    assert (await role_of(scoped, 1), scoped.registry.has()) == ("guest", False)


@POSTGRES
async def test_a_test_suite_that_rolls_everything_back(engine, role_of):
    await afresh(engine, role_of, 1)
    async with engine.connect() as connection, connection.begin() as outermost:
        async with AsyncSession(connection, join_transaction_mode="create_savepoint") as session:
            await session.execute(PROMOTE)
            await session.commit()
        assert await apart(role_of(session, 1)) == await afresh(connection, role_of, 1) == "admin"
        await outermost.rollback()
    assert await afresh(engine, role_of, 1) == "guest"


@ASYNC
async def test_a_transaction_that_only_reads_uses_the_cache(cache, engine, role_of):
    async with AsyncSession(engine) as session:
        await session.execute(select(User.id).where(User.role != "for update"))
        assert [await role_of(session, 1) for _ in range(3)] == ["guest"] * 3
    assert (await afresh(engine, role_of, 1), loads(cache)) == ("guest", 1)
    await cache.cached(ttl=60)(asyncio.sleep)(0)
    assert FRAME.get() is None  # so its next hit takes the short cut again


@ASYNC
async def test_under_autocommit_a_write_is_no_secret(cache, engine, role_of):
    async with AsyncSession(engine.execution_options(isolation_level="AUTOCOMMIT")) as session:
        await session.execute(PROMOTE)
        assert await role_of(session, 1) == await role_of(None, 1) == "admin"


async def commit(session):
    await session.commit()


async def roll_back(session):
    await session.rollback()


async def roll_back_by_text(session):
    await session.execute(text("ROLLBACK"))
    await session.commit()


async def roll_back_the_savepoint(session):
    await session.info["savepoint"].rollback()
    await session.commit()


async def commit_after_an_error(session):
    with pytest.raises(DBAPIError):
        await session.execute(text("SELECT 1 / 0"))
    await (await session.connection()).get_transaction().commit()


@on("psycopg")
@pytest.mark.parametrize(
    "end", [commit, roll_back, roll_back_by_text, roll_back_the_savepoint, commit_after_an_error]
)
async def test_a_loader_that_writes_is_stored_only_if_it_commits(cache, engine, end):
    @cache.cached(ttl=60)
    async def promote():
        async with AsyncSession(engine) as session:
            if end is roll_back_the_savepoint:
                session.info["savepoint"] = await session.begin_nested()
            await session.execute(PROMOTE)
            role = await session.scalar(select(User.role))
            await end(session)
        return role

    await asyncio.gather(promote(), promote())
    assert loads(cache) == (1 if end is commit else 2)


async def test_a_value_is_not_stored_without_what_its_inner_calls_depend_on(cache, database, engine, role_of):
    @cache.cached(ttl=60)
    async def visit():
        async with AsyncSession(engine) as session, session.begin():
            await session.execute(update(Post).values(author_id=1))
            return await role_of(session, 1)

    assert await visit() == "guest"
    database.execute(PROMOTE_SQL)
    await role_of.invalidate(1)
    assert await visit() == "admin"


async def test_an_error_of_a_writer_is_not_shared(cache, engine):
    callers = []

    @cache.cached(ttl=60)
    async def check():
        callers.append(asyncio.current_task())
        async with AsyncSession(engine) as session:
            await session.execute(PROMOTE)
            raise PermissionError

    errors = await asyncio.gather(check(), check(), return_exceptions=True)
    assert (len(set(callers)), {type(error) for error in errors}) == (2, {PermissionError})


@pytest.mark.parametrize("writes", [False, True])
async def test_a_page(cache, engine, writes):
    async def open_session():
        async with AsyncSession(engine) as session:
            yield session

    app = FastAPI()
    app.add_middleware(CacheMiddleware, cache=cache, rules=[Rule("/", ttl=60)])

    @app.get("/")
    async def page(session: Annotated[AsyncSession, Depends(open_session)]):
        if writes:
            await session.execute(PROMOTE)
        return await session.scalar(select(User.role))

    await visit(app)
    assert (await visit(app)).outcome.startswith("hit") is not writes


class Member(sqlmodel.SQLModel, table=True):
    __tablename__ = "users"
    id: int = sqlmodel.Field(primary_key=True)
    role: str


@SYNC
@pytest.mark.parametrize("kind", ["plain", "scoped", "sqlmodel"])
def test_a_sync_session_that_writes_in_a_worker_thread(redis, sync_engine, kind):
    cache, model = Cache(redis.url, redis_timeout=10), Member if kind == "sqlmodel" else User
    make = sessionmaker(sync_engine, class_=sqlmodel.Session if kind == "sqlmodel" else Session)
    session = scoped_session(make, lambda: "one scope") if kind == "scoped" else make()

    @cache.cached(key="role:{id}", ttl=60, ignore="session")
    def role_of(session, id):
        return session.get(model, id).role

    def promote():
        session.get(model, 1).role = "admin"
        session.flush()

    with ThreadPoolExecutor(1) as threads, contextlib.closing(session):
        for _ in range(2):
            threads.submit(promote).result()
            assert Context().run(role_of, session, 1) == "admin"
            session.rollback()
            assert role_of(session, 1) == "guest"
    assert loads(cache) == 1


@pytest.mark.parametrize(
    ("sql", "writes"),
    [
        ("SELECT 'update' AS \"delete\" -- insert", False),
        ("(SELECT 1) UNION (SELECT :update) FOR NO KEY UPDATE", False),
        ("SET LOCAL role = 'x'", False),
        ("SELECT 1; DELETE FROM users", True),
        ("SELECT * INTO copy FROM users", True),
        ("EXPLAIN ANALYZE UPDATE users SET role = ''", True),
        ("CALL anything()", True),
        ("TRUNCATE users", True),
    ],
)
def test_what_counts_as_a_write(sql, writes):
    assert classify(sql).writes is writes


async def test_nothing_keeps_a_session_or_its_connection(engine, role_of):
    kept = []
    for _ in range(20):
        async with AsyncSession(engine) as session:
            await role_of(session, 1)
            await session.execute(PROMOTE)
            await role_of.invalidate(1)
            connection = (await session.connection()).sync_connection
            kept += map(weakref.ref, (session.sync_session, connection, connection.get_transaction()))
    del session, connection
    gc.collect()
    assert [each() for each in kept] == [None] * 60
    assert len(TRANSACTIONS.get()) <= 2


async def test_a_task_that_hands_out_sessions_joins_few(cache, engine):
    sessions = [AsyncSession(engine) for _ in range(100)]
    assert len(TRANSACTIONS.get()) < len(sessions) / 10


def test_a_session_that_is_opened_on_import_is_not_joined():
    Cache()
    context = Context()
    with context.run(Session):
        assert context.run(FRAME.get) is None
