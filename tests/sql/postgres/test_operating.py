"""A database in production: live writers, bulk loads, restores, migrations and upgrades."""

import asyncio
import random
from pathlib import Path

import psycopg
import pytest
from sqlalchemy import MetaData, exc, text

from asyncguard._sql.watch.postgres import installed, triggers
from asyncguard._sql.watch.postgres.notices import parse
from asyncguard._sql.watch.reports import EVERYTHING, Report
from asyncguard.sqlalchemy import install, uninstall
from tests.support import eventually
from tests.support.postgres_server import PostgresReplica, PostgresServer

from .app import NAME, OUTBOX, RENAME, USERS, Database
from .test_install import EVENTS, WAITING, is_seen, owner  # noqa: F401

alone = pytest.mark.usefixtures("no_follower")
FORMER = (Path(__file__).parent / "installed_by_bb550a7.sql").read_text()


def reports(database, *statements):
    """As the writer hears them."""
    heard = []
    with psycopg.connect(database.url(), application_name="test [asyncguard]") as connection:
        connection.add_notice_handler(lambda it: it.sqlstate == "AG001" and heard.append(it.message_primary))
        for sql in statements:
            connection.execute(sql)
    return [parse(each[36:]) for each in heard]


def identity(database):
    found = []
    database.install(lambda connection: found.append(installed.state(connection).identity))
    return found[0]


def test_an_update_reports_its_key_and_the_columns_whose_bytes_changed(database):
    database.execute("""
        CREATE TABLE t (a int, b text, n numeric, j json, PRIMARY KEY (a, b));
        INSERT INTO t VALUES (1, 'é', 1.0, '{}')""")
    database.install()
    key = [["1", "é"]]
    assert reports(database, "UPDATE t SET n = 1.00") == [Report("public.t", ["a", "b"], key, key, ["n"])]
    assert reports(database, "UPDATE t SET n = 1.00, j = '{}', a = a") == []
    draw, row = random.Random(1), {"n": "1.00", "j": "'{}'"}
    for _ in range(20):
        new = {"n": draw.choice(["1.0", "1.00", "NULL"]), "j": draw.choice(["'{}'", "'{ }'", "NULL"])}
        heard = reports(database, "UPDATE t SET n = {n}, j = {j}".format(**new))
        assert [name for each in heard for name in each.changed] == [it for it in row if row[it] != new[it]]
        row = new
    database.execute("ALTER TABLE t ADD later int")
    assert [each.changed for each in reports(database, "UPDATE t SET n = 5, later = 1")] == [None]


def test_a_long_transaction_reports_a_table_once_and_again_if_that_was_rolled_back(database):
    many = "DO $$BEGIN FOR n IN 10..2000 LOOP INSERT INTO users VALUES (n); END LOOP; END$$"
    heard = reports(database, "SAVEPOINT s", many, "ROLLBACK TO s", many)
    assert len(heard) == 2 * 201
    assert heard[200] == heard[-1] == Report("public.users", ["id", "name"])


@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO users SELECT generate_series(10, 7000)",
        "DO $$BEGIN FOR n IN 10..1010 LOOP INSERT INTO users VALUES (n, n); COMMIT; END LOOP; END$$",
        "REFRESH MATERIALIZED VIEW total",
        "CREATE TABLE staging (id serial PRIMARY KEY); DROP TABLE staging",
        "CREATE TEMP TABLE notes (id int); ALTER TABLE notes ADD n int; DROP TABLE notes",
        "ALTER TABLE users ADD n int",
    ],
)
async def test_unrelated_values_stay(start, database, sql):
    database.execute("CREATE TABLE notes (id int); CREATE MATERIALIZED VIEW total AS SELECT 1 n")
    database.install()
    app = await start()
    await database.is_followed()
    kept = ["SELECT count(*) FROM notes", *([NAME] if "COMMIT" in sql else [])]
    for read in kept:
        await app.keeps(read)
    loads = app.loads
    database.execute(sql)
    if "COMMIT" not in sql and ";" not in sql:
        await app.write(sql.replace("ADD n", "ADD m").replace("(10, 7000)", "(8000, 9000)"))
    await database.is_followed()
    for read in kept:
        await app.read(read)
    assert app.loads == loads


async def test_a_row_that_merge_moves_between_partitions(start, database):
    database.execute(
        f"{EVENTS} CREATE TABLE late PARTITION OF events DEFAULT; INSERT INTO events VALUES (1), (2)"
    )
    database.install()
    app, merge = await start(), "MERGE INTO events USING (SELECT {} n) s ON id = n WHEN MATCHED THEN UPDATE"
    count = "SELECT count(*) FROM events WHERE id = {}"
    await is_seen(app, database, f"{merge.format(1)} SET id = 11", count.format(1), 0)
    await is_seen(app, database, f"{merge.format(2)} SET id = 12", count.format(12), 1)


async def test_materialized_views_that_are_swapped(start, database):
    database.execute("CREATE MATERIALIZED VIEW a AS SELECT 1 n; CREATE MATERIALIZED VIEW b AS SELECT 2 n")
    swap = "ALTER MATERIALIZED VIEW a RENAME TO old; ALTER MATERIALIZED VIEW b RENAME TO a"
    await is_seen(await start(), database, swap, "SELECT n FROM a", 2)


@alone
@pytest.mark.parametrize("is_superuser", [True, False])
async def test_our_own_call_drops_a_partition(start, owner, new_engine, is_superuser):  # noqa: F811
    owner.execute(f"""SET ROLE {owner.name}; {EVENTS} INSERT INTO events VALUES (1);
        CREATE PROCEDURE expire() LANGUAGE plpgsql AS $$BEGIN DROP TABLE early; END$$""")
    owner.install(user=(user := "postgres" if is_superuser else owner.name))
    app = await start(engine=new_engine(owner.url("asyncpg", user)))
    assert await app.keeps(count := "SELECT count(*) FROM events") == 1
    await app.write("CALL expire()")
    assert await app.read(count) == 0


def test_a_bulk_delete_needs_no_temporary_file(database):
    database.execute("INSERT INTO users SELECT generate_series(10, 20000)")
    assert reports(database, "SET work_mem = 64; SET temp_file_limit = 0", "DELETE FROM users")


def test_text_that_is_not_utf8(postgres):
    postgres.execute("postgres", "CREATE DATABASE raw_bytes ENCODING 'SQL_ASCII' TEMPLATE template0")
    database = Database(postgres, "raw_bytes?client_encoding=utf8")
    database.execute(USERS)
    database.install()
    assert reports(database, r"UPDATE users SET name = E'\xff' WHERE id = 1") == [
        Report("public.users", ["id", "name"])
    ]


async def test_every_table_gets_a_new_owner(start, owner, new_engine):  # noqa: F811
    owner.install(user=owner.name)
    app = await start(engine=new_engine(owner.url("asyncpg")))
    await app.keeps(NAME)
    owner.execute(f"CREATE ROLE {(heir := f'{owner.name}_heir')}")
    for table in ("users", OUTBOX, "asyncguard.followers"):
        owner.execute(f"ALTER TABLE {table} OWNER TO {heir}")
    owner.execute(RENAME)
    await app.comes_to_see(NAME, "Ann")
    owner.install()
    await is_seen(app, owner, "DELETE FROM users", NAME, None)


def test_neither_reflection_nor_default_privileges_reach_the_outbox(postgres, new_engine):
    database = Database(postgres)
    database.execute(f"ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO PUBLIC; {USERS}")
    database.execute("ALTER DEFAULT PRIVILEGES GRANT USAGE ON SCHEMAS TO PUBLIC")
    database.install()
    (metadata := MetaData()).reflect(new_engine(database.url("psycopg")))
    assert list(metadata.tables) == ["users"]
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        database.execute(f"SET ROLE pg_monitor; SELECT FROM users; SELECT FROM {OUTBOX}")


async def test_exclude(start, database, caplog):
    database.execute(
        "CREATE TABLE audit_log (id int); CREATE SCHEMA scratch; CREATE TABLE scratch.users (id int)"
    )
    database.install()
    app = await start()
    await app.keeps(count := "SELECT count(*) FROM audit_log")
    database.install(lambda it: install(it, exclude=[" Audit_Log", "scratch.*", "typo"]))
    assert "'typo'" in caplog.text
    assert database.execute("SELECT DISTINCT tgrelid::regclass::text FROM pg_trigger") == [("users",)]
    await database.is_followed()
    for number in range(2):
        assert await app.read(count) == number
        database.execute("INSERT INTO audit_log VALUES (1)")
    with pytest.raises(TypeError, match="exclude takes names"):
        database.install(lambda it: install(it, exclude=[MetaData()]))


@pytest.mark.parametrize("level", ["READ COMMITTED", "AUTOCOMMIT"])
async def test_install_gives_way_to_a_writer(database, new_engine, level):
    database.execute("CREATE TABLE a (id int); CREATE TABLE b (id int)")

    def run():
        with new_engine(database.url("psycopg"), isolation_level=level).begin() as connection:
            install(connection)
            return connection.scalar(text("SHOW lock_timeout"))

    with psycopg.connect(database.url()) as writer:
        writer.execute("INSERT INTO b VALUES (1)")
        installing = asyncio.create_task(asyncio.to_thread(run))
        await eventually(lambda: database.count(WAITING))
        writer.execute("INSERT INTO a VALUES (1)")  # which closes the circle
    assert await installing == "0"
    assert len(reports(database, "DELETE FROM a", "DELETE FROM b")) == 2


async def test_several_installs_at_once_under_autocommit(postgres, new_engine):
    database = Database(postgres)
    database.execute(USERS + EVENTS)

    def run():
        with new_engine(database.url("psycopg"), isolation_level="AUTOCOMMIT").connect() as connection:
            install(connection)

    await asyncio.gather(*(asyncio.to_thread(run) for _ in range(3)))
    assert len(reports(database, RENAME, "INSERT INTO early VALUES (1)")) == 2


def test_install_that_cannot_get_a_lock_names_the_other_way(database, monkeypatch):
    monkeypatch.setattr(triggers, "_PATIENCE", 0)
    database.execute("CREATE TABLE busy (id int)")
    with psycopg.connect(database.url()) as writer:
        writer.execute("INSERT INTO busy VALUES (1)")
        with pytest.raises(exc.DBAPIError, match=r"could not lock public\.busy without .* autocommit"):
            database.install()


async def test_after_a_restore_the_rows_are_those_of_the_dump(start, postgres, new_engine):
    database = Database(postgres)
    database.execute(USERS)
    database.install()
    app = await start(engine=new_engine(database.url("psycopg")))
    postgres.dump(database.name)
    await is_seen(app, database, RENAME, NAME, "Ann")
    await app.keeps(NAME)
    await asyncio.to_thread(postgres.restore, database.name)
    await app.comes_to_see(NAME, "ann")
    await is_seen(app, database, RENAME, NAME, "Ann")


def test_neither_a_copy_nor_a_standby_keeps_the_identity(stack):
    primary = Database(stack.enter_context(PostgresServer()))
    primary.install()
    primary.server.execute("postgres", f"CREATE DATABASE copy TEMPLATE {primary.name}")
    standby = Database(stack.enter_context(PostgresReplica(primary.server)), primary.name)
    standby.execute("SELECT pg_promote()")
    before = identity(primary)
    primary.install()
    assert identity(primary) == before
    assert len({before, identity(Database(primary.server, "copy")), identity(standby), None}) == 4


@pytest.mark.parametrize("is_running", [False, True])
async def test_a_database_of_the_former_release(start, database, is_running):
    database.install(uninstall)
    database.execute(FORMER)
    role = f"{database.name}_{is_running}".lower()
    database.execute(f"CREATE ROLE {role}; GRANT ALL ON asyncguard_outbox TO {role}")
    if is_running:
        database.execute("INSERT INTO asyncguard_followers VALUES ('former', now())")
    app = await start()
    assert [await app.read(NAME), await app.read(NAME), app.loads] == ["ann", "ann", 2]
    assert reports(database, "UPDATE users SET age = 1") == [EVERYTHING]
    database.execute("DELETE FROM asyncguard_outbox")
    database.install()
    await is_seen(app, database, RENAME, NAME, "Ann")
    database.execute(f"SET ROLE {role}; SELECT FROM {OUTBOX}")
    if is_running:  # It is told to drop everything.
        assert database.count("asyncguard_outbox WHERE report = '[]'")
        database.execute("UPDATE asyncguard_followers SET seen = now() - interval '1 min'")
        database.install()
    assert not database.count("pg_class WHERE relname ~ '^asyncguard_'")
    assert not database.count("pg_proc WHERE proname ~ '^asyncguard_(write|ddl)'")


async def test_nothing_is_built_on_a_value_from_before_the_triggers_went(start, database, monkeypatch):
    app = await start()
    memory, cleared = app.cache._engine.memory, []

    @app.cache.cached(ttl=60)
    async def page():
        return await app.read(NAME)

    assert await app.keeps(NAME) == "ann"
    with monkeypatch.context() as patch:  # The follower's thread pauses just before it clears the memory.
        patch.setattr(memory, "clear", lambda: cleared.append(True))
        await asyncio.to_thread(database.install, uninstall)
        await eventually(lambda: cleared)
        await page()
    memory.clear()
    database.execute(RENAME)
    assert await page() == "Ann"
