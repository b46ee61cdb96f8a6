"""From the final text of a statement, as the driver gets it, to the tags of what it reads. No I/O.

Equality on a pinned column gives row tags, any other use of a table gives its tag, and whatever is not
understood gives the tag of every write. So a mistake in the direction of doubt costs only hits.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from sqlglot import exp

from asyncguard._sql.reads.parsing import Parsed, Place, parse, shape_of
from asyncguard._sql.reads.pins import Pin, name_of, pins_in
from asyncguard._sql.schema import Schema, Table, as_reported
from asyncguard._sql.statements import classify, code_of
from asyncguard._sql.tags import ANY_WRITE, SCHEMA, bulk_tag, row_tag, table_tag

_LONGEST_STATEMENT = 2_000_000  # characters: enough for the 32,767 parameters that asyncpg takes
_LONGEST_PARSED = 30_000  # with each list of parameters as one. It blocks the event loop meanwhile.
_MOST_VALUES = 100  # for one table of one statement. More stand for the table.
_DEEPEST_VIEW = 20
_READS_NOTHING = re.compile(
    r"\s*+(?:begin|commit|pragma|release|reset|rollback|savepoint|set|show)\b[^;]*+;?\s*+$"
)
_QUERY = re.compile(r"[\s(]*+(?:select|values|with)\b")
_WORD = re.compile(r"[\w$]++")
_SYNTAX = ("all", "grouping", "row", "some")  # that the parser takes for functions
_PLAIN_IN_SQLITE = ("generate_series", "json_each", "json_tree", "jsonb_each", "jsonb_tree")


class Reading(NamedTuple):
    """What one statement reads, whatever its parameters."""

    tags: frozenset[str] = frozenset()
    pins: tuple[Pin, ...] = ()
    unwatched: frozenset[str] = frozenset()
    places: tuple[tuple[Place, ...], ...] = ()

    def tags_for(self, parameters: Any) -> set[str]:
        tags = set(self.tags)
        for pin in self.pins:
            tags.update(self._row_tags(pin, parameters) or [table_tag(pin.table)])
        return tags

    def _row_tags(self, pin: Pin, parameters: Any) -> list[str] | None:
        try:
            values = [value for term in pin.terms for value in term.values(self.places, parameters)]
        except (LookupError, TypeError):  # as for the list of an `executemany`
            return None
        if len(values) > _MOST_VALUES:
            return None
        tags = [bulk_tag(pin.table)]
        for value in values:
            if (text := as_reported(pin.kind, value)) is None:
                return None
            tags.append(row_tag(pin.table, pin.column, text))
        return tags


_UNKNOWN = Reading(frozenset({SCHEMA, ANY_WRITE}))


class Reader:
    """`reader.read(sql)` remembers its answers, as parsing takes a millisecond or more."""

    def __init__(self, schema: Schema, paramstyle: str) -> None:
        self.schema = schema
        self._paramstyle = paramstyle
        self._by_text = lru_cache(maxsize=1024)(self._read)
        self._by_shape = lru_cache(maxsize=1024)(self._read_shape)

    def read(self, sql: str) -> Reading:
        return self._by_text(sql) if len(sql) <= _LONGEST_PARSED else self._read(sql)

    def _read(self, sql: str) -> Reading:
        if len(sql) > _LONGEST_STATEMENT:
            return self._unknown(sql)
        text, places = shape_of(sql, self._paramstyle)
        return self._query(text, 0)._replace(places=places)

    def _query(self, text: str, depth: int) -> Reading:
        if depth > _DEEPEST_VIEW:
            return _UNKNOWN
        is_kept = depth or len(text) <= _LONGEST_PARSED  # the schema holds a view's text anyway
        return self._by_shape(text, depth) if is_kept else self._unknown(text)

    def _read_shape(self, text: str, depth: int) -> Reading:
        code = code_of(text)
        if _READS_NOTHING.match(code):
            return Reading()
        is_query = len(text) <= _LONGEST_PARSED and _QUERY.match(code) and not classify(text).writes
        if not is_query or (parsed := parse(text, self.schema.dialect)) is None:
            return self._unknown(text, depth)
        try:
            return _joined(list(self._parts(parsed, depth)))
        except (RecursionError, ValueError):  # too deep for us, or not SQL that the database will take
            return self._unknown(text, depth)

    def _unknown(self, text: str, depth: int = 0) -> Reading:
        """Not even the tag of every write covers a table with no trigger, so look for their names."""
        if not (schema := self.schema).unwatched:
            return _UNKNOWN
        words = set(_WORD.findall(text.lower()))
        names = [
            name
            for name in (*schema.unwatched, *schema.views)
            if words.issuperset(_WORD.findall(name.lower()))
        ]
        return _joined([_UNKNOWN, *(self._whole(name, depth) for name in names)])

    def _parts(self, parsed: Parsed, depth: int) -> Iterator[Reading]:
        schema, tree = self.schema, parsed.tree
        if self._calls_unknown_functions(parsed):
            yield _UNKNOWN
        pins = pins_in(tree, schema, self._table)
        for node in tree.find_all(exp.Table):
            if id(node) in pins:
                yield Reading(pins=(pins[id(node)],))
            else:
                yield self._relation(node, node.this, node.db, depth)
        for node in tree.find_all(exp.In) if schema.dialect == "sqlite" else ():
            if isinstance(other := node.args.get("field"), exp.Column):  # `id IN banned`
                yield self._relation(node, other.this, other.table, depth)
            elif other is not None:
                yield _UNKNOWN

    def _relation(self, node: Any, name: Any, db: str, depth: int) -> Reading:
        if not isinstance(name, exp.Identifier):
            # In SQLite, `docs('word')` reads a virtual table. PostgreSQL's functions are in its catalog.
            is_virtual = isinstance(name, exp.Anonymous) and name.name.lower() not in _PLAIN_IN_SQLITE
            return _UNKNOWN if is_virtual and self.schema.dialect == "sqlite" else Reading()
        name = name_of(name, self.schema)
        return Reading() if not db and self._is_cte(node, name) else self._whole(name, depth)

    def _table(self, node: Any) -> Table | None:
        if not isinstance(node, exp.Table) or not isinstance(node.this, exp.Identifier):
            return None
        name = name_of(node.this, self.schema)
        return None if not node.db and self._is_cte(node, name) else self.schema.tables.get(name)

    def _is_cte(self, node: Any, name: str) -> bool:
        """In PostgreSQL, `WITH users AS (SELECT * FROM users)` reads the table."""
        child = None
        while node is not None:
            for clause in node.iter_expressions() if isinstance(node, exp.Query) else ():
                if isinstance(clause, exp.With) and name in self._visible(clause, child):
                    return True
            child, node = node if isinstance(node, exp.CTE) else child, node.parent
        return False

    def _visible(self, clause: Any, inside: Any) -> list[str]:
        sees_all = clause.args.get("recursive") or self.schema.dialect == "sqlite"
        ctes = takewhile(lambda cte: sees_all or cte is not inside, clause.expressions)
        return [name_of(cte.args["alias"].this, self.schema) for cte in ctes]

    def _whole(self, name: str, depth: int) -> Reading:
        schema = self.schema
        if name in schema.unwatched:
            return Reading(unwatched=frozenset({name}))
        if name in schema.tables:
            return Reading(frozenset({table_tag(schema.tables[name].name)}))
        return self._query(schema.views[name], depth + 1) if name in schema.views else _UNKNOWN

    def _calls_unknown_functions(self, parsed: Parsed) -> bool:
        schema = self.schema
        if parsed.called & schema.reading_functions or parsed.fields & schema.row_functions:
            return True
        # It has been made since we read the catalog.
        return (plain := schema.plain_functions) is not None and any(
            (name := call.name.lower()) not in plain and name not in _SYNTAX
            for call in parsed.tree.find_all(exp.Anonymous)
        )


def _joined(parts: list[Reading]) -> Reading:
    return Reading(
        frozenset({SCHEMA}).union(*(part.tags for part in parts)),
        tuple(dict.fromkeys(pin for part in parts for pin in part.pins)),
        frozenset[str]().union(*(part.unwatched for part in parts)),
    )
