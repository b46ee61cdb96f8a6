"""What `watch` adds to a miss and to a commit. The sides take turns, and each figure is a median."""

from collections import defaultdict
from itertools import cycle
from random import Random
from statistics import median
from time import perf_counter, process_time

from sqlalchemy import event
from sqlalchemy.orm import selectinload

from . import tracker
from .schema import TICKETS, USERS, Ticket, User


def _aggregate(session, id):
    return tracker.ticket(session, id, selectinload), session.get(User, USERS - id % 7).name


def _rows(session, id):
    return [session.get(Ticket, 1 + (id * 20 + each) % TICKETS).title for each in range(20)]


async def _timed(times, call):
    started, used = perf_counter(), process_time()
    await call
    times.append((perf_counter() - started, process_time() - used))


def _compare(title, ours, theirs):
    figures = []
    for at, what in enumerate(["in all", "of this process's CPU"]):
        watched, other = (median(each[at] for each in times) * 1000 for times in (ours, theirs))
        figures.append(f"{watched:.2f} ms for {other:.2f} {what} ({watched / other:.2f}x)")
    print(f"{title}:", ", ".join(figures), flush=True)


async def time_misses(plain, watched, rounds):
    for load in (_aggregate, _rows):

        @watched.cache.cached(key=load.__name__ + ":{id}", ttl=3600, ignore="load")
        async def read(id: int, load=load) -> object:
            return await watched.run(load, id)

        uncached, missed = [], []
        for id in range(1, rounds + 1):
            await _timed(uncached, plain.run(load, id))
            await _timed(missed, read(id))
        _compare(
            f"miss of {load.__name__[1:]}, {await _statements(plain, load)} statements", missed, uncached
        )


async def _statements(site, load):
    statements = []

    def count(session):
        event.listen(session.connection(), "before_cursor_execute", lambda *_: statements.append(1))
        load(session, 1)

    await site.run(count)
    return len(statements)


async def _commit(times, site, name, number, by_hand):
    """From the commit's start, which includes its flush, until the cache is right."""
    async with site.sessions(autoflush=False) as session:
        await session.run_sync(lambda sync: tracker.Edit(sync, number, number, Random(number)).run(name))

        async def commit():
            await session.commit()
            if by_hand:
                await site.cache.invalidate(f"ticket:{number}")

        await _timed(times, commit())


async def time_commits(plain, watched, rounds):
    sides = {"alone": (plain, False), "with one invalidation": (plain, True), "watched": (watched, False)}
    numbers = cycle(range(1, TICKETS + 1))
    for name in ("rename_user", "comment"):
        times = defaultdict(list)
        for _ in range(rounds):
            for side, (site, by_hand) in sides.items():
                await _commit(times[side], site, name, next(numbers), by_hand)
        ours = times.pop("watched")
        for side, theirs in times.items():
            _compare(f"commit of {name}, against one {side}", ours, theirs)
