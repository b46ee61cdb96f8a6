"""Which rows of a table can affect a query: those whose indexed column equals one of a few values.

A *fact* says that, in each row that one level of the query lets through, a column has one of some values or
is NULL. Facts begin at comparisons with constants and parameters, and spread along equalities of columns.
"""

import string
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from sqlglot import exp

from asyncguard._sql.reads.parsing import PARAMETER, Places, is_parameter
from asyncguard._sql.schema import Kind, Schema, Table

_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_AFTER_FROM = ("expressions", "where", "having", "order")  # the clauses that see the rows of FROM
_CASTS: dict[str, Kind] = {
    "BIGINT": "integer",
    "INT": "integer",
    "SMALLINT": "integer",
    "TEXT": "text",
    "UUID": "uuid",
    "VARCHAR": "text",
}


class Term(NamedTuple):
    """A constant, or a parameter of the statement's `Shape`."""

    constant: object = None
    parameter: int | None = None
    length: int | None = None  # a cast to `varchar(5)` cuts a longer text
    is_array: bool = False

    def values(self, places: Places, parameters: Any) -> Sequence[object]:
        values = (
            [self.constant] if self.parameter is None else [parameters[at] for at in places[self.parameter]]
        )
        if self.is_array:
            return values[0] if isinstance(values[0], list) else [NotImplemented]  # which no kind takes
        return [each[: self.length] if self.length and isinstance(each, str) else each for each in values]


class Lookup(NamedTuple):
    column: str
    kind: Kind
    terms: tuple[Term, ...]


TableOf: TypeAlias = Callable[[Any], Table | None]  # for a node in FROM
_Column: TypeAlias = tuple[str, str]  # an alias, and a name
_Facts: TypeAlias = dict[_Column, Lookup]


def name_of(identifier: Any, schema: Schema) -> str:
    name: str = identifier.name
    if schema.dialect == "sqlite":
        return name.lower()
    return name if identifier.args.get("quoted") else name.translate(_ASCII_LOWER)


class Level:
    """One SELECT. Only its own WHERE and ON can pick rows of the tables of its own FROM."""

    def __init__(self, select: Any, schema: Schema, table_of: TableOf, levels: dict[int, "Level"]) -> None:
        self.select, self._schema, self._levels = select, schema, levels
        self.joins = select.args.get("joins") or []
        clauses = [each for each in select.iter_expressions() if isinstance(each, exp.From)] + self.joins
        items = self.all_items = [item for clause in clauses for item in items_of(clause.this)]
        self._names = Counter(item.alias_or_name.lower() for item in items)
        self.items = {
            alias: item
            for item in items
            if (alias := self._alias(item))
            and self._names[alias.lower()] == 1
            and not item.alias_column_names
        }
        self.tables = {alias: table for alias, item in self.items.items() if (table := table_of(item))}

    def lookups(self) -> Iterator[tuple[int, Lookup]]:
        for alias, table in self.tables.items():
            if column := next((name for name in table.indexed if (alias, name) in self._facts), None):
                yield id(self.items[alias]), self._facts[alias, column]

    @cached_property
    def _facts(self) -> _Facts:
        facts = dict(self._facts_of_subqueries())
        compared = [
            (column, rights)
            for condition, aliases in self.conditions()
            for left, rights in comparisons(condition)
            if (column := self.column(left)) and column[0] in aliases
        ]
        while found := {
            column: fact
            for column, rights in compared
            if column not in facts and (fact := self._fact_from(column, rights, facts))
        }:
            facts |= found
        return facts

    def conditions(self) -> Iterator[tuple[Any, set[str]]]:
        """Each with the aliases whose rows count for nothing if they fail it."""
        if where := self.select.args.get("where"):
            yield where.this, set(self.tables)
        # A RIGHT or FULL join keeps rows that fail an ON. And an ON does not see every table of its level,
        # so a name in it may be that of an outer one.
        if any(join.side not in ("", "LEFT") for join in self.joins) or self._hides_a_name():
            return
        for join in self.joins:
            if on := join.args.get("on"):
                yield on, set(map(self._alias, items_of(join.this)) if join.side else self.tables)

    def _hides_a_name(self) -> bool:
        select = self.select
        while (select := select.parent_select) is not None:
            if self._names.keys() & self._levels[id(select)]._names.keys():
                return True
        return False

    def _fact_from(self, column: _Column, rights: list[Any], facts: _Facts) -> Lookup | None:
        if (table := self.tables.get(column[0])) is None or (kind := table.indexed.get(column[1])) is None:
            return None
        terms: list[Term] = []
        for node in rights:
            if term := _term_of(node, kind, self._schema.dialect):
                terms.append(term)
            elif (fact := self._known(node, facts)) and fact.kind == kind:
                terms += fact.terms
            else:
                return None
        return Lookup(column[1], kind, tuple(dict.fromkeys(terms)))

    def _known(self, node: Any, facts: _Facts) -> Lookup | None:
        if column := self.column(node):
            return facts.get(column)
        # As in `SELECT (SELECT count(*) FROM posts WHERE posts.user_id = users.id) FROM users WHERE id = 5`.
        is_outer = (
            isinstance(node, exp.Column) and node.table and not {"", node.table.lower()} & self._names.keys()
        )
        return outer._known(node, outer._facts) if is_outer and (outer := self._outer()) else None

    def _outer(self) -> "Level | None":
        """The level for whose rows this one is run."""
        node = self.select
        while node.parent is not None and not isinstance(node.parent, exp.Select | exp.With):
            node = node.parent
        return self._levels.get(id(node.parent)) if node.arg_key in _AFTER_FROM else None

    def _facts_of_subqueries(self) -> Iterator[tuple[_Column, Lookup]]:
        """The ORM joins to `(SELECT users.id AS users_id FROM users WHERE users.id = 5 LIMIT 1) AS anon`."""
        for alias, item in self.items.items():
            if isinstance(item, exp.Subquery) and (inner := self._levels.get(id(item.this))):
                outputs = item.this.expressions
                names = Counter(each.alias_or_name.lower() for each in outputs)
                for each in outputs if "*" not in names else ():
                    name = each.args.get("alias") or each.this
                    fact = (column := inner.column(each.unalias())) and inner._facts.get(column)
                    if fact and names[name.name.lower()] == 1:
                        yield (alias, name_of(name, self._schema)), fact

    def column(self, node: Any) -> _Column | None:
        """If it is surely one of this level."""
        if not isinstance(node, exp.Column) or not isinstance(node.this, exp.Identifier):
            return None
        if qualifier := node.args.get("table"):
            alias = name_of(qualifier, self._schema)
        else:
            alias = next(iter(self.items), "") if self._names.total() == 1 else ""
        if (item := self.items.get(alias)) is None:
            return None
        # `archive.users.id` may be an outer level's, though this one has a `users` too.
        is_ours = not node.db or (not item.alias and node.args["db"] == item.args.get("db"))
        return (alias, name_of(node.this, self._schema)) if is_ours else None

    def _alias(self, item: Any) -> str:
        name = alias.this if (alias := item.args.get("alias")) else item.this
        return name_of(name, self._schema) if isinstance(name, exp.Identifier) else ""


def items_of(node: Any) -> Iterator[Any]:
    """The tables, subqueries and functions of one clause, which may have joins within it."""
    if isinstance(node, exp.Subquery) and not node.alias and isinstance(node.this, exp.Table | exp.Subquery):
        yield from items_of(node.this)
    else:
        yield node
    for join in node.args.get("joins") or ():
        yield from items_of(join.this)


def comparisons(condition: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Those that must all hold, each as one side and what that may equal."""
    pending = [condition]
    while pending:
        node = pending.pop().unnest()
        if isinstance(node, exp.And):
            pending += (node.left, node.right)
        elif isinstance(node, exp.EQ):
            yield from ((node.left, [node.right]), (node.right, [node.left]))
        # sqlglot has made the NOT of LIKE and of IS a flag, and a later release may do so for IN.
        elif isinstance(node, exp.In) and node.expressions and not node.args.get("negate"):
            yield node.this, node.expressions


def _term_of(node: Any, kind: Kind, dialect: str) -> Term | None:
    """What a column is compared with, if the database compares that just as it is."""
    length = None
    if is_array := isinstance(node, exp.Any):
        node = node.this.unnest()
    # SQLite casts in ways of its own: `CAST('05' AS STRING)` is the number 5.
    if isinstance(node, exp.Cast) and dialect == "postgres":
        to = node.to.expressions[0] if is_array and node.to.expressions else node.to
        if _CASTS.get(getattr(to.this, "name", "")) != kind or (is_array and to.expressions):
            return None
        length, node = int(to.expressions[0].name) if to.expressions else None, node.this
    if is_parameter(node):
        return Term(parameter=int(node.name.removeprefix(PARAMETER)), length=length, is_array=is_array)
    return None if is_array else _constant(node, length)


def _constant(node: Any, length: int | None) -> Term | None:
    if isinstance(node, exp.Null):
        return Term()
    if not isinstance(node, exp.Literal):
        return None
    if not node.is_string:
        return Term(int(node.name)) if node.is_int else None
    # The driver or the database may read these in another way than the parser has.
    is_plain = not any(each in node.name for each in ("%", "\\", PARAMETER))
    return Term(node.name, length=length) if is_plain else None
