"""A filter that `db.ids` fills never rejects a row that exists."""

import asyncio
from uuid import UUID

import pytest
from sqlalchemy import BigInteger, Column, Integer, MetaData, Table, Text, Uuid, event, text

from asyncguard._sql.transactions.resend import wait_for
from tests.support import eventually
from tests.support.waiting import PATIENCE

from .app import App

USERS = Table("users", MetaData(), Column("id", Integer), Column("name", Text), Column("age", Integer))
MANY = "INSERT INTO users SELECT generate_series(100, 999)"


@pytest.fixture
def with_filter(start, on_redis):
    async def with_filter(*arguments, column=USERS.c.id, cache=None):
        def declare(app):
            app.ids = app.cache.bloom("ids", capacity=5000, error_rate=1e-6, source=app.db.ids(column))

        app = await start(*arguments, declare=declare, cache=cache or on_redis(settle=0))
        assert await app.ids.rebuild()
        return app

    return with_filter


async def is_whole(app):
    await app.ids.contains(0)  # which wakes its keeper
    return (await app.ids.info()).whole


@pytest.mark.parametrize(
    ("declared", "kind", "ids"),
    [
        ("bigint", BigInteger, [-1, 2**40, 3]),
        ("uuid", Uuid, [UUID(int=n * 2**100 + 0xAB) for n in range(3)]),
        ("uuid", Uuid(as_uuid=False), [str(UUID(int=n * 2**100 + 0xAB)) for n in range(3)]),
        ("text", Text, ["007", "Zoë's \"\\\n", "8"]),
    ],
)
@pytest.mark.parametrize("driver", ["asyncpg", "psycopg2"])
async def test_an_id_is_added_before_its_commit(
    with_filter, no_follower, database, driver, declared, kind, ids
):
    (old, new, absent), things = ids, Table("things", MetaData(), Column("id", kind))
    database.execute(f"CREATE TABLE things (id {declared} PRIMARY KEY); INSERT INTO things VALUES ('{old}')")
    database.install()
    app, seen = await with_filter(driver, column=things.c.id), []
    assert [await app.ids.contains(id) for id in ids] == [True, False, False]

    def work(connection):
        event.listen(
            connection,
            "commit",
            lambda _: seen.append(wait_for(connection.dialect, lambda: app.ids.contains(new))),
        )
        connection.execute(things.insert().values(id=new))
        connection.commit()

    await app.run(work)
    assert seen == [True]
    assert not await app.ids.contains(absent)


@pytest.mark.parametrize(
    ("sql", "id"),
    [
        (MANY, 999),
        (f"{MANY}; UPDATE users SET id = id + 1000", 1999),
        ("ALTER TABLE users ALTER id TYPE bigint USING id + 50", 51),
    ],
)
async def test_too_many_ids_to_list(with_filter, no_follower, new_cache, sql, id):
    app = await with_filter(cache=new_cache(settle=0))
    for statement in sql.split(";"):
        await app.ids.rebuild()
        await app.write(statement)
    assert await app.ids.contains(id)
    await eventually(lambda: is_whole(app), within=PATIENCE)
    assert [await app.ids.contains(id), await app.ids.contains(5000)] == [True, False]


async def test_a_text_that_is_too_long_to_report(with_filter, no_follower):
    app = await with_filter(column=USERS.c.name)
    await app.write(f"INSERT INTO users VALUES (3, '{'x' * 300}')")
    assert await app.ids.contains("x" * 300)


async def test_a_bulk_write_that_adds_no_id_keeps_the_filter(with_filter, no_follower, database):
    database.execute(MANY)
    app = await with_filter()
    await app.write("UPDATE users SET age = 1", "DELETE FROM users WHERE id > 2")
    assert not await app.ids.contains(5000)


async def test_an_id_from_another_program_even_just_after_a_migration(with_filter, database):
    app = await with_filter()
    app.db._watcher._reflection.forget()
    database.execute("INSERT INTO users VALUES (77)")
    await database.is_followed()
    assert [await app.ids.contains(77), await app.ids.contains(78)] == [True, False]


async def test_a_process_that_has_not_declared_the_filter(with_filter, start, database):
    app, other = await with_filter(), await start()
    for id in range(70, 80):
        await other.write(f"INSERT INTO users VALUES ({id})")
    await database.is_followed()
    assert [await app.ids.contains(id) for id in range(70, 81)] == [True] * 10 + [False]


async def test_triggers_that_no_longer_report_the_column(with_filter, no_follower, database):
    app = await with_filter(column=USERS.c.name)
    await app.write("DELETE FROM users")  # which reads the schema as it still is
    database.execute("ALTER TABLE users DROP CONSTRAINT users_name_key")
    database.install()
    await app.write("INSERT INTO users VALUES (3, 'cy')")
    assert await app.ids.contains("cy")


@pytest.mark.parametrize("sql", ["INSERT INTO users VALUES (999)", MANY])
async def test_a_rebuild_just_before_the_commit(with_filter, no_follower, new_cache, sql):
    app = await with_filter(cache=new_cache(settle=0))

    def work(connection):
        event.listen(connection, "commit", lambda _: wait_for(connection.dialect, rebuild))
        connection.execute(text(sql))
        connection.commit()

    async def rebuild():
        rebuilt.append(await app.ids.rebuild([1, 2]))

    rebuilt = []
    await app.run(work)
    assert rebuilt == [True]
    assert await app.ids.contains(999)


@pytest.mark.parametrize("sql", ["INSERT INTO users VALUES (999)", MANY])
async def test_a_rebuild_that_spans_the_commit(with_filter, no_follower, new_cache, sql):
    app = await with_filter(cache=new_cache(settle=0))

    async def scan():
        yield 1
        await asyncio.create_task(app.write(sql))

    await app.ids.rebuild(scan())
    assert await app.ids.contains(999)


async def test_a_column_that_the_triggers_do_not_report(new_engine, database, on_redis, caplog):
    app = App(on_redis(), new_engine(database.url("asyncpg")))
    app.cache.bloom("ages", capacity=10, source=app.db.ids(USERS.c.age))
    async with app.cache:
        await app.write("UPDATE users SET age = 1")
    assert "do not report users.age" in caplog.text
    with pytest.raises(TypeError, match="column of a table"):
        app.db.ids(USERS.c.id + 1)


async def test_rows_that_a_policy_hides_are_not_rejected(start, new_engine, database, caplog):
    role = f"{database.name}_tenant"
    database.execute(f"""
        CREATE ROLE {role} LOGIN IN ROLE pg_read_all_data, pg_write_all_data;
        ALTER TABLE users ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON users USING (id = 1)""")
    app = await start(engine=new_engine(database.url("asyncpg", role)))
    ids = app.cache.bloom("ids", capacity=100, source=app.db.ids(USERS.c.id))
    await eventually(lambda: "row-level security" in caplog.text)
    assert await ids.contains(2)
