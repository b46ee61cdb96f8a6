"""Installing and removing the triggers and the outbox."""

from hashlib import blake2b

from sqlalchemy import Connection

from asyncguard._sql.watch.postgres import catalog, functions
from asyncguard._sql.watch.postgres.catalog import VERBS, Relation, rows
from asyncguard._sql.watch.postgres.functions import literal

_ONE_AT_A_TIME = "SELECT pg_advisory_xact_lock(hashtext('asyncguard install'))"
# With no sequence, which would change what `lastval()` gives the writer.
_TABLES = {
    "asyncguard_outbox": """
        id uuid PRIMARY KEY DEFAULT gen_random_uuid(), due timestamptz NOT NULL DEFAULT clock_timestamp(),
        report text NOT NULL DEFAULT '[]', done text[] NOT NULL DEFAULT '{}'""",
    "asyncguard_followers": "name text PRIMARY KEY, seen timestamptz NOT NULL",
}
# A write waits for a locked outbox, whatever its own `lock_timeout`.
_FUNCTION = """
    CREATE OR REPLACE FUNCTION {name}() RETURNS {returns} LANGUAGE plpgsql
    SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = 0 AS {body}"""
_EVENTS = {
    "ddl_command_end": """
        'ALTER FUNCTION', 'ALTER POLICY', 'ALTER SCHEMA', 'ALTER TABLE', 'ALTER TYPE', 'ALTER VIEW',
        'CREATE FUNCTION', 'CREATE POLICY', 'CREATE TABLE', 'CREATE VIEW', 'REFRESH MATERIALIZED VIEW'""",
    "sql_drop": "'DROP MATERIALIZED VIEW', 'DROP POLICY', 'DROP SCHEMA', 'DROP TABLE', 'DROP TRIGGER'",
}
_TRANSITIONS = {
    "insert": "REFERENCING NEW TABLE new_rows",
    "update": "REFERENCING OLD TABLE old_rows NEW TABLE new_rows",
    "delete": "REFERENCING OLD TABLE old_rows",
}
_OUR_FUNCTIONS = """
    SELECT quote_ident(nspname) || '.' || quote_ident(proname), prosrc,
        EXISTS (SELECT FROM pg_trigger WHERE tgfoid = p.oid) OR proname = 'asyncguard_ddl'
    FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
    WHERE proname ~ '^asyncguard_(ddl|write_[0-9a-f]{16})$' ORDER BY proname"""


def install(connection: Connection) -> None:
    """It changes only what must change, so that running it again locks no table and drops no value."""
    if (version := connection.dialect.server_version_info or ()) < (13,):
        raise RuntimeError(f"install needs PostgreSQL 13 or later, not {'.'.join(map(str, version))}")
    rows(connection, _ONE_AT_A_TIME)
    home = catalog.home(connection) or rows(connection, "SELECT quote_ident(current_schema())")[0][0]
    has_changed = _put_tables(connection, home)
    wanted = _wanted_triggers(connection)
    for columns in {columns for _, columns in wanted}:
        _put_function(
            connection, _function_name(home, columns), "trigger", functions.for_writes(home, columns)
        )
    for table, columns in wanted:
        if table.installed() != [table.root_name, *columns] or not table.always_fires:
            _put_triggers(connection, home, table, columns)
            has_changed = True
    for name, _, is_used in rows(connection, _OUR_FUNCTIONS):
        if not is_used:
            rows(connection, f"DROP FUNCTION {name}()")
    _watch_ddl(connection, home)
    if has_changed:  # What is stored has the tags of the former pins, or was not watched.
        rows(connection, f"INSERT INTO {home}.asyncguard_outbox DEFAULT VALUES")


def uninstall(connection: Connection) -> None:
    for name, _, _ in rows(connection, _OUR_FUNCTIONS):
        rows(connection, f"DROP FUNCTION {name}() CASCADE")  # with its triggers
    if home := catalog.home(connection):
        rows(connection, f"DROP TABLE IF EXISTS {home}.asyncguard_outbox, {home}.asyncguard_followers")


def _put_tables(connection: Connection, home: str) -> bool:
    names = {f"{home}.{name}": columns for name, columns in _TABLES.items()}
    absent = [name for name in names if not rows(connection, f"SELECT to_regclass({literal(name)})")[0][0]]
    for name in absent:
        rows(connection, f"CREATE TABLE {name} ({names[name]})")
    return bool(absent)


def _wanted_triggers(connection: Connection) -> list[tuple[Relation, tuple[str, ...]]]:
    """Each table with its pins. A trigger that asks for the rows of a foreign partition fails the write."""
    found, (_, best) = catalog.relations(connection), catalog.pinnable(connection)
    rowless = {each.root for each in found if each.is_foreign}
    tables = {each.oid: each for each in found if each.is_ours}
    return [(each, () if each.root in rowless else tuple(best[each.root])) for each in tables.values()]


def _put_function(connection: Connection, name: str, returns: str, body: str) -> None:
    if (name, body) not in [row[:2] for row in rows(connection, _OUR_FUNCTIONS)]:
        rows(connection, _FUNCTION.format(name=name, returns=returns, body=literal(body)))
        # A trigger fires all the same. But any role could put it on a table of its own, and report at will.
        rows(connection, f"REVOKE ALL ON FUNCTION {name}() FROM PUBLIC")


def _put_triggers(connection: Connection, home: str, table: Relation, columns: tuple[str, ...]) -> None:
    call = f"{_function_name(home, columns)}({', '.join(map(literal, [table.root_name, *columns]))})"
    for verb in VERBS:
        rows(connection, f"DROP TRIGGER IF EXISTS asyncguard_{verb} ON {table.quoted}")
        rows(
            connection,
            f"CREATE TRIGGER asyncguard_{verb} AFTER {verb} ON {table.quoted}"
            f" {_TRANSITIONS.get(verb, '') if columns else ''} FOR EACH STATEMENT EXECUTE FUNCTION {call}",
        )
        # Also under `session_replication_role = replica`, which restores and bulk loaders set.
        rows(connection, f"ALTER TABLE {table.quoted} ENABLE ALWAYS TRIGGER asyncguard_{verb}")


def _watch_ddl(connection: Connection, home: str) -> None:
    """`ALTER ... USING` and a refresh fire no trigger of a table. Only a superuser may add one for them."""
    if not rows(connection, "SELECT current_setting('is_superuser')::boolean")[0][0]:
        return
    _put_function(connection, function := f"{home}.asyncguard_ddl", "event_trigger", functions.for_ddl(home))
    for event, tags in _EVENTS.items():
        if not rows(connection, f"SELECT 1 FROM pg_event_trigger WHERE evtname = 'asyncguard_{event}'"):
            rows(
                connection,
                f"CREATE EVENT TRIGGER asyncguard_{event} ON {event} WHEN TAG IN ({tags})"
                f" EXECUTE FUNCTION {function}()",
            )
            rows(connection, f"ALTER EVENT TRIGGER asyncguard_{event} ENABLE ALWAYS")


def _function_name(home: str, columns: tuple[str, ...]) -> str:
    return f"{home}.asyncguard_write_{blake2b(repr(columns).encode(), digest_size=8).hexdigest()}"
