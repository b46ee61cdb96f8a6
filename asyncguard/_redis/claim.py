"""The locks and fences of many keys, which share their two tokens and are taken and committed at once."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby, repeat
from typing import Any

from asyncguard._core.entry import Entry
from asyncguard._core.lifetimes import milliseconds
from asyncguard._core.store import CURRENT
from asyncguard._core.tags import Tags
from asyncguard._redis import script
from asyncguard._redis.client.pipeline import Item, Pipeline
from asyncguard._redis.held_tags import HeldTags
from asyncguard._redis.links.link import Links
from asyncguard._redis.lock import FENCE_MS, RedisLock
from asyncguard._tokens import new_token

_MOST_BYTES = 1 << 20  # in one command
_YES = ord("1")


class RedisClaim:
    """The core's `Claim` has the contract."""

    def __init__(self, links: Links) -> None:
        self._links = links
        self._link = links.current()
        self._lock_token, self._fence_token = new_token() + links.tier.signature, new_token()
        self._keys: list[str] = []
        self._names: list[tuple[str, ...]] = []  # of their entries, of their locks and of their fences
        self._tags: dict[str, Tags] = {}
        self._shards: dict[str, int] = {}  # on a cluster
        self._tokens: dict[str, bytes] = {}  # of the keys that were granted
        self._maybe_held: set[str] = set()
        self._asked_at = 0.0
        self._claiming: Pipeline | None = None  # until that is answered

    async def acquire(self, keys: list[str], tags: list[Tags], ttl: float) -> dict[str, bytes]:
        tier, pipeline = self._link.tier, self._link.pipeline()
        self._name(keys)
        self._tags, self._asked_at = dict(zip(keys, tags, strict=True)), tier.clock.now()
        if tier.names.shards > 1:
            self._shards = dict(zip(keys, map(tier.names.shard, self._names[0]), strict=True))
        if pipeline.succeeded is None:
            self._maybe_held = set(keys)  # a command may still run after its caller is cancelled
        if tier.origin.mark:
            tier.read_data_position(pipeline)
        args = (milliseconds(ttl), FENCE_MS)
        claims = [self._run(pipeline, script.CLAIM_MANY, part, args) for part in self._parts()]
        holds = self._hold_tags(pipeline, keys, 0)
        self._claiming = pipeline
        await pipeline.wait()
        self._claiming = None

        for some, held in holds:
            if (tokens := held.tokens(pipeline)) and not tokens.is_in_doubt and tokens.settles_in == math.inf:
                self._tokens.update(zip(some, repeat(tokens.joined)))
        for some, item in claims:
            for key in _left_out(some, item):
                self._tokens.pop(key, None)
                if item.reply is not None:
                    self._maybe_held.discard(key)
        return self._tokens

    async def commit(self, entries: dict[str, Entry]) -> set[str]:
        pipeline = self._link.pipeline()
        if (keys := list(entries)) != self._keys:
            self._name(keys)
        stored = list(map(self._link.tier.pack, entries.values()))
        lives_ms = [math.ceil((entry.kept_until - entry.stored_at) * 1000) for entry in entries.values()]
        commits = [
            self._run(pipeline, script.COMMIT_MANY, part, (*stored[part], *lives_ms[part]))
            for part in self._parts(max(map(len, stored)))
        ]
        holds = self._hold_tags(pipeline, keys, max(lives_ms) / 1000)
        await pipeline.wait()
        outdated: set[str] = set()
        for some, held in holds:
            if (tokens := held.tokens(pipeline)) is None or tokens.joined != self._tokens[some[0]]:
                outdated.update(some)
        return outdated.union(*[_left_out(some, item) for some, item in commits])

    def shards_of(self, keys: list[str]) -> list[int | None]:
        return list(map(self._shards.get, keys))

    def lock(self, key: str) -> RedisLock:
        names, may_be_held = self._link.tier.names.entry_lock_fence(key), key in self._maybe_held
        lock = RedisLock(self._links, self._link, key, names, self._lock_token, may_be_held, self._claiming)
        if key in self._tokens:
            lock.verdict, lock.guard, lock.asked_at = CURRENT, self._fence_token, self._asked_at
            lock.tags, lock.tokens, lock.shard = self._tags[key], self._tokens[key], self._shards.get(key)
        return lock

    def _name(self, keys: list[str]) -> None:
        """Make these the keys that the next commands are about."""
        self._keys = keys
        self._names = list(zip(*map(self._link.tier.names.entry_lock_fence, keys), strict=True))

    def _parts(self, largest_entry: int = 1) -> Iterator[slice]:
        """What goes in one command. Where there are shards, each key has a slot of its own."""
        has_shards = self._shards or self._link.tier.address.sharding.is_hidden
        size = 1 if has_shards else max(1, _MOST_BYTES // largest_entry)
        return (slice(start, start + size) for start in range(0, len(self._keys), size))

    def _run(
        self, pipeline: Pipeline, what: script.Script, part: slice, args: Sequence[Any]
    ) -> tuple[list[str], Item]:
        entries, locks, fences = self._names
        names = entries[part] + locks[part] + fences[part]
        return self._keys[part], pipeline.run(what, names, (self._lock_token, self._fence_token, *args))

    def _hold_tags(
        self, pipeline: Pipeline, keys: list[str], life: float
    ) -> list[tuple[list[str], HeldTags]]:
        """For each run of keys with the same tags and shard. Usually all of them are one run."""
        hold = self._link.tier.tag_holder.hold
        return [
            (list(some), hold(pipeline, tags, shard or 0, life))
            for tags, alike in groupby(keys, self._tags.__getitem__)
            for shard, some in groupby(alike, self._shards.get)
        ]


def _left_out(keys: list[str], item: Item) -> list[str]:
    """The keys that a script has not dealt with."""
    if item.reply == b"1" * len(keys):
        return []
    if item.reply is None or len(item.reply) != len(keys):
        return keys
    return [key for key, answer in zip(keys, item.reply, strict=True) if answer != _YES]
