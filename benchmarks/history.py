"""The long form of the history test: no read gets a value older than an invalidation before it.

Run as `python -m benchmarks.history`. The operations are divided among the set-ups. Exits with 1 if
any read was stale.
"""

import argparse
import asyncio
import logging
import sys
from time import monotonic

from tests.support import RedisCluster, RedisServer
from tests.support.history import History, cuts_and_evictions

# Its share of the operations, its servers, and its options.
SET_UPS = {
    "memory off": (0.3, RedisServer, {"memory_bytes": 0, "settle": 0}),
    "memory off, settle": (0.2, RedisServer, {"memory_bytes": 0, "settle": 0.05}),
    "memory on, one cache": (0.3, RedisServer, {"caches": 1, "settle": 0.05}),
    "cluster, memory off": (0.2, RedisCluster, {"memory_bytes": 0, "settle": 0.05}),
}


def run(name, operations, seed):
    share, kind, options = SET_UPS[name]
    started = monotonic()
    with kind() as service:
        disturb = cuts_and_evictions(getattr(service, "nodes", [service]), operations * share, seed=seed)
        history = asyncio.run(History(service.url, seed=seed, **options).run(disturb))
    counts = ", ".join(f"{count:,} {what}" for what, count in history.counts.most_common())
    print(f"{name}: {counts}, {history.hits:,} hits in {monotonic() - started:.0f} s")
    print(f"  {len(history.stale_reads)} stale reads", *history.stale_reads[:10], sep="\n  ", flush=True)
    return len(history.stale_reads)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    logging.disable(logging.ERROR)  # The loaders fail on purpose.
    return int(sum(run(name, options.operations, options.seed) for name in SET_UPS) > 0)


if __name__ == "__main__":
    sys.exit(main())
