"""Inner joins to rows that an earlier statement of the load has listed, as `subqueryload` makes them.

In `posts JOIN comments ON comments.post_id = posts.id WHERE posts.user_id = 5`, the result lacks the posts
with no comment. But if the load has read all the posts of user 5, only comments on those can count. It
depends on that statement too, and so goes if they change.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sqlglot import exp

from asyncguard._sql.reads.columns import Columns, is_parameter
from asyncguard._sql.reads.joins import is_paged, keeps_each_row
from asyncguard._sql.reads.pins import Level, Pin, comparisons
from asyncguard._sql.schema import Kind, Table


class Parents(NamedTuple):
    """Only those rows count whose `column` equals `their_column` in a row of `table` that `pin` picks."""

    column: str
    kind: Kind
    table: Table
    pin: Pin
    their_column: str


def parents_in(level: Level, columns: Columns, pins: dict[int, Pin]) -> Iterator[tuple[int, Parents]]:
    """Each with the `id` of the node of the table that is joined to them."""
    for condition, aliases in level.conditions():
        for left, (right, *others) in comparisons(condition):
            alias, column = level.column(left) or ("", "")
            source = columns.source_of(level, right) if not others and right.args.get("table") else None
            if alias in aliases and alias in level.tables and source and (theirs := columns.origin(source)):
                kind, pin = level.tables[alias].pins.get(column), pins.get(theirs.item)
                if pin and kind and kind == columns.kind_of(source):
                    parents = Parents(column, kind, columns.tables[theirs.item], pin, theirs.column)
                    yield id(level.items[alias]), parents


def listed_item(columns: Columns, dialect: str) -> int | None:
    """The table of which the result has every row that its pin picks."""
    if (level := columns.root) is None or not level.all_items or not keeps_each_row(level, dialect):
        return None
    is_whole = (
        not is_paged(level.select)
        and _has_one_condition(level.select)
        and _has_only_outer_joins(level)
        and _reads_all_of(level.all_items[0])
        and _computes_nothing(level.select)
    )
    return id(level.all_items[0]) if is_whole else None


def _has_one_condition(select: Any) -> bool:
    if not (where := select.args.get("where")) or not isinstance(where.this.unnest(), exp.EQ | exp.In):
        return False
    return sum(not is_parameter(column) for column in where.find_all(exp.Column)) == 1


def _has_only_outer_joins(level: Level) -> bool:
    return all(join.side == "LEFT" for join in level.joins)


def _reads_all_of(item: Any) -> bool:
    """Not so with `ONLY` or `TABLESAMPLE`."""
    return {name for name, part in item.args.items() if part} <= {"this", "db", "alias"}


def _computes_nothing(select: Any) -> bool:
    """A function that returns an empty set takes its row out of the result."""
    terms = order.expressions if (order := select.args.get("order")) else ()
    outputs = [each.unalias() for each in select.expressions] + [term.this for term in terms]
    return all(isinstance(each, exp.Column | exp.Star | exp.Subquery) for each in outputs)
