"""Once `commit()` has returned, nobody gets the former value."""

import asyncio
import contextvars
import io
import logging
from unittest.mock import AsyncMock
from uuid import uuid4

import httpx
import psycopg
import pytest
from sqlalchemy import exc, text
from sqlalchemy.util import await_only
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from asyncguard import Cache, CacheMiddleware
from tests.support import Proxy, eventually
from tests.support.postgres_server import PostgresReplica, PostgresServer

from .app import NAME, OUTBOX, RENAME, USERS, Database

alone = pytest.mark.usefixtures("no_follower")
OTHER = "SELECT name FROM users WHERE id = 2"
COUNT = "SELECT count(*) FROM users"


@alone
async def test_each_kind_of_write(start):
    app = await start()
    many = "INSERT INTO users SELECT n, n::text FROM generate_series(1, 500) n ON CONFLICT (id) DO NOTHING"
    for sql, name in [
        (RENAME, "Ann"),
        ("INSERT INTO users VALUES (1, 'x') ON CONFLICT (id) DO UPDATE SET name = 'x'", "x"),
        ("UPDATE users SET id = 9 WHERE id = 1", None),
        (many, "1"),
        ("UPDATE users SET name = name || '!'", "1!"),
        ("ALTER TABLE users ALTER name TYPE text USING name || '?'", "1!?"),
        ("TRUNCATE users", None),
    ]:
        assert await app.keeps(NAME) != name
        await app.write(sql)
        assert await app.read(NAME) == name


@alone
async def test_other_rows_stay_and_a_write_of_no_rows_drops_nothing(start, driver):
    app = await start(driver)
    await app.keeps(OTHER)
    await app.write(RENAME)
    await app.keeps(COUNT)
    await app.write("DELETE FROM users WHERE id = 7")
    assert [await app.read(OTHER), await app.read(COUNT), app.loads] == ["bob", 2, 2]


@alone
async def test_a_commit_of_very_many_statements_sends_few_tags(start, redis):
    app = await start()
    await app.keeps(last := "SELECT name FROM users WHERE id = 1999")
    redis.reset_commands()
    insert = "INSERT INTO users SELECT n, n::text FROM generate_series({0}, {0} + 99) n"
    await app.write(*map(insert.format, range(100, 2000, 100)))
    assert sum(redis.commands().values()) < 100
    assert await app.read(last) == "1999"


@alone
async def test_a_page(start):
    app = await start()

    @app.cache.page(ttl=60)
    async def name(request):
        return PlainTextResponse(await app._read(NAME))

    site = CacheMiddleware(Starlette(routes=[Route("/", name)]), cache=app.cache)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(site), base_url="http://test") as client:
        assert [(await client.get("/")).text for _ in range(2)] == ["ann", "ann"]
        assert app.loads == 1
        await app.write(RENAME)
        assert (await client.get("/")).text == "Ann"


@alone
async def test_autocommit(start, driver, new_engine, database):
    app = await start(engine=new_engine(database.url(driver), isolation_level="AUTOCOMMIT"))
    await app.keeps(NAME)
    await app.run(lambda connection: connection.execute(text(RENAME)))
    assert await app.read(NAME) == "Ann"


@alone
async def test_a_deferred_trigger(start, driver, database):
    database.execute(f"""
        CREATE TABLE jobs (id int);
        CREATE FUNCTION later() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN {RENAME}; RETURN NULL; END$$;
        CREATE CONSTRAINT TRIGGER later AFTER INSERT ON jobs INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION later()""")
    database.install()
    app = await start(driver)
    await app.keeps(NAME)
    await app.write("INSERT INTO jobs VALUES (1)")
    assert await app.read(NAME) == "Ann"


@alone
async def test_copy_through_the_driver(start, driver):
    app = await start(driver)

    async def copy_with_psycopg(raw):
        async with raw.cursor().copy("COPY users FROM STDIN") as copy:
            await copy.write_row((3, "cy", 5))

    def work(connection):
        raw = connection.connection.driver_connection
        with connection.begin():
            if driver == "asyncpg":
                await_only(raw.copy_records_to_table("users", records=[(3, "cy", 5)]))
            elif driver == "psycopg_async":
                await_only(copy_with_psycopg(raw))
            elif driver == "psycopg":
                with raw.cursor().copy("COPY users FROM STDIN") as copy:
                    copy.write_row((3, "cy", 5))
            else:
                raw.cursor().copy_from(io.StringIO("3\tcy\t5\n"), "users")

    await app.keeps(COUNT)
    await app.run(work)
    assert await app.read(COUNT) == 3


@alone
async def test_notices_that_nobody_takes_do_not_pile_up(start, monkeypatch):
    monkeypatch.setattr("asyncguard._sql.watch.postgres.notices._MOST_HEARD", 3)
    app = await start("psycopg")

    def work(connection):
        connection.execute(text("SELECT 1"))
        for sql in [RENAME, *(f"INSERT INTO users VALUES ({id})" for id in range(10, 20))]:
            connection.connection.driver_connection.execute(sql)
        assert [len(each) for each in connection.info["asyncguard.heard"].values()] == [3]
        connection.commit()

    await app.keeps(NAME)
    await app.run(work)
    assert await app.read(NAME) == "Ann"


@alone
async def test_an_application_that_names_its_connection(start, driver):
    app = await start(driver)
    await app.keeps(NAME)
    await app.write(f"SET application_name = '{'shop' * 15}'", RENAME)
    assert await app.read(NAME) == "Ann"
    assert (await app.read("SHOW application_name")).startswith("shopshop")


@alone
async def test_errors_are_still_those_of_sqlalchemy(start, driver):
    app = await start(driver)

    def work(connection):
        connection.execute(text("SET application_name = 'shop'"))
        connection.commit()
        with pytest.raises(exc.DBAPIError):
            connection.execute(text("SELECT 1 / 0"))
        with pytest.raises(exc.DBAPIError, match="aborted"):
            connection.execute(text(RENAME))

    await app.run(work)


@alone
async def test_other_notices_of_psycopg2_still_reach_the_log(start, caplog):
    caplog.set_level(logging.INFO, "sqlalchemy.dialects.postgresql")
    await (await start("psycopg2")).write(f"DO $$BEGIN {RENAME}; RAISE NOTICE 'hello'; END$$")
    assert caplog.messages == ["NOTICE:  hello"]


@alone
async def test_through_pgbouncer(start, driver, new_engine, database, pgbouncer):
    options = {
        "asyncpg": {
            "statement_cache_size": 0,
            "prepared_statement_cache_size": 0,
            "prepared_statement_name_func": lambda: uuid4().hex,
        },
        "psycopg2": {},
    }.get(driver, {"prepare_threshold": None})
    url = pgbouncer.url(database.name)
    with psycopg.connect(url) as one, psycopg.connect(url) as other:  # so that it has two to choose from
        one.execute("SELECT 1"), other.execute("SELECT 1")
    app = await start(engine=new_engine(pgbouncer.url(database.name, driver), connect_args=options))
    for number in range(4):
        await app.keeps(NAME)
        await app.write(f"UPDATE users SET name = '{number}' WHERE id = 1")
        assert await app.read(NAME) == str(number)
    heard = []
    with psycopg.connect(url, application_name="psql") as outsider:
        outsider.add_notice_handler(heard.append)
        outsider.execute(RENAME)
    assert not heard


async def test_with_redis_away_and_back(start, own_redis, stack, database):
    proxy = stack.enter_context(Proxy(own_redis.port))
    writer = await start(cache=Cache(proxy.url))
    await writer.keeps(NAME)
    proxy.blackhole()
    await writer.write(RENAME)
    assert await writer.read(NAME) == "Ann"
    await asyncio.sleep(0.7)  # until its follower has tried too
    assert database.count(OUTBOX) == 1
    proxy.heal(), proxy.cut()
    await database.is_followed()
    assert await (await start(cache=Cache(own_redis.url, redis_timeout=10))).read(NAME) == "Ann"


@pytest.mark.parametrize("how", ["cut", "cancelled"])
async def test_a_commit_that_takes_effect_after_its_client_has_given_up(
    start, new_engine, database, stack, how, monkeypatch
):
    # The request to cancel is lost. No trigger can ignore it for sure, as the server may signal twice.
    monkeypatch.setattr("asyncpg.connect_utils._cancel", AsyncMock())
    database.execute("""
        CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN
            PERFORM pg_advisory_xact_lock(1);
            RETURN NULL;
        END$$;
        CREATE CONSTRAINT TRIGGER slow AFTER UPDATE ON users INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION slow()""")
    proxy = stack.enter_context(Proxy(database.server.port))
    app = await start(
        engine=new_engine(database.url("asyncpg").replace(str(database.server.port), str(proxy.port)))
    )
    noted = []
    app.db._watcher.outboxes[-1].note_delivered = noted.extend
    with psycopg.connect(database.url()) as blocker:
        blocker.execute("SELECT pg_advisory_xact_lock(1)")
        writing = asyncio.create_task(app.write(RENAME))
        await eventually(lambda: database.count("pg_locks WHERE locktype = 'advisory' AND NOT granted"))
        proxy.cut() if how == "cut" else writing.cancel()
        with pytest.raises((exc.DBAPIError, asyncio.CancelledError)):
            await writing
        assert await app.keeps(NAME) == "ann"
    assert not noted  # which the follower would pass over, if the commit ended before its next turn
    await app.comes_to_see(NAME, "Ann")


@alone
async def test_a_commit_that_is_cancelled_while_it_invalidates(start, own_redis, stack, database):
    proxy = stack.enter_context(Proxy(own_redis.port))
    app = await start(cache=Cache(proxy.url, redis_timeout=10))
    await app.keeps(NAME)
    proxy.delay = 0.3
    writing = asyncio.create_task(app.write(RENAME))
    await eventually(lambda: database.execute(NAME) == [("Ann",)])
    writing.cancel()
    await asyncio.wait([writing])
    proxy.delay = 0
    assert await app.read(NAME) == "Ann"


async def test_a_writer_does_not_invalidate_a_second_time(start, database):
    app = await start()
    await app.write(RENAME)
    await app.read(NAME)
    await database.is_followed()
    assert [await app.read(NAME), app.loads] == ["Ann", 1]


@alone
async def test_a_value_needs_no_settle(start, on_redis, clock):
    app = await start(cache=on_redis(settle=20))
    await app.write(RENAME)
    await app.read(NAME)
    clock.skip(21)
    assert [await app.read(NAME), app.loads] == ["Ann", 1]


@alone
async def test_a_lagging_replica(start, on_redis, new_engine, stack):
    primary = Database(stack.enter_context(PostgresServer()), "postgres")
    primary.execute(USERS)
    primary.install()
    replica = Database(stack.enter_context(PostgresReplica(primary.server)), "postgres")
    source = new_engine(replica.url("asyncpg"))
    app = await start(cache=on_redis(settle=1), engine=new_engine(primary.url("asyncpg")), replicas=[source])
    app.source = source
    await asyncio.sleep(1)  # as the first start drops everything
    replica.execute("SELECT pg_wal_replay_pause()")
    await eventually(lambda: replica.execute("SELECT pg_get_wal_replay_pause_state()") == [("paused",)])
    await app.write(RENAME)
    assert await app.read(NAME) == "ann"
    replica.execute("SELECT pg_wal_replay_resume()")
    await app.comes_to_see(NAME, "Ann")


@alone
async def test_a_function_that_is_always_voided_is_logged_once(start, database, caplog, new_cache):
    app = await start(cache=new_cache())
    is_written = True

    @app.cache.cached(key="total", ttl=60)
    async def total():
        found = await app._read("SELECT sum(age) FROM users")
        if is_written:
            await contextless(app.write("UPDATE users SET age = age + 1"))
        return found

    for _ in range(4):
        await total()
    is_written = False
    await total()
    await total.invalidate()
    is_written = True
    for _ in range(4):
        await total()
    assert not caplog.records
    for _ in range(4):
        await total()
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert all(word in record.getMessage() for word in ("total", "'public.users'", "track=False"))


def contextless(work):
    return asyncio.create_task(work, context=contextvars.Context())
