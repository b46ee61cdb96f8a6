"""Gives a load the tags of each statement that it runs, or keeps it from being stored."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from time import monotonic
from typing import Any

from sqlalchemy import Connection

from asyncguard._core.context.choices import note_unwatched
from asyncguard._core.context.nesting import Running
from asyncguard._sql.drivers import raw_rows
from asyncguard._sql.reads.parsing import outline
from asyncguard._sql.reads.reader import Reader, Reading
from asyncguard._sql.reads.rows import Result, Run
from asyncguard._sql.tags import ANY_WRITE, CATALOG, SCHEMA, table_tag
from asyncguard._sql.transactions.resend import wait_for
from asyncguard._sql.watch.postgres import catalog
from asyncguard._sql.watch.reflection import Reflection
from asyncguard._tokens import tick

logger = logging.getLogger("asyncguard")

_HOW_TO_INSTALL = (
    "Call asyncguard.sqlalchemy.install(connection) once the tables exist: in each migration that adds one,"
    " and after create_all, as in the fixtures of a test suite"
)
_LIFE_BY_THE_CLOCK = 5.0
_LISTINGS = "listings"
_MOST_LISTINGS, _LONGEST_LISTING = 32, 1000  # the results that a load keeps, and their rows
_MOST_ROWS = 10_000  # of a result that we look at
_OF_SCHEMA = (SCHEMA, CATALOG)
_TRUST_TOKENS_FOR = 10.0
_MOST_ATTEMPTS = 4  # while the schema keeps changing
_HAS_TEMPORARY = "asyncguard.has_temporary"
_MAKES_TEMPORARY = re.compile(r"temp(?:orary)?\"?[\s.]", re.IGNORECASE)
_TEMPORARY = {
    "postgresql": "SELECT relname::text FROM pg_catalog.pg_class"
    " WHERE relnamespace = pg_catalog.pg_my_temp_schema()",
    "sqlite": "SELECT name FROM sqlite_temp_master WHERE type IN ('table', 'view')",
}


def note_temporary_tables(connection: Connection, sql: str) -> None:
    """Only a connection that may have made one is asked for them."""
    verb = sql[:6]
    is_plain = verb in ("INSERT", "UPDATE", "DELETE") or (verb == "SELECT" and "INTO" not in sql.upper())
    if not is_plain and _MAKES_TEMPORARY.search(sql):
        connection.info[_HAS_TEMPORARY] = True


class Loads:
    def __init__(self, reflection: Reflection) -> None:
        self._reflection = reflection
        self._tokens: Mapping[str, bytes] = {}  # of the schema, from before the catalog was read
        self._taken_at = 0  # a tick
        self._trusted_until = 0.0

    def before_statement(self, load: Running, sql: str, parameters: Any, context: Any) -> None:
        try:
            if (reading := self._read(context.root_connection, load, sql)) is not None:
                _depend(load, reading, sql, parameters, context)
        except Exception:
            # The connection is dead or its transaction has failed, as the statement itself will now say.
            logger.debug("What a statement reads could not be found out", exc_info=True)
            load.dependencies.add_failure()

    def _read(self, connection: Connection, load: Running, sql: str) -> Reading | None:
        """None if the load cannot be stored."""
        reflection, dependencies = self._reflection, load.dependencies
        is_first = not dependencies.has_read_data
        dependencies.depend_on((SCHEMA,))
        if is_fresh := dependencies.has_tokens and self._may_be_outdated(load):
            self._take_tokens(connection, load)
        for _ in range(_MOST_ATTEMPTS):
            tokens, version = self._tokens, reflection.version
            if (reader := reflection.reader(connection)) is None:
                break
            reading = _reading(reader, connection, sql) if reflection.is_installed else None
            if reading and ANY_WRITE in reading.tags:
                reflection.look_for_new_tables(connection)
            if (not reading or reading.unwatched) and is_first and not is_fresh and dependencies.has_tokens:
                is_fresh = True  # This load will not be sealed, so nothing else would show a change.
                self._take_tokens(connection, load)
            if reflection.version == version:  # or these may be the wrong tags
                dependencies.assume(tokens, self._distrust)
                return _if_watched(load, reading)
        note_unwatched(load, "the catalog is changing or cannot be read", "That should pass")
        return None

    def _may_be_outdated(self, load: Running) -> bool:
        """A wrong no costs a load, as the tokens are checked when that ends."""
        history = load.tiers.memory.history
        return monotonic() > self._trusted_until or history.changed(None, _OF_SCHEMA, self._taken_at)

    def _distrust(self) -> None:
        self._trusted_until = 0.0

    def _take_tokens(self, connection: Connection, load: Running) -> None:
        asked_at = tick()
        held = wait_for(connection.dialect, lambda: load.tiers.store.hold(_OF_SCHEMA))
        if held is None:
            self._tokens = self._tokens or dict.fromkeys(_OF_SCHEMA, b"")
            return
        if (tokens := dict(zip(_OF_SCHEMA, held, strict=True))) != self._tokens:
            self._reflection.forget()  # first, or another thread would pair them with the former catalog
            self._tokens = tokens
        self._taken_at, self._trusted_until = asked_at, monotonic() + _TRUST_TOKENS_FOR


def _if_watched(load: Running, reading: Reading | None) -> Reading | None:
    if reading is None:
        note_unwatched(load, "nothing reports the writes to its database", _HOW_TO_INSTALL)
    elif reading.unwatched:
        names = sorted(reading.unwatched)
        listed = ", ".join(map(repr, names[:10])) + (
            f" and {len(names) - 10} more" if len(names) > 10 else ""
        )
        cure = f"If install has not seen {listed}: {_HOW_TO_INSTALL}"
        note_unwatched(load, "it may read a table whose writes no trigger reports", cure)
        return None
    return reading


def _depend(load: Running, reading: Reading, sql: str, parameters: Any, context: Any) -> None:
    dependencies = load.dependencies
    if reading.reads_the_clock or _asks_for_now(parameters):
        dependencies.end_by(load.tiers.clock.now() + _LIFE_BY_THE_CLOCK)

    def on_result(result: Result | None) -> None:
        earlier = dependencies.notes.get(_LISTINGS, ())
        dependencies.depend_on(tags := reading.tags_for(parameters, result, earlier))
        if reading.listing and result and len(result.rows) <= _LONGEST_LISTING:
            latest = reading.listing, Run(reading.places, parameters, result)
            dependencies.notes[_LISTINGS] = (latest, *earlier[: _MOST_LISTINGS - 1])
        dependencies.pending.pop(on_result, None)
        for table, why in reading.coarse(tags):
            if (table, sql) not in dependencies.notes:
                dependencies.notes[table, sql] = None
                load.request.policy.counters.count_coarse(table, why, outline(sql))

    if reading.needs_result:
        # If the statement fails, the loader may make a value of that.
        dependencies.pending[on_result] = [table_tag(each.table.name) for each in reading.rows] + [
            *reading.tags
        ]
        _look_at_result(context, on_result)
    else:
        on_result(None)


def _reading(reader: Reader, connection: Connection, sql: str) -> Reading:
    """With its names resolved as the connection will. Asked each time, as we do not see every SET."""
    if (reading := reader.read(sql)).needs_path:
        reading = reader.read(sql, catalog.path_of(connection))
    if reading.tags and _HAS_TEMPORARY in connection.info:
        words = set(re.findall(r"\w+", sql.lower()))
        names = [name for (name,) in raw_rows(connection.connection, _TEMPORARY[connection.dialect.name])]
        if read := frozenset(name for name in names if words.issuperset(re.findall(r"\w+", name.lower()))):
            return reading._replace(unwatched=read)
    return reading


def _asks_for_now(parameters: Any) -> bool:
    """As `func.datetime("now")` does."""
    values = parameters.values() if isinstance(parameters, Mapping) else parameters or ()
    return any(type(value) is str and value == "now" for value in values)


def _look_at_result(context: Any, on_result: Callable[[Result | None], None]) -> None:
    """Before the application does. `on_result` gets None if the rows are streamed or too many.

    If the statement fails, it is not called.
    All the rows count, even if only the first is fetched: a change may make another the first.
    """
    is_streamed = context.execution_options.get("stream_results") or getattr(context, "_is_server_side", True)
    if is_streamed or context.executemany or "post_exec" in vars(context):
        on_result(None)
        return

    def post_exec() -> None:
        del context.post_exec
        context.post_exec()
        if not (columns := context.cursor.description):
            return
        rows = context.cursor.fetchmany(_MOST_ROWS + 1)
        context.cursor = _Rewound(context.cursor, rows)
        on_result(Result([column[0] for column in columns], rows) if len(rows) <= _MOST_ROWS else None)

    context.post_exec = post_exec


class _Rewound:
    """A cursor that gives again the rows that we have fetched."""

    def __init__(self, cursor: Any, rows: list[Any]) -> None:
        self._cursor, self._fetched = cursor, iter(rows)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fetchone, None)

    def fetchone(self) -> Any:
        return next(self._fetched, None) or self._cursor.fetchone()

    def fetchmany(self, size: int | None = None) -> list[Any]:
        size = self._cursor.arraysize if size is None else size
        rows = list(islice(self._fetched, size))
        return rows if len(rows) == size else [*rows, *self._cursor.fetchmany(size - len(rows))]

    def fetchall(self) -> list[Any]:
        return [*self._fetched, *self._cursor.fetchall()]
