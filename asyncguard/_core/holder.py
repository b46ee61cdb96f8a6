"""Which slot a call is made inside: a load's, or that of work which is under a limit and stores nothing.

The second kind is no `Frame`, as a frame turns off the fast paths for the hits inside it.
"""

from contextvars import ContextVar

from asyncguard._core.nesting import FRAME, enclosing_slot
from asyncguard._core.slots import Slot

HOLDER: ContextVar[Slot | None] = ContextVar("asyncguard holder", default=None)


def innermost_slot() -> Slot | None:
    other = HOLDER.get()
    if FRAME.get() is None or (load := enclosing_slot()) is None:
        return other
    return other if other is not None and other.is_inside(load) else load
