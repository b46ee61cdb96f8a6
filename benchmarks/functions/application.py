"""One process of an application under a drill: a cached function over a table that can change."""

import asyncio
import time
from contextlib import contextmanager, suppress

from benchmarks.adapters import open_adapter
from benchmarks.adapters.base import USER_KEY
from benchmarks.remote import Remote

from .filters import source_of

DEADLINE = 20


@contextmanager
def application(setup, redis):
    with Remote(_Application(), deadline=DEADLINE) as remote:
        remote.ask("start", setup, redis.url)
        yield remote


class _Application:
    def __init__(self):
        self._row = "old"
        self._load_seconds = 0
        self._loads_ended = []

    async def start(self, setup, url):
        async def get_user(user_id: int):
            row = {"id": user_id, "row": self._row}
            self._loading.set()
            await asyncio.sleep(self._load_seconds)
            self._loads_ended.append(time.monotonic())
            return row

        self._loading = asyncio.Event()
        self._adapter = await open_adapter(setup, url)
        self._loader = get_user
        self._get = self._adapter.cached(get_user, USER_KEY)
        self._invalidate = self._adapter.invalidator(self._get)

    async def read(self, user_id):
        return (await self._get(user_id))["row"]

    async def write(self, row):
        self._row = row

    async def loads(self):
        return len(self._loads_ended)

    async def try_to_invalidate(self, user_id):
        """Give the name of what it raised, if anything."""
        [result] = await asyncio.gather(self._invalidate(user_id), return_exceptions=True)
        return type(result).__name__ if isinstance(result, BaseException) else None

    async def crowd(self, user_id, callers, load_seconds, start_at=0):
        """Give when each load ended, when the last caller was answered, and how many calls failed."""
        self._load_seconds, self._loads_ended = load_seconds, []
        await asyncio.sleep(start_at - time.monotonic())
        answered_at = []

        async def call():
            with suppress(Exception):
                if await self._get(user_id) == {"id": user_id, "row": self._row}:
                    answered_at.append(time.monotonic())

        await asyncio.gather(*(call() for _ in range(callers)))
        return self._loads_ended, max(answered_at, default=0), callers - len(answered_at)

    async def cancel_first_of(self, callers):
        """Give how many of the others get the value."""
        first = await self._begin_slow_read()
        others = [asyncio.create_task(self.read(1)) for _ in range(callers - 1)]
        await asyncio.sleep(0.1)
        first.cancel()
        return (await asyncio.gather(*others, return_exceptions=True)).count(self._row)

    async def update_during_load(self, row):
        reader = await self._begin_slow_read()
        await self.write(row)
        await self._invalidate(1)
        await reader

    async def change_own_value(self):
        """Give who saw the change, after a miss and after a hit."""
        self._load_seconds = 0.1
        seen_by = set()
        for _ in ("miss", "hit"):
            own, concurrent = await asyncio.gather(self._get(1), self._get(1))
            own["row"] = "changed"
            others = {"concurrent": concurrent, "later": await self._get(1)}
            seen_by |= {who for who, value in others.items() if value["row"] == "changed"}
        return sorted(seen_by)

    async def fill_filter(self, ids):
        self._get, fill = self._adapter.filtered(self._loader, capacity=10 * len(ids))
        await fill(source_of(ids))

    async def rejected_among(self, ids):
        return sum([not await self._get(user_id) for user_id in ids])

    async def _begin_slow_read(self):
        self._load_seconds = 0.5
        reader = asyncio.create_task(self.read(1))
        await self._loading.wait()
        return reader
