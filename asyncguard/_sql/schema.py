"""What is known of a watched database."""

import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias
from uuid import UUID

# Only these have one spelling for each value. `citext`, `char(n)`, numbers and times have several.
Kind: TypeAlias = Literal["integer", "text", "uuid"]

_MOST_INDEXED = 8  # each costs every write of the table a tag or two
LONGEST_VALUE = 200  # characters of a value that a trigger reports

_INTEGER = re.compile(r"[+-]?[0-9]{1,30}")


class Column(NamedTuple):
    name: str
    kind: Kind | None
    rank: int | None  # if it leads an index or a foreign key. The lowest is the most selective.
    place_in_key: int | None  # from 1, if it is in the primary key
    is_unique: bool
    may_be_null: bool = False  # even in the primary key, as on SQLite
    is_virtual: bool = False  # no trigger of PostgreSQL sees such a one change
    type_id: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Table:
    """`indexed` are the columns whose values its triggers report, the most selective first."""

    name: str  # in tags. A partition has that of its root.
    indexed: Mapping[str, Kind]
    columns: Mapping[str, Kind | None] = field(default_factory=dict)  # all in their order, or else none
    key: Sequence[
        str
    ] = ()  # those of them that are in the primary key and never NULL, the most selective first
    unique: Set[str] = frozenset()  # the columns in which no two rows have the same value

    @classmethod
    def of(cls, name: str, columns: Sequence[Column], reported: Sequence[str]) -> "Table":
        kinds = {each.name: each.kind for each in columns}
        indexed = {column: kind for column in reported if (kind := kinds.get(column))}
        places = {
            each.name: each.place_in_key for each in columns if each.place_in_key and not each.may_be_null
        }
        key = sorted(places.keys() & indexed.keys(), key=lambda column: -places[column])
        unique = {each.name for each in columns if each.is_unique}
        return cls(name, indexed, {} if any(each.is_virtual for each in columns) else kinds, key, unique)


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


def columns_to_report(columns: Sequence[Column]) -> tuple[str, ...]:
    """Those that queries are likely to pick rows by, the most selective first, and the primary key."""
    indexed = [each for each in columns if each.kind and each.rank is not None]
    indexed.sort(key=lambda each: each.rank or 0)
    key = [each for each in columns if each.kind and each.place_in_key]
    return tuple(dict.fromkeys(each.name for each in indexed[:_MOST_INDEXED] + key))


def quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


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
