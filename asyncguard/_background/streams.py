"""Refreshes keys on the messages of a Redis Stream, each in one process of the fleet."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from asyncguard._background.ports import Consumer, Coordination, Message
from asyncguard._core.engine import Engine
from asyncguard._core.policy import Policy
from asyncguard._secrets import masked

logger = logging.getLogger("asyncguard")

Refresh: TypeAlias = Callable[[], Awaitable[object]]
# Turns a message's fields into its key and the way to refresh it.
Parse: TypeAlias = Callable[[dict[str, str]], tuple[str, Refresh]]

_MOST_UNFINISHED = 1000
_RETRY = 0.5


class StreamRefresher:
    """A message is acknowledged after a refresh that began after it arrived, so none is lost."""

    def __init__(
        self,
        engine: Engine,
        coordination: Coordination,
        policy: Policy,
        stream: str,
        group: str,
        parse: Parse,
    ) -> None:
        self._engine = engine
        self._stream = stream
        self._group = group
        self._coordination = coordination
        self._name = policy.name
        self._claim_after = policy.options.lock_ttl
        self._parse = parse
        self._unfinished: set[str] = set()
        self._queued: dict[str, list[str]] = {}  # has a key while a task is refreshing it

    async def run(self) -> None:
        self._unfinished, self._queued = set(), {}
        if (consumer := self._new_consumer()) is None:
            logger.warning("%s cannot be refreshed from %r: the cache has no Redis", self._name, self._stream)
        while True:
            if consumer is not None:
                await self._consume(consumer)
            await asyncio.sleep(_RETRY)
            consumer = self._new_consumer()

    def _new_consumer(self) -> Consumer | None:
        return self._coordination.consumer(self._stream, self._group, self._claim_after)

    async def _consume(self, consumer: Consumer) -> None:
        is_failing = False
        try:
            while not consumer.is_retired:
                try:
                    messages = await consumer.receive(
                        _MOST_UNFINISHED - len(self._unfinished), self._unfinished
                    )
                except Exception as error:
                    await asyncio.sleep(_RETRY)
                    if is_failing:  # one failure is only a flush or a cut connection
                        consumer.report(error)
                    is_failing = True
                    continue
                is_failing = False
                for message in messages:
                    self._accept(consumer, message)
        finally:
            await consumer.close()

    def _accept(self, consumer: Consumer, message: Message) -> None:
        try:
            key, refresh = self._parse({_text(name): _text(text) for name, text in message.fields.items()})
        except Exception as error:
            logger.error("%s skips the message %s of %r: %r", self._name, message.id, self._stream, error)
            consumer.acknowledge([message.id])
            return
        self._unfinished.add(message.id)
        if key in self._queued:
            self._queued[key].append(message.id)
        else:
            self._queued[key] = [message.id]
            self._engine.jobs.spawn(self._refresh(consumer, key, refresh))

    async def _refresh(self, consumer: Consumer, key: str, refresh: Refresh) -> None:
        queued, unfinished = self._queued, self._unfinished
        await asyncio.sleep(0)  # even an eager task lets the rest of a burst join
        try:
            while ids := queued[key]:
                queued[key] = []
                try:
                    await consumer.run_in_turn(key, refresh)
                except Exception:
                    logger.exception(
                        "%s could not be refreshed from %r, and will be tried again",
                        masked(key),
                        self._stream,
                    )
                else:
                    consumer.acknowledge(ids)
                unfinished.difference_update(ids)
        finally:  # A loader may raise `CancelledError` of its own. These messages are then claimed again.
            unfinished.difference_update(ids, queued.pop(key))


def _text(field: bytes) -> str:
    return field.decode(errors="surrogateescape")
