"""Reading entries: one MGET for those of a pipeline and their tags, and a second trip only if needed."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, Protocol, TypeAlias

from msgspec import Struct, field

from asyncguard._core.entry import ID_BYTES, Entry, unpacked
from asyncguard._core.store import REJECTED, Member, Piece, Reply, Unknown
from asyncguard._core.tags import Tags
from asyncguard._redis.client.pipeline import UNREAD, Pipeline
from asyncguard._redis.names import Names
from asyncguard._tokens import TOKEN_LENGTH, tick

# A piece of a long list stays in the processor's cache, and holds up neither Redis nor the event loop.
_SMALLEST_PIECE, _LARGEST_PIECE = 500, 2000
_PIECES_AHEAD = 4
_MOST_KNOWN_TAGS = 25_000  # in each of two generations

# Once its pipeline is done, gives for each member 0 if it is certainly absent.
Probe: TypeAlias = Callable[[], Sequence[int]]
# The name of an entry in Redis, the tags that it must carry, and their names.
Wanted: TypeAlias = tuple[str, Tags, list[str]]


class Bitmap(Protocol):
    def probe(self, pipeline: Pipeline, digests: list[bytes]) -> Probe: ...

    @property
    def is_rejecting(self) -> bool:
        """It turned an id away when it was last asked."""


class KnownTags:
    """The names of the tags that an entry had when it was last read, where its reader could not know them.

    The next read asks for those too, and so needs no second trip. It is only a guess, shared by threads.
    """

    def __init__(self) -> None:
        self.new: dict[str, list[str]] = {}
        self._old: dict[str, list[str]] = {}
        self._count = 0

    def of(self, name: str) -> Sequence[str]:
        return self.new.get(name) or self._old.get(name, ())

    def note(self, name: str, tag_names: list[str]) -> None:
        if self.new.get(name) != tag_names:
            if self._count > _MOST_KNOWN_TAGS:
                self.new, self._old, self._count = {}, self.new, 0
            self.new[name] = tag_names
            self._count += len(tag_names)


class Shared(Protocol):
    """What the links of one cache share."""

    names: Names
    known_tags: KnownTags

    @property
    def filters(self) -> Mapping[str, Bitmap]: ...


class Link(Protocol):
    loop: asyncio.AbstractEventLoop

    @property
    def tier(self) -> Shared: ...

    def pipeline(self) -> Pipeline: ...


def ask_for(tier: Shared, pipeline: Pipeline, key: str, tags: Tags) -> Wanted:
    """Have the pipeline read an entry and its tags."""
    names, reads = tier.names, pipeline.reads
    name = names.prefix + key
    tag_names = names.tags(tags, 0 if names.shards == 1 else names.shard(name))
    reads[name] = UNREAD
    for each in tag_names:
        reads[each] = UNREAD
    if tier.known_tags.new:
        reads.update(zip(tier.known_tags.of(name), repeat(UNREAD)))
    return name, tags, tag_names


class Lookups(Struct, eq=False):
    """Makes a `Reply` of what one pipeline has read for each key.

    A filter is asked in the second trip, about the misses alone: on a cluster its one key would otherwise
    serve every read. While it is turning ids away, it is asked in the first.
    """

    _link: Link
    _pipeline: Pipeline
    _wanted: list[Wanted] = field(default_factory=list)
    _callers: "list[tuple[asyncio.Future[Any], int | slice]]" = field(default_factory=list)
    _replies: list[Reply] = field(default_factory=list)
    # For each filter that has yet to be asked, the digests by the index of their key.
    _members: dict[str, dict[int, bytes]] = field(default_factory=dict)
    _probes: list[tuple[Iterable[int], Probe]] = field(default_factory=list)
    _unchecked: list[tuple[int, Entry, list[str]]] = field(default_factory=list)  # with all its tags' names

    @classmethod
    def of(cls, link: Link, pipeline: Pipeline) -> "Lookups":
        """Those of a pipeline that has not left yet."""
        lookups: Lookups | None = pipeline.gathered.get(cls)
        if lookups is None:
            lookups = pipeline.gathered[cls] = cls(link, pipeline)
            pipeline.then(lookups.on_values)
        return lookups

    @classmethod
    def answer_from(
        cls, link: Link, pipeline: Pipeline, wanted: Wanted, future: "asyncio.Future[Reply]"
    ) -> None:
        """For one key that a pipeline has read already."""
        pipeline.then(cls(link, pipeline, [wanted], [(future, 0)]).on_values)

    def one(self, key: str, tags: Tags, member: Member | None) -> "asyncio.Future[Reply]":
        future: asyncio.Future[Reply] = self._link.loop.create_future()
        tier, wanted = self._link.tier, self._wanted
        self._callers.append((future, index := len(wanted)))
        if index and (last := wanted[-1])[1] is tags and tier.names.shards == 1 and not tier.known_tags.new:
            self._pipeline.reads[name := tier.names.prefix + key] = UNREAD  # Its tags are asked for already.
            wanted.append((name, tags, last[2]))
        else:
            wanted.append(ask_for(tier, self._pipeline, key, tags))
        if member is not None:
            if not self._members:
                self._pipeline.before_start(self._ask_rejecting_filters)
            self._members.setdefault(member[0], {})[index] = member[1]
        return future

    def many(self, keys: list[str], tags: list[Tags]) -> "asyncio.Future[list[Reply]]":
        future: asyncio.Future[list[Reply]] = self._link.loop.create_future()
        tier, pipeline, start = self._link.tier, self._pipeline, len(self._wanted)
        if tier.names.shards == 1 and not tier.known_tags.new and tags.count(tags[0]) == len(tags):
            _, shared, tag_names = ask_for(tier, pipeline, keys[0], tags[0])
            names = list(map(tier.names.prefix.__add__, keys))
            pipeline.reads.update(zip(names, repeat(UNREAD)))
            self._wanted += zip(names, repeat(shared), repeat(tag_names))
        else:
            self._wanted += map(ask_for, repeat(tier), repeat(pipeline), keys, tags)
        self._callers.append((future, slice(start, len(self._wanted))))
        return future

    def on_values(self, pipeline: Pipeline) -> None:
        if not pipeline.succeeded:
            self._replies = [Unknown()] * len(self._wanted)
            return self._answer()
        values, replies, last_names, tokens = pipeline.reads, self._replies, None, None
        for name, tags, tag_names in self._wanted:
            if (stored := values[name]) is None:
                replies.append(None)
                continue
            if tag_names is not last_names:
                last_names, tokens = tag_names, tokens_in(values, tag_names)
            if (entry := unpacked(stored)) is None:
                replies.append(stored[ID_BYTES])
            elif entry.tokens == tokens and entry.tags == tags:
                replies.append(entry)
            else:
                replies.append(self._check_own_tags(len(replies), entry))
        if pipeline.refusal is not None:
            self._note_unread()
        if not ((self._members or self._unchecked) and self._follow_up()):
            self._answer()

    def _check_own_tags(self, index: int, entry: Entry) -> Reply:
        """For an entry that is invalid, or has tags or a shard of them that its reader did not name."""
        tier, values, (name, tags, named) = self._link.tier, self._pipeline.reads, self._wanted[index]
        tag_names = tier.names.tags(entry.tags, tier.names.shard_of(name, entry.shard))
        if tag_names == named or not set(entry.tags).issuperset(tags):
            return entry.id.encode()
        tier.known_tags.note(name, tag_names)
        if all(map(values.__contains__, tag_names)):
            return _checked(entry, values, tag_names)
        self._unchecked.append((index, entry, tag_names))
        return entry

    def _note_unread(self) -> None:
        values = self._pipeline.reads
        for index, (name, _, tag_names) in enumerate(self._wanted):
            if any(values[each] is UNREAD for each in (name, *tag_names)):
                self._replies[index] = Unknown((values[name] or b"")[ID_BYTES])

    def _ask_rejecting_filters(self, pipeline: Pipeline) -> None:
        for name in [name for name in self._members if self._link.tier.filters[name].is_rejecting]:
            self._probe(pipeline, name, self._members.pop(name))

    def _probe(self, pipeline: Pipeline, name: str, members: dict[int, bytes]) -> None:
        self._probes.append((members, self._link.tier.filters[name].probe(pipeline, list(members.values()))))

    def _follow_up(self) -> bool:
        """Read the tags that only the entries knew of, and ask the filters about the misses, if any."""
        replies, known = self._replies, self._pipeline.reads
        missed = [
            (name, misses)
            for name, members in self._members.items()
            if (misses := {at: member for at, member in members.items() if type(replies[at]) is not Entry})
        ]
        if not missed and not self._unchecked:
            return False
        pipeline = self._link.pipeline()
        for name, misses in missed:
            self._probe(pipeline, name, misses)
        for _, _, tag_names in self._unchecked:
            pipeline.reads.update({name: UNREAD for name in tag_names if name not in known})
        pipeline.then(self._on_follow_up)
        return True

    def _on_follow_up(self, pipeline: Pipeline) -> None:
        values = pipeline.reads | self._pipeline.reads if self._unchecked else {}
        for index, entry, tag_names in self._unchecked:
            self._replies[index] = _checked(entry, values, tag_names)
        self._answer()

    def _answer(self) -> None:
        replies = self._replies
        while self._probes:  # one that raises is not asked again
            indexes, probe = self._probes.pop()
            for index, may_exist in zip(indexes, probe(), strict=True):
                if not may_exist and type(replies[index]) is not Entry:
                    replies[index] = REJECTED
        self._pipeline.wake(self._callers, replies)
        self._pipeline.gathered.pop(Lookups, None)  # a cycle, which would keep the values


async def read_in_pieces(link: Link, keys: list[str], tags: list[Tags]) -> AsyncGenerator[Piece, None]:
    """The later pieces of a long list travel while the earlier ones are decoded."""
    size = min(max(len(keys) // 8, _SMALLEST_PIECE), _LARGEST_PIECE)
    asked: deque[tuple[slice, int, asyncio.Future[list[Reply]]]] = deque()
    for start in range(0, len(keys), size):
        piece, pipeline = slice(start, start + size), link.pipeline()
        if pipeline.is_sealed:  # Redis is away
            yield Piece(piece, [Unknown()] * len(keys[piece]), tick())
        else:
            asked.append((piece, tick(), Lookups.of(link, pipeline).many(keys[piece], tags[piece])))
        is_last = piece.stop >= len(keys)
        if not is_last:
            await asyncio.sleep(0)  # it leaves now, in a pipeline of its own
        while len(asked) > (0 if is_last else _PIECES_AHEAD):
            piece, since, replies = asked.popleft()
            yield Piece(piece, await replies, since)


def valid_entry(values: Any, tags: Tags) -> Entry | None:
    """The entry, if an MGET has given one and its tags, and these are just the reader's and unchanged."""
    try:
        stored, *tokens = values
        entry = unpacked(stored)
        return (
            entry if entry is not None and entry.tags == tags and entry.tokens == b"".join(tokens) else None
        )
    except (TypeError, ValueError):  # something is missing, or is an error
        return None


def tokens_in(values: Mapping[str, Any], tag_names: list[str]) -> bytes | None:
    """The tags' tokens, joined. None if one is missing, which no entry matches."""
    joined = b""
    for name in tag_names:
        if not (value := values[name]):
            return None
        joined += value[-TOKEN_LENGTH:]  # the token of a key's tag ends its fence
    return joined


def _checked(entry: Entry, values: Mapping[str, Any], tag_names: list[str]) -> Reply:
    if entry.tokens == tokens_in(values, tag_names):
        return entry
    is_unread = any(values[name] is UNREAD for name in tag_names)
    return Unknown(entry.id.encode()) if is_unread else entry.id.encode()
