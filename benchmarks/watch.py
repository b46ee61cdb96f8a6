"""`watch` beside invalidating by hand, on PostgreSQL: hits at 50 reads to a write, and the cost of a commit.

Run as `python -m benchmarks.watch`. Both sides play the same seeded calls, each on a database of its own.
Exits with 1 if a cached read differs from the database.
"""

import argparse
import asyncio
import itertools
import random
import statistics
import sys
from collections import Counter
from contextlib import AsyncExitStack
from time import perf_counter

from sqlalchemy import ForeignKey, select
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from asyncguard import Cache
from asyncguard.sqlalchemy import install, watch
from tests.support import RedisServer
from tests.support.postgres_server import PostgresServer

USERS, POSTS, COMMENTS = 200, 2000, 10_000
READS_PER_WRITE = 50
READS = {"post": 45, "user": 20, "comments": 20, "posts_by": 10, "newest": 5}
WRITES = {"edit_post": 40, "add_comment": 40, "rename_user": 10, "add_post": 10}
BY_PRIMARY_KEY = ("post", "user")
COMMITS = 1000
ROWS = f"""
    INSERT INTO users (name) SELECT 'user ' || n FROM generate_series(1, {USERS}) n;
    INSERT INTO posts (user_id, title) SELECT 1 + n % {USERS}, 'hello' FROM generate_series(1, {POSTS}) n;
    INSERT INTO comments (post_id, text) SELECT 1 + n % {POSTS}, 'hi' FROM generate_series(1, {COMMENTS}) n;
    ANALYZE"""


class Base(DeclarativeBase):
    id: Mapped[int] = mapped_column(primary_key=True)


class User(Base):
    __tablename__ = "users"
    name: Mapped[str]


class Post(Base):
    __tablename__ = "posts"
    user_id: Mapped[int] = mapped_column(ForeignKey(User.id), index=True)
    title: Mapped[str]


class Comment(Base):
    __tablename__ = "comments"
    post_id: Mapped[int] = mapped_column(ForeignKey(Post.id), index=True)
    text: Mapped[str]


QUERIES = {
    "post": lambda id: select(Post.title).where(Post.id == id),
    "user": lambda id: select(User.name).where(User.id == id),
    "comments": lambda id: select(Comment.text).where(Comment.post_id == id).order_by(Comment.id),
    "posts_by": lambda id: select(Post.title).where(Post.user_id == id).order_by(Post.id),
    "newest": lambda id: select(Post.title).order_by(Post.id.desc()).limit(20),
}


class Blog:
    """Each write gives the keys that a careful programmer would invalidate."""

    def __init__(self, cache, engine, is_watched):
        self.loads = Counter()
        self._cache, self._is_watched = cache, is_watched
        self._sessions = async_sessionmaker(engine, expire_on_commit=False)
        self._texts = map(str, itertools.count())
        self.cached = {name: self._cached(name) for name in QUERIES}

    def _cached(self, name):
        @self._cache.cached(key=name + ":{id}", ttl=3600)
        async def read(id: int) -> list[str]:
            self.loads[name] += 1
            return await self.query(name, id)

        return read

    async def query(self, name, id):
        async with self._sessions() as session:
            return list(await session.scalars(QUERIES[name](id)))

    async def write(self, name, id):
        """The seconds from the commit's start, which includes its flush, until the cache is right."""
        async with self._sessions() as session:
            outdated = await getattr(self, name)(session, id, next(self._texts))
            started = perf_counter()
            await session.commit()
            if not self._is_watched:
                await together([*map(self._cache.invalidate, outdated)])
            return perf_counter() - started

    async def edit_post(self, session, id, text):
        (post := await session.get(Post, id)).title = text
        return f"post:{id}", f"posts_by:{post.user_id}", "newest:0"

    async def add_comment(self, session, id, text):
        session.add(Comment(post_id=id, text=text))
        return (f"comments:{id}",)

    async def rename_user(self, session, id, text):
        (await session.get(User, id)).name = text
        return (f"user:{id}",)

    async def add_post(self, session, id, text):
        session.add(Post(user_id=id, title=text))
        return f"posts_by:{id}", "newest:0"


def together(calls):
    return calls[0] if len(calls) == 1 else asyncio.gather(*calls)


async def open_blog(stack, postgres, redis, driver, is_watched):
    engine = create_async_engine(postgres.url(database := postgres.new_database(), driver))
    stack.push_async_callback(engine.dispose)
    cache = Cache(redis.url, namespace=database, settle=0)  # `settle` would cost the other side hits
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    postgres.execute(database, ROWS)
    if is_watched:
        async with engine.begin() as connection:
            await connection.run_sync(install)
        watch(cache, engine)
    await stack.enter_async_context(cache)
    return Blog(cache, engine, is_watched)


def calls(reads, seed):
    """Ids follow Zipf's law, for writes too: the rows that are read most change most."""
    draw = random.Random(seed)
    weights = {size: list(itertools.accumulate(1 / n for n in range(1, size + 1))) for size in (USERS, POSTS)}
    for number in range(reads + reads // READS_PER_WRITE):
        kinds = READS if number % (READS_PER_WRITE + 1) else WRITES
        (name,) = draw.choices([*kinds], [*kinds.values()])
        size = POSTS if name in ("post", "comments", "edit_post", "add_comment") else USERS
        yield name, 0 if name == "newest" else draw.choices(range(1, size + 1), cum_weights=weights[size])[0]


async def count_hits(blog, reads, seed):
    """From a cold cache. Gives the share of hits, that of reads by primary key, and the wrong answers."""
    made, wrong = Counter(), 0
    for number, (name, id) in enumerate(calls(reads, seed)):
        if name in WRITES:
            await blog.write(name, id)
            continue
        made[name] += 1
        value = await blog.cached[name](id)
        wrong += number % 20 == 0 and value != await blog.query(name, id)

    def share(names):
        return 1 - sum(blog.loads[name] for name in names) / sum(made[name] for name in names)

    return share(READS), share(BY_PRIMARY_KEY), wrong


async def time_commits(blogs, write):
    times = {side: [] for side in blogs}
    for number in range(COMMITS):
        for side, blog in blogs.items():
            times[side].append(await blog.write(write, 1 + number % USERS))
    by_hand, watched = (statistics.median(each) * 1e6 for each in times.values())
    print(f"commit of {write}: {by_hand:.0f} µs by hand, {watched:.0f} µs watched, {watched / by_hand:.2f}x")


async def measure(postgres, redis, options):
    async with AsyncExitStack() as stack:
        blogs = {
            side: await open_blog(stack, postgres, redis, options.driver, is_watched=side == "watched")
            for side in ("by hand", "watched")
        }
        all_wrong = 0
        for side, blog in blogs.items():
            hits, by_key, wrong = await count_hits(blog, options.reads, options.seed)
            print(f"{side}: {hits:.1%} hits, {by_key:.1%} by primary key, {wrong} wrong", flush=True)
            all_wrong += wrong
        for write in ("rename_user", "edit_post", "add_comment"):
            await time_commits(blogs, write)
        return all_wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reads", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--driver", choices=["asyncpg", "psycopg"], default="asyncpg")
    parser.add_argument("--fsync", choices=["on", "off"], default="on")
    options = parser.parse_args()
    with PostgresServer(f"fsync={options.fsync}") as postgres, RedisServer() as redis:
        return int(asyncio.run(measure(postgres, redis, options)) > 0)


if __name__ == "__main__":
    sys.exit(main())
