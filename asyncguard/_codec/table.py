"""The process-wide table of types: the only way from a tag in a payload to a class.

A record's tag is its fingerprint, which other processes share. Where two classes would have the same one,
neither gets it: each has a random tag, which only this process can read.
"""

import os
from collections import deque
from threading import RLock

from asyncguard._codec import libraries
from asyncguard._codec.contract import Shape, name_of
from asyncguard._codec.records import fingerprint, is_module_level, record_shape, same_named_classes
from asyncguard._codec.standard import STANDARD
from asyncguard._threads import at_fork

Tag = int | bytes

# Code that defines a class on every call must not grow the table for ever.
_MAX_PRIVATE_TAGS = 1024


class Table:
    def __init__(self) -> None:
        # Both are read without the lock.
        self.by_class: dict[type, tuple[Tag, Shape]] = dict(STANDARD)
        self.by_tag: dict[Tag, Shape] = dict(STANDARD.values())
        self._holders: dict[Tag, type | None] = {}  # None once a fingerprint is contested
        self._module_level: dict[str, type] = {}
        self._private: deque[type] = deque()
        self.renew_lock()

    def renew_lock(self) -> None:
        self._lock = RLock()

    def add(self, cls: type) -> tuple[Tag, Shape]:
        """Return the tag and shape of `cls`, entering it if it is new. Raises `Unencodable`."""
        if known := self.by_class.get(cls):
            return known
        with self._lock:
            if cls not in self.by_class:
                tag, shape = libraries.tagged_value_shape(cls) or self._new_record(cls)
                self.by_tag[tag] = shape
                self.by_class[cls] = tag, shape
            return self.by_class[cls]

    def _new_record(self, cls: type) -> tuple[Tag, Shape]:
        shape = record_shape(cls)
        tag = fingerprint(cls)
        if is_module_level(cls):
            # After a reload, loaders return the new class, so entries of the old one must miss.
            self._forget(self._module_level.get(name_of(cls)))
            self._module_level[name_of(cls)] = cls
        elif tag not in self._holders and tag in map(fingerprint, same_named_classes(cls)):
            # The twin is not in this table, but another process may have entered it.
            self._holders[tag] = None
        if self._holders.setdefault(tag, cls) is cls:
            return tag, shape
        self._forget(self._holders[tag])
        self._private.append(cls)
        if len(self._private) > _MAX_PRIVATE_TAGS:
            self._forget(self._private.popleft())
        return os.urandom(8), shape

    def _forget(self, cls: type | None) -> None:
        if cls is not None and cls in self.by_class:
            tag, _ = self.by_class.pop(cls)
            del self.by_tag[tag]
            if tag in self._holders:
                self._holders[tag] = None


TABLE = Table()
# The thread that held the lock does not exist in the child.
at_fork(after_in_child=TABLE.renew_lock)
