"""From the final text of a statement, as the driver gets it, to the tags of what it reads. No I/O.

`rows.py` says what each mention of a table depends on. Whatever is not understood gives the tag of every
write. Not even that covers a table with no trigger, so such text is searched for names.
A mistake in the direction of doubt costs only hits.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from sqlglot import exp

from asyncguard._sql.reads.columns import Columns
from asyncguard._sql.reads.lookups import name_of
from asyncguard._sql.reads.parsing import Parsed, Places, parse, shape_of
from asyncguard._sql.reads.rows import Listing, Result, Rows, Run, listing_of, rows_in
from asyncguard._sql.schema import Schema, Table
from asyncguard._sql.statements import classify, code_of
from asyncguard._sql.tags import ANY_WRITE, SCHEMA, bulk_tag, name_tag

_LONGEST_STATEMENT = 2_000_000  # characters: enough for the 32,767 parameters that asyncpg takes
_LONGEST_PARSED = 30_000  # with each list of parameters as one. It blocks the event loop meanwhile.
_DEEPEST_VIEW = 20
_READS_NOTHING = re.compile(
    r"\s*+(?:begin|commit|pragma|release|reset|rollback|savepoint|set|show)\b[^;]*+;?\s*+$"
)
_QUERY = re.compile(r"[\s(]*+(?:select|values|with)\b")
_WORD = re.compile(r"\w++")
_BUILDS_A_QUERY = re.compile(r"\bexecute\b")
_CLOCK = re.compile(
    r"\b(?:current_(?:date|time|timestamp)|localtime|localtimestamp)\b|'\s*+(?:now|today|tomorrow|yesterday)\b"
    r"|\b(?:age|now|timeofday|(?:clock|statement|transaction)_timestamp)\s*+\("
    r"|\b(?:date|datetime|julianday|time|unixepoch)\s*+\(\s*+(?:\)|'subsec)|\bstrftime\s*+\([^,()]*+\)",
    re.IGNORECASE,
)
_SYNTAX = ("all", "grouping", "row", "some")  # that the parser takes for functions
_PLAIN_IN_SQLITE = ("generate_series", "json_each", "json_tree", "jsonb_each", "jsonb_tree")


class Path(NamedTuple):
    """Where a connection looks for a name that has no schema."""

    namespaces: tuple[str, ...]  # those of its `search_path` that exist
    first: str  # on its `search_path`, where nothing that is made later can come before it


class Reading(NamedTuple):
    """What one statement reads, whatever its parameters."""

    tags: frozenset[str] = frozenset()
    rows: tuple[Rows, ...] = ()
    unwatched: frozenset[str] = frozenset()
    places: Places = ()
    reads_the_clock: bool = False
    needs_path: bool = False  # several schemas have one of its names, so read it again with the `Path`
    listing: Listing | None = None

    @property
    def needs_result(self) -> bool:
        return self.listing is not None or any(each.key for each in self.rows)

    def coarse(self, tags: set[str]) -> Iterator[tuple[str, str]]:
        """The tables of which these tags cover more than some rows, each with the reason."""
        if ANY_WRITE in tags:
            cause = "any write drops it, as it calls a function, is under row security or was not understood"
            yield "any table", cause
        for each in self.rows:
            if why := each.why_coarse(tags):
                yield each.table.name, why

    def tags_for(
        self, parameters: Any, result: Result | None = None, earlier: Sequence[tuple[Listing, Run]] = ()
    ) -> set[str]:
        """Without the result, they are wider."""
        tags, run = set(self.tags), Run(self.places, parameters, result, earlier)
        for each in self.rows:
            tags.update(each.tags(run))
        return tags


_UNKNOWN = Reading(frozenset({SCHEMA, ANY_WRITE}))


class Reader:
    """`reader.read(sql)` remembers its answers, as parsing takes a millisecond or more."""

    def __init__(self, schema: Schema, paramstyle: str) -> None:
        self.schema = schema
        self._paramstyle = paramstyle
        self._by_text = lru_cache(maxsize=1024)(self._read)
        self._by_shape = lru_cache(maxsize=1024)(self._read_shape)
        self._by_word: dict[str, list[str]] = {}  # the names of relations and functions, by their first
        for name in {*schema.namespaces, *schema.functions, *(() if schema.namespaces else schema.views)}:
            self._by_word.setdefault([*_WORD.findall(name.lower()), ""][0], []).append(name)

    def read(self, sql: str, path: Path | None = None) -> Reading:
        return self._by_text(sql, path) if len(sql) <= _LONGEST_PARSED else self._read(sql, path)

    def _read(self, sql: str, path: Path | None) -> Reading:
        if len(sql) > _LONGEST_STATEMENT:
            return self._unknown(sql)
        text, places = shape_of(sql, self._paramstyle)
        return self._query(text, path, 0)._replace(places=places)

    def _query(self, text: str, path: Path | None, depth: int) -> Reading:
        is_kept = depth or len(text) <= _LONGEST_PARSED  # the schema holds a view's text anyway
        if is_kept and depth <= _DEEPEST_VIEW:
            return self._by_shape(text, path, depth)
        return self._unknown(text)

    def _read_shape(self, text: str, path: Path | None, depth: int) -> Reading:
        code = code_of(text)
        if _READS_NOTHING.match(code):
            return Reading()
        is_query = len(text) <= _LONGEST_PARSED and _QUERY.match(code) and not classify(text).writes
        if not is_query or (parsed := parse(text, self.schema.dialect)) is None:
            return self._unknown(text)
        try:
            clock = Reading(reads_the_clock=bool(_CLOCK.search(text)))
            return _joined([clock, *self._parts(parsed, path, depth)])
        except Exception:  # too deep for us, or not SQL that the database will take
            return self._unknown(text)

    def _unknown(self, text: str) -> Reading:
        """It may read all that it names, in any schema, and all that those name in their turn."""
        schema, texts, seen = self.schema, [text], set[str]()
        unwatched: set[str] = set()
        for each in texts:  # which grows
            for name in set(self._names_in(each)) - seen:
                seen.add(name)
                source = schema.functions.get(name, "")
                if source is None or _BUILDS_A_QUERY.search(source.lower()):
                    unwatched |= schema.unwatched
                keys = schema.keys_of(name)
                unwatched.update(key for key in keys if key in schema.unwatched)
                texts += filter(None, [source, *map(schema.views.get, keys), *map(schema.opaque.get, keys)])
        reads_the_clock = any(map(_CLOCK.search, texts))
        return _UNKNOWN._replace(unwatched=frozenset(unwatched), reads_the_clock=reads_the_clock)

    def _names_in(self, text: str) -> Iterator[str]:
        words = {"", *_WORD.findall(text.lower())}
        for word in words:
            for name in self._by_word.get(word, ()):
                if words.issuperset(_WORD.findall(name.lower())):
                    yield name

    def _parts(self, parsed: Parsed, path: Path | None, depth: int) -> Iterator[Reading]:
        schema, tree = self.schema, parsed.tree
        yield from self._calls(parsed)
        columns = Columns(parsed, schema, lambda node: self._table(node, path), has_result=not depth)
        rows = rows_in(columns)
        yield Reading(listing=listing_of(columns))
        for node in tree.find_all(exp.Table):
            yield from self._relation(node, node.this, node.args.get("db"), path, depth, rows.get(id(node)))
        for node in tree.find_all(exp.In) if schema.dialect == "sqlite" else ():
            if isinstance(other := node.args.get("field"), exp.Column):  # `id IN banned`
                yield from self._relation(node, other.this, other.args.get("table"), path, depth, None)
            elif other is not None:
                yield _UNKNOWN

    def _relation(
        self, node: Any, name: Any, namespace: Any, path: Path | None, depth: int, rows: Rows | None
    ) -> Iterator[Reading]:
        schema = self.schema
        if not isinstance(name, exp.Identifier):
            # In SQLite, `docs('word')` reads a virtual table. PostgreSQL's functions are in its catalog.
            is_virtual = isinstance(name, exp.Anonymous) and name.name.lower() not in _PLAIN_IN_SQLITE
            yield _UNKNOWN if is_virtual and schema.dialect == "sqlite" else Reading()
            return
        if (keys := self._keys(node, name := name_of(name, schema), namespace, path)) is None:
            return
        if len(keys) != 1:
            unknown = Reading(unwatched=frozenset({name}), needs_path=len(keys) > 1)
            yield _UNKNOWN if schema.dialect == "sqlite" else unknown
            return
        (key,) = keys
        yield Reading(rows=(rows,)) if rows else self._whole(key, depth)
        if schema.dialect == "postgres":  # These change when the name comes to mean something else.
            if (table := schema.tables.get(key)) is None or table.name != key:
                yield Reading(frozenset({bulk_tag(key)}))
            if not namespace and not (path and key == f"{path.first}.{name}"):
                yield Reading(frozenset({name_tag(name)}))

    def _keys(self, node: Any, name: str, namespace: Any, path: Path | None) -> list[str] | None:
        """Of the relations that it may mean. None for a query of a WITH."""
        schema = self.schema
        if namespace:
            return schema.keys_of(name, name_of(namespace, schema))
        if self._is_cte(node, name):
            return None
        if path is None:
            return schema.keys_of(name)
        return [key for each in path.namespaces for key in schema.keys_of(name, each)][:1]

    def _table(self, node: Any, path: Path | None) -> Table | None:
        if not isinstance(node, exp.Table) or not isinstance(node.this, exp.Identifier):
            return None
        keys = self._keys(node, name_of(node.this, self.schema), node.args.get("db"), path)
        return self.schema.tables.get(keys[0]) if keys and len(keys) == 1 else None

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

    def _whole(self, key: str, depth: int) -> Reading:
        schema = self.schema
        if key in schema.unwatched:
            return Reading(unwatched=frozenset({key}))
        if key in schema.tables:
            return Reading(rows=(Rows(schema.tables[key]),))
        if key in schema.views:
            return self._query(schema.views[key], None, depth + 1)
        return self._unknown(schema.opaque.get(key, ""))

    def _calls(self, parsed: Parsed) -> Iterator[Reading]:
        schema = self.schema
        if names := (parsed.called & schema.functions.keys()) | (parsed.fields & schema.row_functions):
            yield self._unknown(" ".join(names))
        if (plain := schema.plain_functions) is not None:  # Look for one that is newer than `schema`.
            for name in {call.name.lower() for call in parsed.tree.find_all(exp.Anonymous)}:
                if name not in plain and name not in _SYNTAX and name not in schema.functions:
                    yield _UNKNOWN._replace(unwatched=frozenset(schema.unwatched))


def _joined(parts: list[Reading]) -> Reading:
    return Reading(
        frozenset({SCHEMA}).union(*(part.tags for part in parts)),
        tuple(dict.fromkeys(each for part in parts for each in part.rows)),
        frozenset[str]().union(*(part.unwatched for part in parts)),
        reads_the_clock=any(part.reads_the_clock for part in parts),
        needs_path=any(part.needs_path for part in parts),
        listing=next((part.listing for part in parts if part.listing), None),
    )
