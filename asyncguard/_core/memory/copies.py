"""The copies that the memory tier holds, and which of them go when it is full.

tier.py decides whether a copy may be served, and makes every change here under its lock.
"""

import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Protocol

from msgspec import Struct

from asyncguard._core.entry import Entry
from asyncguard._core.variants import Variants

_SHORTCUT_OVERHEAD = 100  # a table slot

_PROBATION, _PROTECTED, _ABSENT = range(3)


class Owner(Protocol):
    """The function or rule for which a copy was made."""

    @property
    def copy(self) -> bool: ...

    @property
    def tags(self) -> tuple[str, ...]: ...

    @property
    def variants(self) -> Variants: ...

    @property
    def shortcuts(self) -> "Shortcuts": ...

    def decode(self, entry: Entry, key: str) -> Any: ...


class Copy(Struct, eq=False):
    """The garbage collector passes over a struct that holds no container. So a copy only names its owner
    and its queue, and costs the collector nothing until it has a `make`.
    """

    entry: Entry
    owner: Variants  # each owner has its own, which is no container
    offset: float  # turns one of the entry's times into a monotonic one
    confirmed_at: float  # monotonic, like the next two. It is in the future once freezegun has let go
    hit_until: float
    confirmed_until: float  # how long it is trusted, whenever it expires
    checked: int  # the tick at which its tags were last known to be valid
    epoch: object  # None if it is built on other keys: then any invalidation makes it check its tags
    weight: int
    read_at: int  # a tick before the store last gave or took it. 0 if the store never has
    queue: int = _PROBATION
    hits: int = 0  # since its last review. Once it has a `make`, it only matters whether there were any
    rest_until: float = 0.0  # on the entry's clock: served until then with no reload
    make: Callable[[], Any] | None = None  # gives the value as the next caller should have it
    shortcut: "tuple[Shortcuts, Hashable] | None" = None  # where else it can be found

    @property
    def trusted_until(self) -> float:
        if self.entry.warm:
            return self.confirmed_until
        return min(self.confirmed_until, self.entry.kept_until + self.offset)

    def use(self, key: str, owner: Owner) -> Any:
        """Give the value, fresh or not, as a caller of `owner` should have it."""
        value = self.make() if self.owner is owner.variants and self.make else owner.decode(self.entry, key)
        self.hits += 1
        return value


# One function's hot copies by their arguments, so that a hit need not build its key.
Shortcuts = dict[Hashable, Copy]


class _Queue(OrderedDict[str, Copy]):
    __slots__ = ("weight",)

    def __init__(self) -> None:
        self.weight = 0


class Copies:
    """A new copy is on probation, and is protected once it is hit or comes back (as in S3-FIFO).

    Probation is emptied first, and absent rows before that, so neither a scan nor a flood of
    missing ids pushes out what is hot.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.by_key: dict[str, Copy] = {}
        self._queues = _Queue(), _Queue(), _Queue()
        self._unreviewed = 0  # how many of the oldest copies on probation may have been hit
        self._dismissed: set[int] = set()  # from probation, lately
        self._dismissed_earlier: set[int] = set()

    @property
    def weight(self) -> int:
        probation, protected, absent = self._queues
        return probation.weight + protected.weight + absent.weight

    def add_all(self, new: Iterable[tuple[str, Copy]]) -> None:
        by_key, queues, budget, added = self.by_key, self._queues, self.budget, 0
        for key, copy in new:
            if copy.entry.payload is None:
                copy.queue = _ABSENT
            if key in by_key or self._dismissed:
                self._take_over(key, copy)
            if copy.weight <= budget:
                queue = queues[copy.queue]
                by_key[key] = queue[key] = copy
                queue.weight += copy.weight
                added += 1
        self._evict(added)

    def add_shortcut(self, copy: Copy, shortcuts: Shortcuts, shortcut: Hashable, size: int) -> None:
        copy.shortcut = shortcuts, shortcut
        shortcuts[shortcut] = copy
        self.add_weight(copy, _SHORTCUT_OVERHEAD + sys.getsizeof(copy.shortcut) + size)

    def count_hit(self, copy: Copy) -> None:
        """The one change that needs no lock."""
        copy.hits += 1
        if copy.queue == _PROBATION:
            self._unreviewed = len(self._queues[_PROBATION])

    def resize(self, budget: int) -> None:
        self.budget = budget
        self._evict(0)

    def clear(self) -> None:
        for copy in self.by_key.values():
            if copy.shortcut:
                _drop_shortcut(copy)
        self.by_key.clear()
        self._queues = _Queue(), _Queue(), _Queue()

    def add_weight(self, copy: Copy, extra: int) -> None:
        copy.weight += extra
        self._queues[copy.queue].weight += extra
        self._evict(1)

    def _take_over(self, key: str, copy: Copy) -> None:
        """Remove the key's former copy. The new one is protected if that was in use, or left lately."""
        if key in self.by_key and (former := self.remove(key)) is not None:
            is_wanted = former.hits > 0 or former.queue == _PROTECTED
        else:
            is_wanted = (code := hash(key)) in self._dismissed or code in self._dismissed_earlier
        if is_wanted and copy.queue == _PROBATION:
            copy.queue = _PROTECTED

    def _dismiss(self, key: str) -> None:
        if len(self._dismissed) > len(self.by_key) // 2:
            self._dismissed, self._dismissed_earlier = set(), self._dismissed
        self._dismissed.add(hash(key))

    def remove(self, key: str) -> Copy | None:
        copy = self.by_key.pop(key, None)
        if copy is not None:
            queue = self._queues[copy.queue]
            del queue[key]
            queue.weight -= copy.weight
            if copy.shortcut:
                _drop_shortcut(copy)
        return copy

    def _evict(self, added: int) -> None:
        """Make room. The oldest copy of a queue goes, or has another round if it has been hit."""
        (probation, protected, absent), budget = self._queues, self.budget
        if self._unreviewed and probation.weight > budget // 5 and self.weight <= budget:
            self._review(added)
        while probation.weight + protected.weight + absent.weight > budget:
            queue = (
                absent
                if absent.weight > budget // 10
                else probation
                if probation.weight > budget // 5
                else protected
            )
            key, copy = queue.popitem(False)
            queue.weight -= copy.weight
            if copy.hits:
                self._spare(key, copy)
                continue
            del self.by_key[key]
            if copy.shortcut:
                _drop_shortcut(copy)
            if queue is probation:
                self._dismiss(key)

    def _review(self, count: int) -> None:
        """Review probation before memory is full too, or all that was ever hit would be protected at once."""
        probation = self._queues[_PROBATION]
        self._unreviewed = max(0, self._unreviewed - count)
        while count and probation.weight > self.budget // 5:
            count -= 1
            if (copy := self.by_key[key := next(iter(probation))]).hits:
                del probation[key]
                probation.weight -= copy.weight
                self._spare(key, copy)
            else:
                probation.move_to_end(key)

    def _spare(self, key: str, copy: Copy) -> None:
        copy.hits, copy.queue = 0, _ABSENT if copy.queue == _ABSENT else _PROTECTED
        queue = self._queues[copy.queue]
        queue[key] = copy
        queue.weight += copy.weight


def _drop_shortcut(copy: Copy) -> None:
    assert copy.shortcut is not None
    (shortcuts, shortcut), copy.shortcut = copy.shortcut, None
    if shortcuts.get(shortcut) is copy:  # A call may have a copy under its key, and another aside.
        shortcuts.pop(shortcut, None)
