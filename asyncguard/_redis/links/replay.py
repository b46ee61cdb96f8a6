"""Sends again what the ledger owes, and no more.

A change writes its keys in stages (see `Names.stages`), and readers rely on their order. So the keys that
failed are tried alone, and once they have succeeded the later stages are written again.
"""

from collections.abc import Mapping, Sequence

from asyncguard._core.store import Change
from asyncguard._redis.client.connections import Connections
from asyncguard._redis.client.pipeline import Item, Pipeline
from asyncguard._redis.links.ledger import Owed
from asyncguard._redis.links.tier import RedisTier


async def replay(tier: RedisTier, connections: Connections) -> Exception | None:
    """Gives the reason if a server did not take all that it was sent."""
    refusal = None
    for is_retry in (True, False):
        due = {
            change: owed
            for change, owed in tier.ledger.snapshot().items()
            if bool(owed.failed) is is_retry
            and (not is_retry or any(map(connections.takes_writes, owed.failed_slots)))
        }
        if due:
            refusal = await _send(tier, connections, due, is_retry) or refusal
    return refusal


async def _send(
    tier: RedisTier, connections: Connections, due: Mapping[Change, Owed], is_retry: bool
) -> Exception | None:
    pipeline, names = Pipeline(connections.loop), tier.names
    keys = {
        change: owed.failed or (names.keys_of(change) if owed.rest is None else owed.rest)
        for change, owed in due.items()
    }
    calls = tier.write_changes(pipeline, list(due), set().union(*keys.values()), announce=not is_retry)
    connections.submit(pipeline)
    if not await pipeline.wait():
        return connections.failure or pipeline.refusal or ConnectionError("the connection was closed")
    failed = failed_keys(calls)
    left: dict[Change, Owed | None] = {}
    for change, owed in due.items():
        if is_retry:
            if (still := owed.failed & failed) != owed.failed:
                left[change] = Owed(still, owed.rest)
        else:
            left[change] = owed_after(tier, change, failed & keys[change])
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
