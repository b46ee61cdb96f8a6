"""Reading the catalog."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from sqlalchemy import Connection

from asyncguard._sql.schema import MOST_PINS, Kind, Schema, Table
from asyncguard._sql.watch.database import OWN

VERBS = ("insert", "update", "delete", "truncate")

_KINDS: dict[str, Kind] = {
    "int2": "integer",
    "int4": "integer",
    "int8": "integer",
    "text": "text",
    "uuid": "uuid",
    "varchar": "text",
}
_USERS_SCHEMA = "nspname !~ '^pg_' AND nspname <> 'information_schema'"
_OUTBOX = """
    SELECT quote_ident(nspname), relowner FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relname = 'asyncguard_outbox' AND relkind = 'r' ORDER BY pg_class.oid LIMIT 1"""
_TABLES = f"""
    WITH RECURSIVE family (member, root) AS (
        SELECT oid, oid FROM pg_class
        WHERE relkind IN ('r', 'p') AND oid NOT IN (SELECT inhrelid FROM pg_inherits)
        UNION SELECT inhrelid, root FROM pg_inherits JOIN family ON inhparent = member
    )
    SELECT c.oid::bigint, c.relname::text, quote_ident(nspname) || '.' || quote_ident(c.relname),
        root::bigint, r.relname::text, c.relkind = 'f',
        c.relrowsecurity OR c.relkind = 'f' OR (SELECT count(*) > 1 FROM pg_inherits WHERE inhrelid = c.oid),
        c.relkind <> 'f' AND pg_has_role(
            coalesce((SELECT relowner FROM ({_OUTBOX}) outbox), quote_ident(current_user)::regrole::oid),
            c.relowner, 'USAGE'
        ) AND NOT EXISTS (
            SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e'
        ),
        ARRAY(
            SELECT tgargs FROM pg_trigger
            WHERE tgrelid = c.oid AND tgenabled IN ('A', 'O') AND tgname ~ '^asyncguard_({"|".join(VERBS)})$'
        ),
        c.oid NOT IN (SELECT tgrelid FROM pg_trigger WHERE tgenabled = 'O' AND tgname ~ '^asyncguard_')
    FROM family JOIN pg_class c ON c.oid = member JOIN pg_class r ON r.oid = root
    JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE {_USERS_SCHEMA}
        AND c.relname NOT IN ('alembic_version', 'asyncguard_followers', 'asyncguard_outbox')
    ORDER BY root"""
_COLUMNS = f"""
    SELECT attrelid::bigint, attname::text, typname::text, coalesce(
        (SELECT min(CASE WHEN indnkeyatts > 1 THEN 3 WHEN indisprimary THEN 0 ELSE 2 - indisunique::int END)
         FROM pg_index WHERE indrelid = attrelid AND indkey[0] = attnum),
        (SELECT min(4) FROM pg_constraint WHERE conrelid = attrelid AND contype = 'f' AND conkey[1] = attnum)
    ) AS rank
    FROM pg_attribute JOIN pg_class c ON c.oid = attrelid JOIN pg_namespace n ON n.oid = relnamespace
    JOIN pg_type t ON t.oid = atttypid AND typnamespace = 'pg_catalog'::regnamespace
    LEFT JOIN pg_collation l ON l.oid = attcollation
    WHERE relkind IN ('r', 'p') AND {_USERS_SCHEMA} AND attnum > 0 AND coalesce(collisdeterministic, true)
    ORDER BY rank, attnum"""
_OTHER_RELATIONS = f"""
    SELECT relname::text, CASE WHEN relkind = 'v' THEN pg_get_viewdef(c.oid) END
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('v', 'm', 'f') AND {_USERS_SCHEMA}"""
# No trigger tells of a foreign table, and only that of a superuser tells of a refresh.
_UNHEARD = """
    SELECT relname::text FROM pg_class WHERE relkind = 'f' OR relkind = 'm' AND NOT EXISTS (
        SELECT FROM pg_event_trigger WHERE evtname = 'asyncguard_ddl_command_end' AND evtenabled <> 'D'
    )"""
_NEWEST = "SELECT max(oid) FROM pg_class WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND relpersistence <> 't'"
# One that is written in C reads no table, apart from the few that run a query which they are given.
_FUNCTIONS = """
    SELECT lower(proname), bool_or(
        (pronamespace <> 'pg_catalog'::regnamespace AND lanname NOT IN ('c', 'internal'))
        OR proname ~ '_to_xml|^(connectby|crosstab|dblink|lo_|ts_rewrite|ts_stat)'
    ) FROM pg_proc JOIN pg_language l ON l.oid = prolang GROUP BY 1"""
_ROW_FUNCTIONS = """
    SELECT lower(proname) FROM pg_proc JOIN pg_type t ON t.oid = proargtypes[0]
    WHERE typtype IN ('c', 'p') AND pronargs - pronargdefaults <= 1"""


class Relation(NamedTuple):
    """A table, as the catalog has it."""

    oid: int
    name: str
    quoted: str  # with its schema
    root: int  # itself, unless it is a partition or inherits
    root_name: str
    is_foreign: bool
    is_opaque: bool  # what a query of it gives depends on more than its rows, or it has several parents
    is_ours: bool  # to put triggers on
    triggers: list[bytes]  # the arguments of each: the table's name in tags, and then its pins
    always_fires: bool

    def installed(self) -> list[str] | None:
        if len(self.triggers) != len(VERBS) or len(set(map(bytes, self.triggers))) != 1:
            return None
        return bytes(self.triggers[0]).decode().split("\0")[:-1]


def rows(connection: Connection, sql: str) -> list[Any]:
    # With no parameters, psycopg leaves a "%" alone.
    result = connection.exec_driver_sql(sql, execution_options=OWN | {"no_parameters": True})
    return list(result) if result.returns_rows else []


def home(connection: Connection) -> str | None:
    """The quoted name of the schema that has the outbox."""
    return next((name for name, _ in rows(connection, _OUTBOX)), None)


def newest(connection: Connection) -> object:
    """Changes when a table or a view is added."""
    return rows(connection, _NEWEST)[0][0]


def relations(connection: Connection) -> list[Relation]:
    return [Relation(*row) for row in rows(connection, _TABLES)]


def pinnable(connection: Connection) -> tuple[dict[int, dict[str, Kind]], dict[int, list[str]]]:
    """By table: the kinds of the columns that could be pinned, and those that are worth it."""
    kinds: dict[int, dict[str, Kind]] = defaultdict(dict)
    best: dict[int, list[str]] = defaultdict(list)
    for table, column, type_name, rank in rows(connection, _COLUMNS):
        if type_name in _KINDS:
            kinds[table][column] = _KINDS[type_name]
            if rank is not None and len(best[table]) < MOST_PINS:
                best[table].append(column)
    return kinds, best


def reflect(connection: Connection) -> Schema:
    found, is_installed = relations(connection), home(connection) is not None
    bare = _bare(found) if is_installed else found
    unwatched = _families_of(bare, found) | {name for (name,) in rows(connection, _UNHEARD)}
    watched = _tables([each for each in found if each.name not in unwatched], pinnable(connection)[0])
    meanings = _agreed([*watched, *rows(connection, _OTHER_RELATIONS)])
    tables = {name: each for name, each in meanings.items() if isinstance(each, Table)}
    views = {name: each for name, each in meanings.items() if isinstance(each, str)}
    missing = {each.quoted for each in bare if each.is_ours}
    return Schema("postgres", tables, views, unwatched, missing, *_functions(connection))


def _bare(found: list[Relation]) -> list[Relation]:
    """With no triggers, or with those that it had before it was attached to its parent."""
    of_roots = {each.oid: each.installed() for each in found if each.oid == each.root}
    return [
        each
        for each in found
        if each.installed() is None or (not each.is_opaque and each.installed() != of_roots.get(each.root))
    ]


def _families_of(bare: list[Relation], found: list[Relation]) -> set[str]:
    """A write to a partition by its name fires only its own triggers, so a family needs them all."""
    broken = {each.root for each in bare if not each.is_foreign}
    return {each.name for each in found if each.root in broken}


def _tables(found: list[Relation], kinds: dict[int, dict[str, Kind]]) -> Iterator[tuple[str, Table | None]]:
    """The pins are those that the triggers report, whatever the indexes are by now."""
    opaque = {each.root for each in found if each.is_opaque}
    for each in found:
        name, *columns = each.installed() or [each.root_name]
        pins = {column: kinds[each.oid][column] for column in columns if column in kinds[each.oid]}
        yield each.name, None if each.root in opaque else Table(name, pins)


def _agreed(meanings: list[tuple[str, Table | str | None]]) -> dict[str, Table | str | None]:
    """Namesakes in several schemas, as with one for each tenant, are one relation if they are alike."""
    agreed: dict[str, Table | str | None] = {}
    for name, meaning in meanings:
        agreed[name] = meaning if agreed.get(name, meaning) == meaning else None
    return agreed


def _functions(connection: Connection) -> tuple[set[str], set[str], set[str]]:
    """Those that may read a table, the rest, and those of the first kind that take a row."""
    may_read = dict(map(tuple, rows(connection, _FUNCTIONS)))
    reading = {name for name in may_read if may_read[name]}
    return (
        reading,
        may_read.keys() - reading,
        reading & {name for (name,) in rows(connection, _ROW_FUNCTIONS)},
    )
