"""A call's *shortcut*: the bare values that its key and variant are made of, which cost less than their text.

Calls with equal shortcuts must have the same key and variant. But 1, True and 1.0 are equal, and so are 0.0
and -0.0, or one moment in two zones. So only the types below have a shortcut, and each shows its type.
"""

from datetime import date
from enum import EnumType
from types import EllipsisType, NoneType
from typing import Any
from uuid import UUID

_PLAIN = frozenset({NoneType, bool, int, str, date})
_MOST_ITEMS = 1000


def shortcut_of(value: Any) -> tuple[Any, ...] | EllipsisType:
    """For one value. Gives `...` if it has none."""
    cls: Any = type(value)
    if cls is UUID:  # whose own hash is a Python call
        return cls, value.int
    if cls in _PLAIN or (cls is float and value):
        return cls, value
    if (cls is dict or cls is list or cls is tuple) and len(value) <= _MOST_ITEMS:
        items = (*value, *value.values()) if cls is dict else tuple(value)
        types = tuple(map(type, items))
        return (cls, items, types) if _PLAIN.issuperset(types) else ...
    if isinstance(cls, EnumType) and cls._member_map_.get(name := value._name_) is value:
        return cls, name
    return ...
