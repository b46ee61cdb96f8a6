import asyncio
import inspect
from contextlib import AsyncExitStack

import pytest
from sqlalchemy import text

from asyncguard._sql.watch.postgres import follower
from asyncguard.sqlalchemy import install, uninstall
from tests.support.postgres_server import PgBouncer

from .app import DRIVERS, USERS, App, Database, engine_for

_SCHEMAS = "SELECT quote_ident(nspname) FROM pg_namespace WHERE nspname !~ '^(pg|information)_'"


@pytest.fixture(autouse=True)
def _quick_followers(monkeypatch):
    monkeypatch.setattr(follower, "_POLL", 0.02)


@pytest.fixture
def no_follower(monkeypatch):
    """So that nothing but the commit can have invalidated."""
    monkeypatch.setattr(follower.Follower, "follow", lambda _: asyncio.Event().wait())


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    with PgBouncer(postgres) as bouncer:
        yield bouncer


@pytest.fixture(scope="session")
def _shared_database(postgres):
    return Database(postgres)


@pytest.fixture
def database(_shared_database):
    """Emptied, which is several times as quick as a new one."""
    _shared_database.install(_start_afresh)
    return _shared_database


def _start_afresh(connection):
    uninstall(connection)
    for schema in connection.scalars(text(_SCHEMAS)).all():
        connection.exec_driver_sql(f"DROP SCHEMA {schema.replace('%', '%%')} CASCADE")
    connection.exec_driver_sql(f"CREATE SCHEMA public; GRANT USAGE ON SCHEMA public TO PUBLIC; {USERS}")
    install(connection)


@pytest.fixture(params=DRIVERS)
def driver(request):
    return request.param


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def new_engine(stack):
    async def dispose(engine):
        if inspect.isawaitable(disposing := engine.dispose()):
            await disposing

    def new_engine(url, **options):
        stack.push_async_callback(dispose, engine := engine_for(url, **options))
        return engine

    return new_engine


@pytest.fixture
def start(stack, new_engine, on_redis, database):
    """Starts an application. `declare` gets it before its lifespan begins."""

    async def start(driver="asyncpg", *, cache=None, engine=None, declare=None, **options):
        app = App(cache or on_redis(), engine or new_engine(database.url(driver)), **options)
        if declare:
            declare(app)
        await stack.enter_async_context(app.cache)
        return app

    return start
