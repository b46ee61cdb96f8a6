"""A cache with a namespace and no address, which may be waiting for `configure`.

A namespace is a prefix of Redis keys, so Redis may have been meant, and every change is kept for it. Yet a
cache in one process may have a name too. Once it has been read it is one, and its changes have an effect.
Until then they can drop nothing, and say False.
"""

import logging
from collections.abc import AsyncGenerator, Sequence

from asyncguard._core.null_store import NullStore
from asyncguard._core.store import Change, Member, Piece, Reply
from asyncguard._core.tags import Tags, filter_tag
from asyncguard._redis.links.ledger import Ledger
from asyncguard._redis.links.status import listed

logger = logging.getLogger("asyncguard")

_FIX = "Give it one with Cache(lambda: url), or call configure(url) in every process"
# Not weak: a cache that is collected before the exit must still be named then.
_WAITING: dict["Unsent", None] = {}


class Unsent:
    """The changes that wait for an address. They outlast a `configure` that gives none."""

    def __init__(self) -> None:
        self._ledger = Ledger()
        self._namespace = ""
        self._has_said_false = False

    def __bool__(self) -> bool:
        return bool(self._ledger.queued)

    def keep(self, namespace: str, changes: Sequence[Change]) -> None:
        self._namespace = namespace
        self._ledger.queue(changes)
        _WAITING[self] = None

    def on_false(self) -> None:
        if not self._has_said_false:  # now too, as a worker that is killed has no exit
            self._has_said_false = True
            logger.warning(
                "The cache %r has no Redis address, so its invalidations are queued. %s",
                self._namespace,
                _FIX,
            )

    def take(self) -> list[Change]:
        _WAITING.pop(self, None)
        changes = self._ledger.snapshot()
        self._ledger.settle(changes, dict.fromkeys(changes))
        return list(changes)

    def report(self) -> None:
        changes = self.take()
        logger.log(
            logging.ERROR if self._has_said_false else logging.WARNING,
            "The cache %r never got a Redis address, so no other process has received %d invalidation(s): %s."
            " %s. A cache for one process needs no namespace",
            self._namespace,
            len(changes),
            listed(changes),
            _FIX,
        )


class UnconfiguredStore(NullStore):
    def __init__(self, namespace: str, unsent: Unsent) -> None:
        super().__init__()
        self._namespace = namespace
        self._unsent = unsent
        self._has_been_read = False

    async def look(self, key: str, tags: Tags, member: Member | None) -> Reply:
        self._has_been_read = True
        return await super().look(key, tags, member)

    def read_many(self, keys: list[str], tags: list[Tags]) -> AsyncGenerator[Piece, None]:
        self._has_been_read = True
        return super().read_many(keys, tags)

    async def send(self, changes: Sequence[Change]) -> bool:
        if changes[0].name in map(filter_tag, self._filters) and changes[0].kind == "tag":
            self._has_been_read = True  # a filter was built here, which concerns no other process
            return True
        self.queue(changes)
        if not self._has_been_read:
            self._unsent.on_false()
        return self._has_been_read

    def queue(self, changes: Sequence[Change]) -> None:
        super().queue(changes)
        self._unsent.keep(self._namespace, changes)


def report_unsent() -> None:
    for unsent in list(_WAITING):
        unsent.report()


def forget_unsent() -> None:
    """In the child of a fork. They are the parent's to send."""
    _WAITING.clear()
