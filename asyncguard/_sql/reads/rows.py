"""Which writes to a table can change a query's result, and the tags of those.

The result depends on which rows the query finds, and on what they hold. The first changes with inserts,
deletes and updates of the columns that decide. The second is the rows whose keys are in the result.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from sqlglot import exp

from asyncguard._sql.reads.columns import ALL, Columns
from asyncguard._sql.reads.joins import is_paged, named_by_result
from asyncguard._sql.reads.parents import Parents, listed_item, parents_in
from asyncguard._sql.reads.parsing import Place
from asyncguard._sql.reads.pins import Level, Pin
from asyncguard._sql.schema import LONGEST_VALUE, Kind, Table, as_reported
from asyncguard._sql.tags import bulk_tag, column_tag, members_tag, row_tag, table_tag

_MOST_VALUES = 1000  # for one table of one statement
_MOST_NARROWED = 200  # tags that a list takes in place of those of all the rows with its pinned values

Places: TypeAlias = Sequence[Sequence[Place]]


class Result(NamedTuple):
    names: Sequence[str]
    rows: Sequence[Sequence[object]]


class Key(NamedTuple):
    """A column of the result, whose values name rows of a table."""

    column: str
    kind: Kind
    position: int
    name: str  # in the result
    width: int  # of the result

    def values(self, result: Result | None) -> set[object] | None:
        if result is None or not self._is_in_place(result.names):
            return None
        at = self.position
        try:
            return {row[at] for row in result.rows}
        except TypeError:  # A converter of the application's has made something else of them.
            return None

    def _is_in_place(self, names: Sequence[str]) -> bool:
        return len(names) == self.width and names[self.position].lower() == self.name.lower()


class Listing(NamedTuple):
    """A result that has every row of a table that a pin picks."""

    table: Table
    pin: Pin
    keys: Mapping[str, Key]  # by column


class Run(NamedTuple):
    """One run of a statement."""

    places: Places
    parameters: Any
    result: Result | None
    earlier: Sequence[tuple[Listing, "Run"]] = ()  # in the same load

    def values(self, pin: Pin) -> list[object] | None:
        try:
            return [value for term in pin.terms for value in term.values(self.places, self.parameters)]
        except (LookupError, TypeError):  # as for the list of an `executemany`
            return None

    def keys_of(self, parents: Parents) -> set[object] | None:
        """None unless an earlier statement has listed them all."""
        wanted = self._exact_values(parents.pin)
        for (table, pin, keys), run in self.earlier if wanted else ():
            is_alike = table is parents.table and pin.column == parents.pin.column
            if is_alike and parents.their_column in keys and wanted <= run._exact_values(pin):
                return keys[parents.their_column].values(run.result)
        return None

    def _exact_values(self, pin: Pin) -> set[str | None]:
        """Empty if one is in doubt."""
        texts = {as_reported(pin.kind, value) for value in self.values(pin) or ()}
        return texts if all(text is not None and len(text) < LONGEST_VALUE for text in texts) else set()


class Rows(NamedTuple):
    """What one mention of a table depends on. With only `table` and `pin`, on any write of those rows."""

    table: str
    pin: Pin | None = None
    deciding: tuple[str, ...] | None = None  # if it depends on which rows there are, by these columns
    key: Key | None = None  # if it depends on the rows that the result names
    parents: Parents | None = None

    def tags(self, run: Run) -> list[str]:
        if (parents := self.parents) and (
            joined := self._row_tags(parents.column, parents.kind, run.keys_of(parents))
        ) is not None:
            return [bulk_tag(self.table), *joined]
        pinned = self._row_tags(pin.column, pin.kind, run.values(pin)) if (pin := self.pin) else None
        if (narrowed := self._narrowed(pinned, run.result)) is not None:
            return [bulk_tag(self.table), *narrowed]
        return [table_tag(self.table)] if pinned is None else [bulk_tag(self.table), *pinned]

    def why_coarse(self, tags: set[str]) -> str | None:
        unpinned = "no = or IN on an indexed column picks its rows"
        if table_tag(self.table) in tags:
            if self.pin or self.key:
                return "any write drops it, as its keys are too many, streamed or of another type"
            return (
                None
                if self.deciding is not None
                else f"any write drops it, as it uses whole rows and {unpinned}"
            )
        if self.deciding is not None and not self.pin and members_tag(bulk_tag(self.table)) in tags:
            more = f" and {len(self.deciding) - 5} more" if len(self.deciding) > 5 else ""
            changes = f", or change of {', '.join(self.deciding[:5])}{more}," if self.deciding else ""
            return f"any insert or delete{changes} drops it, as {unpinned}"
        return None

    def _narrowed(self, pinned: list[str] | None, result: Result | None) -> list[str] | None:
        if self.deciding is None and self.key is None:
            return None
        tags: list[str] = []
        if self.deciding is not None:
            for rows in [bulk_tag(self.table)] if pinned is None else pinned:
                tags += [members_tag(rows), *(column_tag(rows, column) for column in self.deciding)]
            if self.pin and pinned is None:  # Its column is not among `deciding`.
                tags.append(column_tag(bulk_tag(self.table), self.pin.column))
        if key := self.key:
            if (named := self._row_tags(key.column, key.kind, key.values(result))) is None:
                return None
            tags += named
        return tags if pinned is None or len(tags) <= _MOST_NARROWED else None

    def _row_tags(self, column: str, kind: Kind, values: Collection[object] | None) -> list[str] | None:
        if values is None or len(values) > _MOST_VALUES:
            return None
        texts = [as_reported(kind, value) for value in values if value is not None]  # NULL equals nothing
        return None if None in texts else [row_tag(self.table, column, text or "") for text in texts]


def rows_in(
    levels: Collection[Level], columns: Columns, pins: dict[int, Pin], dialect: str
) -> dict[int, Rows]:
    """By the `id` of the table's node."""
    named = named_by_result(columns, dialect)
    has_pages = any(is_paged(level.select) for level in levels)
    found = {}
    for item, table in columns.tables.items():
        pin, link = pins.get(item), named.get(item)
        if pin and (_has_only_row_tags(table, pin) or (link and link[0] == pin.column)):
            found[item] = Rows(table.name, pin)
        elif link:
            found[item] = Rows(table.name, pin, key=_key(columns, table, *link))
        else:
            found[item] = _as_a_list(columns, item, pin, has_pages=has_pages)
    return found | _with_parents(found, levels, columns, pins)


def listing_of(columns: Columns, pins: dict[int, Pin], dialect: str) -> Listing | None:
    if (item := listed_item(columns, dialect)) is None or item not in pins:
        return None
    table = columns.tables[item]
    shown = {column: at for column, at in columns.shown(item).items() if table.columns[column]}
    return Listing(
        table, pins[item], {column: _key(columns, table, column, at) for column, at in shown.items()}
    )


def _with_parents(
    found: dict[int, Rows], levels: Collection[Level], columns: Columns, pins: dict[int, Pin]
) -> dict[int, Rows]:
    """A page holds few of the rows that are joined, so it does better as a list."""
    return {
        item: found[item]._replace(parents=parents)
        for level in levels
        if not is_paged(level.select)
        for item, parents in parents_in(level, columns, pins)
        if item not in pins and (found[item].deciding is not None or found[item].key is None)
    }


def _has_only_row_tags(table: Table, pin: Pin) -> bool:
    """A write makes no finer tags for the first pin. For a unique one they would gain little."""
    return pin.column == next(iter(table.pins)) or pin.column in table.unique


def _as_a_list(columns: Columns, item: int, pin: Pin | None, *, has_pages: bool) -> Rows:
    table, deciding, shown = columns.tables[item], columns.deciding[item], columns.shown(item)
    if _uses_whole_rows(table, deciding):
        return Rows(table.name, pin)
    key = next((column for column in table.key if column in shown), None)
    if key is None or shown.keys() - deciding <= set(table.key):
        return Rows(table.name, pin, _other_than(pin, deciding | shown.keys()))
    if pin and not has_pages and _is_only_filter(columns, item, pin):
        return Rows(table.name, pin)  # It holds all those rows, so this says the same with fewer tags.
    return Rows(table.name, pin, _other_than(pin, deciding), _key(columns, table, key, shown[key]))


def _uses_whole_rows(table: Table, deciding: set[str]) -> bool:
    return ALL in deciding or not table.columns


def _is_only_filter(columns: Columns, item: int, pin: Pin) -> bool:
    uses = [(node, source.column) for node, source in columns.uses if source.item == item]
    return all(column == pin.column for node, column in uses if node.find_ancestor(exp.Where))


def _other_than(pin: Pin | None, columns: set[str]) -> tuple[str, ...]:
    """A row whose pin changes counts as one that leaves and one that comes."""
    return tuple(sorted(columns - {pin.column} if pin else columns))


def _key(columns: Columns, table: Table, column: str, position: int) -> Key:
    name = columns.result[position].name or ""
    kind = table.columns[column] or table.pins[column]
    return Key(column, kind, position, name, len(columns.result))
