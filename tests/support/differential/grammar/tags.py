"""The same comparison with no cache between: a write that changes an answer must share a tag with it.

It needs no load, so it tries some twenty times as many pairs of a query and a write in the same time.
"""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

from sqlalchemy import text

from asyncguard import Cache
from asyncguard._sql.reads.rows import Result
from asyncguard._sql.watch import writes
from asyncguard.sqlalchemy import watch

from . import schema
from .run import engines
from .sql import draw_text
from .writes import refill, write

_QUERIES, _WRITES = 60, 50  # in a round
_REFILL_EVERY = 25  # writes


class Database:
    def __init__(self, engine, unwatched, reader, dropped):
        self.counts, self.reader = Counter(), reader
        self._engine, self._unwatched, self._dropped = engine, unwatched, dropped

    def search(self, random, rounds):
        for _ in range(rounds):
            tables = random.choice(schema.GROUPS)
            queries = [draw_text(random, self._engine.dialect.name, tables) for _ in range(_QUERIES)]
            self.counts["queries"] += _QUERIES
            if miss := self.first_miss(random, tables, queries, _WRITES):
                return miss
        return None

    def first_miss(self, random, tables, queries, writes):
        """Describes the first write that leaves the tags of an answer that it has changed."""
        compiled = [self._compiled(sql, parameters) for sql, parameters, _ in queries]
        with self._unwatched.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            cursor = connection.connection.cursor()
            for number in range(writes):
                if number % _REFILL_EVERY == 0:
                    refill(self._engine, random)
                    results = [_result(cursor, *each) for each in compiled]
                self._dropped.clear()
                written = write(self._engine, random, tables)
                self.counts["pairs"] += len(queries)
                for at, (sql, parameters) in enumerate(compiled):
                    before, results[at] = results[at], _result(cursor, sql, parameters)
                    if _differ(before.rows, results[at].rows, is_ordered=queries[at][2]):
                        self.counts["changed answers"] += 1
                        if self._dropped.isdisjoint(self.reader.read(sql).tags_for(parameters, before)):
                            return f"{sql} with {parameters}\n  after {written}\n  {before}\n  {results[at]}"
        return None

    def _compiled(self, sql, parameters):
        compiled = text(sql).compile(self._engine)
        if compiled.positional:
            parameters = tuple(parameters[name] for name in compiled.positiontup)
        return compiled.string, parameters


def _result(cursor, sql, parameters):
    rows = cursor.execute(sql, parameters).fetchall()
    return Result([column[0] for column in cursor.description], rows)


def _differ(before, after, *, is_ordered):
    return before != after and (is_ordered or Counter(before) != Counter(after))


@contextmanager
def open_database(url, *, has_foreign_keys):
    """Makes the tables in this empty database. The driver must be a sync one."""
    (engine, _), (unwatched, _) = (engines(url, has_foreign_keys) for _ in range(2))
    with unwatched.begin() as connection:
        schema.create(connection, has_foreign_keys=has_foreign_keys)
    unwatched.dispose()
    dropped, tags_of = set(), writes.tags_of

    def noted(*args, **kwargs):
        tags = tags_of(*args, **kwargs)
        dropped.update(tags)
        return tags

    reflection = watch(Cache(), engine)._watcher._reflection
    try:
        with engine.connect() as connection:
            reader = reflection.reader(connection)
        with mock.patch.object(writes, "tags_of", noted):
            yield Database(engine, unwatched, reader, dropped)
    finally:
        engine.dispose()
        unwatched.dispose()
