"""Our hits beside those of an oracle, which reloads only when a value has changed."""

import itertools
from collections import Counter
from functools import cache
from random import Random

from . import tracker
from .schema import LABELS, PROJECTS, TENANTS, TICKETS, USERS

READS_PER_WRITE = 50
# The share of each, and how many ids it has.
READS = {
    "ticket": (50, TICKETS),
    "open_tickets": (20, PROJECTS),
    "my_tickets": (12, USERS),
    "labelled_tickets": (6, LABELS),
    "tenant_tickets": (6, TENANTS),
    "activity": (6, PROJECTS),
}
WRITES = {
    "log_in": 30,
    "comment": 22,
    "change_status": 12,
    "tick_task": 8,
    "open_ticket": 8,
    "assign": 6,
    "edit_text": 6,
    "toggle_label": 6,
    "rename_user": 1,
    "rename_milestone": 1,
}
_PAGES = (80, 15, 5)
_CHECK_EVERY = 20


@cache
def _zipf(size):
    return list(itertools.accumulate(1 / n for n in range(1, size + 1)))


def _id(random, size):
    """Ids follow Zipf's law, for writes too: the rows that are read most change most."""
    return random.choices(range(1, size + 1), cum_weights=_zipf(size))[0]


def _key(random):
    (name,) = random.choices([*READS], [share for share, _ in READS.values()])
    page = () if name == "ticket" else random.choices(range(len(_PAGES)), _PAGES)
    return name, _id(random, READS[name][1]), *page


def _write(session, now, random):
    (name,) = random.choices([*WRITES], [*WRITES.values()])
    tracker.Edit(session, _id(random, TICKETS), now, random).run(name)
    session.commit()


async def count_hits(site, reads, seed):
    """Prints the shares, leaving out a first fifth that warms both caches. Gives the wrong answers."""
    random, oracle, wrong = Random(seed), {}, 0
    made, loads, changes = Counter(), Counter(), Counter()

    @site.cache.cached(key="{name}:{arguments}", ttl=3600)
    async def read(name: str, arguments: tuple[int, ...]) -> dict | list:
        loads[name] += 1
        return await site.run(getattr(tracker, name), *arguments)

    for number in range(1, reads + 1):
        if number == reads // 5:
            for counter in (made, loads, changes):
                counter.clear()
        if number % READS_PER_WRITE == 0:
            await site.run(_write, number, random)
        name, *arguments = key = _key(random)
        value = await read(name, tuple(arguments))
        made[name] += 1
        changes[name] += oracle.get(key) != value
        oracle[key] = value
        if number % _CHECK_EVERY == _CHECK_EVERY // 2:
            wrong += value != await site.run(getattr(tracker, name), *arguments)

    lists = [name for name in READS if name != "ticket"]
    for title, names in {
        "aggregates": ["ticket"],
        "lists": lists,
        **{f"  {it}": [it] for it in lists},
    }.items():
        total = sum(made[name] for name in names)
        ours, best = (1 - sum(each[name] for name in names) / total for each in (loads, changes))
        print(f"  {title}: {ours:.1%} hits, the oracle {best:.1%}")
    print(f"  {wrong} wrong of {reads // _CHECK_EVERY} that were checked", flush=True)
    return wrong
