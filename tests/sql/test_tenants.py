"""What a session has chosen keeps its values apart, with no set-up."""

import asyncio
import random
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import partial

import asyncpg
import httpx
import psycopg
import pytest
from sqlalchemy import create_engine, event, select, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, with_loader_criteria
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from asyncguard import Cache, CacheMiddleware, Rule
from tests.sql.roles import apart, loads

TENANTS = ["a", "b", "c"]
LATER = "session may choose a tenant"
tenant: ContextVar[str | None] = ContextVar("tenant", default=None)
current: ContextVar[Session] = ContextVar("current")


class Base(DeclarativeBase):
    pass


class Invoice(Base):
    __tablename__ = "invoices"
    id: Mapped[int] = mapped_column(primary_key=True)
    owner: Mapped[str]


OWNERS = select(Invoice.owner).order_by(Invoice.owner)
TABLE = "CREATE TABLE {0}.invoices AS SELECT 1 AS id, text '{1}' AS owner;"
SCHEMA = """
    CREATE TABLE invoices AS SELECT 1 AS id, unnest(ARRAY['a', 'b', 'c']) AS owner;
    ALTER TABLE invoices ENABLE ROW LEVEL SECURITY;
    CREATE POLICY own ON invoices USING (
        coalesce(nullif(current_setting('app.tenant', true), ''), nullif(substr(current_user, 8), ''), owner)
        = owner
    );
    CREATE FUNCTION choose(name text) RETURNS text LANGUAGE sql
        AS $$SELECT set_config('app.tenant', name, true)$$;
    CREATE FUNCTION log_in(name text) RETURNS text LANGUAGE plpgsql AS $$BEGIN RETURN choose(name); END$$;
    CREATE FUNCTION standard(name text) RETURNS text RETURN set_config('app.tenant', name, true);
    CREATE PROCEDURE become(name text) LANGUAGE sql AS $$SELECT set_config('app.tenant', name, false)$$;
    CREATE TABLE members (role text); GRANT ALL ON members TO PUBLIC;
    CREATE FUNCTION promote() RETURNS void LANGUAGE sql AS $$UPDATE members SET role = 'admin'$$;
    CREATE ROLE tenant_ LOGIN; GRANT ALL ON invoices TO PUBLIC;
"""


@pytest.fixture(scope="session")
def url(postgres):
    """Once for the server, which keeps the roles. A worker may leave this module and come back to it."""
    name = postgres.new_database()
    postgres.execute(name, SCHEMA)
    for each in TENANTS:
        grant = f"GRANT ALL ON SCHEMA {each} TO PUBLIC; GRANT ALL ON {each}.invoices TO PUBLIC;"
        role = f"CREATE ROLE tenant_{each}; GRANT tenant_{each} TO tenant_"
        postgres.execute(name, f"CREATE SCHEMA {each};{TABLE.format(each, each)}{grant}{role}")
        postgres.execute(name, f"CREATE DATABASE {name}{each}")
        postgres.execute(name + each, TABLE.format("public", each) + "GRANT ALL ON invoices TO PUBLIC")
    return lambda driver, suffix="": postgres.url(name + suffix, driver, "tenant_")


class Engines(dict):
    def __init__(self, url, driver):
        self.url, self.driver = url, driver

    def __missing__(self, key):
        suffix, path = key
        make = create_engine if self.driver == "psycopg2" else create_async_engine
        given = {"options": f"-csearch_path={path}"}
        given = {"server_settings": {"search_path": path}} if self.driver == "asyncpg" else given
        self[key] = make(self.url(self.driver, suffix), pool_size=2, connect_args=given if path else {})
        return self[key]

    @property
    def main(self):
        return self["", ""]


@pytest.fixture
async def engines(url, request):
    yield (engines := Engines(url, getattr(request, "param", "psycopg2")))
    for engine in engines.values():
        if (disposing := engine.dispose()) is not None:
            await disposing


def set_local(connection, name):
    connection.execute(text("SELECT set_config('app.tenant', :name, true)"), {"name": name})


def criteria(session, name):
    @event.listens_for(session, "do_orm_execute")
    def add(state):
        state.statement = state.statement.options(with_loader_criteria(Invoice, Invoice.owner == name))


def undone(session, name):
    set_local(session, name)
    with session.begin_nested() as savepoint:
        set_local(session, "a")
        savepoint.rollback()


def running(sql):
    return lambda session, name: session.execute(text(sql.format(name)))


BEFORE = {
    "SET LOCAL": running("set  local App.Tenant TO '{}'"),
    "set_config": set_local,
    "SET": running("SET app.tenant = '{}'"),
    "role": running("SET LOCAL ROLE tenant_{}"),
    "search_path": running('/* tenant */ SET LOCAL search_path TO "{}", public'),
    "connection's map": lambda session, name: session.connection(
        execution_options={"schema_translate_map": {None: name}}
    ),
}
BY_ENGINE = {
    "engine's map": lambda engines, name: engines.main.execution_options(schema_translate_map={None: name}),
    "database": lambda engines, name: engines[name, ""],
    "connect_args": lambda engines, name: engines["", name],
}
AFTER = {
    "after_begin": lambda session, name: event.listen(
        session, "after_begin", lambda _, __, connection: set_local(connection, name)
    ),
    "do_orm_execute": criteria,
    "function": running("SELECT choose('{}')"),
    "savepoint": undone,
}


@asynccontextmanager
async def session_of(engines, way, name):
    """A name of None is a job, which chooses no tenant."""
    engine = BY_ENGINE[way](engines, name) if name and way in BY_ENGINE else engines.main
    session = Session(engine) if engines.driver == "psycopg2" else AsyncSession(engine)
    try:
        tenant.set(name), current.set(session)
        if name and (choose := (BEFORE | AFTER).get(way)):
            await run(session, choose, name)
        yield session
    finally:
        await run(session, Session.close)


async def run(session, work, *args):
    return work(session, *args) if isinstance(session, Session) else await session.run_sync(work, *args)


def owners(session):
    return list(session.scalars(OWNERS))


def readers(cache, is_async):
    """Every kind of call that reads through a session."""
    load = (lambda session: session.run_sync(owners)) if is_async else owners

    def cached(func, decorate=cache.cached, **options):
        async def awaiting(session, id):
            return await func(session, id)

        async def many(session, ids):
            return dict.fromkeys(ids, await load(session))

        chosen = (many if decorate == cache.cached_many else awaiting) if is_async else func
        return decorate(ttl=60, ignore="session", **options)(chosen)

    one = cached(lambda session, id: load(session), key="one:{id}")
    around = cached(lambda session, id: load(current.get()), key="around:{id}")
    outer = cached(lambda session, id: one(session, id), key="outer:{id}")
    outer_around = cached(lambda session, id: one(current.get(), id), key="outer-around:{id}")
    many = cached(lambda session, ids: dict.fromkeys(ids, load(session)), cache.cached_many, key="one:{id}")
    get_or_load = cache.get_or_load if is_async else cache.sync.get_or_load
    return [
        lambda session: one(session, 1),
        lambda session: one.refresh(session, 1),
        lambda session: around(None, 1),
        lambda session: outer(session, 1),
        lambda session: outer_around(None, 1),
        lambda session: many(session, [1]),
        lambda session: get_or_load("key", lambda: load(session), ttl=60),
    ]


def hits(cache):
    return sum(each.memory_hits + each.redis_hits for each in cache.stats().loaders.values())


@pytest.mark.parametrize("engines", ["psycopg2", "asyncpg"], indirect=True)
@pytest.mark.parametrize("partition", ["none", "the tenant", "one for all"])
@pytest.mark.parametrize("way", [*BEFORE, *BY_ENGINE, *AFTER])
async def test_cached_answers_are_the_uncached_ones(on_redis, engines, way, partition):
    # A partition must stand for whatever is chosen later. What is chosen before needs no help from it.
    is_early = way not in AFTER
    name_of = (lambda: "all") if partition == "one for all" and is_early else lambda: tenant.get() or "job"
    chance, is_async = random.Random(f"{way} {partition}"), engines.driver == "asyncpg"

    async def request(name, read):
        async with session_of(engines, way, name) as session:
            found = await read(session) if is_async else read(session)
            assert (found[1] if isinstance(found, dict) else found) == await run(session, owners)
            assert await run(session, owners) == ([name] if name else TENANTS)

    async with on_redis(settle=0, partition=None if partition == "none" else name_of) as cache:
        reads = readers(cache, is_async)
        if partition == "one for all" and way not in (
            "SET LOCAL",
            "set_config",
            "SET",
            "role",
            "search_path",
        ):
            del (
                reads[2],
                reads[3],
            )  # Under a partition only the settings of a session that is no argument count.
        for read in reads:
            await apart(request(None, read))
        for _ in range(40):
            await apart(request(chance.choice([*TENANTS, None]), chance.choice(reads)))
        assert hits(cache) >= (5 if is_early or partition != "none" else 1)


@pytest.fixture
def get(cache):
    return cache.cached(key="owners", ttl=60, ignore="session")(lambda session: owners(session))


async def test_two_sessions_of_one_task(engines, get):
    with Session(engines.main) as first, Session(engines.main) as second:
        set_local(first, "a"), set_local(second, "b")
        assert (
            [get(first), get(second)] * 12
            == [get(each) for each in [first, second] * 12]
            == [["a"], ["b"]] * 12
        )


async def test_a_hot_call_notices_a_later_choice(engines, get):
    for choose in [*BEFORE.values(), criteria]:
        with Session(engines.main) as session:
            assert [get(session) for _ in range(12)] == [TENANTS] * 12
            session.rollback()
            choose(session, "b")
            assert get(session) == ["b"]


@pytest.mark.parametrize("sql", ["SELECT log_in('{}')", "SELECT standard('{}')", "CALL become('{}')"])
async def test_a_choice_that_is_made_deep_in_a_function(engines, get, sql):
    for name in TENANTS:
        with engines.main.connect() as connection, Session(connection) as session:
            connection.exec_driver_sql(sql.format(name))
            if sql.startswith("CALL"):  # which counts as a write, and sets it for the connection
                connection.commit()
            assert get(session) == [name]


async def test_a_function_that_sets_a_column_named_role_chooses_nobody(cache, engines, get):
    for _ in range(2):
        with Session(engines.main) as session:
            assert get(session) == TENANTS
            session.execute(text("SELECT promote()"))
            session.commit()
    assert (loads(cache), hits(cache)) == (1, 1)


async def test_engines_whose_creator_alone_knows_the_database(url, get):
    for name in TENANTS:
        engine = create_engine("postgresql+psycopg://", creator=partial(psycopg.connect, url(None, name)))
        with Session(engine) as session:
            assert get(session) == [name]
        engine.dispose()


async def test_a_job_that_is_given_no_session_shares_nothing(cache, engines):
    @cache.cached(ttl=60, ignore="session")
    def get(session=None):
        with Session(engines.main) as own:
            return owners(session or own)

    for key_is_taken_by_tenant in (False, True):
        await cache.clear()
        with Session(engines.main) as session:
            if not key_is_taken_by_tenant:
                assert get() == TENANTS
            set_local(session, "a")
            assert get(session) == get(session) == ["a"]
        assert get() == TENANTS


async def test_a_set_outlives_its_checkout(url, get, cache):
    engine = create_engine(url("psycopg2"), pool_size=1, max_overflow=0)
    with Session(engine) as session:
        assert get(session) == TENANTS
        for statement, expected in [("SET app.tenant = 'a'", ["a"]), ("RESET ALL", TENANTS)]:
            session.execute(text(statement))
            session.commit()
            assert get(session) == get(session) == expected
            session.execute(text("SET app.tenant = 'b'"))
            session.rollback()
            assert get(session) == get(session) == expected
    engine.dispose()


async def test_what_chooses_nobody_keeps_its_hits(cache, engines, get):
    @event.listens_for(engines.main, "connect")
    def on_connect(raw, record):
        raw.cursor().execute("SET search_path TO b")
        raw.commit()

    for number in range(20):
        with Session(engines.main) as session:
            if number % 2:
                session.execute(text(f"SET statement_timeout = {5000 + number}"))
                session.execute(text("SELECT set_config('application_name', :n, false)"), {"n": str(number)})
            assert get(session) == ["b"]
            session.commit()
    assert (loads(cache), hits(cache)) == (1, 19)


@pytest.mark.parametrize("who", ["listener", "loader", "loader's listener", "checkout"])
@pytest.mark.parametrize("cure", [{"partition": tenant.get}, {"tenants": False}])
async def test_a_refusal_is_counted_and_logged_once_with_a_line_that_gives_hits(engines, caplog, who, cure):
    def ask_thrice(cache):
        @cache.cached(ttl=60, ignore="session")
        def get(session):
            with Session(engines.main) as own:
                if who == "loader":
                    set_local(session, "a")
                elif who == "loader's listener":
                    criteria(session := own, "a")
                return owners(session)

        for _ in range(3):
            with Session(engines.main) as session:
                if who == "listener":
                    criteria(session, "a")
                assert get(session) == ["a"]
        [stats] = cache.stats().loaders.values()
        return stats

    if who == "checkout":
        event.listen(engines.main, "checkout", lambda raw, *_: raw.cursor().execute("SET app.tenant = 'a'"))
    tenant.set("a")
    stats = ask_thrice(Cache())
    assert (stats.unstored if "loader" in who else stats.bypassed) == {LATER: 3}
    assert ask_thrice(Cache(**cure)).memory_hits == 2
    [line] = caplog.messages
    assert "Cache(partition=tenant.get)" in line and "Cache(tenants=False)" in line


async def test_without_tenants_an_audit_setting_costs_no_hit(engines):
    cache = Cache(tenants=False)
    get = cache.cached(key="owners", ttl=60, ignore="session")(lambda session: owners(session))
    for user in range(3):
        with Session(engines.main) as session:
            session.execute(text(f"SET LOCAL audit.user_id = {user}"))
            assert get(session) == TENANTS
    assert loads(cache) == 1


@pytest.mark.parametrize("engines", ["asyncpg"], indirect=True)
@pytest.mark.parametrize("way", ["set_config", "engine's map", "do_orm_execute"])
async def test_a_page_that_is_built_on_a_tenants_value_is_not_shared(cache, engines, way):
    [get, *_], names = readers(cache, is_async=True), iter(TENANTS * 2)

    async def page(request):
        async with session_of(engines, way, next(names)) as session:
            return JSONResponse(await get(session))

    async def fill(name):
        async with session_of(engines, way, name) as session:
            await get(session)

    await asyncio.gather(*[apart(fill(name)) for name in TENANTS])
    app = CacheMiddleware(Starlette(routes=[Route("/", page)]), cache=cache, rules=[Rule("/", ttl=60)])
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://shop") as client:
        assert [(await client.get("/")).json() for _ in TENANTS] == [["a"], ["b"], ["c"]]


@pytest.mark.parametrize("engines", ["asyncpg"], indirect=True)
@pytest.mark.parametrize("lock", ["FOR UPDATE", "for no key update", "FOR SHARE", "advisory"])
async def test_each_buyer_takes_the_lock(on_redis, engines, caplog, lock):
    sql = (
        "SELECT 1 FROM pg_advisory_xact_lock(1)" if lock == "advisory" else f"SELECT 1 FROM a.invoices {lock}"
    )
    async with on_redis(tenants=False) as cache:

        @cache.cached(ttl=60, ignore="session")
        async def locked(session):
            await session.execute(text(sql))
            return await session.scalar(text("SELECT id FROM a.invoices"))

        async def buy():
            async with AsyncSession(engines.main) as session, session.begin():
                return await locked(session)

        assert [*await asyncio.gather(apart(buy()), apart(buy())), await buy()] == [1, 1, 1]
        [stats] = cache.stats().loaders.values()
        assert (stats.loads, stats.unstored) == (3, {"took a lock": 3})
        [line] = caplog.messages
        assert "Take the lock outside the cached function" in line


@pytest.mark.parametrize("engines", ["asyncpg"], indirect=True)
@pytest.mark.parametrize("is_locked_inside", [True, False])
async def test_the_last_item_is_sold_once(cache, engines, is_locked_inside):
    async with engines.main.begin() as connection:
        await connection.execute(text("DROP TABLE IF EXISTS a.stock"))
        await connection.execute(text("CREATE TABLE a.stock AS SELECT 1 AS n"))

    @cache.cached(ttl=60, ignore="session")
    async def left(session):
        return await session.scalar(text("SELECT n FROM a.stock" + " FOR UPDATE" * is_locked_inside))

    async def buy():
        async with AsyncSession(engines.main) as session, session.begin():
            if not is_locked_inside:
                await session.execute(text("SELECT FROM a.stock FOR UPDATE"))
            if is_sold := await left(session) > 0:
                await session.execute(text("UPDATE a.stock SET n = n - 1"))
            return is_sold

    assert sorted(await asyncio.gather(apart(buy()), apart(buy()))) == [False, True]


STEPS = [
    *[
        "SET app.tenant = '{}'",
        "SET LOCAL app.tenant = '{}'",
        "SET app.tenant TO DEFAULT",
        "RESET app.tenant",
    ],
    *[
        "SELECT set_config('app.tenant', '{}', false)",
        "SELECT set_config('app.tenant', CAST(:name AS text), true)",
    ],
    *["SELECT set_config('app.tenant', lower(:name), true)", "SELECT choose(:name)", "SELECT 'SET ROLE {}'"],
    *["SET ROLE tenant_{}", "SET LOCAL ROLE NONE", "RESET ROLE", "RESET ALL", "SET SCHEMA '{}'"],
    *["SAVEPOINT s", "ROLLBACK TO s", "COMMIT", "ROLLBACK", "SELECT 1 / 0"],
    *[Session.commit, Session.rollback, Session.close] * 2,
]


@pytest.mark.parametrize("driver", ["psycopg2", "psycopg"])
@pytest.mark.parametrize("seed", range(3))
def test_settings_are_followed_as_postgres_keeps_them(url, driver, seed):
    cache, chance = Cache(), random.Random(seed)
    ask = text("SELECT current_user, current_schema, coalesce(current_setting('app.tenant', true), '')")
    get = cache.cached(key="settings", ttl=60, ignore="session")(
        lambda session: list(session.execute(ask).one())
    )
    for _ in range(20):
        engine, done = create_engine(url(driver), pool_size=1, max_overflow=0), []
        with Session(engine) as session:
            for step in chance.choices(STEPS, k=15):
                done.append((step, name := chance.choice("ab")))
                try:
                    step(session) if callable(step) else session.execute(
                        text(step.format(name)), {"name": name}
                    )
                except DBAPIError:
                    chance.choice([session.commit, session.rollback])()
                assert get(session) == list(session.execute(ask).one()), done
        engine.dispose()
    assert hits(cache) > 50


@pytest.mark.parametrize("sql", ["app.tenant = '{}'", "ROLE tenant_{}", "search_path TO {}"])
async def test_a_drivers_transaction_that_may_have_chosen_is_not_stored(cache, url, sql):
    read = "SELECT min(owner) FROM invoices"
    options = {"ttl": 60, "ignore": "connection"}
    get_blocking = cache.cached(key="blocking", **options)(
        lambda connection: connection.execute(read).fetchone()
    )

    @cache.cached(**options)
    async def get(connection):
        return await connection.fetchval(read)

    for name in TENANTS:
        with psycopg.connect(url(None)) as blocking:
            blocking.execute("SET LOCAL " + sql.format(name))
            assert get_blocking(blocking) == (name,)
        connection = await asyncpg.connect(url(None))
        await connection.execute("BEGIN; SET LOCAL " + sql.format(name))
        assert await get(connection) == name
        await connection.close()
    assert [stats.unstored for stats in cache.stats().loaders.values()] == [{LATER: 3}] * 2
