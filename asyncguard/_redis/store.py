"""The core's `Store` on Redis."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence

from asyncguard._core.entry import NOT_AN_ENTRY, Entry, unpack_entry
from asyncguard._core.store import Change, Contents, Health, Lookups, Piece
from asyncguard._core.tags import Tags
from asyncguard._redis import script
from asyncguard._redis.bulk import read_in_pieces
from asyncguard._redis.claim import RedisClaim
from asyncguard._redis.delivery import deliver
from asyncguard._redis.held_tags import LOAD_ALLOWANCE
from asyncguard._redis.link import Links
from asyncguard._redis.lock import RedisLock
from asyncguard._redis.lookups import UNREAD, examine_values, joined_tokens
from asyncguard._redis.tier import RedisTier
from asyncguard._redis.turns import is_kept_warm
from asyncguard._tokens import split_tokens


class RedisStore:
    def __init__(self, tier: RedisTier) -> None:
        self.tier = tier
        self.links = Links(tier)
        self._successor: RedisStore | None = None

    def lookups(self) -> Lookups:
        return self.links.current().lookups()

    def read_many(self, keys: list[str], tags: list[Tags]) -> AsyncGenerator[Piece, None]:
        return read_in_pieces(self.links.current(), keys, tags)

    def look_blocking(self, loop: asyncio.AbstractEventLoop, key: str, tags: Tags) -> Entry | None:
        if (link := self.links.get(loop)) is None or (reads := link.blocking_reads) is None:
            return None
        names = self.tier.names
        if self.tier.known_tags.of(name := names.prefix + key):
            return None
        reply = examine_values(reads.mget([name, *names.tags(tags, names.shard(name))]), tags)
        return reply if type(reply) is Entry and reply.tags == tags else None

    def lock(self, key: str) -> RedisLock:
        return RedisLock(self.links, key)

    def claim(self) -> RedisClaim:
        return RedisClaim(self.links)

    def pin(self, entries: list[tuple[str, str]]) -> "asyncio.Future[list[bytes] | None]":
        loop = asyncio.get_running_loop()
        pins: asyncio.Future[list[bytes] | None] = loop.create_future()
        if (link := self.links.if_open(loop)) is None:
            pins.set_result(None)
            return pins
        pipeline, keys_of = link.pipeline(), self.tier.names.entry_lock_fence
        items = [
            pipeline.run(script.PIN, keys_of(key)[::2], (id, LOAD_ALLOWANCE * 1000)) for key, id in entries
        ]

        def on_replies(_: object) -> None:
            replies = [item.reply for item in items]
            if not pins.done():
                pins.set_result(None if None in replies else [reply or b"" for reply in replies])

        pipeline.then(on_replies)
        return pins

    async def hold(self, tags: Tags) -> list[bytes] | None:
        pipeline = self.links.current().pipeline()
        held = self.tier.tag_holder.hold(pipeline, tags, 0)
        await pipeline.wait()
        if held.tokens is None:
            return None
        return await self.hold(tags) if held.is_in_doubt else split_tokens(held.tokens)

    @property
    def identity(self) -> str:
        self.tier.locate()
        return f"{self.tier.address} {self.tier.names.channel}"

    def settles_at(self, token: bytes) -> float:
        return int.from_bytes(token[2:8]) / 1000 if token.startswith(b"s!") else 0  # see invalidate_tag.lua

    def as_carried(self, key: str, tags: Tags, shard: int | None = None) -> Tags:
        return self.tier.names.as_carried(key, tags, shard)

    async def send(self, changes: Sequence[Change]) -> bool:
        if self._successor is not None:  # a load has outlasted `configure`
            return await self._successor.send(changes)
        return await deliver(self.links.current(), changes)

    def queue(self, changes: Sequence[Change]) -> None:
        self.tier.ledger.queue(changes)

    async def knows(self, changes: Sequence[Change]) -> bool:
        pipeline, names = self.links.current().pipeline(), self.tier.names
        keys = [
            key
            for kind, name, *_ in changes
            for key in (names.all_shards(name) if kind == "tag" else names.entry_lock_fence(name))
        ]
        pipeline.reads.update(dict.fromkeys(keys, UNREAD))
        return not await pipeline.wait() or any(pipeline.reads[key] is not None for key in keys)

    async def is_kept_warm(self, key: str) -> bool:
        return await is_kept_warm(self.links.current(), key)

    async def inspect(self, key: str, known_here: Contents) -> Contents | None:
        lookups = self.links.current().pipelined_lookups()
        name, lock, _ = self.tier.names.entry_lock_fence(key)
        reads = lookups.pipeline.reads
        reads[lock] = None
        reply = await lookups.one(key, (), None)
        if lookups.is_away_for(key):
            self.tier.check_credentials()
            return None
        _, at, holder = (reads[lock] or b"").decode(errors="replace").removesuffix("+").partition("@")
        stored = reads[name]
        try:
            entry = None if stored is None else unpack_entry(stored)
        except NOT_AN_ENTRY:
            entry = None
        is_junk = stored is not None and entry is None
        is_valid = type(reply) is Entry
        changed = () if entry is None or is_valid else await self._changed_tags(name, entry)
        return Contents(entry, is_valid, is_junk, holder if at else None, changed)

    async def _changed_tags(self, name: str, entry: Entry) -> Tags:
        pipeline, names = self.links.current().pipeline(), self.tier.names
        keys = names.tags(entry.tags, names.shard_of(name, entry.shard))
        pipeline.reads.update(dict.fromkeys(keys, UNREAD))
        await pipeline.wait()
        values = map(pipeline.reads.__getitem__, keys)
        return tuple(
            tag
            for tag, token, value in zip(entry.tags, split_tokens(entry.tokens), values, strict=False)
            if value is not UNREAD and joined_tokens([value]) != token
        )

    def health(self) -> Health:
        tier = self.tier
        return Health(
            "away" if tier.is_away or tier.away_nodes else "up" if tier.has_answered else "unused",
            tier.outages,
            len(tier.ledger.queued),
        )

    def open(self) -> None:
        self.links.current()

    async def close(self) -> None:
        for loop, link in list(self.links.items()):
            if loop is asyncio.get_running_loop():
                await link.close()
            elif loop.is_running():
                with contextlib.suppress(RuntimeError, TimeoutError):  # that loop ends, or is blocked
                    closing = asyncio.run_coroutine_threadsafe(link.close(), loop)
                    await asyncio.wait_for(asyncio.wrap_future(closing), 4 * self.tier.timeout)

    def retire(self, successor: "RedisStore | None") -> None:
        """Close for good. If the successor is on the same Redis, it takes over what is queued."""
        if successor is not None and self.tier.hand_over_to(successor.tier):
            self._successor = successor
        self.links.retire()
