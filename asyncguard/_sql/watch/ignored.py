"""The columns whose changes drop nothing, as `watch(ignore=)` names them."""

from typing import Any

from sqlalchemy import Column, Table

from asyncguard._sql.watch.written import Report


def checked_columns(ignore: Any) -> list[Column[Any]]:
    is_one = isinstance(ignore, str) or hasattr(ignore, "expression") or not hasattr(ignore, "__iter__")
    columns = []
    for each in [ignore] if is_one else ignore:
        column = getattr(each, "expression", each)
        if not isinstance(column, Column) or not isinstance(column.table, Table):
            raise TypeError(f"ignore takes columns of tables, such as [User.last_seen], not {each!r}")
        if column.primary_key:
            raise ValueError(f"{column} cannot be ignored, as rows are known by their primary key")
        columns.append(column)
    return columns


class Ignored:
    def __init__(self, dialect: str) -> None:
        self._is_sqlite = dialect == "sqlite"
        self._names: set[tuple[str | None, str, str]] = set()  # With no schema, a table is that of each.

    def add(self, column: Column[Any]) -> None:
        schema, table, name = column.table.schema, column.table.name, column.name
        if not self._is_sqlite:
            self._names.add((schema, table, name))
        elif (schema or "main").lower() == "main":
            self._names.add((None, table.lower(), name.lower()))

    def covers(self, report: Report) -> bool:
        """Whether it is of an update that has changed nothing else."""
        if not self._names or not report.changed or report.table is None:
            return False
        schema, _, table = ("", "", report.table) if self._is_sqlite else report.table.partition(".")
        return all(self._names & {(schema, table, name), (None, table, name)} for name in report.changed)
