"""An invalidation that is made inside a transaction is sent again when it commits."""

import asyncio
from contextvars import Context
from typing import Annotated

import anyio
import pytest
from fastapi import Depends, FastAPI
from sqlalchemy import NullPool, select, update
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session
from sqlalchemy.util import await_only

from asyncguard import Cache, CacheMiddleware, Rule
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
)
from tests.support.postgres_server import PostgresServer

database, engine, sync_engine, role_of = roles.database, roles.engine, roles.sync_engine, roles.role_of


@ASYNC
@pytest.mark.parametrize("how", ["key", "tag", "function", "everything", "refresh"])
async def test_before_commit_returns(cache, redis, engine, role_of, how):
    async with Cache(redis.url, memory_ttl=0, redis_timeout=10) as other, AsyncSession(engine) as session:
        elsewhere = other.cached(key="role:{id}", ttl=60, ignore="session", tags="roles")(role_of.__wrapped__)
        await session.execute(PROMOTE)
        await {
            "key": lambda: role_of.invalidate(1),
            "tag": lambda: cache.invalidate_tags("roles"),
            "function": role_of.clear,
            "everything": cache.clear,
            "refresh": lambda: role_of.refresh(session, 1),
        }[how]()
        assert await afresh(engine, role_of, 1) == "guest"
        await session.commit()
        assert await afresh(engine, elsewhere, 1) == await afresh(engine, role_of, 1) == "admin"


async def test_a_path(cache, engine):
    app = FastAPI()
    app.add_middleware(CacheMiddleware, cache=cache, rules=[Rule("/role", ttl=60)])

    @app.get("/role")
    async def page():
        return await afresh(engine, lambda session: session.scalar(select(User.role)))

    async def get():
        return (await visit(app, "/role")).text

    async with engine.begin() as connection:
        await connection.execute(PROMOTE)
        await cache.invalidate_path("/role")
        assert await apart(get()) == '"guest"'
    assert await apart(get()) == '"admin"'


async def test_an_id_is_added_to_a_filter_that_was_rebuilt_meanwhile(cache, redis, engine):
    ids = cache.bloom("ids", capacity=100)
    async with AsyncSession(engine) as session:
        session.add(User(id=3, role="new"))
        await ids.add(3)
        redis.flush()  # The journal of recent additions is gone, as it is after a long transaction.
        await apart(ids.rebuild([1, 2]))
        assert not await ids.contains(3)
        await session.commit()
    assert await ids.contains(3)


async def test_one_that_comes_before_the_first_statement(engine, role_of):
    async with AsyncSession(engine) as session, session.begin():
        await role_of.invalidate(1)
        assert await afresh(engine, role_of, 1) == "guest"
        await session.execute(PROMOTE)
    assert await afresh(engine, role_of, 1) == "admin"


async def test_one_that_comes_before_the_first_write_on_a_connection(engine, role_of):
    async with engine.begin() as connection:
        await role_of.invalidate(1)
        assert await afresh(engine, role_of, 1) == "guest"
        await connection.execute(PROMOTE)
    assert await afresh(engine, role_of, 1) == "admin"


async def test_a_connection_whose_transaction_began_in_another_context(engine, role_of):
    async def promote(connection):
        await connection.execute(PROMOTE)
        await role_of.invalidate(1)

    async with engine.begin() as connection:
        await apart(promote(connection))
        assert await afresh(engine, role_of, 1) == "guest"
    assert await afresh(engine, role_of, 1) == "admin"


async def test_after_a_write_that_sqlalchemy_did_not_make(engine, role_of):
    async with engine.begin() as connection:
        await (await connection.get_raw_connection()).driver_connection.execute(PROMOTE_SQL)
        await role_of.invalidate(1)
        assert await afresh(engine, role_of, 1) == "guest"
    assert await afresh(engine, role_of, 1) == "admin"


async def test_a_rollback_sends_nothing_later(cache, engine, role_of):
    async with AsyncSession(engine) as session:
        await session.execute(PROMOTE)
        await role_of.invalidate(1)
        await session.rollback()
        await role_of.invalidate(1)  # and this is in no transaction
        await afresh(engine, role_of, 1)
        await session.execute(update(Post).values(author_id=2))
        await session.commit()
    assert (await afresh(engine, role_of, 1), loads(cache)) == ("guest", 1)


@POSTGRES
async def test_a_savepoint_is_no_commit(engine, role_of):
    async with AsyncSession(engine) as session, session.begin():
        async with session.begin_nested():
            await session.execute(PROMOTE)
            await role_of.invalidate(1)
        assert await afresh(engine, role_of, 1) == "guest"
    assert await afresh(engine, role_of, 1) == "admin"


@ASYNC
async def test_under_autocommit_the_next_write_sends_it_and_no_other(engine, role_of):
    async with AsyncSession(engine.execution_options(isolation_level="AUTOCOMMIT")) as session:
        await session.execute(select(1))
        await role_of.invalidate(1)
        await afresh(engine, role_of, 1)
        await session.execute(PROMOTE)
        assert await afresh(engine, role_of, 1) == "admin"
        await session.execute(update(Post).values(author_id=2))
        assert await role_of(None, 1) == "admin"


async def test_two_phases(role_of):
    with PostgresServer("max_prepared_transactions=1") as server:
        for driver in ("asyncpg", "psycopg"):
            server.execute("postgres", roles.TABLES)
            engine = create_async_engine(server.url("postgres", driver), poolclass=NullPool)
            async with AsyncSession(engine, twophase=True) as session:
                await session.execute(PROMOTE)
                await role_of.invalidate(1)
                await session.run_sync(Session.prepare)
                assert await afresh(engine, role_of, 1) == "guest"
                await session.commit()
            assert await afresh(engine, role_of, 1) == "admin"


async def test_with_redis_away(own_redis, engine, role_of):
    async with Cache(own_redis.url, redis_timeout=0.2) as cache, AsyncSession(engine) as session:
        role = cache.cached(key="role:{id}", ttl=60, ignore="session")(role_of.__wrapped__)
        await session.execute(PROMOTE)
        await role.invalidate(1)
        assert await afresh(engine, role, 1) == "guest"
        own_redis.freeze()
        await session.commit()
        assert await afresh(engine, role, 1) == "admin"
        own_redis.thaw()


@ASYNC
async def test_a_commit_that_is_cancelled_may_have_succeeded(cache, redis, engine, role_of, monkeypatch):
    async with Cache(redis.url, memory_ttl=0, redis_timeout=10) as other:
        elsewhere = other.cached(key="role:{id}", ttl=60, ignore="session")(role_of.__wrapped__)
        third = other.cached(key="third:{id}", ttl=60, ignore="session")(role_of.__wrapped__)
        commit = engine.dialect.do_commit

        def commit_and_hang(connection):
            commit(connection)
            scope.cancel()  # which, unlike asyncio's, cancels every later await too
            await_only(asyncio.Event().wait())

        async with AsyncSession(engine) as session:
            await session.execute(PROMOTE)
            await role_of.invalidate(1)
            await third.invalidate(1)
            assert await afresh(engine, role_of, 1) == await afresh(engine, third, 1) == "guest"
            monkeypatch.setattr(engine.dialect, "do_commit", commit_and_hang)
            with anyio.CancelScope() as scope:
                await session.commit()
        await engine.dispose()  # SQLAlchemy 2.0.30 leaves the closed connection in its pool
        assert await afresh(engine, role_of, 1) == "admin"
        assert await afresh(engine, elsewhere, 1) == await afresh(engine, third, 1) == "admin"


async def test_too_many_are_sent_as_their_function(engine, role_of, monkeypatch):
    monkeypatch.setattr("asyncguard._sql.transactions.resend._MOST_CHANGES", 3)
    async with AsyncSession(engine) as session, session.begin():
        await session.execute(PROMOTE)
        for id in range(10, 20):
            await role_of.invalidate(id)
        assert await afresh(engine, role_of, 1) == "guest"
    assert await afresh(engine, role_of, 1) == "admin"


@SYNC
@pytest.mark.parametrize("change", ["set", "delete"])
async def test_a_plain_endpoint_whose_dependency_began_the_transaction(cache, sync_engine, change):
    """FastAPI runs each of the three in a context of its own."""

    @cache.cached(key="role", ttl=60)
    def role():
        with Session(sync_engine) as session:
            return session.scalar(select(User.role).where(User.id == 2))

    def open_session():
        with Session(sync_engine) as session, session.begin():
            yield session

    def current_user(session: Annotated[Session, Depends(open_session)]):
        return session, session.get(User, 2)

    app = FastAPI()

    @app.get("/")
    def endpoint(found: Annotated[tuple, Depends(current_user)]):
        session, user = found
        setattr(user, "role", "admin") if change == "set" else session.delete(user)
        role.invalidate()
        return Context().run(role)

    assert (await visit(app)).text == '"guest"'
    assert await asyncio.to_thread(role) == ("admin" if change == "set" else None)
