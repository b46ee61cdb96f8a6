"""The partition of a page, which the app may set only once the request is inside it.

Such a page cannot be kept under its tenant, whom a hit never learns. It is kept under `ANY_PARTITION`,
whose tags every tenant's invalidations change as well. Tenants are then told apart by the key alone.
"""

from asyncguard._core.engine import Engine
from asyncguard._core.partition import ANY_PARTITION, is_unset


class Tenants:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.is_set_inside = False  # the app has been seen to replace a partition that was set outside

    def present(self) -> str:
        """The prefix of this context's partition. Empty if there is none, or if its function raises."""
        try:
            return self._engine.prefix()
        except Exception:
            return ""

    def are_unknown(self) -> bool:
        partition = self._engine.partition
        return partition is not None and (self.is_set_inside or is_unset(partition))

    def of_tags(self) -> str:
        return ANY_PARTITION if self.are_unknown() else self._engine.prefix()

    def of_keys(self) -> str:
        """It begins as `of_tags`, since a load takes the partition of its later tags from its key."""
        return ANY_PARTITION + self.present() if self.are_unknown() else self._engine.prefix()
