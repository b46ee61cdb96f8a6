"""Hooks for what SQLAlchemy has no event for, or only a costly one."""

from collections.abc import Callable
from functools import wraps
from typing import Any


def around(cls: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """Wrap a method. The wrapper gets the original first."""

    def install(wrapper: Callable[..., Any]) -> None:
        original = getattr(cls, name)
        setattr(cls, name, wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))

    return install
