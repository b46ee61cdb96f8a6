"""One key, from a miss to a stored value. Nothing here knows Redis, ASGI or a decorator.

Read these in order:

    read.py      the path of a call: look, and follow or lead a flight
    request.py   what a call wants, and what it found
    flight.py    the callers that want one key, and what happens when their leader is cancelled
    lead.py      how a leader wins the lock; contest.py says when it stops trying
    load.py      one run of a loader, and what happens when it is invalidated meanwhile
    commit.py    the entry that is made of its value, and which tiers may keep that
    slots.py     how many loads run at once, inside other loads too; throttle.py lowers that under overload
    nesting.py   the loads around a call; dependencies.py has what a value inherits from the calls inside
    batch.py     a call for many keys; bundle.py gives its plain misses one claim and one commit
    store.py     all that the above may ask of Redis

Look up the others as you meet them:

    a cache and its functions   engine.py, policy.py, jobs.py, partition.py, transactions.py, choices.py
    entries                     entry.py, lifetimes.py, waves.py, tags.py, variants.py, patterns.py
    tiers                       tiers.py, memory.py, copies.py, history.py, null_store.py, clock.py
    waits and limits            waiting.py, patience.py, delays.py, limits.py, holder.py
    what a user is told         stats.py, counters.py, tracing.py, inspection.py, tag_words.py,
                                refusals.py, voids.py
    tools for asyncio           waiter.py, alarms.py, together.py

The words:

    loader   the user's function, which asks the database; a load is one run of it
    entry    a stored value with its lifetimes and tags
    tier     a place that keeps entries: this process's memory, or the store that processes share
    copy     an entry in the memory tier
    shortcut a call's bare arguments, by which a copy that is often hit is found with no key
    flight   the callers in one process that want one key: a leader, and its waiters
    lock     what makes the leaders of different processes take turns
    fence    what tells a load that its key or a tag was invalidated after it began
    slot     a load's place under `max_loads`: its function's, and its cache's
    bundle   the plain misses of a batch, which are locked and stored together
    tick     a number that orders events in this process
    member   an id, as a Bloom filter knows it
    frame    one level of what surrounds a call: a load, or a `bypass()`
    data tag the tag of a watched table, or of some of its rows
    private  of a load that has seen what others cannot, such as a row that is not committed
    warm     of an entry that some process reloads on a schedule, and that outlives its ttl meanwhile
    rest     a moment after a failed reload, in which nobody tries another
    settle   the time after an invalidation in which the database may still give the old row
    takeover the time after which a load counts as hung, and a waiter starts another
"""
