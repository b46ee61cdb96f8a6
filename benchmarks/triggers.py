"""What the triggers cost PostgreSQL's writers, and what `install` does to live ones.

Run as `python -m benchmarks.triggers`, on Linux. Costs are the CPU time of the server's process, the best of
interleaved rounds. A follower runs throughout. Exits with 1 if a write fails.
"""

import argparse
import asyncio
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter

import psycopg
from sqlalchemy import NullPool, create_engine

from asyncguard import Cache
from asyncguard.sqlalchemy import install, uninstall, watch
from tests.support.postgres_server import PostgresServer

TABLES, WRITERS, COMMITS = 200, 4, 5000
TABLE = "CREATE TABLE {} (id int PRIMARY KEY, v int)"
INSERTS = "DO $$BEGIN FOR n IN 1..{count} LOOP INSERT INTO {table} VALUES (n, 0); END LOOP; END$$"
UPDATES = """DO $$BEGIN FOR n IN 1..{count} LOOP
    UPDATE {table} SET v = v + 1 WHERE id = n; COMMIT; END LOOP; END$$"""


def run(engine, step):
    with engine.begin() as connection:
        step(connection)


def write_until(url, stop, seed):
    """Transactions of two tables, in any order. Gives how many failed, and the longest."""
    draw, failed, longest = random.Random(seed), 0, 0.0
    with psycopg.connect(url, autocommit=True) as connection:
        while not stop.wait(0.002):
            started = perf_counter()
            try:
                with connection.transaction():
                    for table in draw.sample(range(TABLES), 2):
                        connection.execute(f"INSERT INTO t{table} VALUES ({draw.getrandbits(30)}, 0)")
            except psycopg.OperationalError:
                failed += 1
            longest = max(longest, perf_counter() - started)
    return failed, longest


def install_beside_writers(server, times):
    server.execute(database := server.new_database(), ";".join(TABLE.format(f"t{n}") for n in range(TABLES)))
    engine = create_engine(server.url(database, "psycopg"), poolclass=NullPool)
    results, refused = [], 0
    for attempt in range(times):
        stop = threading.Event()
        with ThreadPoolExecutor(WRITERS) as pool:
            seeds = range(attempt * WRITERS, (attempt + 1) * WRITERS)
            writers = [pool.submit(write_until, server.url(database), stop, seed) for seed in seeds]
            try:
                run(engine, install)
            except Exception:
                refused += 1
            stop.set()
        results += [each.result() for each in writers]
        run(engine, uninstall)
    failed, longest = sum(each[0] for each in results), max(each[1] for each in results)
    print(f"install, {times} times: {refused} failed; {failed} writes failed; longest write {longest:.2f} s")
    return failed


@contextmanager
def two_tables(server):
    """A connection to `watched`, which has triggers, and `bare`."""
    server.execute(database := server.new_database(), TABLE.format("watched"))
    run(engine := create_engine(server.url(database, "psycopg"), poolclass=NullPool), install)
    server.execute(database, TABLE.format("bare"))
    watch(cache := Cache(), engine)
    has_begun, stop = threading.Event(), threading.Event()

    async def follow():
        async with cache:
            has_begun.set()
            await asyncio.to_thread(stop.wait)

    with ThreadPoolExecutor(1) as pool, psycopg.connect(server.url(database), autocommit=True) as connection:
        pool.submit(lambda: asyncio.run(follow()))
        try:
            has_begun.wait(30)
            yield connection, server.url(database)
        finally:
            stop.set()


def compare(title, connection, sql, count, rounds, before="SELECT"):
    schedstat, best = Path(f"/proc/{connection.info.backend_pid}/schedstat"), {}
    for table in ("bare", "watched") * rounds:
        connection.execute(before.format(table=table))
        started = int(schedstat.read_text().split()[0])
        connection.execute(sql.format(table=table, count=count))
        spent = (int(schedstat.read_text().split()[0]) - started) / count / 1000
        best[table] = min(spent, best.get(table, spent))
    bare, watched = best.values()
    print(f"{title}: {bare:.1f} µs bare, {watched:.1f} µs watched, {watched / bare:.2f}x", flush=True)


def statements(server):
    with two_tables(server) as (connection, _):
        for count, rounds in [(200_000, 2), (2_000_000, 1)]:
            compare(f"{count:,} statements", connection, INSERTS, count, rounds, "TRUNCATE {table}")


def commits(server, writes):
    with two_tables(server) as (connection, url):
        for table in ("bare", "watched"):
            connection.execute(INSERTS.format(table=table, count=max(writes, COMMITS)))
        compare("a one-row commit", connection, UPDATES, COMMITS, 3)
        with psycopg.connect(url) as old:
            old.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            old.execute("SELECT 1")
            compare("behind an old snapshot", connection, UPDATES, COMMITS, 2)
            for table in ("bare", "watched"):
                connection.execute(UPDATES.format(table=table, count=writes))
            compare(f"and after {writes:,} writes", connection, UPDATES, COMMITS, 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["install", "statements", "commits"])
    parser.add_argument("--installs", type=int, default=20)
    parser.add_argument("--writes", type=int, default=300_000)
    options = parser.parse_args()
    with PostgresServer() as server:
        if options.only in (None, "statements"):
            statements(server)
        if options.only in (None, "commits"):
            commits(server, options.writes)
        return int(options.only in (None, "install") and install_beside_writers(server, options.installs) > 0)


if __name__ == "__main__":
    sys.exit(main())
