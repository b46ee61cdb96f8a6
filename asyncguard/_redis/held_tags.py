"""The tokens of a load's tags: read or created, and kept alive for as long as its entry needs them."""

import math
from time import monotonic

from asyncguard._core.tags import Tags, is_broad
from asyncguard._redis import script
from asyncguard._redis.client.pipeline import Item, Pipeline
from asyncguard._redis.lookups import UNREAD
from asyncguard._redis.names import Names

# Fences and tags outlive the lock, so that a loader that blocks its event loop is still stored.
LOAD_ALLOWANCE = 240
_HOLD_EVERY = 15


class HeldTags:
    """Its fields are set once its pipeline is done."""

    __slots__ = ("_asked_at", "_holder", "_items", "_life_ms", "is_in_doubt", "settles_in", "tokens")

    def __init__(
        self, pipeline: Pipeline, tags: Tags, keys: list[str], life_ms: int, holder: "TagHolder"
    ) -> None:
        self.tokens: bytes | None = None  # None if Redis is away or full
        self.settles_in = math.inf
        self.is_in_doubt = False  # a token that was only read has changed, and nothing holds the new one
        self._asked_at, self._life_ms, self._holder = monotonic(), life_ms, holder
        self._items: list[tuple[str, str, Item | bytes]] = []
        for tag, key in zip(tags, keys, strict=True):
            token, until = holder.get((key, life_ms), (b"", 0))
            if self._asked_at < until:
                pipeline.reads[key] = UNREAD
                self._items.append((tag, key, token))
            else:
                hold = script.HOLD_PIN if tag[0] == "#" else script.HOLD_TAG
                self._items.append((tag, key, pipeline.run_once(hold, key, life_ms)))
        pipeline.then(self._on_replies)

    def _on_replies(self, pipeline: Pipeline) -> None:
        tokens = []
        for tag, key, item in self._items:
            if isinstance(item, bytes):
                if not pipeline.succeeded or pipeline.reads[key] is UNREAD:
                    return
                tokens.append(token := pipeline.reads[key] or b"")
                if token != item:
                    self.is_in_doubt = True
                    self._holder.pop((key, self._life_ms), None)
            elif not item.reply:
                return
            else:
                token, settle_ms = item.reply
                tokens.append(token)
                if settle_ms >= 0:
                    self.settles_in = min(self.settles_in, settle_ms / 1000)
                elif is_broad(tag):
                    self._holder[key, self._life_ms] = token, self._asked_at + _HOLD_EVERY
        self.tokens = b"".join(tokens)


class TagHolder(dict[tuple[str, int], tuple[bytes, float]]):
    """Every load has the same few broad tags. So a script holds one only now and then, for that much
    longer, and in between it is merely read. By key and life: the token, and until when that will do.
    """

    def __init__(self, names: Names) -> None:
        self._names = names

    def hold(self, pipeline: Pipeline, tags: Tags, shard: int, life: float = 0) -> HeldTags:
        # Rounded up to a power of two, so that the loads of a pipeline share one.
        life_ms = 1000 << int((life if life > LOAD_ALLOWANCE else LOAD_ALLOWANCE) + _HOLD_EVERY).bit_length()
        held: HeldTags | None = pipeline.gathered.get(identity := (tags, shard, life_ms))
        if held is None:
            keys = self._names.tags(tags, shard)
            held = pipeline.gathered[identity] = HeldTags(pipeline, tags, keys, life_ms, self)
        return held
