"""Names for functions and classes that every process agrees on."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import PurePath
from typing import Any

from .escaping import escape_text


def display_name(func: Callable[..., Any]) -> str:
    return str(getattr(func, "__qualname__", type(func).__qualname__))


def function_name(func: Callable[..., Any]) -> str:
    if not hasattr(func, "__qualname__") or (inspect.ismethod(func) and not inspect.isclass(func.__self__)):
        raise TypeError(
            f"{display_name(func)} is bound to an object or to arguments that its name does not show, "
            'so it has no default key. Give it one, such as key="user:{user_id}".'
        )
    return _qualified(func.__module__, func.__qualname__, module_globals(func))


@lru_cache(maxsize=1024)
def class_name(cls: type) -> str:
    return _qualified(cls.__module__, cls.__qualname__, _globals_of(cls.__module__))


def library_names(cls: type) -> list[str]:
    """Name a class and its bases as "package.Class", to know a library's types without importing it."""
    return [f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in cls.__mro__]


def module_globals(func: Callable[..., Any]) -> Mapping[str, Any]:
    return getattr(inspect.unwrap(func), "__globals__", None) or _globals_of(getattr(func, "__module__", ""))


def _globals_of(module: str) -> Mapping[str, Any]:
    return getattr(sys.modules.get(module), "__dict__", {})


def _qualified(module: str, qualname: str, namespace: Mapping[str, Any]) -> str:
    if module in ("__main__", "__mp_main__"):
        module = _import_name_of_script(namespace)
    return escape_text(f"{module}.{qualname.replace('.<locals>.', '@')}")


def _import_name_of_script(namespace: Mapping[str, Any]) -> str:
    # Every script is `__main__`. Its import name keeps it apart from other scripts, and is
    # also what its multiprocessing children and the modules that import it arrive at.
    name: str = getattr(namespace.get("__spec__"), "name", "__main__")
    if name != "__main__" or not namespace.get("__file__"):
        return name
    path = PurePath(namespace["__file__"])
    return f"{path.parent.name}.__main__" if path.stem == "__main__" else path.stem
