"""Turns a source of ids into a filter's bits, in bounded memory and without stalling the event loop."""

import asyncio
import inspect
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Awaitable, Callable, Generator, Iterable, KeysView, Sized
from contextlib import closing
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias

from asyncguard._bloom.arithmetic import DIGEST_BYTES, MOST_BITS, Header, bits_for, digests, hashes_for
from asyncguard._core.jobs import in_thread

if TYPE_CHECKING:
    from asyncguard._bloom.bitset import Bitset

Ids: TypeAlias = Iterable[Any] | AsyncIterable[Any]
Source: TypeAlias = Callable[[], Ids | Awaitable[Ids]]

_CHUNK = 1024
# Until this many are kept (32 MB) the size can follow the count. Past it, the next build's does.
_MOST_KEPT_CHUNKS = 2048
# Each call of numpy waits for the GIL again, so beside a busy event loop there must be few.
_CHUNKS_PER_PASS = 64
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
            ids = await self._in_thread(partial(self._scan_blocking, source))
        if inspect.isawaitable(ids):
            ids = await ids
        if isinstance(ids, AsyncIterable):
            await self._scan_async(ids)
        else:
            with closing(self._chunks(ids)) as chunks:
                for chunk in chunks:
                    await self._take_and_pause(chunk)
        result: tuple[Header, memoryview] = await self._in_thread(self._finish)
        return result

    async def _in_thread(self, work: Callable[[], Any]) -> Any:
        return await in_thread(work, self._cancel)

    def _cancel(self) -> None:
        self._is_cancelled = True

    def _scan_blocking(self, source: Source) -> Any:
        """A blocking cursor must be read, and closed, by the thread that opened it."""
        ids = source()
        if inspect.isawaitable(ids) or isinstance(ids, AsyncIterable):
            return ids
        with closing(self._chunks(ids)) as chunks:
            for chunk in chunks:
                if self._is_cancelled:
                    break
                if self._take(chunk):
                    self._set_kept()
        return ()

    async def _scan_async(self, ids: AsyncIterable[Any]) -> None:
        chunk = []
        try:
            async for id in ids:
                chunk.append(id)
                if len(chunk) == _CHUNK:
                    await self._take_and_pause(chunk)
                    chunk = []
        finally:
            if inspect.isasyncgen(ids):
                await ids.aclose()  # gives back its database connection now
        self._take(chunk)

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

    async def _take_and_pause(self, ids: list[Any]) -> None:
        await (self._in_thread(self._set_kept) if self._take(ids) else asyncio.sleep(0))

    def _take(self, ids: list[Any]) -> bool:
        """True if it is time to set the bits of those kept."""
        self._kept.append(digests(ids))
        self._spellings += len(self._kept[-1]) // DIGEST_BYTES
        self.count += len(ids)
        return len(self._kept) >= _MOST_KEPT_CHUNKS

    def _set_kept(self) -> "Bitset":
        bitset = self._bitset = self._bitset or self._allocate()
        while self._kept and not self._is_cancelled:
            bitset.add(b"".join(self._kept[-_CHUNKS_PER_PASS:]))
            del self._kept[-_CHUNKS_PER_PASS:]
        return bitset

    def _allocate(self) -> "Bitset":
        from asyncguard._bloom.bitset import Bitset

        if self._spellings > self.count:
            self._capacity = self._capacity * self._spellings // self.count
            self._error_rate /= 2  # a lookup of such an id has two chances to pass
        if (members := max(self._spellings, self._expected)) > self._capacity:
            self._capacity = int(members * _HEADROOM)
        bits = min(MOST_BITS, bits_for(self._capacity, self._error_rate))
        return Bitset(bits, hashes_for(bits, self._capacity, self._error_rate))

    def _finish(self) -> tuple[Header, memoryview]:
        bitset = self._set_kept()
        header = Header(bitset.hashes, bitset.bits, self._capacity, self._spellings, bitset.count_ones())
        return header, bitset.view()
