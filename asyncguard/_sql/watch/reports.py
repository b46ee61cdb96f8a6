"""What triggers report of a statement, and the tags that a commit must so invalidate."""

from collections.abc import Iterable, Iterator, Sequence, Set
from typing import TypeAlias

from msgspec import Struct

from asyncguard._sql.schema import LONGEST_VALUE
from asyncguard._sql.tags import (
    ANY_WRITE,
    CATALOG,
    SCHEMA,
    altered_tags,
    bulk_tag,
    column_tag,
    members_tag,
    row_tag,
    table_tag,
)

_MOST_ROW_TAGS = 1500  # of one table in one commit
_MOST_REPORTS = 10_000  # that are kept for one transaction
_MOST_CHANGED = 4  # columns of an update that get a tag for each of the row's reported values

Rows: TypeAlias = Sequence[Sequence[str | None]]


class Report(Struct, array_like=True, frozen=True):
    """In JSON, this is what a trigger of PostgreSQL writes. Releases share the outbox, so only append to it.

    With no table, anything may have changed. With no rows there were too many, and `columns` are those
    that may have gained a value. Otherwise they are those of `columns_to_report`.
    """

    table: str | None = None
    columns: Sequence[str] = ()
    before: Rows | None = None
    after: Rows | None = None
    changed: Sequence[str] | None = None  # the columns that an update has changed. None: any
    is_altered: bool = False  # the definition of what has this name, which need not be a table

    @property
    def has_rows(self) -> bool:
        return self.before is not None or self.after is not None


Heard: TypeAlias = tuple[str | None, Report]  # with the id of its row in the outbox, if it has one

EVERYTHING = Report()


class Reports(list[Report]):
    """SQLite reports each row. So past a limit, one report of a whole table stands for all that follow."""

    def __init__(self) -> None:
        self._whole: set[Report] = set()

    def add(self, report: Report) -> None:
        if len(self) < _MOST_REPORTS:
            self.append(report)
            return
        names = {name for name, _ in _gained(report)} if report.has_rows else report.columns
        whole = Report(report.table, tuple(sorted(names)), is_altered=report.is_altered)
        if whole not in self._whole:
            self._whole.add(whole)
            self.append(whole)

    def take(self) -> list[Report]:
        taken, self[:], self._whole = self[:], [], set()
        return taken


def tags_of(reports: Iterable[Report], *, is_one_commit: bool = True) -> list[str]:
    altered: list[str] = []
    finer: dict[str, set[str]] = {}
    bulk = set()
    for report in reports:
        if report.table is None:
            return [CATALOG, SCHEMA]
        if report.is_altered:
            altered += altered_tags(report.table)
        found = finer.setdefault(report.table, set())
        has_too_many = is_one_commit and len(found) > _MOST_ROW_TAGS
        if not report.has_rows or has_too_many:
            bulk.add(report.table)
        elif report.table not in bulk:
            found.update(_finer_tags(report.table, report))
    # CATALOG first: a load that gets a table's new token must also find that the catalog has changed.
    tags = [*dict.fromkeys([*altered, ANY_WRITE, *map(table_tag, finer), *map(bulk_tag, bulk)])]
    return tags + [tag for table, found in finer.items() if table not in bulk for tag in found]


def _finer_tags(table: str, report: Report) -> Iterator[str]:
    changed = report.changed
    yield from _tags_of_change(bulk_tag(table), changed)
    for column, value in _values(report.columns, report.before) | _values(report.columns, report.after):
        yield (rows := row_tag(table, column, value))
        if column != report.columns[0]:
            is_a_move = changed is None or column in changed or len(changed) > _MOST_CHANGED
            yield from _tags_of_change(rows, None if is_a_move else changed)


def _tags_of_change(rows: str, changed: Sequence[str] | None) -> list[str]:
    """What carries the tag of a column also carries that of the members."""
    return [members_tag(rows)] if changed is None else [column_tag(rows, column) for column in changed]


def new_values(reports: Iterable[Report], tables: Set[str], column: str) -> set[str] | None:
    """Those that the column may not have had before. None if they were not all reported."""
    found: set[str] = set()
    for report in reports:
        if report.table is None or (report.table in tables and report.is_altered):
            return None
        if report.table in tables:
            # Too many rows gained a value, or `install` has changed the triggers, which now leave it out.
            if report.has_rows != (column in report.columns):
                return None
            found.update(value for name, value in _gained(report) if name == column)
    return None if any(len(value) >= LONGEST_VALUE for value in found) else found


def _gained(report: Report) -> set[tuple[str, str]]:
    return _values(report.columns, report.after) - _values(report.columns, report.before)


def _values(columns: Sequence[str], rows: Rows | None) -> set[tuple[str, str]]:
    return {
        (name, value)
        for row in rows or ()
        for name, value in zip(columns, row, strict=True)
        if value is not None
    }
