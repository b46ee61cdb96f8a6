"""Which writes to a table can change a query's result, and the tags of those.

The result depends on which rows the query finds, and on what they hold. The first changes with inserts,
deletes and updates of the columns that decide. The second is the rows whose keys are in the result.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from sqlglot import exp

from asyncguard._sql.reads.columns import ALL, Columns
from asyncguard._sql.reads.joins import Parents, is_paged, listed_item, named_by_result, parents_in
from asyncguard._sql.reads.lookups import Lookup
from asyncguard._sql.reads.parsing import Places
from asyncguard._sql.schema import LONGEST_VALUE, Table, as_reported
from asyncguard._sql.tags import bulk_tag, column_tag, members_tag, row_tag, table_tag

_MOST_VALUES = 1000  # for one table of one statement
_MOST_NARROWED = 200  # tags that a list takes in place of those of all the rows with its lookup's values


class Result(NamedTuple):
    names: Sequence[str]
    rows: Sequence[Sequence[object]]


class Key(NamedTuple):
    """A column of the result, whose values name rows of a table."""

    column: str
    position: int
    name: str  # in the result
    width: int  # of the result

    def values(self, result: Result | None) -> set[object] | None:
        if result is None or len(result.names) != self.width:
            return None
        if result.names[at := self.position].lower() != self.name.lower():
            return None
        try:
            return {row[at] for row in result.rows}
        except TypeError:  # A converter of the application's has made something else of them.
            return None


class Listing(NamedTuple):
    """A result that has every row of a table that a lookup picks."""

    table: Table
    lookup: Lookup
    keys: Mapping[str, Key]  # by column


class Run(NamedTuple):
    """One run of a statement."""

    places: Places
    parameters: Any
    result: Result | None
    earlier: Sequence[tuple[Listing, "Run"]] = ()  # in the same load

    def values(self, lookup: Lookup) -> list[object] | None:
        try:
            return [value for term in lookup.terms for value in term.values(self.places, self.parameters)]
        except (LookupError, TypeError):  # as for the list of an `executemany`
            return None

    def keys_of(self, parents: Parents) -> set[object] | None:
        """None unless an earlier statement has listed them all."""
        wanted = self._exact_values(parents.lookup)
        for (table, lookup, keys), run in self.earlier if wanted else ():
            is_alike = table is parents.table and lookup.column == parents.lookup.column
            if is_alike and parents.their_column in keys and wanted <= run._exact_values(lookup):
                return keys[parents.their_column].values(run.result)
        return None

    def _exact_values(self, lookup: Lookup) -> set[str | None]:
        """Empty if one is in doubt."""
        texts = {as_reported(lookup.kind, value) for value in self.values(lookup) or ()}
        return texts if all(text is not None and len(text) < LONGEST_VALUE for text in texts) else set()


class Rows(NamedTuple):
    """What one mention of a table depends on. With only `table` and `lookup`, on any write of those rows."""

    table: Table
    lookup: Lookup | None = None
    deciding: tuple[str, ...] | None = None  # if it depends on which rows there are, by these columns
    key: Key | None = None  # if it depends on the rows that the result names
    parents: Parents | None = None

    def tags(self, run: Run) -> list[str]:
        finer = self._row_tags(self.parents.column, run.keys_of(self.parents)) if self.parents else None
        if finer is None:
            picked = self._row_tags(self.lookup.column, run.values(self.lookup)) if self.lookup else None
            finer = picked if (narrowed := self._narrowed(picked, run.result)) is None else narrowed
        return [table_tag(self.table.name)] if finer is None else [bulk_tag(self.table.name), *finer]

    def why_coarse(self, tags: set[str]) -> str | None:
        unpicked = "no = or IN on an indexed column picks its rows"
        if table_tag(self.table.name) in tags:
            if self.lookup or self.key:
                return "any write drops it, as its keys are too many, streamed or of another type"
            if self.deciding is None:
                return f"any write drops it, as it uses whole rows and {unpicked}"
        elif self.deciding is not None and not self.lookup and members_tag(bulk_tag(self.table.name)) in tags:
            more = f" and {len(self.deciding) - 5} more" if len(self.deciding) > 5 else ""
            changes = f", or change of {', '.join(self.deciding[:5])}{more}," if self.deciding else ""
            return f"any insert or delete{changes} drops it, as {unpicked}"
        return None

    def _narrowed(self, picked: list[str] | None, result: Result | None) -> list[str] | None:
        if self.deciding is None and self.key is None:
            return None
        tags, all_rows = list[str](), bulk_tag(self.table.name)
        if self.deciding is not None:
            for rows in [all_rows] if picked is None else picked:
                tags += [members_tag(rows), *(column_tag(rows, column) for column in self.deciding)]
            if self.lookup and picked is None:  # Its column is not among `deciding`.
                tags.append(column_tag(all_rows, self.lookup.column))
        if key := self.key:
            if (named := self._row_tags(key.column, key.values(result))) is None:
                return None
            tags += named
        return tags if picked is None or len(tags) <= _MOST_NARROWED else None

    def _row_tags(self, column: str, values: Collection[object] | None) -> list[str] | None:
        if values is None or len(values) > _MOST_VALUES:
            return None
        kind = self.table.indexed[column]
        texts = [as_reported(kind, value) for value in values if value is not None]  # NULL equals nothing
        return None if None in texts else [row_tag(self.table.name, column, text or "") for text in texts]


def rows_in(columns: Columns) -> dict[int, Rows]:
    """By the `id` of the table's node."""
    named, found = named_by_result(columns), {}
    # A page holds few of the rows that are joined, so it does better as a list.
    unpaged = [level for level in columns.levels.values() if not is_paged(level.select)]
    parents = {item: each for level in unpaged for item, each in parents_in(level, columns)}
    for item, table in columns.tables.items():
        lookup, link = columns.lookups.get(item), named.get(item)
        if lookup and (_has_only_row_tags(table, lookup) or (link and link[0] == lookup.column)):
            found[item] = Rows(table, lookup)
        elif link:
            found[item] = Rows(table, lookup, key=_key(columns, *link))
        else:
            rows = _as_a_list(columns, item, lookup, has_pages=len(unpaged) < len(columns.levels))
            found[item] = rows if lookup else rows._replace(parents=parents.get(item))
    return found


def listing_of(columns: Columns) -> Listing | None:
    if (item := listed_item(columns)) is None or item not in columns.lookups:
        return None
    table, shown = columns.tables[item], columns.shown(item)
    keys = {column: _key(columns, column, at) for column, at in shown.items() if table.columns[column]}
    return Listing(table, columns.lookups[item], keys)


def _has_only_row_tags(table: Table, lookup: Lookup) -> bool:
    """A write makes no finer tags for the first indexed column. For a unique one they would gain little."""
    return lookup.column == next(iter(table.indexed)) or lookup.column in table.unique


def _as_a_list(columns: Columns, item: int, lookup: Lookup | None, *, has_pages: bool) -> Rows:
    table, deciding, shown = columns.tables[item], columns.deciding[item], columns.shown(item)
    if ALL in deciding or not table.columns:  # It uses whole rows.
        return Rows(table, lookup)
    key = next((column for column in table.key if column in shown), None)
    if key is None or shown.keys() - deciding <= set(table.key):
        return Rows(table, lookup, _other_than(lookup, deciding | shown.keys()))
    if lookup and not has_pages and _is_only_filter(columns, item, lookup):
        return Rows(table, lookup)  # It holds all those rows, so this says the same with fewer tags.
    return Rows(table, lookup, _other_than(lookup, deciding), _key(columns, key, shown[key]))


def _is_only_filter(columns: Columns, item: int, lookup: Lookup) -> bool:
    uses = [(node, source.column) for node, source in columns.uses if source.item == item]
    return all(column == lookup.column for node, column in uses if node.find_ancestor(exp.Where))


def _other_than(lookup: Lookup | None, columns: set[str]) -> tuple[str, ...]:
    """A row whose looked-up column changes counts as one that leaves and one that comes."""
    return tuple(sorted(columns - {lookup.column} if lookup else columns))


def _key(columns: Columns, column: str, position: int) -> Key:
    return Key(column, position, columns.result[position].name or "", len(columns.result))
