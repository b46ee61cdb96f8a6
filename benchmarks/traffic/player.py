"""One process of an application, which makes each call at its time whether or not the last has ended."""

import asyncio
import gc
import time
from dataclasses import dataclass, field

from benchmarks.adapters import open_adapter
from benchmarks.adapters.base import USER_KEY
from benchmarks.results import require

from .model import QUERY_SECONDS, TTL, Read, Write

# Past this, calls are refused and count as failed, or one slow moment would start an overload.
_MOST_CALLS_AT_ONCE = 100


@dataclass
class Span:
    """What one process did in the warm-up, or in one round."""

    calls: int = 0
    failed_calls: int = 0
    loads: int = 0
    cpu_seconds: float = 0
    # Plain tuples of numbers, which the garbage collector stops following.
    reads: list = field(default_factory=list)
    writes: list = field(default_factory=list)


class Player:
    def __init__(self, rows):
        self._rows = rows
        self._span = Span()
        self._queries = {}  # when each key's last one began and ended
        self._calls = set()

    async def start(self, setup, url):
        """With no set-up, it calls nothing, which shows what the player itself costs."""

        async def get_user(user_id: int):
            self._span.loads += 1
            began = time.monotonic()
            await asyncio.sleep(QUERY_SECONDS)
            self._queries[user_id] = began, time.monotonic()
            return {"id": user_id, "queried_at": began, "rows": self._rows}

        async def nothing(user_id):
            return {"id": user_id, "queried_at": time.monotonic()}

        self._get = self._invalidate = nothing
        if setup:
            adapter = await open_adapter(setup, url)
            adapter.ttl = TTL
            self._get = adapter.cached(get_user, USER_KEY)
            self._invalidate = adapter.invalidator(self._get)
        await self._get(0)  # Opens connections.

    async def play(self, arrivals_by_span, start_at):
        gc.freeze()  # A collection should not have to walk the arrivals.
        spans = []
        for arrivals in arrivals_by_span:
            self._span = span = Span(calls=len(arrivals))
            cpu_before = time.process_time()
            for at, key, is_write in arrivals:
                await asyncio.sleep(start_at + at - time.monotonic())
                self._begin(self._write if is_write else self._read, key)
            await asyncio.gather(*self._calls)
            span.cpu_seconds = time.process_time() - cpu_before
            spans.append(span)
        for span in spans:
            span.reads, span.writes = list(map(Read._make, span.reads)), list(map(Write._make, span.writes))
        return spans

    def _begin(self, call, key):
        if len(self._calls) >= _MOST_CALLS_AT_ONCE:
            self._span.failed_calls += 1
            return
        self._calls.add(task := asyncio.create_task(self._noting_failure(call, key)))
        task.add_done_callback(self._calls.discard)

    async def _noting_failure(self, call, key):
        try:
            await call(key)
        except Exception:
            self._span.failed_calls += 1

    async def _read(self, key):
        began = time.monotonic()
        value = await self._get(key)
        ended = time.monotonic()
        require(value["id"] == key, "gave a wrong answer")
        query_began, query_ended = self._queries.get(key, (0, 0))
        in_query = max(0, query_ended - max(began, query_began))
        self._span.reads.append((key, began, ended - began - in_query, value["queried_at"]))

    async def _write(self, key):
        committed_at = time.monotonic()
        await self._invalidate(key)
        self._span.writes.append((key, committed_at, time.monotonic()))
