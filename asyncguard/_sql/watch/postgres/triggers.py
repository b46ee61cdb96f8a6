"""Installing and removing the triggers and the outbox. Only what must change is changed, or locked."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from hashlib import blake2b
from typing import NamedTuple

from sqlalchemy import Connection

from asyncguard._sql.schema import columns_to_report
from asyncguard._sql.watch.postgres import functions, installed
from asyncguard._sql.watch.postgres.functions import literal
from asyncguard._sql.watch.postgres.installed import OUR_FUNCTION, VERBS, Table, Triggered, rows

logger = logging.getLogger("asyncguard")

_PATIENCE = 20  # seconds for which to keep trying for a lock
# One statement, so that it is whole under autocommit too. All the locks of an attempt share one deadline,
# well under `deadlock_timeout`: so it is we who give way, before any writer is taken for a deadlock's victim.
_CHANGE = """
    DECLARE
        former text := current_setting('lock_timeout');
        longest interval := least(current_setting('deadlock_timeout')::interval / 2, '0.4 s');
        give_up timestamptz; deadline timestamptz; name text;
    BEGIN
        PERFORM pg_advisory_xact_lock(hashtext('asyncguard install'));
        PERFORM set_config('asyncguard.installing', 'on', true);
        give_up := clock_timestamp() + interval '{patience} s';
        LOOP
            deadline := clock_timestamp() + longest * (0.1 + 0.9 * random() ^ 4);
            BEGIN
                PERFORM set_config('lock_timeout', ceil(1000 * date_part('epoch', longest))::text, true);
                FOREACH name IN ARRAY ARRAY[{locks}]::text[] LOOP
                    PERFORM set_config('lock_timeout', greatest(
                        1, 1000 * date_part('epoch', deadline - clock_timestamp())
                    )::int::text, true);
                    EXECUTE 'LOCK ' || name;
                END LOOP;
                {statements};
                EXIT;
            EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
                IF clock_timestamp() > give_up THEN
                    RAISE lock_not_available USING MESSAGE = 'asyncguard could not lock '
                        || coalesce(split_part(name, ' IN ', 1), 'its outbox')
                        || ' without holding up its writers. Try again when no long transaction or vacuum'
                        || ' uses it, on a connection in autocommit, which locks one table at a time: in'
                        || ' Alembic, inside op.get_context().autocommit_block()';
                END IF;
            END;
            PERFORM pg_sleep(0.05 * random());
        END LOOP;
        PERFORM set_config('lock_timeout', former, true), set_config('asyncguard.installing', '', true);
    END"""
# A row gets its id from a writer that hears of it, or else when it is first taken.
# The outbox has no sequence, which would change what `lastval()` gives the writer. A crash empties both
# tables, so that each follower finds itself struck off, and drops everything.
_RELATIONS = {
    "outbox": """UNLOGGED TABLE asyncguard.outbox (
        id uuid, due timestamptz, report text DEFAULT '[]', done text[] DEFAULT '{}',
        taken jsonb DEFAULT '{}', awaits xid8)""",
    "followers": """UNLOGGED TABLE asyncguard.followers (
        name text PRIMARY KEY, identity text NOT NULL, seen bigint NOT NULL)""",
    "heartbeat": "SEQUENCE asyncguard.heartbeat",
}
_SHAPES = {
    "outbox": "id due report done taken awaits",
    "followers": "name identity seen",
    "heartbeat": "last_value log_cnt is_called",
}
_FOUND_SHAPES = """
    SELECT relname::text, string_agg(attname, ' ' ORDER BY attnum)
    FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0
    WHERE relnamespace = to_regnamespace('asyncguard') GROUP BY 1"""
# Default privileges would let a role read values from tables that it may not read.
_REVOKE = """
    FOR name IN SELECT DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        FROM pg_class, aclexplode(relacl) WHERE oid = 'asyncguard.{0}'::regclass AND grantee <> relowner
    LOOP EXECUTE 'REVOKE ALL ON asyncguard.{0} FROM ' || name; END LOOP"""
# Those as whom the triggers run, and those who followed the outbox of the former release.
_ROLES = f"""
    SELECT string_agg(DISTINCT role::regrole::text, ', ') FROM (
        SELECT proowner FROM pg_proc WHERE {OUR_FUNCTION} AND pronamespace = to_regnamespace('asyncguard')
        UNION SELECT grantee FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        WHERE relname = 'asyncguard_outbox' AND privilege_type = 'DELETE' AND grantee <> 0
    ) roles (role)
    WHERE NOT has_schema_privilege(role, 'asyncguard', 'usage') OR EXISTS (
        SELECT FROM unnest(ARRAY['outbox', 'followers', 'heartbeat']) name
        WHERE NOT has_table_privilege(role, 'asyncguard.' || name, 'update')
    )"""
# A write waits for a locked outbox, whatever its own `lock_timeout`. Its trigger fires without the right to
# the function, with which any role could put it on a table of its own, and report at will.
_FUNCTION = """
    CREATE OR REPLACE FUNCTION asyncguard.{name}() RETURNS {returns} LANGUAGE plpgsql
    SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = 0 AS {body};
    REVOKE ALL ON FUNCTION asyncguard.{name}() FROM PUBLIC"""
_CONDITION = f"""
    CREATE OR REPLACE FUNCTION asyncguard.count_row(text) RETURNS boolean LANGUAGE plpgsql
    AS {literal(functions.COUNT_ROW)}; GRANT EXECUTE ON FUNCTION asyncguard.count_row(text) TO PUBLIC"""
_HAS_CONDITION = f"""
    SELECT 1 FROM pg_proc WHERE oid = to_regprocedure('asyncguard.count_row(text)')
        AND prosrc = {literal(functions.COUNT_ROW)} AND has_function_privilege('public', oid, 'execute')"""
_FUNCTIONS = f"""
    SELECT format('%I.%I', nspname, proname), prosrc, p.oid IN (
        SELECT tgfoid FROM pg_trigger UNION SELECT evtfoid FROM pg_event_trigger
    ) FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
    WHERE {OUR_FUNCTION} OR proname ~ '^asyncguard_(ddl|write_[0-9a-f]{{16}})$'"""
_EVENTS = {
    "ddl_command_end": """WHEN TAG IN (
        'ALTER FOREIGN TABLE', 'ALTER FUNCTION', 'ALTER MATERIALIZED VIEW', 'ALTER POLICY', 'ALTER SCHEMA',
        'ALTER TABLE', 'ALTER TYPE', 'ALTER VIEW', 'CREATE FOREIGN TABLE', 'CREATE FUNCTION',
        'CREATE MATERIALIZED VIEW', 'CREATE POLICY', 'CREATE TABLE', 'CREATE TABLE AS', 'CREATE VIEW',
        'REFRESH MATERIALIZED VIEW', 'SELECT INTO', 'ALTER INDEX')""",
    "sql_drop": "",
}
_EVENT_TRIGGERS = """
    SELECT evtname::text, format('%I.%I', nspname, proname), evtenabled = 'A'
    FROM pg_event_trigger JOIN pg_proc p ON p.oid = evtfoid JOIN pg_namespace n ON n.oid = pronamespace
    WHERE evtname ~ '^asyncguard_'"""
_TRANSACTION = "SELECT pg_current_xact_id()::text"
_FORMER_TABLES = """
    SELECT relname::text, format('%I.%I', nspname, relname)
    FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relname IN ('asyncguard_outbox', 'asyncguard_followers') AND relkind = 'r'"""


class _Wanted(NamedTuple):
    reports: Triggered
    function: str
    source: str


def install(connection: Connection, exclude: Sequence[str]) -> None:
    if (version := connection.dialect.server_version_info or ()) < (13,):
        raise RuntimeError(f"install needs PostgreSQL 13 or later, not {'.'.join(map(str, version))}")
    rows(connection, "SELECT pg_advisory_xact_lock(hashtext('asyncguard install'))")
    _put_outbox(connection)
    tables = installed.tables(connection)
    wanted = _wanted(connection, tables, _left_out(tables, exclude))
    _put_functions(connection, "trigger", {each.function: each.source for each in wanted.values()})
    _put_event_triggers(connection, is_wanted=True)
    if roles := rows(connection, _ROLES)[0][0]:
        _change(connection, [installed.grant(roles)])
    _put_triggers(connection, tables, wanted)
    _retire_former_outbox(connection)
    _drop_unused_functions(connection)


def uninstall(connection: Connection) -> None:
    _put_event_triggers(connection, is_wanted=False)
    _put_triggers(connection, installed.tables(connection), {})
    _drop_unused_functions(connection)
    tables = ["asyncguard.outbox", "asyncguard.followers", *_former_tables(connection).values()]
    if_empty = "BEGIN DROP SCHEMA IF EXISTS asyncguard; EXCEPTION WHEN dependent_objects_still_exist THEN END"
    drops = [f"DROP TABLE IF EXISTS {', '.join(tables)}", "DROP SEQUENCE IF EXISTS asyncguard.heartbeat"]
    _change(connection, [*drops, "DROP FUNCTION IF EXISTS asyncguard.count_row(text)", if_empty])


def _change(connection: Connection, statements: Sequence[str], locks: Iterable[str] = ()) -> None:
    if statements:
        body = _CHANGE.format(
            patience=_PATIENCE, locks=", ".join(map(literal, locks)), statements=";\n".join(statements)
        )
        rows(connection, f"DO {literal(body)}")


def _put_outbox(connection: Connection) -> None:
    shapes = dict(map(tuple, rows(connection, _FOUND_SHAPES)))
    statements = [] if shapes else ["CREATE SCHEMA IF NOT EXISTS asyncguard"]
    for name, definition in _RELATIONS.items():
        if shapes.get(name) != _SHAPES[name]:
            kind = "SEQUENCE" if name == "heartbeat" else "TABLE"
            statements += [f"DROP {kind} IF EXISTS asyncguard.{name}", f"CREATE {definition}"]
            statements.append(_REVOKE.format(name))
    if not rows(connection, _HAS_CONDITION):
        statements.append(_CONDITION)
    _change(connection, statements)


def _left_out(tables: list[Table], exclude: Sequence[str]) -> set[int]:
    """Roots, as a family is left out as a whole."""
    roots = {table.root for table in tables if not table.is_ours}
    for pattern in exclude:
        if not (matches := {table.root for table in tables if _matches(table.name, pattern)}):
            logger.warning("install was told to exclude %r, but no table has such a name", pattern)
        roots |= matches
    return roots


def _wanted(connection: Connection, tables: list[Table], left_out: set[int]) -> dict[int, _Wanted]:
    """By oid. A family is reported as its root is."""
    columns, of_roots = installed.columns(connection), {}
    for root in (table for table in tables if table.oid == table.root and table.oid not in left_out):
        reported = columns_to_report(own := columns[root.oid])
        source = functions.for_writes(reported, [each.name for each in own])
        # With the types, as a session keeps its plans for a function when the type of a column changes.
        function = f"asyncguard_report_{_digest((source, [each.type_id for each in own]))}"
        of_roots[root.oid] = _Wanted(Triggered(root.name, reported), function, source)
    return {table.oid: of_roots[table.root] for table in tables if table.root in of_roots}


def _matches(name: str, pattern: str) -> bool:
    pattern = pattern.strip().replace('"', "").lower()
    return fnmatchcase(name.lower(), pattern if "." in pattern else f"*.{pattern}")


def _put_functions(connection: Connection, returns: str, sources: dict[str, str]) -> None:
    found = {name: source for name, source, _ in rows(connection, _FUNCTIONS)}
    absent = {name: source for name, source in sources.items() if found.get(f"asyncguard.{name}") != source}
    _change(
        connection,
        [_FUNCTION.format(name=name, returns=returns, body=literal(body)) for name, body in absent.items()],
    )


def _drop_unused_functions(connection: Connection) -> None:
    unused = [name for name, _, is_used in rows(connection, _FUNCTIONS) if not is_used]
    _change(connection, [f"DROP FUNCTION IF EXISTS {name}()" for name in unused])


def _put_event_triggers(connection: Connection, *, is_wanted: bool) -> None:
    """`ALTER ... USING` and a refresh fire no trigger of a table. Only a superuser may add one for them."""
    if not rows(connection, "SELECT current_setting('is_superuser')::boolean")[0][0]:
        return
    function, events = "asyncguard_report_ddl", _EVENTS if is_wanted else {}
    _put_functions(connection, "event_trigger", {function: functions.for_ddl()} if is_wanted else {})
    found = set(map(tuple, rows(connection, _EVENT_TRIGGERS)))
    if found != {(f"asyncguard_on_{event}", f"asyncguard.{function}", True) for event in events}:
        statements = [f"DROP EVENT TRIGGER IF EXISTS {name}" for name, _, _ in found]
        for event, tags in events.items():
            statements += [
                f"DROP EVENT TRIGGER IF EXISTS asyncguard_on_{event}",
                f"CREATE EVENT TRIGGER asyncguard_on_{event} ON {event} {tags}"
                f" EXECUTE FUNCTION asyncguard.{function}()",
                f"ALTER EVENT TRIGGER asyncguard_on_{event} ENABLE ALWAYS",
                "INSERT INTO asyncguard.outbox DEFAULT VALUES",  # for what they have missed
            ]
        _change(connection, statements)


def _put_triggers(connection: Connection, tables: list[Table], wanted: dict[int, _Wanted]) -> None:
    """All at once in a transaction, which keeps its locks. Under autocommit, one family at a time."""
    tables = [table for table in tables if table.is_ours]
    wrong = {table.root for table in tables if not _is_right(table, wanted.get(table.oid))}
    is_autocommit = rows(connection, _TRANSACTION) != rows(connection, _TRANSACTION)
    groups: dict[int, dict[int, Table]] = defaultdict(dict)
    for table in tables:
        if table.root in wrong:
            groups[table.root if is_autocommit else 0][table.oid] = table
    ((has_outbox,),) = rows(connection, "SELECT to_regclass('asyncguard.outbox') IS NOT NULL")
    former = _former_tables(connection).get("asyncguard_outbox")
    for group in groups.values():
        members = list(group.values())
        # Dropping a trigger also bars readers. To take that lock later would be to wait a second time.
        locks = [
            f"{each.quoted} IN {'ACCESS' if each.own_triggers else 'SHARE ROW'} EXCLUSIVE MODE"
            for each in members
        ]
        statements = list(_replacing(members, wanted))
        if has_outbox:
            statements.append(_reporting(members))
        if former:  # on which its followers read the catalog again, and stop caching these tables
            statements.append(f"INSERT INTO {former} DEFAULT VALUES")
        _change(connection, statements, locks)


def _replacing(tables: list[Table], wanted: dict[int, _Wanted]) -> Iterable[str]:
    for table in tables:
        yield from (f"DROP TRIGGER IF EXISTS {name} ON {table.quoted}" for name in table.own_triggers)
    for table in tables:
        if table.oid in wanted:
            yield from _creating(table, wanted[table.oid])


def _reporting(tables: list[Table]) -> str:
    """What is stored has the tags of the former columns, or must no longer be cached."""
    names = {table.name for table in tables} | {it.name for table in tables if (it := table.triggered())}
    reports = ", ".join(f"({functions.altered(literal(name))})" for name in names)
    return f"INSERT INTO asyncguard.outbox (report) VALUES {reports}"


def _is_right(table: Table, wanted: _Wanted | None) -> bool:
    if wanted is None:
        return not table.own_triggers
    return (table.triggered(), table.functions, table.enabled) == (wanted.reports, [wanted.function], "A")


def _creating(table: Table, wanted: _Wanted) -> Iterable[str]:
    """Row triggers, which unlike transition tables need no temporary file and see a row change partitions.

    A partition gets them from its parent. Their names are the family's own, or a table that has them
    could not be attached to another.
    """
    arguments = ", ".join(map(literal, [wanted.reports.name, *wanted.reports.columns]))
    for verb in ("truncate",) if table.is_partition else VERBS:
        name = f"asyncguard_{verb}_{_digest(wanted.reports.name)}"
        counter = literal(f"asyncguard.{name}")
        level = "STATEMENT" if verb == "truncate" else f"ROW WHEN (asyncguard.count_row({counter}))"
        yield f"DROP TRIGGER IF EXISTS {name} ON {table.quoted}"  # Another install may have just made it.
        yield (
            f"CREATE TRIGGER {name} AFTER {verb} ON {table.quoted} FOR EACH {level}"
            f" EXECUTE FUNCTION asyncguard.{wanted.function}({arguments})"
        )
        # Also under `session_replication_role = replica`, which restores and bulk loaders set.
        yield f"ALTER TABLE {table.quoted} ENABLE ALWAYS TRIGGER {name}"


def _retire_former_outbox(connection: Connection) -> None:
    """Once no trigger writes to it, and no process of the former release needs its last rows."""
    former = _former_tables(connection)
    if len(former) < 2 or rows(connection, "SELECT 1 FROM pg_trigger WHERE tgname = 'asyncguard_insert'"):
        return
    if not rows(
        connection, f"SELECT 1 FROM {former['asyncguard_followers']} WHERE seen > now() - '30 s'::interval"
    ):
        _change(connection, [f"DROP TABLE {name}" for name in former.values()], former.values())


def _former_tables(connection: Connection) -> dict[str, str]:
    return dict(map(tuple, rows(connection, _FORMER_TABLES)))


def _digest(value: object) -> str:
    return blake2b(repr(value).encode(), digest_size=6).hexdigest()
