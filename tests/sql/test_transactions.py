"""With no set-up, a transaction neither poisons the cache nor reads its former rows from it."""

import asyncio
import sqlite3
import subprocess
import sys
from contextvars import Context, ContextVar

import pytest
from sqlalchemy import create_engine, event, select, text, update
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from asyncguard import Cache
from asyncguard._core.nesting import FRAME
from tests.http.support import expiry
from tests.support import eventually


class Base(DeclarativeBase):
    pass


class User(Base):
    __tablename__ = "users"
    id: Mapped[int] = mapped_column(primary_key=True)
    role: Mapped[str]


PROMOTE = update(User).values(role="admin")


@pytest.fixture
def path(tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path}/app.db")
    with engine.begin() as connection:
        connection.execute(text("PRAGMA journal_mode=WAL"))
        Base.metadata.create_all(connection)
        connection.execute(text("INSERT INTO users VALUES (1, 'guest'), (2, 'guest')"))
    engine.dispose()
    return f"{tmp_path}/app.db"


@pytest.fixture
async def engine(path):
    engine = create_async_engine(f"sqlite+aiosqlite:///{path}", pool_size=3, max_overflow=0, pool_timeout=5)
    yield engine
    await engine.dispose()


@pytest.fixture
def role_of(cache):
    @cache.cached(key="role:{id}", ttl=60, ignore="session")
    async def role_of(session, id):
        return (await session.get(User, id)).role

    return role_of


def loads(cache):
    return sum(each.loads for each in cache.stats().loaders.values())


async def afresh(engine, getter, *args):
    """As another request would call it."""

    async def request():
        async with AsyncSession(engine) as session:
            return await getter(session, *args)

    return await asyncio.create_task(request(), context=Context())


async def by_statement(session):
    await session.execute(PROMOTE)


async def by_text(session):
    await session.execute(text("  update users SET role = 'admin'"))


async def by_attribute(session):
    session.info["kept"] = user = await session.get(User, 1)
    user.role = "admin"


async def in_a_child_task(session):
    await asyncio.create_task(by_statement(session))


@pytest.mark.parametrize("write", [by_statement, by_text, by_attribute, in_a_child_task])
@pytest.mark.parametrize("is_warm", [False, True])
async def test_a_writer_sees_its_row_and_nobody_else_does(engine, role_of, write, is_warm):
    if is_warm:
        await afresh(engine, role_of, 1)
    async with AsyncSession(engine) as session:
        await write(session)
        assert await role_of(session, 1) == "admin"
        assert await afresh(engine, role_of, 1) == "guest"
        await session.rollback()
        assert await role_of(session, 1) == "guest"


async def test_a_transaction_that_only_reads_uses_the_cache(cache, engine, role_of):
    async with AsyncSession(engine) as session:
        await session.execute(select(User.id).with_for_update())
        assert [await role_of(session, 1) for _ in range(3)] == ["guest"] * 3
    assert (await role_of(None, 1), loads(cache)) == ("guest", 1)
    assert FRAME.get() is None  # so its next hit takes the short cut again


@pytest.mark.parametrize("ending", ["commit", "rollback"])
async def test_a_loader_that_writes_is_stored_only_if_it_commits(cache, engine, ending):
    @cache.cached(ttl=60)
    async def promote():
        async with AsyncSession(engine) as session:
            await session.execute(PROMOTE)
            role = await session.scalar(select(User.role))
            await getattr(session, ending)()
        return role

    await asyncio.gather(promote(), promote())
    assert loads(cache) == (1 if ending == "commit" else 2)


async def test_an_invalidation_is_sent_again_at_the_commit(engine, role_of):
    async with AsyncSession(engine) as session:
        await session.execute(PROMOTE)
        await role_of.invalidate(1)
        assert await afresh(engine, role_of, 1) == "guest"
        await session.commit()
        assert await afresh(engine, role_of, 1) == "admin"


async def test_an_object_that_the_session_held_is_not_stored(engine, role_of):
    async with AsyncSession(engine) as job:
        held = (await job.scalars(select(User))).all()
        await afresh(engine, lambda session: session.run_sync(lambda it: (it.execute(PROMOTE), it.commit())))
        assert await role_of(job, 1) == held[0].role == "guest"
        assert await afresh(engine, role_of, 1) == "admin"


async def test_an_older_snapshot_is_not_stored(engine, role_of):
    event.listen(engine.sync_engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    async with AsyncSession(engine) as job:
        await job.execute(select(User.id))
        await afresh(engine, lambda session: session.run_sync(lambda it: (it.execute(PROMOTE), it.commit())))
        assert await role_of(job, 1) == "guest"
        assert await afresh(engine, role_of, 1) == "admin"


async def test_waiters_do_not_starve_their_leader(engine, role_of):
    holding, begin = asyncio.Barrier(4), asyncio.Event()

    async def holder(session):
        await session.execute(select(1))
        await holding.wait()
        await begin.wait()
        return await role_of(session, 1)

    holders = asyncio.gather(*(afresh(engine, holder) for _ in range(3)))
    await holding.wait()
    leader = asyncio.create_task(afresh(engine, role_of, 1))
    await eventually(lambda: engine.pool._pool._queue._getters)
    begin.set()
    assert (await holders, await leader) == (["guest"] * 3, "guest")


@pytest.mark.parametrize("has_loaded_here", [True, False])
async def test_a_borrowed_session_is_never_used_in_the_background(redis, engine, has_loaded_here):
    current, tasks = ContextVar("session"), []

    async def role():
        found = await current.get().scalar(select(User.role))
        tasks.append(asyncio.current_task())
        return found

    async def request(getter):
        async with AsyncSession(engine) as session:
            current.set(session)
            return await getter()

    async with Cache(redis.url) as one, Cache(redis.url) as other:
        first, second = (
            each.cached(key="role", ttl=0.1, stale_while_revalidate=60)(role) for each in (one, other)
        )
        await request(first)
        await expiry()
        while len(tasks) < 2:
            assert await request(first if has_loaded_here else second) == "guest"
    assert (set(tasks), engine.pool.checkedout()) == ({asyncio.current_task()}, 0)


def test_a_sync_session(redis, path):
    cache, engine = Cache(redis.url), create_engine(f"sqlite:///{path}")

    @cache.cached(key="role:{id}", ttl=60, ignore="session")
    def role_of(session, id):
        return session.get(User, id).role

    with Session(engine) as session:
        session.execute(PROMOTE)
        assert role_of(session, 1) == "admin"
        session.rollback()
        assert role_of(session, 1) == "guest"
        session.execute(PROMOTE)
        role_of.sync.invalidate(1)
        session.commit()
        assert role_of(session, 1) == "admin"
    engine.dispose()


def test_an_sqlite3_connection(path):
    cache, connection = Cache(), sqlite3.connect(path)

    @cache.cached(key="role", ttl=60, ignore="connection")
    def role(connection):
        return connection.execute("SELECT role FROM users").fetchone()[0]

    for _ in range(2):
        connection.execute("UPDATE users SET role = 'admin'")
        assert role(connection) == "admin"
        connection.rollback()
        assert role(connection) == "guest"
    connection.close()
    assert loads(cache) == 1


@pytest.mark.parametrize("order", [["cache", "orm"], ["orm", "cache"], ["core", "cache", "orm"]])
def test_the_hooks_follow_the_applications_import(order):
    steps = {
        "cache": "import asyncguard; asyncguard.Cache()",
        "core": "import sqlalchemy",
        "orm": "assert 'sqlalchemy.orm' not in sys.modules; import sqlalchemy.orm",
    }
    check = "assert {'asyncguard._sql.connections', 'asyncguard._sql.sessions'} <= sys.modules.keys()"
    subprocess.run(
        [sys.executable, "-c", "\n".join(["import sys", *map(steps.get, order), check])], check=True
    )
