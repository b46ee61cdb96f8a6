"""How a writer hears what its own statements have written.

A trigger sends its notice only to a connection whose `application_name` asks for it, or psql would print
every one. No other setting follows a client through pgbouncer, and costs no round trip in each transaction.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import msgspec
from sqlalchemy import Connection, Engine, event

from asyncguard._sql.drivers import raw_rows, untraced
from asyncguard._sql.schema import LONGEST_VALUE
from asyncguard._sql.watch.postgres.functions import LISTENER, NOTICE
from asyncguard._sql.watch.reports import EVERYTHING, Heard, Report, Rows

_HEARD = "asyncguard.heard"
_TABLES_BEFORE = "asyncguard.tables_before"
_ID_LENGTH = 36
_MOST_HEARD = 10_000  # Nobody takes those of a `raw_connection()`, which may be held for good.
# The server keeps 63 bytes of it.
_ASK = f"""
    SELECT set_config(
        'application_name', left(current_setting('application_name'), 48) || '{LISTENER}', false
    )"""
# With no event trigger, nothing else shows that a procedure has dropped a partition or altered a table.
_RUNS_A_PROCEDURE = re.compile(r"(?:\A|;|\*/|\n)\s*+(?:call|do(?!\s++(?:nothing|update)))\b", re.IGNORECASE)
_TABLES = """
    SELECT concat(count(*), ' ', sum(xmin::text::bigint)) FROM pg_catalog.pg_class
    WHERE relhastriggers AND relpersistence <> 't'
        AND NOT EXISTS (SELECT FROM pg_catalog.pg_event_trigger WHERE evtname ~ '^asyncguard_on_')"""

_open = msgspec.json.Decoder(tuple[Literal[2], str]).decode
_decode = msgspec.json.Decoder(Report).decode


def parse(text: str) -> Report:
    """What the triggers of another release report is taken for everything."""
    try:
        report = _decode(bytes.fromhex(_open(text)[1]))
    except (msgspec.DecodeError, ValueError):
        return EVERYTHING
    return msgspec.structs.replace(report, before=_cut(report.before), after=_cut(report.after))


def _cut(rows: Rows | None) -> Rows | None:
    return rows and [[value and value[:LONGEST_VALUE] for value in row] for row in rows]


class _Psycopg2Notices(list[str]):
    """psycopg2 appends the text of each notice to `connection.notices`, without its SQLSTATE."""

    def __init__(self, earlier: Iterable[str], hear: Callable[[str, str], None]) -> None:
        super().__init__(earlier)
        self._hear = hear

    def append(self, text: str) -> None:
        message = text.partition(":")[2].strip().partition("\nCONTEXT:")[0]
        if message[_ID_LENGTH : _ID_LENGTH + 1] == "[" and message.count("-", 0, _ID_LENGTH) == 4:
            self._hear(NOTICE, message)
        else:
            self[:] = [*self[-49:], text]


def _add_listener(driver: str, raw: Any, hear: Callable[[str, str], None]) -> None:
    if driver == "asyncpg":
        raw.add_log_listener(lambda _, notice: hear(notice.sqlstate, notice.message))
    elif driver == "psycopg":
        raw.add_notice_handler(lambda notice: hear(notice.sqlstate, notice.message_primary))
    else:
        raw.notices = _Psycopg2Notices(raw.notices, hear)


def _application_name(driver: str, raw: Any) -> str:
    """As the server last reported it."""
    if driver == "asyncpg":
        return getattr(raw.get_settings(), "application_name", "")
    return raw.info.parameter_status("application_name") or ""


def _hear(of_each_watch: dict["Postgres", deque[str]], state: str, text: str) -> None:
    if state == NOTICE:
        for heard in of_each_watch.values():
            heard.append(text)


class Postgres:
    def __init__(self, engine: Engine) -> None:
        if engine.dialect.driver not in ("asyncpg", "psycopg", "psycopg2"):
            raise ValueError(
                f"watch cannot hear PostgreSQL's notices through {engine.dialect.driver}: use asyncpg,"
                " psycopg or psycopg2"
            )
        self._driver = engine.dialect.driver
        event.listen(engine, "checkout", self._on_checkout)

    def before_write(self, connection: Connection, sql: str) -> None:
        """Each time, as a rollback, a RESET or the application may have changed the name."""
        self._listen(connection.connection)
        if _RUNS_A_PROCEDURE.search(sql):
            connection.info[_TABLES_BEFORE, self] = sql, _tables(connection)

    def _on_checkout(self, raw: object, record: object, connection: Any) -> None:
        """For writes that SQLAlchemy does not see, such as the driver's COPY."""
        self._listen(connection, and_commit=True).clear()

    def _listen(self, connection: Any, *, and_commit: bool = False) -> deque[str]:
        raw = untraced(connection.driver_connection)
        if _HEARD not in connection.info:
            _add_listener(self._driver, raw, partial(_hear, connection.info.setdefault(_HEARD, {})))
        # If the connection is dead or its transaction has failed, the caller's own statement says so.
        with suppress(Exception):
            if not _application_name(self._driver, raw).endswith(LISTENER):
                raw_rows(connection, _ASK)
                if and_commit:
                    connection.commit()
        heard: deque[str] = connection.info[_HEARD].setdefault(self, deque(maxlen=_MOST_HEARD))
        return heard

    def take_heard(self, connection: Connection, sql: str) -> list[Heard]:
        heard = connection.info.get(_HEARD, {}).get(self, [])
        found: list[Heard] = [(text[:_ID_LENGTH], parse(text[_ID_LENGTH:])) for text in heard]
        heard.clear()
        before = connection.info.pop((_TABLES_BEFORE, self), None)
        has_altered = before is not None and before[0] == sql and before[1] != _tables(connection)
        if has_altered or len(found) == _MOST_HEARD:
            found.append((None, EVERYTHING))
        return found


def _tables(connection: Connection) -> object:
    with suppress(Exception):  # If the transaction has failed, the caller's own statement says so.
        return raw_rows(connection.connection, _TABLES)[0][0]
    return None
