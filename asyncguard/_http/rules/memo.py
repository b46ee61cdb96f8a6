"""Remembered results of a function of what clients send."""

from collections.abc import Callable
from typing import TypeVar

from msgspec import msgpack

_MOST_KEYS = 1024
_MOST_BYTES = 1024

K = TypeVar("K")
V = TypeVar("V")


class Memo(dict[K, V]):
    """`memo[key]` is `function(key)`. Unlike `lru_cache`, it cannot be filled with long headers or paths."""

    def __init__(self, function: Callable[[K], V]) -> None:
        self._function = function

    def __missing__(self, key: K) -> V:
        value = self._function(key)
        if _is_short(key):
            if len(self) >= _MOST_KEYS:
                self.clear()
            self[key] = value
        return value


def _is_short(key: object) -> bool:
    try:
        return len(msgpack.encode(key)) <= _MOST_BYTES
    except (OverflowError, TypeError, UnicodeEncodeError):  # A route's converter may give any value.
        return False
