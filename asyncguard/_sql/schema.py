"""What is known of a watched database."""

import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Literal, TypeAlias
from uuid import UUID

# Only these have one spelling for each value. `citext`, `char(n)`, numbers and times have several.
Kind: TypeAlias = Literal["integer", "text", "uuid"]

MOST_PINS = 8  # each costs every write of the table a tag or two
LONGEST_VALUE = 200  # characters of a value that a trigger reports

_INTEGER = re.compile(r"[+-]?[0-9]{1,30}")


@dataclass(frozen=True, slots=True, eq=False)
class Table:
    """`pins` are the columns whose values its triggers report, the most selective first."""

    name: str  # in tags. A partition has that of its root.
    pins: Mapping[str, Kind]
    columns: Mapping[str, Kind | None] = field(default_factory=dict)  # all in their order, or else none
    key: Sequence[str] = ()  # the pins that are in the primary key and never NULL, the most selective first
    unique: Set[str] = frozenset()  # the columns in which no two rows have the same value


@dataclass(frozen=True, eq=False)
class Schema:
    """Relations are by their *key*: "schema.name" on PostgreSQL, and the name alone on SQLite."""

    dialect: Literal["postgres", "sqlite"]
    tables: Mapping[str, Table]
    views: Mapping[str, str]  # with its query
    unwatched: Set[str] = frozenset()  # those whose writes nobody would hear of
    opaque: Mapping[str, str] = field(default_factory=dict)  # that any write may change, with their policies
    namespaces: Mapping[str, Sequence[str]] = field(default_factory=dict)  # that have a relation of each name
    functions: Mapping[str, str | None] = field(default_factory=dict)  # that may read, with any plain source
    plain_functions: Set[str] | None = None  # that read no table. None: all
    row_functions: Set[str] = frozenset()  # that `users.name` may call on a row

    def keys_of(self, name: str, namespace: str | None = None) -> list[str]:
        """Of the relations that a name may mean."""
        if self.dialect == "sqlite":
            return [name] if (namespace or "main").lower() == "main" else []
        return [f"{each}.{name}" for each in self.namespaces.get(name, ()) if namespace in (None, each)]


def as_reported(kind: Kind, value: object) -> str | None:
    """A parameter as a trigger would report an equal value. None if that is not certain."""
    if kind == "text":
        return value[:LONGEST_VALUE] if type(value) is str and "\0" not in value else None
    if kind == "integer":
        number = int(value) if type(value) is str and _INTEGER.fullmatch(value) else value
        # SQLite keeps a larger one as a float, which other numbers equal too.
        return str(number) if type(number) is int and abs(number) < 2**63 else None
    try:
        return str(UUID(str(value))) if isinstance(value, str | UUID) else None
    except ValueError:
        return None
