"""The long form of the differential test whose queries and writes are drawn from a grammar.

Run as `python -m benchmarks.grammar`. The reads are divided among the set-ups. Exits with 1 if any was stale.
"""

import argparse
import asyncio
import sys
import tempfile
from time import monotonic

from tests.support import RedisServer
from tests.support.differential.grammar.run import compare
from tests.support.postgres_server import PostgresServer

# Its driver, and its options.
SET_UPS = {
    "sqlite": ("pysqlite", {}),
    "sqlite-no-keys": ("pysqlite", {"has_foreign_keys": False, "memory_bytes": 0}),
    "aiosqlite": ("aiosqlite", {}),
    "asyncpg": ("asyncpg", {"memory_bytes": 0}),
    "psycopg-no-keys": ("psycopg", {"has_foreign_keys": False}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reads", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--set-ups", nargs="+", choices=SET_UPS, default=[*SET_UPS])
    options = parser.parse_args()
    faults = 0
    with PostgresServer() as postgres, RedisServer() as redis, tempfile.TemporaryDirectory() as folder:
        for name in options.set_ups:
            driver, more = SET_UPS[name]
            url = f"sqlite+{driver}:///{folder}/{name}.db"
            if "sqlite" not in driver:
                url = postgres.url(postgres.new_database(), driver)
            started, reads = monotonic(), options.reads / len(options.set_ups)
            run = compare(redis.url, url, reads=reads, seed=f"{options.seed}/{name}", namespace=name, **more)
            counts, stale = asyncio.run(run)
            listed = ", ".join(f"{count:,} {what}" for what, count in counts.most_common())
            print(f"{name}: {listed}, {len(stale)} stale in {monotonic() - started:.0f} s", flush=True)
            for each in stale[:1]:
                print(each, flush=True)
            faults += len(stale)
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
