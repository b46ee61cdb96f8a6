"""A filter's bitmap in Redis."""

import asyncio
from collections.abc import Callable, Sequence
from functools import cached_property
from time import monotonic

from asyncguard._bloom.arithmetic import DIGEST_BYTES, Header, any_of_each, members_per_step
from asyncguard._bloom.bitmap import AWAY, BUILDER_TTL, Build, Refusal
from asyncguard._core.lifetimes import milliseconds
from asyncguard._redis import script
from asyncguard._redis.client.pipeline import Item, Pipeline
from asyncguard._redis.links.link import Links
from asyncguard._redis.lookups import Probe
from asyncguard._redis.upload import pieces_of, set_in_pieces
from asyncguard._tokens import new_token

# A string up to the first is cheap to grow. A command over the second could cut a replica off.
_MOST_APPENDED, _MOST_SET = 2 << 20, 128 << 20
_DONE, _LOST = 0, -1
# After an outage, other processes need this long to replay the additions that they queued.
_GRACE = 2.0


class RedisBitmap:
    def __init__(self, links: Links, name: str, on_due: Callable[[], None]) -> None:
        self.built_ms = 0
        self.is_rejecting = False
        self.members_per_probe = 64  # until a header tells what one costs
        self._links = links
        self._tier = links.tier
        self._name = name
        self._on_due = on_due
        self._last_header = b""
        links.tier.filters[name] = self

    @cached_property
    def _keys(self) -> tuple[str, ...]:
        """On first use, as they depend on the address."""
        self._tier.locate()
        return self._tier.names.filter(self._name)

    def probe(self, pipeline: Pipeline, digests: list[bytes]) -> Probe:
        if self not in pipeline.gathered:
            pipeline.gathered[self] = _Probes(self, pipeline)
        probes: _Probes = pipeline.gathered[self]
        start = len(probes.digests)
        probes.digests += digests
        return lambda: probes.verdicts()[start : start + len(digests)]

    async def check(self, digests: list[bytes]) -> Sequence[int]:
        pipeline = self._links.current().pipeline()
        verdicts = self.probe(pipeline, digests)
        if not await pipeline.wait():
            self._tier.status.check_credentials()
        return verdicts()

    async def header(self) -> Header | str:
        pipeline = self._links.current().pipeline()
        call = self.ask(pipeline, b"")
        await pipeline.wait()
        if call.reply is None:
            return AWAY
        return call.reply.decode() if isinstance(call.reply, bytes) else Header.unpack(call.reply[0])

    async def describe(self) -> Header | str:
        header = await self.header()
        if header == AWAY:
            self._tier.status.check_credentials()
        return header if isinstance(header, str) or self._is_trusted() else "Redis has only just returned"

    async def begin(self, outdated_ms: int | None) -> Build | Refusal:
        build = _Build(self._links, self._keys)
        try:
            return await build.begin(outdated_ms)
        except BaseException:
            build.abort(0)  # a cancelled command may still run
            raise

    def ask(self, pipeline: Pipeline, digests: bytes) -> Item:
        return pipeline.run(script.PROBE, self._keys[:1], (digests,))

    def read_verdicts(self, call: Item) -> bytes | None:
        """None lets every member through."""
        if isinstance(call.reply, bytes):
            self._on_due()
        if not isinstance(call.reply, list) or not self._is_trusted():
            return None
        packed, verdicts = call.reply
        if len(verdicts) * DIGEST_BYTES != len(call.args[0]):
            return None
        if packed != self._last_header:
            self._last_header, header = packed, Header.unpack(packed)
            self.built_ms, self.members_per_probe = header.built_ms, members_per_step(header.hashes)
            if header.counted > header.capacity:
                self._on_due()
        return bytes(verdicts)

    def _is_trusted(self) -> bool:
        return monotonic() >= self._tier.status.back_at + _GRACE


class _Probes:
    """All that one pipeline asks of one filter."""

    def __init__(self, bitmap: RedisBitmap, pipeline: Pipeline) -> None:
        self.digests: list[bytes] = []
        self._bitmap = bitmap
        self._calls: list[tuple[list[bytes], Item]] = []
        self._verdicts: bytes | None = None
        pipeline.before_start(self._ask)

    def _ask(self, pipeline: Pipeline) -> None:
        del pipeline.gathered[self._bitmap]  # what is asked while the pipeline is being sealed starts another
        each = self._bitmap.members_per_probe
        for start in range(0, len(self.digests), each):
            some = self.digests[start : start + each]
            self._calls.append((some, self._bitmap.ask(pipeline, b"".join(some))))

    def verdicts(self) -> bytes:
        if self._verdicts is None:
            read = self._bitmap.read_verdicts
            self._verdicts = b"".join(
                any_of_each(some, read(call) or b"\1" * len(some)) for some, call in self._calls
            )
            self._bitmap.is_rejecting = 0 in self._verdicts
        return self._verdicts or b"\1" * len(self.digests)


class _Build:
    def __init__(self, links: Links, keys: Sequence[str]) -> None:
        self.former: Header | None = None
        self.journal_age = 0.0
        self._links = links
        self._tier = links.tier
        self._keys = keys
        self._token = new_token()
        self._start_index = 0

    async def begin(self, outdated_ms: int | None) -> Build | Refusal:
        pipeline = self._links.current().pipeline()
        args = (self._token, milliseconds(BUILDER_TTL), "any" if outdated_ms is None else outdated_ms)
        call = pipeline.run(script.BEGIN_BUILD, self._keys, args)
        await pipeline.wait()
        if call.reply is None and outdated_ms is None:
            self._tier.status.check_credentials()
        if not call.reply:
            return Refusal.AWAY if call.reply is None else Refusal.BUSY
        self._start_index, journal_ms, former = call.reply
        self.journal_age = journal_ms / 1000
        self.former = Header.unpack(former) if former else None
        return self

    async def renew(self) -> bool:
        return await self._step("renew") != _LOST

    async def install(self, header: Header, bits: memoryview) -> bool:
        # Until it is installed, the token tells our staging key from that of a builder that lost the lock.
        if not await self._upload(header._replace(run_id=self._token.encode()).pack(), bits):
            return False
        at = await self._step("install")
        while at is not None and at > 0:
            at = await self._step("install", at)
        return at == _DONE

    def abort(self, pause: float) -> None:
        if link := self._links.if_open(asyncio.get_running_loop()):
            self._queue(link.pipeline(), "abort", milliseconds(pause), b"")

    async def _upload(self, header: bytes, bits: memoryview) -> bool:
        first = bits[: _MOST_SET if len(bits) > _MOST_APPENDED else 0]
        if first:
            if not await set_in_pieces(self._tier, self._keys[3], header, first, milliseconds(BUILDER_TTL)):
                return False
        elif await self._step("upload", 0, header) != _DONE:
            return False
        at = len(header) + len(first)
        for piece in pieces_of(bits[len(first) :]):
            if await self._step("upload", at, piece) != _DONE:
                return False
            at += len(piece)
        return True

    async def _step(self, step: str, at: int = 0, data: bytes = b"") -> int | None:
        pipeline = self._links.current().pipeline()
        call = self._queue(pipeline, step, at, data)
        await pipeline.wait()
        return None if call.reply is None else int(call.reply)

    def _queue(self, pipeline: Pipeline, step: str, at: int, data: bytes) -> Item:
        args = (self._token, milliseconds(BUILDER_TTL), self._start_index, step, at, data)
        return pipeline.run(script.CONTINUE_BUILD, self._keys, args)
