"""The long form of the history test: no read gets a value older than an invalidation before it.

Run as `python -m benchmarks.history`. The operations are divided among the set-ups. With `--nested`, the
reads go through outer functions and a page. With `--faults`, it runs for `--seconds` instead, and also loses
messages, flushes Redis, and kills or blocks callers just after a miss.
Exits with 1 if any read was stale or any such caller's commit was lost.
"""

import argparse
import asyncio
import logging
import sys
from functools import partial
from time import monotonic

from tests.support import RedisCluster, RedisServer
from tests.support.history import History, NestedHistory, cuts_and_evictions
from tests.support.history.faults import OPTIONS, Faults

# Its share of the operations, its servers, and its options.
SET_UPS = {
    "memory off": (0.3, RedisServer, {"memory_bytes": 0, "settle": 0}),
    "memory off, settle": (0.2, RedisServer, {"memory_bytes": 0, "settle": 0.05}),
    "memory on, one cache": (0.3, RedisServer, {"caches": 1, "settle": 0.05}),
    "cluster, memory off": (0.2, RedisCluster, {"memory_bytes": 0, "settle": 0.05}),
}
NESTED_SET_UPS = {
    "memory off": (0.3, {"memory_bytes": 0, "settle": 0}),
    "messages withheld": (0.3, {"one_deaf": True, "settle": 0}),
    "memory on, one cache": (0.4, {"caches": 1, "settle": 0.05}),
}
FAULT_SET_UPS = {"memory on": (0.75, OPTIONS), "memory off": (0.25, OPTIONS | {"memory_bytes": 0})}
SERVERS = {"server": RedisServer, "cluster": RedisCluster}


def faults_and_cuts(servers, seconds, *, seed):
    faults = Faults(servers, seed=seed)

    async def disturb(history):
        ends_at = monotonic() + seconds
        while monotonic() < ends_at:
            await faults.each_in_turn(history)
            await faults.block_a_deaf_caller(history)
            await cuts_and_evictions(servers, history.counts["operations"] + 2000, seed=seed)(history)
            await history.recover()

    return disturb


def run(name, history_kind, kind, options, length, *, new_disturb, seed):
    started = monotonic()
    with kind() as service:
        disturb = new_disturb(getattr(service, "nodes", [service]), length, seed=seed)
        history = asyncio.run(history_kind(service.url, seed=seed, **options).run(disturb))
    counts = ", ".join(f"{count:,} {what}" for what, count in history.counts.most_common())
    print(f"{name}: {counts}, {history.hits:,} hits in {monotonic() - started:.0f} s")
    if history_kind is NestedHistory:
        print("  hits:", ", ".join(f"{count:,} {level}" for level, count in history.hits_by_level.items()))
    print(f"  {len(history.stale_reads)} stale reads", *history.stale_reads[:10], sep="\n  ", flush=True)
    return len(history.stale_reads) + history.counts["lost commits"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--nested", choices=SERVERS, nargs="?", const="server")
    parser.add_argument("--faults", choices=SERVERS)
    parser.add_argument("--seconds", type=float, default=50)
    options = parser.parse_args()
    logging.disable(logging.ERROR)  # The loaders fail on purpose.
    history_kind, set_ups = History, SET_UPS
    if options.nested:
        history_kind, kind = NestedHistory, SERVERS[options.nested]
        set_ups = {name: (share, kind, own) for name, (share, own) in NESTED_SET_UPS.items()}
    new_disturb, length = cuts_and_evictions, options.operations
    if options.faults:
        new_disturb, length, kind = faults_and_cuts, options.seconds, SERVERS[options.faults]
        set_ups = {name: (share, kind, own) for name, (share, own) in FAULT_SET_UPS.items()}
    play = partial(run, new_disturb=new_disturb, seed=options.seed)
    failures = sum(
        play(name, history_kind, kind, own, length * share) for name, (share, kind, own) in set_ups.items()
    )
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
