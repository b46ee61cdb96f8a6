"""Reads Redis's clock, and vouches for the copies in memory while no invalidation can have been missed.

Each invalidation adds a random number to a sum in Redis, and its message carries that number. If the sum has
grown between two readings by just the numbers of a run of messages that we heard, none was lost. A copy that
was read after the first reading is then as good as if it had been read at the second.

The sum is the token of the family of all. An earlier release sends no number, but deletes that token with
each invalidation, so it leaves a trace too. So does a flush, for which each primary of a cluster has a token.
"""

from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from asyncguard._core.memory.tier import LONGEST_TRUST
from asyncguard._redis import replies
from asyncguard._redis.client.connections import Connections
from asyncguard._redis.client.pipeline import Pipeline
from asyncguard._redis.links.messages import new_number
from asyncguard._redis.links.tier import RedisTier
from asyncguard._tokens import tick

_SHORTEST_PERIOD, _LONGEST_PERIOD = 0.25, 2.5
_WAIT_FOR_MESSAGES = 0.05  # that were on their way when the sum was read
_MOST_TOTALS = 5000
_FIRST_SUM, _TOKEN_MS = 5 * 10**15, 86_400_000  # as in _invalidate.lua


class _Reading(NamedTuple):
    answered: int  # a tick
    tokens: dict[str, bytes]
    # The sum less what had been heard. Nobody knows which messages were on their way, so there are several.
    unheard: set[int]

    def follows(self, earlier: "_Reading") -> bool:
        return self.tokens == earlier.tokens and not self.unheard.isdisjoint(earlier.unheard)


class Heartbeat:
    """One for each link, as each has its own subscription."""

    def __init__(self, tier: RedisTier) -> None:
        self._tier = tier
        self._totals = deque([0], maxlen=_MOST_TOTALS)  # of the numbers heard, after each message

    def count(self, number: int) -> None:
        """Once its message has been acted on."""
        self._totals.append(self._totals[-1] + number)

    async def run(self, connections: Connections, is_subscribed: Callable[[], bool]) -> None:
        memory, period = self._tier.memory, self._tier.memory.trust / 2
        is_useful = memory.is_on and _SHORTEST_PERIOD <= period < LONGEST_TRUST / 2
        period = min(period, _LONGEST_PERIOD) if is_useful else _LONGEST_PERIOD
        last, since = None, 0
        while True:
            await connections.pause(period - _WAIT_FOR_MESSAGES)
            asked, reading = monotonic(), None
            pipeline = self.read_clock(connections)
            # One of the shards behind an address could lose its data, and no token of ours be on it.
            if is_useful and is_subscribed() and not connections.address.sharding.is_hidden:
                reading = await self._read(connections, pipeline)
            if reading and last and reading.follows(last):
                memory.vouch(self, since, asked)
            elif reading:
                since = reading.answered
            last = reading

    def read_clock(self, connections: Connections) -> Pipeline:
        """Gives the pipeline, which has not left yet."""
        asked, pipeline = monotonic(), Pipeline(connections.loop)
        time = pipeline.send(self._tier.names.tag_log, b"TIME")

        def on_reply(_: Pipeline) -> None:
            if replies.two_texts(time.reply) and all(map(bytes.isdigit, time.reply)):
                self._tier.on_time(int(time.reply[0]) + int(time.reply[1]) / 1e6, asked)

        pipeline.then(on_reply)
        connections.submit(pipeline)
        return pipeline

    async def _read(self, connections: Connections, pipeline: Pipeline) -> _Reading | None:
        names = self._tier.names
        self._totals = deque([self._totals[-1]], maxlen=_MOST_TOTALS)
        reads = {key: pipeline.send(key, b"GET", key) for key in (names.sum, *names.flush_tokens)}
        if not await pipeline.wait() or pipeline.refusal is not None:
            return None
        answered, tokens = tick(), {key: read.reply for key, read in reads.items()}
        if missing := [key for key, token in tokens.items() if type(token) is not bytes]:
            pipeline = Pipeline(connections.loop)
            for key in missing:
                pipeline.send(key, b"SET", key, _FIRST_SUM + new_number(), b"NX", b"PX", _TOKEN_MS)
            connections.submit(pipeline)
            return None
        await connections.pause(_WAIT_FOR_MESSAGES)
        # Until the first invalidation, the sum may be an ordinary token that a load has made.
        is_number = tokens[names.sum].isdigit() and len(tokens[names.sum]) == len(str(_FIRST_SUM))
        total = int(tokens.pop(names.sum)) if is_number else 0
        return _Reading(answered, tokens, {total - heard for heard in self._totals})
