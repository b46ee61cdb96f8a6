"""What processes tell each other. It only makes them faster: no promise rests on a message."""

from collections.abc import Callable, Collection, Sequence
from typing import Annotated, NamedTuple

import msgspec

from asyncguard._core.lifetimes import Clock
from asyncguard._core.memory.tier import Memory
from asyncguard._core.tags import DATA, filter_tag, key_tag
from asyncguard._redis import script
from asyncguard._redis.client.pipeline import Item, Pipeline
from asyncguard._redis.names import Names
from asyncguard._tokens import new_token, random_share

_NAMES_PER_MESSAGE = 500
_MOST_FAMILIES = 1000  # in one command
# An addition to a filter does not settle, and only the token of a data tag says whether it does.
_UNSETTLED = (filter_tag(""), DATA)


class _Message(msgspec.Struct, array_like=True):
    sender: str
    keys: Sequence[str] = ()  # invalidated or refreshed
    tags: Sequence[str] = ()
    released: Sequence[str] = ()  # keys whose lock had waiters
    settle: float = 0  # the keys' and tags' tokens say so too, but a full server may evict them
    number: int = 0  # that its sender has added to the sum (see heartbeat.py)


class _Gathered(NamedTuple):
    keys: list[str]
    released: list[str]
    families: set[str]
    calls: list[Item]


class Question(msgspec.Struct):
    """From the command to every process. Unlike a message, it is a map."""

    id: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]
    topic: str
    names: Sequence[str] = ()


_MAPS = range(0x80, 0x90)  # their first byte
_unpack_question = msgspec.msgpack.Decoder(Question).decode
_pack = msgspec.msgpack.encode
_unpack = msgspec.msgpack.Decoder(_Message).decode


def new_number() -> int:
    """Of either sign, so that the sum seldom leaves its range."""
    return int((random_share() - 0.5) * 2**42)


def question_in(data: bytes) -> Question | None:
    try:
        return _unpack_question(data) if data and data[0] in _MAPS else None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


class Channel:
    def __init__(self, names: Names, memory: Memory, clock: Clock) -> None:
        self._names = names
        self._memory = memory
        self._clock = clock
        self._sender = new_token()

    def announce(
        self,
        pipeline: Pipeline,
        *,
        keys: Sequence[str] = (),
        released: Sequence[str] = (),
        families: Sequence[str] = (),
    ) -> list[Item]:
        """In one message with all else that the pipeline's turn announces.

        Gives the calls that change the families. They are there once the pipeline has started.
        """
        if self not in pipeline.gathered:
            pipeline.gathered[self] = _Gathered([], [], set(), [])
            pipeline.before_start(self._publish_gathered)
        gathered: _Gathered = pipeline.gathered[self]
        gathered.keys.extend(keys)
        gathered.released.extend(released)
        gathered.families.update(families)
        return gathered.calls

    def publish(
        self,
        pipeline: Pipeline,
        families: Collection[str],
        keys: Sequence[str] = (),
        tags: Sequence[str] = (),
        released: Sequence[str] = (),
        settle: float = 0,
    ) -> list[Item]:
        """Change the families, and then tell of the rest. Gives the calls that change the families.

        Both follow all else in the pipeline, on one connection. `Dependencies` reads in the other order, and
        a listener that heard too early could drop its copy and read the old value again.
        """
        names, calls, untold = self._names, [], 0
        family_keys = [names.families + family for family in families]
        for start in range(0, len(family_keys), _MOST_FAMILIES):
            some, number = [names.sum, *family_keys[start : start + _MOST_FAMILIES]], new_number()
            command = b"EVAL", script.CHANGE_FAMILIES.source, len(some), *some, number
            calls.append(pipeline.send(names.families, *command, last=True))
            untold += number
        longest = max(len(keys), len(tags), len(released))
        for start in range(0, longest, _NAMES_PER_MESSAGE):
            part = slice(start, start + _NAMES_PER_MESSAGE)
            # Each has a share of the number, so that the loss of any one shows.
            number = new_number() if untold and part.stop < longest else untold
            untold -= number
            message = _pack(_Message(self._sender, keys[part], tags[part], released[part], settle, number))
            pipeline.send(names.families, b"PUBLISH", names.channel, message, last=True)
        return calls

    def message_of(self, key: str, settle: float, number: int) -> bytes:
        return _pack(_Message(self._sender, (key,), (), (), settle, number))

    def hear(self, data: bytes, count: Callable[[int], None]) -> Sequence[str]:
        """Drop the copies that a message outdates, and give the keys whose waiters it wakes."""
        try:
            message = _unpack(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return ()
        if message.sender != self._sender:
            settles_at = self._clock.now() + message.settle if message.settle else 0
            for key in message.keys:
                self._memory.invalidate(key_tag(key), settles_at)
            for tag in message.tags:
                self._memory.invalidate(tag, 0 if tag.startswith(_UNSETTLED) else settles_at)
            for key in message.released:
                self._memory.drop(key)
        if message.number:
            count(message.number)
        return [*message.keys, *message.released]

    def _publish_gathered(self, pipeline: Pipeline) -> None:
        keys, released, families, calls = pipeline.gathered.pop(self)  # what comes later starts another
        calls += self.publish(pipeline, families, keys, released=released)
