"""Gives a load the tags of each statement that it is about to run."""

import logging
from typing import Any

from sqlalchemy import Connection

from asyncguard._core.context.nesting import Running, enclosing_loads, is_in_a_load
from asyncguard._sql.tags import ANY_WRITE, SCHEMA
from asyncguard._sql.transactions.resend import wait_for
from asyncguard._sql.watch.database import Database
from asyncguard._sql.watch.reflection import HOW_TO_INSTALL, Reflection, listed
from asyncguard._sql.watch.snapshots import Snapshots

logger = logging.getLogger("asyncguard")


def tracked_load() -> Running | None:
    """The innermost load around the caller, unless it has `track=False`."""
    load = next(enclosing_loads(), None) if is_in_a_load() else None
    return load if load is not None and load.request.policy.options.track else None


class Loads:
    def __init__(self, database: Database, reflection: Reflection) -> None:
        self._database, self._reflection = database, reflection
        self._snapshots = Snapshots(reflection)
        self._schema_token = b""
        self._reported: set[str] = set()

    def before_statement(self, connection: Connection, load: Running, sql: str, parameters: Any) -> None:
        self._snapshots.before_tags(connection, load)
        self._take_tags(connection, load, sql, parameters)
        self._snapshots.after_tags(connection, load)

    def _take_tags(self, connection: Connection, load: Running, sql: str, parameters: Any) -> None:
        while True:
            reading = self._reflection.checked_reader(connection).read(sql)
            # A new table has no trigger yet, so that not even "any write" would cover it.
            if ANY_WRITE in reading.tags and self._database.has_new_tables(connection):
                self._reflection.forget()
                reading = self._reflection.reader(connection).read(sql)
            if reading.unwatched:
                return self._refuse(load, reading.unwatched)
            if self._hold(connection, load, reading.tags_for(parameters)):
                return

    def _hold(self, connection: Connection, load: Running, wanted: set[str]) -> bool:
        """False if the schema has changed, so that these may be the wrong tags."""
        if not (tags := load.dependencies.lacks(wanted)):
            return True
        tokens = None
        if load.dependencies.has_tokens:
            tokens = wait_for(connection.dialect, lambda: load.tiers.store.hold(tags))
        if tokens and SCHEMA in tags and (token := tokens[tags.index(SCHEMA)]) != self._schema_token:
            self._schema_token = token
            self._reflection.forget()
            load.dependencies.add_data((SCHEMA,), [token])
            return False
        load.dependencies.add_data(tags, tokens)
        return True

    def _refuse(self, load: Running, tables: frozenset[str]) -> None:
        load.dependencies.add_failure()
        if tables - self._reported:
            self._reported |= tables
            logger.error(
                "%s is not cached, as no trigger reports the writes to %s. %s. For a foreign table, a"
                " materialized view or the table of another owner, give it track=False",
                load.request.policy.name,
                listed(tables),
                HOW_TO_INSTALL,
            )
