"""The same comparison with no cache between: a write that changes an answer must share a tag with it.

It needs no load, so it tries some twenty times as many pairs of a query and a write in the same time.
"""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

from sqlalchemy import text

from asyncguard import Cache
from asyncguard._sql.reads.rows import Result, Run
from asyncguard._sql.watch import watcher
from asyncguard.sqlalchemy import watch

from . import schema
from .run import engines
from .sql import Statement, draw_statements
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
            queries = [draw_statements(random, self._engine.dialect.name, tables) for _ in range(_QUERIES)]
            self.counts["queries"] += _QUERIES
            if miss := self.first_miss(random, tables, queries, _WRITES):
                return miss
        return None

    def first_miss(self, random, tables, loads, writes):
        """Describes the first write that leaves the tags of an answer that it has changed."""
        loads = [[self._compiled(each) for each in load] for load in loads]
        with self._unwatched.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            cursor = connection.connection.cursor()
            for number in range(writes):
                if number % _REFILL_EVERY == 0:
                    refill(self._engine, random)
                    results = [_results(cursor, load) for load in loads]
                self._dropped.clear()
                written = write(self._engine, random, tables)
                self.counts["pairs"] += len(loads)
                for at, load in enumerate(loads):
                    before, results[at] = results[at], _results(cursor, load)
                    if any(map(_differ, load, before, results[at])):
                        self.counts["changed answers"] += 1
                        if self._dropped.isdisjoint(self._tags(load, before)):
                            return f"{load}\n  after {written}\n  {before}\n  {results[at]}"
        return None

    def _tags(self, load, results):
        tags, earlier = set(), []
        for (sql, parameters), result in zip(load, results, strict=True):
            reading = self.reader.read(sql)
            tags |= reading.tags_for(parameters, result, earlier)
            if reading.listing:
                earlier.append((reading.listing, Run(reading.places, parameters, result)))
        return tags

    def _compiled(self, statement):
        compiled, parameters = text(statement.sql).compile(self._engine), statement.parameters
        if compiled.positional:
            parameters = tuple(parameters[name] for name in compiled.positiontup)
        return Statement(compiled.string, parameters)


def _results(cursor, load):
    results = []
    for statement in load:
        rows = cursor.execute(*statement).fetchall()
        results.append(Result([column[0] for column in cursor.description], rows))
    return results


def _differ(statement, before, after):
    return before != after and (statement.is_ordered or Counter(before.rows) != Counter(after.rows))


@contextmanager
def open_database(url, *, has_foreign_keys):
    """Makes the tables in this empty database. The driver must be a sync one."""
    (engine, _), (unwatched, _) = (engines(url, has_foreign_keys) for _ in range(2))
    with unwatched.begin() as connection:
        schema.create(connection, has_foreign_keys=has_foreign_keys)
    unwatched.dispose()
    dropped, tags_of = set(), watcher.tags_of

    def noted(*args, **kwargs):
        tags = tags_of(*args, **kwargs)
        dropped.update(tags)
        return tags

    reflection = watch(Cache(), engine)._watcher._reflection
    try:
        with engine.connect() as connection:
            reader = reflection.reader(connection)
        with mock.patch.object(watcher, "tags_of", noted):
            yield Database(engine, unwatched, reader, dropped)
    finally:
        engine.dispose()
        unwatched.dispose()
