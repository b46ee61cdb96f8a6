"""The speed rows of the function caches."""

from functools import partial

from benchmarks import values
from benchmarks.adapters import BARE_COMMANDS, BARE_DICT, BARE_LEASE
from benchmarks.distance import SAME_ZONE
from benchmarks.setups import Tier

from . import styles
from .filters import AbsentIds, Fill
from .speed import SpeedRow
from .workloads import (
    BatchHits,
    BatchMisses,
    BlockingHits,
    FirstBatchHits,
    FirstHits,
    Gets,
    Hits,
    Invalidations,
    LoneMisses,
    Misses,
    MissesAmongHits,
    Sets,
)

_CROWD = {"callers": 64, "keys": 3000}
_ROWS = {"keys": 20, "value_of": values.rows}

_memory = partial(SpeedRow, tier=Tier.MEMORY)
_redis = partial(SpeedRow, tier=Tier.REDIS, limit=BARE_COMMANDS)
# A memory tier only adds work here. We keep ours, as it is our default, and the peers go without.
_cold = partial(SpeedRow, tier=Tier.MEMORY, peer_tiers=(Tier.REDIS,), limit=BARE_COMMANDS)
_process = partial(SpeedRow, tier=Tier.PROCESS, with_defaults=True)

WITH_REDIS = (
    _memory("memory-hits", "Memory hits", Hits(), limit=BARE_DICT, with_defaults=True),
    _memory(
        "rows-copied",
        "Memory hits, 200 rows, copied",
        Hits(own_copy=True, **_ROWS),
        peer_tiers=(Tier.MEMORY, Tier.REDIS),
    ),
    _memory(
        "rows-shared", "Memory hits, 200 rows, `copy=False`", Hits(styles.shared, **_ROWS), limit=BARE_DICT
    ),
    _redis("redis-hits-1", "Redis hits, 1 caller", Hits(), with_defaults=True),
    _redis("redis-hits-2", "Redis hits, 2 callers", Hits(callers=2)),
    _redis("redis-hits-8", "Redis hits, 8 callers", Hits(callers=8)),
    _redis("redis-hits-64", "Redis hits, 64 callers", Hits(**_CROWD), with_defaults=True),
    _cold("first-hits-1", "First hits, 1 caller", FirstHits()),
    _cold("first-hits-64", "First hits, 64 callers", FirstHits(callers=64)),
    _cold("misses-1", "A lone miss", LoneMisses(), limit=BARE_LEASE),
    _cold(
        "misses-1-distant",
        "A lone miss, 0.3 ms to Redis",
        LoneMisses(),
        limit=BARE_LEASE,
        round_trip=SAME_ZONE,
    ),
    _cold("misses-8", "Misses, 8 callers", MissesAmongHits(callers=8), limit=BARE_LEASE),
    _cold(
        "misses-64", "Misses, 64 callers", MissesAmongHits(callers=64), limit=BARE_LEASE, with_defaults=True
    ),
    _redis("batch-1k", "1,000 ids, Redis hits", BatchHits(1000), unit="ids/s"),
    _redis("batch-100k", "100,000 ids, Redis hits", BatchHits(100_000), unit="ids/s"),
    _cold("batch-first-hits", "1,000 ids, first hits", FirstBatchHits(1000), unit="ids/s"),
    _cold("batch-misses", "1,000 ids, misses", BatchMisses(1000), unit="ids/s"),
    _memory("nested-memory", "Nested value, memory hits", Hits(styles.nested)),
    _redis(
        "nested-redis",
        "Nested value, Redis hits, 64 callers",
        Hits(styles.nested, callers=64, keys=640),
        limit=None,
    ),
    _memory("nested-misses", "Nested value, misses, 1 caller", Misses(styles.nested)),
    _cold("invalidate-1", "Invalidation, 1 caller", Invalidations()),
    _cold("invalidate-64", "Invalidation, 64 callers", Invalidations(callers=64)),
    _cold("absent-ids", "Absent ids, with a filter, 64 callers", AbsentIds(), limit=None),
    _redis("filter-fill", "Filling a filter", Fill(), unit="ids/s", limit=None),
)

WITHOUT_REDIS = (
    _process("process-hits", "One argument", Hits(), limit=BARE_DICT),
    _process("process-shared", "The same with `copy=False`", Hits(styles.shared), limit=BARE_DICT),
    _process("process-several", "Three arguments", Hits(styles.several)),
    _process("process-keywords", "Keyword arguments", Hits(styles.keywords)),
    _process("process-method", "A method", Hits(styles.method)),
    _process("process-sync", "A plain function", BlockingHits(), limit=BARE_DICT),
    _process("process-rows", "200 rows, copied", Hits(own_copy=True, **_ROWS)),
)

OTHER_CALLS = (
    _memory("template-memory", "A key template, memory", Hits(styles.template)),
    _memory("method-memory", "A method, memory", Hits(styles.method)),
    _memory("partition-memory", "A partition, memory", Hits(styles.partitioned)),
    _memory("dataclass-memory", "A dataclass, memory", Hits(styles.record, value_of=values.record)),
    _memory("pydantic-memory", "A pydantic model, memory", Hits(styles.record, value_of=values.model)),
    _memory("get-or-load-memory", "`get_or_load`, memory", Hits(styles.get_or_load)),
    _redis("get-or-load-redis", "`get_or_load`, Redis", Hits(styles.get_or_load, **_CROWD), limit=None),
    _memory("get-memory", "`get`, memory", Gets()),
    _redis("get-redis", "`get`, Redis", Gets(**_CROWD), limit=None),
    _cold("set-64", "`set`, 64 callers", Sets(callers=64), limit=None),
    _redis(
        "pydantic-redis",
        "A pydantic model, Redis",
        Hits(styles.record, value_of=values.model, **_CROWD),
        limit=None,
    ),
    _redis("tags-redis", "Two tags, Redis", Hits(styles.tagged, **_CROWD), limit=None),
    _redis("asyncio-redis", "The default asyncio loop, Redis", Hits(**_CROWD), default_loop=True),
    _redis("cluster", "A cluster of three", Hits(**_CROWD), cluster=True, limit=None),
    _redis("delay-64", "1 ms to Redis", Hits(**_CROWD), round_trip=0.001),
    _redis("delay-1", "1 ms to Redis, 1 caller", Hits(), round_trip=0.001),
    _redis("sync-redis", "A plain function, Redis, 1 caller", BlockingHits()),
    _redis("megabyte-redis", "1 MB of text, Redis, 1 caller", Hits(keys=10, value_of=values.megabyte)),
)
