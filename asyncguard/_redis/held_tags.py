"""The tokens of a load's tags: read or created, and kept alive for as long as its entry needs them."""

import math
from time import monotonic

from msgspec import Struct

from asyncguard._core.tags import Tags, is_broad
from asyncguard._redis import script
from asyncguard._redis.client.pipeline import UNREAD, Item, Pipeline
from asyncguard._redis.names import Names

# Fences and tags outlive the lock, so that a loader that blocks its event loop is still stored.
LOAD_ALLOWANCE = 240
_HOLD_EVERY = 15
_NOT_HELD = (b"", 0)


class TagHolder(dict[tuple[str, int], tuple[bytes, float]]):
    """Every load has the same few broad tags. So a script holds one only now and then, for that much
    longer, and in between it is merely read. By name and life: the token, and until when that will do.
    """

    def __init__(self, names: Names) -> None:
        self._names = names

    def hold(self, pipeline: Pipeline, tags: Tags, shard: int, life: float = 0) -> "HeldTags":
        # Rounded up to a power of two, so that the loads of a pipeline share one.
        life_ms = 1000 << int((life if life > LOAD_ALLOWANCE else LOAD_ALLOWANCE) + _HOLD_EVERY).bit_length()
        held: HeldTags | None = pipeline.gathered.get(identity := (tags, shard, life_ms))
        if held is not None:
            return held
        held = pipeline.gathered[identity] = HeldTags(self, tags, self._names.tags(tags, shard), life_ms, [])
        now = held.asked_at = monotonic()
        for name in held.names:
            token, until = self.get((name, life_ms), _NOT_HELD)
            if now < until:
                pipeline.reads[name] = UNREAD
                held.answers.append(token)
            else:
                hold = script.HOLD_PIN if tags[len(held.answers)][0] == "#" else script.HOLD_TAG
                held.answers.append(pipeline.run_once(hold, name, life_ms))
        pipeline.then(held.on_replies)
        return held


class HeldTags(Struct, eq=False):
    """The last three fields are set once its pipeline is done."""

    holder: TagHolder
    tags: Tags
    names: list[str]
    life_ms: int
    answers: list[Item | bytes]  # for each tag, its script's; or the token that a read should find
    asked_at: float = 0
    tokens: bytes | None = None  # None if Redis is away or full
    settles_in: float = math.inf
    is_in_doubt: bool = False  # a token that was only read has changed, and nothing holds the new one

    def on_replies(self, pipeline: Pipeline) -> None:
        if not pipeline.succeeded:
            return
        tokens = b""
        for at, answer in enumerate(self.answers):
            if type(answer) is bytes and pipeline.reads[self.names[at]] == answer:
                tokens += answer
            elif (token := self._token(at, answer, pipeline)) is not None:
                tokens += token
            else:
                return
        self.tokens = tokens

    def _token(self, at: int, answer: Item | bytes, pipeline: Pipeline) -> bytes | None:
        name = self.names[at]
        if isinstance(answer, bytes):
            if pipeline.reads[name] is UNREAD:
                return None
            self.is_in_doubt = True
            self.holder.pop((name, self.life_ms), None)
            return pipeline.reads[name] or b""
        if not answer.reply:
            return None
        token: bytes = answer.reply[0]
        if (settle_ms := answer.reply[1]) >= 0:
            self.settles_in = min(self.settles_in, settle_ms / 1000)
        elif is_broad(self.tags[at]):
            self.holder[name, self.life_ms] = token, self.asked_at + _HOLD_EVERY
        return token
