"""Reading a partition function where it cannot see its value: in a portal's thread."""

from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from typing import Any

ANY_PARTITION = "%:"
"""The prefix of pages whose tenant is not known. No value is escaped to it."""

# Whose reading it is, the value, and what it raised instead.
_READING: ContextVar[tuple[object, Any, Exception | None]] = ContextVar(
    "asyncguard partition", default=(None, None, None)
)


class _Portable:
    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function

    def __call__(self) -> Any:
        owner, value, error = _READING.get()
        if owner is not self:
            return self.function()
        if error is not None:
            raise error
        return value


def portable(partition: Callable[[], Any]) -> Callable[[], Any]:
    return partition if type(partition) is _Portable or _is_contextual(partition) else _Portable(partition)


def follows_context(partition: Callable[[], Any] | None) -> bool:
    """Whether it is certain to give the same in any thread that has a copy of the caller's context."""
    return type(partition) is not _Portable


def context_with(partition: Callable[[], Any] | None) -> Context:
    """A copy of this context, in which `partition` gives what it gives here and now."""
    context = copy_context()
    if type(partition) is _Portable:
        try:
            context.run(_READING.set, (partition, partition(), None))
        except Exception as error:  # which matters only if the work needs a partition
            context.run(_READING.set, (partition, None, error))
    return context


def _is_contextual(partition: Callable[[], Any]) -> bool:
    return isinstance(getattr(partition, "__self__", None), ContextVar)
