"""One link's subscription to the channel, and the callers whom its messages wake."""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Callable, Collection, Container

from msgspec import msgpack
from redis.exceptions import RedisError, ResponseError

from asyncguard._core.scheduling import Waiter
from asyncguard._redis.client.cluster import Cluster, Part
from asyncguard._redis.client.connections import Connections
from asyncguard._redis.client.pipeline import Pipeline
from asyncguard._redis.client.wire import Wire
from asyncguard._redis.links.heartbeat import Heartbeat
from asyncguard._redis.links.messages import Question, question_in
from asyncguard._redis.links.primaries import Primaries
from asyncguard._redis.links.tier import RedisTier
from asyncguard._tokens import tick

logger = logging.getLogger("asyncguard")

PING_EVERY = 1.0
_PINGS_PER_TRY = 4  # to subscribe, after a refusal
_TRIES_TO_LISTEN = 3
_MOST_WOKEN = 200


class Listener:
    def __init__(
        self, tier: RedisTier, loop: asyncio.AbstractEventLoop, submit: Callable[[Pipeline], None]
    ) -> None:
        self._submit = submit
        self.is_subscribed = False
        self.heartbeat = Heartbeat(tier)
        self._tier = tier
        self._loop = loop
        self._sleepers: dict[str, set[Waiter[None]]] = {}
        self._woken: deque[tuple[int, Container[str]]] = deque(maxlen=_MOST_WOKEN)  # each after its tick

    def listen(self, key: str, waiter: Waiter[None]) -> None:
        """Resume the waiter when the lock of `key` may have been released. Pair with `unlisten`."""
        self._sleepers.setdefault(key, set()).add(waiter)

    def unlisten(self, key: str, waiter: Waiter[None]) -> None:
        sleepers = self._sleepers[key]
        sleepers.discard(waiter)
        if not sleepers:
            del self._sleepers[key]

    def has_woken(self, key: str, since: int) -> bool:
        """Whether a waiter would have been resumed that had listened from that tick."""
        recent = itertools.takewhile(lambda woken: woken[0] > since, reversed(self._woken))
        return any(key in keys for _, keys in recent)

    def wake(self, keys: Collection[str]) -> None:
        self._woken.append((tick(), keys))
        for key in keys if self._sleepers else ():
            for waiter in self._sleepers.get(key, ()):
                waiter.resume()

    def wake_all(self) -> None:
        self.wake(list(self._sleepers))

    async def subscribe(self, connections: Connections, wire: Wire) -> None:
        wire.listen(self._on_message)
        try:
            await connections.ask(wire, "SUBSCRIBE", self._tier.names.channel)
            self.is_subscribed = True
        except ResponseError as error:
            self.is_subscribed = False
            self._tier.status.warn(
                "subscribe",
                f"Redis refuses the channel {self._tier.names.channel} ({error}). Until its user may use it,"
                " waiters poll, and other processes see an invalidation only after memory_ttl",
            )

    async def subscribe_anywhere(self, cluster: Cluster, primaries: Primaries) -> tuple[Part, Wire]:
        """On any primary that answers."""
        for tries_left in reversed(range(_TRIES_TO_LISTEN)):
            node = primaries.any_part().owners[0]
            part = Part(cluster, node)
            try:
                await self.subscribe(part, wire := await part.dial(node))
                break
            except (RedisError, OSError) as error:
                await part.close()
                if not tries_left:
                    raise
                if isinstance(error, TimeoutError):
                    cluster.lose(node, error)
        return part, wire

    async def keep_subscribed(
        self, cluster: Cluster, primaries: Primaries, subscription: tuple[Part, Wire]
    ) -> None:
        while True:
            part, wire = subscription
            try:
                for pings in itertools.count(1):
                    await part.pause(PING_EVERY)
                    await part.ping(wire)
                    if wire.node not in cluster.parts:  # cut off from the others, it would relay nothing
                        break
                    if pings % _PINGS_PER_TRY == 0 and not self.is_subscribed:
                        await self.subscribe(part, wire)
            except TimeoutError as error:
                cluster.lose(wire.node, error)
            except (RedisError, OSError):
                pass
            self.is_subscribed = False
            await part.close()
            subscription = await self.subscribe_anywhere(cluster, primaries)
            self._tier.memory.clear()  # it has missed messages
            self.wake_all()

    def _on_message(self, message: bytes) -> None:
        if (question := question_in(message)) is not None:
            self._answer(question)
            return
        self.wake(self._tier.channel.hear(message, self.heartbeat.count))

    def _answer(self, question: Question) -> None:
        try:
            answer = msgpack.encode(self._tier.respondent.answer(question.topic, question.names))
        except Exception:  # which would end the connection
            logger.warning("The asyncguard command's question could not be answered", exc_info=True)
            return
        # A pipeline of its own, so that a refusal touches no caller's commands.
        pipeline, names = Pipeline(self._loop), self._tier.names
        pipeline.send(names.families, b"PUBLISH", names.answers(question.id), answer)
        self._submit(pipeline)
