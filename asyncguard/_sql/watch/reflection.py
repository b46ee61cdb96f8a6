"""A watch's copy of the schema."""

from collections.abc import Iterable, Sequence
from time import monotonic

from sqlalchemy import Connection

from asyncguard._sql.reads.reader import Reader
from asyncguard._sql.schema import Schema
from asyncguard._sql.watch.database import Database, NotReady
from asyncguard._sql.watch.ids import Ids

HOW_TO_INSTALL = (
    "Call asyncguard.sqlalchemy.install(connection) once the tables exist: in each migration that adds one,"
    " and after create_all, as in the fixtures of a test suite"
)

_REFLECT_EVERY = 60.0


class Reflection:
    def __init__(self, database: Database, paramstyle: str, sources: Sequence[Ids]) -> None:
        self.schema = Schema("postgres", {}, {})  # the last that was read, even if it has changed since
        self.read_at = 0.0
        self._database, self._paramstyle, self._sources = database, paramstyle, sources
        self._reader: Reader | None = None
        self._is_checked = False

    def forget(self) -> None:
        self._reader = None

    def reader(self, connection: Connection) -> Reader:
        if (reader := self._reader) is not None and monotonic() < self.read_at + _REFLECT_EVERY:
            return reader
        self.schema, self.read_at = self._database.reflect(connection), monotonic()
        self._reader = reader = Reader(self.schema, self._paramstyle)
        return reader

    def checked_reader(self, connection: Connection) -> Reader:
        """Raises `NotReady` until it has once found every trigger."""
        reader = self.reader(connection)
        if not self._is_checked:
            self.forget()  # so that the user's fix is seen
            if missing := reader.schema.missing:
                raise NotReady(f"watch needs a trigger on {listed(missing)}. {HOW_TO_INSTALL}")
            for source in self._sources:
                source.check(reader.schema)
            self._is_checked, self._reader = True, reader
        return reader

    def check_again(self, connection: Connection) -> None:
        self._is_checked = False
        self.forget()
        self.checked_reader(connection)


def listed(tables: Iterable[str]) -> str:
    names = sorted(tables)
    return ", ".join(map(repr, names[:10])) + (f" and {len(names) - 10} more" if len(names) > 10 else "")
