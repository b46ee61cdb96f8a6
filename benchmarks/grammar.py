"""The long form of the differential test whose queries and writes are drawn from a grammar.

Run as `python -m benchmarks.grammar`. The reads are divided among the set-ups. Those with a sync driver also
check the tags alone, which tries many more queries. Exits with 1 if a read was stale or a tag was missing.
"""

import argparse
import asyncio
import sys
import tempfile
from random import Random
from uuid import uuid4

from tests.support import RedisServer
from tests.support.differential.grammar.run import compare
from tests.support.differential.grammar.tags import open_database
from tests.support.postgres_server import PostgresServer

# Its driver, whether foreign keys are enforced, and the cache's options.
SET_UPS = {
    "sqlite": ("pysqlite", True, {}),
    "sqlite-no-keys": ("pysqlite", False, {"memory_bytes": 0}),
    "asyncpg": ("asyncpg", True, {"memory_bytes": 0}),
    "psycopg": ("psycopg", True, {}),
    "psycopg-no-keys": ("psycopg", False, {}),
}


def show(title, counts, faults):
    listed = ", ".join(f"{count:,} {what}" for what, count in counts.most_common())
    print(f"{title}: {listed}, {len(faults)} faults", *faults[:1], sep="\n", flush=True)
    return len(faults)


def run(name, new_url, redis, options):
    driver, has_foreign_keys, more = SET_UPS[name]
    seed, reads, faults = f"{options.seed}/{name}", options.reads / len(options.set_ups), 0
    if options.rounds and driver != "asyncpg":
        with open_database(new_url(driver), has_foreign_keys=has_foreign_keys) as database:
            miss = database.search(Random(seed), options.rounds)
        faults += show(f"{name}, tags alone", database.counts, [miss] if miss else [])
    more = {**more, "has_foreign_keys": has_foreign_keys, "namespace": name}
    return faults + show(
        name, *asyncio.run(compare(redis.url, new_url(driver), reads=reads, seed=seed, **more))
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reads", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=100, help="of the tags alone, for each set-up")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--set-ups", nargs="+", choices=SET_UPS, default=[*SET_UPS])
    options = parser.parse_args()
    with PostgresServer() as postgres, RedisServer() as redis, tempfile.TemporaryDirectory() as folder:

        def new_url(driver):
            if driver == "pysqlite":
                return f"sqlite:///{folder}/{uuid4()}.db"
            return postgres.url(postgres.new_database(), driver)

        return int(sum(run(name, new_url, redis, options) for name in options.set_ups) > 0)


if __name__ == "__main__":
    sys.exit(main())
