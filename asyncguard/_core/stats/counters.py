"""What a function or rule counts. `stats.py` has the frozen records that are made of it."""

import itertools
import math
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from asyncguard._core.limits.limit import FunctionLimit
from asyncguard._core.stats.records import (
    FILTER,
    FLEET,
    FLIGHT,
    LOAD_BUCKETS,
    STORE,
    Cause,
    FrozenDict,
    LoaderStats,
    Source,
    Unstored,
)

_PLAIN_NAME = re.compile(r"[\w.-]{1,48}", re.ASCII)
_MOST_COARSE, _LONGEST_QUERY = 30, 300
_FREE_NAMES, _MOST_NAMES = 10, 30
_SIGHTINGS_TO_EARN_A_NAME, _MOST_CANDIDATES = 10, 1000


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


class ClientNames:
    """Labels for names that clients choose, of which there must be few.

    The first get one at once. Later ones must recur, so that junk leaves room for a header that matters.
    """

    def __init__(self) -> None:
        self._labels: dict[tuple[str, str], str] = {}
        self._candidates: Counter[tuple[str, str]] = Counter()

    def label(self, kind: str, name: str) -> str:
        if (label := self._labels.get((kind, name))) is not None:
            return label
        if len(self._labels) < _MOST_NAMES and _PLAIN_NAME.fullmatch(name) and self._is_earned(kind, name):
            return self._labels.setdefault((kind, name), f"{kind}:{name}")
        return f"{kind}:*"

    def _is_earned(self, kind: str, name: str) -> bool:
        if len(self._candidates) >= _MOST_CANDIDATES:
            self._candidates.clear()
        self._candidates[kind, name] += 1
        return len(self._labels) < _FREE_NAMES or self._candidates[kind, name] >= _SIGHTINGS_TO_EARN_A_NAME


class Counters:
    """A call is counted as it comes in: in `memory_hits` if a fast path answers it, in `bypassed`, or else
    in `reads`. So no call is left out, however it ends. Every other event is counted once it is certain.
    """

    def __init__(self) -> None:
        self.memory_hits, self.reads, self.redis_hits, self.rejected = Tally(), Tally(), Tally(), Tally()
        self.waits_begun, self.waits_ended = Tally(), Tally()
        self.reset()

    def reset(self) -> None:
        for tally in (self.memory_hits, self.reads, self.redis_hits, self.rejected):
            tally.reset()
        self.reads_from_memory = self.merged = self.stale = self.shed = 0
        self.absent = self.errors = self.hidden_errors = self.mismatches = 0
        self.bypassed: Counter[str] = Counter()
        self.load_causes: Counter[str] = Counter()
        self.unstored: Counter[str] = Counter()
        self.coarse: Counter[str] = Counter()
        self.reloads = self.same_values = 0
        self.load_seconds = self.cache_seconds = 0.0
        self.load_times = [0] * (len(LOAD_BUCKETS) + 1)
        self.client_names = ClientNames()

    def add(self, other: "Counters") -> None:
        for name, count in vars(other).items():
            if isinstance(count, Tally):
                getattr(self, name).add_many(int(count))
            elif isinstance(count, int | float | Counter):
                setattr(self, name, getattr(self, name) + count)
        self.load_times = [sum(pair) for pair in zip(self.load_times, other.load_times, strict=True)]
        self.coarse = Counter(dict(self.coarse.most_common(_MOST_COARSE)))

    def count_answer(self, source: Source, is_stale: bool) -> None:
        """For a call that is in `reads`."""
        if is_stale:
            self.stale += 1
        elif source is STORE:
            next(self.redis_hits.counter)
        elif source is FLIGHT or source is FLEET:
            self.merged += 1
        elif source is FILTER:
            self.rejected.add()
        else:
            self.reads_from_memory += 1

    def count_bypass(self, reason: str, times: int = 1) -> None:
        self.bypassed[reason] += times

    def count_shed(self) -> None:
        self.shed += 1

    def count_mismatch(self) -> None:
        self.mismatches += 1

    def count_loads(self, causes: Iterable[Cause]) -> None:
        self.load_causes.update(causes)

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

    def count_coarse(self, table: str, why: str, query: str) -> None:
        """A load depends on more of the table than the rows that it has read. The query has no values."""
        remark = f"{table}: {why}, in {query[:_LONGEST_QUERY]}"
        if remark in self.coarse or len(self.coarse) < _MOST_COARSE:
            self.coarse[remark] += 1

    def times_unstored(self, reason: Unstored) -> int:
        return self.unstored[reason.value]


def total(group: Sequence[Counters], limits: set[FunctionLimit[Any]]) -> LoaderStats:
    def summed(name: str) -> int:
        return sum(int(getattr(counters, name)) for counters in group)

    def split(name: str) -> FrozenDict:
        return FrozenDict(sum((getattr(counters, name).copy() for counters in group), Counter[str]()))

    # Endings are read before beginnings, so that a call in another thread cannot make a difference negative.
    ended = {name: summed(name) for name in ("redis_hits", "merged", "stale", "rejected", "shed")}
    from_memory, waits_ended = summed("reads_from_memory"), summed("waits_ended")
    fast_hits, reads, bypassed = summed("memory_hits"), summed("reads"), split("bypassed")
    times = [sum(bucket) for bucket in zip(*(counters.load_times for counters in group), strict=True)]
    causes, size = split("load_causes"), sum(limit.size for limit in limits)
    return LoaderStats(
        calls=fast_hits + reads + sum(bypassed.values()),
        memory_hits=fast_hits + from_memory,
        **ended,
        bypassed=bypassed,
        missed=reads - from_memory - sum(ended.values()),
        loads=sum(causes.values()),
        load_causes=causes,
        loads_ended=sum(times),
        **{
            name: summed(name)
            for name in ("absent", "errors", "hidden_errors", "mismatches", "reloads", "same_values")
        },
        unstored=split("unstored"),
        load_seconds=sum(counters.load_seconds for counters in group),
        cache_seconds=sum(counters.cache_seconds for counters in group),
        coarse=split("coarse"),
        load_times=FrozenDict(zip(LOAD_BUCKETS, itertools.accumulate(times), strict=False)),
        running=sum(limit.running for limit in limits),
        queued=sum(len(limit.queue) for limit in limits),
        waiters=summed("waits_begun") - waits_ended + sum(limit.waiting_for_locks for limit in limits),
        limit=None if size == math.inf or not limits else int(size),
    )
