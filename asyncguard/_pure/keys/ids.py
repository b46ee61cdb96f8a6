"""An id, converted to the type that its parameter is annotated with."""

import re
from collections.abc import Callable, Sized
from typing import Any
from uuid import UUID

# Stricter than `int` and `UUID`, which would also read "4_2" and digits of other scripts.
_INT = re.compile(r"[+-]?[0-9]{1,600}")
_UUID = re.compile(r"(?:urn:uuid:)?\{?([0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12})\}?")


def _as_int(value: Any) -> Any:
    if isinstance(value, str):
        text = value.strip()
        return int(text) if _INT.fullmatch(text) else value
    return _whole_number(value)


def _as_uuid(value: Any) -> Any:
    if isinstance(value, str) and (match := _UUID.fullmatch(value.strip().lower())):
        return UUID(match[1])
    return value


def _as_str(value: Any) -> Any:
    if isinstance(value, str):
        return str.__str__(value)
    number = _whole_number(value)
    return str(number) if type(number) is int or isinstance(value, UUID) else value


def _whole_number(value: Any) -> Any:
    """An `IntEnum` or a numpy integer as an int. A bool or an array is not an id."""
    if isinstance(value, bool | Sized) or not hasattr(type(value), "__index__"):
        return value
    return value.__index__()


# Each returns what it cannot convert unchanged, so that it keeps a key of its own.
CONVERTERS: dict[type, Callable[[Any], Any]] = {int: _as_int, UUID: _as_uuid, str: _as_str}
