"""`watch` on SQLite, where each connection has temporary triggers."""

import sqlite3
import sys
import threading
from contextlib import closing
from contextvars import Context

import pytest
from sqlalchemy import MetaData, StaticPool, Table, create_engine, event, text
from sqlalchemy.exc import IntegrityError, OperationalError
from sqlalchemy.ext.asyncio import create_async_engine

from asyncguard import Cache
from asyncguard._sql.watch.reports import Report
from asyncguard._sql.watch.watcher import Watcher
from asyncguard.sqlalchemy import watch

SCHEMA = """
    CREATE TABLE users (id INTEGER PRIMARY KEY, name TEXT UNIQUE, team INT);
    CREATE INDEX by_team ON users (team);
    CREATE TABLE posts (id INTEGER PRIMARY KEY, user_id INT REFERENCES users ON DELETE CASCADE);
    CREATE TABLE log (line TEXT);
    CREATE TABLE "Odd ""name' " ("Key" TEXT PRIMARY KEY, n INT) WITHOUT ROWID;
    CREATE TABLE mails (address TEXT COLLATE NOCASE PRIMARY KEY);
    CREATE VIEW names AS SELECT name FROM users;
    CREATE TRIGGER note AFTER DELETE ON posts BEGIN INSERT INTO log VALUES ('gone'); END;
    CREATE VIRTUAL TABLE search USING fts5 (body);
    INSERT INTO users VALUES (1, 'ann', 7), (2, 'bob', 8);
    INSERT INTO posts VALUES (1, 1);"""


class Site:
    def __init__(self, cache, engine):
        self.engine, self.loads = engine, 0
        self.read = cache.cached(key="{sql}", ttl=60)(self._load)
        watch(cache, engine)

    def _load(self, sql: str):
        self.loads += 1
        return self.uncached(sql)

    def uncached(self, sql):
        with self.engine.connect() as connection:
            return [tuple(row) for row in connection.exec_driver_sql(sql)]

    def write(self, *statements):
        with self.engine.begin() as connection:
            for sql in statements:
                connection.exec_driver_sql(sql)

    def shows(self, change, sql):
        before = self.read(sql)
        loads = self.loads
        assert (self.read(sql), self.loads) == (before, loads), "it is not cached"
        change()
        return self.read(sql) == self.uncached(sql) != before


def outside(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def open_engine(path, mode):
    options = {"connect_args": {"autocommit": False}} if mode == "always in a transaction" else {}
    engine = create_engine(f"sqlite:///{path}", **options)

    @event.listens_for(engine, "connect")
    def prepare(raw, record):
        if options:
            raw.autocommit = True
        raw.execute("PRAGMA foreign_keys = ON")
        raw.execute("ATTACH ? AS archive", [f"{path}.archive"])
        if options:
            raw.autocommit = False
        if mode == "explicit BEGIN":
            raw.isolation_level = None

    if mode == "explicit BEGIN":  # SQLAlchemy's recipe for savepoints and transactional DDL
        event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    return engine.execution_options(isolation_level="AUTOCOMMIT") if mode == "autocommit" else engine


MODES = ["default", "explicit BEGIN", "autocommit"]
if sys.version_info >= (3, 12):
    MODES.append("always in a transaction")


@pytest.fixture
def path(tmp_path):
    outside(path := tmp_path / "app.db", SCHEMA)
    outside(f"{path}.archive", "CREATE TABLE old (id INT); CREATE TABLE log (line TEXT)")
    return path


@pytest.fixture(params=MODES)
def site(request, path):
    yield Site(Cache(), engine := open_engine(path, request.param))
    engine.dispose()


@pytest.mark.parametrize(
    "read, write",
    [
        ("SELECT name FROM users WHERE id = 1", "UPDATE users SET id = 5 WHERE id = 2; DELETE FROM users"),
        ("SELECT name FROM users WHERE id = 3", "INSERT INTO users (name) VALUES ('cy') RETURNING id"),
        ("SELECT name FROM users WHERE id = 1", "REPLACE INTO users VALUES (9, 'ann', 0)"),
        ("SELECT name FROM users WHERE id = 1", "UPDATE OR REPLACE users SET name = 'ann' WHERE id = 2"),
        (
            "SELECT team FROM users WHERE id = 1",
            "INSERT INTO users VALUES (9, 'ann', 0) ON CONFLICT (name) DO UPDATE SET team = 0",
        ),
        ("SELECT id FROM users WHERE team = 8", "UPDATE users SET team = '08' WHERE id = 1"),
        ("SELECT id FROM posts WHERE id = 1", "DELETE FROM users WHERE name = 'ann'"),
        ("SELECT line FROM main.log", "DELETE FROM posts"),
        ("SELECT * FROM NAMES", "UPDATE USERS SET name = 'Ann' WHERE id = 1"),
        ('SELECT n FROM "odd ""NAME\' " WHERE key = \'a\'', 'INSERT INTO "Odd ""name\' " VALUES (\'a\', 1)'),
        ("SELECT * FROM mails WHERE address = 'a@b'", "INSERT INTO mails VALUES ('A@B')"),
        ("SELECT body FROM search WHERE search MATCH 'lamp'", "INSERT INTO search VALUES ('a lamp')"),
        ("SELECT * FROM archive.old", "INSERT INTO archive.old VALUES (1)"),
        ("SELECT * FROM archive.log", "INSERT INTO archive.log VALUES ('a namesake')"),
        ("SELECT * FROM users WHERE id = 1", "DROP INDEX by_team; ALTER TABLE users DROP COLUMN team"),
        ("SELECT * FROM names", "DROP VIEW names; CREATE VIEW names AS SELECT 1"),
    ],
)
def test_a_write_is_seen(site, read, write):
    assert site.shows(lambda: site.write(*write.split(";")), read)


@pytest.fixture
def plain(path):
    yield Site(Cache(), engine := open_engine(path, "default"))
    engine.dispose()


def test_a_constraint_that_replaces(plain):
    plain.write("CREATE TABLE seats (id INTEGER PRIMARY KEY, place INT UNIQUE ON CONFLICT REPLACE)")
    plain.write("INSERT INTO seats VALUES (1, 5)")
    assert plain.shows(
        lambda: plain.write("INSERT INTO seats VALUES (2, 5)"), "SELECT * FROM seats WHERE id = 1"
    )


def test_a_write_on_the_drivers_connection(plain):
    def rename():
        with plain.engine.begin() as connection:
            connection.connection.driver_connection.execute("UPDATE users SET name = 'Ann' WHERE id = 1")

    assert plain.shows(rename, "SELECT name FROM users WHERE id = 1")


def test_a_long_value(plain):
    read, write = f"SELECT id FROM users WHERE name = '{'x' * 300}'", f"UPDATE users SET name = '{'x' * 300}'"
    assert plain.shows(lambda: plain.write(f"{write} WHERE id = 1"), read)


def test_a_connection_that_was_taken_before_the_watch(path):
    with (engine := open_engine(path, "default")).connect() as held:
        site = Site(Cache(), engine)
        site.read("SELECT name FROM users WHERE id = 2")
        held.exec_driver_sql("UPDATE users SET name = 'Ann' WHERE id = 1")
        held.commit()
        site.read("SELECT name FROM users WHERE id = 2")
        assert site.loads == 1  # Had it no triggers, the commit would have dropped everything.
    engine.dispose()


def test_other_rows_stay(site):
    site.read("SELECT name FROM users WHERE id = 1")
    site.write("UPDATE users SET name = 'Bob' WHERE id = 2", "DELETE FROM users WHERE id = 9")
    site.read("SELECT name FROM users WHERE id = 1")
    assert site.loads == 1


def test_a_table_that_another_connection_adds_while_one_is_held(site, path):
    with site.engine.connect() as held:
        outside(path, "CREATE TABLE later (id INTEGER PRIMARY KEY)")

        def insert(id):
            held.exec_driver_sql(f"INSERT INTO later VALUES ({id})")
            held.commit()

        for id in (1, 2):
            assert site.shows(lambda id=id: insert(id), f"SELECT id FROM later WHERE id = {id}")


def test_an_index_that_another_program_drops(site, path):
    def change():
        outside(path, "DROP INDEX by_team; ALTER TABLE log ADD COLUMN at")
        site.write("UPDATE users SET team = 7")

    assert site.shows(change, "SELECT id FROM users WHERE team = 7")


def test_a_view_that_another_program_replaces_before_a_second_writer_starts(path):
    site = Site(cache := Cache(), engine := open_engine(path, "default"))
    site.read("SELECT * FROM names")
    outside(path, "DROP VIEW names; CREATE VIEW names AS SELECT id FROM posts")
    writer = Site(cache, second := open_engine(path, "default"))
    assert site.shows(lambda: writer.write("DELETE FROM posts"), "SELECT count(*) FROM names")
    engine.dispose(), second.dispose()


def test_a_held_connection_gets_its_triggers_back_after_a_migration(plain):
    with plain.engine.connect() as held:
        for sql in ("ALTER TABLE users ADD COLUMN age", "DELETE FROM posts", "DELETE FROM main.log"):
            held.exec_driver_sql(sql)
            held.commit()
            loads = plain.loads
            plain.read("SELECT name FROM users WHERE id = 2")
    assert plain.loads == loads


def test_a_change_of_the_schema_that_is_rolled_back(site):
    with site.engine.connect() as connection:
        connection.exec_driver_sql("ALTER TABLE users ADD COLUMN age")
        connection.rollback()

        def rename():
            connection.exec_driver_sql("UPDATE users SET name = 'Ann' WHERE id = 1")
            connection.commit()

        assert site.shows(rename, "SELECT name FROM users WHERE id = 1")


def test_a_write_still_waits_for_the_lock(site, path):
    site.write("DELETE FROM log")
    with closing(sqlite3.connect(path, check_same_thread=False)) as other:
        other.execute("BEGIN IMMEDIATE")
        (timer := threading.Timer(0.1, other.rollback)).start()  # Nothing tells that a writer is waiting.
        site.write("INSERT INTO main.log VALUES ('after')")
        timer.join()
    assert site.read("SELECT * FROM main.log") == [("after",)]


def test_a_commit_that_has_not_written_runs_no_statement(plain):
    statements = []
    with plain.engine.begin() as connection:
        connection.connection.driver_connection.set_trace_callback(statements.append)
    assert statements == []


def test_the_file_is_left_as_it_was(site, path):
    site.write("DELETE FROM posts")
    outside(path, "UPDATE users SET name = 'Ann' WHERE id = 1")
    assert site.uncached("SELECT name FROM sqlite_master WHERE sql LIKE '%asyncguard%'") == []


def test_a_database_in_memory():
    site = Site(Cache(), engine := create_engine("sqlite://", poolclass=StaticPool))
    site.write("CREATE TABLE t (id INTEGER PRIMARY KEY)")
    assert site.shows(lambda: site.write("INSERT INTO t VALUES (1)"), "SELECT * FROM t WHERE id = 1")
    engine.dispose()


def test_a_checkout_does_not_commit_the_transaction_of_a_shared_connection():
    site = Site(Cache(), engine := create_engine("sqlite://", poolclass=StaticPool))
    site.write("CREATE TABLE t (id INTEGER PRIMARY KEY)")
    with engine.connect() as writer:
        writer.exec_driver_sql("INSERT INTO t VALUES (1)")
        with engine.connect():
            writer.rollback()
    assert site.uncached("SELECT * FROM t") == []
    engine.dispose()


async def test_an_async_database_in_memory_on_redis(cache):
    watch(cache, engine := create_async_engine("sqlite+aiosqlite://"))

    @cache.cached(key="count", ttl=60)
    async def count():
        async with engine.connect() as connection:
            return await connection.scalar(text("SELECT count(*) FROM t"))

    for expected, sql in enumerate(["CREATE TABLE t (id INT)", "INSERT INTO t VALUES (1)"]):
        async with engine.begin() as connection:
            await connection.execute(text(sql))
        assert await count() == await count() == expected
    assert [each.loads for each in cache.stats().loaders.values()] == [2]
    await engine.dispose()


NAME = "SELECT name FROM users WHERE id = 1"
RENAME = "UPDATE users SET name = 'Ann' WHERE id = 1"


@pytest.fixture
def autocommit(path):
    outside(path, "PRAGMA journal_mode = WAL")  # where a read does not wait for a writer
    yield Site(Cache(), engine := open_engine(path, "autocommit"))
    engine.dispose()


def test_an_executemany_that_fails_halfway(autocommit):
    with autocommit.engine.connect() as connection:

        def insert_twice():
            with pytest.raises(IntegrityError):
                connection.exec_driver_sql("INSERT INTO users (id) VALUES (?)", [(3,), (3,)])

        assert autocommit.shows(lambda: Context().run(insert_twice), "SELECT id FROM users WHERE id = 3")


def test_a_read_between_a_returning_and_its_fetch(autocommit):
    with autocommit.engine.connect() as connection:

        def change():
            result = connection.exec_driver_sql("UPDATE users SET name = upper(name) RETURNING name")
            Context().run(autocommit.read, NAME)
            assert result.all() == [("ANN",), ("BOB",)]

        assert autocommit.shows(change, NAME)


def test_a_read_between_two_batches_of_an_insert_with_returning(autocommit):
    users, count = Table("users", MetaData(), autoload_with=autocommit.engine), "SELECT count(*) FROM users"
    with autocommit.engine.connect().execution_options(insertmanyvalues_page_size=2) as connection:

        @event.listens_for(autocommit.engine, "after_cursor_execute")
        def read_meanwhile(used, *_):
            if used is connection:
                Context().run(autocommit.read, count)

        def insert():
            result = connection.execute(users.insert().returning(users.c.id), [{"team": 1}] * 4)
            assert result.scalars().all() == [3, 4, 5, 6]

        assert autocommit.shows(insert, count)


@pytest.mark.parametrize("sql", [RENAME, "REPLACE INTO users VALUES (9, 'ann', 0)"])
def test_a_commit_on_a_raw_connection(site, sql):
    with closing(site.engine.raw_connection()) as raw:
        assert site.shows(lambda: (raw.cursor().execute(sql), raw.commit()), NAME)


def test_a_raw_commit_of_what_a_connection_has_written(plain):
    def rename():
        with plain.engine.connect() as connection:
            connection.exec_driver_sql(RENAME)
            connection.connection.commit()

    assert plain.shows(rename, NAME)


def test_a_script_on_a_raw_connection_is_seen_once_that_is_closed(site):
    def rename():
        with closing(site.engine.raw_connection()) as raw:
            raw.executescript(RENAME)
            raw.driver_connection.commit()

    assert site.shows(rename, NAME)


def test_a_database_that_is_attached_late(path):
    site = Site(Cache(), engine := create_engine(f"sqlite:///{path}", poolclass=StaticPool))
    site.read(NAME)
    for name in ("first", "second"):
        outside(
            f"{path}.{name}", f"CREATE TABLE users (id INT, name); INSERT INTO users VALUES (1, '{name}')"
        )
    site.write(f"ATTACH '{path}.first' AS late")
    late = NAME.replace("users", "late.users")
    assert site.shows(lambda: site.write(RENAME.replace("users", "late.users")), late)
    assert site.shows(lambda: site.write("DETACH late", f"ATTACH '{path}.second' AS late"), late)
    engine.dispose()


def test_connections_that_may_only_query(path):
    engine = open_engine(path, "default")
    event.listen(engine, "connect", lambda raw, _: raw.execute("PRAGMA query_only = ON"))
    site = Site(Cache(), engine)
    with pytest.raises(OperationalError, match="readonly"):
        site.write(RENAME)
    assert site.shows(lambda: site.write("PRAGMA query_only = OFF", RENAME), NAME)
    engine.dispose()


def test_indexed_text_that_is_not_utf_8(plain):
    write = "UPDATE users SET name = CAST(x'ff' AS TEXT) WHERE id = 1"
    assert plain.shows(lambda: plain.write(write), "SELECT id FROM users WHERE name = 'ann'")


def test_a_column_that_another_program_drops_while_a_connection_is_held(plain, path):
    outside(path, "ALTER TABLE users ADD COLUMN age")
    with plain.engine.connect() as held:
        outside(path, "ALTER TABLE users DROP COLUMN age")
        assert plain.shows(lambda: (held.exec_driver_sql(RENAME), held.commit()), NAME)


def test_an_update_that_changes_nothing_drops_nothing(site):
    site.read(NAME), site.read("SELECT count(*) FROM users")
    site.write("UPDATE users SET name = name, team = team + 0")
    site.read(NAME), site.read("SELECT count(*) FROM users")
    assert site.loads == 2


@pytest.mark.parametrize(
    ("change", "changed"),
    [
        ("n = 1.0", ["n"]),
        ("word = 'A', c1200 = 0", ["word", "c1200"]),
        ("n = NULL", ["n"]),
        ("rowid = 7", None),
    ],
)
def test_an_update_reports_its_changed_columns_and_the_primary_key(plain, monkeypatch, change, changed):
    many = ", ".join(f"c{number}" for number in range(1201))
    plain.write(f"CREATE TABLE wide (a INT, b INT, n, word TEXT COLLATE NOCASE, {many}, PRIMARY KEY (a, b))")
    plain.write("INSERT INTO wide (a, b, n, word) VALUES (1, 2, 1, 'a')")
    reports = []
    monkeypatch.setattr(Watcher, "invalidations", lambda _, heard: reports.extend(heard) or [])
    plain.write(f"UPDATE wide SET {change}")
    assert reports == [Report("wide", ("a", "b"), [["1", "2"]], [["1", "2"]], changed)]


@pytest.mark.parametrize("statements", [1, 50])
def test_a_large_transaction_keeps_few_reports(plain, monkeypatch, statements):
    monkeypatch.setattr("asyncguard._sql.watch.reports._MOST_REPORTS", 10)
    counts, invalidations = [], Watcher.invalidations
    monkeypatch.setattr(
        Watcher, "invalidations", lambda it, heard: counts.append(len(heard)) or invalidations(it, heard)
    )
    rows = [", ".join(f"({id})" for id in range(10 + n, 60, statements)) for n in range(statements)]
    writes = [f"INSERT INTO users (id) VALUES {each}" for each in rows]
    assert plain.shows(lambda: plain.write(*writes), "SELECT * FROM users WHERE id = 59")
    assert counts == [11]
