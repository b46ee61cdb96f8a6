"""Loads in a transaction that keeps one snapshot, as under REPEATABLE READ.

We read `teams`, which takes the snapshot; B writes to `users` and invalidates; we take the new token of
`users`, and read the former row. So a token counts only if it is older than the snapshot. We take that of
"any write" beforehand, and the load carries it if it reads on once the snapshot may have been taken.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from sqlalchemy import Connection

from asyncguard._core.context.nesting import Running
from asyncguard._sql.drivers import in_transaction
from asyncguard._sql.tags import ANY_WRITE
from asyncguard._sql.transactions.connections import Work, work_of
from asyncguard._sql.transactions.resend import wait_for
from asyncguard._sql.watch.reflection import Reflection


@dataclass
class _Start:
    token: bytes
    reflected_at: float | None  # None after the first statement


class Snapshots:
    """Its methods run before and after a statement's tags are taken, which may need the catalog."""

    def __init__(self, reflection: Reflection) -> None:
        self._reflection = reflection
        self._starts: WeakKeyDictionary[Work, _Start] = WeakKeyDictionary()

    def before_tags(self, connection: Connection, load: Running) -> None:
        # A load with no tokens is checked against all that this process has heard of since it began.
        if not load.dependencies.has_tokens:
            return
        if (work := work_of(connection)) is None or work in self._starts or work.sees_each_commit(connection):
            return
        if connection.dialect.name != "sqlite" or _has_begun(connection):
            tokens = wait_for(connection.dialect, lambda: load.tiers.store.hold((ANY_WRITE,)))
            self._starts[work] = _Start(tokens[0] if tokens else b"", self._reflection.read_at)

    def after_tags(self, connection: Connection, load: Running) -> None:
        if not self._starts or (work := work_of(connection)) is None:
            return
        if (start := self._starts.get(work)) is None:
            return
        # PostgreSQL's drivers send BEGIN with the first statement. SQLite has had it long before.
        is_first = connection.dialect.name == "sqlite" and start.reflected_at == self._reflection.read_at
        start.reflected_at = None
        if not is_first and _has_begun(connection):
            load.dependencies.add_data((ANY_WRITE,), [start.token])


def _has_begun(connection: Connection) -> bool:
    return in_transaction(connection.connection.driver_connection) is not False
