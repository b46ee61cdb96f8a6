"""What one run of a loader has read from the cache, and so what its value must not outlive.

The value inherits the key and the tags of each entry that it has read, *with the tokens that the entry
carries*. B invalidates the inner entry, and its message is delayed; our loader reads the old copy from
memory. With names alone we would take the new tokens, and store the old value as current. With the copy's
own tokens, our entry is invalid from birth.

A key has no token until something is built on it. So each key is *pinned*: the store gives it a token,
provided that it still holds the very entry that was read. An invalidation or a refresh removes the pin.
Ordinary expiry does not.

The tables and rows that the loader has read are known only from its results. So their tokens are taken at
its end, and the store's log tells whether one of them was written since the load began.
"""

import asyncio
import math
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, NamedTuple

from msgspec import Struct, field

from asyncguard._core.entry import Entry
from asyncguard._core.lifetimes import REST
from asyncguard._core.policy import Policy
from asyncguard._core.request import Found, Request
from asyncguard._core.scheduling import together
from asyncguard._core.stats.records import FILTER, MEMORY, Unstored
from asyncguard._core.store import AWAY, CURRENT, OUTDATED, Verdict
from asyncguard._core.tags import (
    ANYTHING,
    Tags,
    families_of,
    filter_tag,
    is_data,
    key_tag,
    table_of,
    whole_table,
)
from asyncguard._core.tiers import Tiers
from asyncguard._core.variants import Terms, home_of
from asyncguard._threads import at_fork, call_soon
from asyncguard._tokens import TOKEN_LENGTH, split_tokens

_MOST_TAGS = 128
_MOST_TAGS_IN_A_BATCH = 16  # each of its entries carries them all
_MOST_DATA_TAGS = 1000
_MOST_DATA_TAGS_IN_A_BATCH = 10_000  # counted once for each of its entries

MUTEX = threading.Lock()  # of all loads, for making their dependencies and for their data tags


def _after_fork() -> None:
    if MUTEX.locked():  # by a thread that the child lacks
        MUTEX.release()


at_fork(after_in_child=_after_fork)


class Inherited(NamedTuple):
    tokens: dict[str, bytes]  # by tag
    verdict: Verdict


_NO_ENTRY = "none"  # in place of an entry's id


class _Read(NamedTuple):
    key: str
    entry_id: str  # empty if the key needs no pin
    tags: Tags
    tokens: bytes
    shard: int | None
    found_at: str = ""  # the key, or the place aside of it


class Dependencies(Struct, eq=False):
    """Calls add to it from any task or thread. Then `seal` runs once, in the load's event loop.

    Without `has_tokens` the load has no fence in the store, and only this process's history guards it.
    """

    _tiers: Tiers
    _loop: asyncio.AbstractEventLoop
    has_tokens: bool
    _position: bytes = b""  # of the store's log of data tags, from before the load
    _began_at: float = 0.0  # on the clock of entries
    _batch_size: int = 1
    added_tags: list[str] = field(default_factory=list)  # by `add_tags`
    ends_at: float = math.inf  # when something that it has read may no longer be served
    confirmed_until: float = math.inf  # the earliest of the copies that it has read (see memory/tier.py)
    is_storable: bool = True
    inherited: Inherited | None = None  # once sealed
    _reads: dict[str, _Read] = field(default_factory=dict)  # by the entry's id
    _unpinned: list[_Read] = field(default_factory=list)
    _pins: list[tuple[list[_Read], Awaitable[list[bytes] | None]]] = field(default_factory=list)
    _rejections: dict[str, Request] = field(default_factory=dict)
    _data: set[str] | None = None  # the data tags that have no token yet
    # Data tags that count unless they are taken out again, as when a statement's result gives finer ones.
    pending: dict[object, list[str]] = field(default_factory=dict)
    _assumed: dict[tuple[tuple[str, bytes], ...], Callable[[], None]] = field(default_factory=dict)
    notes: dict[object, Any] = field(default_factory=dict)  # that a watch keeps between its statements
    _doubts: dict[Callable[[], bool], None] | None = None

    @property
    def needs_sealing(self) -> bool:
        return self.inherited is None and bool(self._reads or self._rejections or self._data)

    @property
    def has_read_data(self) -> bool:
        return self._data is not None

    @property
    def is_empty(self) -> bool:
        has_read = self._reads or self._rejections or self._data or self.inherited or self.ends_at < math.inf
        return (
            self.is_storable
            and not has_read
            and not self.added_tags
            and not (self._doubts and self.is_private)
        )

    @property
    def is_private(self) -> bool:
        """Whether the loader has seen what others cannot, such as a row that is not committed."""
        return self._doubts is not None and True in [doubt() for doubt in list(self._doubts)]

    @property
    def why_private(self) -> Unstored:
        reasons = (getattr(doubt, "reason", None) for doubt in list(self._doubts or ()))
        return next(filter(None, reasons), Unstored.TRANSACTION)

    @property
    def _most_tags(self) -> int:
        return _MOST_TAGS_IN_A_BATCH if self._batch_size > 1 else _MOST_TAGS

    @property
    def _most_data_tags(self) -> int:
        return min(
            _MOST_DATA_TAGS, max(_MOST_TAGS_IN_A_BATCH, _MOST_DATA_TAGS_IN_A_BATCH // self._batch_size)
        )

    def add_doubt(self, is_private: Callable[[], bool]) -> None:
        if self._doubts is None:
            self._doubts = {}
        self._doubts[is_private] = None

    def depend_on(self, tags: Iterable[str]) -> None:
        """The loader has read, or will read, the tables or rows of these data tags."""
        with MUTEX:
            if self._data is None:
                self._data = set()
            self._data.update(tags)

    def assume(self, tokens: Mapping[str, bytes], on_change: Callable[[], None]) -> None:
        """The value is outdated unless these data tags still have these tokens at its end."""
        if self.has_tokens:
            self._assumed[tuple(tokens.items())] = on_change

    def changed_tables(self, since: int) -> list[str]:
        """Those that it has read, itself or through other values, and that this process saw change."""
        tags = {tag for read in list(self._reads.values()) for tag in read.tags if is_data(tag)}
        tags.update(self._all_data())
        changed = self._tiers.memory.history.changed
        return sorted({table_of(tag) for tag in tags if changed(None, (tag,), since)})

    def add(self, tiers: Tiers, key: str, found: Found) -> None:
        """A call has been answered with an entry."""
        if (entry := found.entry) is None or not found.is_stored:
            return self.add_failure()
        if tiers is not self._tiers:
            # Another cache's invalidations do not reach ours, so its entry's lifetime is all we can keep.
            now = tiers.clock.now()
            return self.end_by(
                max(entry.fresh_until, now + REST * found.is_stale) - now + self._tiers.clock.now()
            )
        if found.is_stale:  # it is being reloaded, or will be in a moment
            self.end_by(min(entry.error_until, tiers.clock.now() + REST))
        if entry.id not in self._reads:
            self._note_limits(key, entry)
            home = home_of(key)
            # An entry that is aside of its key carries the key's tag already.
            to_pin = "" if key_tag(home) in entry.tags else entry.id
            self._note(entry.id, _Read(home, to_pin, entry.tags, entry.tokens, entry.shard, key))

    def add_answer(self, tiers: Tiers, request: Request, found: Found) -> None:
        """The same, or the filter has rejected the id."""
        if found.source is FILTER and tiers is self._tiers:
            self._rejections[request.key] = request
        else:
            self.add(tiers, request.key, found)

    def add_until_expiry(self, tiers: Tiers, key: str, found: Found) -> None:
        """As `add`, for a reader with no loader: once the entry has expired, it would find nothing."""
        assert found.entry is not None
        self.add(tiers, key, found)
        self.end_by(found.entry.fresh_until - tiers.clock.now() + self._tiers.clock.now())

    def add_absence(self, tiers: Tiers, request: Request, found: Found) -> None:
        """Such a reader has found nothing. The key's pin goes when a value is set."""
        if tiers is not self._tiers or found.entry_id or request.is_aside:
            return self.add_failure()  # The key holds something else, which could change unseen.
        self._note(key_tag(request.key), _Read(request.key, _NO_ENTRY, (), b"", None, request.key))

    def add_failure(self) -> None:
        """A call has raised, or its value was not stored. Nothing would tell us when it changes."""
        self.is_storable = False

    def add_tags(self, tags: Tags) -> None:
        self.added_tags += tags

    def absorb(self, inner: "Dependencies") -> None:
        """Take on all that an inner load has read, as it stores no entry to depend on."""
        if inner._tiers is not self._tiers and (
            inner._reads or inner._rejections or inner._data or inner.added_tags
        ):
            return self.add_failure()
        self.is_storable &= inner.is_storable
        self.end_by(inner.ends_at)
        self.confirmed_until = min(self.confirmed_until, inner.confirmed_until)
        self.added_tags += inner.added_tags
        self._rejections |= inner._rejections
        if inner._data:
            self.depend_on(inner._all_data())
            self._assumed |= inner._assumed
        for entry_id, read in list(inner._reads.items()):
            self._note(entry_id, read)

    def keep(self, key: str, former: Found) -> None:
        """The new value is made of the former one, and so of all that that was made of."""
        if (entry := former.entry) is None:
            return
        # We find the former entry, and queue; B invalidates; our load begins, too late to notice that.
        if self._tiers.memory.history.changed(key, entry.tags, former.since):
            return self.add_failure()
        self._reads[entry.id] = _Read(key, "", entry.tags, entry.tokens, entry.shard, key)
        self._note_limits(key, entry)

    async def seal(self) -> None:
        self.notes.clear()
        if not self.is_storable:
            self.inherited = Inherited({}, CURRENT)
            return
        self._pin()
        tokens, verdict = await self._carried()
        # A rejection has no entry whose tokens we could carry. It takes today's, and is then checked again.
        fresh = [tag for request in list(self._rejections.values()) for tag in self._tags_of(request)]
        families = self._families({*tokens, *fresh})
        if verdict is CURRENT:
            verdict = await self._take_fresh(tokens, families or fresh, keep_carried=not families)
        if verdict is not CURRENT:
            tokens = dict.fromkeys(families or [*tokens, *fresh], b"")
        if self._data:
            verdict = await self._take_data(self._all_data(), tokens, verdict)
        self.inherited = Inherited(tokens, verdict)

    def drop_copies(self) -> None:
        """The value is outdated, perhaps by a copy in memory. The next load must not read that again."""
        if self.has_tokens:  # or else history has told us, and it drops the copies that are outdated
            reads, self._reads = list(self._reads.values()), {}
            for read in reads:
                self._tiers.memory.drop(read.found_at)

    def _all_data(self) -> set[str]:
        # First, as a thread adds the finer tags and then takes these out.
        pending = list(self.pending.values())
        with MUTEX:
            return set(self._data or ()).union(*pending)

    def _note_limits(self, key: str, entry: Entry) -> None:
        self.end_by(entry.ends_at or math.inf)
        if (until := self._tiers.memory.confirmed_until(key)) < self.confirmed_until:
            self.confirmed_until = until

    def end_by(self, time: float) -> None:
        if time < self.ends_at:
            self.ends_at = time

    def _note(self, entry_id: str, read: _Read) -> None:
        self._reads[entry_id] = read
        if self.has_tokens and read.entry_id:
            # Soon and not at the end, when an inner entry with a short ttl would be gone.
            self._unpinned.append(read)
            if len(self._unpinned) == 1:
                call_soon(self._loop, self._pin)

    def _pin(self) -> None:
        if reads := [self._unpinned.pop() for _ in range(len(self._unpinned))]:
            entries = [(read.key, "" if read.entry_id is _NO_ENTRY else read.entry_id) for read in reads]
            self._pins.append((reads, self._tiers.store.pin(entries)))

    async def _carried(self) -> Inherited:
        tokens: dict[str, bytes] = {}
        verdicts = {CURRENT if self.has_tokens else AWAY}

        def carry(tag: str, token: bytes) -> None:
            if not token:
                verdicts.add(AWAY)  # it was loaded while the store was away
                tokens.setdefault(tag, token)
            elif tokens.setdefault(tag, token) not in (token, b""):
                verdicts.add(OUTDATED)  # the tag was invalidated between two of our reads

        all_reads = list(self._reads.values())  # a thread that the loader has left behind may still add
        for key, _, tags, joined, shard, _ in all_reads:
            theirs = split_tokens(joined) if len(joined) == TOKEN_LENGTH * len(tags) else [b""] * len(tags)
            for tag, token in zip(self._tiers.store.as_carried(key, tags, shard), theirs, strict=True):
                carry(tag, token)
        for reads, pinning in self._pins:
            pins = await pinning
            if pins is not None and not all(pins):
                verdicts.add(OUTDATED)
            for read, pin in zip(reads, pins or [b""] * len(reads), strict=True):
                carry(key_tag(read.key), pin)
        if not self.has_tokens:
            return Inherited(tokens | {key_tag(read.key): b"" for read in all_reads if read.entry_id}, AWAY)
        return Inherited(tokens, OUTDATED if OUTDATED in verdicts else AWAY if AWAY in verdicts else CURRENT)

    def _tags_of(self, request: Request) -> Tags:
        assert request.member is not None
        return (filter_tag(request.member[0]), *self._tiers.store.as_carried(request.key, request.tags))

    def _families(self, tags: set[str]) -> list[str]:
        """What stands in for the tags, if they are too many."""
        most = self._most_tags
        data = sum(map(is_data, tags))
        if len(tags) - data <= most and data <= self._most_data_tags:
            return []
        for width in (0, -1):
            if len(families := {families_of(tag)[width] for tag in tags}) <= most:
                return sorted(families)
        return [ANYTHING]

    async def _take_data(self, read: set[str], tokens: dict[str, bytes], verdict: Verdict) -> Verdict:
        """Put the tokens of the data tags that it has read into `tokens`."""
        tiers, tags = self._tiers, _at_most(self._most_data_tags, read)
        self.end_by(tiers.memory.history.settles_at(tags, self._began_at))
        assumed = self._assumed.copy()
        asked = tuple(dict.fromkeys([*tags, *(tag for pairs in assumed for tag, _ in pairs)]))
        if verdict is not CURRENT or (held := await tiers.store.hold_data(asked, self._position)) is None:
            tokens.update(dict.fromkeys(tags, b""))
            return AWAY if verdict is CURRENT else verdict
        present, was_written = dict(zip(asked, held[0], strict=True)), held[1]
        fresh = held[0][: len(tags)]
        if settles_at := min(filter(self._began_at.__lt__, map(tiers.store.settles_at, fresh)), default=0):
            self.end_by(settles_at)
        agree = [tokens.setdefault(tag, token) == token for tag, token in zip(tags, fresh, strict=True)]
        for pairs, on_change in assumed.items():
            if any(present[tag] != token for tag, token in pairs):
                on_change()
                agree.append(False)
        return CURRENT if all(agree) and not any(map(was_written, read)) else OUTDATED

    async def _take_fresh(self, tokens: dict[str, bytes], tags: list[str], *, keep_carried: bool) -> Verdict:
        """Put the present tokens of `tags` into `tokens`, and then check that all we have read still stands.

        An invalidation changes its own tag and then its family. We read the family and then the tag. So if
        we hold the family's new token, we also see that the tag has changed.
        """
        if not tags:
            return CURRENT
        store, tags = self._tiers.store, list(dict.fromkeys(tags))
        if (fresh := await store.hold(tuple(tags))) is None:
            return AWAY
        if not keep_carried:
            if (present := await store.hold(tuple(tokens))) != list(tokens.values()):
                return AWAY if present is None else OUTDATED
            tokens.clear()
        sources = set()
        await together(
            list(self._rejections.values()), self._tiers.look, lambda _, found: sources.add(found.source)
        )
        agree = [tokens.setdefault(tag, token) == token for tag, token in zip(tags, fresh, strict=True)]
        return CURRENT if all(agree) and sources <= {FILTER} else OUTDATED


def _at_most(most: int, tags: set[str]) -> Tags:
    """A table's own tag stands for all its others: if it is there anyway, or to get below `most`."""
    by_table: defaultdict[str, list[str]] = defaultdict(list)
    for tag in tags:
        by_table[whole_table(tag)].append(tag)
    groups = {table: [table] if table in tags else group for table, group in by_table.items()}
    excess = sum(map(len, groups.values())) - most
    for table in sorted(groups, key=lambda table: -len(groups[table])):
        if excess > 0:
            excess, groups[table] = excess - len(groups[table]) + 1, [table]
    return tuple(sorted(tag for group in groups.values() for tag in group))


def recall(
    tiers: Tiers, policy: Policy, outer: Dependencies | None, terms: Terms, key: str
) -> Callable[[], Any] | None:
    """As `memory.hit`, for a call that has variants or that is inside a load."""
    if (hit := tiers.memory.hit_entry(key, policy, terms)) is None:
        return None
    if outer is not None:
        outer.add(tiers, key, Found(MEMORY, hit[1]))
    return hit[0]
