"""One load's lock in Redis, with its fence and the tokens of its tags. The core's `Lock` has the contract."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from msgspec import Struct

from asyncguard._core.entry import Entry
from asyncguard._core.lifetimes import REST, milliseconds
from asyncguard._core.scheduling import Waiter
from asyncguard._core.store import (
    AWAY,
    CURRENT,
    FORCE,
    OUTDATED,
    Change,
    Changed,
    Denial,
    Held,
    Mode,
    Resting,
    Verdict,
)
from asyncguard._core.tags import Tags, families_of, is_broad, key_tag
from asyncguard._redis import script
from asyncguard._redis.client.cluster import Unanswered, Unreachable
from asyncguard._redis.client.pipeline import Item, Pipeline
from asyncguard._redis.held_tags import LOAD_ALLOWANCE, HeldTags, Tokens
from asyncguard._redis.links.link import Link, Links
from asyncguard._redis.lookups import Lookups, Wanted, ask_for
from asyncguard._tokens import new_token, split_tokens, tick

FENCE_MS = b"%d" % (LOAD_ALLOWANCE * 1000)
_WARM_TAG_SECONDS = 30 * 86400
# The bits of what renew.lua, commit.lua and release.lua return.
_FENCE_STANDS, _HAS_WAITERS = 1, 2
_NEW_FENCE = 1  # what claim.lua returns for a key that was unused
# Messages wake a waiter. It polls in case one is lost, or if it may not subscribe.
_POLL, _POLL_UNSUBSCRIBED = 1.5, 0.05


class RedisLock(Struct, eq=False):
    links: Links
    link: Link
    key: str
    names: tuple[str, str, str]  # of the entry, the lock and the fence
    token: str  # that the lock holds
    may_be_held: bool = False
    claiming: Pipeline | None = None  # until that is answered
    verdict: Verdict = AWAY
    guard: str | bytes = ""  # what the fence holds
    tags: Tags = ()
    tokens: bytes = b""
    shard: int | None = None
    asked_at: float = 0  # on the clock of entries, like the next two
    settles_at: float = math.inf
    tags_settle_at: float = math.inf
    has_committed: bool = False
    _asked: int = 0  # a tick
    _has_more_tags: bool = False  # than a reader knows
    _log: Item | None = None  # the position of the tag log before the load
    _refreshed_scope: str | None = None
    _former: bytes = b""  # the id of the entry that a refresh replaces

    def passed_on(self) -> "RedisLock":
        successor = RedisLock(
            self.links, self.link, self.key, self.names, self.token, self.may_be_held, self.claiming
        )
        self.may_be_held = False
        return successor

    async def acquire(
        self, mode: Mode, seen: bytes | str | None, ttl: float, tags: Tags, expects_more_tags: bool
    ) -> Denial | None:
        link = self.link = self.links.current()
        # Those who ask after a wait may be the keys of one batch, which must hear together.
        tier, pipeline = link.tier, link.pipeline(not (self._asked or self.may_be_held))
        if tier.names.shards > 1:
            self.shard = tier.names.shard(self.names[0])
        # Always a new guard: with an old one, a fence that an invalidation removed could come back.
        self.guard, self.tags, self._asked, self.asked_at = new_token(), tags, tick(), tier.clock.now()
        args = (self.token, self.guard, seen or b"", math.ceil(ttl * 1000), FENCE_MS, mode._value_)
        claim = pipeline.run(script.CLAIM, self.names, args)
        held = tier.tag_holder.hold(pipeline, tags, self.shard or 0)
        wanted = ask_for(tier, pipeline, self.key, tags) if seen is None else None
        if tier.origin.mark:
            tier.read_data_position(pipeline)
        if expects_more_tags:
            self._log = pipeline.run_once(script.LOG_TAG, tier.names.tag_log, "")
        # Whether it runs or not, as a command may still run after its caller is cancelled.
        was_held, was_sent = self.may_be_held, not pipeline.is_sealed
        self.may_be_held, self.claiming = True, pipeline
        await link.send(pipeline).wait()
        self.claiming, reply = None, claim.reply

        if reply != _NEW_FENCE and not self._join_fence(reply, mode):
            is_answered = pipeline.succeeded and not isinstance(pipeline.refusal, Unanswered)
            self.may_be_held = was_held or (was_sent and not is_answered)
            return await self._denial(reply, pipeline, wanted, mode)
        if not self._take_fence(tokens := held.tokens(pipeline)):
            await self._hold_again(tokens)
        return None

    async def wait(self, seconds: float) -> None:
        link = self.links.current()
        # Redis tells us "held"; the holder releases; its message, on another connection, reaches us first.
        if link.listener.has_woken(self.key, self._asked):
            return
        waiter, poll = Waiter[None](), _POLL if link.listener.is_subscribed else _POLL_UNSUBSCRIBED
        alarm = link.alarms.set(link.loop, min(poll, seconds), waiter, waiter.resume)
        link.listener.listen(self.key, waiter)
        try:
            await waiter.wait()
        finally:
            alarm.cancel(waiter)
            link.listener.unlisten(self.key, waiter)

    def renew(self, lock_ttl: float, if_outdated: Callable[[], None]) -> None:
        if self.verdict is not CURRENT:
            return
        pipeline = self.link.pipeline()
        renewal = pipeline.run(
            script.RENEW, self.names[1:], (self.token, self.guard, milliseconds(lock_ttl), FENCE_MS)
        )
        held, tokens = self.link.tier.tag_holder.hold(pipeline, self.tags, self.shard or 0), self.tokens

        def on_reply(_: Pipeline) -> None:
            if _verdict(renewal, held.tokens(pipeline), tokens) is OUTDATED and not self.has_committed:
                self.verdict = OUTDATED
                if_outdated()

        pipeline.then(on_reply)

    async def add_tags(self, tags: Tags) -> None:
        """There was no token to read before the load, so the log tells if one was invalidated since."""
        if self.verdict is not CURRENT:
            return
        tier = self.link.tier
        # A load that did not expect them has only the position of some earlier moment, which errs safely.
        position = tier.log_position if self._log is None else self._log.reply
        asked_at = tier.clock.now()
        if (tokens := await self._hold_now(tags)) is None:
            self.verdict = AWAY
            return
        self._take_tokens(tokens, asked_at)
        self.tags, self._has_more_tags = self.tags + tags, True
        # An invalidation writes the log and then the token. We read the token and then the log. So if we
        # hold its new token, we also see it in the log.
        pipeline = self.link.pipeline()
        logged = [pipeline.run_once(script.READ_TAG_LOG, tier.names.tag_log, position, tag) for tag in tags]
        await pipeline.wait()
        for item in logged:
            if item.reply is None or item.reply < 0:
                self.verdict = AWAY if item.reply is None else OUTDATED
                return
            if (settles_at := item.reply / 1e6 + tier.settle) > self.asked_at:
                self.tags_settle_at = min(self.tags_settle_at, settles_at)

    def inherit(self, tokens: dict[str, bytes], verdict: Verdict) -> None:
        if self.verdict is not CURRENT:
            return
        own = dict(zip(self.tags, split_tokens(self.tokens), strict=True))
        if verdict is CURRENT and any(own.get(tag, token) != token for tag, token in tokens.items()):
            verdict = OUTDATED
        if verdict is CURRENT:
            self.tags, self.tokens = tuple(own | tokens), b"".join((own | tokens).values())
            self._has_more_tags |= len(self.tags) > len(own)
        self.verdict = verdict

    def commit(
        self, entry: Entry | None, on_verdict: Callable[[Verdict], None], announce: bool, waits: bool
    ) -> Awaitable[object] | None:
        if not self.guard:
            on_verdict(AWAY)
            return None
        link, tier = self.link, self.link.tier
        expiry: int | str
        stored, expiry, life = b"", 0, 0.0
        if entry is not None and self.verdict is CURRENT:
            stored, life = tier.pack(entry), entry.kept_until - entry.stored_at
            expiry, life = ("", _WARM_TAG_SECONDS) if entry.warm else (math.ceil(life * 1000), life)
        pipeline, args = link.pipeline(True), (self.token, self.guard, stored, expiry, self._former)
        item = pipeline.run(script.COMMIT, self.names, args, len(stored))
        held = tier.tag_holder.hold(pipeline, self.tags, self.shard or 0, life)
        if self._has_more_tags:
            tier.known_tags.note(self.names[0], tier.names.tags(self.tags, self.shard or 0))
        announced = self._announce(pipeline) if announce else None
        pipeline.then(partial(self._on_committed, item, held, announced, self.verdict, on_verdict))
        link.send(pipeline)
        return pipeline.wait() if waits else pipeline.wait_until_written()

    def release(self, *, rest: float = 0, has_failed: bool = False) -> None:
        if self.may_be_held:
            self.may_be_held = False
            if (link := self.links.if_open(asyncio._get_running_loop() or self.link.loop)) is None:
                return
            if self.claiming is None or self.claiming.loop is not link.loop:
                self._send_release(link, rest, has_failed)
            else:  # The claim may have to be sent again, and must not be overtaken.
                self.claiming.then(lambda _: self._send_release(link, rest, has_failed))

    def _join_fence(self, reply: list[Any] | None, mode: Mode) -> bool:
        """Whether the lock is ours, and there was a fence already."""
        if reply is None or reply[0] != b"fence":
            return False
        _, self.guard, settle_ms, entry_id = reply
        if mode is FORCE:
            self._former, self._refreshed_scope = entry_id, [*filter(is_broad, self.tags)][-1]
        if settle_ms >= 0:
            self.settles_at = self.asked_at + settle_ms / 1000 + self.link.tier.settle_lead
        return True

    def _take_fence(self, tokens: Tokens | None) -> bool:
        if tokens is None or tokens.is_in_doubt or (self._log is not None and self._log.reply is None):
            return False
        self._take_tokens(tokens, self.asked_at)
        self.verdict = CURRENT
        return True

    async def _hold_again(self, tokens: Tokens | None) -> None:
        """A broad tag was invalidated or lost since it was last held. Or Redis is too full to hold it."""
        while tokens is not None and tokens.is_in_doubt:
            self.asked_at = self.link.tier.clock.now()
            tokens = await self._hold_now(self.tags)
        if not self._take_fence(tokens):
            self.release()
            await self._go_without()

    def _take_tokens(self, tokens: Tokens, asked_at: float) -> None:
        self.tokens += tokens.joined
        if tokens.settles_in < math.inf:
            settles_at = asked_at + tokens.settles_in + self.link.tier.settle_lead
            self.tags_settle_at = min(self.tags_settle_at, settles_at)

    async def _hold_now(self, tags: Tags) -> Tokens | None:
        pipeline = self.link.pipeline()
        held = self.link.tier.tag_holder.hold(pipeline, tags, self.shard or 0)
        await pipeline.wait()
        return held.tokens(pipeline)

    async def _denial(
        self, reply: Any, pipeline: Pipeline, wanted: Wanted | None, mode: Mode
    ) -> Denial | None:
        match reply:
            case [b"resting"]:
                return Resting()
            case [b"held", holder, left]:
                return Held(holder, left / 1000)
        # A slot that is moving refuses the script, and still serves its entries.
        if wanted is not None and mode.may_be_denied and pipeline.reads[wanted[0]]:
            Lookups.answer_from(self.link, pipeline, wanted, looked := self.link.loop.create_future())
            return Changed(await looked, self._asked, self.asked_at - self.link.tier.clock.offset)
        if reply is not None:
            return Changed()
        await self._go_without()
        return None

    async def _go_without(self) -> None:
        self.guard, self.tokens, self.shard, self.settles_at = "", b"", None, math.inf
        self.link.tier.status.check_credentials()
        await asyncio.sleep(0)  # those who missed in the same turn join before the load begins

    def _announce(self, pipeline: Pipeline) -> Sequence[Item]:
        """Gives the changes of the key's families, which only a refresh makes."""
        families = families_of(key_tag(self.key)) if self._refreshed_scope else ()
        return self.link.tier.channel.announce(pipeline, keys=[self.key], families=families)

    def _on_committed(
        self,
        item: Item,
        held: HeldTags,
        announced: Sequence[Item] | None,
        so_far: Verdict,
        on_verdict: Callable[[Verdict], None],
        pipeline: Pipeline,
    ) -> None:
        verdict = _verdict(item, held.tokens(pipeline), self.tokens)
        if announced is None:
            if item.reply != _FENCE_STANDS:
                self._wake_waiters(self.link, item)
        elif self._refreshed_scope and any(call.reply is None for call in announced):
            verdict = AWAY
        if verdict is not AWAY:
            self.has_committed, self.may_be_held = True, False
            if self._refreshed_scope:
                # A server that lost this would bring the former value back, as after an invalidation.
                self.link.tier.ledger.confirm([Change("key", self.key, self._refreshed_scope)])
        on_verdict(verdict if so_far is CURRENT else so_far)

    def _send_release(self, link: Link, rest: float = 0, has_failed: bool = False) -> None:
        pipeline = link.pipeline()
        args = (self.token, milliseconds(rest), milliseconds(REST) if has_failed else 0)
        item = pipeline.run(script.RELEASE, self.names[1:], args)

        def on_reply(_: Pipeline) -> None:
            self._wake_waiters(link, item)
            if item.reply is None and (not pipeline.succeeded or isinstance(pipeline.refusal, Unreachable)):
                link.when_up(partial(self._send_release, link))

        pipeline.then(on_reply)

    def _wake_waiters(self, link: Link, item: Item) -> None:
        if item.reply is not None and item.reply & _HAS_WAITERS:
            link.tier.channel.announce(link.pipeline(), released=[self.key])


def _verdict(item: Item, now: Tokens | None, before: bytes) -> Verdict:
    if item.reply is None or now is None:
        return AWAY
    return CURRENT if item.reply & _FENCE_STANDS and now.joined == before else OUTDATED
