"""Writes changes to Redis, and sends again what the ledger owes of them, and no more.

A change writes its keys in stages (see `Names.stages`), and readers rely on their order. So the keys that
failed are tried alone, and once they have succeeded the later stages are written again.
"""

from collections.abc import Container, Mapping, Sequence

from asyncguard._core.lifetimes import milliseconds
from asyncguard._core.store import Change
from asyncguard._core.tags import is_data, is_family, is_users
from asyncguard._redis import script
from asyncguard._redis.client.cluster import Cluster
from asyncguard._redis.client.pipeline import Item, Pipeline
from asyncguard._redis.links.ledger import Owed
from asyncguard._redis.links.tier import RedisTier

_MOST_LOGGED = 500  # in one item of the script


def write_changes(
    tier: RedisTier,
    pipeline: Pipeline,
    changes: Sequence[Change],
    only: Container[str] | None = None,
    *,
    announce: bool = True,
) -> list[Item]:
    """`only` picks among the keys of `Names.stages`."""
    names, settle_ms = tier.names, tier.settle_ms
    calls, keys = [], []
    tags: dict[str, None] = {}
    for change in changes:
        if change.kind == "key":
            keys.append(change.name)
            to = names.entry_lock_fence(change.name)
            if only is None or to[0] in only:
                calls.append(pipeline.run(script.INVALIDATE_KEY, to, (settle_ms,)))
        else:
            tags[change.tag] = None
            calls += _write_wide(tier, pipeline, change, only)
    if only is None or names.data_log in only:
        data = sorted(filter(is_data, tags))
        for start in range(0, len(data), _MOST_LOGGED):
            calls.append(
                pipeline.run(
                    script.LOG_DATA, (names.data_log,), (" ".join(data[start : start + _MOST_LOGGED]),)
                )
            )
    families = set()
    if only is None or names.families in only:
        families = {family for change in changes for family in change.families()}
    if not announce:
        return calls + tier.channel.publish(pipeline, families)
    return calls + tier.channel.publish(pipeline, families, keys, list(tags), settle=settle_ms / 1000)


def _write_wide(
    tier: RedisTier, pipeline: Pipeline, change: Change, only: Container[str] | None
) -> list[Item]:
    """The change of a tag or a filter."""
    (kind, name, _, digests, settle), names, calls = change, tier.names, []

    def run(what: script.Script, to: Sequence[str], *args: object) -> None:
        if only is None or to[0] in only:
            calls.append(
                pipeline.run(what, to, args) if len(to) > 1 else pipeline.run_once(what, to[0], *args)
            )

    if kind == "tag":
        settle_ms = tier.settle_ms if settle is None else milliseconds(settle)
        if is_users(name):
            run(script.LOG_TAG, [names.tag_log], name)
        for shard in () if is_family(name) else names.all_shards(name):
            run(script.INVALIDATE_TAG, [shard], settle_ms)
    elif kind == "members":
        run(script.ADD_MEMBERS, names.filter(name)[:3], digests)
    else:
        # Without its builder's lock, a build that lacks the lost additions cannot finish.
        for key in names.filter(name)[::2]:
            run(script.DELETE, [key])
    return calls


async def replay(tier: RedisTier, cluster: Cluster) -> Exception | None:
    """Gives the reason if a server did not take all that it was sent."""
    refusal = None
    for is_retry in (True, False):
        due = {
            change: owed
            for change, owed in tier.ledger.snapshot().items()
            if bool(owed.failed) is is_retry
            and (not is_retry or any(map(cluster.takes_writes, owed.failed_slots)))
        }
        if due:
            refusal = await _send(tier, cluster, due, is_retry) or refusal
    return refusal


async def _send(
    tier: RedisTier, cluster: Cluster, due: Mapping[Change, Owed], is_retry: bool
) -> Exception | None:
    pipeline, names = Pipeline(cluster.loop), tier.names
    keys = {
        change: owed.failed or (names.keys_of(change) if owed.rest is None else owed.rest)
        for change, owed in due.items()
    }
    calls = write_changes(tier, pipeline, list(due), set().union(*keys.values()), announce=not is_retry)
    cluster.submit(pipeline)
    if not await pipeline.wait():
        return cluster.failure or pipeline.refusal or ConnectionError("the connection was closed")
    failed = failed_keys(calls)
    left: dict[Change, Owed | None] = {}
    for change, owed in due.items():
        if is_retry:
            if (still := owed.failed & failed) != owed.failed:
                left[change] = Owed(still, owed.rest)
        else:
            left[change] = owed_after(tier, change, failed & keys[change])
    tier.ledger.confirm(left)
    tier.on_delivered(list(left))
    tier.ledger.settle(due, left)
    return (pipeline.refusal or ConnectionError("an invalidation was refused")) if failed else None


def failed_keys(calls: Sequence[Item]) -> frozenset[str]:
    return frozenset([call.keys[0] for call in calls if call.reply is None])


def owed_after(tier: RedisTier, change: Change, failed: frozenset[str]) -> Owed | None:
    """What is left of a change once it has been written, if these keys were not."""
    stages = tier.names.stages(change) if failed else []
    for at, stage in enumerate(stages):
        if not failed.isdisjoint(stage):
            later = frozenset(key for keys in stages[at + 1 :] for key in keys)
            return Owed(failed & later.union(stage), later)
    return None
