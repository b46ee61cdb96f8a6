"""Which rows of a table can affect a query: those whose pinned column equals one of a few values."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

from sqlglot import exp

from asyncguard._sql.schema import Kind, Schema, Table

PARAMETER = "asyncguard_parameter_"

_CASTS: dict[str, Kind] = {
    "BIGINT": "integer",
    "INT": "integer",
    "SMALLINT": "integer",
    "TEXT": "text",
    "UUID": "uuid",
    "VARCHAR": "text",
}


class Term(NamedTuple):
    """A constant or a parameter."""

    constant: object = None
    parameter: int | None = None
    length: int | None = None  # a cast to `varchar(5)` cuts a longer text
    is_array: bool = False

    def values(self, places: Sequence[int | str], parameters: Any) -> Sequence[object]:
        value = self.constant if self.parameter is None else parameters[places[self.parameter]]
        if self.is_array:
            return value if isinstance(value, list) else [None]
        return [value[: self.length] if self.length and isinstance(value, str) else value]


class Pin(NamedTuple):
    table: str
    column: str
    kind: Kind
    terms: tuple[Term, ...]


class _Source(NamedTuple):
    node: Any
    table: Table


def name_of(identifier: Any, schema: Schema) -> str:
    name: str = identifier.name
    return name if identifier.args.get("quoted") and schema.dialect == "postgres" else name.lower()


def pins_in(tree: Any, schema: Schema, ctes: Container[str]) -> dict[int, Pin]:
    """By the `id` of the table's node."""
    found: dict[int, Pin] = {}
    for select in tree.find_all(exp.Select):
        found |= _Select(select, schema, ctes).pins()
    return found


class _Select:
    """One level of a query. Only its own WHERE and ON can pin the tables of its own FROM."""

    def __init__(self, select: Any, schema: Schema, ctes: Container[str]) -> None:
        self._select, self._schema = select, schema
        self._joins = select.args.get("joins") or []
        clauses = [
            *(child for child in select.iter_expressions() if isinstance(child, exp.From)),
            *self._joins,
        ]
        aliases = Counter(clause.this.alias_or_name.lower() for clause in clauses)
        self._is_alone = len(clauses) == 1 and not clauses[0].this.args.get("joins")
        self._sources = {
            self._alias(node): _Source(node, table)
            for node in (clause.this for clause in clauses)
            if (table := self._table(node, ctes)) is not None and aliases[node.alias_or_name.lower()] == 1
        }

    def pins(self) -> dict[int, Pin]:
        where = self._select.args.get("where")
        known = dict(self._equalities(where.this, {})) if where and self._sources else {}
        pinned = dict(known)
        for join in self._joins:
            # A RIGHT or FULL join keeps the rows that fail its ON.
            if (on := join.args.get("on")) and join.side in ("", "LEFT") and isinstance(join.this, exp.Table):
                own = self._alias(join.this)
                pinned |= {column: terms for column, terms in self._equalities(on, known) if column[0] == own}
        return {
            id(node): pin
            for alias, (node, table) in self._sources.items()
            if (pin := _best(table, alias, pinned)) is not None
        }

    def _table(self, node: Any, ctes: Container[str]) -> Table | None:
        if not isinstance(node, exp.Table) or not isinstance(node.this, exp.Identifier):
            return None
        name, alias = name_of(node.this, self._schema), node.args.get("alias")
        is_renamed = alias is not None and alias.columns
        return None if is_renamed or name in ctes else self._schema.tables.get(name)

    def _alias(self, node: Any) -> str:
        alias = node.args.get("alias")
        return name_of(alias.this if alias is not None and alias.this else node.this, self._schema)

    def _equalities(
        self, condition: Any, known: dict[tuple[str, str], tuple[Term, ...]]
    ) -> Iterator[tuple[tuple[str, str], tuple[Term, ...]]]:
        """A column may also equal a `known` one, as in `ON tags.post_id = posts.id WHERE posts.id = 5`."""
        for left, rights in _comparisons(condition):
            if (column := self._column(left)) is None:
                continue
            kind, other = self._kind(column), self._column(rights[0])
            if len(rights) == 1 and other in known and self._kind(other) == kind:
                yield column, known[other]
            elif len(terms := [term for each in rights if (term := _term(each, kind))]) == len(rights):
                yield column, tuple(terms)

    def _column(self, node: Any) -> tuple[str, str] | None:
        """The alias and the name, if it is a pinned column of this level."""
        if not isinstance(node, exp.Column) or not isinstance(node.this, exp.Identifier):
            return None
        qualifier, name = node.args.get("table"), name_of(node.this, self._schema)
        if qualifier is None and not self._is_alone:
            return None
        alias = next(iter(self._sources), "") if qualifier is None else name_of(qualifier, self._schema)
        return (alias, name) if alias in self._sources and name in self._sources[alias].table.pins else None

    def _kind(self, column: tuple[str, str]) -> Kind:
        return self._sources[column[0]].table.pins[column[1]]


def _best(table: Table, alias: str, pinned: dict[tuple[str, str], tuple[Term, ...]]) -> Pin | None:
    column = next((column for column in table.pins if (alias, column) in pinned), None)
    return None if column is None else Pin(table.name, column, table.pins[column], pinned[alias, column])


def _comparisons(condition: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Those that must all hold, each as one side and what that may equal."""
    pending = [condition]
    while pending:
        node = pending.pop().unnest()
        if isinstance(node, exp.And):
            pending += (node.left, node.right)
        elif isinstance(node, exp.EQ):
            yield from ((node.left, [node.right]), (node.right, [node.left]))
        elif isinstance(node, exp.In) and node.expressions and not node.args.get("negate"):
            yield node.this, node.expressions


def _term(node: Any, kind: Kind) -> Term | None:
    """None unless the database compares it with a column of this kind just as it is."""
    length = None
    if is_array := isinstance(node, exp.Any):
        node = node.this.unnest()
    if isinstance(node, exp.Cast):
        to = node.to.expressions[0] if is_array and node.to.expressions else node.to
        if _CASTS.get(getattr(to.this, "name", "")) != kind or (is_array and to.expressions):
            return None
        length, node = int(to.expressions[0].name) if to.expressions else None, node.this
    if isinstance(node, exp.Column) and not node.table and node.name.startswith(PARAMETER):
        return Term(parameter=int(node.name.removeprefix(PARAMETER)), length=length, is_array=is_array)
    return None if is_array else _constant(node, length)


def _constant(node: Any, length: int | None) -> Term | None:
    if not isinstance(node, exp.Literal):
        return None
    if not node.is_string:
        return Term(int(node.name)) if node.is_int else None
    # The driver or the database may read these in another way than the parser has.
    return (
        None if any(each in node.name for each in ("%", "\\", PARAMETER)) else Term(node.name, length=length)
    )
