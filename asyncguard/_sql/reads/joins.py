"""Two kinds of join, in which only those rows count that a result names.

A join that filters nothing. In `posts LEFT JOIN users ON users.id = posts.user_id`, those are the users whose
id is a `user_id` in the result, whether they exist or not. It holds if no user has a say in which posts are
in the result.

An inner join to rows that an earlier statement of the load has listed, as `subqueryload` makes it. In
`posts JOIN comments ON comments.post_id = posts.id WHERE posts.user_id = 5`, the result lacks the posts with
no comment. But if the load has read all the posts of user 5, only comments on those can count. It depends on
that statement too, and so goes if they change.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sqlglot import exp

from asyncguard._sql.reads.columns import Columns, Source
from asyncguard._sql.reads.lookups import Level, Lookup, comparisons, items_of
from asyncguard._sql.reads.parsing import is_parameter
from asyncguard._sql.schema import Table

_PLAIN_CLAUSES = {"expressions", "from", "joins", "where", "order", "limit", "offset", "with"}
_NOT_AGGREGATES = (exp.Case, exp.Cast, exp.Coalesce, exp.Connector, exp.Exists, exp.If, exp.Lower, exp.Upper)


class Parents(NamedTuple):
    """Only those rows count whose `column` equals `their_column` in a row of `table` that `lookup` picks."""

    column: str
    table: Table
    lookup: Lookup
    their_column: str


def named_by_result(columns: Columns) -> dict[int, tuple[str, int]]:
    """By the `id` of a table's node: its column, and the position in the result of the values of that."""
    if (level := _plain_root(columns)) is None:
        return {}
    positions = {output.source: at for at, output in enumerate(columns.result)}
    order, harmless = list(map(id, level.all_items)), set[int]()
    found: dict[int, tuple[str, int]] = {}
    for join in reversed(level.joins):
        items = set(map(id, items_of(join.this)))
        before = order[: min(map(order.index, items))]
        equalities = _equalities(columns, level, on) if (on := join.args.get("on")) else ()
        links = [(own, other) for own, other in equalities if own.item in items and other.item in before]
        # A second match for a row of an earlier page would push the rest along.
        is_to_one = len(items) == 1 and any(own.column in columns.tables[own.item].unique for own, _ in links)
        if _filters_nothing(columns, level, join, harmless) and (is_to_one or not is_paged(level.select)):
            harmless.add(id(join))
            found |= {own.item: (own.column, positions[other]) for own, other in links if other in positions}
    return found


def parents_in(level: Level, columns: Columns) -> Iterator[tuple[int, Parents]]:
    """Each with the `id` of the node of the table that is joined to them."""
    for condition, aliases in level.conditions():
        items = {id(level.items.get(alias)) for alias in aliases}
        for own, other in _equalities(columns, level, condition):
            theirs = columns.origin(other)
            if own.item in items and theirs and (lookup := columns.lookups.get(theirs.item)):
                yield own.item, Parents(own.column, columns.tables[theirs.item], lookup, theirs.column)


def listed_item(columns: Columns) -> int | None:
    """The table of which the result has every row that its lookup picks."""
    if (level := _plain_root(columns)) is None or not level.all_items or is_paged(select := level.select):
        return None
    table, where = level.all_items[0], select.args.get("where")
    is_whole = (
        where
        and isinstance(where.this.unnest(), exp.EQ | exp.In)
        and sum(not is_parameter(column) for column in where.find_all(exp.Column)) == 1
        and all(join.side == "LEFT" for join in level.joins)
        and _parts_of(table) <= {"this", "db", "alias"}  # Not so with `ONLY` or `TABLESAMPLE`.
        and _computes_nothing(select)
    )
    return id(table) if is_whole else None


def _computes_nothing(select: Any) -> bool:
    """A function that returns an empty set takes its row out of the result."""
    terms = order.expressions if (order := select.args.get("order")) else ()
    outputs = [each.unalias() for each in select.expressions] + [term.this for term in terms]
    return all(isinstance(each, exp.Column | exp.Star | exp.Subquery) for each in outputs)


def is_paged(select: Any) -> bool:
    return bool(select.args.get("limit") or select.args.get("offset"))


def _plain_root(columns: Columns) -> Level | None:
    """If each row that passes WHERE is a row of the result, or of another page, whatever the others."""
    keeps_each_row = (
        (level := columns.root) is not None
        and _parts_of(level.select) <= _PLAIN_CLAUSES
        and all(join.side in ("", "LEFT") for join in level.joins)
        and not any(each.parent_select is level.select for each in level.select.find_all(exp.Window))
        # PostgreSQL allows no aggregate beside a column.
        and (columns.schema.dialect != "sqlite" or _has_no_aggregate(level))
    )
    return level if keeps_each_row else None


def _parts_of(node: Any) -> set[str]:
    return {name.rstrip("_") for name, part in node.args.items() if part}


def _has_no_aggregate(level: Level) -> bool:
    """Any function may be one. In a subquery, it is ours if it takes only our columns."""
    ours = {"", *(item.alias_or_name.lower() for item in level.all_items)}
    for call in (call for each in level.select.expressions for call in each.find_all(exp.Func)):
        tables = {column.table.lower() for column in call.find_all(exp.Column)}
        is_ours = call.parent_select is level.select or (tables and tables <= ours)
        if is_ours and not isinstance(call, _NOT_AGGREGATES):
            return False
    return True


def _filters_nothing(columns: Columns, level: Level, join: Any, harmless: set[int]) -> bool:
    """An inner join hides a child whose parent is missing, and so the key that would name that."""
    items = set(map(id, items_of(join.this)))
    uses = [node for node, source in columns.uses if source.item in items]
    return join.side == "LEFT" and all(
        id(_clause_of(level, node)) in {id(join), *harmless} or _only_sorts(level, node) for node in uses
    )


def _only_sorts(level: Level, node: Any) -> bool:
    is_a_term = isinstance(node.parent, exp.Ordered) and node.parent.parent is level.select.args.get("order")
    return is_a_term and not is_paged(level.select)


def _equalities(columns: Columns, level: Level, condition: Any) -> Iterator[tuple[Source, Source]]:
    """Each of a column that triggers report, and another of its kind."""
    for left, (right, *more) in comparisons(condition):
        own, other = columns.source_of(level, left), columns.source_of(level, right)
        # In a subquery, a name with no table may be that of an outer level.
        if own and other and not more and (level is columns.root or (left.table and right.table)):
            kind = table.indexed.get(own.column) if (table := columns.tables.get(own.item)) else None
            if kind is not None and kind == columns.kind_of(other):
                yield own, other


def _clause_of(level: Level, node: Any) -> Any:
    while node is not None and node.parent is not level.select:
        node = node.parent
    return node
