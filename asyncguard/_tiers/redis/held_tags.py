"""The tokens of a load's tags: read or created, and kept alive for as long as its entry needs them."""

import math
from functools import cached_property

from asyncguard._tiers.redis import script
from asyncguard._tiers.redis.batch import Batch
from asyncguard._tiers.redis.names import Names


class HeldTags:
    """Read its properties once its batch is done."""

    def __init__(self, batch: Batch, keys: list[str], life_ms: int) -> None:
        self._calls = [batch.run_once(script.HOLD_TAG, key, life_ms) for key in keys]

    @cached_property
    def tokens(self) -> bytes | None:
        """None if Redis is away or full."""
        replies = [call.reply for call in self._calls]
        return b"".join([token for token, _ in replies]) if all(replies) else None

    @cached_property
    def settles_in(self) -> float:
        return min((call.reply[1] / 1000 for call in self._calls if call.reply[1] >= 0), default=math.inf)


def hold_tags(batch: Batch, names: Names, tags: tuple[str, ...], shard: int, life: float) -> HeldTags:
    # Rounded up to a power of two, so that the loads of a batch share one.
    identity = (tags, shard, life_ms := 1000 << int(life).bit_length())
    held: HeldTags | None = batch.gathered.get(identity)
    if held is None:
        held = batch.gathered[identity] = HeldTags(batch, names.tags(tags, shard), life_ms)
    return held
