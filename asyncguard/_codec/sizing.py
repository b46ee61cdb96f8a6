"""How much memory a decoded value holds."""

import gc
from asyncio import AbstractEventLoop
from contextlib import suppress
from contextvars import Context
from enum import Enum
from itertools import chain
from logging import Logger
from sys import getsizeof
from threading import Thread
from types import BuiltinFunctionType, FunctionType, ModuleType, NoneType
from typing import Any

from msgspec import Struct

_LEAVES = frozenset({NoneType, bool, int, float, str, bytes})
_CONTAINERS = frozenset({list, tuple, set, frozenset, dict})
# These exist whether or not the value does, and lead to the whole program.
SHARED = (
    type,
    ModuleType,
    FunctionType,
    BuiltinFunctionType,
    Enum,
    AbstractEventLoop,
    Context,
    Logger,
    Thread,
)
_ALLOCATOR_ROUNDING = 8
# getsizeof leaves out the array in which an instance keeps its attributes.
_ATTRIBUTE_ARRAY = 32
_POINTER = 8


def footprint(value: Any) -> int:
    """Estimate the bytes that `value` keeps alive. An object that it holds twice counts once."""
    total = 0
    seen: dict[int, Any] = {}
    level = [value]
    while level:
        fresh = [seen.setdefault(id(item), item) for item in level if id(item) not in seen]
        leaves = [item for item in fresh if type(item) in _LEAVES]
        containers = [item for item in fresh if type(item) in _CONTAINERS]
        total += sum(map(getsizeof, chain(leaves, containers)))
        level = gc.get_referents(*containers)
        # The collector skips keys that are strings.
        level += chain.from_iterable(item for item in containers if type(item) is dict)
        for item in fresh:
            cls = type(item)
            if cls not in _LEAVES and cls not in _CONTAINERS and not issubclass(cls, SHARED):
                held = _held_by(item)
                total += _own_size(item) + _ATTRIBUTE_ARRAY + _POINTER * len(held)
                level += held
    return total + _ALLOCATOR_ROUNDING * len(seen)


def _held_by(item: Any) -> list[Any]:
    if issubclass(type(item), Struct) and not item.__struct_config__.gc:
        return [getattr(item, name, None) for name in item.__struct_fields__]
    held = gc.get_referents(item)
    return [*held, *dict.keys(item)] if issubclass(type(item), dict) else held


def _own_size(item: Any) -> int:
    size = object.__sizeof__(item)
    with suppress(Exception):  # both run the object's own code
        size = getsizeof(item)
        if hasattr(type(item), "nbytes"):  # an unpickled array does not own its buffer
            size = max(size, int(item.nbytes))
    return size
