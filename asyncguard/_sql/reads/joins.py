"""Joins that filter nothing. Only those of their rows count that the values in the result name.

In `posts LEFT JOIN users ON users.id = posts.user_id`, those are the users whose id is a `user_id` in the
result, whether they exist or not. It holds if no user has a say in which posts are in the result.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sqlglot import exp

from asyncguard._sql.reads.columns import Columns, Source
from asyncguard._sql.reads.pins import Level, comparisons, items_of

_PLAIN_CLAUSES = {"expressions", "from", "joins", "where", "order", "limit", "offset", "with"}
_NOT_AGGREGATES = (exp.Case, exp.Cast, exp.Coalesce, exp.Connector, exp.Exists, exp.If, exp.Lower, exp.Upper)


class _Link(NamedTuple):
    """An equality in the ON of a join."""

    joined: Source
    earlier: Source


def named_by_result(columns: Columns, dialect: str) -> dict[int, tuple[str, int]]:
    """By the `id` of a table's node: its column, and the position in the result of the values of that."""
    if (level := columns.root) is None or not keeps_each_row(level, dialect):
        return {}
    positions = {output.source: at for at, output in enumerate(columns.result)}
    harmless: set[int] = set()
    found = {}
    for join in reversed(level.joins):
        links = list(_links(columns, level, join))
        if _filters_nothing(columns, level, join, harmless) and _moves_no_page(columns, level, join, links):
            harmless.add(id(join))
            for joined, earlier in links:
                if earlier in positions:
                    found[joined.item] = joined.column, positions[earlier]
    return found


def is_paged(select: Any) -> bool:
    return bool(select.args.get("limit") or select.args.get("offset"))


def keeps_each_row(level: Level, dialect: str) -> bool:
    """Whether each row that passes WHERE is a row of the result, or of another page, whatever the others."""
    return (
        _has_only_plain_clauses(level)
        and _has_no_right_join(level)
        and _has_no_window(level)
        and (dialect != "sqlite" or _has_no_aggregate(level))  # PostgreSQL allows none beside a column
    )


def _has_only_plain_clauses(level: Level) -> bool:
    return {name.rstrip("_") for name, clause in level.select.args.items() if clause} <= _PLAIN_CLAUSES


def _has_no_right_join(level: Level) -> bool:
    return all(join.side in ("", "LEFT") for join in level.joins)


def _has_no_window(level: Level) -> bool:
    return not any(each.parent_select is level.select for each in level.select.find_all(exp.Window))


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
    items = set(map(id, items_of(join.this)))
    uses = [node for node, source in columns.uses if source.item in items]
    return _is_outer(join) and all(
        id(_clause_of(level, node)) in {id(join), *harmless} or _only_sorts(level, node) for node in uses
    )


def _is_outer(join: Any) -> bool:
    """An inner join hides a child whose parent is missing, and so the key that would name that."""
    return bool(join.side == "LEFT")


def _only_sorts(level: Level, node: Any) -> bool:
    is_a_term = isinstance(node.parent, exp.Ordered) and node.parent.parent is level.select.args.get("order")
    return is_a_term and not is_paged(level.select)


def _moves_no_page(columns: Columns, level: Level, join: Any, links: list[_Link]) -> bool:
    """A second match for a row of an earlier page would push the rest along."""
    is_to_one = len(list(items_of(join.this))) == 1 and any(
        joined.column in columns.tables[joined.item].unique for joined, _ in links
    )
    return is_to_one or not is_paged(level.select)


def _links(columns: Columns, level: Level, join: Any) -> Iterator[_Link]:
    items, order = set(map(id, items_of(join.this))), list(map(id, level.all_items))
    before = order[: min(map(order.index, items))]
    for left, rights in comparisons(on) if (on := join.args.get("on")) else ():
        joined, earlier = columns.source_of(level, left), columns.source_of(level, rights[0])
        is_a_link = (
            len(rights) == 1 and joined and joined.item in items and earlier and earlier.item in before
        )
        if is_a_link and joined and earlier and _compare_as_reported(columns, joined, earlier):
            yield _Link(joined, earlier)


def _compare_as_reported(columns: Columns, joined: Source, earlier: Source) -> bool:
    kind = table.pins.get(joined.column) if (table := columns.tables.get(joined.item)) else None
    return kind is not None and kind == columns.kind_of(earlier)


def _clause_of(level: Level, node: Any) -> Any:
    while node is not None and node.parent is not level.select:
        node = node.parent
    return node
