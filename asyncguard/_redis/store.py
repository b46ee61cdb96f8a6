"""The core's `Store` on Redis."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Any

from asyncguard._core.entry import Entry, unpacked
from asyncguard._core.store import Change, Contents, Health, Member, Piece, Reply, Unknown
from asyncguard._core.tags import Tags, whole_table
from asyncguard._redis import script
from asyncguard._redis.claim import RedisClaim
from asyncguard._redis.client.pipeline import UNREAD, Pipeline
from asyncguard._redis.client.wire import Command
from asyncguard._redis.links.delivery import deliver
from asyncguard._redis.links.link import Link, Links
from asyncguard._redis.links.tier import RedisTier
from asyncguard._redis.lock import FENCE_MS, RedisLock
from asyncguard._redis.lookups import Lookups, read_in_pieces, tokens_in, valid_entry
from asyncguard._redis.turns import is_kept_warm
from asyncguard._tokens import new_token, split_tokens


class RedisStore:
    def __init__(self, tier: RedisTier) -> None:
        self.tier = tier
        self.links = Links(tier)
        self._successor: RedisStore | None = None

    @property
    def is_crowded(self) -> bool:
        return self.links.is_crowded

    def look(self, key: str, tags: Tags, member: Member | None) -> Awaitable[Reply]:
        link = self.links.current()
        if not (pipeline := link.latest).is_sealed and Lookups in pipeline.gathered:  # one of a crowd
            pipeline.callers += 1
            lookups: Lookups = pipeline.gathered[Lookups]
            return lookups.one(key, tags, member)
        tier, is_quiet = self.tier, link.is_quiet
        if is_quiet and member is None and not tier.known_tags.of(tier.names.prefix + key):
            return self._look_alone(link, key, tags)
        if (pipeline := link.pipeline(is_urgent=is_quiet or tier.names.shards > 1)).is_sealed:
            return _unknown()
        reply = Lookups.of(link, pipeline).one(key, tags, member)
        link.send(pipeline)
        return reply

    def _look_alone(self, link: Link, key: str, tags: Tags) -> Awaitable[Reply]:
        """With nothing else under way, a plain hit or miss needs no pipeline, which would add a third."""
        future: asyncio.Future[Reply] = link.loop.create_future()
        names = [self.tier.names.prefix + key, *self.tier.names.tags(tags, 0)]

        def on_values(values: Any) -> None:
            if future.done():
                return
            if (entry := valid_entry(values, tags)) or (type(values) is list and values[:1] == [None]):
                return future.set_result(entry)
            pipeline = Pipeline.of_reply(link.loop, names, values)
            link.check_refusal(pipeline)
            Lookups.answer_from(link, pipeline, (names[0], tags, names[1:]), future)

        link.send_alone(Command((b"MGET", *names), on_values))
        return future

    def read_many(self, keys: list[str], tags: list[Tags]) -> AsyncGenerator[Piece, None]:
        return read_in_pieces(self.links.current(), keys, tags)

    def look_blocking(self, loop: asyncio.AbstractEventLoop, key: str, tags: Tags) -> Entry | None:
        if (link := self.links.get(loop)) is None or (reads := link.blocking_reads) is None:
            return None
        names = self.tier.names
        if self.tier.known_tags.of(name := names.prefix + key):
            return None
        return valid_entry(reads.mget([name, *names.tags(tags, names.shard(name))]), tags)

    def lock(self, key: str) -> RedisLock:
        link, tier = self.links.current(), self.tier
        return RedisLock(
            self.links, link, key, tier.names.entry_lock_fence(key), new_token() + tier.signature
        )

    def claim(self) -> RedisClaim:
        return RedisClaim(self.links)

    def pin(self, entries: list[tuple[str, str]]) -> "asyncio.Future[list[bytes] | None]":
        loop = asyncio.get_running_loop()
        pins: asyncio.Future[list[bytes] | None] = loop.create_future()
        if (link := self.links.if_open(loop)) is None:
            pins.set_result(None)
            return pins
        pipeline, keys_of = link.pipeline(), self.tier.names.entry_lock_fence
        items = [pipeline.run(script.PIN, keys_of(key)[::2], (id, FENCE_MS)) for key, id in entries]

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
        if (tokens := held.tokens(pipeline)) is None:
            return None
        return await self.hold(tags) if tokens.is_in_doubt else split_tokens(tokens.joined)

    @property
    def data_position(self) -> bytes:
        return self.tier.data_position

    async def hold_data(
        self, tags: Tags, position: bytes
    ) -> tuple[list[bytes], Callable[[str], bool]] | None:
        """A commit writes the log and then the tokens. We read the tokens and then the log. So if we hold a
        new token, we also see its tag in the log.
        """
        pipeline, log = self.links.current().pipeline(), self.tier.names.data_log
        held = self.tier.tag_holder.hold(pipeline, tags, 0)
        read = pipeline.send(log, b"EVAL", script.READ_DATA_LOG.source, 1, log, position, last=True)
        await pipeline.wait()
        if (tokens := held.tokens(pipeline)) is None or read.reply is None:
            return None
        if type(read.reply) is not list or not all(type(name) is bytes for name in read.reply):
            return split_tokens(tokens.joined), lambda tag: True
        changed = {name.decode(errors="replace") for name in read.reply}
        return split_tokens(tokens.joined), lambda tag: tag in changed or " " + whole_table(tag) in changed

    @property
    def identity(self) -> str:
        self.tier.locate()
        return f"{self.tier.address} {self.tier.names.channel}"

    def settles_at(self, token: bytes) -> float:
        return int.from_bytes(token[2:8]) / 1000 if token.startswith(b"s!") else 0  # see invalidate_tag.lua

    def as_carried(self, key: str, tags: Tags, shard: int | None = None) -> Tags:
        return self.tier.names.as_carried(key, tags, shard)

    def send(self, changes: Sequence[Change]) -> Awaitable[bool]:
        if self._successor is not None:  # a load has outlasted `configure`
            return self._successor.send(changes)
        return deliver(self.links.current(), changes)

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
        link, (name, lock, _) = self.links.current(), self.tier.names.entry_lock_fence(key)
        pipeline, reply = link.pipeline(), None
        if not pipeline.is_sealed:
            pipeline.reads[lock] = UNREAD
            reply = await Lookups.of(link, pipeline).one(key, (), None)
        if not pipeline.succeeded or type(reply) is Unknown:
            self.tier.status.check_credentials()
            return None
        _, at, holder = (
            (pipeline.reads[lock] or b"").decode(errors="replace").removesuffix("+").partition("@")
        )
        stored = pipeline.reads[name]
        entry = unpacked(stored or b"")
        is_junk = stored is not None and entry is None
        is_valid = type(reply) is Entry
        changed = () if entry is None or is_valid else await self._changed_tags(name, entry)
        return Contents(entry, is_valid, is_junk, holder if at else None, changed)

    async def _changed_tags(self, name: str, entry: Entry) -> Tags:
        pipeline, names = self.links.current().pipeline(), self.tier.names
        keys = names.tags(entry.tags, names.shard_of(name, entry.shard))
        pipeline.reads.update(dict.fromkeys(keys, UNREAD))
        await pipeline.wait()
        return tuple(
            tag
            for tag, token, key in zip(entry.tags, split_tokens(entry.tokens), keys, strict=False)
            if pipeline.reads[key] is not UNREAD and tokens_in(pipeline.reads, [key]) != token
        )

    def health(self) -> Health:
        return self.tier.status.health(len(self.tier.ledger.queued))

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


async def _unknown() -> Reply:
    return Unknown()
