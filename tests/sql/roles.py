"""A tiny application, and the fixtures of the tests that need no `watch`."""

import asyncio
import contextlib
import sqlite3
from contextvars import Context

import pytest
from sqlalchemy import AsyncAdaptedQueuePool, ForeignKey, QueuePool, create_engine, update
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from tests.support.waiting import PATIENCE


class Base(DeclarativeBase):
    pass


class User(Base):
    __tablename__ = "users"
    id: Mapped[int] = mapped_column(primary_key=True)
    role: Mapped[str]
    posts: Mapped[list["Post"]] = relationship(back_populates="author")


class Post(Base):
    __tablename__ = "posts"
    id: Mapped[int] = mapped_column(primary_key=True)
    author_id: Mapped[int] = mapped_column(ForeignKey("users.id"))
    author: Mapped[User] = relationship(back_populates="posts")


PROMOTE = update(User).values(role="admin")
PROMOTE_SQL = "UPDATE users SET role = 'admin'"
TABLES = """
    DROP TABLE IF EXISTS posts; DROP TABLE IF EXISTS users;
    CREATE TABLE users (id int PRIMARY KEY, role text);
    CREATE TABLE posts (id int PRIMARY KEY, author_id int);
    INSERT INTO users VALUES (1, 'guest'), (2, 'guest'); INSERT INTO posts VALUES (1, 1);
"""
FUNCTIONS = f"""
    CREATE OR REPLACE FUNCTION promote(really bool) RETURNS void
        LANGUAGE sql AS $$ {PROMOTE_SQL} WHERE really $$;
    CREATE OR REPLACE FUNCTION "Promote"() RETURNS void LANGUAGE sql AS $$ {PROMOTE_SQL} $$;
"""


class Database:
    """`execute` is another program."""

    def __init__(self, driver, request):
        self.driver = driver
        if driver in ("aiosqlite", "pysqlite"):
            self.address = f"{request.getfixturevalue('tmp_path')}/app.db"
            self.url, self._server = f"sqlite+{driver}:///{self.address}", None
            self.execute("PRAGMA journal_mode=WAL; PRAGMA synchronous=OFF;" + TABLES)
        else:
            self._server = server = request.getfixturevalue("postgres")
            if not server.execute("postgres", "SELECT 1 FROM pg_database WHERE datname = 'roles'"):
                server.execute("postgres", "CREATE DATABASE roles")
            self.address, self.url = server.url("roles"), server.url("roles", driver)
            self.execute(TABLES + FUNCTIONS)

    def execute(self, sql):
        if self._server:
            return self._server.execute("roles", sql)
        with contextlib.closing(sqlite3.connect(self.address)) as connection:
            connection.executescript(sql)


def on(*drivers):
    return pytest.mark.parametrize("database", drivers, indirect=True)


ASYNC = on("aiosqlite", "asyncpg", "psycopg")
POSTGRES = on("asyncpg", "psycopg")
SYNC = on("pysqlite", "psycopg2")


@pytest.fixture
def database(request):
    return Database(getattr(request, "param", "aiosqlite"), request)


@pytest.fixture
async def engine(database):
    engine = create_async_engine(database.url, **pool_of(3, AsyncAdaptedQueuePool))
    yield engine
    assert engine.pool.checkedout() == 0
    await engine.dispose()


@pytest.fixture
def sync_engine(database):
    engine = create_engine(database.url, **pool_of(3, QueuePool))
    yield engine
    assert engine.pool.checkedout() == 0
    engine.dispose()


@pytest.fixture
def role_of(cache):
    @cache.cached(key="role:{id}", ttl=60, ignore="session", tags="roles")
    async def role_of(session, id):
        return (await session.get(User, id)).role

    return role_of


def pool_of(size, kind):
    return {"poolclass": kind, "pool_size": size, "max_overflow": 0, "pool_timeout": PATIENCE}


def loads(cache):
    return sum(each.loads for each in cache.stats().loaders.values())


def apart(work):
    """In a context that has joined nothing."""
    return asyncio.create_task(work, context=Context())


async def afresh(engine, getter, *args):
    """As another request would call it."""

    async def request():
        async with AsyncSession(engine) as session:
            return await getter(session, *args)

    return await apart(request())
