"""What a watch cannot see is not cached, and what it sees belongs to its schema and its database."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from contextvars import ContextVar
from functools import partial

import psycopg
import pytest
from sqlalchemy import (
    Column,
    Engine,
    MetaData,
    Table,
    Text,
    column,
    create_engine,
    event,
    func,
    select,
    table,
    text,
)

from asyncguard import Cache, CacheMiddleware, Rule
from asyncguard._sql.watch.postgres import catalog
from asyncguard.sqlalchemy import install, watch
from tests.sql.postgres.app import DRIVERS, NAME, RENAME, USERS, App, Database, engine_for
from tests.support import eventually
from tests.support.history import get

UNWATCHED = "read what is not watched"
TENANT = "CREATE SCHEMA {0}; CREATE TABLE {0}.users (id int PRIMARY KEY, name text);"
TENANT += "INSERT INTO {0}.users VALUES (1, '{0}');"


@pytest.fixture
def database(postgres):
    database = Database(postgres)
    database.execute(USERS)
    database.install()
    return database


@pytest.fixture
async def start(on_redis):
    async def start(url, **options):
        engine = engine_for(url)
        (stack.callback if isinstance(engine, Engine) else stack.push_async_callback)(engine.dispose)
        app = App(on_redis(**options), engine)
        await stack.enter_async_context(app.cache)
        return app

    async with AsyncExitStack() as stack:
        yield start


def sqlite_file(path, name="ann"):
    engine = create_engine(url := f"sqlite:///{path}")
    with engine.begin() as connection:
        for sql in USERS.replace("ann", name).split(";"):
            connection.exec_driver_sql(sql)
    engine.dispose()
    return url


@pytest.fixture(params=["postgres", "sqlite"])
async def app(request, start, tmp_path):
    """With a blocking driver."""
    if request.param == "sqlite":
        return await start(sqlite_file(tmp_path / "app.db"))
    app = await start((database := request.getfixturevalue("database")).url("psycopg"))
    await database.is_followed()
    return app


def unwatched(app):
    return sum(each.unstored.get(UNWATCHED, 0) for each in app.cache.stats().loaders.values())


def scalar(engine, sql=NAME):
    with engine.connect() as connection:
        return connection.exec_driver_sql(sql).scalar()


async def test_a_table_with_no_trigger_however_it_is_reached(database, start, caplog):
    database.execute("""
        CREATE TABLE parent (id int); CREATE TABLE secrets (id int);
        CREATE FUNCTION harmless() RETURNS bigint LANGUAGE sql AS 'SELECT count(*) FROM users'""")
    database.install()
    database.execute("""
        CREATE TABLE bare (id int); CREATE TABLE child () INHERITS (parent);
        CREATE VIEW seen AS SELECT * FROM bare;
        CREATE FUNCTION inside() RETURNS bigint LANGUAGE sql AS 'SELECT count(*) FROM seen';
        CREATE FUNCTION outside() RETURNS bigint LANGUAGE plpgsql AS 'BEGIN RETURN inside(); END';
        CREATE FUNCTION built() RETURNS bigint LANGUAGE plpgsql AS $$
            DECLARE n bigint; BEGIN EXECUTE 'SELECT count(*) FROM ba' || 're' INTO n; RETURN n; END $$;
        ALTER TABLE secrets ENABLE ROW LEVEL SECURITY;
        CREATE POLICY own ON secrets USING (id IN (SELECT id FROM bare))""")
    app = await start(database.url("asyncpg"))
    await database.is_followed()
    queries = [f"SELECT count(*) FROM {name}" for name in ("bare", "seen", "parent", "secrets", "pg_class")]
    queries += ["SELECT outside()", "SELECT built()", "TABLE seen"]
    for sql in queries * 2:
        await app.read(sql)
    assert app.loads == unwatched(app) == 2 * len(queries)
    assert caplog.text.count("'public.bare':") == 1
    assert [await app.keeps(NAME), await app.keeps("SELECT harmless()")] == ["ann", 2]


async def test_a_database_with_nothing_installed(postgres, start):
    (database := Database(postgres)).execute(USERS)
    app = await start(database.url("asyncpg"))
    assert [await app.read(NAME), await app.read(NAME), unwatched(app)] == ["ann", "ann", 2]
    database.install()
    assert await app.keeps(NAME) == "ann"


async def test_a_database_that_refuses_connections_at_the_start(database, postgres, start):
    postgres.execute("postgres", f"ALTER DATABASE {database.name} ALLOW_CONNECTIONS false")
    app = await start(database.url("asyncpg"))
    assert await app.cache.get_or_load("other", lambda: asyncio.sleep(0, 1), ttl=60) == 1
    postgres.execute("postgres", f"ALTER DATABASE {database.name} ALLOW_CONNECTIONS true")
    assert await app.keeps(NAME) == "ann"


@pytest.mark.parametrize("way", ["search_path", "schema_translate_map"])
@pytest.mark.parametrize("driver", ["asyncpg", "psycopg2"])
async def test_one_tenant_drops_nothing_of_another(database, start, driver, way):
    database.execute(TENANT.format("a") + TENANT.format("b"))
    database.install()
    tenant, loads = ContextVar("tenant", default="a"), []
    app = await start(database.url(driver), partition=tenant.get)
    await database.is_followed()

    def read(connection):
        loads.append(tenant.get())
        if way == "search_path":
            connection.exec_driver_sql(f"SET LOCAL search_path = {tenant.get()}, public")
            return connection.exec_driver_sql(NAME).scalar()
        connection.execution_options(schema_translate_map={None: tenant.get()})
        return connection.scalar(select(users.c.name))

    users = Table("users", MetaData(), Column("name", Text))

    async def name(of):
        tenant.set(of)
        return await app.cache.get_or_load("name", lambda: app.run(read), ttl=60)

    assert [await name("a"), await name("b")] == ["a", "b"]
    await app.write("UPDATE a.users SET name = 'A'", RENAME)
    database.execute(TENANT.format("c"))
    database.install()
    await database.is_followed()
    assert [await name("a"), await name("b"), await name("c")] == ["A", "b", "c"]
    assert loads == ["a", "b", "a", "c"]
    await app.write("UPDATE b.users SET name = 'B'")
    assert await name("b") == "B"


@pytest.mark.parametrize("namesakes", ["", TENANT.format("other")], ids=["alone", "with a namesake"])
async def test_a_table_that_comes_to_shadow_another(database, start, namesakes):
    database.execute(namesakes or "SELECT 1")
    database.install()
    app = await start(database.url("asyncpg"))
    await database.is_followed()
    assert await app.keeps(NAME) == "ann"
    database.execute(TENANT.format("postgres"))  # The path begins with the name of the user.
    await app.comes_to_see(NAME, "postgres")
    database.execute("UPDATE postgres.users SET name = 'new'")
    assert await app.read(NAME) == "new"


async def test_a_temporary_table_that_shadows_another(app):
    await app.keeps(NAME)
    with app.engine.connect() as connection:
        connection.exec_driver_sql("CREATE TEMP TABLE users AS SELECT 1 AS id, 'mine' AS name")
        connection.commit()
        for _ in range(2):
            name = app.cache.sync.get_or_load("name", lambda: connection.scalar(text(NAME)), ttl=60)
        assert (name, unwatched(app)) == ("mine", 2)
        connection.invalidate()


@pytest.mark.parametrize("way", ["run_in_executor", "submit"])
async def test_a_query_in_an_executor(app, way):
    @app.cache.cached(ttl=60)
    async def name():
        app.loads += 1
        if way == "submit":
            return threads.submit(scalar, app.engine).result()
        return await asyncio.get_running_loop().run_in_executor(None, scalar, app.engine)

    with ThreadPoolExecutor(1) as threads:
        assert [await name(), await name(), app.loads] == ["ann", "ann", 1]
        await app.write(RENAME)
        assert await name() == "Ann"


@pytest.mark.parametrize("way", ["raw_connection", "connection"])
async def test_a_query_on_the_drivers_cursor(app, way, caplog):
    @app.cache.cached(ttl=60)
    def name():
        with app.engine.connect() as connection:
            connection.exec_driver_sql("SELECT 1")
            raw = connection.connection if way == "connection" else app.engine.raw_connection()
            (cursor := raw.cursor()).execute(NAME)
            found = cursor.fetchall()[0][0]
            if way == "raw_connection":
                raw.close()
            return found

    assert [name(), name(), unwatched(app)] == ["ann", "ann", 2]
    assert caplog.text.count("driver's own connection") == 1


async def test_a_query_on_an_async_driver(database, start):
    app = await start(database.url("asyncpg"))

    @app.cache.cached(ttl=60)
    async def name():
        async with app.engine.connect() as connection:
            return await (await connection.get_raw_connection()).driver_connection.fetchval(NAME)

    assert [await name(), await name(), unwatched(app)] == ["ann", "ann", 2]


async def test_a_statement_that_a_later_listener_rewrites(app):
    @event.listens_for(app.engine, "before_cursor_execute", retval=True)
    def rewrite(connection, cursor, sql, parameters, *_):
        return sql.replace("id = 1", "id = 2"), parameters

    assert await app.keeps(NAME) == "bob"
    await app.write("UPDATE users SET name = 'Bob' WHERE id = 2")
    assert await app.read(NAME) == "Bob"


async def test_what_reads_the_clock_lasts_five_seconds(app):
    now = func.datetime("now") if app.engine.name == "sqlite" else func.now()
    await app.write("CREATE VIEW today AS SELECT CURRENT_DATE AS day")

    async def life(query, key, **options):
        def load():
            with app.engine.connect() as connection:
                return str(connection.scalar(query))

        cached = app.cache.cached(key=key, ttl=3600, **options)(load)
        await eventually(lambda: cached() and cached.inspect().life_left)
        return cached.inspect().life_left

    assert await life(select(now), "now") <= 5
    assert await life(select(column("day")).select_from(table("today")), "view") <= 5
    assert await life(select(now), "untracked", track=False) > 3000
    assert await life(text(NAME), "plain") > 3000


@pytest.mark.parametrize("kind", ["postgres", "sqlite"])
async def test_values_belong_to_their_database(request, start, on_redis, tmp_path, kind):
    def url(name):
        if kind == "sqlite":
            return sqlite_file(tmp_path / name, name)
        (database := Database(request.getfixturevalue("postgres"))).execute(USERS.replace("ann", name))
        database.install()
        return database.url("psycopg")

    async def answers(cache, name):
        """None of them queries, so that no tag can tell them apart."""

        async def page(scope, receive, send):
            await send({"type": "http.response.start", "status": 200, "headers": []})
            await send({"type": "http.response.body", "body": name.encode()})

        @cache.cached(key="one", ttl=60)
        async def one():
            return name

        @cache.cached_many(key="many:{id}", ttl=60)
        async def many(ids: list[int]):
            return dict.fromkeys(ids, name)

        site = CacheMiddleware(page, cache=cache, rules=[Rule("/", ttl=60)])
        loaded = await cache.get_or_load("key", lambda: asyncio.sleep(0, name), ttl=60)
        return {await one(), *(await many([1, 2])).values(), loaded, (await get(site, "/")).decode()}

    staging, production = url("staging"), url("production")
    assert await answers((await start(staging)).cache, "staging") == {"staging"}
    assert await answers((await start(production)).cache, "production") == {"production"}
    for each, name in [(staging, "staging"), (production, "production")]:
        assert await answers((await start(each)).cache, "not loaded") == {name}


async def test_an_entry_from_before_the_watch_is_a_miss(app, on_redis):
    async with on_redis() as before:
        await before.get_or_load("name", lambda: asyncio.sleep(0, "old"), ttl=60)
    for name in ("new", "newer"):
        assert await app.cache.get_or_load("name", partial(asyncio.sleep, 0, name), ttl=60) == "new"


@pytest.mark.parametrize("driver", DRIVERS)
async def test_concurrent_loads_share_one_read_of_the_catalog(database, start, driver, monkeypatch):
    app, reads, reflect = await start(database.url(driver)), [], catalog.reflect
    await database.is_followed()
    monkeypatch.setattr(
        catalog, "reflect", lambda it, **how: reads.append(it.engine.pool) or reflect(it, **how)
    )
    queries = [f"SELECT name FROM users WHERE id = {id}" for id in range(10)]
    for _ in range(2):
        await asyncio.gather(*map(app.read, queries))
    assert (len(reads), app.loads) == (1, 10)
    assert reads[0] is not app.engine.pool


async def test_a_copy_in_memory_from_before_the_watch_is_a_miss(tmp_path):
    engine, cache = create_engine(sqlite_file(tmp_path / "app.db")), Cache()
    name = cache.cached(key="name", ttl=60)(lambda: scalar(engine))
    assert name() == "ann"
    with engine.begin() as connection:
        connection.exec_driver_sql(RENAME)
    watch(cache, engine)
    assert name() == "Ann"
    engine.dispose()


async def test_an_excluded_table(database, start):
    database.execute("CREATE TABLE audit (id int); CREATE VIEW recent AS TABLE audit")
    database.install(partial(install, exclude=["audit"]))
    app = await start(database.url("asyncpg"))
    for count in range(2):
        assert await app.read("SELECT count(*) FROM recent") == count
        await app.write("INSERT INTO audit VALUES (1)")
    assert (unwatched(app), await app.keeps(NAME)) == (2, "ann")


async def test_a_load_that_spans_a_change_of_database_is_not_stored(database, start):
    app = await start(database.url("asyncpg"))
    origin, steps = app.cache._engine.origin, ["ALTER SCHEMA asyncguard RENAME TO away"]

    @app.cache.cached(ttl=60)
    async def name():
        mark, found = origin.mark, await app.run(lambda connection: connection.scalar(text(NAME)))
        if steps:
            database.execute(f"{steps.pop()}; {RENAME}")
            await eventually(lambda: origin.mark != mark)
        return found

    await database.is_followed()
    assert [await name(), await name()] == ["ann", "Ann"]


async def test_a_catalog_that_cannot_be_read_fails_no_load(database, start, caplog):
    database.execute("CREATE TABLE locked (id int); CREATE VIEW waits AS TABLE locked")
    app = await start(database.url("asyncpg"))
    with psycopg.connect(database.url()) as migration:
        migration.execute("LOCK locked")
        assert [await app.read(NAME), await app.read(NAME), unwatched(app)] == ["ann", "ann", 2]
    assert caplog.text.count("lock timeout") == 1
    assert await app.keeps(NAME) == "ann"


async def test_inspect_names_the_schema(database, start):
    app = await start(database.url("asyncpg"))
    await database.is_followed()
    await app.keeps(NAME)
    info = await app.read.inspect(NAME)
    assert (info.state, info.version) == ("fresh", None)
    assert info.depends_on == ("rows of the table public.users by id",)
