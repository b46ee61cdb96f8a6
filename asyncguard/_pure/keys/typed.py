"""A value as text that shows its type, so that 1, "1", True and 1.0 all differ.

The text reads like Python. Its punctuation is escaped in every string and name inside it,
so two values have the same text only if they have the same types and contents.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable
from enum import Enum, Flag
from types import MappingProxyType
from typing import Any

from .escaping import MAX_TEXT_LENGTH, escape_text
from .names import class_name
from .records import declared_fields, state_of
from .scalars import scalar_of

MAX_DEPTH = 32
MAX_VALUES = 100_000

_BUILTINS = (str, int, float, bytes, bytearray, tuple, list, dict, set, frozenset, deque, MappingProxyType)
# Their modules are left out, as the standard library moves classes between versions.
_STANDARD_NAMES: dict[type, str] = {cls: cls.__name__ for cls in (*_BUILTINS, OrderedDict)}


class UnstableValueError(TypeError):
    """A value has nothing that another process would recognise it by."""

    def __init__(self, culprit: type) -> None:
        super().__init__(
            f"A value of type {culprit.__qualname__} has no stable text for a key. Use its id or name."
        )
        self.culprit = culprit


def typed_text(value: object) -> str:
    if type(value) is str:
        return f"'{escape_text(value)}'"
    if value is None or type(value) in (bool, int, float):
        return repr(value)
    return _Walk().text(value, 0)


def enum_suffix(member: Enum) -> str:
    # The name of a combination of flags depends on the version of Python.
    return f"({member.value})" if isinstance(member, Flag) else f".{member.name}"


class _Walk:
    """One pass over one argument, within the limits."""

    def __init__(self) -> None:
        self._values = 0
        self._characters = 0

    def text(self, value: Any, depth: int) -> str:
        self._count(value, depth)
        cls: type = type(value)
        if value is None or cls in (str, bool, int, float):
            return typed_text(value)
        if cls in (list, tuple, bytes):
            return self._contents(value, depth)
        if isinstance(value, Enum):
            return class_name(cls) + escape_text(enum_suffix(value))
        if isinstance(value, type):
            return f"type({class_name(value)})"
        if scalar := scalar_of(cls):
            return f"{scalar.label}({escape_text(scalar.text(value))})"
        declared = declared_fields(cls)
        is_builtin = isinstance(value, _BUILTINS)
        if declared is None and not is_builtin:
            raise UnstableValueError(cls)
        parts = [self._contents(value, depth)] if is_builtin else []
        state = sorted(state_of(value, declared or ()).items())
        parts += [f"{escape_text(name)}={self.text(item, depth + 1)}" for name, item in state]
        return f"{_STANDARD_NAMES.get(cls) or class_name(cls)}({','.join(parts)})"

    def _contents(self, value: Any, depth: int) -> str:
        if isinstance(value, tuple):
            return f"({','.join(self._each(value, depth))})"
        if isinstance(value, list | deque):
            items = self._each(value, depth)
        elif isinstance(value, set | frozenset):
            items = sorted(self._each(value, depth))
        elif isinstance(value, OrderedDict):
            items = self._pairs(value.items(), depth)
        elif isinstance(value, dict):
            # Not `value.items()`: that of a multi-dict hides all but one value of each name.
            items = sorted(self._pairs(dict.items(value), depth))
        elif isinstance(value, MappingProxyType):
            items = sorted(self._pairs(value.items(), depth))
        elif isinstance(value, bytes | bytearray):
            return f"b'{value.hex()}'"
        else:
            return typed_text(plain(value))
        return f"[{','.join(items)}]"

    def _each(self, items: Iterable[Any], depth: int) -> list[str]:
        return [self.text(item, depth + 1) for item in items]

    def _pairs(self, pairs: Iterable[Any], depth: int) -> list[str]:
        return [":".join(self._each(pair, depth)) for pair in pairs]

    def _count(self, value: object, depth: int) -> None:
        self._values += 1
        if isinstance(value, (str, bytes, bytearray)):
            self._characters += len(value) if isinstance(value, str) else 2 * len(value)
        if depth > MAX_DEPTH:
            problem = f"contains itself, or is nested more than {MAX_DEPTH} deep"
        elif self._values > MAX_VALUES:
            problem = f"holds more than {MAX_VALUES:,} values"
        elif self._characters > MAX_TEXT_LENGTH:
            problem = f"holds more than {MAX_TEXT_LENGTH:,} characters"
        else:
            return
        raise ValueError(f"The value {problem}, which is too much for a key. Use an id or a hash of it.")


def plain(value: str | int | float) -> str | int | float:
    """The built-in value under a subclass, whatever `__str__` the subclass has."""
    if isinstance(value, str):
        return str.__str__(value)
    return int.__int__(value) if isinstance(value, int) else float.__float__(value)
