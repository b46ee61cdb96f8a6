"""The changes of one turn of the event loop. Each is confirmed by Redis, or what it lacks is queued."""

from collections.abc import Sequence

from msgspec import Struct, field

from asyncguard._core.store import Change
from asyncguard._redis.client.pipeline import Item, Pipeline
from asyncguard._redis.links.ledger import Owed
from asyncguard._redis.links.link import Link
from asyncguard._redis.links.replay import failed_keys, owed_after


async def deliver(link: Link, changes: Sequence[Change]) -> bool:
    pipeline = link.pipeline()
    if pipeline.succeeded is False:
        link.tier.ledger.queue(changes)
    else:
        if (delivery := pipeline.gathered.get(_Delivery)) is None:
            delivery = pipeline.gathered[_Delivery] = _Delivery(link)
            pipeline.before_start(delivery.write)
            # A callback, so that the outcome is recorded even if the callers are cancelled.
            pipeline.then(delivery.record)
        delivery.changes.extend(changes)
        if await pipeline.wait() and not (delivery.owed and any(map(delivery.owed.get, changes))):
            return True
    link.tier.check_credentials()
    return False


class _Delivery(Struct):
    _link: Link
    changes: list[Change] = field(default_factory=list)
    owed: dict[Change, Owed] = field(default_factory=dict)
    _calls: Sequence[Item] = ()

    def write(self, pipeline: Pipeline) -> None:
        self._calls = self._link.tier.write_changes(pipeline, self.changes)

    def record(self, pipeline: Pipeline) -> None:
        tier = self._link.tier
        if not pipeline.succeeded:
            tier.ledger.queue(self.changes)
        else:
            if failed := failed_keys(self._calls):
                self.owed = {each: owed for each in self.changes if (owed := owed_after(tier, each, failed))}
                tier.ledger.owe(self.owed)
            tier.on_delivered(self.changes)
        if self.owed or not pipeline.succeeded:
            self._link.on_undelivered(pipeline.refusal)
