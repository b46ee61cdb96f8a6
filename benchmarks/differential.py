"""The long form of the differential test: no cached read of a watched database differs from an uncached one.

Run as `python -m benchmarks.differential`. The reads are divided among the set-ups.
`tests/support/differential/run.py` says when a write must be seen. Exits with 1 if any read was stale
or any write failed. On PostgreSQL an operator is at work too.
"""

import argparse
import sys
import tempfile
from statistics import median
from time import monotonic

from tests.support import RedisCluster, RedisServer
from tests.support.differential.operator import OperatedServer
from tests.support.differential.run import compare

# Its share of the reads, its driver, and its servers.
SET_UPS = {
    "asyncpg": (0.3, "asyncpg", RedisServer),
    "psycopg": (0.2, "psycopg", RedisServer),
    "asyncpg, cluster": (0.2, "asyncpg", RedisCluster),
    "psycopg, cluster": (0.15, "psycopg", RedisCluster),
    "SQLite": (0.15, "aiosqlite", RedisServer),
}


def run(name, kind, url, reads, seed, **operating):
    started = monotonic()
    with kind() as service:
        outcome = compare(service.url, url, reads=reads, seed=seed, within=3600, **operating)
    counts = ", ".join(f"{count:,} {what}" for what, count in outcome.counts.most_common())
    print(f"{name}: {counts} in {monotonic() - started:.0f} s")
    print("  hits:", ", ".join(f"{count:,} {way}" for way, count in outcome.hits.items()))
    for cause, waits in outcome.waits.items():
        if waits:
            print(f"  {cause}: median {median(waits) * 1000:.0f} ms, most {max(waits) * 1000:.0f} ms")
    for what, faults in [("stale reads", outcome.stale), ("failed writes", outcome.failed_writes)]:
        print(f"  {len(faults)} {what}", *faults[:10], sep="\n  ", flush=True)
    return len(outcome.stale) + len(outcome.failed_writes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reads", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--operate-every", type=int, default=16, help="so many rounds; 0 for never")
    options = parser.parse_args()
    faults = 0
    with OperatedServer() as postgres, tempfile.TemporaryDirectory() as folder:
        for number, (name, (share, driver, kind)) in enumerate(SET_UPS.items()):
            url = f"sqlite+aiosqlite:///{folder}/forum.db"
            operating = {}
            if driver != "aiosqlite":
                url = postgres.url(postgres.new_database(), driver)
                operating = {"server": postgres, "operate_every": options.operate_every}
            faults += run(name, kind, url, options.reads * share, f"{options.seed}/{number}", **operating)
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
