"""The tags of a statement, against what the database says that it reads and what changes its result."""

import logging
import sqlite3
import sys
from collections import Counter
from contextlib import contextmanager
from random import Random
from uuid import UUID

import pytest
from sqlalchemy import create_engine, event, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session
from sqlalchemy.util import greenlet_spawn

from asyncguard._core.tags import is_schema
from asyncguard._sql.reads import parsing
from asyncguard._sql.reads.reader import Path, Reader
from asyncguard._sql.reads.rows import Result
from asyncguard._sql.schema import LONGEST_VALUE, Schema, Table, as_reported
from asyncguard._sql.tags import ANY_WRITE, SCHEMA, bulk_tag, name_tag, row_tag, table_tag
from asyncguard._sql.watch import sqlite
from asyncguard._sql.watch.postgres import catalog
from asyncguard._sql.watch.reports import Report, tags_of
from tests.support.differential import forum
from tests.support.differential.queries import Query, from_text, listed, queries_for, shown

MORE_ON_POSTGRES = [
    "CREATE SCHEMA archive",
    "CREATE TABLE archive.labels (id int PRIMARY KEY, score int)",
    "CREATE TABLE archive.notes (id int PRIMARY KEY)",
    "CREATE TABLE notes (body text PRIMARY KEY)",
    "CREATE MATERIALIZED VIEW totals AS SELECT sum(score) FROM posts",
    "CREATE TABLE secrets (id int PRIMARY KEY)",
    "ALTER TABLE secrets ENABLE ROW LEVEL SECURITY",
    "CREATE POLICY own ON secrets USING (id IN (SELECT id FROM users))",
    "CREATE TABLE events (id int PRIMARY KEY) PARTITION BY RANGE (id)",
    "CREATE TABLE early_events PARTITION OF events DEFAULT",
    'CREATE TABLE "Users" (id int PRIMARY KEY)',
    'CREATE TABLE "É" (id int PRIMARY KEY)',
    'CREATE TABLE "é" (id int PRIMARY KEY)',
    "CREATE TABLE users$1 (id int PRIMARY KEY)",
    'CREATE TABLE "100%%" (id int PRIMARY KEY)',
]
ONLY_HERE = """
[]
SELECT * FROM early_events WHERE id = :id
SELECT * FROM archive.notes WHERE id = :id
SELECT * FROM archive.labels WHERE archive.labels.id = :id
[labels]
SELECT (SELECT count(*) FROM public.labels WHERE archive.labels.id = 1) FROM archive.labels WHERE id = 1
[Users]
SELECT * FROM "Users"
[É]
SELECT * FROM É
[users%241]
SELECT * FROM users$1
[100%25]
SELECT * FROM "100%"
[*]
SELECT * FROM secrets WHERE id = :id
[totals]
SELECT * FROM totals
WITH totals AS (SELECT * FROM totals) SELECT * FROM totals
"""
LOCKED = """
    SELECT nspname || '.' || relname FROM pg_locks
    JOIN pg_class c ON c.oid = coalesce(pg_partition_root(relation), relation)
    JOIN pg_namespace n ON n.oid = relnamespace
    WHERE pid = pg_backend_pid() AND relkind IN ('r', 'p', 'm') AND nspname <> 'pg_catalog'"""


class Database:
    def __init__(self, connection, schema):
        self.connection, self.schema = connection, schema
        self.is_sqlite = schema.dialect == "sqlite"
        self.reader = Reader(schema, connection.dialect.paramstyle)

    def result(self, query, id):
        with Session(self.connection) as session:
            return shown(query.run(session, id))

    def observe(self, query, id):
        """Its result, its tags, and the tables that the database has read for it."""
        tags = set()

        def note(connection, cursor, sql, parameters, *_):
            reading = self.reader.read(sql, None if self.is_sqlite else Path(("public",), "postgres"))
            assert not reading.unwatched, sql
            tags.update(reading.tags_for(parameters, self._fetched(sql, parameters)))

        with self._tables() as tables:
            event.listen(self.connection, "before_cursor_execute", note)
            try:
                return self.result(query, id), tags, tables
            finally:
                event.remove(self.connection, "before_cursor_execute", note)

    def _fetched(self, sql, parameters):
        cursor = self.connection.connection.cursor()
        cursor.execute(sql, parameters)
        return Result([column[0] for column in cursor.description], cursor.fetchall())

    @contextmanager
    def _tables(self):
        tables = set()
        self.connection.rollback()
        self.connection.begin()  # or the session would end it, and its locks with it
        if self.is_sqlite:

            def note(action, table, *_):
                if action == sqlite3.SQLITE_READ and table.lower() in self.schema.tables:
                    tables.add(table.lower())
                return sqlite3.SQLITE_OK

            self.connection.connection.driver_connection.set_authorizer(note)
            yield tables
            self.connection.connection.driver_connection.set_authorizer(None)
        else:
            yield tables
            tables.update(self.connection.scalars(text(LOCKED)))

    def rows(self, table):
        return {tuple(row._mapping.items()) for row in self.connection.execute(table.select())}

    def write(self, random):
        """Change one row. Gives its table and the tags of the change, worked out with no trigger."""
        table = random.choice(forum.Base.metadata.sorted_tables)
        before, key = self.rows(table), table.primary_key.columns[0]
        old, new = (forum.row_of(table, random.randint(1, 6), random) for _ in range(2))
        column, is_it = random.choice(list(new)), key == old[key.name]
        update = table.update().where(is_it).values({column: new[column]})
        self.connection.execute(
            random.choice([update, update, table.delete().where(is_it), table.insert().values(new)])
        )
        name = table.name.lower() if self.is_sqlite else f"public.{table.name}"
        after, pins = self.rows(table), list(self.schema.tables[name].indexed)
        olds, news = ([self._reported(row) for row in rows] for rows in (before - after, after - before))
        changed = [each for each in olds[0] if olds[0][each] != news[0][each]] if olds and news else None
        olds, news = ([[row[pin] for pin in pins] for row in rows] for rows in (olds, news))
        return name, set(tags_of([Report(name, pins, olds, news, changed)]))

    def _reported(self, row):
        def as_text(value):
            return value.hex if self.is_sqlite and isinstance(value, UUID) else str(value)

        return {
            column.lower() if self.is_sqlite else column: None if value is None else as_text(value)
            for column, value in row
        }


@pytest.fixture(scope="session")
def postgres_forum(postgres):
    engine = create_engine(postgres.url(name := postgres.new_database(), "psycopg"))
    with engine.begin() as connection:
        forum.create(connection, Random(1), MORE_ON_POSTGRES)
    engine.dispose()
    return name


@pytest.fixture
def on_database(request, tmp_path):
    """Runs a blocking function of a `Database`, whatever the driver."""
    driver, _, paramstyle = request.param.partition(" ")
    if driver == "sqlite":
        engine = create_engine(f"sqlite:///{tmp_path}/forum.db", paramstyle=paramstyle)
        with engine.begin() as connection:
            forum.create(connection, Random(1))
    else:
        url = request.getfixturevalue("postgres").url(request.getfixturevalue("postgres_forum"), driver)
        engine = create_async_engine(url).sync_engine if driver == "asyncpg" else create_engine(url)

    def run(check):
        try:
            with engine.connect() as connection:
                if driver == "sqlite":
                    return check(Database(connection, sqlite.reflect(connection)))
                schema = catalog.reflect(connection, hears_ddl=True)
                connection.rollback()
                connection.exec_driver_sql("SET session_replication_role = replica")  # no cascades
                connection.commit()
                return check(Database(connection, schema))
        finally:
            engine.dispose()

    return lambda check: greenlet_spawn(run, check)


def on(*drivers):
    return pytest.mark.parametrize("on_database", drivers, indirect=True)


def corpus(database):
    return queries_for(database.connection.dialect.name) + (
        [] if database.is_sqlite else [*listed(ONLY_HERE)]
    )


def whole_tables(tags):
    """Those to which any insert counts."""
    names = {tag.removesuffix(":+") for tag in tags if not is_schema(tag)}
    whole = {name[1:].removeprefix("public.") for name in names if ":" not in name}
    return {"*"} if ANY_WRITE in tags else whole


# From Python 3.12, sqlite3 no longer takes ":1" with a sequence.
NUMERIC = ["sqlite numeric"] if sys.version_info < (3, 12) else []


@on("asyncpg", "psycopg", "psycopg2", "sqlite qmark", "sqlite named", *NUMERIC)
async def test_each_table_that_is_read_is_tagged_and_by_its_rows_where_it_can_be(on_database, caplog):
    def check(database):
        missed, coarse = [], []
        for query in corpus(database):
            _, tags, tables = database.observe(query, 2)
            assert tables or "posts AS (SELECT 1)" in query.name, query.name
            if ANY_WRITE not in tags:
                missed += [
                    (query.name, each) for each in tables if not {table_tag(each), bulk_tag(each)} & tags
                ]
            whole = {name.lower() for name in query.whole} if database.is_sqlite else query.whole
            # A parser that understands more than we expect of it does no harm.
            if SCHEMA not in tags or (whole != {"*"} and not whole_tables(tags) <= whole):
                coarse.append((query.name, whole_tables(tags)))
        return missed, coarse

    caplog.set_level(logging.DEBUG, "sqlglot")
    assert await on_database(check) == ([], [])
    assert not caplog.records


def random_query(random, depth=0):
    """Joins, subqueries and conditions that come close to pinning a table."""
    columns, clauses = [], []
    for place in range(random.randint(1, 3)):
        alias = f"t{place}" if random.random() < 0.1 else f"t{depth}{place}"
        table, names = random.choice([("users", "id team_id score"), ("posts", "id user_id score")])
        if depth < 1 and random.random() < 0.15:
            table, names = f"({random_query(random, depth + 1)})", "a b"
        columns += [f"{alias}.{name}" for name in names.split()]
        join = random.choice(["JOIN", "JOIN", "LEFT JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"])
        link = f"{columns[-random.randint(1, 2) - (names != 'a b')]} = {random.choice(columns[:2])}"
        on = (
            f" ON {link} AND {random_condition(random, columns, 1)}"
            if random.random() < 0.5
            else f" ON {link}"
        )
        clauses.append(f"{join} {table} {alias}{on}" if place else f"{table} {alias}")
    a, b = random.sample(columns, 2)
    if depth < 1 and random.random() < 0.3:
        b = f"(SELECT sum(a) + count(*) FROM ({random_query(random, 1)}) x)"
    elif depth < 1 and random.random() < 0.3:
        condition = random_condition(random, ["p.user_id", *columns[:2]], 1)
        b = f"(SELECT sum(score) FROM posts p WHERE {condition})"
    where = " AND ".join(random_condition(random, columns, depth) for _ in range(random.randint(1, 2)))
    return f"SELECT {a} AS a, {b} AS b FROM {' '.join(clauses)} WHERE {where}"


def random_condition(random, columns, depth):
    a, b = random.sample(columns, 2)
    forms = [f"{a} = :id"] * 4 + [f"{a} = {b}"] * 3 + [f"{a} IN (1, :next)", f"{a} IS NULL", f"NOT {a} = :id"]
    if depth < 1:
        forms += [f"({a} = :id OR {b} = 2)", f"NOT EXISTS (SELECT 1 FROM users u WHERE u.id = {a})"]
    return random.choice(forms)


def unnoticed_writes(database, random, generated, writes):
    """Each write is rolled back. Only the queries that read its table and would stay cached are run again."""
    texts = [random_query(random) for _ in range(generated)]
    queries = corpus(database) + [Query(sql, from_text(sql), frozenset(), None) for sql in texts]
    seen = [(query, id := random.choice(forum.IDS), *database.observe(query, id)) for query in queries]
    unnoticed, counts = set(), Counter()
    for _ in range(writes):
        database.connection.rollback()
        try:
            table, written = database.write(random)
        except DBAPIError:  # a duplicate key
            continue
        for query, id, result, tags, tables in seen:
            if table in tables and not tags & written:
                counts["kept"] += 1
                if database.result(query, id) != result:
                    unnoticed.add((query.name, id))
    return unnoticed, counts["kept"]


@on("psycopg", "sqlite qmark")
async def test_a_write_that_changes_a_result_hits_one_of_its_tags(on_database):
    unnoticed, kept = await on_database(lambda database: unnoticed_writes(database, Random(1), 150, 120))
    assert not unnoticed
    assert kept > 1000


VIEWS = {
    "long": "SELECT " + "1, " * 20_000 + "1",
    "circle": "SELECT * FROM circle",
    "on_bare": "SELECT * FROM bare",
}
BY_ANY_WRITE = {SCHEMA, ANY_WRITE}
BY_TABLE = {SCHEMA, name_tag("users"), "$public.users"}


def reader(dialect="postgres", paramstyle="numeric_dollar"):
    pins = {"id": "integer", "name": "text"}
    if dialect == "sqlite":
        return Reader(Schema(dialect, {"users": Table("users", pins)}, VIEWS), paramstyle)
    schema = Schema(
        dialect,
        {"public.users": Table("public.users", pins)},
        {f"public.{name}": query for name, query in VIEWS.items()},
        unwatched={"public.bare"},
        namespaces={name: ["public"] for name in ("users", "bare", *VIEWS)},
        functions={"soundex": "SELECT 1"},
        plain_functions={"date"},
    )
    return Reader(schema, paramstyle)


def by_rows(column, *values, table="public.users"):
    tags = {SCHEMA, bulk_tag(table), *(row_tag(table, column, str(value)) for value in values)}
    return tags | {name_tag(table)} if "." in table else tags


def with_ids(count):
    return f"SELECT * FROM users WHERE id IN ({', '.join(f'${n + 1}::INTEGER' for n in range(count))})"


@pytest.mark.parametrize(
    ("sql", "parameters", "tags"),
    [
        ("SELECT * FROM users WHERE id = $1", ["007"], by_rows("id", 7)),
        ("SELECT * FROM users WHERE id = $1", [True], BY_TABLE),
        ("SELECT * FROM users WHERE id = $1", [7.0], BY_TABLE),
        ("SELECT * FROM users WHERE id = $1", [2**63], BY_TABLE),
        ("SELECT * FROM users WHERE id = $1", None, BY_TABLE),
        ("SELECT * FROM users WHERE id = $1", [None], by_rows("id")),
        ("SELECT * FROM users WHERE id = NULL", [], by_rows("id")),
        ("SELECT * FROM users WHERE name = $1", [7], BY_TABLE),
        ("SELECT * FROM users WHERE name = $1", ["a\0b"], BY_TABLE),
        ("SELECT * FROM users WHERE name = $1", ["a" * 999], by_rows("name", "a" * LONGEST_VALUE)),
        ("SELECT * FROM users WHERE name = $1::int::text", ["07"], BY_TABLE),
        ("SELECT * FROM users WHERE name = $1::varchar(2)", ["abc"], by_rows("name", "ab")),
        ("SELECT * FROM users WHERE name = $1::citext", ["A"], BY_TABLE),
        ("SELECT * FROM users WHERE name = ANY($1)", ["{a,b}"], BY_TABLE),
        ("SELECT * FROM users WHERE name = ANY('{a,b}')", [], BY_TABLE),
        ("SELECT * FROM users WHERE name = ANY($1::varchar(1)[])", [["ab"]], BY_TABLE),
        ("SELECT * FROM users WHERE name = 'a\\b'", [], BY_TABLE),
        ("SELECT * FROM users WHERE name = $1::varchar(x)", ["a"], BY_ANY_WRITE),
        (
            "SELECT * FROM users a, users b WHERE a.id = '07' AND b.name = a.id",
            [],
            by_rows("id", 7) | BY_TABLE,
        ),
        ("SELECT made_later(id) FROM users WHERE id = 1", [], by_rows("id", 1) | BY_ANY_WRITE),
        ("SELECT soundex('a')", [], BY_ANY_WRITE),  # the user's own, though the parser knows the name
        ("SELECT to_char(1, 'x', (SELECT 1 FROM users))", [], BY_ANY_WRITE),
        ("SELECT * FROM long", [], BY_ANY_WRITE | {"$public.long:", name_tag("long")}),
        ("SELECT * FROM circle", [], BY_ANY_WRITE | {"$public.circle:", name_tag("circle")}),
        ("SELECT 1; SELECT * FROM users", [], BY_ANY_WRITE),
        ("SET a = 1; SELECT * FROM users", [], BY_ANY_WRITE),
        ("SELECT 1; EXPLAIN SELECT 1", [], BY_ANY_WRITE),
        ("FETCH ALL FROM rows", [], BY_ANY_WRITE),
        ("END", [], BY_ANY_WRITE),
        ("WITH a AS (UPDATE users SET id = 2 RETURNING *) SELECT * FROM a", [], BY_ANY_WRITE),
        ("SELECT * FROM users WHERE", [], BY_ANY_WRITE),
        ("SET LOCAL statement_timeout = 5", [], set()),
    ],
)
def test_what_is_in_doubt_gets_a_wider_tag(sql, parameters, tags, caplog):
    assert reader().read(sql).tags_for(parameters) == tags
    assert not caplog.records


def test_a_table_with_no_trigger_is_found_where_the_parser_sees_an_alias():
    assert reader().read("SELECT * FROM (TABLE bare) AS rows").unwatched == {"public.bare"}


@pytest.mark.parametrize("name", ["made_later", "users$1", "pg_class"])
def test_a_relation_that_is_not_known_is_not_watched(name):
    assert reader().read(f"SELECT * FROM {name}").unwatched == {name}


def test_a_parser_that_keeps_not_in_as_a_flag(monkeypatch):
    parsed = parsing.parse(sql := "SELECT * FROM users WHERE id IN (1)", "postgres")
    parsed.tree.args["where"].this.set("negate", True)
    monkeypatch.setattr("asyncguard._sql.reads.reader.parse", lambda *_: parsed)
    assert reader().read(sql).tags_for([]) == BY_TABLE


def test_sqlglot_still_logs_for_the_application(caplog):
    reader().read("SELECT 1")
    logging.getLogger("sqlglot").warning("theirs")
    assert caplog.messages == ["theirs"]


def test_a_uuid_has_one_spelling():
    id = UUID(int=0xAB)
    assert [as_reported("uuid", each) for each in (id, id.hex.upper(), "x", 1)] == [
        str(id),
        str(id),
        None,
        None,
    ]


@pytest.mark.parametrize(
    ("sql", "tags"),
    [
        ("SELECT ?2 FROM users WHERE id = ?", by_rows("id", 30, table="users")),
        ("SELECT '?', [?], `?`, \"?\" /* ? */ FROM users WHERE id = ?", by_rows("id", 10, table="users")),
        ("SELECT * FROM other.users WHERE id = ?", BY_ANY_WRITE),
        ("SELECT * FROM docs('word')", BY_ANY_WRITE),
        ("SELECT 1 IN docs('word')", BY_ANY_WRITE),
    ],
)
def test_the_ways_of_sqlite(sql, tags):
    assert reader("sqlite", "qmark").read(sql).tags_for([10, 20, 30]) == tags


def test_a_percent_sign_counts_even_in_a_comment():
    reading = reader(paramstyle="format").read("SELECT '%%' /* %s */ FROM users WHERE id = %s")
    assert reading.tags_for([10, 20]) == by_rows("id", 20)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM on_bare",
        "TABLE bare",
        "TABLE on_bare",
        "WITH bare AS (SELECT * FROM bare) SELECT * FROM bare",
    ],
)
def test_a_table_with_no_trigger_is_found_even_where_the_parser_fails(sql):
    assert reader().read(sql).unwatched == {"public.bare"}


def test_lists_of_all_lengths_are_parsed_once(monkeypatch):
    parsed, one = [], reader()
    monkeypatch.setattr(
        "asyncguard._sql.reads.reader.parse", lambda *it: parsed.append(it) or parsing.parse(*it)
    )
    for count in (1, 2, 1000):
        assert one.read(with_ids(count)).tags_for(range(count)) == by_rows("id", *range(count))
    for count in (1001, 10_000):
        assert one.read(with_ids(count)).tags_for(range(count)) == BY_TABLE
    assert len(parsed) == 1
    assert one._by_text.cache_info().currsize == 4  # and not the longest


@pytest.mark.timeout(20)  # The first two would take days.
@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM users" + " JOIN users" * 40,
        "SELECT " + "date(" * 40 + "1" + ")" * 40,
        "SELECT " + "(" * 5000 + "1" + ")" * 5000,
        "SELECT " + "1, " * 20_000 + "1",
        with_ids(150_000),
    ],
    ids=["joins", "calls", "brackets", "columns", "parameters"],
)
def test_a_statement_that_is_too_hard_is_not_understood(sql):
    assert reader().read(sql).tags_for([]) == BY_ANY_WRITE
