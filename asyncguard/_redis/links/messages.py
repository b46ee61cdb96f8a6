"""What processes tell each other. It only makes them faster: no promise rests on a message."""

from collections.abc import Sequence
from typing import Annotated

import msgspec

from asyncguard._core.lifetimes import Clock
from asyncguard._core.memory.tier import Memory
from asyncguard._core.tags import DATA, filter_tag
from asyncguard._redis.client.pipeline import Pipeline
from asyncguard._redis.names import Names
from asyncguard._tokens import new_token

_NAMES_PER_MESSAGE = 500
# An addition to a filter does not settle, and only the token of a data tag says whether it does.
_UNSETTLED = (filter_tag(""), DATA)


class _Message(msgspec.Struct, array_like=True):
    sender: str
    keys: Sequence[str] = ()  # invalidated or refreshed
    tags: Sequence[str] = ()
    released: Sequence[str] = ()  # keys whose lock had waiters
    settle: float = 0  # the keys' and tags' tokens say so too, but a full server may evict them


class Question(msgspec.Struct):
    """From the command to every process. It is a map, which release 0.1 ignores as it does any junk."""

    id: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]
    topic: str
    names: Sequence[str] = ()


_MAPS = range(0x80, 0x90)  # their first byte
_unpack_question = msgspec.msgpack.Decoder(Question).decode
_pack = msgspec.msgpack.encode
_unpack = msgspec.msgpack.Decoder(_Message).decode


def question_in(data: bytes) -> Question | None:
    try:
        return _unpack_question(data) if data and data[0] in _MAPS else None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


class Channel:
    def __init__(self, names: Names, memory: Memory, clock: Clock) -> None:
        self._name = names.channel
        self._route = names.families
        self._memory = memory
        self._clock = clock
        self._sender = new_token()

    def announce(self, pipeline: Pipeline, *, keys: Sequence[str] = (), released: Sequence[str] = ()) -> None:
        """In one message with all else that the pipeline's turn announces."""
        if self not in pipeline.gathered:
            pipeline.gathered[self] = ([], [])
            pipeline.before_start(self._publish_gathered)
        all_keys, all_released = pipeline.gathered[self]
        all_keys += keys
        all_released += released

    def publish(
        self,
        pipeline: Pipeline,
        keys: Sequence[str],
        tags: Sequence[str],
        released: Sequence[str],
        settle: float,
    ) -> None:
        """Call it once the pipeline has the changes that it tells of."""
        most = _NAMES_PER_MESSAGE
        if (longest := max(len(keys), len(tags), len(released))) > most:
            for start in range(0, longest, most):
                part = slice(start, start + most)
                self.publish(pipeline, keys[part], tags[part], released[part], settle)
        elif longest:
            message = _pack(_Message(self._sender, keys, tags, released, settle))
            # Last, or a listener could drop its copy and read the old value again. On a cluster it
            # follows the change of the families on their connection.
            pipeline.send(self._route, b"PUBLISH", self._name, message, last=True)

    def hear(self, data: bytes) -> Sequence[str]:
        """Drop the copies that a message outdates, and give the keys whose waiters it wakes."""
        try:
            message = _unpack(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return ()
        if message.sender != self._sender:
            settles_at = self._clock.now() + message.settle if message.settle else 0
            for key in message.keys:
                self._memory.invalidate(key, settles_at, is_tag=False)
            for tag in message.tags:
                self._memory.invalidate(tag, 0 if tag.startswith(_UNSETTLED) else settles_at, is_tag=True)
            for key in message.released:
                self._memory.drop(key)
        return [*message.keys, *message.released]

    def _publish_gathered(self, pipeline: Pipeline) -> None:
        keys, released = pipeline.gathered.pop(self)  # what is announced later starts another
        self.publish(pipeline, keys, (), released, 0)
