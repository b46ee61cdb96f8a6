"""The locks and fences of many keys, which share their two tokens and are taken and committed at once."""

import math
from collections.abc import Sequence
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
    def __init__(self, links: Links) -> None:
        self._links = links
        self._link = links.current()
        self._lock_token, self._fence_token = new_token() + links.tier.signature, new_token()
        self._names: dict[str, tuple[str, str, str]] = {}
        self._tags: dict[str, tuple[Tags, int]] = {}  # each with its shard
        self._maybe_held: set[str] = set()
        self._tokens: dict[str, bytes] = {}
        self._asked_at = 0.0
        self._claiming: Pipeline | None = None

    async def acquire(self, keys: list[str], tags: list[Tags], ttl: float) -> dict[str, bytes]:
        pipeline, names = self._link.pipeline(), self._link.tier.names
        self._names = dict(zip(keys, map(names.entry_lock_fence, keys), strict=True))
        shards = (
            [0] * len(keys) if names.shards == 1 else [names.shard(each[0]) for each in self._names.values()]
        )
        self._tags = dict(zip(keys, zip(tags, shards, strict=True), strict=True))
        self._asked_at = self._link.tier.clock.now()
        if pipeline.succeeded is None:
            self._maybe_held = set(keys)  # a command may still run after its caller is cancelled
        held = self._hold(pipeline, keys, 0)
        if self._link.tier.origin.mark:
            self._link.tier.read_data_position(pipeline)
        args = (milliseconds(ttl), FENCE_MS)
        parts = [self._run(pipeline, script.CLAIM_MANY, keys[part], args) for part in self._parts(len(keys))]
        self._claiming = pipeline
        await pipeline.wait()
        self._claiming = None
        plain = {
            group: each.tokens
            for group, each in held.items()
            if each.tokens is not None and not each.is_in_doubt and each.settles_in == math.inf
        }
        for some, item in parts:
            if item.reply is not None:
                self._maybe_held -= set(some).difference(_done(some, item))
        self._tokens = {
            key: plain[group] for part in parts for key in _done(*part) if (group := self._tags[key]) in plain
        }
        return self._tokens

    async def commit(self, entries: dict[str, Entry]) -> list[str]:
        pipeline, keys = self._link.pipeline(), list(entries)
        stored = list(map(self._link.tier.pack, entries.values()))
        lives_ms = [math.ceil((entry.kept_until - entry.stored_at) * 1000) for entry in entries.values()]
        parts = [
            self._run(pipeline, script.COMMIT_MANY, keys[part], (*stored[part], *lives_ms[part]))
            for part in self._parts(len(keys), max(map(len, stored)))
        ]
        held = self._hold(pipeline, keys, max(lives_ms) / 1000)
        await pipeline.wait()
        tokens, tags = self._tokens, self._tags
        return [key for part in parts for key in _done(*part) if held[tags[key]].tokens == tokens[key]]

    def shards_of(self, keys: list[str]) -> list[int | None]:
        return (
            [self._tags[key][1] for key in keys] if self._link.tier.names.shards > 1 else [None] * len(keys)
        )

    def lock(self, key: str) -> RedisLock:
        names, may_be_held = self._link.tier.names.entry_lock_fence(key), key in self._maybe_held
        lock = RedisLock(self._links, self._link, key, names, self._lock_token, may_be_held, self._claiming)
        if key in self._tokens:
            lock.verdict, lock.guard, lock.asked_at = CURRENT, self._fence_token, self._asked_at
            lock.tags, lock.tokens, lock.shard = (
                self._tags[key][0],
                self._tokens[key],
                self.shards_of([key])[0],
            )
        return lock

    def _parts(self, count: int, largest: int = 1) -> list[slice]:
        """What goes in one command. Where there are shards, each key has a slot of its own."""
        tier = self._link.tier
        size = (
            1 if tier.names.shards > 1 or tier.address.sharding.is_hidden else max(1, _MOST_BYTES // largest)
        )
        return [slice(start, start + size) for start in range(0, count, size)]

    def _run(
        self, pipeline: Pipeline, what: script.Script, keys: list[str], args: Sequence[Any]
    ) -> tuple[list[str], Item]:
        entries, locks, fences = zip(*map(self._names.__getitem__, keys), strict=True)
        return keys, pipeline.run(
            what, entries + locks + fences, (self._lock_token, self._fence_token, *args)
        )

    def _hold(self, pipeline: Pipeline, keys: list[str], life: float) -> dict[tuple[Tags, int], HeldTags]:
        hold = self._link.tier.tag_holder.hold
        return {group: hold(pipeline, *group, life) for group in set(map(self._tags.__getitem__, keys))}


def _done(keys: list[str], item: Item) -> list[str]:
    """The keys that a script has dealt with."""
    if item.reply == b"1" * len(keys):
        return keys
    return [key for key, answer in zip(keys, item.reply or b"", strict=False) if answer == _YES]
