"""What `watch` needs of each kind of database."""

from typing import Any, Protocol, TypeAlias

from sqlalchemy import Connection

from asyncguard._sql.watch.written import Report

OWN = {"asyncguard_own": True}  # the execution options of our own statements, which no load has read

Heard: TypeAlias = tuple[str | None, Report]  # with the id of its row in the outbox, if it has one


class NotReady(RuntimeError):
    """The database answers, and lacks something that only the user can give it."""


class Database(Protocol):
    def before_write(self, connection: Connection, sql: str) -> None:
        """See to it that the connection hears of what the statement writes."""

    def take_heard(self, connection: Connection, sql: str) -> list[Heard]:
        """What it has heard since it was last asked. `sql` is the statement that has just run, if any."""


def is_own(context: Any) -> bool:
    return context is not None and OWN.keys() <= context.execution_options.keys()
