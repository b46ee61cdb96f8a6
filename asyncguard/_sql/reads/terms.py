"""The values that a query compares a column with, where the database compares them just as they are."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlglot import exp

from asyncguard._sql.reads.parsing import PARAMETER, Place
from asyncguard._sql.schema import Kind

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

    def values(self, places: Sequence[Sequence[Place]], parameters: Any) -> Sequence[object]:
        values = (
            [self.constant] if self.parameter is None else [parameters[at] for at in places[self.parameter]]
        )
        if self.is_array:
            return values[0] if isinstance(values[0], list) else [NotImplemented]  # which no kind takes
        return [each[: self.length] if self.length and isinstance(each, str) else each for each in values]


def term_of(node: Any, kind: Kind, dialect: str) -> Term | None:
    length = None
    if is_array := isinstance(node, exp.Any):
        node = node.this.unnest()
    # SQLite casts in ways of its own: `CAST('05' AS STRING)` is the number 5.
    if isinstance(node, exp.Cast) and dialect == "postgres":
        to = node.to.expressions[0] if is_array and node.to.expressions else node.to
        if _CASTS.get(getattr(to.this, "name", "")) != kind or (is_array and to.expressions):
            return None
        length, node = int(to.expressions[0].name) if to.expressions else None, node.this
    if isinstance(node, exp.Column) and not node.table and node.name.startswith(PARAMETER):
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
