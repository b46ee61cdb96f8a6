"""Whether two values hold the same data. `==` denies it for NaN, and may look at only a record's id."""

import re
from collections.abc import Iterator
from decimal import Decimal
from types import BuiltinFunctionType, FunctionType
from typing import Any

_PLAIN = (str, bytes, int, type(None), type, FunctionType, BuiltinFunctionType)
_FIELD_NAME = re.compile(r"[a-z][a-z_]{0,30}\d?|[a-z]+(?:[A-Z][a-z]+){1,3}")
_DEEPEST = 12


def same(one: Any, other: Any) -> bool:
    return _Comparison().same(one, other)


def where(one: Any, other: Any) -> str:
    """The way to the first difference, such as `.items[2]['price']`. It shows nothing of the values."""
    way = ""
    for _ in range(_DEEPEST):
        ones, others = _parts(one), _parts(other)
        if type(one) is not type(other) or not (ones or others):
            break
        if ones.keys() != others.keys():
            return f"{way} (in its {'length' if isinstance(one, list | tuple) else 'keys'})"
        if (name := next((name for name in ones if not same(ones[name], others[name])), None)) is None:
            break
        way, one, other = way + _step(one, name), ones[name], others[name]
    return way


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    names = getattr(value, "__dict__", None) or getattr(
        value, "__struct_fields__", getattr(value, "__slots__", ())
    )
    return {name: getattr(value, name, None) for name in names if not name.startswith("_")}


def _step(value: Any, name: Any) -> str:
    if not isinstance(value, dict):
        return f"[{name}]" if isinstance(name, int) else f".{name}"
    # A dict's key may itself be private, unless it reads as the name of a field.
    return f"[{name!r}]" if isinstance(name, str) and _FIELD_NAME.fullmatch(name) else "[...]"


class _Comparison:
    def __init__(self) -> None:
        self._open: set[tuple[int, int]] = set()  # the pairs that are being compared, for cycles

    def same(self, one: Any, other: Any) -> bool:
        pair = id(one), id(other)
        if one is other or pair in self._open:
            return True
        if type(one) is not type(other):
            return False
        if isinstance(one, _PLAIN):
            return bool(one == other)
        if isinstance(one, float | complex | Decimal):
            return repr(one) == repr(other) or one == other
        self._open.add(pair)
        try:
            return self._same_parts(one, other)
        finally:
            self._open.remove(pair)

    def _same_parts(self, one: Any, other: Any) -> bool:
        if isinstance(one, list | tuple):
            return len(one) == len(other) and all(map(self.same, one, other))
        if isinstance(one, dict):
            if one.keys() == other.keys():
                return all(self.same(value, other[key]) for key, value in one.items())
            return self._same_in_any_order(list(one.items()), list(other.items()))
        if isinstance(one, set | frozenset):
            return one == other or self._same_in_any_order(list(one), list(other))
        return self.same(_state(one), _state(other))

    def _same_in_any_order(self, ones: list[Any], others: list[Any]) -> bool:
        for one in ones:
            place = next((place for place, other in enumerate(others) if self.same(one, other)), None)
            if place is None:
                return False
            del others[place]
        return not others


def _state(record: Any) -> list[Any]:
    """All that pickle would need to make it again."""
    return [list(part) if isinstance(part, Iterator) else part for part in record.__reduce_ex__(4)]
