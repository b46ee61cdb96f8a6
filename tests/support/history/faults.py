"""What else befalls a history: lost messages, flushes, and callers that stop just after a miss."""

import asyncio
import os
import random
import signal
from contextlib import asynccontextmanager, suppress

from ..events import Event
from ..workers import Worker, WorkerDied
from . import SPARE_ROWS, StaleRead

# Entries outlast the run, so expiry hides no stale value. A busy machine is not taken for an outage.
# With any shorter `memory_ttl`, no heartbeat would vouch for copies.
OPTIONS = {"ttl": 3600, "memory_ttl": 0.5, "settle": 0, "redis_timeout": 10}
_LAST_ROW = SPARE_ROWS[-1]


class Faults:
    """Each public method is a `disturb`. `in_caller` runs first in each process that is killed or blocked."""

    def __init__(self, servers, *, seed, in_caller=None):
        self._servers, self._choices, self._in_caller = servers, random.Random(seed), in_caller

    async def each_in_turn(self, history):
        faults = [self.flush, self.kill_a_caller, self.block_a_caller]
        if history.window:
            faults += [self.lose_messages, self.lose_messages_and_flush]
        for fault in faults:
            await history.advance(self._choices.randrange(100, 300))
            await fault(history)

    async def lose_messages_and_flush(self, history):
        """The flush removes what Redis knew of the messages."""
        await self.lose_messages(history, then_flush=True)

    async def lose_messages(self, history, *, then_flush=False):
        """Copies are trusted longest in a calm. So one comes before the loss, and one after it."""
        async with _calm(history):
            await asyncio.sleep(2 * history.window)
        history.loses_messages, goal = True, history.counts["confirmed"] + self._choices.randint(1, 8)
        while history.counts["confirmed"] < goal:
            await history.advance(1)
        async with _calm(history):
            if then_flush:
                self._flush_now(history)
            await history.close_window()
            history.loses_messages = False
            await history.advance(500)

    async def flush(self, history):
        for _ in range(5):
            await history.advance(self._choices.randrange(20, 200))
            self._flush_now(history)

    async def kill_a_caller(self, history):
        async with self._caller(history, _miss_and_die) as caller:
            with suppress(WorkerDied):
                await asyncio.to_thread(caller.result)
            await _check_stored_and_write(history)
            history.counts["killed callers"] += 1

    async def block_a_deaf_caller(self, history):
        await self.block_a_caller(history, loses_messages=True)

    async def block_a_caller(self, history, *, loses_messages=False):
        """Its row is invalidated meanwhile, and it wakes when the window has closed."""
        has_returned, wake = Event(), Event()
        async with self._caller(history, _miss_and_block, has_returned, wake, loses_messages) as caller:
            await has_returned.wait()
            await _check_stored_and_write(history)
            await asyncio.sleep(history.window)
            wake.set()
            for row in await asyncio.to_thread(caller.result):
                _check(history, row, "lost" if loses_messages else "heard")
            history.counts["blocked callers"] += 1

    def _flush_now(self, history):
        for server in self._servers:
            server.client.flushall()
        history.counts["flushes"] += 1

    @asynccontextmanager
    async def _caller(self, history, fate, *arguments):
        """In a calm, as any other write might rightly drop what it stores."""
        async with _calm(history):
            for id in SPARE_ROWS:
                assert await history.write_spare(id)
            same_history = (type(history), history.url, history.options | {"ttl": history.ttl})
            caller = Worker(_call, *same_history, history.versions, self._in_caller, fate, *arguments)
            try:
                await asyncio.to_thread(caller.start)
                yield caller
            finally:
                caller.close()


@asynccontextmanager
async def _calm(history):
    history.is_calm = True
    await history.turn_over()
    yield
    history.is_calm = False


async def _check_stored_and_write(history):
    """The caller's miss has returned, so nobody has to load its row again."""
    reader, loads = history.caches[0], history.loads[_LAST_ROW]
    _check(history, await history.read_spare(reader, _LAST_ROW), "stored")
    history.counts["lost commits"] += history.loads[_LAST_ROW] - loads
    assert await history.write_spare(_LAST_ROW)


def _check(history, row, when):
    if row.version < (floor := history.versions[row.id]):
        history.stale_reads.append(StaleRead("by_group", row, floor, "key", f"stopped caller: {when}"))


async def _call(kind, url, options, versions, prepare, fate, *arguments):
    history = kind(url, seed=0, caches=1, **options)
    history.versions = versions
    async with history.caches[0] as cache:
        for id in SPARE_ROWS[:-1]:  # After these, it expects a miss, and its connection knows the scripts.
            await history.read_spare(cache, id)
        if prepare:
            prepare()
        return await fate(history, lambda: history.read_spare(cache, _LAST_ROW), *arguments)


async def _miss_and_die(history, read):
    await read()
    os.kill(os.getpid(), signal.SIGKILL)


async def _miss_and_block(history, read, has_returned, wake, loses_messages):
    """It reads before its loop has seen the commit's reply, and again when that has left a copy."""
    history.loses_messages = loses_messages
    await read()
    has_returned.set()
    wake.wait_sync()
    return [await read(), await read()]
