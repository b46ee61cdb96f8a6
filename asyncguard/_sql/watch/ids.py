"""`db.ids(User.id)`: the source of a filter, which also adds each new id to it."""

from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any
from uuid import UUID

from sqlalchemy import Column, Connection, Engine, select

from asyncguard._bloom.arithmetic import digests
from asyncguard._bloom.filter import Filter
from asyncguard._bloom.scan import LiveSource
from asyncguard._core.store import Change
from asyncguard._sql.schema import Schema
from asyncguard._sql.watch.reports import Report, new_values

_ROWS_AT_ONCE = 10_000


class Ids(LiveSource):
    def __init__(self, engine: Any, column: Column[Any]) -> None:
        """`engine` is the application's own, async or not."""
        self._engine, self.column = engine, column
        self._query = select(column).where(column.is_not(None)).execution_options(yield_per=_ROWS_AT_ONCE)
        table, name = str(column.table.name), str(column.name)
        self._table, self._name = (table.lower(), name.lower()) if engine.name == "sqlite" else (table, name)
        self.filters: list[Filter] = []

    def __call__(self) -> Iterator[Any] | AsyncIterator[Any]:
        return self._scan() if isinstance(self._engine, Engine) else self._scan_async()

    def feed(self, filter: Any) -> None:
        self.filters.append(filter)

    def is_unreported(self, schema: Schema) -> bool:
        is_known = any(key in schema.tables or key in schema.views for key in self._keys(schema))
        return is_known and self._reported(schema) is None

    def changes(self, schema: Schema, reports: Sequence[Report]) -> list[Change]:
        """A filter that cannot be told every new id is dropped, and lets all through until it is rebuilt."""
        if (reported := self._reported(schema)) is not None:
            values = new_values(reports, reported, self._name)
        else:
            name = self._table
            is_written = any(each.table is None or f".{each.table}".endswith(f".{name}") for each in reports)
            values = None if is_written else set()
        if values is None:
            return [Change("filter", each.name) for each in self.filters]
        added = digests([self._id(value) for value in values]) if values else b""
        return [change for each in self.filters if added for change in each.additions(added)]

    def _keys(self, schema: Schema) -> list[str]:
        """With no schema named, the table may be that of any."""
        return schema.keys_of(self._table, self.column.table.schema)

    def _reported(self, schema: Schema) -> set[str] | None:
        """The names under which the table's triggers report the column, if they do."""
        tables = [schema.tables[key] for key in self._keys(schema) if key in schema.tables]
        is_reported = tables and all(self._name in table.indexed for table in tables)
        return {table.name for table in tables} if is_reported else None

    def _id(self, text: str) -> object:
        """As the application knows it, which the column's type may have converted, as it does a UUID."""
        dialect, kind = self._engine.dialect, self.column.type
        if (convert := kind.dialect_impl(dialect).result_processor(dialect, None)) is None:
            return text
        for stored in (str, int, UUID):
            try:
                return convert(stored(text))
            except (AttributeError, TypeError, ValueError):
                continue
        return text

    def _scan(self) -> Iterator[Any]:
        with self._engine.connect() as connection:
            _see_all_rows(connection)
            yield from connection.scalars(self._query)

    async def _scan_async(self) -> AsyncIterator[Any]:
        async with self._engine.connect() as connection:
            await connection.run_sync(_see_all_rows)
            async for some in (await connection.stream_scalars(self._query)).partitions():
                for id in some:
                    yield id


def _see_all_rows(connection: Connection) -> None:
    """Where a policy would hide a row, the scan fails instead, and the filter lets every id through."""
    if connection.dialect.name == "postgresql":
        # A transaction even under autocommit, for the setting and for the cursor.
        connection.execution_options(isolation_level="READ COMMITTED")
        connection.exec_driver_sql("SET LOCAL row_security = off")
