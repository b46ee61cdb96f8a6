"""Following the outbox. Every process does, and each row goes to one of them.

Several caches may watch one database. Each is a *follower* with a name, and a row goes once all have it.
One that has been silent for long is struck off, and when it returns it drops everything.

Each statement commits by itself, so a process that freezes or dies holds no lock. The rows that it has taken
go to another after a moment.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from hashlib import blake2b
from typing import Any

from sqlalchemy import Connection, text

from asyncguard._sql.watch.postgres.functions import SILENT_AFTER
from asyncguard._sql.watch.postgres.notices import parse
from asyncguard._sql.watch.reports import Report

_ROWS_AT_ONCE = 500
_MOST_DELIVERED = 10_000
_SIGN_EVERY = 5
_LEASE = 0.5
_NOW = "date_part('epoch', clock_timestamp())"
_LAPSED = f"seen < {_NOW} - {SILENT_AFTER - 5}"  # a little before writers may have fallen silent

_HAS_SIGNED = f"""
    SELECT 1 FROM asyncguard.followers
    WHERE name = :name AND identity = :identity AND seen > {_NOW} - {_SIGN_EVERY}"""
_BEAT = f"SELECT setval('asyncguard.heartbeat', {_NOW}::bigint)"
_STRIKE_OFF = f"DELETE FROM asyncguard.followers WHERE {_LAPSED} OR identity <> :identity"
_SIGN_AGAIN = "UPDATE asyncguard.followers SET seen = :beat WHERE name = :name RETURNING 1"
# A snapshot lists only the open transactions that are older than one which has ended.
_END_A_TRANSACTION = "SELECT pg_current_xact_id()::text"
# A transaction that wrote in silence may still be open. So everything is dropped now, and as each one ends.
# It is one statement, so that a process that dies here does not take along what the follower has missed.
_SIGN_IN = """
    WITH signed AS (
        INSERT INTO asyncguard.followers VALUES (:name, :identity, :beat) ON CONFLICT DO NOTHING RETURNING 1
    )
    INSERT INTO asyncguard.outbox (done, awaits)
    SELECT ARRAY(SELECT name FROM asyncguard.followers WHERE name <> :name), open FROM signed, (
        SELECT open FROM pg_snapshot_xip(pg_current_snapshot()) open WHERE NOT EXISTS (
            SELECT FROM pg_stat_activity WHERE backend_xid = xid(open) AND datname <> current_database()
        ) UNION ALL SELECT NULL
    ) transactions"""
_TAKE = f"""
    UPDATE asyncguard.outbox SET id = coalesce(id, gen_random_uuid()),
        taken = taken || jsonb_build_object(CAST(:name AS text), {_NOW} + {_LEASE})
    WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM asyncguard.outbox
        WHERE :name <> ALL(done) AND (due IS NULL OR due <= now() OR id = ANY(CAST(:ids AS uuid[])))
            AND coalesce(CAST(taken ->> CAST(:name AS text) AS float8) < {_NOW}, true)
            AND (awaits IS NULL OR awaits NOT IN (SELECT pg_snapshot_xip(pg_current_snapshot())))
        ORDER BY report <> '[]' LIMIT {_ROWS_AT_ONCE} FOR UPDATE SKIP LOCKED
    )) RETURNING id::text, report"""
_FINISH = """
    UPDATE asyncguard.outbox SET done = array_append(done, :name) WHERE id IN (
        SELECT id FROM asyncguard.outbox WHERE id = ANY(CAST(:ids AS uuid[])) ORDER BY id FOR UPDATE
    )"""
_CLEAR = """
    DELETE FROM asyncguard.outbox WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM asyncguard.outbox WHERE ARRAY(SELECT name FROM asyncguard.followers) <@ done
        FOR UPDATE SKIP LOCKED
    ))"""


class Outbox:
    """As one follower sees it. While `follower` gives None there is nothing to follow it for."""

    def __init__(
        self, follower: Callable[[], str | None], send: Callable[[Connection, Sequence[Report]], bool]
    ) -> None:
        self._follower = follower
        self._send = send
        self._delivered: deque[str] = deque(maxlen=_MOST_DELIVERED)
        self._unsent: list[Report] = []

    def note_delivered(self, ids: Iterable[str]) -> None:
        """This process has written and invalidated these itself. If it forgets one, that is sent twice."""
        self._delivered.extend(ids)

    def take_turn(self, connection: Connection, identity: str) -> bool:
        """True if more rows are waiting. `identity` is the database's."""
        if (follower := self._follower()) is None:
            return False
        # While Redis is away we do not sign, so that the writers fall silent and the outbox stops growing.
        if self._unsent and not self._send(connection, self._unsent):
            return False
        self._unsent = []
        name = blake2b(follower.encode(), digest_size=8).hexdigest()
        if not _run(connection, _HAS_SIGNED, name=name, identity=identity):
            _sign(connection, name, identity)
        return self._pass_rows_on(connection, name)

    def _pass_rows_on(self, connection: Connection, name: str) -> bool:
        ours = {self._delivered.popleft() for _ in range(min(len(self._delivered), _ROWS_AT_ONCE))}
        if not (taken := _run(connection, _TAKE, name=name, ids=[*ours])):
            return False
        reports = [parse(report) for id, report in taken if id not in ours]
        if reports and not self._send(connection, reports):  # A row goes only once Redis has its tags.
            self._unsent = reports[:1]
            return False
        ids = [id for id, _ in taken]
        _run(connection, _FINISH, name=name, ids=ids)
        _run(connection, _CLEAR)
        self._delivered.extend(ours.difference(ids) if len(taken) == _ROWS_AT_ONCE else ())
        return len(taken) == _ROWS_AT_ONCE


def _sign(connection: Connection, name: str, identity: str) -> None:
    """The heartbeat comes first: whether the follower has lapsed is decided once the writers report again."""
    ((beat,),) = _run(connection, _BEAT)
    _run(connection, _STRIKE_OFF, identity=identity)
    if not _run(connection, _SIGN_AGAIN, name=name, beat=beat):
        _run(connection, _END_A_TRANSACTION)
        _run(connection, _SIGN_IN, name=name, identity=identity, beat=beat)
    _run(connection, _CLEAR)


def _run(connection: Connection, sql: str, **parameters: object) -> list[Any]:
    result = connection.execute(text(sql), parameters)
    return list(result) if result.returns_rows else []
