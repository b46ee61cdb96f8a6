"""What `install` has left in a database, and whether that is still in order."""

from collections import defaultdict
from typing import Any, NamedTuple

from sqlalchemy import Connection

from asyncguard._sql.schema import Column, Kind

OWN = "asyncguard_own"  # the execution option of our own statements, which a watch passes over
VERBS = ("insert", "update", "delete", "truncate")
_KINDS: dict[str, Kind] = {
    "int2": "integer",
    "int4": "integer",
    "int8": "integer",
    "text": "text",
    "uuid": "uuid",
    "varchar": "text",
}
OUR_FUNCTION = "proname ~ '^asyncguard_report_'"

_TABLES = """
    WITH RECURSIVE family (member, root) AS (
        SELECT oid, oid FROM pg_class
        WHERE relkind IN ('r', 'p') AND oid NOT IN (SELECT inhrelid FROM pg_inherits)
        UNION SELECT inhrelid, root FROM pg_inherits JOIN family ON inhparent = member
    )
    SELECT c.oid::bigint, nspname || '.' || c.relname, format('%I.%I', nspname, c.relname), root::bigint,
        c.relispartition, pg_has_role(c.relowner, 'USAGE') AND NOT EXISTS (
            SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e'
        ),
        coalesce(names, '{}'), coalesce(own_names, '{}'), arguments, functions, coalesce(enabled, '')
    FROM family JOIN pg_class c ON c.oid = member JOIN pg_namespace n ON n.oid = relnamespace, LATERAL (
        SELECT array_agg(tgname::text) FILTER (WHERE pronamespace = to_regnamespace('asyncguard')) names,
            array_agg(tgname::text) FILTER (WHERE tgparentid = 0) own_names,
            array_agg(DISTINCT tgargs) arguments, array_agg(DISTINCT proname::text) functions,
            string_agg(DISTINCT tgenabled::text, '') enabled
        FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid WHERE tgrelid = c.oid AND tgname ~ '^asyncguard_'
    ) triggers
    WHERE nspname !~ '^pg_' AND nspname NOT IN ('information_schema', 'asyncguard') AND c.relkind <> 'f'
        AND c.relname NOT IN ('alembic_version', 'asyncguard_followers', 'asyncguard_outbox')
    ORDER BY root"""
# The fields of a `Column`. A constraint does not hold across the children that inherit from its table.
_COLUMNS = """
    SELECT attrelid::bigint, attname::text,
        CASE WHEN typnamespace = 'pg_catalog'::regnamespace AND coalesce(collisdeterministic, true)
            THEN typname::text END,
        coalesce(
            (SELECT min(CASE WHEN indnkeyatts > 1 THEN 3 ELSE 2 - indisunique::int - indisprimary::int END)
             FROM pg_index WHERE indrelid = attrelid AND indkey[0] = attnum),
            (SELECT min(4) FROM pg_constraint
             WHERE conrelid = attrelid AND contype = 'f' AND conkey[1] = attnum)
        ),
        (SELECT array_position(conkey, attnum) FROM pg_constraint
         WHERE conrelid = attrelid AND contype = 'p'),
        (relkind = 'p' OR NOT relhassubclass) AND EXISTS (
            SELECT FROM pg_constraint
            WHERE conrelid = attrelid AND contype IN ('p', 'u') AND conkey = ARRAY[attnum]
        ),
        false, attgenerated = 'v', atttypid::bigint
    FROM pg_attribute JOIN pg_class c ON c.oid = attrelid JOIN pg_type t ON t.oid = atttypid
    LEFT JOIN pg_collation l ON l.oid = attcollation
    WHERE relkind IN ('r', 'p') AND relnamespace <> 'pg_catalog'::regnamespace AND attnum > 0
    ORDER BY attnum"""
# A restore makes the outbox anew. A copy is another database, or runs on a server that started at another
# time, as does a standby that takes over. `xmin` changes if the outbox was away or barred for a moment.
_STATE = f"""
    WITH ours AS (
        SELECT c.oid, relkind, relnamespace, concat_ws(' ', n.xmin, c.oid, c.xmin) AS version
        FROM pg_namespace n JOIN pg_class c ON n.oid = relnamespace
        WHERE nspname = 'asyncguard' AND relname IN ('outbox', 'followers', 'heartbeat')
            -- A restore adds the key last, and fails if a follower has signed in twice by then.
            AND (relname <> 'followers' OR c.oid IN (
                SELECT indrelid FROM pg_index WHERE indisprimary
            ))
    ), barred AS (
        SELECT role FROM ours, (
            SELECT proowner FROM pg_proc WHERE {OUR_FUNCTION}
                AND pronamespace IN (SELECT relnamespace FROM ours)
            UNION SELECT oid FROM pg_roles WHERE rolname = current_user
        ) roles (role), unnest(ARRAY['select', 'insert', 'update', 'delete']) verb
        WHERE NOT has_schema_privilege(role, relnamespace, 'usage')
            OR (relkind = 'r' OR verb IN ('select', 'update')) AND NOT has_table_privilege(role, oid, verb)
    )
    SELECT count(*) = 3, concat_ws(
            ' ', extract(epoch FROM pg_postmaster_start_time()),
            (SELECT oid FROM pg_database WHERE datname = current_database()),
            string_agg(version, ' ' ORDER BY oid)
        ),
        (SELECT string_agg(DISTINCT role::regrole::text, ', ') FROM barred),
        (SELECT count(*) = 2 FROM pg_event_trigger WHERE evtname ~ '^asyncguard_on_' AND evtenabled = 'A')
    FROM ours"""


class Triggered(NamedTuple):
    """How the writes to a table are reported."""

    name: str  # "schema.table" of its root, as of the last `install`
    columns: tuple[str, ...]


class Table(NamedTuple):
    oid: int
    name: str  # with its schema
    quoted: str
    root: int  # itself, unless it is a partition or inherits
    is_partition: bool
    is_ours: bool  # to put triggers on
    # Of the triggers that any release has put on it:
    triggers: list[str]  # those whose function is where it belongs
    own_triggers: list[str]  # all but those that a partition has from its parent
    arguments: list[bytes] | None
    functions: list[str] | None
    enabled: str  # A: always. O: except for a session that plays a replica.

    def triggered(self) -> Triggered | None:
        is_whole = len(self.triggers) == len(VERBS) and set(self.enabled) <= {"A", "O"}
        if not is_whole or self.arguments is None or len(self.arguments) != 1:
            return None
        name, *columns = bytes(self.arguments[0]).decode().split("\0")[:-1]
        return Triggered(name, tuple(columns))


class State(NamedTuple):
    identity: str | None  # None: writes may go unreported, so nothing may be cached
    problem: str = ""  # why, with the cure
    hears_ddl: bool = False  # whether the triggers that only a superuser can add are there


def rows(connection: Connection, sql: str) -> list[Any]:
    # With no parameters, psycopg leaves a "%" alone.
    result = connection.exec_driver_sql(sql, execution_options={OWN: True, "no_parameters": True})
    return list(result) if result.returns_rows else []


def tables(connection: Connection) -> list[Table]:
    """One that has several parents is listed for each root."""
    return [Table(*row) for row in rows(connection, _TABLES)]


def columns(connection: Connection) -> defaultdict[int, list[Column]]:
    found = defaultdict(list)
    for oid, name, type_name, *rest in rows(connection, _COLUMNS):
        found[oid].append(Column(name, _KINDS.get(type_name), *rest))
    return found


def triggered(connection: Connection) -> dict[int, Triggered]:
    """By oid. A write to a child by its name fires only its own triggers, so a family needs them all."""
    found = tables(connection)
    reported = {table.oid: table.triggered() for table in found}
    allowed = defaultdict(set)
    for table in found:
        allowed[table.oid].add(reported.get(table.root))
    broken = {table.root for table in found if reported[table.oid] not in allowed[table.oid] - {None}}
    unwatched = {table.oid for table in found if table.root in broken}
    return {oid: each for oid, each in reported.items() if each is not None and oid not in unwatched}


def state(connection: Connection) -> State:
    """Of a primary, for the connection's role."""
    ((is_whole, identity, barred, hears_ddl),) = rows(connection, _STATE)
    if not is_whole:
        return State(None, "asyncguard.outbox is missing. Call asyncguard.sqlalchemy.install(connection)")
    if barred:
        return State(None, f"{barred} may not use the outbox. As its owner, run: {grant(barred)}")
    return State(identity, hears_ddl=hears_ddl)


def grant(roles: str) -> str:
    return (
        f"GRANT USAGE ON SCHEMA asyncguard TO {roles};"
        f" GRANT ALL ON asyncguard.outbox, asyncguard.followers, asyncguard.heartbeat TO {roles}"
    )
