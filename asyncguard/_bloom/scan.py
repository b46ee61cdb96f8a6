"""Turns a source of ids into a filter's bits, in bounded memory and without stalling the event loop."""

import asyncio
import inspect
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Awaitable, Callable, Generator, Iterable, Iterator, KeysView, Sized
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

from asyncguard._bloom.arithmetic import DIGEST_BYTES, MOST_BITS, Header, bits_for, digests, hashes_for
from asyncguard._bloom.bitset import Bitset
from asyncguard._core.jobs import in_thread

Ids: TypeAlias = Iterable[Any] | AsyncIterable[Any]
Source: TypeAlias = Callable[[], Ids | Awaitable[Ids]]

_CHUNK = 1024
# Until this many are kept (32 MB) the size can follow the count. Past it, the next build's does.
_MOST_KEPT_CHUNKS = 2048
_HEADROOM = 1.25


class LiveSource(ABC):
    """A source that also adds each new id to the filters that it fills."""

    @abstractmethod
    def feed(self, filter: Any) -> None: ...


class Scan:
    """`expected` is a guess at the number of members, to make room for."""

    def __init__(self, name: str, capacity: int, error_rate: float, expected: int) -> None:
        self.name = name
        self.count = 0
        self._spellings = 0  # an id that is not in its folded form takes the room of two
        self._capacity = capacity
        self._error_rate = error_rate
        self._expected = expected
        self._kept: list[bytes] = []
        self._bitset: Bitset | None = None
        self._is_cancelled = False

    async def run(self, source: Source) -> tuple[Header, memoryview]:
        if inspect.iscoroutinefunction(source) or inspect.isasyncgenfunction(source):
            ids = source()
        else:
            ids = await in_thread(partial(self._scan_blocking, source), self._cancel)
        if inspect.isawaitable(ids):
            ids = await ids
        if isinstance(ids, AsyncIterable):
            await self._scan_async(ids)
        else:
            with closing(self._chunks(ids)) as chunks:
                for chunk in chunks:
                    await _between_other_tasks(self._take(chunk))
        await _between_other_tasks(self._set_kept())
        assert self._bitset is not None
        await _between_other_tasks(self._bitset.recount(self._spellings))
        return self._bitset.header, self._bitset.data

    def _cancel(self) -> None:
        self._is_cancelled = True

    def _scan_blocking(self, source: Source) -> Any:
        """A blocking cursor must be read, and closed, by the thread that opened it."""
        ids = source()
        if inspect.isawaitable(ids) or isinstance(ids, AsyncIterable):
            return ids
        with closing(self._chunks(ids)) as chunks:
            for chunk in chunks:
                for _ in self._take(chunk):
                    if self._is_cancelled:
                        return ()
                    time.sleep(0)  # hands the GIL to the event loop, which would wait 5 ms for it
        return ()

    async def _scan_async(self, ids: AsyncIterable[Any]) -> None:
        chunk = []
        try:
            async for id in ids:
                chunk.append(id)
                if len(chunk) == _CHUNK:
                    await _between_other_tasks(self._take(chunk))
                    chunk = []
        finally:
            if inspect.isasyncgen(ids):
                await ids.aclose()  # gives back its database connection now
        await _between_other_tasks(self._take(chunk))

    def _chunks(self, ids: Any) -> Generator[list[Any], None, None]:
        if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
            raise TypeError(
                f"the ids of the filter {self.name!r} must be an iterable of ids, not {type(ids).__name__}"
            )
        if isinstance(ids, Sized):
            self._expected = max(self._expected, len(ids))
        # The app may change its own collection meanwhile: a removal from a list would skip another id.
        remaining = iter(tuple(ids) if isinstance(ids, list | set | dict | KeysView) else ids)
        try:
            while chunk := list(islice(remaining, _CHUNK)):
                yield chunk
        finally:
            if inspect.isgenerator(remaining):
                remaining.close()

    def _take(self, ids: list[Any]) -> Iterator[None]:
        self._kept.append(digests(ids))
        self._spellings += len(self._kept[-1]) // DIGEST_BYTES
        self.count += len(ids)
        yield
        if self._bitset is not None or len(self._kept) >= _MOST_KEPT_CHUNKS:
            yield from self._set_kept()

    def _set_kept(self) -> Iterator[None]:
        if self._bitset is None:
            self._bitset = Bitset.empty(self._empty_header())
            yield from self._bitset.reserve()
        while self._kept:
            yield from self._bitset.fill(self._kept.pop())

    def _empty_header(self) -> Header:
        if self._spellings > self.count:
            self._capacity = self._capacity * self._spellings // self.count
            self._error_rate /= 2  # a lookup of such an id has two chances to pass
        if (members := max(self._spellings, self._expected)) > self._capacity:
            self._capacity = int(members * _HEADROOM)
        bits = min(MOST_BITS, bits_for(self._capacity, self._error_rate))
        return Header(hashes_for(bits, self._capacity, self._error_rate), bits, self._capacity, 0, 0)


async def _between_other_tasks(steps: Iterator[None]) -> None:
    for _ in steps:
        await asyncio.sleep(0)
