"""One consumer of a Redis Stream. Its reads block, so it has connections of its own."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from time import monotonic
from typing import Any

from asyncguard._background.ports import Message
from asyncguard._core.lifetimes import milliseconds
from asyncguard._redis import script
from asyncguard._redis.client.connections import Connections
from asyncguard._redis.client.discovery import discover
from asyncguard._redis.client.pipeline import Item, Pipeline
from asyncguard._redis.links.link import Links
from asyncguard._tokens import new_token

_BLOCK = 0.5
_POLL = 0.02
# A new group also takes the messages of the last minute, such as those sent during start-up.
_LOOK_BACK = 60


class RedisConsumer:
    def __init__(self, links: Links, stream: str, name: str, claim_after: float) -> None:
        self._links = links
        self._tier = tier = links.tier
        self._loop = asyncio.get_running_loop()
        self._stream = stream
        self._group = tier.names.prefix + name
        self._name = new_token() + tier.signature
        self._claim_after = max(claim_after, 4 * _BLOCK)
        self._connections: Connections | None = None
        self._heard_at = tier.clock.now()
        self._tended_at = 0.0
        links.current()

    @property
    def is_retired(self) -> bool:
        return self._links.is_retired

    def report(self, error: Exception) -> None:
        if not self._tier.status.is_away:  # an outage has its own line
            self._tier.status.on_refusal(error)

    async def receive(self, most: int, unfinished: Iterable[str]) -> list[Message]:
        """Wait briefly for messages, new or a dead consumer's. Raises if Redis is away or refuses."""
        try:
            if self._connections is None:
                self._connections = Connections(self._tier.address, self._tier.timeout + 2 * _BLOCK)
                self._tended_at = 0.0
                await discover(self._connections)
            return await self._tend(self._connections, unfinished) or await self._read(
                self._connections, most
            )
        except BaseException:
            await self.close()
            raise

    def acknowledge(self, ids: list[str]) -> None:
        """If this is lost, the message is only handled again."""
        self._pipeline().send(self._stream, "XACK", self._stream, self._group, *ids)

    async def run_in_turn(self, key: str, refresh: Callable[[], Awaitable[object]]) -> None:
        """Run `refresh`, unless another consumer begins one for the key from now on, and succeeds.

        Refreshes that overlap void each other, so under a flow of messages none would be stored.
        """
        token, earlier, ending = new_token().encode(), None, "fail"
        try:
            while True:
                pipeline = self._pipeline()
                call = self._merge(pipeline, key, token, "begin")
                await pipeline.wait()
                runner, done = call.reply or (token, b"")
                earlier = earlier or (runner, done, b"")
                if done not in earlier:
                    return
                if runner == token:
                    await refresh()
                    ending = "succeed"
                    return
                await asyncio.sleep(_POLL)
        finally:
            self._merge(self._pipeline(), key, token, ending)

    async def close(self) -> None:
        connections, self._connections = self._connections, None
        if connections is not None:
            await connections.close()

    def _pipeline(self) -> Pipeline:
        """A link that has closed is not opened again: what is asked of it fails, as in an outage."""
        if (link := self._links.if_open(self._loop)) is not None:
            return link.pipeline()
        pipeline = Pipeline(self._loop)
        pipeline.finish(False)
        return pipeline

    def _merge(self, pipeline: Pipeline, key: str, token: bytes, step: str) -> Item:
        state = f"{self._group}:refreshing:{{{key}}}"
        return pipeline.run(script.MERGE_REFRESH, (state,), (token, step, milliseconds(self._claim_after)))

    async def _tend(self, connections: Connections, unfinished: Iterable[str]) -> list[Message]:
        if monotonic() < self._tended_at + _BLOCK:
            return []
        self._tended_at = monotonic()
        pipeline = Pipeline(connections.loop)
        start = milliseconds(self._heard_at - _LOOK_BACK)
        args = (self._group, self._name, start, milliseconds(self._claim_after), " ".join(unfinished))
        call = pipeline.run(script.TEND_STREAM, (self._stream,), args)
        await connections.execute(pipeline)
        self._heard_at = self._tier.clock.now()
        return _messages(call.reply)

    async def _read(self, connections: Connections, most: int) -> list[Message]:
        if most <= 0:
            await connections.pause(_BLOCK / 10)
            return []
        pipeline = Pipeline(connections.loop)
        options = ("COUNT", most, "BLOCK", milliseconds(_BLOCK), "STREAMS", self._stream, ">")
        call = pipeline.send(self._stream, "XREADGROUP", "GROUP", self._group, self._name, *options)
        await connections.execute(pipeline)
        return _messages(call.reply[0][1]) if call.reply else []


def _messages(reply: list[Any]) -> list[Message]:
    return [Message(id.decode(), dict(zip(pairs[::2], pairs[1::2], strict=True))) for id, pairs in reply]
