"""Sends a transaction's invalidations again, from inside its `commit`. Django's has no dialect."""

import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

from asyncguard._core.context.transactions import TRANSACTIONS, Sender
from asyncguard._core.store import Change
from asyncguard._sync.portal import PORTAL

if TYPE_CHECKING:
    from sqlalchemy import Dialect

logger = logging.getLogger("asyncguard")

T = TypeVar("T")

_MOST_CHANGES = 100_000


class Unsent(dict[Sender, dict[Change, None]]):
    """The changes that wait for a commit. Past a limit, each stands for all those like it."""

    def add(self, send: Sender, changes: Iterable[Change]) -> None:
        kept = self.setdefault(send, {})
        for change in changes:
            kept[change if change in kept or len(kept) < _MOST_CHANGES else change.widened()] = None

    def send(self, dialect: "Dialect | None") -> None:
        # Each in its turn, even if the wait for an earlier one is cancelled.
        if self:
            send, changes = self.popitem()
            try:
                send_once(dialect, send, [*changes])
            finally:
                self.send(dialect)


def send_once(dialect: "Dialect | None", send: Sender, changes: Sequence[Change]) -> object:
    """Outside the caller's transactions, or each open one would send them again."""

    async def work() -> object:
        entered = TRANSACTIONS.set(())
        try:
            return await send(changes)
        finally:
            TRANSACTIONS.reset(entered)

    return wait_for(dialect, work)


def wait_for(dialect: "Dialect | None", begin: Callable[[], Awaitable[T]]) -> T | None:
    """Await the cache from SQLAlchemy's synchronous code. Its trouble must not pass for the database's."""

    async def work() -> T | None:
        try:
            return await begin()
        except Exception:
            logger.exception("the cache could not be told of a transaction")
            return None

    if dialect is None or not dialect.is_async:
        return PORTAL.run(work())
    from sqlalchemy.util import await_only

    return await_only(work())
