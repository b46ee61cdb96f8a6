"""One key, from a miss to a stored value. Nothing here knows Redis, ASGI or a decorator.

Four files tell the path of a call. Read them in order:

    read.py      look the key up, or else follow or lead a flight
    flight.py    the callers that want one key, and what happens when their leader is cancelled
    load.py      one run of a loader, and how it ends if there is no value
    commit.py    how its value is stored, and what happens when it was invalidated meanwhile

Look up the others as you meet them:

    all that Redis is asked     store.py
    a lock that is taken        lead.py
    a call                      request.py; for many keys, batch.py and bundle.py
    what is stored              entry.py, lifetimes.py, tags.py, variants.py
    a cache and its functions   engine.py, policy.py, tiers.py, null_store.py, jobs.py
    tools for asyncio           scheduling.py
    folders with a job each     context/, limits/, memory/, stats/

The words:

    loader   the user's function, which asks the database; a load is one run of it
    entry    a stored value with its lifetimes and tags
    tier     a place that keeps entries: this process's memory, or the store that processes share
    copy     an entry in the memory tier
    flight   the callers in one process that want one key: a leader, and its waiters
    lock     what makes the leaders of different processes take turns
    fence    what tells a load that its key or a tag was invalidated after it began
    slot     a load's place under `max_loads`: its function's, and its cache's
    bundle   the plain misses of a batch, which are locked and stored together
    tick     a number that orders events in this process
    member   an id, as a Bloom filter knows it
    private  of a load that has seen what others cannot, such as a row that is not committed
    rest     a moment after a failed reload, in which nobody tries another
    settle   the time after an invalidation in which the database may still give the old row
    takeover the time after which a load counts as hung, and a waiter starts another
"""
