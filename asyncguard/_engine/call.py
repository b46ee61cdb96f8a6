"""One call that wants one key, and what it has found so far."""

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from asyncguard._engine.policy import Policy
from asyncguard._pure.codec import Undecodable
from asyncguard._pure.entry import Entry
from asyncguard._pure.lifetimes import REST
from asyncguard._pure.tokens import tick
from asyncguard._tiers.redis.lookups import REJECTED, Found
from asyncguard._tiers.redis.warmth import is_kept_warm

if TYPE_CHECKING:
    from asyncguard._engine.claim import Claim
    from asyncguard._engine.engine import Engine

# The load whose loader is running in this context.
LOADING: ContextVar["Claim | None"] = ContextVar("asyncguard load", default=None)


class Call:
    """`entry` and `value` are the last usable ones found: not invalidated, but perhaps expired."""

    entry: Entry | None = None
    value: Any = None
    since = 0  # the tick at which the entry was known to be valid
    mark: bytes | str = b""  # of whatever Redis had under the key, usable or not
    from_memory = False
    rest_until = 0.0
    is_rejected = False
    is_reload = False  # it wants a new load, however fresh the entry is
    is_refresh = False  # and it voids the loads under way

    def __init__(
        self, engine: "Engine", policy: Policy, key: str, tags: tuple[str, ...], member: bytes | None = None
    ) -> None:
        self.engine = engine
        self.policy = policy
        self.key = key
        self.tags = tags
        self.member = member
        self.began = tick()

    async def look(self, *, in_memory: bool = True) -> None:
        engine, policy, key = self.engine, self.policy, self.key
        self.entry, self.value, self.mark, self.rest_until = None, None, b"", 0.0
        self.since = tick()
        copy = engine.memory.get(key) if in_memory else None
        self.from_memory = copy is not None and policy.accepts(copy.entry, self.tags)
        if copy is not None and self.from_memory:
            self.rest_until = copy.rest_until
            shared = copy.make if copy.reader is policy else None
            self._open(copy.entry, shared)
            copy.hits += 1
        if self.entry is None and engine.redis is not None:
            self.from_memory = False
            lookups = engine.redis.link().lookups()
            guard = policy.filter.shared if policy.filter else None
            found = await lookups.one(key, self.tags, guard, self.member)
            self.take(found, lookups.since)
        elif self.entry is None and self.member and policy.filter:
            self.is_rejected = not policy.filter.local.may_contain(self.member)
        if self.entry is not None and self.entry.warm:
            await self._prolong_if_warm(self.entry)

    def take(self, found: Found, since: int) -> None:
        """Take what Redis has answered."""
        self.since = since
        if type(found) is Entry:
            self.mark = found.mark
            if found.version == self.policy.version and self._open(found):
                self.engine.remember(self.key, found, self.policy, self.value, since)
        elif type(found) is bytes:
            self.mark = found
        self.is_rejected = found is REJECTED

    def is_fresh(self) -> bool:
        return self.entry is not None and self.engine.clock.now() < self.entry.renew_at and not self.is_reload

    def can_be_served(self) -> bool:
        """Whether the entry will do while somebody reloads it."""
        return self.entry is not None and self.engine.clock.now() < self.entry.stale_until

    def can_hide_an_error(self) -> bool:
        return self.entry is not None and self.engine.clock.now() < self.entry.error_until

    def is_stale(self) -> bool:
        return self.entry is not None and self.engine.clock.now() >= self.entry.fresh_until

    def serve(self) -> Any:
        if self.is_stale():
            self.policy.stale += 1
        elif self.from_memory:
            self.policy.memory_hits += 1
        else:
            self.policy.redis_hits += 1
        return self.value

    def _open(self, entry: Entry, make: Any = None) -> bool:
        self.mark = entry.mark
        try:
            self.value = make() if make else self.policy.decode(entry, self.key)
        except Undecodable:
            return False
        self.entry = entry
        return True

    async def _prolong_if_warm(self, entry: Entry) -> None:
        engine = self.engine
        if self.is_fresh():
            return
        if self.key in engine.warm_keys or (
            engine.redis and await is_kept_warm(engine.redis.link(), self.key)
        ):
            # Only this process's copy changes, so `ttl` applies again a moment after the last keeper stops.
            until = entry.renew_at = entry.fresh_until = engine.clock.now() + REST
            entry.stale_until = max(entry.stale_until, until)
            entry.error_until = max(entry.error_until, until)
            engine.memory.prolong(self.key, entry, REST)
