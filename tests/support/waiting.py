"""Polling, for conditions that no event signals."""

import asyncio
import inspect
import time

# Generous, because only a failure waits this long, and CI machines are often busy.
PATIENCE = 30


async def eventually(predicate, *, within=5):
    """Return the first true value of `predicate`, which may be plain or async."""
    for pause in _pauses(predicate, within):
        await asyncio.sleep(pause)
        value = predicate()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value


def eventually_sync(predicate, *, within=5):
    """Return the first true value of `predicate`, blocking meanwhile."""
    for pause in _pauses(predicate, within):
        time.sleep(pause)
        if value := predicate():
            return value


def _pauses(predicate, within):
    deadline = time.monotonic() + within
    yield 0
    while (left := deadline - time.monotonic()) > 0:
        # Most conditions come true at once, and a long wait should not keep a core busy.
        yield min(left, 0.001 + (within - left) / 10, 0.05)
    raise AssertionError(f"{getattr(predicate, '__qualname__', predicate)} was still false after {within} s")
