"""What `watch` adds to a miss and to a commit. The sides take turns, and each figure is a median."""

from collections import defaultdict
from random import Random
from statistics import median
from time import perf_counter

from sqlalchemy import event
from sqlalchemy.orm import selectinload

from . import tracker
from .schema import TICKETS, USERS, Ticket, User

_MISSES, _COMMITS = 300, 500


def _aggregate(session, id):
    return tracker.ticket(session, id, selectinload), session.get(User, USERS - id % 7).name


def _rows(session, id):
    return [session.get(Ticket, 1 + (id * 20 + each) % TICKETS).title for each in range(20)]


async def _timed(times, call):
    started = perf_counter()
    await call
    times.append(perf_counter() - started)


async def time_misses(plain, watched):
    for load in (_aggregate, _rows):

        @watched.cache.cached(key=load.__name__ + ":{id}", ttl=3600, ignore="load")
        async def read(id: int, load=load) -> object:
            return await watched.run(load, id)

        uncached, missed = [], []
        for id in range(1, _MISSES + 1):
            await _timed(uncached, plain.run(load, id))
            await _timed(missed, read(id))
        print(
            f"miss of {load.__name__[1:]}, {await _statements(plain, load)} statements:"
            f" {median(uncached) * 1e3:.2f} ms uncached, {median(missed) * 1e3:.2f} ms watched,"
            f" {median(missed) / median(uncached):.2f}x"
        )


async def _statements(site, load):
    statements = []

    def count(session):
        event.listen(session.connection(), "before_cursor_execute", lambda *_: statements.append(1))
        load(session, 1)

    await site.run(count)
    return len(statements)


async def _commit(site, name, number, by_hand):
    """From the commit's start, which includes its flush, until the cache is right."""
    async with site.sessions(autoflush=False) as session:
        await session.run_sync(lambda sync: tracker.Edit(sync, number, number, Random(number)).run(name))
        started = perf_counter()
        await session.commit()
        if by_hand:
            await site.cache.invalidate(f"ticket:{number}")
        return perf_counter() - started


async def time_commits(plain, watched):
    sides = {"alone": (plain, False), "with one invalidation": (plain, True), "watched": (watched, False)}
    numbers = iter(range(1, TICKETS + 1))
    for name in ("rename_user", "comment"):
        times = defaultdict(list)
        for _ in range(_COMMITS):
            for side, (site, by_hand) in sides.items():
                times[side].append(await _commit(site, name, next(numbers), by_hand))
        ours = median(times.pop("watched"))
        others = (
            f"{median(it) * 1e6:.0f} µs {side} ({ours / median(it):.2f}x)" for side, it in times.items()
        )
        print(f"commit of {name}: {ours * 1e6:.0f} µs watched;", ", ".join(others))
