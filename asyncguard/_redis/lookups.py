"""The reads of one turn: one MGET for entries and their tags, and a second trip only if needed."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby, repeat
from typing import Any, Literal, Protocol, TypeAlias

from asyncguard._core.entry import ID_BYTES, LARGE, NOT_AN_ENTRY, Entry, unpack_entry, unpack_large_entry
from asyncguard._core.store import REJECTED, Member, Reply
from asyncguard._core.tags import Tags
from asyncguard._redis.client.pipeline import Pipeline
from asyncguard._redis.known_tags import KnownTags
from asyncguard._redis.names import Names
from asyncguard._tokens import TOKEN_LENGTH, tick


class _Unread(bytes):
    pass


# What a pipeline's `reads` holds until the answer comes, and so if none does. It is no entry and no token.
UNREAD = _Unread()

# Once its pipeline is done, gives for each member 0 if it is certainly absent.
Probe: TypeAlias = Callable[[], Sequence[int]]


class Guard(Protocol):
    """A filter's bitmap."""

    def probe(self, pipeline: Pipeline, digests: list[bytes]) -> Probe: ...

    @property
    def is_rejecting(self) -> bool:
        """It turned an id away when it was last asked."""


class Sender(Protocol):
    """The link."""

    loop: asyncio.AbstractEventLoop

    def pipeline(self) -> Pipeline: ...


class Lookups:
    """A filter is asked in the second trip, about the misses alone: on a cluster its one key would
    otherwise serve every read. While it is turning ids away, it is asked in the first.
    """

    def __init__(self, link: Sender, names: Names, guards: Mapping[str, Guard], known: KnownTags) -> None:
        self.pipeline = pipeline = link.pipeline()
        self.since = tick()  # nothing was read before this
        self._link = link
        self._names = names
        self._guards = guards
        self._known = known
        self.keys: list[str] = []
        self._tags: list[Tags] = []
        self._waiters: list[tuple[asyncio.Future[Any], int | slice]] = []
        # For each filter, by the index of the key. Not yet asked about.
        self._members: defaultdict[str, dict[int, bytes]] = defaultdict(dict)
        self._probes: list[tuple[Iterable[int], Probe]] = []
        self._found: list[Reply] = []
        self._unchecked: list[tuple[int, Entry, list[str]]] = []  # with the names of all its tags
        self._unread: set[str] = set()  # keys for which a part of Redis could not be asked
        self._values = pipeline.reads
        self._shards: list[int] = []
        self._tag_keys: dict[tuple[Tags, int], list[str]] = {}
        pipeline.before_start(self._ask)
        pipeline.then(self._on_entries)

    def is_away_for(self, key: str) -> bool:
        return not self.pipeline.succeeded or self._names.prefix + key in self._unread

    def one(self, key: str, tags: Tags, member: Member | None) -> "asyncio.Future[Reply]":
        """`tags` are those that the entry must carry."""
        future: asyncio.Future[Reply] = self._link.loop.create_future()
        if self.pipeline.succeeded is False:
            future.set_result(None)
            return future
        index = len(self.keys)
        self.keys.append(self._names.prefix + key)
        self._tags.append(tags)
        self._waiters.append((future, index))
        if member is not None:
            name, digest = member
            self._members[name][index] = digest
        return future

    def many(self, keys: list[str], tags: list[Tags]) -> "asyncio.Future[list[Reply]]":
        future: asyncio.Future[list[Reply]] = self._link.loop.create_future()
        if self.pipeline.succeeded is False:
            future.set_result([None] * len(keys))
            return future
        start, prefix = len(self.keys), self._names.prefix
        self.keys += [prefix + key for key in keys]
        self._tags += tags
        self._waiters.append((future, slice(start, len(self.keys))))
        return future

    def _ask(self, pipeline: Pipeline) -> None:
        self.since = tick()
        names, reads = self._names, pipeline.reads
        self._shards = [0] * len(self.keys) if names.shards == 1 else list(map(names.shard, self.keys))
        reads.update(zip(self.keys, repeat(UNREAD)))
        for group, _ in groupby(zip(self._tags, self._shards, strict=True)):
            if group not in self._tag_keys:
                tag_keys = self._tag_keys[group] = names.tags(*group)
                for name in tag_keys:
                    reads[name] = UNREAD
        if self._known:
            for tag_names in filter(None, map(self._known.of, self.keys)):
                reads.update(zip(tag_names, repeat(UNREAD)))
        if self._members:
            for name in [name for name in self._members if self._guards[name].is_rejecting]:
                self._probe(pipeline, name, self._members.pop(name))

    def _on_entries(self, pipeline: Pipeline) -> None:
        if not pipeline.succeeded:
            self._found = [None] * len(self.keys)
            self._answer()
            return
        if entries := self._all_valid():
            self._found += entries
            self._answer()
            return
        found, last_tags, last_shard, tokens = self._found, None, 0, None
        values = map(self._values.__getitem__, self.keys)
        for stored, tags, shard in zip(values, self._tags, self._shards, strict=True):
            if tags is not last_tags or shard != last_shard:
                last_tags, last_shard = tags, shard
                tokens = self._current_tokens(self._tag_keys[tags, shard])
            reply = examine(stored, tags, tokens)
            if type(reply) is Entry and reply.tags != tags:
                reply = self._check_or_defer(len(found), reply)
            found.append(reply)
        if self._names.shards > 1:
            self._check_other_shards()
        if pipeline.refusal is not None:
            self._note_unread()
        if self._members or self._unchecked:
            self._follow_up()
        else:
            self._answer()

    def _check_other_shards(self) -> None:
        """An entry of release 0.1, or from before a slot moved, has another shard than a new one would."""
        for index, reply in enumerate(self._found):
            if type(reply) is bytes:
                name = self.keys[index]
                entry = entry_elsewhere(self._names, name, self._values[name], self._shards[index])
                if entry is not None and set(entry.tags).issuperset(self._tags[index]):
                    self._found[index] = self._check_or_defer(index, entry)

    def _note_unread(self) -> None:
        for index, name in enumerate(self.keys):
            if self._values[name] is UNREAD:
                self._found[index] = None
            self._note_if_unread(index, [name, *self._tag_keys[self._tags[index], self._shards[index]]])

    def _note_if_unread(self, index: int, names: list[str]) -> None:
        if any(self._values[name] is UNREAD for name in names):
            self._unread.add(self.keys[index])

    def _check_or_defer(self, index: int, entry: Entry) -> Reply:
        """For an entry with tags, or a shard, that its reader did not name."""
        tag_names = self._names.tags(entry.tags, self._names.shard_of(self.keys[index], entry.shard))
        self._known.note(self.keys[index], tag_names)
        if all(map(self._values.__contains__, tag_names)):
            return self._checked(index, entry, tag_names)
        self._unchecked.append((index, entry, tag_names))
        return entry

    def _all_valid(self) -> list[Entry] | None:
        """A fast path for a long list in which every key holds a small entry, with the same valid tags."""
        if len(self.keys) < 16 or len(self._tag_keys) > 1:
            return None
        [((tags, _), tag_keys)] = self._tag_keys.items()
        values: list[Any] = list(map(self._values.__getitem__, self.keys))
        if not all(values) or max(map(len, values)) >= LARGE:
            return None
        try:
            entries, tokens = list(map(unpack_entry, values)), self._current_tokens(tag_keys)
        except NOT_AN_ENTRY:
            return None
        valid = [each for each in entries if each.tokens == tokens and each.tags == tags]
        return valid if len(valid) == len(entries) else None

    def _follow_up(self) -> None:
        """Read the tags that only the entries knew of, and ask the filters about the misses."""
        found = self._found
        missed = [
            (name, misses)
            for name, members in self._members.items()
            if (misses := {at: member for at, member in members.items() if type(found[at]) is not Entry})
        ]
        if not missed and not self._unchecked:
            self._answer()
            return
        pipeline = self._link.pipeline()
        for name, misses in missed:
            self._probe(pipeline, name, misses)
        for _, _, tag_names in self._unchecked:
            for name in tag_names:
                if name not in self._values:
                    pipeline.reads[name] = UNREAD
        pipeline.then(self._on_follow_up)

    def _on_follow_up(self, pipeline: Pipeline) -> None:
        if self._unchecked:
            self._values = pipeline.reads | self._values
        for index, entry, tag_names in self._unchecked:
            self._found[index] = self._checked(index, entry, tag_names)
        self._answer()

    def _checked(self, index: int, entry: Entry, tag_names: list[str]) -> Reply:
        if entry.tokens == self._current_tokens(tag_names):
            return entry
        self._note_if_unread(index, tag_names)
        return entry.id.encode()

    def _probe(self, pipeline: Pipeline, name: str, members: dict[int, bytes]) -> None:
        self._probes.append((members, self._guards[name].probe(pipeline, list(members.values()))))

    def _current_tokens(self, tag_keys: list[str]) -> bytes | None:
        return joined_tokens(list(map(self._values.__getitem__, tag_keys)))

    def _answer(self) -> None:
        found = self._found
        while self._probes:  # one that raises is not asked again
            indexes, probe = self._probes.pop()
            for index, may_exist in zip(indexes, probe(), strict=True):
                if not may_exist and type(found[index]) is not Entry:
                    found[index] = REJECTED
        self.pipeline.wake([(future, found[where]) for future, where in self._waiters])
        # The link keeps its latest lookups, which must not keep the values.
        self._found, self._waiters, self._unchecked = [], [], []


def examine(stored: bytes | None, tags: Tags, tokens: bytes | None) -> Reply:
    """What a key holds for a reader whose `tags` now hold `tokens`. An entry's further tags are unchecked."""
    if stored is None:
        return None
    try:
        entry = unpack_entry(stored) if len(stored) < LARGE else unpack_large_entry(stored)
    except NOT_AN_ENTRY:
        return stored[ID_BYTES]
    is_valid = entry.tokens == tokens if entry.tags == tags else set(entry.tags).issuperset(tags)
    return entry if is_valid else stored[ID_BYTES]


def entry_elsewhere(names: Names, name: str, stored: bytes | None, shard: int) -> Entry | None:
    """The entry, unchecked, if its broad tags are in another shard than this."""
    try:
        entry = unpack_entry(stored or b"")
    except NOT_AN_ENTRY:
        return None
    return None if names.shard_of(name, entry.shard) == shard else entry


def examine_values(values: Any, tags: Tags) -> Reply | Literal[False]:
    """As `examine`, for what MGET gives for a key and its reader's tags. False if that is not just values."""
    if type(values) is not list or len(values) != len(tags) + 1:
        return False
    for value in values:
        if type(value) is not bytes and value is not None:
            return False
    return examine(values[0], tags, joined_tokens(values[1:]))


def joined_tokens(values: list[Any]) -> bytes | None:
    """None if one is missing, which no entry matches."""
    if not all(values):
        return None
    joined = b"".join(values)
    if len(joined) == TOKEN_LENGTH * len(values):
        return joined
    return b"".join([value[-TOKEN_LENGTH:] for value in values])  # the token of a key's tag ends its fence
