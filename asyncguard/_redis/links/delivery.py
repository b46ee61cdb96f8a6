"""The changes of one turn of the event loop. Each is confirmed by Redis, or what it lacks is queued."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any

from msgspec import Struct, field

from asyncguard._core.store import Change
from asyncguard._redis import script
from asyncguard._redis.client.pipeline import Item, Pipeline
from asyncguard._redis.client.wire import Command
from asyncguard._redis.links.changes import failed_keys, owed_after, write_changes
from asyncguard._redis.links.ledger import Owed
from asyncguard._redis.links.link import Link
from asyncguard._redis.links.messages import new_number
from asyncguard._tokens import new_token


def deliver(link: Link, changes: Sequence[Change]) -> Awaitable[bool]:
    """True once Redis has them, False if they are queued."""
    is_one_key = len(changes) == 1 and changes[0].kind == "key"
    if is_one_key and link.is_quiet and not link.tier.address.sharding.is_hidden:
        delivered = link.loop.create_future()
        _LoneDelivery(link, changes[0], delivered).send()
        return delivered
    return _deliver_together(link, changes)


class _LoneDelivery(Struct):
    """At once, in one script, and with no pipeline, whose cost would be a third of the call's."""

    _link: Link
    _change: Change
    _delivered: "asyncio.Future[bool]"
    _command: Command | None = None

    def send(self) -> None:
        link, change, number = self._link, self._change, new_number()
        tier, names, lua = link.tier, link.tier.names, script.INVALIDATE_ALONE
        families = [names.families + family for family in change.families()]
        keys = *names.entry_lock_fence(change.name), *families, names.sum
        args = b"EVAL", lua.source, len(keys), *keys, tier.settle_ms, new_token(), number
        message = tier.channel.message_of(change.name, tier.settle_ms / 1000, number)
        self._command = Command(args, self._on_reply, sha=lua.sha)
        link.send_alone(self._command, Command((b"PUBLISH", names.channel, message), link.check_reply))
        tier.ledger.confirm((change,))  # while Redis works. If it fails, it is sent again in any case

    def _on_reply(self, reply: Any) -> None:
        link, command, self._command = self._link, self._command, None
        if reply != 1:
            link.tier.ledger.queue((self._change,))
            link.check_reply(reply)
            link.on_undelivered(reply if isinstance(reply, Exception) else None)
        elif command is not None and command.sha is None:
            # Redis had lost the script, so it ran after its message. A listener may have read in between.
            self.send()
            return
        else:
            link.tier.on_delivered((self._change,))
        if not self._delivered.done():
            self._delivered.set_result(reply == 1)


async def _deliver_together(link: Link, changes: Sequence[Change]) -> bool:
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
    link.tier.status.check_credentials()
    return False


class _Delivery(Struct):
    _link: Link
    changes: list[Change] = field(default_factory=list)
    owed: dict[Change, Owed] = field(default_factory=dict)
    _calls: Sequence[Item] = ()

    def write(self, pipeline: Pipeline) -> None:
        self._calls = write_changes(self._link.tier, pipeline, self.changes)

    def record(self, pipeline: Pipeline) -> None:
        tier = self._link.tier
        if not pipeline.succeeded:
            tier.ledger.queue(self.changes)
        else:
            if failed := failed_keys(self._calls):
                self.owed = {each: owed for each in self.changes if (owed := owed_after(tier, each, failed))}
                tier.ledger.owe(self.owed)
            tier.ledger.confirm(self.changes)
            tier.on_delivered(self.changes)
        if self.owed or not pipeline.succeeded:
            self._link.on_undelivered(pipeline.refusal)
