"""Memory in front of the store: looking a key up in both, and invalidating it in both."""

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Collection, Sequence
from time import monotonic
from typing import Any, TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from asyncguard._codec import Undecodable
from asyncguard._core.context.transactions import TRANSACTIONS
from asyncguard._core.entry import Entry
from asyncguard._core.lifetimes import MOST_SKEW, REST, Clock, Waves
from asyncguard._core.memory.copies import Copy
from asyncguard._core.memory.tier import Memory
from asyncguard._core.policy import Policy
from asyncguard._core.request import NOTHING, READ, TURNED_AWAY, Found, Request
from asyncguard._core.scheduling import Alarms, together
from asyncguard._core.stats.records import FILTER, MEMORY, OTHER_VARIANT, STORE, Cause
from asyncguard._core.stats.tracing import Tracing
from asyncguard._core.store import REJECTED, Change, Reply, Store, Unknown
from asyncguard._core.tags import OddNames, is_data, named_tables
from asyncguard._core.variants import Origin, Terms
from asyncguard._options import CacheOptions
from asyncguard._tokens import tick

T = TypeVar("T")

_NOTICEABLE_DELAY = 0.01
_TRIPS = 4  # a look, a lock and a commit, and the lock of the load before it in the queue
_DELAYS_REMEMBERED = 1.0


class Delays:
    """How long the store keeps loads waiting. That is no sign of overload, so `max_wait` allows for it.

    A caller goes on before its commit is answered, and may then stop its loop. That time is not the store's.
    """

    def __init__(self, timeout: float) -> None:
        self.are_timed = False  # until some call has a `max_wait`
        self._most = _TRIPS * timeout
        self._open: dict[object, tuple[float, asyncio.AbstractEventLoop]] = {}  # the oldest first
        self._longest, self._forgotten_at = 0.0, 0.0

    def begin(self, question: object) -> None:
        self._open[question] = monotonic(), asyncio.get_running_loop()

    def end(self, question: object) -> None:
        if (asked := self._open.pop(question, None)) is None:
            return
        asked_at, loop = asked
        delay = (now := monotonic()) - asked_at
        if delay <= _NOTICEABLE_DELAY or not loop.is_running():
            return
        if delay > self._longest or now > self._forgotten_at:
            delay = min(delay, self._most)
            self._longest, self._forgotten_at = delay, now + _DELAYS_REMEMBERED + _TRIPS * delay

    async def timed(self, question: Awaitable[T]) -> T:
        self.begin(question)
        try:
            return await question
        finally:
            self.end(question)

    def allowance(self) -> float:
        """The seconds that the store may have added to a wait. `redis_timeout` bounds each trip."""
        now = monotonic()
        longest = self._longest if now <= self._forgotten_at else 0
        try:
            oldest = next((at for at, loop in self._open.values() if loop.is_running()), now)
        except RuntimeError:  # another thread has just asked, or been answered
            return self.allowance()
        longest = max(longest, now - oldest)
        return _TRIPS * longest if longest > _NOTICEABLE_DELAY else 0


class Tiers(Struct, frozen=True, eq=False):
    """One configuration of a cache. `configure` makes another, and loads under way end in their own."""

    options: CacheOptions
    memory: Memory
    store: Store
    clock: Clock
    warm_keys: Collection[str]  # that this process keeps warm
    invalidations: Counter[str]  # that it has made, by kind
    changed_tables: Counter[str]
    waves: Waves
    alarms: Alarms
    tracing: Tracing
    origin: Origin
    delays: Delays
    odd_names: OddNames = field(default_factory=OddNames)

    async def look(self, request: Request, *, in_memory: bool = True) -> Found:
        found = self.recall(request) if in_memory else None
        if found is None:
            since, asked_at = tick(), monotonic()
            found = self.found_in(
                request, await self.store.look(request.key, request.tags, request.member), since, asked_at
            )
        return await self.prolonged(request.key, found) if found.entry and found.entry.warm else found

    async def look_aside(
        self, request: Request, found: Found | None, is_taken: bool
    ) -> tuple[Request, Found]:
        """Choose between the key and the place aside of it (see variants.py), and look there.

        `found` is what the key holds, if that is known. It `is_taken` if another variant is being loaded.
        """
        aside = request.aside()
        if (there := self.recall(aside)) is not None and there.is_young(self.clock.now()):
            return aside, there
        if found is None:  # both in one trip
            both: dict[str, Found] = {}
            await together(
                (request, aside), self.look, lambda each, result: both.__setitem__(each.key, result)
            )
            found, there = both[request.key], both[aside.key]
        elif found.entry is None and found.source is not FILTER:
            there = await self.look(aside)
        if is_taken := is_taken or found.source is OTHER_VARIANT:
            request.policy.variants.are_many = True
        if found.is_young(self.clock.now()) or found.source is FILTER:
            return request, found
        if is_taken or (found.entry is None and there is not None and there.entry is not None):
            return aside, there or NOTHING
        return request, found

    async def stale_value(self, request: Request) -> Found | None:
        """The value that `stale_if_error` allows in place of a load that has failed or hangs.

        We find v1 expired, and wait for a load; B invalidates; the load fails. We must not serve v1, so
        this looks again.
        """
        found, now = await self.look(request), self.clock.now()
        return found.as_answer(now) if found.hides_errors(now) else None

    def recall(self, request: Request) -> Found | None:
        """Look in memory alone."""
        since, copy = tick(), self.memory.get(request.key)
        return None if copy is None else _found_in_copy(request, copy, copy.entry, since)

    def cause_of_load(self, request: Request, former: Found, is_away: bool) -> tuple[Cause, int | None]:
        """Also gives the checksum of the copy that an invalidation has dropped, if that is the cause."""
        if request.purpose is not READ:
            return "refresh", None
        if is_away:
            return "Redis away", None
        if former.entry is not None:
            return "expired", None
        checksum, cause = self.memory.outdated_checksum(request.key), self.memory.why_missing(request.key)
        if former.entry_id and former.source is not OTHER_VARIANT:
            cause = "invalidated"  # The store had an entry, which its tags have outdated.
        return cause, checksum if cause == "invalidated" else None

    def may_recall(self, key: str) -> bool:
        """Whether memory has a copy that `look` could give, if the store has nothing or is away."""
        copy = self.memory.get(key, even_unconfirmed=True)
        return copy is not None and (_has_error_window(copy.entry) or self.memory.get(key) is not None)

    def found_in(self, request: Request, reply: Reply, since: int, asked_at: float) -> Found:
        """Take the store's answer to a question that was asked after this tick and monotonic time."""
        if type(reply) is Entry:
            if (policy := request.policy).misses.score:
                policy.misses.note_hit()
            found = self.decoded(policy, request.terms, request.key, reply, since, asked_at)
            return found or Found(OTHER_VARIANT, entry_id=reply.id)
        if reply is None or reply is REJECTED:
            return NOTHING if reply is None else TURNED_AWAY
        assert isinstance(reply, bytes)
        return replace(
            self._last_resort(request) if type(reply) is Unknown else NOTHING, entry_id=bytes(reply)
        )

    def decoded(
        self,
        policy: Policy,
        terms: Terms,
        key: str,
        entry: Entry,
        since: int,
        asked_at: float,
        to_admit: list[tuple[str, Entry, Any]] | None = None,
    ) -> Found | None:
        """Decode an entry from the store, and leave a copy in memory. None if it is another variant.

        A batch collects its new copies in `to_admit`, and admits them together.
        """
        if entry.variant != terms.variant or entry.version != terms.version or self.origin.mark:
            if (suited := _suited(self.origin.unmarked(entry), terms)) is None:
                return None
            entry = suited
        now = (arrived := monotonic()) + self.clock.offset
        if entry.stored_at > now + MOST_SKEW:  # by a clock that has jumped
            return Found(entry_id=entry.id)
        policy.counters.cache_seconds += arrived - asked_at
        memory = self.memory
        copy = memory.copy_of(key, entry, policy) if memory.is_on else None
        try:
            if copy is not None and copy.make is not None:
                value = copy.make()
            else:
                value = None if entry.payload is None else policy.codec.decode(entry.payload, key)
        except Undecodable:
            return None
        if terms.trim is not None:
            entry = terms.trim(entry, value)
        if copy is not None:
            memory.confirm(key, copy, entry, since, now, arrived - asked_at)
        elif to_admit is not None:
            to_admit.append((key, entry, value))
        elif memory.is_on:
            memory.admit_many(((key, entry, value),), policy, since, now, math.inf, arrived - asked_at)
        return Found(STORE, entry, value, since, entry.id)

    async def prolonged(self, key: str, found: Found) -> Found:
        """A warm entry outlives its ttl for as long as some process keeps it."""
        if (entry := found.entry) is None or not entry.warm or found.is_young(self.clock.now()):
            return found
        if key not in self.warm_keys and not await self.store.is_kept_warm(key):
            return found
        # Only this process's copy changes, so `ttl` applies again a moment after the last keeper stops.
        entry = entry.fresh_for(self.clock.now() + REST)
        self.memory.prolong(key, entry, REST)
        return replace(found, entry=entry)

    async def change(self, changes: Sequence[Change]) -> bool:
        """Apply here at once. True once the store has them too, False if they are queued for it."""
        for transaction in TRANSACTIONS.get():
            if transaction.is_open:
                transaction.send_again(self.change, changes)
        if not changes:
            return True
        sent = self.store.send(changes)  # first, so that the store works while we do
        now, filters, tables = self.clock.now(), [], []
        for change in changes:
            kind, name, _, _, settle = change
            if kind == "members" or kind == "filter":
                filters.append(change.tag)
                continue
            settles_at = now + self.options.settle if settle is None else settle and now + settle
            self.memory.invalidate(change.tag, settles_at)
            if is_table := kind == "tag" and is_data(name):
                tables.append(name)
            self.invalidations["table" if is_table else kind] += 1
        if tables:
            self.changed_tables.update(named_tables(tables))
        try:
            return await sent
        finally:
            # Only now: a load that begins before the bits are set may still be told that the id is absent.
            for tag in filters:
                self.memory.invalidate(tag)

    async def is_real(self, changes: Sequence[Change]) -> bool:
        """Whether something may be stored under one of these names, which look like patterns."""
        return any(change.name in self.odd_names for change in changes) or await self.store.knows(changes)

    def _last_resort(self, request: Request) -> Found:
        """With the store away, a copy that it has not confirmed within `memory_ttl` may still hide errors."""
        since, copy = tick(), self.memory.get(request.key, even_unconfirmed=True)
        if copy is None or not _has_error_window(copy.entry):
            return NOTHING
        return _found_in_copy(request, copy, copy.entry.expired(self.clock.now()), since) or NOTHING


def _suited(entry: Entry | None, terms: Terms) -> Entry | None:
    if entry is None or not terms.suits(entry):
        return None
    if entry.variant is None and terms.variant is not None:
        # Its tags were checked for this call alone, so in memory it must not suit every variant.
        return replace(entry, variant=terms.variant)
    return entry


def _has_error_window(entry: Entry) -> bool:
    return entry.error_until > entry.stale_until


def _found_in_copy(request: Request, copy: Copy, entry: Entry, since: int) -> Found | None:
    if not request.terms.suits(entry):
        return Found(OTHER_VARIANT, entry_id=entry.id)
    if not request.has_tags_of(entry):
        return None
    try:
        value = copy.use(request.key, request.policy)
    except Undecodable:
        return Found(OTHER_VARIANT, entry_id=entry.id)
    if request.terms.trim is not None:
        entry = request.terms.trim(entry, value)
    return Found(MEMORY, entry, value, since, entry.id, copy.rest_until)
