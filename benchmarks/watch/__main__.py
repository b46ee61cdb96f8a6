"""`watch` on a tracker in PostgreSQL: hits at 50 reads to a write, and what misses and commits cost.

Run as `python -m benchmarks.watch`. Exits with 1 if a cached read differs from the database.
"""

import argparse
import asyncio
import sys
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

from asyncguard import Cache
from asyncguard.sqlalchemy import install, watch
from benchmarks.distance import SAME_ZONE, delay_for
from tests.support import Proxy, RedisServer
from tests.support.postgres_server import PostgresServer

from .costs import time_commits, time_misses
from .hits import count_hits
from .schema import ROWS, Base, User

PARTS = ("hits", "ignoring", "misses", "commits")


class Site(NamedTuple):
    cache: Cache
    sessions: async_sessionmaker

    async def run(self, function, *arguments):
        async with self.sessions() as session:
            return await session.run_sync(function, *arguments)


@asynccontextmanager
async def open_site(postgres, driver, redis, *, is_watched=True, **watching):
    """On a database of its own."""
    engine = create_async_engine(postgres.url(database := postgres.new_database(), driver))
    cache = Cache(redis.url, namespace=database)
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    postgres.execute(database, ROWS)
    if is_watched:
        async with engine.begin() as connection:
            await connection.run_sync(install)
        watch(cache, engine, **watching)
    async with cache:
        yield Site(cache, async_sessionmaker(engine, expire_on_commit=False))
    await engine.dispose()


async def measure(site_on, near, far, options):
    wrong = 0
    for part, watching in {"hits": {}, "ignoring": {"ignore": [User.last_seen]}}.items():
        if part in options.parts:
            print("With last_seen ignored" if watching else "With no options")
            async with site_on(near, **watching) as site:
                wrong += await count_hits(site, options.reads, options.seed)
    for part, redis, time in [("misses", far, time_misses), ("commits", near, time_commits)]:
        if part in options.parts:
            async with site_on(redis, is_watched=False) as plain, site_on(redis) as watched:
                await time(plain, watched, options.rounds)
    return wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--reads", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=300, help="of misses, and of commits")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--driver", choices=["asyncpg", "psycopg"], default="asyncpg")
    parser.add_argument("--fsync", choices=["on", "off"], default="on")
    options = parser.parse_args()
    with (
        PostgresServer(f"fsync={options.fsync}") as postgres,
        RedisServer() as redis,
        Proxy(redis.port, delay=delay_for(SAME_ZONE)) as far,
    ):
        site_on = partial(open_site, postgres, options.driver)
        return int(asyncio.run(measure(site_on, redis, far, options)) > 0)


if __name__ == "__main__":
    sys.exit(main())
