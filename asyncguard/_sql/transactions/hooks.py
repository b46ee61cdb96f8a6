"""Hooks for what a library has no event for, or only a costly one.

Some stand on private names of SQLAlchemy, which any release may change. Where one is missing, its hook is
left out, the log says so, and no load that uses SQLAlchemy is stored.
"""

import logging
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeAlias

from asyncguard._core.context.nesting import enclosing_loads

logger = logging.getLogger("asyncguard")

Method: TypeAlias = Callable[..., Any]

EXECUTE_EVENTS = ("do_execute", "do_executemany", "do_execute_no_params")
MISSING: list[str] = []


def wrap(cls: Any, *names: str) -> Callable[[Callable[[Method], Method]], None]:
    """Replace these methods. The decorated function is given each, and returns its replacement."""

    def install(replace: Callable[[Method], Method]) -> None:
        for name in names:
            if not cls.__module__.startswith("sqlalchemy.") or require(cls, name):
                setattr(cls, name, wraps(original := getattr(cls, name))(replace(original)))

    return install


def around(cls: type, name: str) -> Callable[[Method], None]:
    """As `wrap`, where one more call costs little. The wrapper gets the original first."""

    def install(wrapper: Method) -> None:
        wrap(cls, name)(lambda original: lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    return install


def require(owner: object, name: str) -> bool:
    if not (is_there := hasattr(owner, name)):
        note_missing(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
    return is_there


def note_missing(what: str) -> None:
    if what in MISSING:
        return
    sqlalchemy = sys.modules["sqlalchemy"]
    logger.error(
        "SQLAlchemy %s lacks %s, which the cache needs in order to follow transactions. Loads that use"
        " SQLAlchemy are not stored. Upgrade asyncguard, or use a SQLAlchemy that it supports",
        sqlalchemy.__version__,
        what,
    )
    if not MISSING:
        for name in EXECUTE_EVENTS:
            sqlalchemy.event.listen(sqlalchemy.engine.Engine, name, refuse_loads)
    MISSING.append(what)


def refuse_loads(*_: object) -> None:
    for load in enclosing_loads():
        load.dependencies.add_failure()
