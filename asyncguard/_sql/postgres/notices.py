"""How a writer hears what its own statements have written."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection, Engine

from asyncguard._sql.database import Heard
from asyncguard._sql.postgres import catalog
from asyncguard._sql.postgres.triggers import LISTENER, NOTICE
from asyncguard._sql.schema import Schema
from asyncguard._sql.written import EVERYTHING, Report

_HEARD = "asyncguard.heard"
_ID_LENGTH = 36
# The server keeps 63 bytes of it. Unlike other settings, this one follows a client through pgbouncer.
_ASK = f"""
    SELECT set_config(
        'application_name', left(current_setting('application_name'), 48) || '{LISTENER}', false
    )"""

_decode = msgspec.json.Decoder(Report).decode


def parse(report: str) -> Report:
    try:
        return _decode(report)
    except msgspec.DecodeError:
        return EVERYTHING


class _Driver(NamedTuple):
    application_name: Callable[[Any], str]  # as the server last reported it
    listen: Callable[[Any, Callable[[str | None, str], None]], None]


class _Psycopg2Notices:
    """psycopg2 appends the text of each notice to `connection.notices`, without its SQLSTATE."""

    def __init__(self, connection: Any, hear: Callable[[str | None, str], None]) -> None:
        self._others, self._hear = connection.notices, hear
        connection.notices = self

    def append(self, text: str) -> None:
        message = text.partition(":")[2].strip().partition("\nCONTEXT:")[0]
        if message[_ID_LENGTH : _ID_LENGTH + 1] == "[" and message.count("-", 0, _ID_LENGTH) == 4:
            self._hear(NOTICE, message)
        else:
            self._others[:] = [*self._others[-49:], text]

    def __len__(self) -> int:
        return len(self._others)

    def __getitem__(self, place: Any) -> Any:
        return self._others[place]

    def __setitem__(self, place: Any, texts: Any) -> None:
        self._others[place] = texts


def _listen_to_psycopg2(connection: Any, hear: Callable[[str | None, str], None]) -> None:
    _Psycopg2Notices(connection, hear)


def _libpq_name(connection: Any) -> str:
    return connection.info.parameter_status("application_name") or ""


_DRIVERS = {
    "asyncpg": _Driver(
        lambda connection: getattr(connection.get_settings(), "application_name", ""),
        lambda connection, hear: connection.add_log_listener(lambda _, it: hear(it.sqlstate, it.message)),
    ),
    "psycopg": _Driver(
        _libpq_name,
        lambda connection, hear: connection.add_notice_handler(
            lambda it: hear(it.sqlstate, it.message_primary)
        ),
    ),
    "psycopg2": _Driver(_libpq_name, _listen_to_psycopg2),
}


class Postgres:
    def __init__(self, engine: Engine) -> None:
        if engine.dialect.driver not in _DRIVERS:
            raise ValueError(
                f"watch cannot hear PostgreSQL's notices through {engine.dialect.driver}: use asyncpg,"
                " psycopg or psycopg2"
            )
        self._driver = _DRIVERS[engine.dialect.driver]

    def reflect(self, connection: Connection) -> Schema:
        return catalog.reflect(connection)

    def before_write(self, connection: Connection, sql: str) -> None:
        raw = connection.connection.driver_connection
        if _HEARD not in connection.info:
            heard = connection.info[_HEARD] = list[str]()
            self._driver.listen(raw, lambda state, text: heard.append(text) if state == NOTICE else None)
        # Each time, as a rollback, a RESET or the application may have changed it.
        if not self._driver.application_name(raw).endswith(LISTENER):
            cursor = connection.connection.cursor()
            cursor.execute(_ASK)
            cursor.close()

    def take_heard(self, connection: Connection, sql: str) -> list[Heard]:
        if not (heard := connection.info.get(_HEARD)):
            return []
        texts, heard[:] = heard[:], []
        return [(text[:_ID_LENGTH], parse(text[_ID_LENGTH:])) for text in texts]
