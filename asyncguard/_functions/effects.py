"""What a loader does to the objects that it is given, and that keeps its value from being stored.

It may change the response of the request that it runs in, which a hit would not do again. Or it may leave
writes on a connection, which its caller then rolls back.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from operator import is_
from types import FunctionType, MethodType
from typing import Any

from asyncguard._codec.libraries import library_names
from asyncguard._functions.ports import Databases


class ResponseChanged(Exception):
    """Logged, never raised."""


def _of_response(response: Any) -> list[object]:
    status = response.status_code
    # Whether a loader has set an unusual status once more cannot be seen, so it never equals itself.
    return [status if status in (None, 200) else object(), response.background, *response.raw_headers]


def _of_tasks(tasks: Any) -> list[object]:
    return list(tasks.tasks)


_STATES = {"starlette.Response": _of_response, "starlette.BackgroundTasks": _of_tasks}
_INERT = frozenset({int, str, float, bool, type(None)})


@lru_cache(maxsize=1024)
def _state_reader(cls: type) -> Callable[[Any], list[object]] | None:
    return next((_STATES[name] for name in library_names(cls) if name in _STATES), None)


class Effects:
    """Make it before the loader runs."""

    __slots__ = ("before", "connections", "databases")

    def __init__(self, databases: Databases, func: Any, args: Iterable[Any], kwargs: dict[str, Any]) -> None:
        self.databases = databases
        # Tuples, as two empty lists for each load under way make the garbage collector run more often.
        self.before: tuple[tuple[object, Callable[[Any], list[object]], list[object]], ...] = ()
        self.connections: tuple[object, ...] = ()  # those of a driver, on which it may leave writes
        # The objects that it is given, and their attributes for the `self` of a view or a repository.
        for argument in (*args, *kwargs.values(), *held_by(func)):
            if type(argument) in _INERT:
                continue
            for item in (argument, *_attributes(argument)):
                if type(item) in _INERT:
                    continue
                if read := _state_reader(type(item)):  # type: ignore[arg-type]
                    self.before += ((item, read, read(item)),)
                elif databases.is_driver(item):
                    self.connections += (item,)

    def obstacle(self) -> ResponseChanged | None:
        for item, read, before in self.before:
            # By identity, which also shows a header that is set to the value that it had.
            if len(after := read(item)) != len(before) or not all(map(is_, before, after)):
                return ResponseChanged(
                    f"it changed the {type(item).__name__} that it was given, which a hit would not do. "
                    "Set the status and headers, and add tasks, in a route that calls the cached function"
                )
        return None


def held_by(func: Any) -> Sequence[Any]:
    """The loader of `get_or_load` takes no arguments, so it carries them."""
    if type(func) is not FunctionType:
        if isinstance(func, partial):
            return (*func.args, *func.keywords.values(), *held_by(func.func))
        return (func.__self__ if isinstance(func, MethodType) else func,)
    held = []
    for cell in func.__closure__ or ():
        try:  # noqa: SIM105 (every call comes this way)
            held.append(cell.cell_contents)
        except ValueError:
            pass  # not assigned yet
    if func.__defaults__:
        held += func.__defaults__
    if func.__kwdefaults__:
        held += func.__kwdefaults__.values()
    return held


def _attributes(argument: Any) -> Iterable[Any]:
    # A tracer's proxy claims to have them, whether or not what it wraps has.
    return getattr(argument, "__dict__", {}).values() if type(argument).__dictoffset__ else ()
