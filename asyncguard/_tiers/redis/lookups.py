"""The reads of one turn: one MGET for entries and their tags, and a second trip only if needed."""

import asyncio
import enum
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from asyncguard._pure.entry import MARK, NOT_AN_ENTRY, Entry, unpack_entry
from asyncguard._pure.tokens import tick
from asyncguard._tiers.redis.batch import Batch

if TYPE_CHECKING:
    from asyncguard._tiers.redis.link import Link


class Rejected(enum.Enum):
    REJECTED = enum.auto()


REJECTED = Rejected.REJECTED

# A valid entry; the mark of something unusable under the key; nothing; or an id the filter rejects.
Found: TypeAlias = Entry | bytes | Rejected | None
Tags: TypeAlias = tuple[str, ...]


# Once its batch is done, gives for each member 0 if it is certainly absent.
Probe: TypeAlias = Callable[[], Sequence[int]]


class Guard(Protocol):
    def probe(self, batch: Batch, digests: list[bytes]) -> Probe: ...


Member: TypeAlias = tuple[Guard, bytes]


class Lookups:
    def __init__(self, link: "Link") -> None:
        self.batch = link.batch()
        self.since = tick()  # nothing was read before this
        self._link = link
        self._names = link.tier.names
        self._keys: list[str] = []
        self._tags: list[Tags] = []
        self._members: dict[int, Member] = {}
        self._waiters: list[tuple[asyncio.Future[Any], int | slice]] = []
        self._found: list[Found] = []
        self._shards: list[int] = []
        self._values: dict[str, bytes | None] = {}
        self._tokens: dict[tuple[Tags, int], bytes | None] = {}
        self._unchecked: list[int] = []
        self._probes: list[tuple[list[int], Probe]] = []
        self.batch.before_start(self._ask)
        self.batch.then(self._on_entries)

    def one(self, key: str, tags: Tags, member: Member | None) -> "asyncio.Future[Found]":
        """`tags` are those that the entry must carry."""
        future: asyncio.Future[Found] = self._link.loop.create_future()
        if self.batch.succeeded is False:
            future.set_result(None)
            return future
        index = len(self._keys)
        self._keys.append(key)
        self._tags.append(tags)
        if member is not None:
            self._members[index] = member
        self._waiters.append((future, index))
        return future

    async def many(self, keys: list[str], tags: list[Tags]) -> list[Found]:
        if self.batch.succeeded is False:
            return [None] * len(keys)
        future: asyncio.Future[list[Found]] = self._link.loop.create_future()
        start = len(self._keys)
        self._keys += keys
        self._tags += tags
        self._waiters.append((future, slice(start, len(self._keys))))
        return await future

    def _ask(self, batch: Batch) -> None:
        self.since = tick()
        names = self._names
        self._shards = [0] * len(self._keys) if names.shards == 1 else list(map(names.shard, self._keys))
        self._keys = list(map(names.prefix.__add__, self._keys))
        reads = batch.reads
        reads.update(dict.fromkeys(self._keys))
        for tags, shard in set(zip(self._tags, self._shards, strict=True)):
            for tag in tags:
                reads[names.tag(tag, shard)] = None

    def _on_entries(self, batch: Batch) -> None:
        if not batch.succeeded:
            self._found = [None] * len(self._keys)
            self._answer()
            return
        values = self._values = batch.reads
        found = self._found
        last_tags, last_shard, tokens = None, 0, None
        for key, tags, shard in zip(self._keys, self._tags, self._shards, strict=True):
            stored = values[key]
            if stored is None:
                found.append(None)
                continue
            try:
                entry = unpack_entry(stored)
            except NOT_AN_ENTRY:
                found.append(stored[MARK])
                continue
            if entry.tags == tags:
                if tags is not last_tags or shard != last_shard:
                    last_tags, last_shard, tokens = tags, shard, self._current_tokens(tags, shard)
                entry.tags = tags  # one tuple for many copies
                found.append(entry if entry.tokens == tokens else stored[MARK])
            elif set(entry.tags).issuperset(tags):
                self._unchecked.append(len(found))
                found.append(entry)
            else:
                found.append(stored[MARK])
        self._follow_up()

    def _follow_up(self) -> None:
        """Read the tags that only the entries knew of, and ask the filters about the misses.

        A hit never touches a filter, whose one key would otherwise serve every read of a cluster.
        """
        guarded: dict[Guard, list[int]] = {}
        for index, (guard, _) in self._members.items():
            if type(self._found[index]) is not Entry:
                guarded.setdefault(guard, []).append(index)
        if not guarded and not self._unchecked:
            self._answer()
            return
        batch = self._link.batch()
        for guard, indexes in guarded.items():
            self._probes.append((indexes, guard.probe(batch, [self._members[index][1] for index in indexes])))
        for index in self._unchecked:
            for tag in self._entry(index).tags:
                if (name := self._names.tag(tag, self._shards[index])) not in self._values:
                    batch.reads[name] = None
        batch.then(self._on_follow_up)

    def _on_follow_up(self, batch: Batch) -> None:
        if self._unchecked:
            self._values = batch.reads | self._values
        for index in self._unchecked:
            entry = self._entry(index)
            if entry.tokens != self._current_tokens(entry.tags, self._shards[index]):
                self._found[index] = entry.mark.encode()
        for indexes, probe in self._probes:
            for index, may_exist in zip(indexes, probe(), strict=True):
                if not may_exist:
                    self._found[index] = REJECTED
        self._answer()

    def _entry(self, index: int) -> Entry:
        entry = self._found[index]
        assert type(entry) is Entry
        return entry

    def _current_tokens(self, tags: Tags, shard: int) -> bytes | None:
        """None if a token is missing, which no entry matches."""
        if (tags, shard) not in self._tokens:
            tokens = [self._values[self._names.tag(tag, shard)] for tag in tags]
            self._tokens[tags, shard] = b"".join(filter(None, tokens)) if all(tokens) else None
        return self._tokens[tags, shard]

    def _answer(self) -> None:
        found = self._found
        for future, where in self._waiters:
            if not future.done():
                future.set_result(found[where])
        # The link keeps its latest batch, which must not keep the values.
        self._found, self._values, self._waiters = [], {}, []
