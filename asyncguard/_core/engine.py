"""What the features of one cache share: its reader, its jobs, its partition and its statistics."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Protocol

from asyncguard._core.context.dependencies import recall
from asyncguard._core.context.nesting import FRAME, Frame, enclosing_loads, has_written
from asyncguard._core.context.partition import portable
from asyncguard._core.jobs import Jobs
from asyncguard._core.lifetimes import Clock, Waves
from asyncguard._core.limits.limit import Limit
from asyncguard._core.limits.slots import resize
from asyncguard._core.memory.tier import Memory
from asyncguard._core.policy import Policy
from asyncguard._core.read import Reader, require_asyncio
from asyncguard._core.scheduling import Alarms
from asyncguard._core.stats.records import Stats
from asyncguard._core.stats.registry import Registry
from asyncguard._core.stats.tracing import Tracing
from asyncguard._core.store import Change, Store
from asyncguard._core.tags import Tags, user_tag
from asyncguard._core.tiers import Delays, Tiers
from asyncguard._core.variants import Origin, Terms
from asyncguard._keys import escape
from asyncguard._options import CacheOptions


class Engine:
    """It outlives `configure`, which replaces all that `use` sets. So read those anew for each call."""

    def __init__(self, owner: object) -> None:
        self._owner = owner  # which configures it, and so must live as long as any function that uses it
        self.jobs = Jobs()
        self.on_open: list[Callable[[], Awaitable[None]]] = []  # checks that may stop the application
        self.on_closed: list[Callable[[], None]] = []
        self.tracing = Tracing()
        self.origin = Origin()
        self._policies = Registry()
        self._warm_keys: Counter[str] = Counter()  # with how many keepers
        self._limit = Limit()
        self._invalidations: Counter[str] = Counter()
        self._changed_tables: Counter[str] = Counter()
        self._times_opened = 0

    def use(self, options: CacheOptions, memory: Memory, store: Store, clock: Clock) -> None:
        self.options = options
        self.partition = None if options.partition is None else portable(options.partition)
        # One test for both, as a memory hit can afford no second.
        self.partitions_or_verifies = self.partition is not None or options.verify > 0
        self.memory = memory
        for policy in self.living_policies():
            policy.shortcuts.clear()  # They lead into the former memory.
        self.clock = clock
        self.tiers = Tiers(
            options,
            memory,
            store,
            clock,
            self._warm_keys,
            self._invalidations,
            self._changed_tables,
            Waves(options.settle),
            Alarms(),
            self.tracing,
            self.origin,
            Delays(options.redis_timeout),
        )
        self.reader = Reader(self.tiers, self.jobs, self._limit)
        resize(self._limit, options.max_loads)

    def register(self, policy: Policy) -> Policy:
        """Include it in the statistics."""
        self._policies.add(policy)
        return policy

    def living_policies(self) -> list[Policy]:
        return self._policies.living()

    def is_in_use(self) -> bool:
        """Whether a call that is made here reads and fills the cache."""
        frame = FRAME.get()
        return self.options.enabled and (frame is None or not (self in frame.bypassed or has_written()))

    def reason_for_bypass(self) -> str:
        """Where it is not in use."""
        if not self.options.enabled:
            return "enabled=False"
        frame = FRAME.get()
        return "cache.bypass()" if frame is not None and self in frame.bypassed else "transaction has written"

    def recall(self, frame: Frame | None, key: str, policy: Policy, terms: Terms) -> Callable[[], Any] | None:
        """As `memory.hit`, for a call that has variants, or is inside a load, a bypass or a transaction."""
        if frame is not None and (self in frame.bypassed or has_written()):
            return None
        return recall(self.tiers, policy, None if frame is None else frame.dependencies(), terms, key)

    def add_tags(self, names: Iterable[str]) -> None:
        """Tag the value of this cache's innermost load around the caller, if there is one."""
        if load := next((load for load in enclosing_loads() if load.tiers is self.tiers), None):
            load.request.policy.expects_late_tags = True
            load.dependencies.add_tags(self.tags(names, of_key=load.request.key))

    def prefix(self) -> str:
        """What the partition puts before every key and tag."""
        return "" if self.partition is None else escape(self.partition()) + ":"

    def tags(self, names: Iterable[str], *, of_key: str | None = None) -> Tags:
        """After a load, give its key: the loader may have switched the partition."""
        prefix = self.prefix() if of_key is None or self.partition is None else of_key[: of_key.find(":") + 1]
        return tuple([user_tag(prefix, name) for name in names])

    def given_tags(self, given: Any) -> Tags:
        """For the argument `tags=`. An id counts as its text, but no invalidation could name a list."""
        names = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
        if any(isinstance(name, Iterable) and not isinstance(name, str) for name in names):
            raise TypeError(f"tags= takes a string or a list of strings, not {given!r}")
        return self.tags(names)

    async def invalidate_tags(self, tags: Iterable[str]) -> bool:
        return await self.tiers.change([Change("tag", tag) for tag in tags])

    @property
    def warm_key_count(self) -> int:
        return len(self._warm_keys)

    def count_keeper(self, key: str, change: int) -> None:
        """One more, or one less, keeps the key warm in this process."""
        self._warm_keys[key] += change
        if self._warm_keys[key] <= 0:
            del self._warm_keys[key]

    def stats(self) -> Stats:
        health = self.tiers.store.health()
        return Stats(
            loaders=self._policies.totals(),
            redis=health.state,
            outages=health.outages,
            invalidations=self._invalidations,
            queued=health.queued,
            memory_entries=len(self.memory),
            memory_bytes=self.memory.weight,
            changed_tables=self._changed_tables,
        )

    def reset_policies(self) -> None:
        self._invalidations.clear()
        self._changed_tables.clear()
        self._policies.reset()

    async def open(self) -> None:
        """Connect and start the jobs, and wait for neither."""
        require_asyncio()
        self.tiers.store.open()  # first, as it raises if the address cannot be had
        for check in self.on_open:
            await check()
        self._times_opened += 1
        self.jobs.open()

    async def close(self) -> None:
        self._times_opened -= 1
        if not self._times_opened:
            await self.jobs.stop()
            await self.tiers.store.close()
            self.memory.clear()
            for callback in self.on_closed:
                callback()

    def forget_parent(self) -> object:
        """In the child of a fork. Gives what was inherited, which must never be finalised."""
        inherited = (self.reader, vars(self.jobs).copy())
        self._times_opened, self._warm_keys = 0, Counter()
        self.jobs.forget_tasks()
        self._policies.forget_mutex()
        self.reset_policies()
        self._limit = Limit()
        for policy in self.living_policies():
            policy.limit.forget_loads()
        return inherited


class HasEngine(Protocol):
    """A `Cache`, to a feature that must not import it."""

    @property
    def _engine(self) -> Engine: ...
