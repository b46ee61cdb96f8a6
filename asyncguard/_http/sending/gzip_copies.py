"""The gzip copies of pages, made once in a process.

A copy is found by the digest of its page's body, so it is never out of date and needs no invalidation.
"""

import asyncio
import threading
import zlib
from collections import OrderedDict
from typing import NamedTuple
from weakref import WeakKeyDictionary

from asyncguard._core.memory import Memory
from asyncguard._http.rules.stored import Stored

_BUDGET_WITH_NO_TIER = 16 << 20
_LARGEST_ON_THE_LOOP = 16 << 10
_OVERHEAD = 400


class Gzipped(NamedTuple):
    body: bytes
    checksum: int


class GzipCopies:
    """They take up to a quarter of the memory tier's budget. The newest stays, however large it is."""

    def __init__(self) -> None:
        self.weight = 0
        self._copies: OrderedDict[bytes, Gzipped] = OrderedDict()
        self._making: dict[tuple[asyncio.AbstractEventLoop, bytes], asyncio.Future[Gzipped]] = {}
        self._lock = threading.Lock()

    async def get(self, page: Stored, memory: Memory) -> Gzipped:
        key, making = page.digest, None
        with self._lock:
            if (copy := self._copies.get(key)) is not None:
                self._copies.move_to_end(key)
                return copy
            if len(page.body) > _LARGEST_ON_THE_LOOP:
                loop = asyncio.get_running_loop()
                if (making := self._making.get((loop, key))) is None:
                    making = loop.run_in_executor(None, self._make_for, loop, key, page.body, memory)
                    self._making[loop, key] = making
        # Shielded, as one client's leaving must not cancel what the others wait for.
        return self._make(key, page.body, memory) if making is None else await asyncio.shield(making)

    def _make_for(self, loop: asyncio.AbstractEventLoop, key: bytes, body: bytes, memory: Memory) -> Gzipped:
        try:
            return self._make(key, body, memory)
        finally:
            with self._lock:
                del self._making[loop, key]

    def _make(self, key: bytes, body: bytes, memory: Memory) -> Gzipped:
        compressed = zlib.compress(body, wbits=zlib.MAX_WBITS + 16)  # with no time in its header
        copy = Gzipped(compressed, zlib.crc32(compressed))
        budget = memory.lendable if memory.is_on else _BUDGET_WITH_NO_TIER
        with self._lock:
            if self._copies.setdefault(key, copy) is copy:
                self.weight += len(compressed) + _OVERHEAD
            while self.weight > budget and len(self._copies) > 1:
                self.weight -= len(self._copies.popitem(last=False)[1].body) + _OVERHEAD
            memory.lend(self.weight)
        return copy


_COPIES: WeakKeyDictionary[Memory, GzipCopies] = WeakKeyDictionary()


def copies_beside(memory: Memory) -> GzipCopies:
    """All the rules and middleware of one cache share them."""
    return _COPIES.get(memory) or _COPIES.setdefault(memory, GzipCopies())
