"""Gives a load the tags of each statement that it is about to run, or keeps it from being stored."""

import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any

from sqlalchemy import Connection

from asyncguard._core.context.choices import note_unwatched
from asyncguard._core.context.nesting import Running
from asyncguard._sql.drivers import raw_rows
from asyncguard._sql.reads.reader import Reader, Reading
from asyncguard._sql.tags import ANY_WRITE, CATALOG, SCHEMA
from asyncguard._sql.transactions.resend import wait_for
from asyncguard._sql.watch.postgres import catalog
from asyncguard._sql.watch.reflection import Reflection
from asyncguard._sql.watch.snapshots import Snapshots

logger = logging.getLogger("asyncguard")

_HOW_TO_INSTALL = (
    "Call asyncguard.sqlalchemy.install(connection) once the tables exist: in each migration that adds one,"
    " and after create_all, as in the fixtures of a test suite"
)
_LIFE_BY_THE_CLOCK = 5.0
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
        self._snapshots = Snapshots(reflection)
        self._tokens: dict[str, bytes] = {}  # of the schema, from before the catalog was read

    def before_statement(self, connection: Connection, load: Running, sql: str, parameters: Any) -> None:
        self._snapshots.before_tags(connection, load)
        try:
            self._take_tags(connection, load, sql, parameters)
        except Exception:
            # The connection is dead or its transaction has failed, as the statement itself will now say.
            logger.debug("What a statement reads could not be found out", exc_info=True)
            load.dependencies.add_failure()
        self._snapshots.after_tags(connection, load)

    def _take_tags(self, connection: Connection, load: Running, sql: str, parameters: Any) -> None:
        reflection = self._reflection
        if load.dependencies.has_tokens and not self._tokens:
            self._hold(connection, load, {SCHEMA})  # first, or the catalog would be read twice
        for _ in range(_MOST_ATTEMPTS):
            version = reflection.version
            if (reader := reflection.reader(connection)) is None:
                break
            if not reflection.is_installed:
                return note_unwatched(load, "nothing reports the writes to its database", _HOW_TO_INSTALL)
            reading = _reading(reader, connection, sql)
            if ANY_WRITE in reading.tags:
                reflection.look_for_new_tables(connection)
            self._hold(connection, load, {SCHEMA} if reading.unwatched else reading.tags_for(parameters))
            if reflection.version != version:  # so these may be the wrong tags
                continue
            if reading.unwatched:
                names = _listed(reading.unwatched)
                cure = f"If install has not seen {names}: {_HOW_TO_INSTALL}"
                note_unwatched(load, "it may read a table whose writes no trigger reports", cure)
            elif reading.reads_the_clock or _asks_for_now(parameters):
                load.dependencies.end_by(load.tiers.clock.now() + _LIFE_BY_THE_CLOCK)
            return None
        return note_unwatched(load, "the catalog is changing or cannot be read", "That should pass")

    def _hold(self, connection: Connection, load: Running, wanted: set[str]) -> None:
        """`CATALOG` comes last: a change that our tokens do not guard against has changed it by then."""
        if not (tags := load.dependencies.lacks(wanted)):
            return
        tokens = None
        if load.dependencies.has_tokens:
            tokens = wait_for(connection.dialect, lambda: load.tiers.store.hold((*tags, CATALOG)))
        for tag, token in zip((*tags, CATALOG), tokens or (), strict=False):
            if tag in (SCHEMA, CATALOG) and token != self._tokens.get(tag):
                self._tokens[tag] = token
                self._reflection.forget()
        load.dependencies.add_data(tags, tokens and tokens[:-1])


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


def _listed(tables: Iterable[str]) -> str:
    names = sorted(tables)
    return ", ".join(map(repr, names[:10])) + (f" and {len(names) - 10} more" if len(names) > 10 else "")
