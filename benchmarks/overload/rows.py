"""The faults, and the figures that each is judged by."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tests.support import RedisCluster, RedisServer, overload
from tests.support.overload import Model


class Row(NamedTuple):
    title: str
    model: Model
    figures: Callable  # puts a timeline into words
    libraries: tuple = ("asyncguard", "cashews", "aiocache")
    redis: Callable = RedisServer


class Served:
    """The share of calls that were served in each span: a label, a start and an end."""

    def __init__(self, *spans):
        self._spans = spans

    def shares(self, timeline):
        return {label: timeline.served(start, end) for label, start, end in self._spans}

    def __call__(self, timeline):
        return "served " + ", ".join(f"{share:.1%} {label}" for label, share in self.shares(timeline).items())


def _on_a_cluster(title, fault):
    def figures(timeline):
        spans = [("before", -overload.LEAD_IN, 0), ("meanwhile", 0, 10), ("after", 10, 16)]
        return "; ".join(
            f"{label}: served {timeline.served(*span):.1%}, loaded {timeline.loaded(*span):.1%}"
            for label, *span in spans
        )

    # With Redis's default, the other primaries stop answering once they have noticed a dead one.
    cluster = partial(RedisCluster, "cluster-require-full-coverage no")
    return Row(title, Model(fault, 16), figures, ("asyncguard",), cluster)


def _speed(timeline):
    return "; ".join(
        f"{label}: served {timeline.served(*span):.1%},"
        f" p50 {timeline.percentile(50, *span) * 1000:.0f} ms,"
        f" p99 {timeline.percentile(99, *span) * 1000:.0f} ms"
        for label, span in [("before", (-overload.LEAD_IN, 0)), ("slowed", (0, 12))]
    )


def _neighbour(timeline):
    p90 = timeline.percentile(90, 0, 10, of="neighbour")
    return f"p90 of the other program {p90:.3f} s, served {timeline.served(0, 10):.1%}"


def _growth(timeline):
    gauges = (
        f"{gauge} " + "/".join(f"{timeline.peak(gauge, end - 15, end):,.0f}" for end in (0, 15, 30, 45, 60))
        for gauge in ("waiters", "tasks", "MB")
    )
    return (
        f"peak before and in each 15 s: {', '.join(gauges)}; served {timeline.served(65, 68):.1%} 5 s after"
    )


def _unlimited(spread, query_time):
    fault = overload.database_slows(4)
    return Row(
        f"No limit on queries, which take 5 to 500 ms ({spread}), then 4 times as long; only cold calls",
        Model(fault, 12, rate=1000, keys=None, history=0, connections=None, query_time=query_time),
        _speed,
        ("none", "asyncguard", "cashews", "aiocache"),
    )


_HANG = Model(overload.database_hangs(60), 68, options={"max_wait": 0.5})

ROWS = {
    "outage": Row(
        "Redis is dead for 10 s and returns empty",
        Model(overload.redis_dies(10), 28),
        Served(("meanwhile", 0, 10), ("15 s later", 25, 28)),
    ),
    "primary": _on_a_cluster(
        "One primary of three is dead for 10 s and returns empty", overload.primary_dies(10)
    ),
    "slot": _on_a_cluster(
        "The slot of a popular key is held in migration for 10 s", overload.slot_moves(10, 10)
    ),
    "flush": Row(
        "Redis is flushed while the database is 20 times as slow for 8 s",
        Model(overload.database_slows(20, 8, flush=True), 26),
        Served(("meanwhile", 0, 8), ("from 2 s after", 10, 26)),
    ),
    "clear": Row("The cache is cleared", Model(overload.cache_is_cleared, 18), Served(("over 18 s", 0, 18))),
    "unlimited_log": _unlimited("log-uniform", overload.log_uniform),
    "unlimited_uniform": _unlimited("uniform", overload.uniform),
    "neighbour": Row(
        "Redis is dead and another program shares the database; asyncguard has max_loads=4",
        Model(overload.redis_dies(10), 10, has_neighbour=True, options={"max_loads": 4}),
        _neighbour,
    ),
    "hang": Row(
        "The cache is cleared and the database hangs for a minute; max_wait=0.5",
        _HANG,
        _growth,
        ("asyncguard",),
    ),
    "hang_patient": Row(
        "The same hang, with callers that never give up",
        replace(_HANG, patience=None),
        _growth,
        ("asyncguard",),
    ),
}
