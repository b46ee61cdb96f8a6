"""Django's ORM, whose transactions are followed with no set-up."""

import threading
from contextlib import closing, suppress
from contextvars import Context

import pytest
from django.apps import apps
from django.conf import UserSettingsHolder, global_settings, settings
from django.db import connections, transaction
from django.db.backends.signals import connection_created
from django.db.utils import ConnectionHandler
from psycopg.sql import SQL

from asyncguard import Cache
from tests.sql import roles
from tests.sql.roles import PROMOTE_SQL, loads

database = roles.database
BOTH, POSTGRES = roles.on("pysqlite", "psycopg"), roles.on("psycopg")


@pytest.fixture
def connection(database, request, monkeypatch):
    # Django can be set up only once in a process, and other tests need that.
    monkeypatch.setitem(vars(settings), "_wrapped", UserSettingsHolder(global_settings))
    monkeypatch.setattr(apps, "ready", True)
    options = {"ENGINE": "django.db.backends.sqlite3", "NAME": database.address}
    if database.driver == "psycopg":
        options = {"ENGINE": "django.db.backends.postgresql", "NAME": "roles", "USER": "postgres"}
        options |= {"HOST": "127.0.0.1", "PORT": request.getfixturevalue("postgres").port}
    with closing(ConnectionHandler({"default": options})["default"]) as connections["default"]:
        yield connections["default"]
    del connections["default"]
    for name in [name for name in vars(settings) if name.isupper()]:  # which it has remembered
        del vars(settings)[name]


@pytest.fixture
def cache():
    return Cache(settle=0)


def run(sql, *parameters):
    with connections["default"].cursor() as cursor:
        cursor.execute(sql, parameters or None)
        return cursor.fetchone()[0] if cursor.description else None


def reading(cache, sql="SELECT role FROM users WHERE id = 1", key="role"):
    return cache.cached(key=key, ttl=60)(lambda: run(sql))


class Undo(Exception):
    pass


@BOTH
def test_a_write_that_is_rolled_back_is_not_cached(cache, connection):
    role = reading(cache)
    for _ in range(2):
        with suppress(Undo), transaction.atomic():
            run(PROMOTE_SQL)
            assert role() == "admin"
            raise Undo
        assert role() == role() == "guest"
    with transaction.atomic():
        run("SELECT 1")
        assert role() == "guest"
    assert loads(cache) == 1


@BOTH
@pytest.mark.parametrize("is_committed", [True, False])
def test_a_loaders_own_write_is_stored_once_it_is_committed(cache, connection, is_committed):
    @cache.cached(ttl=60)
    def promoted():
        with suppress(Undo), transaction.atomic():
            run(PROMOTE_SQL)
            role = run("SELECT role FROM users")
            if not is_committed:
                raise Undo
        return role

    assert promoted() == promoted() == "admin"
    assert loads(cache) == (1 if is_committed else 2)


@BOTH
def test_an_invalidation_is_sent_again_at_the_commit(cache, connection):
    rows = ["guest"]
    role = cache.cached(key="role", ttl=60)(lambda: rows[-1])
    with transaction.atomic():
        role.invalidate()
        run(PROMOTE_SQL)
        (other := threading.Thread(target=Context().run, args=[role])).start()
        other.join()
        rows.append("admin")
    assert (loads(cache), role()) == (1, "admin")


@POSTGRES
def test_a_load_that_takes_a_lock_is_not_stored(cache, connection):
    role = reading(cache, "SELECT role FROM users WHERE id = 1 FOR UPDATE")
    for _ in range(2):
        with transaction.atomic():
            assert role() == "guest"
    assert [stats.unstored for stats in cache.stats().loaders.values()] == [{"took a lock": 2}]


@POSTGRES
@pytest.mark.parametrize("is_local", [True, False])
def test_each_tenant_has_its_own(cache, connection, is_local):
    tenant = reading(cache, "SELECT coalesce(current_setting('app.tenant', true), '')")
    assert tenant() == ""
    for name in "abab":
        with transaction.atomic():
            run("SELECT set_config(%s, %s, %s)", "app.tenant", name, is_local)
            assert tenant() == name
        assert tenant() == ("" if is_local else name)
    assert loads(cache) == 3


@POSTGRES
@pytest.mark.parametrize(
    "choose",
    [
        lambda name: run(SQL("SET app.tenant = {}").format(name)),
        lambda name: run(f"SET app.tenant = '{name}'".encode()),
        lambda name: run("SELECT choose(%s)", name),
        lambda name: connections["default"].cursor().callproc(procname="choose", params=[name]),
    ],
)
def test_a_choice_in_a_composed_statement_or_a_function(cache, connection, choose):
    source = "SELECT set_config('app.tenant', $1, false)"
    run(f"CREATE OR REPLACE FUNCTION choose(text) RETURNS text LANGUAGE sql AS $${source}$$")
    connection.close()
    tenant = reading(cache, "SELECT current_setting('app.tenant')")
    for name in "ab":
        choose(name)
        assert tenant() == name


@POSTGRES
def test_a_write_by_a_function_that_is_rolled_back_is_not_cached(cache, connection):
    role = reading(cache)
    with suppress(Undo), transaction.atomic():
        run("SELECT promote(true)")
        assert role() == "admin"
        raise Undo
    assert role() == "guest"


@POSTGRES
@pytest.mark.parametrize("scope", ["", "SESSION CHARACTERISTICS AS"])
def test_a_snapshot_that_a_statement_has_asked_for_is_not_cached(cache, connection, database, scope):
    role, ask = reading(cache), f"SET {scope} TRANSACTION ISOLATION LEVEL REPEATABLE READ"
    run(ask if scope else "SELECT 1")
    with transaction.atomic():
        run("SELECT 1" if scope else ask)
        run("SELECT 1")
        database.execute(PROMOTE_SQL)
        assert role() == "guest"
    assert role() == "admin"


@POSTGRES
def test_what_is_set_on_connecting_keeps_its_hits(cache, connection):
    def on_connect(connection, **_):
        run("SET search_path TO public")

    role = reading(cache)
    connection_created.connect(on_connect)
    try:
        for _ in range(3):
            assert role() == "guest"
            run("SELECT 1")
            connection.close()
    finally:
        connection_created.disconnect(on_connect)
    assert loads(cache) == 1
