"""Ordering steps across processes. Pass these to workers as arguments.

They are built on pipes, because those of `multiprocessing` cannot be awaited, and deadlock
once a process is killed while it waits.
"""

import asyncio
import multiprocessing
import os

from .waiting import PATIENCE


class Event:
    """Set once and for good: nobody reads the pipe, so it stays readable for all."""

    def __init__(self):
        self._reader, self._writer = multiprocessing.Pipe(duplex=False)

    def set(self):
        if not self.is_set():
            self._writer.send_bytes(b"")

    def is_set(self):
        return self._reader.poll()

    async def wait(self, *, within=PATIENCE):
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        descriptor = os.dup(self._reader.fileno())  # A loop keeps only one callback for each.
        loop.add_reader(descriptor, readable.set)
        try:
            async with asyncio.timeout(within):
                await readable.wait()
        finally:
            loop.remove_reader(descriptor)
            os.close(descriptor)

    def wait_sync(self, *, within=PATIENCE):
        if not self._reader.poll(within):
            raise TimeoutError(f"the event was not set within {within} s")


class Barrier:
    """Holds callers until `parties` of them have arrived, then stays open."""

    def __init__(self, parties):
        self._opened = Event()
        self._tickets, writer = multiprocessing.Pipe(duplex=False)
        with writer:
            os.write(writer.fileno(), bytes(parties - 1))

    async def wait(self, *, within=PATIENCE):
        self._arrive()
        await self._opened.wait(within=within)

    def wait_sync(self, *, within=PATIENCE):
        self._arrive()
        self._opened.wait_sync(within=within)

    def _arrive(self):
        if not os.read(self._tickets.fileno(), 1):  # The last to arrive finds no ticket left.
            self._opened.set()
