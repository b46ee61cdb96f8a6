"""What a query does with each column of each table.

A column is *shown* if it only passes, unchanged, into the result. Any other use *decides*: it may change
which rows there are, their order, or a value that is computed. In doubt, a column decides.
"""

from collections import defaultdict
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

from sqlglot import exp

from asyncguard._sql.reads.lookups import Level, Lookup, TableOf, name_of
from asyncguard._sql.reads.parsing import Parsed, is_parameter
from asyncguard._sql.schema import Kind, Schema, Table

ALL = ""  # in place of a column's name: the whole row


class Source(NamedTuple):
    item: int  # the `id` of a table or subquery in some FROM
    column: str


class Output(NamedTuple):
    name: str | None  # None if the database makes one up
    source: Source | None  # None if it is computed


class Columns:
    def __init__(self, parsed: Parsed, schema: Schema, table_of: TableOf, *, has_result: bool) -> None:
        """The query of a view has no result that we would see."""
        tree, self.schema = parsed.tree, schema
        levels = self.levels = dict[int, Level]()  # by the `id` of their SELECT
        for select in tree.find_all(exp.Select):
            levels[id(select)] = Level(select, schema, table_of, levels)
        self.lookups: dict[int, Lookup] = {}
        self.tables: dict[int, Table] = {}
        self._subqueries: dict[int, Level] = {}
        for level in levels.values():
            self.lookups.update(level.lookups())
            self.tables |= {id(level.items[alias]): table for alias, table in level.tables.items()}
            for item in level.items.values():
                if isinstance(item, exp.Subquery) and id(item.this) in levels:
                    self._subqueries[id(item)] = levels[id(item.this)]
        self._outputs: dict[Level, list[Output] | None] = {}
        self._plain: set[int] = set()  # the nodes that are outputs with a source
        for level in levels.values():
            self._outputs_of(level)
        self.root = levels.get(id(tree)) if has_result else None
        self.result = (self._outputs[self.root] if self.root else None) or []
        self.uses = [*self._named(tree), *self._by_position(), *self._unnamed(parsed.lost)]
        self.deciding: defaultdict[int, set[str]] = defaultdict(set)
        for source in [*(source for _, source in self.uses), *self._compared_outputs()]:
            for item, column in self._origins(source):
                self.deciding[item].add(column)

    def shown(self, item: int) -> dict[str, int]:
        """The columns of a table that are in the result, each with its position."""
        origins = (output.source and self.origin(output.source) for output in self.result)
        return {origin.column: at for at, origin in enumerate(origins) if origin and origin.item == item}

    def kind_of(self, source: Source) -> Kind | None:
        origin = self.origin(source)
        return self.tables[origin.item].columns.get(origin.column) if origin else None

    def source_of(self, level: Level, node: Any) -> Source | None:
        """If the node is surely that column, of an item of this level."""
        if not isinstance(node, exp.Column) or not isinstance(node.this, exp.Identifier):
            return None
        name = name_of(node.this, self.schema)
        if node.table:
            items = [level.items[found[0]]] if (found := level.column(node)) else []
        else:
            items = level.all_items
        names = [(id(item), self._names(id(item))) for item in items]
        having = [item for item, known in names if known is None or name in known]
        return Source(having[0], name) if len(having) == 1 and self._names(having[0]) else None

    def _names(self, item: int) -> list[str] | None:
        """Of its columns, in their order. None unless all are known, and differ."""
        if table := self.tables.get(item):
            return list(table.columns) or None
        outputs = self._outputs_of(self._subqueries[item]) if item in self._subqueries else None
        names = [output.name for output in outputs or () if output.name]
        return names if outputs and len(set(names)) == len(outputs) else None

    def _outputs_of(self, level: Level) -> list[Output] | None:
        if level not in self._outputs:
            parts = [self._output(level, each) for each in level.select.expressions]
            is_known = all(parts) and not _merges_columns(level)
            self._outputs[level] = [each for part in parts for each in part] if is_known else None
            for each, part in zip(level.select.expressions, parts, strict=True):
                if is_known and part[0].source:
                    self._plain.add(id(each.unalias()))
        return self._outputs[level]

    def _output(self, level: Level, each: Any) -> list[Output]:
        """Several for a star, or none if what it stands for is not known."""
        node = each.unalias()
        if isinstance(node, exp.Star):
            return self._expanded(level.all_items)
        if isinstance(node, exp.Column) and isinstance(node.this, exp.Star):
            item = None if node.db else level.items.get(name_of(node.args["table"], self.schema))
            return self._expanded([item]) if item else []
        if node.is_star and not isinstance(node, exp.Query):  # as in `(users).*`
            return []
        name = each.args.get("alias") or (node.this if isinstance(node, exp.Column) else None)
        is_named = isinstance(name, exp.Identifier)
        return [Output(name_of(name, self.schema) if is_named else None, self.source_of(level, node))]

    def _expanded(self, items: list[Any]) -> list[Output]:
        names = {id(item): self._names(id(item)) or [] for item in items}
        outputs = [Output(name, Source(item, name)) for item in names for name in names[item]]
        return outputs if all(names.values()) else []

    def origin(self, source: Source) -> Source | None:
        """The column of a table that it surely is."""
        if source.item in self.tables:
            return source
        outputs = self._outputs[self._subqueries[source.item]] or ()
        inner = next(output.source for output in outputs if output.name == source.column)
        return inner and self.origin(inner)

    def _origins(self, source: Source) -> Iterator[Source]:
        """The columns of tables that it may be. What is computed has counted as deciding already."""
        is_known = source.column in (self._names(source.item) or ())
        if source.item in self.tables:
            yield source if is_known else Source(source.item, ALL)
        elif level := self._subqueries.get(source.item):
            for output in self._outputs[level] or ():
                if output.source and (not is_known or output.name == source.column):
                    yield from self._origins(output.source)

    # Each of the following gives the uses of one kind, with the node that makes them.

    def _named(self, tree: Any) -> Iterator[tuple[Any, Source]]:
        for node in tree.find_all(exp.Column, exp.Star):
            if id(node) in self._plain or is_parameter(node):
                continue
            if isinstance(node, exp.Column):
                meanings = self._qualified(node) if node.table else self._unqualified(node)
                yield from ((node, source) for source in meanings)
            elif not isinstance(node.parent, exp.Column | exp.Count):
                for level in self._around(node)[:1]:
                    yield from ((node, Source(id(item), ALL)) for item in level.all_items)

    def _qualified(self, node: Any) -> list[Source]:
        name = name_of(node.this, self.schema) if isinstance(node.this, exp.Identifier) else ALL
        items = [item for level in self._around(node) for item in level.all_items]
        return [Source(id(item), name) for item in items if item.alias_or_name.lower() == node.table.lower()]

    def _unqualified(self, node: Any) -> list[Source]:
        """It may be a column of any level around it, a whole row, or the name of an output."""
        name, levels = name_of(node.this, self.schema), self._around(node)
        items = [item for level in levels for item in level.all_items]
        columns = [Source(id(item), name) for item in items if name in (self._names(id(item)) or [name])]
        rows = [Source(id(item), ALL) for item in items if item.alias_or_name.lower() == name.lower()]
        outputs = self._outputs_named(name, levels)
        is_known = any(self._names(each.item) for each in columns) or (
            outputs and node.find_ancestor(exp.Order, exp.Group)
        )
        if not is_known:  # such as `rowid`
            return [Source(id(item), ALL) for item in items]
        return columns + rows + [output.source for output in outputs if output.source]

    def _outputs_named(self, name: str, levels: list[Level]) -> list[Output]:
        return [each for level in levels for each in self._outputs[level] or () if each.name == name]

    def _by_position(self) -> Iterator[tuple[Any, Source]]:
        """`ORDER BY 2`. Some drivers write a parameter into the text, so that may be a position too."""
        for level, outputs in self._outputs.items():
            for term in order.expressions if (order := level.select.args.get("order")) else ():
                if all(map(is_parameter, term.find_all(exp.Column))):
                    at = int(term.this.name) if isinstance(term.this, exp.Literal) and term.this.is_int else 0
                    meant = (outputs or [])[at - 1 : at] if at else outputs or []
                    yield from ((term.this, output.source) for output in meant if output.source)

    def _unnamed(self, lost: Set[str]) -> Iterator[tuple[Any, Source]]:
        """The parser drops some arguments, and takes some columns for units or for a lambda's variables."""
        for level in self.levels.values():
            merges_columns = _merges_columns(level)
            for item in level.all_items:
                names = self._names(id(item))
                is_opaque = names is None and id(item) in self._subqueries
                if is_opaque or item.alias_or_name.lower() in lost or merges_columns:
                    yield level.select, Source(id(item), ALL)
                yield from ((level.select, Source(id(item), n)) for n in names or () if n.lower() in lost)
            for output in self._outputs[level] or ():
                if output.source and output.name and output.name.lower() in lost:
                    yield level.select, output.source

    def _compared_outputs(self) -> Iterator[Source]:
        """Those that go anywhere but to the result or to a FROM, or by which rows are merged."""
        passing = {self.root, *self._subqueries.values()}
        for level, outputs in self._outputs.items():
            sources = [output.source for output in outputs or () if output.source]
            if level not in passing or _groups_rows(level):
                yield from sources
            elif level.select.args.get("distinct"):
                yield from (each for each in sources if not self._follows_from_key(each, sources))

    def _follows_from_key(self, source: Source, outputs: list[Source]) -> bool:
        """DISTINCT tells the rows of a table apart by their key, whatever else they hold."""
        table = self.tables.get(source.item)
        keys = [column for column in table.key if column in table.unique] if table else []
        return source.column not in keys and any(Source(source.item, key) in outputs for key in keys)

    def _around(self, node: Any) -> list[Level]:
        """The innermost first."""
        levels = []
        while (node := node.parent_select) is not None:
            levels.append(self.levels[id(node)])
        return levels


def _groups_rows(level: Level) -> bool:
    clauses = level.select.args
    is_distinct_on = (distinct := clauses.get("distinct")) and distinct.args.get("on")
    return bool(clauses.get("group") or clauses.get("having") or is_distinct_on)


def _merges_columns(level: Level) -> bool:
    """`USING` and `NATURAL` compare columns that no node names, and change what a star stands for."""
    joins = [join for join in level.select.find_all(exp.Join) if join.parent_select is level.select]
    return any(join.args.get("using") or join.method for join in joins)
