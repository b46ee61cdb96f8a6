"""From the final text of a statement, as the driver gets it, to the tags of what it reads. No I/O.

Equality on a pinned column gives row tags, any other use of a table gives its tag, and whatever is not
understood gives the tag of every write. So a mistake in the direction of doubt costs only hits.
"""

import itertools
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import sqlglot
from sqlglot import exp

from asyncguard._sql.pins import PARAMETER, Pin, name_of, pins_in
from asyncguard._sql.schema import Schema, as_reported
from asyncguard._sql.statements import classify, code_of
from asyncguard._sql.tags import ANY_WRITE, SCHEMA, bulk_tag, row_tag, table_tag

_LONGEST_STATEMENT = 100_000  # characters. Parsing takes about 5 microseconds for each.
_MOST_VALUES = 64  # in one `IN`. More stand for the table.
_DEEPEST_VIEW = 20
_READS_NOTHING = re.compile(
    r"\s*+(?:begin|commit|pragma|release|reset|rollback|savepoint|set|show)\b[^;]*+;?\s*+$"
)
_QUERY = re.compile(r"[\s(]*+(?:select|values|with)\b")
_QUOTED = r"""--[^\n]*+|/\*.*?\*/|'[^']*+'|"[^"]*+"|`[^`]*+`"""
_PLACEHOLDERS = {
    "numeric_dollar": re.compile(_QUOTED + r"|\$(?P<name>\d++)", re.DOTALL),
    "pyformat": re.compile(_QUOTED + r"|%%|%(?:\((?P<name>[^)]++)\))?s", re.DOTALL),
    "qmark": re.compile(_QUOTED + r"|\[[^\]]*+\]|\?(?P<name>\d++)?", re.DOTALL),
}
_LONE_WORD = re.compile(r'(?<![\w."])(?<!\bas )"?(\w++)"?+(?!\.)')
_CALLED = re.compile(r'(\w++)"?\s*+\(')


class Reading(NamedTuple):
    """What one statement reads, whatever its parameters."""

    tags: frozenset[str] = frozenset()
    pins: tuple[Pin, ...] = ()
    places: tuple[int | str, ...] = ()  # where the driver finds each parameter
    unwatched: frozenset[str] = frozenset()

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
        texts = [as_reported(pin.kind, value) for value in values[: _MOST_VALUES + 1]]
        if len(texts) > _MOST_VALUES or None in texts:
            return None
        return [bulk_tag(pin.table), *(row_tag(pin.table, pin.column, text or "") for text in texts)]


_UNKNOWN = Reading(frozenset({SCHEMA, ANY_WRITE}))


class Reader:
    """`reader.read(sql)` remembers its answers, as parsing takes a millisecond or more."""

    def __init__(self, schema: Schema, paramstyle: str) -> None:
        self.schema = schema
        self._placeholder = _PLACEHOLDERS["pyformat" if paramstyle == "format" else paramstyle]
        self._remembered = lru_cache(maxsize=2048)(self._read)

    def read(self, sql: str) -> Reading:
        return _UNKNOWN if len(sql) > _LONGEST_STATEMENT else self._remembered(sql)

    def _read(self, sql: str, depth: int = 0) -> Reading:
        code = code_of(sql)
        if _READS_NOTHING.match(code):
            return Reading()
        if not _QUERY.match(code) or classify(sql).writes or depth > _DEEPEST_VIEW:
            return _UNKNOWN
        text, places = (sql, ()) if depth else self._named(sql)
        try:
            trees = [tree for tree in sqlglot.parse(text, read=self.schema.dialect) if tree is not None]
        except (sqlglot.errors.SqlglotError, RecursionError):
            return _UNKNOWN
        if len(trees) != 1 or trees[0].find(exp.Command):
            return _UNKNOWN
        parts = list(self._parts(trees[0], text, depth))
        return Reading(
            frozenset({SCHEMA}).union(*(part.tags for part in parts)),
            tuple(pin for part in parts for pin in part.pins),
            places,
            frozenset[str]().union(*(part.unwatched for part in parts)),
        )

    def _parts(self, tree: Any, text: str, depth: int) -> Iterator[Reading]:
        schema = self.schema
        if self._calls_unknown_functions(tree, text):
            yield _UNKNOWN
        named = {name_of(cte.args["alias"].this, schema) for cte in tree.find_all(exp.CTE)}
        pins = {} if depth else pins_in(tree, schema, named)
        seen = set()
        for table in tree.find_all(exp.Table):
            if isinstance(table.this, exp.Identifier):  # and not a function, such as `unnest`
                seen.add(name := name_of(table.this, schema))
                if (pin := pins.get(id(table))) is not None:
                    yield Reading(pins=(pin,))
                elif name not in named or name in schema.tables or name in schema.views or table.db:
                    yield self._whole(name, depth)
        # The parser takes some relations for columns, as in SQLite's `id IN banned`.
        for word in set(_LONE_WORD.findall(text.lower())) - seen:
            if word in schema.tables or word in schema.views:
                yield self._whole(word, depth)

    def _whole(self, name: str, depth: int) -> Reading:
        schema = self.schema
        if name in schema.unwatched:
            return Reading(unwatched=frozenset({name}))
        if name in schema.tables:
            return Reading(frozenset({table_tag(schema.tables[name].name)}))
        return self._remembered(schema.views[name], depth + 1) if name in schema.views else _UNKNOWN

    def _calls_unknown_functions(self, tree: Any, text: str) -> bool:
        # By their names in the text too: the parser knows the functions of many databases, and renames them.
        if not self.schema.reading_functions.isdisjoint(_CALLED.findall(text.lower())):
            return True
        plain = self.schema.plain_functions
        return plain is not None and any(
            call.name.lower() not in plain for call in tree.find_all(exp.Anonymous)
        )

    def _named(self, sql: str) -> tuple[str, tuple[int | str, ...]]:
        """Each placeholder becomes a name, which any dialect can parse."""
        places: list[int | str] = []
        positions = itertools.count()

        def rename(found: re.Match[str]) -> str:
            if found[0][0] not in "$%?" or found[0] == "%%":
                return "%" if found[0] == "%%" else found[0]
            name = found["name"]
            places.append(next(positions) if name is None else name if found[0][0] == "%" else int(name) - 1)
            return f" {PARAMETER}{len(places) - 1} "

        return self._placeholder.sub(rename, sql), tuple(places)
