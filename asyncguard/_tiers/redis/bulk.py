"""Reads a long list of keys in pieces, which travel while earlier ones are decoded."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import NamedTuple, TypeAlias

from asyncguard._pure.tokens import tick
from asyncguard._tiers.redis.link import Link
from asyncguard._tiers.redis.lookups import Found, Tags

# A piece stays in the processor's cache, and holds up neither Redis nor the event loop.
_SMALLEST_PIECE, _LARGEST_PIECE = 500, 2000
_PIECES_AHEAD = 4


class Unchecked(NamedTuple):
    stored: list[bytes | None]
    tokens: bytes  # what the tags hold now; empty, which no entry matches, if one is missing


Answer: TypeAlias = list[Found] | Unchecked
_Pending: TypeAlias = Callable[[], Awaitable[Answer]]


async def read_in_pieces(
    link: Link, keys: list[str], tags: Tags | list[Tags], *, needs_entries: bool
) -> AsyncGenerator[tuple[slice, Answer, int], None]:
    """Give each piece's place, what it holds, and a tick before its read. `tags` is for all keys, or each."""
    size = min(max(len(keys) // 8, _SMALLEST_PIECE), _LARGEST_PIECE)
    asked: deque[tuple[slice, _Pending, int]] = deque()
    for start in range(0, len(keys), size):
        piece, since = slice(start, start + size), tick()
        some = keys[piece]
        if isinstance(tags, list):
            pending = _look_up(link, some, tags[piece])
        elif needs_entries or link.tier.names.shards > 1:
            pending = _look_up(link, some, [tags] * len(some))
        else:
            pending = _get(link, some, tags)
        asked.append((piece, pending, since))
        is_last = piece.stop >= len(keys)
        if not is_last:
            await asyncio.sleep(0)  # it leaves now, in a batch of its own
        while len(asked) > (0 if is_last else _PIECES_AHEAD):
            piece, pending, since = asked.popleft()
            yield piece, await pending(), since


def _look_up(link: Link, keys: list[str], tags: list[Tags]) -> _Pending:
    async def look_up() -> list[Found]:
        return await link.lookups().many(keys, tags)

    task = link.loop.create_task(look_up())
    return lambda: task


def _get(link: Link, keys: list[str], tags: Tags) -> _Pending:
    """One bare MGET, with none of the bookkeeping of `Lookups`."""
    names, batch = link.tier.names, link.batch()
    prefix = names.prefix
    tag_keys = [names.tag(tag, 0) for tag in tags]
    call = batch.send(tag_keys[0], b"MGET", *tag_keys, *[prefix + key for key in keys])

    async def answer() -> Unchecked:
        await batch.wait()
        reply, call.reply = call.reply, None  # the link keeps its latest batch
        if reply is None:
            return Unchecked([None] * len(keys), b"")
        tokens = reply[: len(tags)]
        return Unchecked(reply[len(tags) :], b"".join(tokens) if all(tokens) else b"")

    return answer
