"""The commit: how a loader's value becomes an entry, and who gets it.

    value --> entry --> the store, if the fence stands --> its verdict --> a copy in memory, and the waiters

We read v1; B writes v2 and invalidates; we must not store v1. The *fence* sees to that: a mark in the store,
made with the lock, that an invalidation removes (see store.py). With no store (LOCAL), or while it is AWAY,
this process's history of invalidations does. The load's own caller always gets the value. For the rest, the
store's verdict decides:

    Verdict          Kept in memory      A waiter gets the value if its call began ...
    CURRENT, LOCAL   yes                 before the commit was sent
    AWAY             unless a refresh    the same; with no memory tier, before the load began
    OUTDATED         no                  before the load began

The other waiters look again, and start another load.
"""

import logging
import math
from collections.abc import Awaitable
from functools import partial
from time import monotonic
from typing import Any
from zlib import crc32

from msgspec import Struct

from asyncguard._codec import Unencodable
from asyncguard._core.context.dependencies import Dependencies
from asyncguard._core.entry import Entry, id_naming
from asyncguard._core.flight import LOAD_ALONE, Shared
from asyncguard._core.lifetimes import Lifetime, expiry_times
from asyncguard._core.limits.throttle import USED
from asyncguard._core.load import COMMITTING, ENDED, Load
from asyncguard._core.request import READ, REFRESH, Found, Request
from asyncguard._core.stats.records import FILTER, FLIGHT, Unstored
from asyncguard._core.store import AWAY, CURRENT, LOCAL, OUTDATED, Verdict
from asyncguard._core.tags import Tags, key_tag, plain_tags
from asyncguard._core.tiers import Tiers
from asyncguard._secrets import masked
from asyncguard._tokens import new_token, tick

logger = logging.getLogger("asyncguard")

_LOG_EVERY = 1000
_PASSING = (Unstored.INVALIDATED, Unstored.AWAY, Unstored.OTHER_ID)  # the next load may well be stored


async def commit(
    load: Load,
    value: Any,
    lifetime: Lifetime,
    late_tags: Tags = (),
    is_absent: bool = False,
    waits: bool = True,
) -> bool:
    """Store the value unless it was invalidated meanwhile, and give it to the waiters. True if stored.

    `is_absent` says that a value other than None stands for a missing row. Without `waits`, it may
    return once the commit is on its way, and so before that is known.
    """
    request = load.request
    built_on = load.conclude(is_absent := is_absent or value is None)
    try:
        if built_on is not None and built_on.is_private:
            return await refuse(load, built_on.why_private, None)
        if load.former.source is FILTER and not is_absent:
            await _report_false_rejection(request)
        payload = request.policy.encode(value, request.key, load.lock.verdict is LOCAL)
        tags = request.tags
        if built_on is not None or late_tags or tags is not request.policy.tags:
            tags = await _guard_late_tags(load, built_on, late_tags)
        sending = _Commit(load, value, _entry(load, payload, lifetime, tags, built_on), built_on)
        if sent := sending.send(lifetime, waits):
            await sent
    except Unencodable as error:
        return await refuse(load, Unstored.UNENCODABLE, error)
    finally:
        if load.state is not COMMITTING or load.outer is not None:
            load.abandon()
    return sending.unstored is None or await _after_storing_nothing(load, sending.unstored)


async def commit_given(
    load: Load, value: Any, payload: bytes | None, lifetime: Lifetime, late_tags: Tags, data_tags: Tags
) -> bool:
    """For a value that its caller had in hand, and so with no loader. True if the store has it."""
    # A load around the caller has read nothing here. Two that set one key would drop each other in turn.
    load.outer = None
    if data_tags:
        load.dependencies.depend_on(data_tags)
    built_on = load.conclude(value is None)
    try:
        tags = await _guard_late_tags(load, built_on, late_tags)
        # It does not settle, as no loader would bring it back afterwards.
        sending = _Commit(load, value, _entry(load, payload, lifetime, tags, built_on, False), built_on)
        if sent := sending.send(lifetime, True):
            await sent
    finally:
        load.abandon()
    if sending.unstored is not None:
        await _after_storing_nothing(load, sending.unstored)
        return False
    # Memory declines what is beyond its budget, and may be the only tier.
    return load.lock.verdict is not LOCAL or load.request.key in load.tiers.memory.copies


async def refuse(load: Load, reason: Unstored, error: Exception | None) -> bool:
    """The value is good for its own caller alone: it can be neither stored nor shared."""
    policy = load.request.policy
    load.stop(USED, "loaded")
    try:
        if error is not None:
            _log_unstored(load.request, reason, str(error))
        elif reason is Unstored.TRANSACTION:
            policy.voids.on_private(policy.name)
        policy.counters.count_unstored(reason.value)
        await _after_storing_nothing(load, reason)
        load.end(LOAD_ALONE)
    finally:
        load.abandon()
    return False


class _Commit(Struct, eq=False):
    """From when it is sent until the store's verdict, which ends the load whatever becomes of its caller."""

    load: Load
    value: Any
    entry: Entry
    built_on: Dependencies | None
    since: int = 0  # the tick at which the value was last known to be current
    unstored: Unstored | None = None

    __repr__ = object.__repr__  # error trackers must not see a value

    def send(self, lifetime: Lifetime, waits: bool) -> Awaitable[object] | None:
        load, entry = self.load, self.entry
        tiers, request = load.tiers, load.request
        self.since, self.unstored = tick(), obstacle_to(entry, lifetime, tiers.options.max_size)
        if self.built_on is not None or tiers.origin.mark or not request.policy.has_loader:
            self._weigh_doubts()
            entry = tiers.origin.marked(entry, request.policy.has_loader)
        # Only a plain miss goes on without the verdict. A load around the caller must know what it has got,
        # and the caller's next call must not find the former value.
        # Nor may waiters depend on a loop that the caller is then free to block. We write and then read,
        # as does one that joins.
        load.state, is_read = COMMITTING, request.purpose is READ
        waits = (
            waits
            or not is_read
            or bool(self.built_on or load.outer or self.unstored or load.former.entry or load.flight.waiters)
            or tiers.memory.history.changed(request.key, entry.tags, load.began)
        )
        if tiers.delays.are_timed:
            tiers.delays.begin(load)
        # Even with nothing to store, the verdict tells whether later callers may have the value.
        return load.lock.commit(None if self.unstored else entry, self._on_verdict, not is_read, waits)

    def _weigh_doubts(self) -> None:
        """Store nothing if nothing would tell us when the value is outdated."""
        origin = self.load.tiers.origin
        if self.load.began < origin.replaced_at:
            self._outdate(Unstored.INVALIDATED)
        elif self.built_on is not None and not self.built_on.is_storable:
            self._outdate(Unstored.INNER)
        elif origin.lacks_watch_for(self.entry):
            self._outdate(Unstored.UNWATCHED)

    def _outdate(self, reason: Unstored) -> None:
        self.unstored, self.since = self.unstored or reason, self.load.began

    def _on_verdict(self, verdict: Verdict) -> None:
        load = self.load
        if load.state is ENDED:
            return
        load.state, counters = ENDED, load.request.policy.counters
        if load.tiers.delays.are_timed:
            load.tiers.delays.end(load)
        counters.cache_seconds += monotonic() - load.started - load.duration
        if load.former_checksum is not None:
            counters.reloads += 1
            counters.same_values += crc32(self.entry.payload or b"") == load.former_checksum
        if verdict is not CURRENT:
            self._weigh_verdict(verdict)
        try:
            if self.unstored is not None:
                self._note_unstored(self.unstored)
            if self.unstored is None or self.unstored is Unstored.AWAY:
                self._keep_copy(verdict)
        finally:
            if load.outer is not None:
                load.answer_caller(self._outcome().found)
            load.release_lock()
            # A load that was taken over, and still ends first, serves its successor's waiters.
            if load.flight.leader is load or self.unstored in (None, Unstored.AWAY):
                load.flights.end((load.flight,), self._outcome)

    def _outcome(self, _key: str = "") -> Shared:
        is_stored = self.unstored in (None, Unstored.AWAY)
        found = Found(FLIGHT, self.entry, self.value, self.since, is_stored=is_stored)
        return Shared(found, self.load.request.policy)

    def _weigh_verdict(self, verdict: Verdict) -> None:
        load = self.load
        tiers, key = load.tiers, load.request.key
        # We pass `takeover`; our successor reads a newer row and stores it; then our loader returns.
        newer = None if load.flight.leader is load else tiers.memory.get(key)
        if (
            verdict is OUTDATED
            or (newer is not None and newer.entry.stored_at > load.started + tiers.clock.offset)
            or tiers.memory.history.changed(key, self.entry.tags, load.began)
        ):
            self._outdate(Unstored.INVALIDATED)
        elif verdict is AWAY:
            self.unstored = self.unstored or Unstored.AWAY
            if not tiers.memory.is_on:  # It is only as good as a memory copy, and the user wants none.
                self.since = load.began

    def _keep_copy(self, verdict: Verdict) -> None:
        load, entry = self.load, self.entry
        memory, request, now = load.tiers.memory, load.request, load.tiers.clock.now()
        policy = request.policy
        policy.voids.on_stored()
        if policy.audit is not None:
            policy.audit.note_stored(entry)
        if request.purpose is not REFRESH:
            # Where the store has not confirmed what it was built on, each level would add a `memory_ttl`.
            until = self.built_on.confirmed_until if verdict is AWAY and self.built_on else math.inf
            row = request.key, entry, self.value
            memory.admit_many((row,), policy, load.began, now, until, now - entry.stored_at)
        elif verdict is not AWAY:
            # A read of the former entry may be on its way from the store. With no store there is none,
            # and a refresh that began after this one stands.
            voids_before = load.began if verdict is LOCAL else tick()
            memory.replace(request.key, entry, policy, self.value, load.began, now, voids_before)

    def _note_unstored(self, reason: Unstored) -> None:
        load, policy = self.load, self.load.request.policy
        if reason is Unstored.TOO_LARGE:
            most = load.tiers.options.max_size
            _log_unstored(
                load.request, reason, f"its value takes more than max_size, which is {most:,} bytes"
            )
        policy.counters.count_unstored(reason.value)
        if reason is Unstored.INVALIDATED and load.has_run:
            policy.voids.on_voided(policy.name, partial(load.dependencies.changed_tables, load.began))
            load.dependencies.drop_copies()


# The entry. The bundles of a batch follow the same rules.


async def _guard_late_tags(load: Load, built_on: Dependencies | None, tags: Tags) -> Tags:
    """Guard these, those that the loader has added, and the plain spellings of all. Gives all its own."""
    known = load.request.tags
    if built_on is not None:
        tags = (*tags, *built_on.added_tags)
        if built_on.needs_sealing:
            await built_on.seal()
    if late := tuple(tag for tag in dict.fromkeys((*tags, *plain_tags((*known, *tags)))) if tag not in known):
        load.request.policy.expects_late_tags = True
        load.tiers.odd_names.note(late)
        await load.lock.add_tags(late)
    return known + late


def _entry(
    load: Load,
    payload: bytes | None,
    lifetime: Lifetime,
    tags: Tags,
    built_on: Dependencies | None,
    settles: bool = True,
) -> Entry:
    tiers, lock = load.tiers, load.lock
    now, ends_at = tiers.clock.now(), math.inf
    if settles:
        ends_at = _settles_at(load, tags, now)
    if built_on is not None:
        ends_at = min(ends_at, built_on.ends_at)
        if built_on.inherited is not None:
            lock.inherit(*built_on.inherited)
            tags = tuple(dict.fromkeys((*tags, *built_on.inherited.tokens)))
    return new_entry(
        tiers,
        load.request,
        new_token(),
        lock.shard,
        payload,
        lifetime,
        tags,
        lock.tokens,
        now,
        load.duration,
        ends_at,
    )


def _settles_at(load: Load, tags: Tags, now: float) -> float:
    """A invalidates, and commits its row a moment later; in between we read the old row. So what is
    loaded within `settle` of an invalidation lasts only until that time has passed.
    """
    tiers, lock = load.tiers, load.lock
    history, started = tiers.memory.history, load.started + tiers.clock.offset
    if history.last_settles_at <= started and lock.tags_settle_at == math.inf:
        return lock.settles_at
    by_tags = min(lock.tags_settle_at, history.settles_at(tags, started))
    if by_tags < math.inf:
        by_tags = tiers.waves.end_of_next(by_tags, now)
    return min(by_tags, lock.settles_at, history.settles_at((key_tag(load.request.key),), started))


def new_entry(
    tiers: Tiers,
    request: Request,
    token: str,
    shard: int | None,
    payload: bytes | None,
    lifetime: Lifetime,
    tags: Tags,
    tokens: bytes,
    now: float,
    load_time: float,
    ends_at: float,
) -> Entry:
    is_endless = ends_at == math.inf
    if is_warm := request.key in tiers.warm_keys and lifetime.fresh > 0 and is_endless:
        lifetime = lifetime._replace(renew_early=False)
    renew_at, fresh_until, stale_until, error_until, kept_until = expiry_times(
        lifetime, now, request.policy.options.jitter, load_time, ends_at
    )
    return Entry(
        token if shard is None else id_naming(shard, token),
        request.terms.version,
        is_warm,
        now,
        renew_at,
        fresh_until,
        stale_until,
        error_until,
        kept_until,
        tags,
        tokens,
        payload,
        0 if is_endless else ends_at,
        request.terms.variant,
    )


def obstacle_to(entry: Entry, lifetime: Lifetime, max_size: int) -> Unstored | None:
    if entry.payload is not None and len(entry.payload) > max_size:
        return Unstored.TOO_LARGE
    if entry.kept_until <= entry.stored_at:
        return Unstored.INVALIDATED if lifetime.fresh else Unstored.NO_LIFETIME
    return None


# When nothing is stored.


async def _after_storing_nothing(load: Load, reason: Unstored) -> bool:
    """Says whether this process has kept the value all the same."""
    purpose = load.request.purpose
    if purpose is REFRESH or (purpose is not READ and reason not in _PASSING):
        await _drop_former(load)
    return reason is Unstored.AWAY


async def _drop_former(load: Load) -> None:
    """A reload has stored nothing. The former value goes, as it is outdated or would never expire."""
    memory, request, key = load.tiers.memory, load.request, load.request.key
    if load.lock.verdict is LOCAL:
        # Refresh A begins; refresh B begins and stores; A ends, void. B's value must stay.
        # If instead A stores and B's value cannot be, A's must go, and so must A if it still runs.
        if request.purpose is REFRESH and not memory.history.changed(key, (), load.began):
            memory.void_loads(key, load.began)
            memory.drop(key)
        elif (copy := memory.get(key)) is not None and copy.entry.id == load.former.entry_id:
            memory.drop(key)
        if request.purpose is REFRESH:
            memory.outdate_dependents(key)
    elif load.lock.has_committed:  # which has dropped it from the store
        memory.invalidate(key_tag(key))
    else:
        await load.tiers.change([request.policy.invalidation(key)])


async def _report_false_rejection(request: Request) -> None:
    if (audit := request.policy.audit) is not None and request.member is not None:
        await audit.on_false_rejection(request.key, request.tags, request.member)


def _log_unstored(request: Request, reason: Unstored, cause: str) -> None:
    policy, key = request.policy, request.home
    if policy.refusals.is_news(cause, key) or not policy.counters.times_unstored(reason) % _LOG_EVERY:
        logger.error("%s is not cached: %s (key %r)", policy.name, cause, masked(key))
