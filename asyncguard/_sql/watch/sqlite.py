"""Watching SQLite. Its triggers are temporary ones of each connection, so the file is not changed, and
other programs can write to it as before. Their writes are not seen.

Virtual, temporary and attached tables have no triggers. What has read one goes with any write.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import Connection, Engine, SingletonThreadPool, StaticPool, event

from asyncguard._sql.drivers import in_transaction, raw_rows
from asyncguard._sql.schema import LONGEST_VALUE, Column, Kind, Schema, Table, columns_to_report, quoted
from asyncguard._sql.statements import classify, code_of
from asyncguard._sql.watch.reports import EVERYTHING, Heard, Report, Reports

_REPORTER = "asyncguard.reporter"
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
# The fields of a `Column`. A primary key may hold NULL, unless it is the rowid, which has no index.
_COLUMNS = """
    WITH list AS (SELECT * FROM pragma_index_list(:table, 'main')),
        own AS (
            SELECT *, pk AND NOT EXISTS (SELECT 1 FROM list WHERE origin = 'pk') AS is_rowid
            FROM pragma_table_xinfo(:table, 'main')
        )
    SELECT name, upper(type), CASE WHEN hidden THEN NULL WHEN pk = 1 THEN 0 ELSE coalesce(
        (SELECT min(2 - "unique") FROM list
         WHERE own.name = (SELECT name FROM pragma_index_info(list.name, 'main') WHERE seqno = 0)),
        (SELECT 3 FROM pragma_foreign_key_list(:table, 'main') WHERE "from" = own.name)
    ) END, pk, is_rowid OR EXISTS (
        SELECT 1 FROM list WHERE "unique" AND NOT partial AND own.name = (
            SELECT max(name) FROM pragma_index_info(list.name, 'main') GROUP BY NULL HAVING count(*) = 1
        )
    ), NOT ("notnull" OR is_rowid) FROM own ORDER BY cid"""
_MOST_REPORTED = 50  # columns. Each is two arguments of a function, which may have 127.
_MOST_TERMS = 100  # in a row. An expression may be 1,000 deep.
_VIEW_QUERY = re.compile(r"\bas\b\s*+(?=[\s(]*+(?:select|values|with)\b)", re.IGNORECASE)
_REPLACES = re.compile(r"\breplace\b(?!\s*+\()", re.IGNORECASE)


class _Layout(NamedTuple):
    table: str
    reported: tuple[str, ...]
    columns: tuple[str, ...]
    encoding: str


class _Reporter:
    """The function that the triggers of one connection call."""

    def __init__(self) -> None:
        self.heard: dict[Sqlite, Reports] = {}  # Several caches may watch one engine.
        self._layouts: list[_Layout] = []  # Former ones stay, as a rollback brings their triggers back.

    def number_of(self, layout: _Layout) -> int:
        if layout not in self._layouts:
            self._layouts.append(layout)
        return self._layouts.index(layout)

    def __call__(self, number: int, flags: str | None, *values: Any) -> None:
        """An update has a flag for whether each column has changed, and then one for the rowid.

        The values are the former and the new one of each reported column.
        """
        layout, changed = self._layouts[number], None
        if flags is not None:
            if "1" not in flags:
                return
            if flags[-1] == "0":
                changed = [name for name, flag in zip(layout.columns, flags, strict=False) if flag == "1"]
        texts = [_as_text(value, layout.encoding) for value in values]
        report = Report(layout.table, layout.reported, [texts[::2]], [texts[1::2]], changed)
        for heard in self.heard.values():
            heard.add(report)


class Sqlite:
    def __init__(
        self,
        engine: Engine,
        on_new_schema: Callable[[], None],
        tell: Callable[[Sequence[Report], Sequence[Report]], object],
    ) -> None:
        """`tell` is `Watcher.tell`, for the commits that SQLAlchemy does not make."""
        self._on_new_schema, self._tell = on_new_schema, tell
        self._version: int | None = None
        self._has_migrated = False  # and no commit has said so yet
        self._replaces = False  # some constraint or trigger of the schema does
        self._shares_connections = isinstance(engine.pool, SingletonThreadPool | StaticPool)
        event.listen(engine, "checkout", self._on_checkout)
        event.listen(engine, "reset", self._on_reset)

    def before_write(self, connection: Connection, sql: str) -> None:
        statement, info = classify(sql), connection.info
        if statement.alters:  # SQLite refuses to drop a column that a trigger names.
            _disarm(connection.connection)
            info[_IS_DISARMED] = True
        elif (
            info.pop(_IS_DISARMED, False)
            or self._heard(info) is None
            # Another connection may have dropped a column that a trigger names, which would fail the write.
            or (statement.writes and not in_transaction(connection.connection.driver_connection))
        ):
            self._arm(connection.connection, info)
        if statement.writes:
            info[_HAS_WRITTEN, self] = True

    def take_heard(self, connection: Connection, sql: str) -> list[Heard]:
        reports = heard.take() if (heard := self._heard(connection.info)) else []
        if reports and (self._replaces or _REPLACES.search(code_of(sql))):
            reports += _whole_tables(reports)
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
        return [EVERYTHING] if has_migrated else []  # What is stored may have the tags of former indexes.

    def _heard(self, info: dict[Any, Any]) -> Reports | None:
        reporter: _Reporter | None = info.get(_REPORTER)
        return None if reporter is None else reporter.heard.get(self)

    def _on_checkout(self, raw: Any, record: Any, pooled: Any) -> None:
        heard = self._arm(raw, record.info)
        if not self._shares_connections:
            heard.take()
            record.info.pop((_HAS_WRITTEN, self), None)
            # `autocommit=False` is always in a transaction, which must not begin with a read.
            if in_transaction(getattr(raw, "driver_connection", raw)):
                raw.commit()
        pooled.commit = partial(self._commit, vars(pooled).get("commit", raw.commit), heard, record.info)

    def _commit(self, commit: Callable[[], None], heard: Reports, info: dict[Any, Any]) -> None:
        """That of `raw_connection()`. SQLAlchemy's own comes here too, and has taken all by then."""
        # It may also commit SQLAlchemy's writes behind its back, whose reports are no longer here.
        taken = [EVERYTHING] if (_HAS_WRITTEN, self) in info else []
        self._tell(taken + heard, ())
        commit()
        self._tell(taken + heard, taken + _whole_tables(heard))
        heard.take()

    def _on_reset(self, raw: Any, record: Any, state: Any) -> None:
        """The driver's connection may have committed in other ways. That counts as it returns to the pool."""
        if record is not None and state.asyncio_safe and (heard := self._heard(record.info)):
            self._tell(heard, _whole_tables(heard))

    def _arm(self, raw: Any, info: dict[Any, Any]) -> Reports:
        if _REPORTER not in info:
            raw.create_function("asyncguard_report", -1, info.setdefault(_REPORTER, _Reporter()))
        reporter: _Reporter = info[_REPORTER]
        if not self._is_armed(raw):
            _disarm(raw)
            ((version, _),) = raw_rows(raw, _STATE)
            with _writable(raw):
                for kind, name, sql in raw_rows(raw, _RELATIONS):
                    if kind == "table":
                        _create_triggers(raw, name, sql, version, reporter)
        return reporter.heard.setdefault(self, Reports())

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


def reflect(connection: Connection) -> Schema:
    raw, tables, views = connection.connection, {}, {}
    elsewhere = {
        name.lower()
        for (database,) in raw_rows(raw, _OTHER_DATABASES)
        for (name,) in raw_rows(raw, f"SELECT name FROM {quoted(database)}.sqlite_master")
    }
    for kind, name, sql in raw_rows(raw, _RELATIONS):
        if (key := name.lower()) in elsewhere:
            continue
        if kind == "view":
            views[key] = _VIEW_QUERY.split(sql, maxsplit=1)[-1]
        else:
            columns = [each._replace(name=each.name.lower()) for each in _columns(raw, name, sql)]
            tables[key] = Table.of(key, columns, columns_to_report(columns)[:_MOST_REPORTED])
    return Schema("sqlite", tables, views)


def _columns(raw: Any, table: str, sql: str) -> list[Column]:
    found = raw_rows(raw, _COLUMNS, {"table": table})
    return [Column(name, _kind(declared, sql), *rest) for name, declared, *rest in found]


def _kind(declared: str, table_sql: str) -> Kind | None:
    """By SQLite's rules of affinity. No pragma gives a column's collation, so any in the table counts."""
    if "INT" in declared:
        return "integer"
    is_text = any(word in declared for word in ("CHAR", "CLOB", "TEXT"))
    return "text" if is_text and "COLLATE" not in table_sql.upper() else None


def _create_triggers(raw: Any, name: str, sql: str, version: int, reporter: _Reporter) -> None:
    columns = _columns(raw, name, sql)
    names, reported = [each.name for each in columns], columns_to_report(columns)[:_MOST_REPORTED]
    ((encoding,),) = raw_rows(raw, "PRAGMA encoding")
    layout = _Layout(name.lower(), tuple(map(str.lower, reported)), tuple(map(str.lower, names)), encoding)
    number, flags = reporter.number_of(layout), [_differs(quoted(each)) for each in names]
    flags.append(_differs("_rowid_") if _has_a_rowid(raw, name) else "0")
    for verb, rows in (("INSERT", (None, "NEW")), ("UPDATE", ("OLD", "NEW")), ("DELETE", ("OLD", None))):
        arguments = [str(number), _concatenated(flags) if verb == "UPDATE" else "NULL"]
        for column in reported:
            arguments += [_undecoded(f"{row}.{quoted(column)}") if row else "NULL" for row in rows]
        raw_rows(
            raw,
            f"CREATE TEMP TRIGGER {quoted(f'asyncguard {version} {verb} {name}')} AFTER {verb}"
            f" ON main.{quoted(name)} BEGIN SELECT asyncguard_report({', '.join(arguments)}); END",
        )


def _has_a_rowid(raw: Any, table: str) -> bool:
    try:
        raw_rows(raw, f"SELECT _rowid_ FROM main.{quoted(table)} LIMIT 0")
    except Exception:  # Each build of the driver has errors of its own.
        return False
    return True


def _differs(column: str) -> str:
    """1 equals 1.0, and a collation may make "a" equal "A"."""
    return (
        f"(OLD.{column} IS NOT NEW.{column} COLLATE BINARY OR typeof(OLD.{column}) <> typeof(NEW.{column}))"
    )


def _concatenated(terms: Sequence[str]) -> str:
    groups = (terms[at : at + _MOST_TERMS] for at in range(0, len(terms), _MOST_TERMS))
    return " || ".join(f"({' || '.join(group)})" for group in groups)


def _undecoded(value: str) -> str:
    """The driver would fail the write over text that is not valid UTF-8."""
    return f"CASE typeof({value}) WHEN 'text' THEN CAST({value} AS BLOB) ELSE {value} END"


def _as_text(value: object, encoding: str) -> str | None:
    if value is None:
        return None
    return (value.decode(encoding, "replace") if isinstance(value, bytes) else str(value))[:LONGEST_VALUE]


def _whole_tables(reports: Sequence[Report]) -> list[Report]:
    """For a statement that may be a REPLACE, which deletes rows and fires no trigger for them."""
    return [Report(table) for table in {report.table for report in reports}]


def _disarm(raw: Any) -> None:
    with _writable(raw):
        for (name,) in raw_rows(raw, _TRIGGERS):
            raw_rows(raw, f"DROP TRIGGER temp.{quoted(name)}")


@contextmanager
def _writable(raw: Any) -> Iterator[None]:
    """`query_only` forbids temporary triggers too. They are needed, as the application may switch it off."""
    ((is_query_only,),) = raw_rows(raw, "PRAGMA query_only")
    if is_query_only:
        raw_rows(raw, "PRAGMA query_only = OFF")
    try:
        yield
    finally:
        if is_query_only:
            raw_rows(raw, "PRAGMA query_only = ON")
