"""The exception that stands for None."""

import contextlib
from typing import NoReturn

from asyncguard._core.flight import copy_error
from asyncguard._core.lifetimes import status_of
from asyncguard._options import LoadOptions

_NOT_THE_LOADERS = "Raised by the cache's ttl= function or tags=, after the loader had returned a value."


def disown(error: Exception) -> None:
    """The row exists, so no `not_found` may match this error: nor that of a cached function around it."""
    if _NOT_THE_LOADERS not in getattr(error, "__notes__", ()):
        error.add_note(_NOT_THE_LOADERS)


class NotFound:
    def __init__(self, example: object) -> None:
        if isinstance(example, type) and issubclass(example, Exception):
            with contextlib.suppress(TypeError):
                example = example()
        if not isinstance(example, Exception):
            raise TypeError(f"not_found must be an exception, such as HTTPException(404), not {example!r}")
        self._example = example
        self._status = status_of(example)

    @classmethod
    def of(cls, options: LoadOptions) -> "NotFound | None":
        return None if options.not_found is None else cls(options.not_found)

    def matches(self, error: Exception) -> bool:
        is_alike = isinstance(error, type(self._example)) and status_of(error) == self._status
        return is_alike and _NOT_THE_LOADERS not in getattr(error, "__notes__", ())

    def throw(self) -> NoReturn:
        raise copy_error(self._example)  # as a shared one gathers tracebacks
