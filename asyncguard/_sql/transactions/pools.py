"""Which pools keep a load waiting for a connection. Importing this module installs its hook."""

import weakref
from collections.abc import Callable
from typing import TypeVar

from sqlalchemy import Pool, QueuePool

from asyncguard._core.context.nesting import is_in_a_load
from asyncguard._sql.transactions.hooks import around

T = TypeVar("T")

_WAITING_LOADS: "weakref.WeakKeyDictionary[Pool, set[object]]" = weakref.WeakKeyDictionary()


def keeps_a_load_waiting(pool: Pool) -> bool:
    """A load that is slow to connect, to a pool that has room, is waiting for no caller's connection."""
    is_exhausted = isinstance(pool, QueuePool) and 0 <= pool._max_overflow <= pool.overflow()
    return is_exhausted and bool(_WAITING_LOADS.get(pool))


@around(Pool, "connect")
def _check_out(connect: Callable[..., T], pool: Pool) -> T:
    if not is_in_a_load():
        return connect(pool)
    waiting = _WAITING_LOADS.setdefault(pool, set())
    waiting.add(load := object())
    try:
        return connect(pool)
    finally:
        waiting.discard(load)
