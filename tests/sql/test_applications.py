"""What applications do around a watch: Alembic, test fixtures, and the habits of their frameworks."""

import subprocess
import sys

import pytest
from sqlalchemy import NullPool, create_engine, select, text
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, make_transient_to_detached, mapped_column

from asyncguard import Cache
from asyncguard.sqlalchemy import install, watch
from asyncguard.testing import isolated

ENV = """
from alembic import context
from sqlalchemy import MetaData, create_engine

url = context.config.get_main_option("sqlalchemy.url")
if context.is_offline_mode():
    context.configure(url=url)
    context.run_migrations()
else:
    with create_engine(url).begin() as connection:
        context.configure(connection=connection, target_metadata=MetaData())
        context.run_migrations()
"""
MIGRATION = """
from alembic import op
from asyncguard.sqlalchemy import install

revision, down_revision = "1", None

def upgrade():
    install(op.get_bind())
"""


@pytest.fixture
def database(postgres):
    return postgres.new_database()


@pytest.fixture
def alembic(postgres, database, tmp_path):
    """The command, in a project that has no models and whose `env.py` knows nothing of the cache."""
    url = postgres.url(database, "psycopg")
    (ini := tmp_path / "alembic.ini").write_text(
        f"[alembic]\nscript_location = {tmp_path}\nsqlalchemy.url = {url}\n"
    )
    (tmp_path / "env.py").write_text(ENV)
    (tmp_path / "versions").mkdir()
    (tmp_path / "versions" / "1.py").write_text(MIGRATION)

    def run(*arguments, first="alembic"):
        command = [
            sys.executable,
            "-c",
            f"import {first}, alembic.config; alembic.config.main()",
            "-c",
            ini,
            *arguments,
        ]
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout

    return run


@pytest.mark.parametrize("first", ["alembic", "asyncguard"])
def test_autogenerate_drops_a_table_with_no_model_but_not_the_outbox(alembic, postgres, database, first):
    alembic("upgrade", "head")
    postgres.execute(database, "CREATE TABLE leftover AS SELECT id FROM asyncguard.outbox")
    operations = alembic("check", first=first).partition("New upgrade operations detected")[2]
    assert "leftover" in operations
    assert "asyncguard" not in operations


def test_an_offline_migration_is_told_why_it_cannot_install(alembic):
    assert "run this migration without --sql" in alembic("upgrade", "head", "--sql")


@pytest.fixture
def engine(postgres, database):
    engine = create_engine(postgres.url(database, "psycopg"), poolclass=NullPool)
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE users AS SELECT 'Ann' AS name"))
        install(connection)
    return engine


def rename(engine, name):
    with engine.begin() as connection:
        connection.execute(text("UPDATE users SET name = :name"), {"name": name})


def loads(cache):
    return sum(each.loads for each in cache.stats().loaders.values())


async def test_what_is_read_through_a_second_engine_is_stored_only_once_that_is_watched(engine, caplog):
    watch(cache := Cache(), engine)
    second = create_async_engine(engine.url.set(drivername="postgresql+asyncpg"), poolclass=NullPool)

    @cache.cached(ttl=60)
    async def get_name():
        async with second.connect() as connection:
            return await connection.scalar(text("SELECT name FROM users"))

    async with cache:  # A follower that starts later would drop everything, at any moment.
        assert await get_name() == "Ann"
        rename(engine, "Bob")
        assert await get_name() == "Bob"
        assert caplog.text.count("through an engine that is not watched") == 1

    watch(cache, second)
    async with cache:
        assert [await get_name(), await get_name(), loads(cache)] == ["Bob", "Bob", 3]
        rename(engine, "Cy")
        assert await get_name() == "Cy"


@pytest.mark.parametrize("case", ["options", "another database", "another cache", "not tracked"])
async def test_other_uses_of_a_second_engine_are_stored(engine, case):
    cache = Cache()
    watch(Cache() if case == "another cache" else cache, engine)
    url = engine.url.set(database="postgres") if case == "another database" else engine.url
    second = engine.execution_options(a=1) if case == "options" else create_engine(url, poolclass=NullPool)

    @cache.cached(ttl=60, track=case != "not tracked")
    def get_one():
        with second.connect() as connection:
            return connection.scalar(text("SELECT 1"))

    async with cache:
        assert [get_one(), get_one(), loads(cache)] == [1, 1, 1]


class Base(DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]


class Site:
    """An application whose tables come from `create_all`, as in many test suites."""

    def __init__(self, engine):
        self.engine, self.cache = engine, Cache()
        self.create_tables()
        ids = self.cache.bloom("accounts", capacity=100, source=watch(self.cache, engine).ids(Account.id))

        @self.cache.cached(key="name:{id}", ttl=60, ignore="session", bloom=ids)
        def get_name(session, id: int):
            return session.scalar(select(Account.name).where(Account.id == id))

        self.get_name = get_name

    def create_tables(self):
        with self.engine.begin() as connection:
            Base.metadata.create_all(connection)
            install(connection)

    def add(self, name, bind=None):
        with Session(bind or self.engine, join_transaction_mode="create_savepoint") as session:
            session.add(Account(id=1, name=name))
            session.commit()

    def name(self, bind=None):
        with Session(bind or self.engine, join_transaction_mode="create_savepoint") as session:
            return self.get_name(session, 1)


@pytest.mark.parametrize(
    "clean_up",
    [
        "DELETE FROM accounts",
        "TRUNCATE accounts RESTART IDENTITY CASCADE",
        "TRUNCATE accounts, asyncguard.outbox, asyncguard.followers",
        "DROP TABLE accounts",
        "DROP SCHEMA public CASCADE; CREATE SCHEMA public",
    ],
)
async def test_a_fixture_that_cleans_up_leaves_nothing_for_the_next_test(engine, clean_up):
    site = Site(engine)
    async with site.cache:
        for name in ("Ann", "Bob"):
            site.add(name)
            assert [site.name(), site.name()] == [name, name]
            with engine.begin() as connection:
                connection.execute(text(clean_up))
            site.create_tables()
            assert site.name() is None


async def test_a_fixture_that_rolls_back_sees_its_own_rows_and_leaves_none(engine):
    site = Site(engine)
    async with site.cache:
        assert site.name() is None
        for name in ("Ann", "Bob"):
            with engine.connect() as connection, connection.begin() as outer:
                site.add(name, connection)
                assert site.name(connection) == name
                outer.rollback()
            assert site.name() is None


@pytest.mark.parametrize("options", [{}, {"verify": True}, {"enabled": False}])
def test_a_watch_goes_on_under_the_fixtures_for_caches(engine, options):
    site = Site(engine)
    for name in ("Ann", "Bob"):
        with isolated(**options):
            site.add(name)
            assert [site.name(), site.name()] == [name, name]
            with engine.begin() as connection:
                connection.execute(text("DELETE FROM accounts"))
            assert site.name() is None


def test_a_row_that_is_rebuilt_from_a_cached_record_can_be_saved(engine):
    """The way to cache a current user that handlers go on to change."""
    (site := Site(engine)).add("Ann")
    with Session(engine) as session:
        make_transient_to_detached(account := Account(id=1, name=site.get_name(session, 1)))
        session.merge(account, load=False).name = "Bob"
        assert site.get_name(session, 1) == "Bob"
        session.commit()
    assert site.name() == "Bob"
