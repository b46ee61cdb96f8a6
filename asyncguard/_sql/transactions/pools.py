"""Which pools keep a load waiting for a connection. Importing this module installs its hook."""

import weakref
from typing import Any

from sqlalchemy import Pool, QueuePool

from asyncguard._core.context.nesting import is_in_a_load
from asyncguard._sql.transactions.hooks import MISSING, Method, require, wrap

_WAITING_LOADS: "weakref.WeakKeyDictionary[Pool, set[object]]" = weakref.WeakKeyDictionary()


def keeps_a_load_waiting(pool: Pool) -> bool:
    """A load that is slow to connect, to a pool that has room, is waiting for no caller's connection."""
    if not isinstance(pool, QueuePool) or not _WAITING_LOADS.get(pool):
        return False
    return bool(MISSING) or 0 <= pool._max_overflow <= pool.overflow()


@wrap(Pool, "connect")
def _check_out(connect: Method) -> Method:
    def check_out(pool: Pool) -> Any:
        if not is_in_a_load():
            return connect(pool)
        waiting = _WAITING_LOADS.setdefault(pool, set())
        waiting.add(load := object())
        try:
            return connect(pool)
        finally:
            waiting.discard(load)

    return check_out


require(QueuePool(object), "_max_overflow")  # type: ignore[arg-type]
