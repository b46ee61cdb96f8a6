"""Following the outbox. Every process does, and `SKIP LOCKED` gives each row to one of them.

Several caches may watch one database. Each is a *follower* with a name, and a row goes once all have it.
One that has been silent for long is struck off by the others, and when it returns it drops everything.
"""

from collections import deque
from collections.abc import Iterable
from time import monotonic

from sqlalchemy import Connection, text

from asyncguard._sql.database import Send
from asyncguard._sql.postgres import catalog
from asyncguard._sql.postgres.notices import parse
from asyncguard._sql.written import EVERYTHING

_ROWS_AT_ONCE = 500
_MOST_DELIVERED = 10_000
_SIGN_EVERY = 5.0
_SIGN = """
    WITH gone AS (
        DELETE FROM {home}.asyncguard_followers WHERE name <> :name AND seen < now() - interval '30 s'
    )
    INSERT INTO {home}.asyncguard_followers VALUES (:name, now())
    ON CONFLICT (name) DO UPDATE SET seen = now()
    RETURNING (SELECT bool_and(name <> :name) FROM {home}.asyncguard_followers)"""
_ALL_HAVE_IT = "ARRAY(SELECT name FROM {home}.asyncguard_followers WHERE name <> :name) <@ done"
_TAKE = f"""
    SELECT id::text, report, :name = ANY(done) FROM {{home}}.asyncguard_outbox
    WHERE CASE WHEN :name = ANY(done) THEN {_ALL_HAVE_IT}
        ELSE due <= clock_timestamp() OR id = ANY(CAST(:ids AS uuid[])) END
    LIMIT {_ROWS_AT_ONCE} FOR UPDATE SKIP LOCKED"""
_FINISH = f"""
    WITH gone AS (
        DELETE FROM {{home}}.asyncguard_outbox
        WHERE id = ANY(CAST(:ids AS uuid[])) AND {_ALL_HAVE_IT} RETURNING id
    )
    UPDATE {{home}}.asyncguard_outbox SET done = array_append(done, :name)
    WHERE id = ANY(CAST(:ids AS uuid[])) AND id NOT IN (SELECT id FROM gone)"""


class Outbox:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._delivered: deque[str] = deque(maxlen=_MOST_DELIVERED)
        self._home: str | None = None
        self._signed: tuple[str, float] = ("", 0)
        self._has_missed_rows = False

    def note_delivered(self, ids: Iterable[str]) -> None:
        """This process has written and invalidated these itself. If it forgets one, that is sent twice."""
        self._delivered.extend(ids)

    def take_turn(self, connection: Connection, name: str) -> bool:
        """True if more rows are waiting."""
        try:
            self._sign_in(connection, name)
            return self._pass_rows_on(connection, name)
        except BaseException:
            self._home = None
            raise

    def _sign_in(self, connection: Connection, name: str) -> None:
        if self._home is None and (home := catalog.home(connection)) is not None:
            self._home = home.replace(":", r"\:")
        if self._home is None:
            raise RuntimeError("the table asyncguard_outbox is gone: run asyncguard.sqlalchemy.install")
        if self._signed[0] != name or monotonic() > self._signed[1] + _SIGN_EVERY:
            self._has_missed_rows |= bool(
                connection.scalar(text(_SIGN.format(home=self._home)), {"name": name})
            )
            connection.commit()  # first, so that from now on the others leave each row for us
            self._signed = name, monotonic()
        if self._has_missed_rows:
            self._has_missed_rows = not self._send([EVERYTHING])

    def _pass_rows_on(self, connection: Connection, name: str) -> bool:
        ours = {self._delivered.popleft() for _ in range(min(len(self._delivered), _ROWS_AT_ONCE))}
        taken = connection.execute(text(_TAKE.format(home=self._home)), {"name": name, "ids": [*ours]}).all()
        reports = [parse(report) for id, report, is_done in taken if not is_done and id not in ours]
        # A row goes only once Redis has its tags. If we die before, the rollback leaves it to another.
        if not taken or (reports and not self._send(reports)):
            connection.rollback()
            return False
        ids = [id for id, _, _ in taken]
        connection.execute(text(_FINISH.format(home=self._home)), {"name": name, "ids": ids})
        connection.commit()
        self._delivered.extend(ours.difference(ids) if len(taken) == _ROWS_AT_ONCE else ())
        return len(taken) == _ROWS_AT_ONCE
