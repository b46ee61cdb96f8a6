"""Questions about the servers and their listeners, on connections of their own. Never on a request's path."""

import asyncio
import re
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from statistics import median
from time import perf_counter

from msgspec import DecodeError, msgpack
from redis.exceptions import RedisError, ResponseError

from asyncguard._fleet import Answer, Answers, Server
from asyncguard._redis import script
from asyncguard._redis.client.connections import Connections
from asyncguard._redis.client.discovery import discover
from asyncguard._redis.client.pipeline import Pipeline
from asyncguard._redis.client.wire import Wire
from asyncguard._redis.links.messages import Question
from asyncguard._redis.links.primaries import look_for_shards
from asyncguard._redis.links.status import without_password
from asyncguard._redis.links.tier import RedisTier
from asyncguard._tokens import new_token

_PINGS = 21
_SAME_SHARD = "Use the standard hashing policy, which puts the keys a and b{a} on one shard"
_TEST_KEYS, _TEST_KEYS_MS = 32, 10_000
_POLL, _STRAGGLERS = 0.01, 0.1


class Survey:
    def __init__(self, tier: RedisTier, connections: Connections) -> None:
        self.channel = tier.names.channel
        self._tier = tier
        self._connections = connections
        self._wires = [connections.wires[node] for node in sorted(connections.primaries)]

    async def servers(self) -> list[Server]:
        return [await self._describe(wire) for wire in self._wires]

    async def refusal_to_write(self) -> str | None:
        look_for_shards(self._connections, self._tier.names)
        pipeline = Pipeline(self._connections.loop)
        pipeline.run_once(script.DELETE, self._tier.names.write_test)
        try:
            await self._connections.execute(pipeline)
        except ResponseError as error:
            return without_password(error)
        return None

    async def misplacement(self) -> str | None:
        """Invalidate keys that nobody uses. A proxy may send a whole script to its first key's server."""
        writes, reads, clean_up = (Pipeline(self._connections.loop) for _ in range(3))
        for _ in range(_TEST_KEYS):
            keys = self._tier.names.entry_lock_fence(f"doctor:{new_token()}")
            writes.run(script.INVALIDATE_KEY, keys, (_TEST_KEYS_MS,))
            reads.reads[keys[2]] = None
            clean_up.run_once(script.DELETE, keys[2])
        try:
            for pipeline in (writes, reads, clean_up):
                await self._connections.execute(pipeline)
        except ResponseError as error:
            return (
                f"{without_password(error)}. {_SAME_SHARD}"
                if "slot" in str(error)
                else without_password(error)
            )
        if all(reads.reads.values()):
            return None
        return (
            "what a script wrote cannot be read back, so invalidations would be lost. If a proxy spreads keys"
            " over several servers, connect to one server, or to a cluster with redis+cluster://"
        )

    async def refusal_to_relay(self) -> str | None:
        """Send a message on the cache's own channel. Other listeners cannot read it, and ignore it."""
        connections, channel, message = self._connections, self._tier.names.channel, new_token().encode()
        heard = asyncio.Event()
        listener = await connections.dial(self._wires[0].node)
        listener.listen(lambda data: heard.set() if data == message else None)
        try:
            await connections.ask(listener, "SUBSCRIBE", channel)
            await connections.ask(self._wires[-1], "PUBLISH", channel, message)
        except ResponseError as error:
            return without_password(error)
        try:
            await asyncio.wait_for(heard.wait(), self._tier.timeout)
        except TimeoutError:
            return "a message did not arrive"
        return None

    async def filter_names(self) -> list[str]:
        """Of those that have a bitmap, or are being built."""
        before = self._tier.names.filter("")[0].removesuffix("}")
        pattern = _literal(before) + "*"
        return sorted({key[len(before) :].partition("}")[0] for key in await self._scan(pattern)})

    async def namespaces(self) -> list[str]:
        """Of those that hold entries, which all carry the tag of everything."""
        return sorted({key.rpartition(":tag:{")[0] for key in await self._scan(r"*:tag:{[0-9]*}\*")})

    async def beginnings(self, part: str, size: int) -> AsyncIterator[tuple[str, bytes]]:
        """The key and the first `size` bytes of each entry whose key contains `part`."""
        prefix = self._tier.names.prefix
        async for names in self._scan_in_steps(f"{_literal(prefix)}*{_literal(part)}*"):
            pipeline = Pipeline(self._connections.loop)
            reads = {
                name: pipeline.send(name, b"GETRANGE", name, 0, size - 1) for name in names if "{" not in name
            }
            try:
                await self._connections.execute(pipeline)
            except ResponseError as error:
                if "WRONGTYPE" not in str(error):  # a key that is not ours
                    raise
            for name, read in reads.items():
                yield name.removeprefix(prefix), read.reply or b""

    async def ask(self, topic: str, names: Sequence[str], wait: float) -> Answers:
        """Ask every process that listens. Only if one is silent does it take `wait` seconds."""
        connections, question = self._connections, Question(secrets.token_hex(8), topic, names)
        heard: list[bytes] = []
        listener = await connections.dial(self._wires[0].node)
        listener.listen(heard.append)
        await connections.ask(listener, "SUBSCRIBE", self._tier.names.answers(question.id))
        expected = await self._listeners()
        await connections.ask(self._wires[0], "PUBLISH", self.channel, msgpack.encode(question))
        deadline = perf_counter() + wait
        while perf_counter() < deadline:
            is_complete = len(heard) == expected
            # A proxy may count only one shard's listeners. If more answer, its count is of no use.
            await connections.pause(_STRAGGLERS if is_complete else _POLL)
            if is_complete and len(heard) == expected:
                break
        answers = [answer for answer in map(_answer_in, heard) if answer is not None]
        return Answers(
            answers, None if expected is None or len(answers) > expected else expected - len(answers)
        )

    async def _listeners(self) -> int | None:
        """Each node of a cluster counts only its own."""
        try:
            counts = [
                await self._connections.ask(wire, "PUBSUB", "NUMSUB", self.channel) for wire in self._wires
            ]
            return sum(int(count) for _, count in counts)
        except (ResponseError, TypeError, ValueError):
            return None

    async def _scan(self, pattern: str) -> set[str]:
        return {name async for names in self._scan_in_steps(pattern) for name in names}

    async def _scan_in_steps(self, pattern: str) -> AsyncIterator[list[str]]:
        for wire in self._wires:
            cursor = None
            while cursor != b"0":
                cursor, keys = await self._connections.ask(
                    wire, "SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000
                )
                yield [key.decode(errors="replace") for key in keys]

    async def _describe(self, wire: Wire) -> Server:
        try:
            info = await self._connections.ask(wire, "INFO", "memory")
        except ResponseError:
            info = None
        # Envoy answers with an array, of which no one part describes the whole.
        text = info.decode(errors="replace") if isinstance(info, bytes) else ""
        memory = dict(re.findall(r"(\w+):(\S+)", text))
        used, most = (int(memory[name]) if name in memory else None for name in ("used_memory", "maxmemory"))
        host, port = wire.node
        return Server(
            f"{host}:{port}" if host else str(self._tier.address),
            wire.info.get("valkey_version") or wire.info.get("redis_version"),
            await self._latency(wire),
            memory.get("maxmemory_policy"),
            used,
            most,
            await self._needs_full_coverage(wire),
        )

    async def _needs_full_coverage(self, wire: Wire) -> bool | None:
        if self._tier.address.kind != "cluster":
            return None
        try:
            reply = await self._connections.ask(wire, "CONFIG", "GET", "cluster-require-full-coverage")
        except ResponseError:  # Hosted services have no CONFIG, and the documented rights leave it out.
            return None
        return bool(reply[-1] == b"yes") if reply else None

    async def _latency(self, wire: Wire) -> float | None:
        times = []
        for _ in range(_PINGS):
            started = perf_counter()
            try:
                await self._connections.ask(wire, "PING")
            except ResponseError:
                return None
            times.append(perf_counter() - started)
        return median(times)


def _literal(text: str) -> str:
    """For a pattern of SCAN."""
    return re.sub(r"[][*?\\]", r"\\\g<0>", text)


def _answer_in(data: bytes) -> Answer | None:
    try:
        return msgpack.decode(data, type=Answer)
    except (DecodeError, UnicodeDecodeError, RecursionError):
        return None


@asynccontextmanager
async def survey(tier: RedisTier) -> AsyncIterator[Survey]:
    connections = Connections(tier.address, tier.timeout)
    try:
        await discover(connections)
        yield Survey(tier, connections)
    except (RedisError, OSError) as error:
        raise ConnectionError(
            f"Redis at {tier.address}: {without_password(error)}{tier.address.hint(error)}"
        ) from None
    finally:
        await connections.close()
