"""The hooks into SQLAlchemy: when they come, beside the application's own, and in a release that differs."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sqlalchemy
from sqlalchemy import create_engine, event, text
from sqlalchemy.orm import Session

from asyncguard import Cache

APP = """
    import sys
    sys.path.insert(0, {folder!r})
    import asyncguard
    cache = asyncguard.Cache()

    from sqlalchemy import create_engine, text
    from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

    class Base(DeclarativeBase): ...

    class Row(Base):
        __tablename__ = "rows"
        id: Mapped[int] = mapped_column(primary_key=True)

    Base.metadata.create_all(engine := create_engine("sqlite://"))
    session = Session(engine, expire_on_commit=False)
    session.add(held := Row(id=1))
    session.commit()

    @cache.cached(ttl=60, ignore="session")
    def count(session):
        return session.scalar(text("SELECT count(*) FROM rows"))

    @cache.cached(ttl=60)
    def exists():
        return session.get(Row, 1) is not None

    @cache.cached(ttl=60)
    def other():
        return 1

    for _ in range(2):
        assert count(session) == exists() == other() == 1
    print([each.loads for _, each in sorted(cache.stats().loaders.items())])
"""
PRIVATE_NAMES = [
    "_EventKey",
    "_autobegin_t",
    "_creator",
    "_identity_lookup",
    "_is_autocommit_isolation",
    "_is_clean",
    "_max_overflow",
    "_modified",
    "_proxied",
    "QueryContext",
]


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A copy of SQLAlchemy, and a function that renames one name all through it."""
    folder = tmp_path_factory.mktemp("release")
    shutil.copytree(Path(sqlalchemy.__file__).parent, folder / "sqlalchemy")
    sources = {path: path.read_text("utf-8") for path in folder.rglob("*.py")}
    changed = []

    def rename(name):
        for path in changed:
            path.write_text(sources[path], "utf-8")
        changed[:] = [path for path, source in sources.items() if name in source]
        for path in changed:
            path.write_text(re.sub(rf"\b{name}\b", f"{name}_renamed", sources[path]), "utf-8")
        return str(folder)

    return rename


@pytest.mark.parametrize("name", PRIVATE_NAMES)
def test_a_release_that_renames_what_a_hook_needs(name, release, script):
    result = script(APP.format(folder=release(name)))
    assert result.stdout == "[2, 2, 1]\n"
    (line,) = [
        line for line in result.stderr.splitlines() if "Loads that use SQLAlchemy are not stored" in line
    ]
    assert name in line


def test_a_release_before_the_second(script):
    result = script("""
        import sqlalchemy
        sqlalchemy.__version__ = "1.4.54"
        import asyncguard

        @asyncguard.Cache().cached(ttl=60, ignore="connection")
        def count(connection):
            return connection.scalar(sqlalchemy.text("SELECT count(*) FROM rows"))

        connection = sqlalchemy.create_engine("sqlite://").connect()
        connection.execute(sqlalchemy.text("CREATE TABLE rows (id)"))
        connection.execute(sqlalchemy.text("INSERT INTO rows VALUES (1)"))
        assert count(connection) == 1
        connection.rollback()
        assert count(connection) == 0
    """)
    assert "Loads that use SQLAlchemy are not stored" in result.stderr


def test_a_release_that_renames_something_else(release, script):
    result = script(APP.format(folder=release("_close_impl")))
    assert (result.stdout, result.stderr) == ("[1, 2, 1]\n", "")


def test_a_listener_that_runs_statements_itself_hides_no_write(script):
    script("""
        from sqlalchemy import Engine, create_engine, event, text
        import asyncguard

        @event.listens_for(Engine, "do_execute")
        def execute(cursor, sql, parameters, context):
            cursor.execute(sql, parameters)
            return True

        @asyncguard.Cache().cached(ttl=60, ignore="connection")
        def count(connection):
            return connection.scalar(text("SELECT count(*) FROM rows"))

        connection = create_engine("sqlite://").connect()
        connection.execute(text("CREATE TABLE rows (id)"))
        assert count(connection) == 0
        connection.execute(text("INSERT INTO rows VALUES (1)"))
        assert count(connection) == 1
    """)


@pytest.mark.parametrize("name", ["do_orm_execute", "after_begin"])
def test_a_listener_that_comes_and_goes_between_hits(name):
    loads = []

    @Cache().cached(ttl=60, ignore="session")
    def read(session):
        loads.append(session.scalar(text("SELECT 1")))

    def listener(*_):
        pass

    with Session(engine := create_engine("sqlite://")) as session:
        read(session), read(session)
        event.listen(session, name, listener)
        read(session)
        event.remove(session, name, listener)
        read(session)
    engine.dispose()
    assert len(loads) == 2


@pytest.mark.parametrize("order", [["cache", "orm"], ["orm", "cache"], ["core", "cache", "orm"]])
def test_the_hooks_follow_the_applications_import(order):
    steps = {
        "cache": "had = 'sqlalchemy' in sys.modules; import asyncguard; asyncguard.Cache()\n"
        "assert ('sqlalchemy' in sys.modules) == had",
        "core": "import sqlalchemy",
        "orm": "assert 'sqlalchemy.orm' not in sys.modules; import sqlalchemy.orm",
    }
    hooks = {f"asyncguard._sql.transactions.{name}" for name in ("connections", "sessions")}
    check = f"assert {hooks} <= sys.modules.keys()"
    subprocess.run(
        [sys.executable, "-c", "\n".join(["import sys", *map(steps.get, order), check])], check=True
    )


def test_a_transaction_that_is_older_than_the_hooks_may_have_written(script):
    script("""
        from sqlalchemy import create_engine, text
        import asyncguard

        connection = create_engine("sqlite://").connect()
        connection.execute(text("CREATE TABLE rows (id)"))
        connection.execute(text("INSERT INTO rows VALUES (1)"))

        @asyncguard.Cache().cached(ttl=60, ignore="connection")
        def count(connection):
            return connection.scalar(text("SELECT count(*) FROM rows"))

        assert count(connection) == 1
        connection.rollback()
        assert count(connection) == 0
    """)


def test_so_may_a_session_hold_older_objects(script):
    script("""
        from sqlalchemy import create_engine, text
        from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column
        import asyncguard

        class Base(DeclarativeBase): ...

        class Row(Base):
            __tablename__ = "rows"
            id: Mapped[int] = mapped_column(primary_key=True)

        Base.metadata.create_all(engine := create_engine("sqlite://"))
        session = Session(engine, expire_on_commit=False)
        session.add(held := Row(id=1))
        session.flush()
        session.execute(text("DELETE FROM rows"))
        session.commit()

        @asyncguard.Cache().cached(ttl=60, ignore="session")
        def exists(session):
            return session.get(Row, 1) is not None

        assert exists(session)
        assert not exists(Session(engine))
    """)
