"""Watching SQLite. Its triggers are temporary ones of each connection, so the file is not changed, and
other programs can write to it as before. Their writes are not seen.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from sqlalchemy import Connection, Engine, event

from asyncguard._sql.database import Heard
from asyncguard._sql.schema import LONGEST_VALUE, MOST_PINS, Kind, Schema, Table
from asyncguard._sql.statements import classify, code_of
from asyncguard._sql.written import Report

_HEARD = "asyncguard.heard"
_IS_DISARMED = "asyncguard.is_disarmed"
_TRIGGERS = "SELECT name FROM sqlite_temp_master WHERE type = 'trigger' AND name GLOB 'asyncguard *'"
_STATE = """
    SELECT schema_version, EXISTS (
        SELECT 1 FROM sqlite_temp_master WHERE name GLOB 'asyncguard ' || schema_version || ' *'
    ) FROM pragma_schema_version"""
_RELATIONS = """
    SELECT type, name, sql FROM sqlite_master
    WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*' AND sql NOT LIKE 'CREATE VIRTUAL %'"""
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
        self._replaces = False  # some constraint or trigger of the schema does
        # Here there is no transaction yet, whose rollback would take the triggers along.
        event.listen(engine, "checkout", lambda raw, record, _: self._arm(raw, record.info))

    def reflect(self, connection: Connection) -> Schema:
        relations = list(_relations(connection.connection))
        tables = {name.lower(): table for name, table in relations if isinstance(table, Table)}
        return Schema(
            "sqlite", tables, {name.lower(): query for name, query in relations if isinstance(query, str)}
        )

    def before_write(self, connection: Connection, sql: str) -> None:
        if classify(sql).alters:  # SQLite refuses to drop a column that a trigger names.
            _disarm(connection.connection)
            connection.info[_IS_DISARMED] = True
        elif connection.info.pop(_IS_DISARMED, False) or _HEARD not in connection.info:
            self._arm(connection.connection, connection.info)

    def take_heard(self, connection: Connection, sql: str) -> list[Heard]:
        if not (heard := connection.info.get(_HEARD)):
            return []
        reports, heard[:] = heard[:], []
        if self._replaces or _REPLACES.search(code_of(sql)):
            # REPLACE deletes rows and fires no trigger, unless a pragma changes how all triggers work.
            reports += [Report(table) for table in {report.table for report in reports}]
        return [(None, report) for report in reports]

    def _arm(self, raw: Any, info: dict[str, Any]) -> None:
        if _HEARD not in info:
            heard = info[_HEARD] = list[Report]()
            raw.create_function("asyncguard_report", -1, lambda *values: heard.append(_report(*values)))
        ((version, is_armed),) = _rows(raw, _STATE)
        if version != self._version:
            self._version = version
            self._replaces = any(
                _REPLACES.search(sql or "") for (sql,) in _rows(raw, "SELECT sql FROM sqlite_master")
            )
            self._on_new_schema()
        if not is_armed:
            _disarm(raw)
            for name, table in _relations(raw):
                for trigger in _triggers(name, table, version) if isinstance(table, Table) else ():
                    _rows(raw, trigger)


def _rows(raw: Any, sql: str, parameters: Any = ()) -> list[Any]:
    """Below SQLAlchemy, whose events and logs are for the application's statements."""
    cursor = raw.cursor()
    try:
        cursor.execute(sql, parameters)
        return list(cursor.fetchall())
    finally:
        cursor.close()


def _relations(raw: Any) -> Iterator[tuple[str, Table | str]]:
    """Each table, and the query of each view."""
    for kind, name, sql in _rows(raw, _RELATIONS):
        if kind == "view":
            yield name, _VIEW_QUERY.split(sql, maxsplit=1)[-1]
            continue
        columns = _rows(raw, _KEYED_COLUMNS, {"table": name})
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


def _report(table: str, *values: Any) -> Report:
    """For each pinned column come its name, its former value and its new one."""
    before, after = (
        [None if each is None else str(each)[:LONGEST_VALUE] for each in values[at::3]] for at in (1, 2)
    )
    return Report(table, values[::3], [before], [after])


def _disarm(raw: Any) -> None:
    for (name,) in _rows(raw, _TRIGGERS):
        _rows(raw, f"DROP TRIGGER temp.{_quoted(name)}")


def _quoted(name: str, quote: str = '"') -> str:
    return quote + name.replace(quote, quote * 2) + quote
