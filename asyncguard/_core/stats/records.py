"""The frozen records that `cache.stats()` gives, and the words in them. `counters.py` does the counting."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn, TypeAlias

LOAD_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)
_ENOUGH_RELOADS, _ENOUGH_CALLS = 20, 100

Cause: TypeAlias = Literal["cold", "expired", "invalidated", "evicted", "Redis away", "refresh"]


class FrozenDict(dict[Any, Any]):
    """Unlike a mapping proxy, it survives `dataclasses.asdict`, pickling and JSON encoders."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("statistics cannot be changed")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


@dataclass(frozen=True)
class LoaderStats:
    """What one function or rule has counted in this process. A batch counts each id as a call.

    Each call is in exactly one of the fields from `memory_hits` to `missed`.

    Attributes:
        calls: All calls of the function, or requests under the rule.
        memory_hits: Calls that got a fresh value from memory.
        redis_hits: Calls that got a fresh value from Redis.
        merged: Calls that got the value of another caller's load, in this process or another.
        stale: Calls that got a value past its `ttl`.
        rejected: Calls whose id the filter turned away.
        shed: Calls that raised `Overloaded`, and requests that got 503 for it.
        bypassed: Calls that went past the cache, by reason.
        missed: The other calls. They ran the loader themselves, got an error, were cancelled, or
            are still waiting.
        loads: Loads begun.
        load_causes: The same by cause: `cold`, `expired`, `invalidated`, `evicted`, `Redis away` or
            `refresh`.
        loads_ended: Loads that have ended, in any way.
        absent: Loads that found no row.
        errors: Loads that raised.
        hidden_errors: Those errors for which an older value was served.
        mismatches: Entries that `verify` found outdated.
        unstored: Loaded values that were not stored, by reason.
        load_seconds: The total time of the loads that have ended.
        load_times: How many loads took at most so many seconds, from 0.001 to 10.
        running: Loads that are running now.
        queued: Loads that the limit holds back now.
        waiters: Callers that wait for another caller's load now.
        limit: The most loads that may run at once now. Under overload it is below `max_loads`.
        reloads: Loads of one key after an invalidation, of a value that this process had in memory.
        same_values: Those of them that brought back the same value.
        cache_seconds: The total time that single calls have spent on hits in Redis, and on storing.
        coarse: Under `watch`, how many loads have depended on more of a table than the rows that they read.
            Each key names the table, the reason and the query.
    """

    calls: int
    memory_hits: int
    redis_hits: int
    merged: int
    stale: int
    rejected: int
    shed: int
    bypassed: Mapping[str, int]
    missed: int
    loads: int
    load_causes: Mapping[str, int]
    loads_ended: int
    absent: int
    errors: int
    hidden_errors: int
    mismatches: int
    unstored: Mapping[str, int]
    load_seconds: float
    load_times: Mapping[float, int]
    running: int
    queued: int
    waiters: int
    limit: int | None
    reloads: int = 0
    same_values: int = 0
    cache_seconds: float = 0.0
    coarse: Mapping[str, int] = field(default_factory=FrozenDict)

    @property
    def advice(self) -> tuple[str, ...]:
        """Sentences on what seems wrong, once there have been enough calls to tell."""
        found = []
        if self.reloads >= _ENOUGH_RELOADS and 2 * self.same_values > self.reloads:
            found.append(
                f"{self.same_values / self.reloads:.0%} of its reloads bring back the same value: narrow what"
                " invalidates it, or give watch the busy columns in ignore="
            )
        answered = (self.hit_rate or 0) * self.calls
        is_mostly_set = 2 * self.load_causes.get("refresh", 0) > self.loads  # which hides what a load costs
        if self.loads_ended >= _ENOUGH_RELOADS and self.calls >= _ENOUGH_CALLS and not is_mostly_set:
            saved = answered * self.load_seconds / self.loads_ended
            if self.cache_seconds > saved:
                found.append(
                    f"caching has cost {self.cache_seconds:.2g} s and saved {saved:.2g} s: leave it uncached"
                )
        return tuple(found)

    @property
    def hit_rate(self) -> float | None:
        """The share of all calls that the cache answered, bypasses included. None before the first call."""
        answered = self.memory_hits + self.redis_hits + self.merged + self.stale + self.rejected
        return answered / self.calls if self.calls else None


@dataclass(frozen=True)
class Stats:
    """What one cache has counted in this process. `dataclasses.asdict` makes it ready for JSON.

    Attributes:
        loaders: By the name of each function, and the pattern of each rule.
        redis: `none` for a cache without one, `unused` before the first call, and then `up` or `away`.
        outages: The times that Redis went away.
        invalidations: Those that this process has made, by kind: `key`, `tag`, or `table` for `watch`.
        queued: Invalidations and filter additions that wait for Redis now.
        memory_entries: The entries in this process's memory now.
        memory_bytes: Their size.
        changed_tables: How often this process has invalidated a watched table or rows of it, by its name.
    """

    loaders: Mapping[str, LoaderStats]
    redis: Literal["none", "unused", "up", "away"]
    outages: int
    invalidations: Mapping[str, int]
    queued: int
    memory_entries: int
    memory_bytes: int
    changed_tables: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "loaders", FrozenDict(self.loaders))
        object.__setattr__(self, "invalidations", FrozenDict(self.invalidations))
        object.__setattr__(self, "changed_tables", FrozenDict(self.changed_tables))


class Source(enum.Enum):
    """Where an answer came from."""

    NOWHERE = enum.auto()
    MEMORY = enum.auto()
    STORE = enum.auto()
    OTHER_VARIANT = enum.auto()  # no answer: the key holds another variant
    FILTER = enum.auto()  # which has rejected the id
    FLIGHT = enum.auto()  # another caller's load in this process
    FLEET = enum.auto()  # a load in another process, which the caller waited for


NOWHERE, MEMORY, STORE, OTHER_VARIANT, FILTER, FLIGHT, FLEET = Source


class Unstored(enum.Enum):
    TOO_LARGE = "too large"
    TOO_MANY_TAGS = "too many tags"
    OTHER_ID = "answered under another id"
    UNENCODABLE = "unencodable"
    NO_LIFETIME = "no lifetime"
    INVALIDATED = "invalidated"
    INNER = "inner call not stored"
    TRANSACTION = "seen by its transaction alone"
    LOCK = "took a lock"
    CHOICE = "session may choose a tenant"
    UNWATCHED = "read what is not watched"
    AWAY = "Redis away or full"
