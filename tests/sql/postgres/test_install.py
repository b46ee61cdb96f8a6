"""`install`, `uninstall`, and what the triggers do as the schema changes."""

import asyncio
import io

import psycopg
import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import Column, Engine, Integer, MetaData, NullPool, Table, create_engine, make_url
from sqlalchemy.dialects import mysql, postgresql
from sqlalchemy.exc import OperationalError

from asyncguard import Cache
from asyncguard.sqlalchemy import install, uninstall, watch
from tests.support import eventually
from tests.support.ports import HOST

from .app import NAME, OUTBOX, RENAME, USERS, App, Database

LEFT = """(
    SELECT proname FROM pg_proc UNION SELECT relname FROM pg_class UNION SELECT nspname FROM pg_namespace
    UNION SELECT tgname FROM pg_trigger UNION SELECT evtname FROM pg_event_trigger
) names WHERE proname ~ 'asyncguard'"""
WAITING = "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
EVENTS = """
    CREATE TABLE events (id int PRIMARY KEY, note text) PARTITION BY RANGE (id);
    CREATE TABLE early PARTITION OF events FOR VALUES FROM (0) TO (10);"""


@pytest.fixture
def owner(postgres):
    """A database as a host gives it, with no superuser."""
    database = Database(postgres)
    database.execute(f"""
        CREATE ROLE {database.name} LOGIN; ALTER DATABASE {database.name} OWNER TO {database.name};
        GRANT ALL ON SCHEMA public TO {database.name}; SET ROLE {database.name}; {USERS}""")
    return database


async def is_seen(app, database, write, read, value):
    assert await app.keeps(read) != value
    database.execute(write)
    await app.comes_to_see(read, value)


@pytest.mark.parametrize(
    "damage",
    [
        "ALTER TABLE users DISABLE TRIGGER ALL",
        "DROP FUNCTION asyncguard.count_row CASCADE",
        f"DROP TABLE {OUTBOX}",
        f"ALTER TABLE {OUTBOX} SET SCHEMA public",
        "ALTER SCHEMA asyncguard RENAME TO elsewhere",
        "DROP SCHEMA asyncguard CASCADE",
        "DROP SEQUENCE asyncguard.heartbeat",
    ],
)
async def test_what_is_broken_is_not_cached_until_install_repairs_it(start, database, damage, caplog):
    running = await start()
    await running.keeps(NAME)
    await asyncio.to_thread(database.execute, damage)  # The follower may hold a lock until its loop runs.
    database.execute(RENAME)
    await running.comes_to_see(NAME, "Ann")
    app = await start()
    for name in "ab":
        database.execute(f"UPDATE users SET name = '{name}' WHERE id = 1")
        assert [await app.read(NAME), await running.read(NAME)] == [name, name]
    assert "install" in caplog.text
    database.install()
    await is_seen(app, database, RENAME, NAME, "Ann")


async def test_with_no_lifespan_a_table_without_triggers_stops_nothing(database, new_engine):
    database.execute("CREATE TABLE later (id int)")
    app = App(Cache(), new_engine(database.url("asyncpg")))
    app.db.ids(Table("users", MetaData(), Column("id", Integer)).c.id)
    await app.write(RENAME)
    assert await app.read(NAME) == "Ann"
    async with app.cache:
        pass


def test_it_can_be_run_again_and_undone(database):
    database.execute(f"DELETE FROM {OUTBOX}")
    with psycopg.connect(database.url()) as writer:
        writer.execute(RENAME)
        database.install(lambda it: (it.exec_driver_sql("SET lock_timeout = '1s'"), install(it)))
        assert not database.count(OUTBOX)
    for _ in range(2):
        database.install(uninstall)
        assert not database.count(LEFT)
    database.execute(RENAME)


async def test_two_processes_install_at_once(postgres, new_engine):
    database = Database(postgres)
    with new_engine(database.url("psycopg")).begin() as first:
        install(first)
        second = asyncio.create_task(asyncio.to_thread(database.install))
        await eventually(lambda: database.count(WAITING))
    await second


async def test_with_each_driver(driver, start, database):
    app = await start(driver)
    for step, is_there in [(uninstall, False), (install, True)]:
        await app.run(lambda connection, step=step: (step(connection), connection.commit()))
        assert bool(database.count(LEFT)) == is_there


def test_from_alembic(postgres, tmp_path):
    database = Database(postgres)
    (tmp_path / "versions").mkdir()
    (tmp_path / "env.py").write_text(f"""
import sqlalchemy as sa
from alembic import context

metadata = sa.MetaData()
sa.Table("notes", metadata, sa.Column("id", sa.Integer, primary_key=True))
with sa.create_engine({database.url("psycopg")!r}, poolclass=sa.NullPool).connect() as connection:
    if context.is_offline_mode():
        context.configure(dialect_name="postgresql")
    else:
        context.configure(connection, target_metadata=metadata)
    with context.begin_transaction():
        context.run_migrations()
""")
    (tmp_path / "versions" / "one.py").write_text("""
import sqlalchemy as sa
from alembic import op
from asyncguard.sqlalchemy import install, uninstall

revision, down_revision = "one", None

def upgrade():
    op.create_table("notes", sa.Column("id", sa.Integer, primary_key=True))
    install(op.get_bind())

def downgrade():
    uninstall(op.get_bind())
    op.drop_table("notes")
""")
    config = Config(output_buffer=io.StringIO())
    config.set_main_option("script_location", str(tmp_path))
    with pytest.raises(TypeError, match="offline"):
        command.upgrade(config, "head", sql=True)
    command.upgrade(config, "head")
    assert database.count("pg_trigger WHERE tgname ~ 'asyncguard'") == 4
    command.check(config)  # raises if autogenerate would propose anything
    command.downgrade(config, "base")
    assert not database.count(LEFT)


def test_uninstall_gives_way_to_whoever_holds_the_outbox(database, monkeypatch):
    """It has locked the tables by then, so their writers would wait for as long as it does."""
    monkeypatch.setattr("asyncguard._sql.watch.postgres.triggers._PATIENCE", 0)
    with psycopg.connect(database.url()) as dump:
        dump.execute(f"SELECT FROM {OUTBOX}")
        with pytest.raises(OperationalError, match="could not lock its outbox"):
            database.install(uninstall)
    assert database.count(LEFT)


async def test_an_owner_who_is_no_superuser(owner, start, new_engine):
    owner.execute("CREATE TABLE anothers (id int)")
    owner.install(user=owner.name)
    app = await start(engine=new_engine(owner.url("asyncpg", owner.name)))
    await is_seen(app, owner, RENAME, NAME, "Ann")
    # In a thread, as the follower may hold a lock on the outbox until its loop runs again.
    await asyncio.to_thread(owner.install, uninstall, user=owner.name)
    assert not owner.count(LEFT)


async def test_a_role_with_no_rights_on_the_outbox(start, database, new_engine, caplog):
    role = f"{database.name}_clerk"
    database.execute(f"CREATE ROLE {role} LOGIN; GRANT ALL ON users TO {role}")
    await is_seen(await start(), database, f"SET ROLE {role}; {RENAME}", NAME, "Ann")
    assert not database.count(
        f"pg_proc WHERE proname ~ 'asyncguard' AND has_function_privilege('{role}', oid, 'execute')"
    )
    app = await start(cache=Cache(), engine=new_engine(database.url("asyncpg", role)))
    assert [await app.read(NAME), await app.read(NAME), app.loads] == ["Ann", "Ann", 2]
    (cure,) = [message for message in caplog.messages if "may not use the outbox" in message]
    database.execute(cure.partition("run: ")[2])
    await is_seen(app, database, "DELETE FROM users", NAME, None)


@pytest.mark.parametrize(
    ("change", "table", "id"),
    [
        ("RENAME name TO title", "users", "id"),
        ("RENAME id TO key", "users", "key"),
        ("DROP name", "users", "id"),
        ("RENAME TO people", "people", "id"),
        ("ALTER id TYPE numeric", "users", "id"),
    ],
)
async def test_a_migration_that_forgets_install(start, database, change, table, id):
    database.execute("CREATE TABLE notes (id int)")
    database.install()
    app = await start()
    database.execute(f"ALTER TABLE users {change}")
    await database.is_followed()
    await app.keeps(notes := "SELECT count(*) FROM notes")
    await is_seen(app, database, f"UPDATE {table} SET age = 1", f"SELECT age FROM {table} WHERE {id} = 1", 1)
    loads = app.loads
    assert [await app.read(notes), app.loads] == [0, loads]


async def test_odd_names(start, database, driver):
    table, column = '"we\'ird $$ {0}"."A ""b"" \\ :c; é"', '"i\'d "" $1 {x} \\ :y"'
    database.execute(
        f'CREATE SCHEMA "we\'ird $$ {{0}}"; CREATE TABLE {table} ({column} text PRIMARY KEY, "5%" int UNIQUE)'
    )
    app = await start(driver, declare=lambda _: database.install())
    await app.run(lambda connection: (uninstall(connection), install(connection), connection.commit()))
    await database.is_followed()
    await is_seen(
        app,
        database,
        f"INSERT INTO {table} VALUES ('x')",
        f"SELECT count(*) FROM {table} WHERE {column} = 'x'",
        1,
    )


async def test_partitions_inheritance_and_schemas(start, database):
    database.execute(f"""{EVENTS}
        CREATE TABLE admins () INHERITS (users);
        CREATE TABLE mother (a int PRIMARY KEY); CREATE TABLE father (b int PRIMARY KEY);
        CREATE TABLE child () INHERITS (mother, father);
        CREATE SCHEMA shop; CREATE TABLE shop.items (id int PRIMARY KEY)""")
    database.install()
    app = await start()
    for write, read, value in [
        ("INSERT INTO early VALUES (1)", "events WHERE id = 1", 1),
        ("INSERT INTO events VALUES (2)", "early WHERE id = 2", 1),
        ("DROP TABLE early", "events", 0),
        ("INSERT INTO admins VALUES (5)", "users WHERE id = 5", 1),
        ("DELETE FROM users", "admins", 0),
        ("INSERT INTO child VALUES (1, 1)", "father WHERE b = 1", 1),
        ("DELETE FROM father", "mother", 0),
        ("INSERT INTO shop.items VALUES (1)", "shop.items WHERE id = 1", 1),
    ]:
        await is_seen(app, database, write, f"SELECT count(*) FROM {read}", value)


@pytest.mark.parametrize(
    "sql",
    [
        "CREATE TABLE late PARTITION OF events FOR VALUES FROM (10) TO (20)",
        "ALTER TABLE events ATTACH PARTITION late FOR VALUES FROM (10) TO (20)",
    ],
)
async def test_a_partition_that_is_added_later(start, database, sql):
    database.execute(EVENTS + ("CREATE TABLE late (LIKE events)" if "ATTACH" in sql else ""))
    database.install()
    app = await start()
    await app.keeps(count := "SELECT count(*) FROM events")
    database.execute(sql)
    await database.is_followed()
    await app.read(count)
    database.execute("INSERT INTO late VALUES (11)")
    assert await app.read(count) == 1


async def test_a_table_that_is_added_later_is_not_cached_until_install(start, database, caplog):
    app = await start()
    await app.keeps(NAME)
    database.execute("CREATE TABLE later (id int)")
    await database.is_followed()
    count = "SELECT count(*) FROM later"
    for number in range(2):
        assert await app.read(count) == number
        database.execute("INSERT INTO later VALUES (1)")
    assert caplog.text.count("'public.later'") == 1
    database.install()
    await database.is_followed()
    await is_seen(app, database, "DELETE FROM later", count, 0)


async def test_a_foreign_partition(start, database):
    database.execute(f"""
        CREATE EXTENSION postgres_fdw;
        CREATE SERVER here FOREIGN DATA WRAPPER postgres_fdw
        OPTIONS (host '{HOST}', port '{database.server.port}', dbname '{database.name}');
        CREATE USER MAPPING FOR postgres SERVER here OPTIONS (user 'postgres');
        CREATE TABLE archive (id int); CREATE TABLE logs (id int) PARTITION BY LIST (id);
        CREATE INDEX ON logs (id);
        CREATE FOREIGN TABLE far PARTITION OF logs DEFAULT SERVER here OPTIONS (table_name 'archive')""")
    database.install()
    app = await start()
    for number, table in enumerate(["logs", "archive", "far"]):
        assert await app.read("SELECT count(*) FROM logs") == number
        database.execute(f"INSERT INTO {table} VALUES (1)")


async def test_a_session_that_plays_a_replica(start, database):
    database.execute("ALTER TABLE users ENABLE TRIGGER ALL")  # as a restore leaves them
    database.install()
    await is_seen(await start(), database, f"SET session_replication_role = replica; {RENAME}", NAME, "Ann")


async def test_a_materialized_view(start, database, owner, new_engine):
    create = "CREATE MATERIALIZED VIEW total AS SELECT count(*) n FROM users"
    database.execute(create)
    app = await start()
    await app.write("DELETE FROM users")
    await is_seen(app, database, "REFRESH MATERIALIZED VIEW total", "SELECT n FROM total", 0)

    owner.execute(f"SET ROLE {owner.name}; {create}; DELETE FROM users")
    owner.install(user=owner.name)
    app = await start(cache=Cache(), engine=new_engine(owner.url("asyncpg", owner.name)))
    assert await app.read("SELECT n FROM total") == 2
    owner.execute("REFRESH MATERIALIZED VIEW total")
    assert await app.read("SELECT n FROM total") == 0


@pytest.mark.parametrize("sql", [f"LOCK {OUTBOX}", f"DROP TABLE {OUTBOX}"])
async def test_a_write_outlasts_trouble_with_the_outbox(database, sql):
    with psycopg.connect(database.url()) as other:
        other.execute(sql)
        writing = asyncio.create_task(
            asyncio.to_thread(database.execute, f"SET lock_timeout = '10ms'; {RENAME}")
        )
        await eventually(
            lambda: writing.done() or database.count(f"{WAITING} AND now() > query_start + '50ms'")
        )
    await writing
    assert database.execute(NAME) == [("Ann",)]


async def test_serializable_writers_do_not_conflict_over_the_outbox(start, database):
    await start()
    writes = "DO $$BEGIN FOR n IN 1..2000 LOOP INSERT INTO users VALUES (n + {}); END LOOP; END$$"
    with psycopg.connect(database.url()) as one, psycopg.connect(database.url()) as other:
        for connection, first in [(one, 10_000), (other, 20_000)]:
            connection.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
            connection.execute(writes.format(first))
            assert connection.execute("SELECT 1 FROM pg_locks WHERE mode = 'SIReadLock'").fetchall() == []
    assert database.count("users") == 4002


def test_what_cannot_be_watched():
    def engine(dialect):
        return Engine(NullPool(None), dialect, make_url("any://"))

    with pytest.raises(ValueError, match="only PostgreSQL and SQLite can be watched, not mysql"):
        watch(Cache(), engine(mysql.dialect()))
    with pytest.raises(ValueError, match="through pg8000: use asyncpg"):
        watch(Cache(), engine(postgresql.pg8000.dialect()))
    with pytest.raises(TypeError, match="Engine or an AsyncEngine, not a str"):
        watch(Cache(), "postgresql://")
    with pytest.raises(TypeError, match="the cache and then the engine"):
        watch(create_engine("sqlite://"), Cache())
    with pytest.raises(TypeError, match="takes a Connection, not a Engine"):
        install(create_engine("sqlite://"))
