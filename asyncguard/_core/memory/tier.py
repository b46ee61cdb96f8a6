"""The memory tier: this process's copies of entries, bounded in bytes and shared by its threads."""

import math
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from itertools import repeat
from time import monotonic
from typing import Any, Protocol
from zlib import crc32

from msgspec.structs import force_setattr

from asyncguard._codec import Undecodable, copier, footprint
from asyncguard._core.entry import Entry
from asyncguard._core.memory.copies import Copies, Copy, Owner
from asyncguard._core.memory.history import History
from asyncguard._core.stats.records import Cause
from asyncguard._core.tags import EVERYTHING, KEY, is_family, key_tag
from asyncguard._core.variants import Terms

# What a copy costs beyond its payload, key and tags: two objects, their floats and two table slots.
_OVERHEAD = 850
_TAG_OVERHEAD = 80
# Preparing a faster way to copy a value costs several decodes, which few hits would not repay.
_HITS_BEFORE_PREPARING = 8
_MOST_OUTDATED = 20_000
# However sure it is that nothing was invalidated, the store may have evicted the entry or its tags.
LONGEST_TRUST = 60.0
_give_none = repeat(None).__next__

# The source of a test that a copy which was found by its shortcut may be served: the case in which `hit`
# would change nothing. It reads this module's clock, which a test may have replaced.
IS_A_HIT = (
    "$copy.hits and ($copy.epoch is $memory._epoch or $copy.checked >= $memory.history.latest)"
    " and $copy.hit_until > $memory_module.monotonic() >= $copy.confirmed_at"
)


class Siblings(Protocol):
    """The other workers of a cache that has no store. They know only that one of them has written."""

    def tell(self) -> None: ...

    def news(self) -> int: ...

    def advise(self) -> None: ...


class Memory:
    """Says whether a copy may be served. copies.py holds them, and makes room."""

    def __init__(
        self, budget: int, trust: float, history: History | None = None, siblings: Siblings | None = None
    ) -> None:
        """`trust` is how many seconds a copy may be served before the store or `siblings` confirm it."""
        self.is_on = budget > 0 and trust > 0
        self.history = history or History()
        self.lendable = budget // 4
        self._whole_budget = budget
        self.trust = trust
        self._held = Copies(budget)
        self.copies: Mapping[str, Copy] = self._held.by_key
        # By hash: keys that were invalidated lately, each with the checksum of its copy if it had one.
        self._outdated: OrderedDict[int, int | None] = OrderedDict()
        # Replaced when any tag is invalidated, which makes each copy check its own on its next hit.
        self._epoch = object()
        self._lock = threading.RLock()
        self._siblings = siblings
        self._vouched: dict[object, tuple[int, float]] = {}  # see `vouch`. It is replaced, never changed
        self._asked_at, self._news = monotonic(), siblings.news() if siblings else 0

    @property
    def weight(self) -> int:
        return self._held.weight

    def __len__(self) -> int:
        return len(self.copies)

    def __contains__(self, key: str) -> bool:
        return key in self.copies

    def has_any(self, keys: list[str]) -> bool:
        return bool(self.copies) and not self.copies.keys().isdisjoint(keys)

    def hit(self, key: str, owner: Owner) -> Callable[[], Any] | None:
        """Give a function that returns the value, if a fresh one needs no further thought."""
        copy = self.copies.get(key)
        if copy is None or copy.owner is not owner.variants:
            return None
        if not copy.hit_until > monotonic() >= copy.confirmed_at and not self._renew(key, copy):
            return None
        if copy.epoch is not self._epoch and not self._check_tags(key, copy):
            return None
        return (copy.hits and copy.make) or self._prepare(key, copy, owner)

    def hit_variant(self, key: str, owner: Owner, terms: Terms) -> Callable[[], Any] | None:
        """As `hit`, whose lines it repeats for speed, for a call that has a variant."""
        copy = self.copies.get(key)
        if (
            copy is None
            or copy.entry.variant != terms.variant
            or copy.owner is not owner.variants
            or (not copy.hit_until > monotonic() >= copy.confirmed_at and not self._renew(key, copy))
        ):
            return self.hit_aside(key, owner, terms)
        if copy.epoch is not self._epoch and not self._check_tags(key, copy):
            return None
        return (copy.hits and copy.make) or self._prepare(key, copy, owner)

    def hit_aside(self, key: str, owner: Owner, terms: Terms) -> Callable[[], Any] | None:
        return self.hit(terms.aside(key), owner) if owner.variants.are_many else None

    def hit_entry(self, key: str, owner: Owner, terms: Terms) -> tuple[Callable[[], Any], Entry] | None:
        """As `hit`, for any variant, and with the entry that the value comes from."""
        copy = self.copies.get(key)
        if copy is None or not terms.suits(copy.entry):
            copy = self.copies.get(key := terms.aside(key)) if owner.variants.are_many else None
        if copy is None:
            return None
        make = self.hit(key, owner)
        # Another thread may have replaced the copy in between.
        return (make, copy.entry) if make and self.copies.get(key) is copy else None

    def peek(self, key: str, owner: Owner, terms: Terms) -> Entry | None:
        """The entry that a hit would come from, valid or not. It counts no hit."""
        _, copy = self._locate(key, owner, terms)
        return None if copy is None else copy.entry

    def add_shortcut(
        self, shortcut: Hashable, key: str, owner: Owner, terms: Terms, make: Callable[[], Any]
    ) -> None:
        """Follows a hit that gave `make`. The shortcut goes with the copy, and counts in its weight."""
        key, copy = self._locate(key, owner, terms)
        if copy is None or copy.make is not make or copy.shortcut is not None:
            return
        if copy.owner is not owner.variants or not terms.suits(copy.entry):
            return
        # To keep a long text would evict all the rest.
        if (size := _size(shortcut)) > self._held.budget // 8:
            return
        with self._lock:
            # Since the hit, another thread may have dropped the copy, and nothing would drop its shortcut.
            if self.copies.get(key) is copy and copy.shortcut is None:
                self._held.add_shortcut(copy, owner.shortcuts, shortcut, size)

    def get(self, key: str, even_unconfirmed: bool = False) -> Copy | None:
        """Give the copy, fresh or not, unless it was invalidated or the store has to confirm it."""
        copy = self.copies.get(key)
        if copy is None or copy.confirmed_at > monotonic():
            return None
        if copy.trusted_until <= monotonic() and not even_unconfirmed:
            self._renew(key, copy)
            if copy.trusted_until <= monotonic():
                return None
        return copy if copy.epoch is self._epoch or self._check_tags(key, copy) else None

    def why_missing(self, key: str) -> Cause:
        """For the statistics, as a load of the key begins. The store keeps no trace of what has gone."""
        if (copy := self.get(key, even_unconfirmed=True)) is not None:
            return "expired" if copy.entry.renew_at + copy.offset <= monotonic() else "evicted"
        return "invalidated" if self._outdated and self._outdated.pop(hash(key), -1) != -1 else "cold"

    def outdated_checksum(self, key: str) -> int | None:
        """Ask before `why_missing`, which forgets it."""
        return self._outdated.get(hash(key))

    def confirmed_until(self, key: str) -> float:
        """The monotonic time at which the store must confirm the key's copy, if there is one."""
        return math.inf if (copy := self.copies.get(key)) is None else copy.confirmed_until

    def admit_many(
        self,
        rows: Iterable[tuple[str, Entry, Any]],
        owner: Owner,
        since: int,
        now: float,
        confirmed_until: float = math.inf,
        age: float = 0,
    ) -> None:
        """Keep each entry, whose read or load began at tick `since`, unless it was invalidated meanwhile.

        The store was asked `age` seconds ago. Its answer may have waited for a loop that was blocked.
        """
        if not self.is_on:
            return
        if not owner.copy:  # before the lock is taken, as weighing a value may run its code
            rows = _weighed(rows)
        if self._siblings is not None:
            confirmed_until = min(confirmed_until, self.ask_siblings())
        history, start, variants, tags = self.history, monotonic(), owner.variants, owner.tags
        offset, until, new = start - now, start + self.trust - max(age, 0), []
        if not (is_confirmed := confirmed_until == math.inf):
            until = min(until, confirmed_until)
        with self._lock:
            epoch = self._epoch
            for key, entry, value in rows:
                # We read v1 from the store; B invalidates, and its message overtakes our reply.
                if history.latest > since and history.changed(key, entry.tags, since):
                    continue
                renews, payload = entry.renew_at + offset, entry.payload
                hit_until = renews if renews < until else until
                weight = _OVERHEAD + len(key) + len(payload or b"")
                read_at = since if is_confirmed and entry.tokens else 0
                copy = Copy(entry, variants, offset, start, hit_until, until, since, epoch, weight, read_at)
                if entry.tags == tags:
                    force_setattr(entry, "tags", tags)  # an equal tuple, which many copies share
                else:
                    _note_own_tags(copy)
                if payload is None:
                    copy.make = _give_none
                elif not owner.copy:
                    copy.make, size = value
                    copy.weight += size
                new.append((key, copy))
            self._held.add_all(new)

    def copy_of(self, key: str, entry: Entry, owner: Owner) -> Copy | None:
        """The copy that was made of this very entry, however long ago."""
        copy = self.copies.get(key)
        if copy is None or copy.owner is not owner.variants or entry.warm:
            return None
        return copy if copy.entry.id == entry.id and copy.entry.variant == entry.variant else None

    def confirm(self, key: str, copy: Copy, entry: Entry, since: int, now: float, age: float = 0) -> None:
        """The store still had its entry at tick `since`. It keeps what makes a hot value cheap to copy."""
        with self._lock:
            if self.copies.get(key) is copy and not self.history.changed(key, entry.tags, since):
                copy.checked, copy.read_at, copy.epoch = since, since, copy.epoch and self._epoch
                self._held.count_hit(copy)
                start = monotonic()
                copy.offset, copy.confirmed_at = start - now, start
                copy.confirmed_until = start + self.trust - max(age, 0)
                copy.hit_until = min(entry.renew_at + copy.offset, copy.confirmed_until)

    def rest(self, key: str, entry: Entry, until: float) -> None:
        if (copy := self.copies.get(key)) is not None and copy.entry.id == entry.id:
            copy.rest_until = until

    def prolong(self, key: str, entry: Entry, duration: float) -> None:
        if (copy := self.copies.get(key)) is not None and copy.entry.id == entry.id:
            copy.entry, copy.hit_until = entry, min(copy.trusted_until, monotonic() + duration)

    def lend(self, weight: int) -> None:
        """Leave this much of the budget, up to `lendable`, to what is kept beside the copies."""
        with self._lock:
            self._held.resize(self._whole_budget - min(weight, self.lendable))

    def drop(self, key: str) -> None:
        with self._lock:
            self._held.remove(key)

    def invalidate(self, tag: str, settles_at: float = 0) -> None:
        """The tag of a key drops its copy at once. Other copies check their tags on their next hit."""
        with self._lock:
            self._record(tag, settles_at)
            if tag[:1] == KEY:
                self._remove_outdated(tag[1:])
            elif not is_family(tag):
                self._epoch = object()
        if self._siblings is not None and not is_family(tag):
            self._siblings.tell()

    def vouch(self, witness: object, since: int, at: float) -> None:
        """Every invalidation from the tick `since` to the monotonic time `at` has reached this tier."""
        with self._lock:
            recent = {each: span for each, span in self._vouched.items() if span[1] > at - self.trust}
            self._vouched = recent | {witness: (since, at)}

    def tell_siblings(self) -> None:
        if self._siblings is not None:
            self._siblings.tell()

    def ask_siblings(self) -> float:
        """Drop everything if one of them has written. Gives the time until which what is left is trusted."""
        now = monotonic()
        if self._siblings is not None and not 0 <= now - self._asked_at < self.trust / 2:
            with self._lock:
                if has_news := (news := self._siblings.news()) != self._news:
                    self._record(EVERYTHING)  # for the filters, which may lack a new id
                    self.clear()
                self._asked_at, self._news = now, news
            if has_news:
                self._siblings.advise()
        return self._asked_at + self.trust

    def outdate_dependents(self, key: str) -> None:
        """Drop what is built on the key, and leave the key itself alone."""
        self.tell_siblings()
        with self._lock:
            self._record(key_tag(key), voids_before=0)

    def replace(
        self, key: str, entry: Entry, owner: Owner, value: Any, since: int, now: float, voids_before: int
    ) -> None:
        """Admit a refreshed entry. No read or load that began before tick `voids_before` can follow it."""
        self.tell_siblings()
        with self._lock:
            changed = self.history.changed(key, entry.tags, since)
            self._record(key_tag(key), voids_before=voids_before)
            self._held.remove(key)
            if not changed:
                self.admit_many(
                    ((key, entry, value),), owner, self.history.latest, now, age=now - entry.stored_at
                )
                if (copy := self.copies.get(key)) is not None:
                    copy.read_at = min(copy.read_at, since)

    def void_loads(self, key: str, before: int | None = None) -> None:
        """Keep the copy, but admit nothing that began before now, or `before` that tick."""
        with self._lock:
            self._record(key_tag(key), voids_before=before, changes=False)

    def clear(self) -> None:
        with self._lock:
            self.history.distrust_the_past()
            self._held.clear()

    def _record(
        self, tag: str, settles_at: float = 0, *, voids_before: int | None = None, changes: bool = True
    ) -> None:
        if self.history.record(tag, settles_at, voids_before=voids_before, changes=changes):
            # Checking at least once a generation keeps hot copies ahead of what history forgets.
            self._epoch = object()

    def _renew(self, key: str, copy: Copy) -> bool:
        """Trust it for longer if no invalidation can have been missed. True if that makes it a hit."""
        if copy.confirmed_until > (now := monotonic()) or copy.confirmed_at > now:
            return False
        until = self._vouched_until(copy, now) if self._siblings is None else self.ask_siblings()
        if until <= now or self.copies.get(key) is not copy:
            return False
        copy.confirmed_until, copy.hit_until = until, min(copy.entry.renew_at + copy.offset, until)
        return copy.hit_until > monotonic()

    def _vouched_until(self, copy: Copy, now: float) -> float:
        latest = -math.inf
        for since, at in self._vouched.values():
            if since < copy.read_at and latest < at <= now:
                latest = at
        return min(latest + self.trust, copy.confirmed_at + LONGEST_TRUST)

    def _check_tags(self, key: str, copy: Copy) -> bool:
        if copy.epoch is None and copy.checked >= self.history.latest:
            return True
        with self._lock:
            if self.copies.get(key) is not copy:
                return False
            if self.history.changed(None, copy.entry.tags, copy.checked):
                self._remove_outdated(key)
                return False
            copy.checked, copy.epoch = self.history.latest, copy.epoch and self._epoch
            return True

    def _prepare(self, key: str, copy: Copy, owner: Owner) -> Callable[[], Any] | None:
        """Count a hit, and give a function that returns the value."""
        self._held.count_hit(copy)
        if copy.make is not None:
            return copy.make
        try:
            value = owner.decode(copy.entry, key)
        except Undecodable:
            self.drop(key)
            return None
        if copy.hits < _HITS_BEFORE_PREPARING:
            return repeat(value).__next__
        make = copier(value)
        extra = footprint(value) if make else 0
        if make is None or extra > self._held.budget // 8:
            copy.make = partial(owner.decode, copy.entry, key)
            return repeat(value).__next__
        with self._lock:
            if self.copies.get(key) is copy and copy.make is None:
                copy.make = make
                self._held.add_weight(copy, extra)
        return make

    def _locate(self, key: str, owner: Owner, terms: Terms) -> tuple[str, Copy | None]:
        """The key or the place aside of it, whichever a call on these terms reads, and what is there."""
        copy = self.copies.get(key)
        if owner.variants.are_many and (copy is None or not terms.suits(copy.entry)):
            copy = self.copies.get(key := terms.aside(key))
        return key, copy

    def _remove_outdated(self, key: str) -> None:
        if key in self.copies and (copy := self._held.remove(key)) is not None:
            self._outdated[hash(key)] = crc32(copy.entry.payload or b"")
        else:
            self._outdated.setdefault(hash(key))
        if len(self._outdated) > _MOST_OUTDATED:
            self._outdated.popitem(last=False)


def _size(shortcut: object) -> int:
    if type(shortcut) is tuple:
        return sys.getsizeof(shortcut) + sum(map(_size, shortcut))
    return 0 if isinstance(shortcut, type) else sys.getsizeof(shortcut)


def _weighed(rows: Iterable[tuple[str, Entry, Any]]) -> list[tuple[str, Entry, Any]]:
    """For values that all callers share: each becomes a function that gives it, and its size."""
    return [(key, entry, (repeat(value).__next__, footprint(value))) for key, entry, value in rows]


def _note_own_tags(copy: Copy) -> None:
    """Its entry has other tags than those that all its owner's have."""
    tags = copy.entry.tags
    copy.weight += sum(map(len, tags)) + _TAG_OVERHEAD * len(tags)
    if any(tag[:1] in "#~" for tag in tags):
        copy.epoch = None
