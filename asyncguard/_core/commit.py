"""What becomes of a loader's value: the entry that is made of it, and which tiers may keep that.

load.py calls it once the loader has returned, and then tells the waiters.
"""

import math
from functools import partial
from typing import Any

from msgspec import Struct

from asyncguard._core.dependencies import Dependencies
from asyncguard._core.entry import Entry, id_naming
from asyncguard._core.flight import Leader
from asyncguard._core.lifetimes import Lifetime, deadlines
from asyncguard._core.request import READ, REFRESH, Found, Request
from asyncguard._core.stats import FLIGHT, Unstored
from asyncguard._core.store import Fence, Verdict
from asyncguard._core.tags import Tags, key_tag, plain_tags
from asyncguard._core.tiers import Tiers
from asyncguard._tokens import new_token, tick

CURRENT, OUTDATED, AWAY, LOCAL = Verdict
_UNSTORABLE = (
    Unstored.UNENCODABLE,
    Unstored.TOO_LARGE,
    Unstored.TOO_MANY_TAGS,
    Unstored.NO_LIFETIME,
    Unstored.INNER,
    Unstored.TRANSACTION,
)


class Commit(Struct, frozen=True, eq=False):
    _tiers: Tiers
    _request: Request
    _former: Found
    _leader: Leader
    _fence: Fence
    _dependencies: Dependencies | None
    _began: int  # the load's tick
    _started: float  # monotonic
    _duration: float

    def entry(self, payload: bytes | None, lifetime: Lifetime, tags: Tags) -> Entry:
        tiers, key, policy, fence = self._tiers, self._request.key, self._request.policy, self._fence
        dependencies, now = self._dependencies, tiers.clock.now()
        ends_at = self._settles_at(tags, now)
        if dependencies is not None and dependencies.ends_at < ends_at:
            ends_at = dependencies.ends_at
        if dependencies is not None and (inherited := dependencies.inherited) is not None:
            fence.inherit(*inherited)
            tags = tuple(dict.fromkeys((*tags, *inherited.tokens)))
        terms = self._request.terms
        is_warm = key in tiers.warm_keys and lifetime.fresh > 0 and ends_at == math.inf
        if is_warm:
            lifetime = lifetime._replace(renew_early=False)
        times = deadlines(lifetime, now, policy.options.jitter, self._duration, ends_at)
        bound = 0 if ends_at == math.inf else ends_at
        return Entry(
            id_naming(fence.shard, new_token()),
            terms.version,
            is_warm,
            now,
            *times,
            tags,
            fence.tokens,
            payload,
            bound,
            terms.variant,
        )

    async def guard_late_tags(self, tags: Tags) -> Tags:
        """Guard these, those that the loader has added, and the plain spellings of all. Gives all its own."""
        known, policy = self._request.tags, self._request.policy
        if (dependencies := self._dependencies) is not None:
            tags = (*tags, *dependencies.added_tags)
            if dependencies.added_tags:
                policy.late_tags.expect()
            if dependencies.needs_sealing:
                await dependencies.seal()
        if plain := plain_tags((*known, *tags)):
            policy.late_tags.expect()
        if late := tuple(tag for tag in dict.fromkeys((*tags, *plain)) if tag not in known):
            self._tiers.odd_names.note(late)
            await self._fence.add_tags(late)
        return known + late

    def _settles_at(self, tags: Tags, now: float) -> float:
        """A invalidates, and commits its row a moment later; in between we read the old row. So what is
        loaded within `settle` of an invalidation lasts only until that time has passed.
        """
        tiers, fence = self._tiers, self._fence
        history, started = tiers.memory.history, self._started + tiers.clock.offset
        if history.last_settles_at <= started and fence.tags_settle_at == math.inf:
            return fence.settles_at
        by_tags = min(fence.tags_settle_at, history.settles_at(tags, started))
        if by_tags < math.inf:
            by_tags = tiers.waves.end_of_next(by_tags, now)
        return min(by_tags, fence.settles_at, history.settles_at((key_tag(self._request.key),), started))

    async def store(self, value: Any, entry: Entry, lifetime: Lifetime) -> Found:
        """The race: we read v1; B writes v2 and invalidates; we store v1, for its whole ttl.

        Verdict          Kept in memory      Given to the waiters that began before
        CURRENT, LOCAL   yes                 the commit was sent
        AWAY             unless a refresh    the commit was sent; with no memory tier, the load began
        OUTDATED         no                  the load began
        """
        tiers, request = self._tiers, self._request
        obstacle, since, dependencies = (
            obstacle_to(entry, lifetime, tiers.options.max_size),
            tick(),
            self._dependencies,
        )
        if dependencies is not None and not dependencies.is_storable:
            obstacle, since = obstacle or Unstored.INNER, self._began
        # Even with nothing to store, the verdict tells whether later callers may have the value.
        commit = self._fence.commit(None if obstacle else entry, announce=request.purpose is not READ)
        verdict = await tiers.delays.timed(commit)
        if verdict is OUTDATED or (verdict is not CURRENT and self._is_outdated_here(entry.tags)):
            verdict, since, obstacle = OUTDATED, self._began, obstacle or Unstored.INVALIDATED
        elif verdict is AWAY and not tiers.memory.is_on:
            since = self._began  # unconfirmed, it is only as good as a memory copy, and the user wants none
        if obstacle or verdict is AWAY:
            await self.note_unstored(obstacle or Unstored.AWAY)
        if not obstacle:
            self._remember(value, entry, verdict)
        return Found(FLIGHT, entry, value, since, is_stored=not obstacle)

    def _remember(self, value: Any, entry: Entry, verdict: Verdict) -> None:
        memory, request, now = self._tiers.memory, self._request, self._tiers.clock.now()
        request.policy.voids.on_stored()
        if request.policy.audit is not None:
            request.policy.audit.note_stored(entry)
        if request.purpose is not REFRESH:
            # Where the store has not confirmed what it was built on, each level would add a `memory_ttl`.
            until = self._dependencies.confirmed_until if self._dependencies and verdict is AWAY else math.inf
            memory.admit(request.key, entry, request.policy, value, self._began, now, until)
        elif verdict is not AWAY:
            # A read of the former entry may be on its way from the store. With no store there is none,
            # and a refresh that began after this one stands.
            voids_before = self._began if verdict is LOCAL else tick()
            memory.replace(request.key, entry, request.policy, value, self._began, now, voids_before)

    async def note_unstored(self, reason: Unstored) -> None:
        request = self._request
        request.policy.counters.count_unstored(reason.value)
        if reason is Unstored.INVALIDATED and self._dependencies is not None:
            tables = partial(self._dependencies.changed_tables, self._began)
            request.policy.voids.on_voided(request.policy.name, tables)
            self._dependencies.drop_copies()
        if request.purpose is not READ:
            await self._drop_former(reason)

    async def _drop_former(self, reason: Unstored) -> None:
        """If it is known to be outdated, or would never expire."""
        request, memory = self._request, self._tiers.memory
        if not (request.purpose is REFRESH or reason in _UNSTORABLE):
            return
        if self._fence.verdict is LOCAL:
            # Refresh A begins; refresh B begins and stores; A ends, void. B's value must stay.
            # If instead A stores and B's value cannot be, A's must go, and so must A if it still runs.
            if request.purpose is REFRESH and not memory.history.changed(request.key, (), self._began):
                memory.void_loads(request.key, self._began)
                memory.drop(request.key)
            elif (copy := memory.get(request.key)) is not None and copy.entry.id == self._former.entry_id:
                memory.drop(request.key)
            if request.purpose is REFRESH:
                memory.outdate_dependents(request.key)
        elif self._fence.has_committed:  # which has dropped it from the store
            memory.invalidate(request.key, 0, is_tag=False)
        else:
            await self._tiers.change([request.policy.invalidation(request.key)])

    def _is_outdated_here(self, tags: Tags) -> bool:
        """Stands in for the fence where the store cannot be asked."""
        tiers, key = self._tiers, self._request.key
        # We pass `takeover`; our successor reads a newer row and stores it; then our loader returns.
        newer = None if self._leader.is_leading else tiers.memory.get(key)
        if newer is not None and newer.entry.stored_at > self._started + tiers.clock.offset:
            return True
        return tiers.memory.history.changed(key, tags, self._began)


def obstacle_to(entry: Entry, lifetime: Lifetime, max_size: int) -> Unstored | None:
    if entry.payload is not None and len(entry.payload) > max_size:
        return Unstored.TOO_LARGE
    if entry.kept_until <= entry.stored_at:
        return Unstored.INVALIDATED if lifetime.fresh else Unstored.NO_LIFETIME
    return None
