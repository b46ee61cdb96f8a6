"""What PostgreSQL's catalog says that a query may read."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence, Set

from sqlalchemy import Connection

from asyncguard._sql.drivers import raw_rows
from asyncguard._sql.reads.reader import Path
from asyncguard._sql.schema import Schema, Table
from asyncguard._sql.watch.postgres import installed
from asyncguard._sql.watch.postgres.installed import rows

# With no path, the text of a view names every schema. Making that text waits for a migration's locks.
_PREPARE = "SELECT set_config('search_path', '', true), set_config('lock_timeout', '1s', true)"
# What reads any other relation is not cached.
_RELATIONS = """
    SELECT c.oid::bigint, nspname::text, relname::text, relkind::text, CASE
        WHEN relkind = 'v' THEN pg_get_viewdef(c.oid)
        WHEN relrowsecurity THEN coalesce(
            (SELECT string_agg(pg_get_expr(polqual, polrelid), ' ') FROM pg_policy WHERE polrelid = c.oid), ''
        ) END
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND relname <> 'alembic_version'
        AND nspname !~ '^pg_' AND nspname NOT IN ('asyncguard', 'information_schema')"""
_PARENTS = "SELECT inhrelid::bigint, inhparent::bigint FROM pg_inherits"
_NEWEST = """
    SELECT max(oid)::bigint FROM pg_catalog.pg_class
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND relpersistence <> 't'"""
# One that is written in C reads no table, apart from the few that run a query which they are given.
_FUNCTIONS = """
    SELECT lower(proname), may_read,
        CASE WHEN may_read AND lanname IN ('sql', 'plpgsql')
            THEN coalesce(nullif(prosrc, ''), pg_get_functiondef(p.oid)) END,
        typtype IN ('c', 'p') AND pronargs - pronargdefaults <= 1
    FROM pg_proc p JOIN pg_language l ON l.oid = prolang LEFT JOIN pg_type t ON t.oid = proargtypes[0],
    LATERAL (
        SELECT (pronamespace <> 'pg_catalog'::regnamespace AND lanname NOT IN ('c', 'internal'))
            OR proname ~ '_to_xml|^(connectby|crosstab|dblink|lo_|ts_rewrite|ts_stat)'
    ) AS its (may_read)"""
_PATH = """
    SELECT pg_catalog.current_schemas(true)::text[], pg_catalog.current_setting('search_path'),
        current_user::text"""
_FIRST_ON_PATH = re.compile(r'\s*+(?:"((?:[^"]|"")*+)"|([^\s,]*+))')


def newest(connection: Connection) -> int:
    """Rises when a table or a view is added."""
    return int(raw_rows(connection.connection, _NEWEST)[0][0])


def path_of(connection: Connection) -> Path:
    ((namespaces, setting, user),) = raw_rows(connection.connection, _PATH)
    quoted, plain = _FIRST_ON_PATH.findall(setting)[0]
    first = quoted.replace('""', '"') or plain.lower()
    found = tuple(each for each in namespaces if not each.startswith("pg_temp"))
    return Path(found, user if first == "$user" else first)


def reflect(connection: Connection, *, hears_ddl: bool) -> Schema:
    """In a transaction of our own, whose settings it changes."""
    rows(connection, _PREPARE)
    found, children = rows(connection, _RELATIONS), rows(connection, _PARENTS)
    columns, watched = installed.columns(connection), installed.triggered(connection)
    # A query of a parent reads its children, and a write to it changes them.
    untriggered = _with_relatives({oid for oid, *_ in found} - watched.keys(), children)
    parents = Counter(child for child, _ in children)
    tangled = _with_relatives({child for child in parents if parents[child] > 1}, children)
    tables, views, opaque, unwatched = {}, {}, {}, set()
    namespaces: dict[str, list[str]] = defaultdict(list)
    seen = Counter(f"{namespace}.{name}" for _, namespace, name, *_ in found)
    for oid, namespace, name, kind, text in found:
        key = f"{namespace}.{name}"
        namespaces[name].append(namespace)
        if seen[key] > 1:  # "a.b"."c" and "a"."b.c"
            unwatched.add(key)
        elif kind == "v":
            views[key] = text
        elif kind == "m" and hears_ddl:  # Nothing else tells of a refresh.
            tables[key] = Table(key, {})
        elif oid in untriggered:
            unwatched.add(key)
        elif text is not None or oid in tangled:
            opaque[key] = text or ""
        else:  # Only the columns that the triggers report count, whatever the indexes are by now.
            tables[key] = Table.of(watched[oid].name, columns[oid], watched[oid].columns)
    return Schema("postgres", tables, views, unwatched, opaque, dict(namespaces), *_functions(connection))


def _with_relatives(members: Set[int], pairs: Sequence[Sequence[int]]) -> set[int]:
    found = set(members)
    while more := {each for pair in pairs if not found.isdisjoint(pair) for each in pair} - found:
        found |= more
    return found


def _functions(connection: Connection) -> tuple[dict[str, str | None], set[str], set[str]]:
    """The sources of those that may read a table, the rest, and those of the first kind that take a row."""
    sources: dict[str, str | None] = {}
    plain, of_rows = set(), set()
    for name, may_read, source, takes_a_row in rows(connection, _FUNCTIONS):
        if not may_read:
            plain.add(name)
            continue
        others = sources.get(name, "")
        sources[name] = None if source is None or others is None else f"{others} {source}"
        if takes_a_row:
            of_rows.add(name)
    return sources, plain - sources.keys(), of_rows
