"""The tokens of a load's tags: read or created, and kept alive for as long as its entry needs them.

Every load has the same few broad tags. So a script holds those only now and then, for that much longer, and
in between they are merely read.
"""

import math
from itertools import takewhile
from time import monotonic
from typing import NamedTuple, Protocol, TypeAlias

from msgspec import Struct

from asyncguard._bounded import BoundedDict
from asyncguard._core.tags import Tags, is_broad
from asyncguard._redis import script
from asyncguard._redis.client.pipeline import UNREAD, Item, Pipeline
from asyncguard._redis.names import MOST_TAG_LISTS, Names

# Fences and tags outlive the lock, so that a loader that blocks its event loop is still stored.
LOAD_ALLOWANCE = 240
_HOLD_EVERY = 15

_Holding: TypeAlias = tuple[Tags, int, int]  # the tags, their shard, and the milliseconds that they last


class Tokens(NamedTuple):
    joined: bytes
    settles_in: float = math.inf
    is_in_doubt: bool = False  # a token that was only read has changed, and nothing holds the new one


class HeldTags(Protocol):
    def tokens(self, pipeline: Pipeline) -> Tokens | None:
        """Once the pipeline is done. None if Redis is away or full."""


class TagHolder:
    def __init__(self, names: Names) -> None:
        self._names = names
        self._lately = BoundedDict[_Holding, _HeldLately](MOST_TAG_LISTS)

    def hold(self, pipeline: Pipeline, tags: Tags, shard: int, life: float = 0) -> HeldTags:
        # Rounded up to a power of two, so that loads share one.
        life_ms = 1000 << int((life if life > LOAD_ALLOWANCE else LOAD_ALLOWANCE) + _HOLD_EVERY).bit_length()
        lately = self._lately.get((tags, shard, life_ms))
        if lately is not None and monotonic() < lately.until:
            pipeline.reads |= lately.unread
            return lately
        return self._hold_by_script(pipeline, (tags, shard, life_ms), life)

    def _hold_by_script(self, pipeline: Pipeline, holding: _Holding, life: float) -> HeldTags:
        tags, shard, life_ms = holding
        broad = tuple(takewhile(is_broad, tags))
        first, rest = None, tags
        if 0 < len(broad) < len(tags):
            first, rest = self.hold(pipeline, broad, shard, life), tags[len(broad) :]
        names = self._names.tags(rest, shard)
        items = [
            pipeline.run_once(script.HOLD_PIN if tag[0] == "#" else script.HOLD_TAG, name, life_ms)
            for tag, name in zip(rest, names, strict=True)
        ]
        held = _HeldNow(first, items)
        if broad and first is None and holding not in pipeline.gathered:
            pipeline.gathered[holding], until = held, monotonic() + _HOLD_EVERY

            def remember(pipeline: Pipeline) -> None:
                if (tokens := held.tokens(pipeline)) is not None and tokens.settles_in == math.inf:
                    values = {name: item.reply[0] for name, item in zip(names, items, strict=True)}
                    self._lately.put(
                        holding, _HeldLately(values, dict.fromkeys(names, UNREAD), tokens, until)
                    )

            pipeline.then(remember)
        return held


class _HeldLately(Struct):
    """Broad tags, which a read should find unchanged."""

    values: dict[str, bytes]  # by name, like the next
    unread: dict[str, bytes | None]
    former: Tokens
    until: float

    def tokens(self, pipeline: Pipeline) -> Tokens | None:
        if not pipeline.succeeded:
            return None
        if self.values.items() <= pipeline.reads.items():
            return self.former
        values = [pipeline.reads[name] for name in self.values]
        if any(value is UNREAD for value in values):
            return None
        self.until = 0
        return Tokens(b"".join(filter(None, values)), is_in_doubt=True)


class _HeldNow(Struct):
    first: HeldTags | None  # the broad tags, if there are others too
    items: list[Item]

    def tokens(self, pipeline: Pipeline) -> Tokens | None:
        first = Tokens(b"") if self.first is None else self.first.tokens(pipeline)
        if first is None or not pipeline.succeeded:
            return None
        joined, settles_in, is_in_doubt = first
        for item in self.items:
            if not item.reply:
                return None
            token, settle_ms = item.reply
            joined += token
            if settle_ms >= 0:
                settles_in = min(settles_in, settle_ms / 1000)
        return Tokens(joined, settles_in, is_in_doubt)
