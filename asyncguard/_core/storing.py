"""What becomes of a loader's value: the entry that is made of it, and what the memory tier keeps.

Single loads and the bundles of a batch follow these same rules.
"""

import math
from typing import Any

from asyncguard._core.context.dependencies import Dependencies
from asyncguard._core.entry import Entry, id_naming
from asyncguard._core.lifetimes import Lifetime, expiry_times
from asyncguard._core.request import REFRESH, Found, Request
from asyncguard._core.stats.records import Unstored
from asyncguard._core.store import AWAY, LOCAL, Lock, Verdict
from asyncguard._core.tags import Tags, key_tag, plain_tags
from asyncguard._core.tiers import Tiers
from asyncguard._tokens import tick

_PASSING = (Unstored.INVALIDATED, Unstored.AWAY, Unstored.OTHER_ID)  # the next load may well be stored


async def guard_late_tags(
    tiers: Tiers, request: Request, lock: Lock, dependencies: Dependencies | None, tags: Tags
) -> Tags:
    """Guard these, those that the loader has added, and the plain spellings of all. Gives all its own."""
    known, policy = request.tags, request.policy
    if dependencies is not None:
        tags = (*tags, *dependencies.added_tags)
        if dependencies.needs_sealing:
            await dependencies.seal()
    if late := tuple(tag for tag in dict.fromkeys((*tags, *plain_tags((*known, *tags)))) if tag not in known):
        policy.expects_late_tags = True
        tiers.odd_names.note(late)
        await lock.add_tags(late)
    return known + late


def settles_at(tiers: Tiers, key: str, tags: Tags, lock: Lock, started: float, now: float) -> float:
    """A invalidates, and commits its row a moment later; in between we read the old row. So what is
    loaded within `settle` of an invalidation lasts only until that time has passed.
    """
    history, started = tiers.memory.history, started + tiers.clock.offset
    if history.last_settles_at <= started and lock.tags_settle_at == math.inf:
        return lock.settles_at
    by_tags = min(lock.tags_settle_at, history.settles_at(tags, started))
    if by_tags < math.inf:
        by_tags = tiers.waves.end_of_next(by_tags, now)
    return min(by_tags, lock.settles_at, history.settles_at((key_tag(key),), started))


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


def keep_copy(
    tiers: Tiers,
    request: Request,
    entry: Entry,
    value: Any,
    verdict: Verdict,
    began: int,
    dependencies: Dependencies | None,
) -> None:
    memory, policy, now = tiers.memory, request.policy, tiers.clock.now()
    policy.voids.on_stored()
    if policy.audit is not None:
        policy.audit.note_stored(entry)
    if request.purpose is not REFRESH:
        # Where the store has not confirmed what it was built on, each level would add a `memory_ttl`.
        until = dependencies.confirmed_until if dependencies and verdict is AWAY else math.inf
        memory.admit_many(((request.key, entry, value),), policy, began, now, until, now - entry.stored_at)
    elif verdict is not AWAY:
        # A read of the former entry may be on its way from the store. With no store there is none,
        # and a refresh that began after this one stands.
        memory.replace(request.key, entry, policy, value, began, now, began if verdict is LOCAL else tick())


async def drop_former(
    tiers: Tiers, request: Request, lock: Lock, former: Found, began: int, reason: Unstored
) -> None:
    """A reload has stored nothing. The former value goes if it is outdated, or would never expire."""
    memory, key = tiers.memory, request.key
    if request.purpose is not REFRESH and reason in _PASSING:
        return
    if lock.verdict is LOCAL:
        # Refresh A begins; refresh B begins and stores; A ends, void. B's value must stay.
        # If instead A stores and B's value cannot be, A's must go, and so must A if it still runs.
        if request.purpose is REFRESH and not memory.history.changed(key, (), began):
            memory.void_loads(key, began)
            memory.drop(key)
        elif (copy := memory.get(key)) is not None and copy.entry.id == former.entry_id:
            memory.drop(key)
        if request.purpose is REFRESH:
            memory.outdate_dependents(key)
    elif lock.has_committed:  # which has dropped it from the store
        memory.invalidate(key_tag(key))
    else:
        await tiers.change([request.policy.invalidation(key)])
