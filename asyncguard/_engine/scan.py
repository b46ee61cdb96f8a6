"""Turns a source of ids into a filter's bits, in bounded memory and without stalling the event loop."""

import asyncio
import importlib
import inspect
import logging
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from functools import partial
from itertools import islice
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeAlias

from asyncguard._engine.background import in_thread
from asyncguard._pure.bloom import MOST_BITS, Header, bits_for, digests, hashes_for

if TYPE_CHECKING:
    from asyncguard._pure.bitset import Bitset

logger = logging.getLogger("asyncguard")

Ids: TypeAlias = Iterable[Any] | AsyncIterable[Any]
Source: TypeAlias = Callable[[], Ids | Awaitable[Ids]]

_CHUNK = 4096
# Up to here the digests are kept, so the size can follow the count. Past it, the next build's does.
_MOST_KEPT = 2_000_000
_HEADROOM = 1.25
_REPORT_EVERY = 10.0


class Scan:
    def __init__(self, name: str, capacity: int, error_rate: float, former_members: int) -> None:
        self.count = 0
        self._name = name
        self._capacity = capacity
        self._error_rate = error_rate
        self._former_members = former_members
        self._kept: list[bytes] = []
        self._bitset: Bitset | None = None
        self._is_cancelled = False
        self._next_report = monotonic() + _REPORT_EVERY

    async def run(self, source: Source) -> tuple[Header, memoryview]:
        await in_thread(partial(importlib.import_module, "asyncguard._pure.bitset"))
        if inspect.iscoroutinefunction(source) or inspect.isasyncgenfunction(source):
            ids = source()
        else:
            ids = await in_thread(partial(self._scan_in_thread, source), self._cancel)
        if inspect.isawaitable(ids):
            ids = await ids
        if isinstance(ids, AsyncIterable):
            await self._scan_async(ids)
        else:
            for _ in self._chunks(ids):
                await asyncio.sleep(0)
        bitset = await in_thread(self._set_kept, self._cancel)
        return Header(bitset.hashes, bitset.bits, self._capacity, self.count, 0), bitset.view()

    def _cancel(self) -> None:
        self._is_cancelled = True

    def _scan_in_thread(self, source: Source) -> Any:
        """A blocking cursor must be read by the thread that opened it."""
        ids = source()
        if inspect.isawaitable(ids) or isinstance(ids, AsyncIterable):
            return ids
        for _ in self._chunks(ids):
            if self._is_cancelled:
                break
        return ()

    async def _scan_async(self, ids: AsyncIterable[Any]) -> None:
        chunk = []
        try:
            async for id in ids:
                chunk.append(id)
                if len(chunk) == _CHUNK:
                    self._take(chunk)
                    chunk = []
                    await asyncio.sleep(0)
        finally:
            if inspect.isasyncgen(ids):
                await ids.aclose()  # gives back its database connection now
        self._take(chunk)

    def _chunks(self, ids: Any) -> Iterable[None]:
        if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
            raise TypeError(
                f"the ids of the filter {self._name!r} must be an iterable of ids, not {type(ids).__name__}"
            )
        remaining = iter(ids)
        while chunk := list(islice(remaining, _CHUNK)):
            self._take(chunk)
            yield

    def _take(self, ids: list[Any]) -> None:
        self._kept.append(digests(ids))
        self.count += len(ids)
        if self._bitset is None and self.count > _MOST_KEPT:
            self._allocate(max(self.count, self._former_members))
        if self._bitset is not None:
            # Two for one: the backlog shrinks, and no call takes long.
            for _ in range(min(2, len(self._kept))):
                self._bitset.add(self._kept.pop())
        if monotonic() > self._next_report:
            self._next_report = monotonic() + _REPORT_EVERY
            logger.info("filter %r: %d ids scanned so far", self._name, self.count)

    def _allocate(self, members: int) -> "Bitset":
        from asyncguard._pure.bitset import Bitset

        if members > self._capacity:
            self._capacity = int(members * _HEADROOM)
        bits = min(MOST_BITS, bits_for(self._capacity, self._error_rate))
        self._bitset = Bitset(bits, hashes_for(bits, self._capacity))
        return self._bitset

    def _set_kept(self) -> "Bitset":
        bitset = self._bitset or self._allocate(self.count)
        while self._kept and not self._is_cancelled:
            bitset.add(b"".join(self._kept[-4:]))
            del self._kept[-4:]
        return bitset
