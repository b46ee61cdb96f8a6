"""Which values that are not stored are worth a line in the log."""

import logging
from collections.abc import Callable

from asyncguard._bounded import Once

logger = logging.getLogger("asyncguard")

_ENOUGH = 5
_ENOUGH_PRIVATE = 20
_MOST_CAUSES = 100
_MOST_KEYS = 10  # for each cause, so that one busy family of keys cannot hide the other causes


class Voids:
    """How many of a policy's loads in a row were invalidated while they ran, or saw what others cannot."""

    __slots__ = ("_is_reported", "_private_in_a_row", "in_a_row")

    def __init__(self) -> None:
        self.in_a_row = self._private_in_a_row = 0
        self._is_reported = False

    def on_stored(self) -> None:
        self.in_a_row = self._private_in_a_row = 0

    def on_private(self, name: str) -> None:
        self._private_in_a_row += 1
        if self._private_in_a_row >= _ENOUGH_PRIVATE and not self._is_reported:
            self._is_reported = True
            logger.warning(
                "%s is not being cached: %d loads in a row saw uncommitted writes, an older snapshot, or"
                " objects that their session already held. Have it open a session of its own",
                name,
                self._private_in_a_row,
            )

    def on_voided(self, name: str, changed_tables: Callable[[], list[str]]) -> None:
        self.in_a_row += 1
        if self.in_a_row >= _ENOUGH and not self._is_reported and (tables := changed_tables()):
            self._is_reported = True
            logger.warning(
                "%s is not being cached: %d loads in a row were voided by writes to %s. If it may lag by its"
                " ttl, give it track=False",
                name,
                self.in_a_row,
                ", ".join(map(repr, tables)),
            )


class Refusals:
    """Those of one policy. All calls of `get_or_load` may share it, so only a key says where to look."""

    def __init__(self) -> None:
        self._keys: dict[str, Once] = {}

    def is_news(self, cause: str, key: str) -> bool:
        has_room = cause in self._keys or len(self._keys) < _MOST_CAUSES
        return has_room and self._keys.setdefault(cause, Once(_MOST_KEYS)).is_new(key)

    def clear(self) -> None:
        self._keys.clear()
