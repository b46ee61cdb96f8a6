"""A filter's bitmap in Redis."""

from collections.abc import Callable, Sequence
from time import monotonic

from asyncguard._pure.bloom import HEADER, Header
from asyncguard._pure.lifetimes import milliseconds
from asyncguard._pure.tokens import new_token
from asyncguard._tiers.bitmap import BUSY, Build
from asyncguard._tiers.redis import script
from asyncguard._tiers.redis.batch import Batch, Call
from asyncguard._tiers.redis.lookups import Probe
from asyncguard._tiers.redis.tier import RedisTier

BUILDER_TTL = 5.0
# Both keep a command to a millisecond or two.
_MEMBERS_PER_PROBE = 250
_UPLOAD_BYTES = 1 << 19


class RedisBitmap:
    def __init__(self, tier: RedisTier, name: str, on_due: Callable[[], None]) -> None:
        self.built_at = 0.0
        self._tier = tier
        self._keys = tier.names.filter(name)
        self._on_due = on_due
        tier.filters.add(name)

    def probe(self, batch: Batch, digests: list[bytes]) -> Probe:
        if self not in batch.gathered:
            batch.gathered[self] = _Probes(self, batch)
        probes: _Probes = batch.gathered[self]
        start = len(probes.digests)
        probes.digests += digests
        return lambda: probes.verdicts()[start : start + len(digests)]

    async def check(self, digests: list[bytes]) -> Sequence[int]:
        batch = self._tier.link().batch()
        verdicts = self.probe(batch, digests)
        if not await batch.wait():
            self._tier.check_credentials()
        return verdicts()

    async def describe(self) -> Header | str:
        batch = self._tier.link().batch()
        call = self.ask(batch, b"")
        await batch.wait()
        if call.reply is None:
            self._tier.check_credentials()
            return "Redis is away"
        if isinstance(call.reply, bytes):
            return call.reply.decode()
        return Header.unpack(call.reply[0]) if self._is_trusted() else "Redis has only just returned"

    async def begin(self, most_age: float, least_bits: int) -> Build | float | None:
        token = new_token()
        batch = self._tier.link().batch()
        args = (token, milliseconds(BUILDER_TTL), milliseconds(most_age), least_bits)
        call = batch.run(script.BEGIN_BUILD, self._keys, args)
        build = _Build(self._tier, self._keys, token)
        try:
            await batch.wait()
        except BaseException:
            build.abort(0)
            raise
        match call.reply:
            case [1, mark_index, former_members]:
                build.mark_index, build.former_members = mark_index, former_members
                return build
            case [0, wait_ms]:
                return BUSY if wait_ms < 0 else float(wait_ms / 1000)
        return None

    def ask(self, batch: Batch, digests: bytes) -> Call:
        return batch.run(script.PROBE, self._keys[:1], (digests,))

    def read_verdicts(self, call: Call) -> bytes | None:
        """None lets every member through."""
        if isinstance(call.reply, bytes):
            self._on_due()
        if not isinstance(call.reply, list) or not self._is_trusted():
            return None
        self.built_at = Header.unpack(call.reply[0]).built_ms / 1000
        return bytes(call.reply[1])

    def _is_trusted(self) -> bool:
        return monotonic() >= self._tier.filters_trusted_from


class _Probes:
    """All that one batch asks of one filter."""

    def __init__(self, bitmap: RedisBitmap, batch: Batch) -> None:
        self.digests: list[bytes] = []
        self._bitmap = bitmap
        self._calls: list[tuple[int, Call]] = []
        self._verdicts: bytes | None = None
        batch.before_start(self._ask)

    def _ask(self, batch: Batch) -> None:
        for start in range(0, len(self.digests), _MEMBERS_PER_PROBE):
            some = self.digests[start : start + _MEMBERS_PER_PROBE]
            self._calls.append((len(some), self._bitmap.ask(batch, b"".join(some))))

    def verdicts(self) -> bytes:
        if self._verdicts is None:
            read = self._bitmap.read_verdicts
            self._verdicts = b"".join(read(call) or b"\1" * count for count, call in self._calls)
        return self._verdicts or b"\1" * len(self.digests)


class _Build:
    def __init__(self, tier: RedisTier, keys: Sequence[str], token: str) -> None:
        self.former_members = 0
        self.mark_index = 0
        self._tier = tier
        self._keys = keys
        self._token = token

    async def renew(self) -> bool:
        return await self._step("renew") == 0

    async def install(self, header: Header, bits: memoryview) -> bool:
        if await self._step("upload", 0, header.pack()) != 0:
            return False
        for start in range(0, len(bits), _UPLOAD_BYTES):
            if (
                await self._step("upload", HEADER.size + start, bytes(bits[start : start + _UPLOAD_BYTES]))
                != 0
            ):
                return False
        at = await self._step("install")
        while at > 0:
            at = await self._step("install", at)
        return at == 0

    def abort(self, pause: float) -> None:
        self._queue("abort", milliseconds(pause), b"")

    async def _step(self, step: str, at: int = 0, data: bytes = b"") -> int:
        batch, call = self._queue(step, at, data)
        await batch.wait()
        return -1 if call.reply is None else int(call.reply)

    def _queue(self, step: str, at: int, data: bytes) -> tuple[Batch, Call]:
        batch = self._tier.link().batch()
        args = (self._token, milliseconds(BUILDER_TTL), self.mark_index, step, at, data)
        return batch, batch.run(script.CONTINUE_BUILD, self._keys, args)
