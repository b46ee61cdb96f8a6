"""Which of the ids that a filter rejects are looked up anyway.

A rejection is like a None that was cached when the filter's scan began: an invalidation that would have
dropped that None voids it too. For the writes that nothing reports, a few others are picked.
"""

from time import monotonic

from asyncguard._core.engine import Engine
from asyncguard._core.entry import Entry
from asyncguard._core.tags import DATA, Tags, is_data, key_tag, plain_tags, whole_table
from asyncguard._core.variants import home_of
from asyncguard._tokens import tick

_ANY_TABLE = frozenset({DATA, DATA + "*"})
_MOST_REJECTED = 4096


class Audit:
    def __init__(self, engine: Engine, every: float, *, is_fed: bool) -> None:
        """With `is_fed`, a watched commit adds its own ids."""
        self._engine = engine
        self._every = every
        self._is_fed = is_fed
        self._tables: frozenset[str] | None = None  # that its loaders read, once one has run
        # Ticks. The bitmap has the rows of all that was invalidated before `_scanned`.
        self._scanned = self._installed_after = self._seen = tick()
        self._built_ms = 0
        self._rejected: set[bytes] = set()
        self._picked_at = self._repeated_at = 0.0

    def note_scan(self, began: int) -> None:
        """This process has built the bitmap."""
        self._scanned = max(self._scanned, began)

    def note_bitmap(self, built_ms: int) -> bool:
        """True if it is a new one. Nobody says when its scan began, but the former was installed by then."""
        if is_new := built_ms > self._built_ms:
            self.note_scan(self._installed_after)
            self._built_ms, self._installed_after = built_ms, self._seen
        self._seen = tick()
        return is_new

    def note_stored(self, entry: Entry) -> None:
        tables = {whole_table(data) for tag in entry.tags if is_data(data := tag.removeprefix("~"))}
        if tables or entry.payload is not None:  # A loader may turn down an id without a query.
            self._tables = frozenset(tables.union(self._tables or ()))

    def has_news_of(self, tags: Tags) -> bool:
        """Whether one of these tags, or a table behind the filter, was invalidated since the scan."""
        history = self._engine.memory.history
        if history.latest <= self._scanned:
            return False
        tables = () if self._is_fed else self._tables or ()
        return history.remembers((*tags, *plain_tags(tags), *tables), self._scanned)

    def has_news_of_any_table(self) -> bool:
        """Until a loader has shown which tables are behind the filter, any may be."""
        is_unknown = self._tables is None and not self._is_fed
        return is_unknown and self._engine.memory.history.remembers(_ANY_TABLE, self._scanned)

    def has_news_of_key(self, key: str) -> bool:
        return self._engine.memory.history.remembers((key_tag(home_of(key)),), self._scanned)

    def picks(self, digest: bytes, built_ms: int) -> bool:
        """One in each period. A row that exists is asked for again, and a flood's ids are not."""
        now = monotonic() + self._engine.clock.offset
        if digest in self._rejected:
            self._repeated_at = now
        else:
            if len(self._rejected) >= _MOST_REJECTED:
                self._rejected.clear()
            self._rejected.add(digest)
            if now < self._repeated_at + self._every:
                return False
        if now < max(self._picked_at, built_ms / 1000) + self._every:
            return False
        self._picked_at = now
        return True
