"""The transactions that a caller has open in its database. A feature finds them (see `_sql`).

- A caller whose transaction has written goes past the cache, as it alone can see what it wrote. So does
  one that holds a lock, which it took in order to read what is current.
- Its invalidations are sent again when it commits, as until then others load the former rows.
- It may hold a connection, which a load that it waits for may need.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

from asyncguard._core.store import Change

T = TypeVar("T")
Sender: TypeAlias = Callable[[Sequence[Change]], Awaitable[Any]]
Choice: TypeAlias = frozenset[tuple[str, str]]  # the kind and the text of each part (see choices.py)

NO_CHOICE: Choice = frozenset()
_CHECK_EVERY = 0.05


class Transaction:
    opened_at = 0  # the tick at which its session or connection was opened, or 0

    @property
    def is_open(self) -> bool:
        raise NotImplementedError

    @property
    def has_written(self) -> bool:
        """Or taken a lock, and has neither committed nor rolled back."""
        raise NotImplementedError

    @property
    def choice(self) -> Choice:
        """All that decides whose rows it sees."""
        return self.settings

    @property
    def settings(self) -> Choice:
        """The part of that which statements have set."""
        return NO_CHOICE

    @property
    def chosen_at(self) -> int:
        """The tick at which its settings last changed, or 0."""
        return 0

    @property
    def is_plain(self) -> bool:
        """Each hit asks, so a subclass may have a quicker way to the answer."""
        return self.is_open and not self.has_written and not self.settings

    @property
    def starves_a_load(self) -> bool:
        """Whether some load is waiting for a connection of the pool that this one came from."""
        return False

    def send_again(self, send: Sender, changes: Sequence[Change]) -> None:
        """Call `send` when it has committed, if that can be seen. Equal senders may be merged."""


class Borrowed(Exception):
    """Stops a load in the background that reaches for a session of the request that began it."""


TRANSACTIONS: ContextVar[tuple[Transaction, ...]] = ContextVar("asyncguard transactions", default=())


async def unless_starving(wait: Awaitable[T]) -> T | None:
    """Fifteen callers hold the pool's connections and wait for a sixteenth, whose load waits for the pool.

    So this gives up, with None, once the caller's connection is what a load has been waiting for.
    """
    transactions, loop = TRANSACTIONS.get(), asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def check(was_starving: bool) -> None:
        nonlocal timer
        is_starving = any(transaction.starves_a_load for transaction in transactions)
        if is_starving and was_starving:  # A pool that is merely busy soon has a connection again.
            limit.reschedule(loop.time())
        else:
            timer = loop.call_later(_CHECK_EVERY, check, is_starving)

    timer = loop.call_later(_CHECK_EVERY, check, False)
    try:
        async with asyncio.timeout(None) as limit:
            return await wait
    except TimeoutError:
        if not limit.expired():
            raise
        return None
    finally:
        timer.cancel()
