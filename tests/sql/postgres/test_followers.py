"""Writes that only the outbox tells of."""

import asyncio
import logging
import os
import signal

import psycopg
import pytest
from sqlalchemy import create_engine, event, text
from sqlalchemy.util import await_only

from asyncguard import Cache
from asyncguard._sql.watch.postgres import follower, outbox
from asyncguard._sql.watch.watcher import Commit
from asyncguard.sqlalchemy import watch
from tests.support import Proxy, Worker, WorkerDied, eventually, eventually_sync
from tests.support.ports import HOST, reserved_port
from tests.support.postgres_server import PostgresServer
from tests.support.waiting import PATIENCE

from .app import DRIVERS, FOLLOWERS, NAME, OUTBOX, RENAME, USERS, App, Database


def a_minute_passes(database):
    database.execute(f"UPDATE {FOLLOWERS} SET seen = seen - 60")
    database.execute("SELECT setval('asyncguard.heartbeat', last_value - 60) FROM asyncguard.heartbeat")


async def test_a_write_by_another_program(start, driver, database):
    app = await start(driver)
    await app.keeps(NAME)
    database.execute(RENAME)
    await app.comes_to_see(NAME, "Ann")
    await database.is_followed()


async def test_through_pgbouncer(start, new_engine, database, pgbouncer):
    app = await start(engine=new_engine(pgbouncer.url(database.name, "psycopg2")))
    await app.keeps(NAME)
    pgbouncer.execute(database.name, RENAME)
    await app.comes_to_see(NAME, "Ann")


async def test_while_the_applications_pool_is_full(start, new_engine, database):
    app = await start(engine=new_engine(database.url("asyncpg"), pool_size=1, max_overflow=0))
    async with app.engine.connect():
        database.execute(RENAME)
        await database.is_followed()


async def test_it_connects_as_the_application_does_and_leaves_its_engine_alone(start, new_engine, database):
    engine, connections = new_engine(database.url("psycopg")), []
    event.listen(engine, "connect", lambda connection, _: connections.append(connection))
    await start(engine=engine)
    assert connections
    assert engine.dialect.server_version_info is None


def die_after_the_commit(url, redis_url):
    Commit.after_commit = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    watch(Cache(redis_url), engine := create_engine(url))
    with engine.begin() as connection:
        connection.execute(text(RENAME))


async def test_a_writer_that_is_killed_before_it_invalidates(start, database, redis):
    app = await start()
    await app.keeps(NAME)
    with (
        Worker(die_after_the_commit, database.url("psycopg"), redis.url) as writer,
        pytest.raises(WorkerDied),
    ):
        writer.result()
    await app.comes_to_see(NAME, "Ann")


@pytest.mark.parametrize("how", ["waiting", "silent", "struck off"])
async def test_a_follower_that_returns_catches_up_before_it_serves(
    start, new_engine, on_redis, database, how
):
    first = App(on_redis(), new_engine(database.url("asyncpg")))
    async with first.cache:
        await first.keeps(NAME)
        await first.keeps(other := "SELECT name FROM users WHERE id = 2")
    if how != "waiting":
        a_minute_passes(database)
    database.execute(RENAME)
    assert database.count(OUTBOX) == (how == "waiting")
    if how == "struck off":
        await start(cache=on_redis(namespace="other"))
        await database.is_followed()
    app = await start()
    assert [await app.read(NAME), await app.read(other)] == ["Ann", "bob"]
    assert app.loads == (1 if how == "waiting" else 2)


@pytest.mark.parametrize("has_begun_to_sign", [False, True])
async def test_a_silent_transaction_that_commits_after_the_follower_has_returned(
    start, new_engine, on_redis, database, has_begun_to_sign
):
    async with App(on_redis(), new_engine(database.url("asyncpg"))).cache:
        pass
    a_minute_passes(database)
    with psycopg.connect(database.url()) as writer:
        writer.execute(RENAME)
        if has_begun_to_sign:  # a follower that died there
            database.execute(outbox._BEAT)
        app = await start()
        assert await app.keeps(NAME) == "ann"
    await app.comes_to_see(NAME, "Ann")


async def test_a_crash_that_empties_the_outbox(start, database):
    app = await start()
    await app.keeps(NAME)
    database.execute(f"{RENAME}; DELETE FROM {OUTBOX}; DELETE FROM {FOLLOWERS}")
    await app.comes_to_see(NAME, "Ann")


async def test_a_retired_follower_costs_the_others_nothing(start, database):
    app = await start()
    await app.keeps(NAME)
    ((name, identity, seen),) = database.execute(f"SELECT * FROM {FOLLOWERS}")
    database.execute(f"""
        INSERT INTO {FOLLOWERS} VALUES ('retired', '{identity}', {seen});
        INSERT INTO {OUTBOX} (done) SELECT '{{{name}}}' FROM generate_series(1, 2000);
        INSERT INTO users VALUES (3)""")
    await eventually(lambda: not database.count(f"{OUTBOX} WHERE done = '{{}}'"))
    database.execute(f"UPDATE {FOLLOWERS} SET seen = seen - CASE name WHEN 'retired' THEN 60 ELSE 6 END")
    await database.is_followed()
    assert [await app.read(NAME), app.loads] == ["ann", 1]


async def test_each_cache_gets_each_write(start, on_redis, database):
    caches = [on_redis(), on_redis(), on_redis(namespace="other"), Cache(), Cache()]
    apps = [await start(cache=cache) for cache in caches]
    await database.is_followed()
    assert database.count(FOLLOWERS) == 4
    for write, name in [
        (lambda: asyncio.to_thread(database.execute, RENAME), "Ann"),
        (lambda: apps[0].write("DELETE FROM users"), None),
    ]:
        for app in apps:
            await app.keeps(NAME)
        await write()
        for app in apps:
            await app.comes_to_see(NAME, name)
        await database.is_followed()


async def test_a_report_that_cannot_be_read_drops_everything(start, database):
    app = await start()
    await app.keeps(NAME)
    database.execute(f"INSERT INTO {OUTBOX} (report) VALUES ('what?')")
    await database.is_followed()
    assert [await app.read(NAME), app.loads] == ["ann", 2]


def test_rows_that_a_frozen_follower_has_taken_go_to_another(database, new_engine):
    engine, sent = new_engine(database.url("psycopg"), isolation_level="AUTOCOMMIT"), []
    other = outbox.Outbox(lambda: "cache", lambda _, reports: sent.extend(reports) or True)

    def freeze(_, reports):
        assert not database.count("pg_stat_activity WHERE datname = current_database() AND backend_xid <> 0")
        with engine.connect() as connection:
            eventually_sync(lambda: other.take_turn(connection, "database") or sent)
        assert reports[0] in sent
        return True

    with engine.connect() as connection:
        outbox.Outbox(lambda: "cache", freeze).take_turn(connection, "database")
    assert sent


async def test_a_database_that_restarts(start, new_engine, stack, caplog):
    database = Database(stack.enter_context(PostgresServer()), "postgres")
    database.execute(USERS)
    database.install()
    apps = [
        await start(cache=Cache(), engine=new_engine(database.url(driver), pool_pre_ping=True))
        for driver in DRIVERS
    ]
    await database.is_followed()
    for app in apps:
        await app.keeps(NAME)
    await asyncio.to_thread(database.server.restart)
    database.execute(RENAME)
    for app in apps:
        await app.comes_to_see(NAME, "Ann")
    assert caplog.text.count("are not seen for now") == len(apps)


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg_async"])
async def test_a_connection_that_goes_silent(start, new_engine, database, stack, monkeypatch, driver):
    proxy = stack.enter_context(Proxy(database.server.port))
    await start(engine=new_engine(database.url(driver).replace(str(database.server.port), str(proxy.port))))
    monkeypatch.setattr(follower, "_PATIENCE", 0.1)
    monkeypatch.setattr(follower, "_PATIENCE_WHEN_CANCELLED", 0.5)
    database.execute(RENAME)
    await database.is_followed()
    proxy.blackhole(), proxy.heal()
    database.execute(RENAME)
    await database.is_followed()


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg_async"])
@pytest.mark.parametrize(("phase", "patience"), [("connect", 20), ("reset", 20), ("reset", 0)])
async def test_closing_the_cache_lets_a_turn_end(
    new_engine, database, monkeypatch, caplog, driver, phase, patience
):
    """Cut short, it would leave a connection to the garbage collector, which warns."""
    has_begun, has_ended, make = asyncio.Event(), [], follower.Follower._own_engine

    def linger(*_):
        await_only(asyncio.sleep(0.01))  # by when a patience of 0 has run out
        has_begun.set()
        await_only(asyncio.sleep(0.05))
        has_ended.append(True)

    def own_engine(self):
        event.listen(own := make(self), phase, linger)
        return own

    monkeypatch.setattr(follower.Follower, "_own_engine", own_engine)
    monkeypatch.setattr(follower, "_PATIENCE", patience)
    monkeypatch.setattr(follower, "_PATIENCE_WHEN_CANCELLED", PATIENCE)
    async with Cache() as cache:
        watch(cache, new_engine(database.url(driver)))
        await has_begun.wait()
    assert has_ended
    assert not caplog.records


async def test_a_database_that_is_down_at_the_start_and_no_password_is_shown(
    start, new_engine, driver, caplog
):
    caplog.set_level(logging.DEBUG, "asyncguard")
    with reserved_port() as port:
        app = await start(
            engine=new_engine(f"postgresql+{driver}://me:hunter2@{HOST}:{port}/db?password=hunter2")
        )
        await eventually(lambda: "are not seen for now" in caplog.text)
    assert "cannot be checked yet" in caplog.text
    assert "hunter2" not in caplog.text + repr(app.db) + repr(app.cache._engine.jobs._running)


async def test_with_no_lifespan(new_engine, on_redis, database):
    app = App(on_redis(), new_engine(database.url("asyncpg")))
    await app.read(NAME)
    await database.is_followed()
    await app.keeps(NAME)
    database.execute(RENAME)
    await app.comes_to_see(NAME, "Ann")
    async with app.cache:
        pass


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_a_blocking_application_that_forks(script, redis, database, driver):
    result = script(
        f"""
        import os, time, warnings
        import psycopg
        from sqlalchemy import create_engine, text
        from asyncguard import Cache
        from asyncguard.sqlalchemy import watch

        cache, engine = Cache(), create_engine({database.url(driver)!r})
        watch(cache, engine)

        @cache.cached(key="name", ttl=60)
        def name():
            with engine.connect() as connection:
                return connection.scalar(text({NAME!r}))

        def follows(new):
            with psycopg.connect({database.url()!r}, autocommit=True) as outsider:
                name()
                while outsider.execute("SELECT 1 FROM {OUTBOX} WHERE done = '{{}}'").fetchall():
                    time.sleep(0.01)
                time.sleep(0.25)
                name()
                outsider.execute("UPDATE users SET name = %s WHERE id = 1", [new])
            while name() != new:
                time.sleep(0.01)
            with engine.begin() as connection:
                connection.execute(text("UPDATE users SET name = name || '!' WHERE id = 1"))
            print(name(), flush=True)

        follows("before")
        warnings.filterwarnings("ignore", ".*multi-threaded")
        if os.fork():
            os.wait()
            follows("parent")
        else:
            engine.dispose(close=False)
            follows("child")
        engine.dispose()
        """
    )
    assert result.stdout.split() == ["before!", "child!", "parent!"]
    assert "asyncguard" not in result.stderr and "not seen" not in result.stderr, result.stderr
