"""The invalidations that this process has made or heard of lately."""

import math
from collections.abc import Iterable

from msgspec import Struct

from asyncguard._core.tags import ANYTHING, families_of, key_tag, unsplit
from asyncguard._tokens import tick

_GENERATION = 20_000


class _Record(Struct, frozen=True, gc=False):
    voids_before: int = 0  # a tick: a read or load of the name that began earlier is void
    changed: int = 0  # the same for what is built on it, which a refresh leaves alone until it ends
    settles_at: float = 0


_NEVER = _Record()


class History:
    """Bounded: of what it has forgotten, it answers that it changed. The caller serialises writes."""

    def __init__(self) -> None:
        self._forgotten = self.latest = tick()
        self._old_ends = 0
        self.last_settles_at = 0.0
        # By tag, a key going by its own.
        self._new: dict[str, _Record] = {}
        self._old: dict[str, _Record] = {}

    def record(
        self, tag: str, settles_at: float = 0, *, voids_before: int | None = None, changes: bool = True
    ) -> bool:
        """Note an invalidation. True if older ones were forgotten to make room."""
        is_full = len(self._new) >= _GENERATION
        if is_full:
            self._forgotten, self._old_ends = max(self._forgotten, self._old_ends), self.latest
            self._old = self._new
            self._new = {}
        now, last = tick(), self._new.get(tag) or self._old.get(tag, _NEVER)
        voids_before = now if voids_before is None else max(last.voids_before, voids_before)
        if settles_at < last.settles_at:
            settles_at = last.settles_at
        self._new[tag] = _Record(voids_before, now if changes else last.changed, settles_at)
        if changes:
            self._new[ANYTHING] = record = _Record(now, now)
            for family in families_of(tag):
                self._new[family] = record
        if settles_at > self.last_settles_at:
            self.last_settles_at = settles_at
        self.latest = now
        return is_full

    def distrust_the_past(self) -> None:
        self._forgotten = self.latest = tick()

    def changed(self, key: str | None, tags: Iterable[str], since: int) -> bool:
        if self.latest <= since:
            return False
        if self._forgotten > since or (key is not None and self._last(key_tag(key)).voids_before > since):
            return True
        # Each write makes every hot copy ask, for up to 128 tags. Most of those have no record.
        new, old = self._new, self._old
        for tag in tags:
            if tag[:1] == "@":
                tag = unsplit(tag)
            if (tag in new or tag in old) and self._last(tag).changed > since:
                return True
        return False

    def remembers(self, tags: Iterable[str], since: int) -> bool:
        """As `changed`, but what it has forgotten does not count."""
        new, old = self._new, self._old
        for tag in tags:  # noqa: SIM110 - a flood of rejected ids pays for this
            if (tag in new or tag in old) and self._last(tag).changed > since:
                return True
        return False

    def settles_at(self, tags: Iterable[str], started: float) -> float:
        """When what a load that `started` then has read may no longer be served."""
        if self.last_settles_at <= started:
            return math.inf
        return min((end for tag in tags if (end := self._last(tag).settles_at) > started), default=math.inf)

    def _last(self, tag: str) -> _Record:
        return self._new.get(tag) or self._old.get(tag, _NEVER)
