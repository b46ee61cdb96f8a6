"""Tables whose keys come from outside, and so must not grow without end."""

from collections.abc import Hashable
from contextlib import suppress
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedDict(dict[K, V]):
    """What can be worked out again. Reads cost what a dict's do. When it is full, `put` drops the oldest."""

    __slots__ = ("_most",)

    def __init__(self, most: int) -> None:
        self._most = most

    def put(self, key: K, value: V) -> V:
        if len(self) >= self._most and key not in self:
            with suppress(StopIteration, RuntimeError):  # Another thread has changed it meanwhile.
                self.pop(next(iter(self)), None)
        self[key] = value
        return value


class Once:
    """Which topics are worth a line in the log: each the first time, and none once `most` have been."""

    __slots__ = ("_most", "_seen")

    def __init__(self, most: int = 100) -> None:
        self._most = most
        self._seen: set[Hashable] = set()

    def is_new(self, topic: Hashable = None) -> bool:
        if topic in self._seen or len(self._seen) >= self._most:
            return False
        self._seen.add(topic)
        return True

    def clear(self) -> None:
        self._seen.clear()
