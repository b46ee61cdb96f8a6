"""Queries as they are written by hand.

Most are plain outer joins with two other features, as a second reason for a wide dependency would hide a
mistake in the first. Every order is total, as the database could otherwise give two answers.
"""

import itertools
from typing import NamedTuple

from sqlalchemy import text

from .schema import LINKS, TABLES, VALUES, kind_of

_SHARE_OF_PAIRS = 0.2
# The chance of each at each place, in a query that may have them all.
_FEATURES = {
    "bare names": 0.06,
    "union": 0.04,
    "subquery": 0.12,
    "view": 0.04,
    "odd link": 0.08,
    "nested join": 0.2,
    "inner join": 0.35,
    "right join": 0.1,
    "inequality": 0.07,
    "filter in ON": 0.2,
    "list in ON": 0.04,
    "comma": 0.05,
    "filter": 0.3,
    "few columns": 0.6,
    "computed": 0.2,
    "window": 0.06,
    "group": 0.12,
    "bare columns": 0.04,
    "distinct": 0.08,
    "alias": 0.2,
    "order by output": 0.25,
}


class Field(NamedTuple):
    sql: str
    kind: str
    origin: tuple | None = None  # the table and column whose values it has
    is_key: bool = False  # the keys of a query's sources put its rows in a total order


class Select(NamedTuple):
    sql: str
    fields: list


def _list(fields):
    return ", ".join(field.sql for field in fields)


def _keyed(fields):
    return fields if any(each.is_key for each in fields) else [each._replace(is_key=True) for each in fields]


class _Grammar:
    def __init__(self, random, dialect, tables):
        self._random, self._is_sqlite, self._tables = random, dialect == "sqlite", tables
        self._numbers = itertools.count()
        self._pick = random.choice
        self.parameters, self._ctes = {}, []
        self._lookup_first, self._fewest_joins = None, 0
        self._features = _FEATURES
        if self._chance(0.7):
            self._features = dict.fromkeys(random.sample([*_FEATURES], 2), 0.6)

    def statement(self):
        sql = self._select(0, is_top=True).sql
        if self._has("bare names"):
            sql = self._by_bare_names()
        elif self._has("union"):
            first, second = (self._column_query(1, "number") for _ in range(2))
            sql = f"{first} {self._pick(['UNION', 'UNION ALL', 'EXCEPT', 'INTERSECT'])} {second}"
        return self._with_ctes(sql)

    def with_lookup(self, table, lookup, *, is_joined):
        """One of two statements that pick the same rows: the first lists them, and the second joins them."""
        self._lookup_first, self._fewest_joins = lookup, int(is_joined)
        if is_joined:
            self._features = {**self._features, "inner join": 0.8}
        return self._with_ctes(self._select(0, table=table, is_top=True).sql)

    def _with_ctes(self, sql):
        return f"WITH {', '.join(self._ctes)} {sql}" if self._ctes else sql

    def _by_bare_names(self):
        """With no aliases, so that only the catalog says whose a column is."""
        first, second = (TABLES[self._pick(self._tables)] for _ in range(2))
        shared = [name for name in ("id", "score", "place") if name in first.c and name in second.c]
        if not self._is_sqlite:  # PostgreSQL joins no UUID to a number
            shared = [name for name in shared if kind_of(first.c[name]) == kind_of(second.c[name])]
        source, columns = first.name, list(first.columns)
        if self._chance(0.5) and shared:
            name, other = self._pick(shared), f"{second.name} AS other"
            source += self._pick([" JOIN", " LEFT JOIN"]) + f" {other} USING ({name})"
            if self._chance(0.3):
                source = f"{first.name} NATURAL JOIN (SELECT {name} FROM {other}) AS part"
            columns = [each for each in columns if each.name not in second.c or each.name == name]
        fields = [Field(each.name, kind_of(each), (first.name, each.name)) for each in columns]
        if self._is_sqlite and source == first.name and "id" in first.c and kind_of(first.c.id) == "number":
            fields.append(Field("rowid", "number"))
        conditions = [self._pick([self._lookup(fields), self._condition(fields, 2)])] * self._chance(0.7)
        own = ", ".join(f"{first.name}.{each.name}" for each in first.columns if self._chance(0.6))
        listed = self._pick(["*", f"{first.name}.*", own or "*", _list(self._some(fields, 4))])
        return f"SELECT {listed} FROM {source}{_where(conditions)}"

    def _chance(self, share):
        return self._random.random() < share

    def _has(self, feature):
        return self._chance(self._features.get(feature, 0))

    def _name(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def _some(self, fields, most):
        return self._random.sample(fields, self._random.randint(1, min(most, len(fields))))

    def _of_kind(self, fields, kind):
        return self._pick(
            [each for each in fields if each.kind == kind] or [Field(self._literal(kind), kind)]
        )

    def _literal(self, kind):
        value = self._pick(VALUES[kind])
        if kind == "uuid" and not self._is_sqlite:
            return f"CAST('{value}' AS uuid)"
        return f"({value} + 0)" if kind == "number" else f"lower('{value}')"

    def _value(self, kind):
        value = self._pick(VALUES[kind]) if self._chance(0.97) else None
        if kind == "uuid" or self._chance(0.3):
            return "NULL" if value is None else repr(value)
        self.parameters[name := self._name("p")] = value
        return f":{name}"

    # Sources and joins

    def _source(self, table, depth):
        alias = self._name("t")
        if depth < 2 and self._has("subquery"):
            inner = self._select(depth + 1, table=table)
            fields = [each._replace(sql=f"{alias}.{each.sql}") for each in inner.fields]
            if self._chance(0.8):
                return Select(f"({inner.sql}) AS {alias}", _keyed(fields))
            self._ctes.append(f"{(name := self._name('w'))} AS ({inner.sql})")
            return Select(f"{name} AS {alias}", _keyed(fields))
        fields = [
            Field(f"{alias}.{column.name}", kind_of(column), (table, column.name), column.primary_key)
            for column in TABLES[table].columns
        ]
        if self._has("view"):
            return Select(f"good_{table} AS {alias}", _keyed(fields))
        return Select(f"{table} AS {alias}", _keyed(fields))

    def _links(self, fields):
        """Each is one of these fields, and a column of another table that it may equal."""
        links = [
            (field, far)
            for field in fields
            for link in LINKS
            for near, far in (link, link[::-1])
            if field.origin == near and far[0] in self._tables
        ]
        present = {each.origin[0] for each in fields if each.origin}
        to_new_tables = [link for link in links if link[1][0] not in present]
        return to_new_tables if to_new_tables and self._chance(0.85) else links

    def _linked(self, fields, depth):
        """Another source, and the two sides of its link to these fields."""
        near, far = self._pick(self._links(fields) or [(self._pick(fields), (self._pick(self._tables), ""))])
        source = self._source(far[0], depth)
        other = next((each for each in source.fields if each.origin == far), None)
        if other is None or (self._has("odd link") and self._chance(0.4)):
            other = self._of_kind(source.fields, near.kind)
        if self._has("odd link"):
            near = self._pick(fields) if self._is_sqlite else self._of_kind(fields, near.kind)
        return source, self._random.sample([near.sql, other.sql], 2)

    def _join(self, fields, depth, *, may_nest=True):
        source, (left, right) = self._linked(fields, depth)
        if may_nest and self._has("nested join"):
            inner = self._join(source.fields, depth, may_nest=False)
            source = Select(f"({source.sql} {inner.sql})", source.fields + inner.fields)
        side = "" if self._has("inner join") else "LEFT "
        side = self._pick(["RIGHT ", "FULL "]) if self._has("right join") else side
        if side == "FULL " and "(" in left + right:  # PostgreSQL needs an equality of columns for that
            side = "RIGHT "
        is_plain = side == "FULL " or not self._has("inequality")
        on = f"{left} {'=' if is_plain else self._pick(['<', '<>', '>='])} {right}"
        keys = [each for each in source.fields if each.is_key]
        own = next((each for each in source.fields if each.sql in (left, right)), None)
        if is_plain and side != "FULL " and self._has("list in ON") and own is not None:
            others = ", ".join(self._of_kind(fields, own.kind).sql for _ in range(2))
            on = f"{own.sql} IN ({right if own.sql == left else left}, {others})"
        elif self._has("filter in ON"):
            more = self._condition(self._pick([fields, source.fields, fields + source.fields]), depth)
            on += f" {'AND' if side == 'FULL ' or self._chance(0.8) else 'OR'} {more}"
        is_by_key = len(keys) == 1 and keys[0].sql in (left, right) and keys[0].kind != "text"
        is_to_one = is_by_key and side in ("", "LEFT ") and on == f"{left} = {right}"
        joined = [each._replace(is_key=each.is_key and not is_to_one) for each in source.fields]
        return Select(f"{side}JOIN {source.sql} ON {on}", joined)

    def _from(self, depth, table):
        """Also gives the conditions that belong in WHERE."""
        sql, fields = self._source(table or self._pick(self._tables), depth)
        first, conditions = fields, []
        joins = [0, 0, 1] if depth or self._lookup_first else [0, 1, 1, 1, 1, 2, 2, 3]
        for _ in range(self._pick(joins) + (0 if depth else self._fewest_joins)):
            joined = self._join(fields, depth)
            sql, fields = f"{sql} {joined.sql}", fields + joined.fields
        if self._has("comma"):
            source, sides = self._linked(fields, depth)
            sql, fields = f"{sql}{self._pick([',', ' CROSS JOIN'])} {source.sql}", fields + source.fields
            conditions.append(" = ".join(sides))
        origin, test = self._lookup_first or ("", "")
        if shared := [each for each in first if each.origin == origin and not depth]:
            conditions.append(f"{shared[0].sql} {test}")
        elif self._chance(0.45):
            conditions.append(self._lookup(first if self._chance(0.8) else fields))
        for _ in range(self._has("filter") + self._chance(0.15)):
            conditions.append(self._condition(self._pick([first, fields]), depth))
        return sql, fields, conditions

    # Conditions

    def _lookup(self, fields):
        linked = [each for each in fields if any(each.origin in link for link in LINKS)]
        field = self._pick(linked or fields)
        if self._chance(0.6):
            return f"{field.sql} = {self._value(field.kind)}"
        return f"{field.sql} IN ({', '.join(self._value(field.kind) for _ in range(3))})"

    def _condition(self, fields, depth):
        field = self._pick(fields)
        if not self._is_sqlite and "." in field.sql and self._chance(0.08):
            return self._of_whole_row(field.sql.partition(".")[0])
        if self._chance(0.08 if "." in field.sql else 0.3):
            return self._hard_to_parse(self._of_kind(fields, "number").sql)
        match self._random.randrange(14 if depth < 2 else 11):
            case 0 | 1:
                return f"{field.sql} IS {self._pick(['', 'NOT '])}NULL"
            case 2:
                return f"({self._condition(fields, depth)} OR {self._condition(fields, depth)})"
            case 3:
                return f"NOT ({self._lookup(fields)})"
            case 4:
                return f"{field.sql} {self._pick(['=', '<='])} {self._of_kind(fields, field.kind).sql}"
            case 5:
                return f"coalesce({self._of_kind(fields, 'number').sql}, 0) < 4"
            case 11 | 12:
                return f"{self._pick(['', 'NOT '])}EXISTS (SELECT 1 {self._correlated(fields, depth).sql})"
            case 13:
                return (
                    f"{field.sql} {self._pick(['', 'NOT '])}IN ({self._column_query(depth + 1, field.kind)})"
                )
        return f"{field.sql} {self._pick(['=', '<>', '<', '>=', '>='])} {self._value(field.kind)}"

    def _hard_to_parse(self, number):
        """A parser may take the first for a lambda, and drop the last argument of the second."""
        if self._is_sqlite:
            return f"coalesce({number} -> '$', '0') > '3'"
        day = f"date_trunc('day', timestamptz '2020-01-02 03:30 UTC', 'UTC+' || {number})"
        return f"{day} > timestamptz '2020-01-02 UTC'"

    def _of_whole_row(self, alias):
        row = alias + self._pick(["", ".*"])
        return self._pick([f"{row} IS NOT NULL", f"CAST(to_json({row}) AS text) LIKE '%3%'"])

    def _correlated(self, fields, depth):
        source, sides = self._linked(fields, 2)
        more = f" AND {self._condition(source.fields + fields, depth + 1)}" if self._chance(0.4) else ""
        return Select(f"FROM {source.sql} WHERE {' = '.join(sides)}{more}", source.fields)

    def _column_query(self, depth, kind):
        sql, fields, conditions = self._from(depth, None)
        return f"SELECT {self._of_kind(fields, kind).sql} FROM {sql}{_where(conditions)}"

    # Results

    def _aggregate(self, fields):
        number = self._of_kind(fields, "number").sql
        some = f"count(*) FILTER (WHERE {self._condition(fields, 2)})" if self._chance(0.1) else "count(*)"
        return self._pick([some, f"sum({number})", f"max({number})", f"count({self._pick(fields).sql})"])

    def _order(self, fields, keys):
        leading = self._some(fields, self._pick([1, 1, 2])) if self._chance(0.7) else []
        terms = [each.sql + self._pick(["", " DESC"]) for each in leading]
        return "ORDER BY " + ", ".join([*terms, *(each.sql for each in keys)])

    def _computed(self, fields, keys, depth):
        number = self._of_kind(fields, "number").sql
        match self._random.randrange(5):
            case 0:
                inner = self._correlated(fields, depth)
                return f"(SELECT {self._aggregate(inner.fields)} {inner.sql})"
            case 1:
                inner = self._correlated(fields, depth)
                order = self._order(inner.fields, [each for each in inner.fields if each.is_key])
                return f"(SELECT {self._of_kind(inner.fields, 'number').sql} {inner.sql} {order} LIMIT 1)"
            case 2:
                return f"CASE WHEN {self._condition(fields, depth)} THEN {number} ELSE 0 END"
        return self._pick([f"{number} + 1", f"coalesce({number}, 1)"])

    def _window(self, fields, keys):
        partition = f"PARTITION BY {self._pick(fields).sql} " * self._chance(0.3)
        if self._chance(0.6):
            return f"{self._pick(['count(*)', self._aggregate(fields)])} OVER ({partition})"
        number = self._of_kind(fields, "number").sql
        call = self._pick(["row_number()", f"lag({number})", f"sum({number})"])
        return f"{call} OVER ({partition}{self._order(fields, keys)})"

    def _outputs(self, fields, keys, depth):
        outputs = list(fields)
        if self._has("few columns"):
            some, left_out = self._some(fields, 4), self._pick(fields)
            most = [each for each in fields if each != left_out]
            outputs = self._pick([some, list(dict.fromkeys(keys + some)), most or some])
        if self._has("window"):
            outputs.append(Field(self._window(fields, keys), "number"))
        if self._has("computed"):
            computed = Field(self._computed(fields, keys, depth), "number")
            outputs.insert(self._random.randint(0, len(outputs)), computed)
        return outputs

    def _select(self, depth, *, table=None, is_top=False):
        source, everything, conditions = self._from(depth, table)
        fields = everything
        keys = [each for each in fields if each.is_key]
        first = [each for each in fields if each.sql.split(".")[0] == fields[0].sql.split(".")[0]]
        if self._chance(0.2):  # The others only filter or repeat its rows.
            fields, keys = first, [each for each in first if each.is_key]
        outputs, sortable, head, tail = self._outputs(fields, keys, depth), fields, "", ""
        if self._has("group"):
            keys = self._pick([[], self._some(fields, 2), self._some(first, 3), first])
            outputs = [*(keys if self._chance(0.8) else []), Field(self._aggregate(fields), "number")]
            outputs = keys if keys and self._chance(0.4) else outputs
            sortable = keys and [*keys, Field(self._aggregate(fields), "number")]
            terms = [str(outputs.index(each) + 1) if each in outputs else each.sql for each in keys]
            tail = f" GROUP BY {self._pick([_list(keys), ', '.join(terms)])}" if keys else ""
            tail += f" HAVING {self._aggregate(fields)} > 1" if keys and self._chance(0.5) else ""
        elif self._is_sqlite and self._has(
            "bare columns"
        ):  # The other columns are then of the row with the most.
            rank = " || ',' || ".join(f"quote({each.sql})" for each in self._pick([keys, keys[:1]]))
            outputs = [each for each in outputs if each in fields]
            outputs, sortable = [*outputs, Field(f"max({rank})", "text"), Field("count(*)", "number")], []
        elif self._has("distinct"):
            head = "DISTINCT "
            outputs = self._pick([outputs, self._some(fields, 3)])
            keys = sortable = outputs = [each for each in outputs if each in fields] or fields
        elif not self._is_sqlite and self._has("bare columns"):
            term = self._pick(fields).sql
            head, sortable = f"DISTINCT ON ({term}) ", []
            tail = " " + self._order(fields, keys).replace("BY ", f"BY {term}, ", 1)
        names = self._names(outputs)
        if sortable and self._chance(0.5):
            tail += f" {self._order(sortable + self._other_names(outputs, names), keys)}"
            if self._chance(0.75):
                tail += f" LIMIT {self._random.randint(1, 3)}" + self._pick(
                    ["", "", " OFFSET 1", " OFFSET 2"]
                )
        listed = ", ".join(f"{each.sql} AS {name}" for each, name in zip(outputs, names, strict=True))
        if is_top and outputs == everything and self._chance(0.2):
            listed = listed if any(f" {name}" in tail for name in names) else "*"
        is_keyed = set(keys) <= set(outputs)
        results = [
            each._replace(sql=name, is_key=is_keyed and each in keys)
            for each, name in zip(outputs, names, strict=True)
        ]
        return Select(f"SELECT {head}{listed} FROM {source}{_where(conditions)}{tail}", results)

    def _names(self, outputs):
        """One may pass for a key or another column that it is not."""
        names = [self._name("c") for _ in outputs]
        if self._has("alias"):
            names[self._random.randrange(len(names))] = self._pick(["id", "score", "user_id"])
        return names

    def _other_names(self, outputs, names):
        """ORDER BY may also name a result, or give its position."""
        if not self._has("order by output"):
            return []
        named = [Field(name, "") for name in names]
        return self._pick([named, [Field(str(number + 1), "") for number in range(len(outputs))]]) * 2


def _where(conditions):
    return f" WHERE {' AND '.join(conditions)}" if conditions else ""


class Statement(NamedTuple):
    sql: str
    parameters: dict

    @property
    def is_ordered(self):
        """The last ORDER BY is the outermost query's if no bracket closes after it that opened before."""
        ending = self.sql.rpartition("ORDER BY")[2]
        return ending != self.sql and ending.count(")") == ending.count("(")


def draw_statements(random, dialect, tables):
    """Those of one load."""
    first, second = (_Grammar(random, dialect, tables) for _ in range(2))
    if random.random() > _SHARE_OF_PAIRS:
        return [Statement(first.statement(), first.parameters)]
    table, column = origin = random.choice([end for link in LINKS for end in link if end[0] in tables])
    one, other = map(repr, random.sample(VALUES[kind_of(TABLES[table].c[column])], 2))
    tests = [f"= {one}", f"= {one}", f"IN ({one}, {other})"]
    listing = first.with_lookup(table, (origin, random.choice(tests)), is_joined=False)
    joining = second.with_lookup(table, (origin, random.choice(tests)), is_joined=True)
    return [Statement(listing, first.parameters), Statement(joining, second.parameters)]


def _answer(session, statement, way):
    options = {"yield_per": 2} if way == "streamed" else {}
    with session.execute(text(statement.sql), statement.parameters, execution_options=options) as result:
        if way in ("first", "two") and statement.is_ordered:
            return result.first() if way == "first" else result.fetchmany(2)
        rows = [repr(row) for row in (result.all() if way == "all" else iter(result.fetchone, None))]
    return rows if statement.is_ordered else sorted(rows)


def draw_sql(random, dialect, tables):
    """A description, and a function from a session to the answer."""
    statements = draw_statements(random, dialect, tables)
    way = random.choice(["all"] * 6 + ["one by one", "streamed", "first", "two"])
    return f"{statements}, {way}", lambda session: repr([_answer(session, each, way) for each in statements])
