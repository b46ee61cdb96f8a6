"""Watching SQLite. Its triggers are temporary ones of each connection, so the file is not changed, and
other programs can write to it as before. Their writes are not seen.

Virtual, temporary and attached tables have no triggers. What has read one goes with any write.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from sqlalchemy import Connection, Engine, SingletonThreadPool, StaticPool, event

from asyncguard._sql.drivers import in_transaction, raw_rows
from asyncguard._sql.schema import LONGEST_VALUE, MOST_PINS, Kind, Schema, Table
from asyncguard._sql.statements import classify, code_of
from asyncguard._sql.watch.database import Heard
from asyncguard._sql.watch.written import EVERYTHING, Report

_HEARD = "asyncguard.heard"  # by watch, as several caches may watch one engine
_IS_DISARMED = "asyncguard.is_disarmed"
_HAS_WRITTEN = "asyncguard.has_written"
_OTHER_DATABASES = "SELECT name FROM pragma_database_list WHERE name <> 'main'"
_TRIGGERS = "SELECT name FROM sqlite_temp_master WHERE type = 'trigger' AND name GLOB 'asyncguard *'"
_STATE = """
    SELECT schema_version, EXISTS (
        SELECT 1 FROM sqlite_temp_master WHERE name GLOB 'asyncguard ' || schema_version || ' *'
    ) FROM pragma_schema_version"""
# A virtual table keeps its data in tables that are named after it, which must have no triggers either.
_RELATIONS = """
    SELECT type, name, sql FROM sqlite_master own
    WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*' AND NOT EXISTS (
        SELECT 1 FROM sqlite_master
        WHERE sql LIKE 'CREATE VIRTUAL %' AND instr(own.name || '_', name || '_') = 1
    )"""
_KEYED_COLUMNS = """
    SELECT name, upper(type) FROM (
        SELECT name, type, CASE
            WHEN pk = 1 THEN 0
            ELSE coalesce(
                (SELECT min(2 - list."unique") FROM pragma_index_list(:table) list
                 WHERE own.name = (SELECT name FROM pragma_index_info(list.name) WHERE seqno = 0)),
                (SELECT 3 FROM pragma_foreign_key_list(:table) WHERE "from" = own.name)
            ) END AS rank
        FROM pragma_table_info(:table) own
    ) WHERE rank IS NOT NULL ORDER BY rank"""
_VIEW_QUERY = re.compile(r"\bas\b\s*+(?=[\s(]*+(?:select|values|with)\b)", re.IGNORECASE)
_REPLACES = re.compile(r"\breplace\b(?!\s*+\()", re.IGNORECASE)


class Sqlite:
    def __init__(self, engine: Engine, on_new_schema: Callable[[], None]) -> None:
        self._on_new_schema = on_new_schema
        self._version: int | None = None
        self._has_migrated = False  # and no commit has said so yet
        self._replaces = False  # some constraint or trigger of the schema does
        self._shares_connections = isinstance(engine.pool, SingletonThreadPool | StaticPool)
        event.listen(engine, "checkout", lambda raw, record, _: self._on_checkout(raw, record.info))

    def reflect(self, connection: Connection) -> Schema:
        raw = connection.connection
        elsewhere = {
            name.lower()
            for (database,) in raw_rows(raw, _OTHER_DATABASES)
            for (name,) in raw_rows(raw, f"SELECT name FROM {_quoted(database)}.sqlite_master")
        }
        found = {name.lower(): each for name, each in _relations(raw) if name.lower() not in elsewhere}
        tables = {name: table for name, table in found.items() if isinstance(table, Table)}
        return Schema("sqlite", tables, {name: each for name, each in found.items() if isinstance(each, str)})

    def has_new_tables(self, connection: Connection) -> bool:
        return False  # The first write to one says that anything may have changed.

    def before_write(self, connection: Connection, sql: str) -> None:
        statement, info = classify(sql), connection.info
        if statement.alters:  # SQLite refuses to drop a column that a trigger names.
            _disarm(connection.connection)
            info[_IS_DISARMED] = True
        elif info.pop(_IS_DISARMED, False) or self not in info.get(_HEARD, ()):
            self._arm(connection.connection, info)
        if statement.writes:
            info[_HAS_WRITTEN, self] = True

    def take_heard(self, connection: Connection, sql: str) -> list[Heard]:
        heard = connection.info.get(_HEARD, {}).get(self, [])
        reports, heard[:] = heard[:], []
        if reports and (self._replaces or _REPLACES.search(code_of(sql))):
            # REPLACE deletes rows and fires no trigger, unless a pragma changes how all triggers work.
            reports += [Report(table) for table in {report.table for report in reports}]
        if not sql and connection.info.pop((_HAS_WRITTEN, self), False):
            reports += self._missed(connection)
        return [(None, report) for report in reports]

    def _missed(self, connection: Connection) -> list[Report]:
        """Another connection may have changed the schema since this one was checked out.

        Asked only once we have written: a transaction that has read fails where it would wait for the lock.
        """
        if not self._is_armed(connection.connection):
            connection.info[_IS_DISARMED] = self._has_migrated = True
        has_migrated, self._has_migrated = self._has_migrated, False
        return [EVERYTHING] if has_migrated else []  # What is stored may have the tags of former pins.

    def _on_checkout(self, raw: Any, info: dict[Any, Any]) -> None:
        self._arm(raw, info)
        if not self._shares_connections and in_transaction(getattr(raw, "driver_connection", raw)):
            raw.commit()  # `autocommit=False` is always in a transaction, which must not begin with a read.

    def _arm(self, raw: Any, info: dict[Any, Any]) -> None:
        if _HEARD not in info:
            raw.create_function("asyncguard_report", -1, partial(_hear, info.setdefault(_HEARD, {})))
        info[_HEARD].setdefault(self, [])
        if not self._is_armed(raw):
            _disarm(raw)
            ((version, _),) = raw_rows(raw, _STATE)
            for name, table in _relations(raw):
                for trigger in _triggers(name, table, version) if isinstance(table, Table) else ():
                    raw_rows(raw, trigger)

    def _is_armed(self, raw: Any) -> bool:
        ((version, is_armed),) = raw_rows(raw, _STATE)
        if version != self._version:
            self._has_migrated |= self._version is not None
            self._version = version
            self._replaces = any(
                _REPLACES.search(sql or "") for (sql,) in raw_rows(raw, "SELECT sql FROM sqlite_master")
            )
            self._on_new_schema()
        return bool(is_armed)


def _relations(raw: Any) -> Iterator[tuple[str, Table | str]]:
    """Each table, and the query of each view."""
    for kind, name, sql in raw_rows(raw, _RELATIONS):
        if kind == "view":
            yield name, _VIEW_QUERY.split(sql, maxsplit=1)[-1]
            continue
        columns = raw_rows(raw, _KEYED_COLUMNS, {"table": name})
        pins = [(column.lower(), pin) for column, declared in columns if (pin := _kind(declared, sql))]
        yield name, Table(name.lower(), dict(pins[:MOST_PINS]))


def _kind(declared: str, table_sql: str) -> Kind | None:
    """By SQLite's rules of affinity. No pragma gives a column's collation, so any in the table counts."""
    if "INT" in declared:
        return "integer"
    is_text = any(word in declared for word in ("CHAR", "CLOB", "TEXT"))
    return "text" if is_text and "COLLATE" not in table_sql.upper() else None


def _triggers(name: str, table: Table, version: int) -> Iterator[str]:
    for verb, rows in (("INSERT", (None, "NEW")), ("UPDATE", ("OLD", "NEW")), ("DELETE", ("OLD", None))):
        values = [_quoted(table.name, "'")]
        for column in table.pins:
            values += [_quoted(column, "'"), *(f"{row}.{_quoted(column)}" if row else "NULL" for row in rows)]
        yield (
            f"CREATE TEMP TRIGGER {_quoted(f'asyncguard {version} {verb} {name}')} AFTER {verb}"
            f" ON main.{_quoted(name)} BEGIN SELECT asyncguard_report({', '.join(values)}); END"
        )


def _hear(of_each_watch: dict[Sqlite, list[Report]], table: str, *values: Any) -> None:
    """For each pinned column come its name, its former value and its new one."""
    before, after = (
        [None if each is None else str(each)[:LONGEST_VALUE] for each in values[at::3]] for at in (1, 2)
    )
    for heard in of_each_watch.values():
        heard.append(Report(table, values[::3], [before], [after]))


def _disarm(raw: Any) -> None:
    for (name,) in raw_rows(raw, _TRIGGERS):
        raw_rows(raw, f"DROP TRIGGER temp.{_quoted(name)}")


def _quoted(name: str, quote: str = '"') -> str:
    return quote + name.replace(quote, quote * 2) + quote
