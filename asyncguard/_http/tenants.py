"""The partition of a page, which the app may set only once the request is inside it.

Such a page cannot be kept under its tenant, whom a hit never learns. It is kept under `ANY_PARTITION`,
whose tags every tenant's invalidations change as well. Tenants are then told apart by the key alone.
"""

import sys
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from inspect import isfunction, ismethod
from typing import Any

from asyncguard._core.engine import Engine
from asyncguard._core.partition import ANY_PARTITION


class Tenants:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.is_set_inside = False  # the app has been seen to replace a partition that was set outside
        self._constants: dict[object, bool] = {}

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
        return _is_unset(partition) and not self._is_constant(partition)

    def of_tags(self) -> str:
        return ANY_PARTITION if self.are_unknown() else self._engine.prefix()

    def of_keys(self) -> str:
        """It begins as `of_tags`, since a load takes the partition of its later tags from its key."""
        return ANY_PARTITION + self.present() if self.are_unknown() else self._engine.prefix()

    def _is_constant(self, partition: Callable[[], Any]) -> bool:
        """`lambda: settings.region` gives the same in every context too, but no request can set it."""
        if partition not in self._constants and sys.getprofile() is None:
            function = getattr(partition, "function", partition)  # as the core wraps it
            self._constants[partition] = _reads_no_context(function)
        return self._constants.get(partition, False)


def _reads_no_context(function: Callable[[], Any]) -> bool:
    """Its value cannot tell a constant from a variable's default, so this watches what it calls."""
    called: list[object] = []
    if not (isfunction(function) or ismethod(function)):
        return False
    sys.setprofile(lambda frame, event, callee: called.append(callee) if event == "c_call" else None)
    try:
        function()
    except Exception:
        return False
    finally:
        sys.setprofile(None)
    return not any(
        each is copy_context or isinstance(getattr(each, "__self__", None), ContextVar) for each in called
    )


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
