"""Telling the user of a function that never stores anything, as its tables change faster than it loads."""

import logging
from collections.abc import Callable

logger = logging.getLogger("asyncguard")

_ENOUGH = 5


class Voids:
    """How many of a policy's loads in a row were invalidated while they ran."""

    __slots__ = ("_is_reported", "in_a_row")

    def __init__(self) -> None:
        self.in_a_row = 0
        self._is_reported = False

    def on_stored(self) -> None:
        self.in_a_row = 0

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
