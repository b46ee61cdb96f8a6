"""What the hooks into SQLAlchemy cost to uncached code, and to a hit that is given a session.

Run as `python -m benchmarks.hooks`. Hooks cannot be taken out again, so two processes take turns: one has
made a cache, and the other has not. Each figure is the best round's CPU time.
"""

import asyncio
import multiprocessing
from time import process_time

from sqlalchemy import create_engine, select, text, update
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from asyncguard import Cache
from tests.support import Worker
from tests.support.postgres_server import PostgresServer

ROUNDS = 100


class Base(DeclarativeBase):
    pass


class User(Base):
    __tablename__ = "users"
    id: Mapped[int] = mapped_column(primary_key=True)
    role: Mapped[str]


def timed(work, times):
    started = process_time()
    for _ in range(times):
        work()
    return (process_time() - started) / times * 1e6


async def run_rounds(pipe, url, has_hooks):
    """In a task, where a session costs more than outside one."""
    if has_hooks:
        Cache()
    with Session(engine := create_engine(url)) as session, session.begin():
        Base.metadata.create_all(session.connection())
        session.add(User(id=1, role="guest"))

    def statement(sql):
        with engine.connect() as connection:
            return timed(lambda: connection.execute(sql).close(), 50)

    def get():
        with Session(engine) as session:
            session.get(User, 1)

    read, write = select(User.role).filter_by(id=1), update(User).values(role="admin")
    while pipe.recv():
        pipe.send(
            {"a read": statement(read), "a write": statement(write), "a session and a get": timed(get, 20)}
        )


def compare_uncached(database, new_url):
    (plain, plain_end), (hooked, hooked_end) = multiprocessing.Pipe(), multiprocessing.Pipe()
    rounds = {plain: [], hooked: []}
    with Worker(run_rounds, plain_end, new_url(), False), Worker(run_rounds, hooked_end, new_url(), True):
        for _ in range(ROUNDS):
            for pipe, results in rounds.items():
                pipe.send(True)
                results.append(pipe.recv())
    for name in rounds[plain][0]:
        without, with_hooks = (min(each[name] for each in results) for results in rounds.values())
        cost = with_hooks - without
        print(f"{database}, {name}: {without:.1f} µs; the hooks add {cost:.1f} µs ({cost / without:.0%})")


async def time_hits(url):
    @Cache(memory_ttl=3600).cached(ttl=3600, ignore="session")
    def role_of(session, id):
        return "guest"

    with Session(create_engine(url)) as session:
        for name, sql in [
            ("idle", ""),
            ("in a transaction", "SELECT 1"),
            ("after SET LOCAL", "SET LOCAL a.b = 1"),
        ]:
            if sql:
                session.execute(text(sql))
            best = min(timed(lambda: role_of(session, 1), 500) for _ in range(ROUNDS))
            print(f"a memory hit with a session, {name}: {best:.2f} µs")


if __name__ == "__main__":
    compare_uncached("SQLite in memory", lambda: "sqlite://")
    with PostgresServer() as postgres:
        compare_uncached("PostgreSQL", lambda: postgres.url(postgres.new_database(), "psycopg"))
        asyncio.run(time_hits(postgres.url("postgres", "psycopg")))
