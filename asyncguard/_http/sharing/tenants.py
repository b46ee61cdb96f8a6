"""The partition of a page, which the app may set only once the request is inside it.

Such a page cannot be kept under its tenant, whom a hit never learns. It is kept under `ANY_PARTITION`,
whose tags every tenant's invalidations change as well. Tenants are then told apart by the key alone.
"""

from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import Any
from uuid import UUID

from asyncguard._core.engine import Engine
from asyncguard._core.partition import ANY_PARTITION


class Tenants:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.is_set_inside = False  # the app has been seen to replace a partition that was set outside

    def note_switch(self) -> None:
        self.is_set_inside = True

    def present(self) -> str:
        """The prefix of this context's partition. Empty if there is none, or if its function raises."""
        try:
            return self._engine.prefix()
        except Exception:
            return ""

    def are_unknown(self) -> bool:
        partition = self._engine.partition
        if partition is None or self.is_set_inside:
            return self.is_set_inside
        return _is_unset(partition)

    def of_tags(self) -> str:
        return ANY_PARTITION if self.are_unknown() else self._engine.prefix()

    def of_keys(self) -> str:
        """It begins as `of_tags`, since a load takes the partition of its later tags from its key."""
        return ANY_PARTITION + self.present() if self.are_unknown() else self._engine.prefix()

    def is_held_by(self, holder: object, value: object) -> bool:
        """Whether a variable or an entry holds the partition, and nothing more."""
        if (partition := self._engine.partition) is None:
            return False
        if getattr(partition, "__self__", None) is holder:
            return True
        try:
            return type(value) in (str, int, UUID) and str(value) == str(partition())
        except Exception:
            return False


def _is_unset(partition: Callable[[], Any]) -> bool:
    """Whether it raises, or gives what it would in a context in which nothing has been set."""
    if isinstance(variable := getattr(partition, "__self__", None), ContextVar):
        return variable.get(ANY_PARTITION) is ANY_PARTITION
    try:
        value = partition()
    except Exception:
        return True
    try:
        return bool(Context().run(partition) == value)
    except Exception:
        return False
