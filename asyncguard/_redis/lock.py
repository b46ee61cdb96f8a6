"""A flight's lock in Redis, and the fence of each load under it, with the tokens of its tags."""

import asyncio
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from asyncguard._core.entry import Entry, pack_entry
from asyncguard._core.lifetimes import REST, milliseconds
from asyncguard._core.store import Change, Denied, Fence, Held, Mode, UnsharedFence, Verdict
from asyncguard._core.tags import Tags, is_broad
from asyncguard._core.waiter import Waiter
from asyncguard._redis import script
from asyncguard._redis.client.cluster import Unanswered, Unreachable
from asyncguard._redis.client.pipeline import Item, Pipeline
from asyncguard._redis.held_tags import LOAD_ALLOWANCE, HeldTags
from asyncguard._redis.link import Link, Links
from asyncguard._tokens import new_token, split_tokens

_WARM_TAG_SECONDS = 30 * 86400
# The bits of what renew.lua, commit.lua and release.lua return.
_FENCE_STANDS, _HAS_WAITERS = 1, 2
# Messages wake a waiter. It polls in case one is lost, or if it may not subscribe.
_POLL, _POLL_UNSUBSCRIBED = 1.5, 0.05

CURRENT, OUTDATED, AWAY, _ = Verdict
_FORCE = Mode.FORCE
_NO_FENCE = UnsharedFence(AWAY)


class RedisLock:
    __slots__ = ("_claiming", "_links", "_may_be_held", "_was_released", "key", "token")

    def __init__(self, links: Links, key: str) -> None:
        self.key = key
        self.token = new_token() + links.tier.signature
        self._links = links
        self._claiming: Pipeline | None = None  # if its caller has left before the answer
        self._may_be_held = False
        self._was_released = False  # by its holder, while we asked for it

    def resumed(self, token: str, may_be_held: bool, claiming: Pipeline | None) -> "RedisLock":
        """Go on from where a claim for many keys has left off."""
        self.token, self._may_be_held, self._claiming = token, may_be_held, claiming
        return self

    async def acquire(
        self, mode: Mode, seen: bytes | str, ttl: float, tags: Tags, expects_more_tags: bool
    ) -> Fence | Held | Denied:
        link = self._links.current()
        fence, pipeline = RedisFence(self, link), link.pipeline()
        claim = fence.ask(pipeline, mode, seen, ttl, tags, expects_more_tags)
        was_held, was_sent = self._may_be_held, pipeline.succeeded is None
        self._may_be_held = True  # a command may still run after its caller is cancelled
        # Redis tells us "held"; the holder releases; its message, on another connection, reaches us first.
        # So listen before asking.
        released = link.listener.listen(self.key)
        try:
            await pipeline.wait()
        finally:
            if pipeline.succeeded is None:
                self._claiming = pipeline
            link.listener.unlisten(self.key, released)
        self._was_released = released.done()
        refusal = _refusal(claim.reply) if type(claim.reply) is list else None
        if refusal is None and claim.reply is not None:
            if fence.held.is_in_doubt:
                await fence.hold_again()
            if fence.take(claim.reply):
                return fence
            self.release(link.loop)
        is_answered = pipeline.succeeded and not isinstance(pipeline.refusal, Unanswered)
        self._may_be_held = was_held or (was_sent and not is_answered)
        if refusal is not None:
            return refusal
        link.tier.check_credentials()
        await asyncio.sleep(0)  # those who missed in the same turn join before the load begins
        return _NO_FENCE

    async def wait(self, seconds: float) -> None:
        if self._was_released:
            return
        link = self._links.current()
        released = link.listener.listen(self.key)
        waiter, poll = Waiter[None](), _POLL if link.listener.is_subscribed else _POLL_UNSUBSCRIBED
        released.add_done_callback(lambda _: waiter.resume())
        alarm = link.alarms.set(link.loop, min(poll, seconds), waiter, waiter.resume)
        try:
            await waiter.wait()
        finally:
            alarm.cancel(waiter)
            link.listener.unlisten(self.key, released)

    def release(self, loop: asyncio.AbstractEventLoop, *, rest: bool = False) -> None:
        if self._may_be_held:
            self._may_be_held = False
            if (link := self._links.if_open(loop)) is not None:
                claiming, self._claiming, tier = self._claiming, None, link.tier
                if claiming is None or not (tier.names.shards > 1 or tier.address.sharding.is_hidden):
                    self._send_release(link, rest)
                else:  # the claim may wait for an earlier stage, or be redirected, and must not be overtaken
                    claiming.then(lambda _: self._send_release(link, rest))

    def on_committed(self) -> None:
        """A commit has released it in Redis."""
        self._may_be_held = False

    def _send_release(self, link: Link, rest: bool = False) -> None:
        pipeline, keys = link.pipeline(), link.tier.names.entry_lock_fence(self.key)
        item = pipeline.run(script.RELEASE, keys[1:], (self.token, milliseconds(REST) if rest else 0))
        pipeline.then(partial(_wake_waiters, link, self.key, item))

        def retry_if_away(_: Pipeline) -> None:
            if item.reply is None and (not pipeline.succeeded or isinstance(pipeline.refusal, Unreachable)):
                link.when_up(partial(self._send_release, link))

        pipeline.then(retry_if_away)


class RedisFence:
    """`ask` for it and `take` the reply. From then on it is the core's `Fence`."""

    def __init__(self, lock: RedisLock, link: Link) -> None:
        self.verdict = CURRENT
        self.tokens = b""
        self.settles_at = self.tags_settle_at = math.inf
        self.has_committed = False
        self._lock = lock
        self._link = link
        self._names = link.tier.names
        self._keys = self._names.entry_lock_fence(lock.key)
        self.shard = self._names.shard(self._keys[0]) if self._names.shards > 1 else None
        self._former = b""  # the id of the entry that a refresh replaces
        # Always a new token: with an old one, a fence that an invalidation removed could come back.
        self._token: str | bytes = new_token()

    def ask(
        self,
        pipeline: Pipeline,
        mode: Mode,
        seen: bytes | str,
        ttl: float,
        tags: Tags,
        expects_more_tags: bool,
    ) -> Item:
        args = (self._lock.token, self._token, seen, milliseconds(ttl), LOAD_ALLOWANCE * 1000, mode._value_)
        self._tags, self.held, self._asked_at = tags, self._hold(pipeline, tags), self._link.tier.clock.now()
        self._named_tags = len(tags)  # those that a reader knows
        self._log = pipeline.run_once(script.LOG_TAG, self._names.tag_log, "") if expects_more_tags else None
        self._refreshed_scope = [*filter(is_broad, tags)][-1] if mode is _FORCE else None
        return pipeline.run(script.CLAIM, self._keys, args)

    def resumed(
        self, token: str, tags: Tags, shard: int | None, tokens: bytes, asked_at: float
    ) -> "RedisFence":
        """In place of `ask` and `take`, where a claim for many keys has made the fence."""
        self._token, self._tags, self.tokens, self._asked_at = token, tags, tokens, asked_at
        self._named_tags, self._log, self._refreshed_scope, self.shard = len(tags), None, None, shard
        return self

    async def hold_again(self) -> None:
        """A broad tag was invalidated or lost since it was last held."""
        while self.held.is_in_doubt and self.held.tokens is not None:
            pipeline = self._link.pipeline()
            self.held, self._asked_at = self._hold(pipeline, self._tags), self._link.tier.clock.now()
            await pipeline.wait()

    def take(self, reply: int | list[Any]) -> bool:
        """False if Redis is too full to hold the tags."""
        if isinstance(reply, list):
            _, self._token, settle_ms, entry_id = reply
            self._former = entry_id if self._refreshed_scope else b""
            if settle_ms >= 0:
                self.settles_at = self._asked_at + settle_ms / 1000 + self._link.tier.settle_lead
        return self._adopt(self.held, self._asked_at) and (self._log is None or self._log.reply is not None)

    def renew(self, lock_ttl: float, if_outdated: Callable[[], None]) -> None:
        if self.verdict is not CURRENT:
            return
        pipeline = self._link.pipeline()
        args = (self._lock.token, self._token, milliseconds(lock_ttl), LOAD_ALLOWANCE * 1000)
        renewal = pipeline.run(script.RENEW, self._keys[1:], args)
        held, tokens = self._hold(pipeline, self._tags), self.tokens

        def on_reply(_: Pipeline) -> None:
            if _verdict(renewal, held, tokens) is OUTDATED and not self.has_committed:
                self.verdict = OUTDATED
                if_outdated()

        pipeline.then(on_reply)

    async def add_tags(self, tags: Tags) -> None:
        """There was no token to read before the load, so the log tells if one was invalidated since."""
        if self.verdict is not CURRENT:
            return
        # A load that did not expect them has only the position of some earlier moment, which errs safely.
        position = self._link.tier.log_position if self._log is None else self._log.reply
        pipeline, asked_at = self._link.pipeline(), self._link.tier.clock.now()
        held = self._hold(pipeline, tags)
        await pipeline.wait()
        if not self._adopt(held, asked_at):
            self.verdict = AWAY
            return
        self._tags += tags
        # An invalidation writes the log and then the token. We read the token and then the log. So if we
        # hold its new token, we also see it in the log.
        pipeline, log = self._link.pipeline(), self._names.tag_log
        logged = [pipeline.run_once(script.READ_TAG_LOG, log, position, tag) for tag in tags]
        await pipeline.wait()
        for item in logged:
            if item.reply is None or item.reply < 0:
                self.verdict = AWAY if item.reply is None else OUTDATED
                return
            if (settles_at := item.reply / 1e6 + self._link.tier.settle) > self._asked_at:
                self.tags_settle_at = min(self.tags_settle_at, settles_at)

    def inherit(self, tokens: dict[str, bytes], verdict: Verdict) -> None:
        if self.verdict is not CURRENT:
            return
        own = dict(zip(self._tags, split_tokens(self.tokens), strict=True))
        if verdict is CURRENT and any(own.get(tag, token) != token for tag, token in tokens.items()):
            verdict = OUTDATED
        if verdict is CURRENT:
            self._tags, self.tokens = tuple(own | tokens), b"".join((own | tokens).values())
        self.verdict = verdict

    async def commit(self, entry: Entry | None, *, announce: bool) -> Verdict:
        link, key, so_far = self._link, self._lock.key, self.verdict
        pipeline = link.pipeline()
        stored, expiry, tag_life = _packed(entry if so_far is CURRENT else None)
        args = (self._lock.token, self._token, stored, expiry, self._former)
        commit = pipeline.run(script.COMMIT, self._keys, args, len(stored))
        held = self._hold(pipeline, self._tags, tag_life)
        if len(self._tags) > self._named_tags:
            link.tier.known_tags.note(self._keys[0], self._names.tags(self._tags, self.shard or 0))
        if announce:
            link.tier.channel.announce(pipeline, keys=[key])
        else:
            pipeline.then(partial(_wake_waiters, link, key, commit))
        families = link.tier.change_families(pipeline, [Change("key", key)]) if self._refreshed_scope else ()
        await pipeline.wait()
        verdict = _verdict(commit, held, self.tokens)
        if families and any(item.reply is None for item in families):
            verdict = AWAY
        if verdict is not AWAY:
            self.has_committed = True
            self._lock.on_committed()
            if self._refreshed_scope:
                # A server that lost this would bring the former value back, as after an invalidation.
                link.tier.ledger.confirm([Change("key", key, self._refreshed_scope)])
        return verdict if so_far is CURRENT else so_far

    def _hold(self, pipeline: Pipeline, tags: Tags, life: float = 0) -> HeldTags:
        return self._link.tier.tag_holder.hold(pipeline, tags, self.shard or 0, life)

    def _adopt(self, held: HeldTags, asked_at: float) -> bool:
        if held.tokens is None:
            return False
        self.tokens += held.tokens
        if held.settles_in < math.inf:
            settles_at = asked_at + held.settles_in + self._link.tier.settle_lead
            self.tags_settle_at = min(self.tags_settle_at, settles_at)
        return True


def _refusal(reply: Any) -> Held | Denied | None:
    match reply:
        case [b"changed"]:
            return Denied.CHANGED
        case [b"resting"]:
            return Denied.RESTING
        case [b"held", holder, left]:
            return Held(holder, left / 1000)
    return None


def _packed(entry: Entry | None) -> tuple[bytes, int | str, float]:
    """An entry's bytes, its expiry in milliseconds if it has one, and the seconds that its tags must last."""
    if entry is None:
        return b"", 0, 0
    if entry.warm:
        return pack_entry(entry), "", _WARM_TAG_SECONDS
    life = entry.kept_until - entry.stored_at
    return pack_entry(entry), milliseconds(life), life


def _verdict(item: Item, held: HeldTags, tokens: bytes) -> Verdict:
    if item.reply is None or held.tokens is None:
        return AWAY
    return CURRENT if item.reply & _FENCE_STANDS and held.tokens == tokens else OUTDATED


def _wake_waiters(link: Link, key: str, item: Item, pipeline: Pipeline) -> None:
    if item.reply is not None and item.reply & _HAS_WAITERS:
        link.tier.channel.announce(link.pipeline(), released=[key])
