"""Following the outbox. Every process does, and `SKIP LOCKED` gives each row to one of them.

Several caches may watch one database. Each is a *follower* with a name, and a row goes once all have it.
One that has been silent for long is struck off by the others, and when it returns it drops everything.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from hashlib import blake2b
from time import monotonic

from sqlalchemy import Connection, text

from asyncguard._sql.watch.database import NotReady
from asyncguard._sql.watch.postgres import catalog
from asyncguard._sql.watch.postgres.notices import parse
from asyncguard._sql.watch.written import Report

_ROWS_AT_ONCE = 500
_MOST_DELIVERED = 10_000
_SIGN_EVERY = 5.0
_LONGEST_HOLD = "15s"
# In one transaction, so that a process that dies here does not take along what the follower has missed.
_SIGN = """
    WITH gone AS (
        DELETE FROM {home}.asyncguard_followers WHERE name IN (
            SELECT name FROM {home}.asyncguard_followers
            WHERE name <> :name AND seen < now() - interval '30 s' FOR UPDATE SKIP LOCKED
        )
    ), signed AS (
        INSERT INTO {home}.asyncguard_followers VALUES (:name, now())
        ON CONFLICT (name) DO UPDATE SET seen = now() RETURNING xmax = 0 AS is_new
    )
    INSERT INTO {home}.asyncguard_outbox (done)
    SELECT ARRAY(SELECT name FROM {home}.asyncguard_followers WHERE name <> :name) FROM signed WHERE is_new"""
_ALL_HAVE_IT = "ARRAY(SELECT name FROM {home}.asyncguard_followers WHERE name <> :name) <@ done"
# The server takes the rows back from a process that has frozen, or lost its network, while it holds them.
_TAKE = f"""
    SELECT id::text, report, :name = ANY(done), set_config('idle_in_transaction_session_timeout', :hold, true)
    FROM {{home}}.asyncguard_outbox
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
_RIGHTS = """
    SELECT quote_ident(current_user), bool_and(
        has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(oid, verb)
    ) FROM pg_class, unnest(ARRAY['select', 'insert', 'update', 'delete']) verb
    WHERE relname IN ('asyncguard_outbox', 'asyncguard_followers')"""


def _usable_home(connection: Connection) -> str:
    if (home := catalog.home(connection)) is None:
        raise NotReady("the table asyncguard_outbox is missing: run asyncguard.sqlalchemy.install")
    ((role, has_rights),) = catalog.rows(connection, _RIGHTS)
    if not has_rights:
        raise NotReady(
            f"the role {role} may not follow the outbox. As its owner, run: GRANT USAGE ON SCHEMA {home} TO"
            f" {role}; GRANT ALL ON {home}.asyncguard_outbox, {home}.asyncguard_followers TO {role}"
        )
    return home


class Outbox:
    """As one follower sees it. While `identity` gives None there is nothing to follow it for."""

    def __init__(
        self, identity: Callable[[], str | None], send: Callable[[Connection, Sequence[Report]], bool]
    ) -> None:
        self._identity = identity
        self._send = send
        self._delivered: deque[str] = deque(maxlen=_MOST_DELIVERED)
        self._home: str | None = None
        self._signed: tuple[str, float] = ("", 0)

    def note_delivered(self, ids: Iterable[str]) -> None:
        """This process has written and invalidated these itself. If it forgets one, that is sent twice."""
        self._delivered.extend(ids)

    def take_turn(self, connection: Connection) -> bool:
        """True if more rows are waiting."""
        if (identity := self._identity()) is None:
            return False
        name = blake2b(identity.encode(), digest_size=8).hexdigest()
        try:
            self._sign_in(connection, name)
            return self._pass_rows_on(connection, name)
        except BaseException:
            self._home, self._signed = None, ("", 0)
            raise

    def _sign_in(self, connection: Connection, name: str) -> None:
        if self._home is None:
            self._home = _usable_home(connection).replace(":", r"\:")
        if self._signed[0] != name or monotonic() > self._signed[1] + _SIGN_EVERY:
            connection.execute(text(_SIGN.format(home=self._home)), {"name": name})
            connection.commit()  # first, so that from now on the others leave each row for us
            self._signed = name, monotonic()

    def _pass_rows_on(self, connection: Connection, name: str) -> bool:
        ours = {self._delivered.popleft() for _ in range(min(len(self._delivered), _ROWS_AT_ONCE))}
        wanted = {"name": name, "ids": [*ours], "hold": _LONGEST_HOLD}
        taken = connection.execute(text(_TAKE.format(home=self._home)), wanted).all()
        reports = [parse(report) for id, report, is_done, _ in taken if not is_done and id not in ours]
        # A row goes only once Redis has its tags. If we die before, the rollback leaves it to another.
        if not taken or (reports and not self._send(connection, reports)):
            connection.rollback()
            return False
        ids = [id for id, *_ in taken]
        connection.execute(text(_FINISH.format(home=self._home)), {"name": name, "ids": ids})
        connection.commit()
        self._delivered.extend(ours.difference(ids) if len(taken) == _ROWS_AT_ONCE else ())
        return len(taken) == _ROWS_AT_ONCE
