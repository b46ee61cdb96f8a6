"""What a function or rule counts, and the frozen records that `cache.stats()` makes of it."""

import enum
import itertools
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

LOAD_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)


class _Frozen(dict[Any, Any]):
    """Unlike a mapping proxy, it survives `dataclasses.asdict`, pickling and JSON encoders."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("statistics cannot be changed")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return _Frozen, (dict(self),)


@dataclass(frozen=True)
class LoaderStats:
    """Totals of one function or rule in this process."""

    memory_hits: int
    redis_hits: int
    merged: int  # callers served by another caller's load, here or in another process
    stale: int  # answers past their ttl
    rejected: int  # ids that the filter turned away
    shed: int  # calls that were `Overloaded`, and requests that got 503 for it
    mismatches: int  # entries that `verify` found outdated
    loads: int
    loads_ended: int
    absent: int  # loads that found no row
    errors: int  # loads that raised
    hidden_errors: int  # of those, the ones that an older value stood in for
    unstored: Mapping[str, int]  # loaded values that were not stored, by reason
    load_seconds: float
    load_times: Mapping[float, int]  # loads that took at most so many seconds, cumulative


@dataclass(frozen=True)
class Stats:
    """What one cache has counted in this process, with one `LoaderStats` for each function and rule."""

    loaders: Mapping[str, LoaderStats]
    redis: Literal["none", "unused", "up", "away"]
    outages: int
    queued: int  # invalidations and additions that wait for Redis
    memory_entries: int
    memory_bytes: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "loaders", _Frozen(self.loaders))


class Source(enum.Enum):
    """Where an answer came from."""

    NOWHERE = enum.auto()
    MEMORY = enum.auto()
    STORE = enum.auto()
    RIVAL = enum.auto()  # no answer: the key holds another variant
    FILTER = enum.auto()  # which has rejected the id
    FLIGHT = enum.auto()  # another caller's load in this process
    FLEET = enum.auto()  # a load in another process, which the caller waited for


NOWHERE, MEMORY, STORE, RIVAL, FILTER, FLIGHT, FLEET = Source


class Unstored(enum.Enum):
    TOO_LARGE = "too large"
    TOO_MANY_TAGS = "too many tags"
    OTHER_ID = "answered under another id"
    UNENCODABLE = "unencodable"
    NO_LIFETIME = "no lifetime"
    INVALIDATED = "invalidated"
    INNER = "inner call not stored"
    TRANSACTION = "seen by its transaction alone"
    AWAY = "Redis away or full"


class Tally:
    """A count that only rises. Any thread may `add` one or, which is faster still, take `next(counter)`."""

    __slots__ = ("_offset", "add", "counter")

    def __init__(self) -> None:
        self.counter = itertools.count()
        self._offset = 0
        self.add = self.counter.__next__

    def __int__(self) -> int:
        # Only its repr, "count(42)", tells where it stands without moving it.
        return int(repr(self.counter)[6:-1]) + self._offset

    def add_many(self, count: int) -> None:
        self._offset += count

    def reset(self) -> None:
        self._offset -= int(self)


class Counters:
    """What one function or rule has counted. Each event is counted once it is certain."""

    def __init__(self) -> None:
        self.memory_hits, self.redis_hits, self.rejected = Tally(), Tally(), Tally()
        self.reset()

    def reset(self) -> None:
        for tally in (self.memory_hits, self.redis_hits, self.rejected):
            tally.reset()
        self.merged = self.stale = self.shed = self.loads = self.absent = self.errors = self.hidden_errors = 0
        self.mismatches = 0
        self.unstored: Counter[str] = Counter()
        self.load_seconds = 0.0
        self.load_times = [0] * (len(LOAD_BUCKETS) + 1)

    def count_answer(self, source: Source, is_stale: bool) -> None:
        self.stale += is_stale
        if source is FLIGHT or source is FLEET:
            self.merged += 1
        elif source is FILTER:
            self.rejected.add()
        elif not is_stale:
            (self.memory_hits if source is MEMORY else self.redis_hits).add()

    def count_shed(self) -> None:
        self.shed += 1

    def count_mismatch(self) -> None:
        self.mismatches += 1

    def count_load(self, times: int = 1) -> None:
        self.loads += times

    def time_load(self, duration: float, times: int = 1) -> None:
        self.load_seconds += duration * times
        self.load_times[bisect_left(LOAD_BUCKETS, duration)] += times

    def count_absent(self, times: int = 1) -> None:
        self.absent += times

    def count_error(self) -> None:
        self.errors += 1

    def count_hidden_error(self) -> None:
        self.hidden_errors += 1

    def count_unstored(self, reason: str) -> None:
        self.unstored[reason] += 1

    def times_unstored(self, reason: Unstored) -> int:
        return self.unstored[reason.value]


def total(group: Sequence[Counters]) -> LoaderStats:
    summed = LoaderStats.__annotations__.keys() - {"loads_ended", "unstored", "load_seconds", "load_times"}
    times = [sum(bucket) for bucket in zip(*(counters.load_times for counters in group), strict=True)]
    return LoaderStats(
        **{name: sum(int(getattr(counters, name)) for counters in group) for name in summed},
        loads_ended=sum(times),
        unstored=_Frozen(sum((counters.unstored.copy() for counters in group), Counter[str]())),
        load_seconds=sum(counters.load_seconds for counters in group),
        load_times=_Frozen(zip(LOAD_BUCKETS, itertools.accumulate(times), strict=False)),
    )
