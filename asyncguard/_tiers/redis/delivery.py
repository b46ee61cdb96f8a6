"""The changes of one turn of the event loop, which Redis confirms together or which are all queued."""

from asyncguard._tiers.redis.batch import Batch, Request
from asyncguard._tiers.redis.ledger import Change
from asyncguard._tiers.redis.link import Link


class Delivery:
    def __init__(self, link: Link, batch: Batch) -> None:
        self.changes: list[Change] = []
        self.is_confirmed = False
        self._link = link
        self._calls: list[Request] = []
        batch.before_start(self._write)
        # A callback, so that the outcome is recorded even if the callers are cancelled.
        batch.then(self._record)

    def _write(self, batch: Batch) -> None:
        self._calls = self._link.tier.write_changes(batch, self.changes)

    def _record(self, batch: Batch) -> None:
        tier = self._link.tier
        self.is_confirmed = bool(batch.succeeded) and all(call.reply is not None for call in self._calls)
        if self.is_confirmed:
            tier.on_delivered(self.changes)
        else:
            tier.ledger.queue(self.changes)
            self._link.reconnect(f"an invalidation failed: {batch.refusal}")
