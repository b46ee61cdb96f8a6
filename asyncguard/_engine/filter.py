"""The life of a filter: who builds it and when, and the audit of its rejections."""

import asyncio
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING

from asyncguard._engine.scan import Scan, Source
from asyncguard._engine.waiter import Waiter
from asyncguard._pure.bloom import MOST_BITS, bits_for, digest, split_digests
from asyncguard._pure.options import Duration, seconds, whole_number
from asyncguard._tiers.bitmap import BUSY, Bitmap, Build, LocalBitmap
from asyncguard._tiers.clock import Clock
from asyncguard._tiers.redis.bitmap import BUILDER_TTL, RedisBitmap
from asyncguard._tiers.redis.ledger import Change

if TYPE_CHECKING:
    from asyncguard._engine.engine import Engine

logger = logging.getLogger("asyncguard")

_CHECK_EVERY = 5.0
_RETRY = 0.25
_LONGEST_PAUSE = 60
_MEMBERS_PER_CHANGE = 64
_LEAST_ERROR_RATE = 1e-9


@dataclass(frozen=True)
class FilterInfo:
    """The figures are None unless the filter is whole."""

    name: str
    whole: bool
    reason: str | None = None  # why it is not whole
    bits: int | None = None
    hashes: int | None = None
    capacity: int | None = None
    members: int | None = None  # an estimate
    error_rate: float | None = None  # with that many members
    age: float | None = None  # seconds since it was built


async def describe(name: str, bitmap: Bitmap, clock: Clock) -> FilterInfo:
    header = await bitmap.describe()
    if isinstance(header, str):
        return FilterInfo(name, False, header)
    age = max(0, clock.now() - header.built_ms / 1000)
    return FilterInfo(
        name, True, None, header.bits, header.hashes, header.capacity, header.members, header.error_rate, age
    )


class Filter:
    def __init__(
        self,
        engine: "Engine",
        name: str,
        capacity: int,
        error_rate: float,
        source: Source | None,
        rebuild_every: Duration,
        audit_every: Duration,
    ) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[\w.:-]{1,128}", name):
            raise ValueError(f'name takes letters, digits and "_.:-", as in "users", not {name!r}')
        if name in engine.filters:
            raise ValueError(
                f"this cache already has a filter named {name!r}: share it, or choose another name"
            )
        if not isinstance(error_rate, int | float) or not _LEAST_ERROR_RATE <= error_rate <= 0.5:
            raise ValueError(f"error_rate must be from 1e-9 to 0.5 (0.01 is 1%), not {error_rate!r}")
        if (
            whole_number("capacity", capacity, least=1) > MOST_BITS
            or bits_for(capacity, error_rate) > MOST_BITS
        ):
            raise ValueError(
                f"capacity={capacity} at error_rate={error_rate} needs more than the 2^32 bits that a Redis"
                " string holds: raise error_rate, or split the ids over several filters"
            )
        if source is not None and not callable(source):
            raise TypeError(
                f"source must be a function that gives the ids, not a {type(source).__name__}:"
                " pass it without calling it"
            )
        self.engine = engine
        self.name = name
        self._capacity = capacity
        self._error_rate = error_rate
        self._source = source
        self._rebuild_every = seconds("rebuild_every", rebuild_every, allow_zero=False)
        self._audit_every = seconds("audit_every", audit_every, allow_zero=False)
        self._audited_at = 0.0
        self._is_suspect = False
        self._keeper: Waiter[bool] | None = None
        self.attach()
        engine.filters[name] = self
        if source is not None:
            engine.background.add(self._keep_whole)

    def attach(self) -> None:
        """Use the tiers that the engine has now."""
        redis = self.engine.redis
        self.local = LocalBitmap(self._wake_keeper)
        self.shared = None if redis is None else RedisBitmap(redis, self.name, self._wake_keeper)
        self.bitmap: Bitmap = self.shared or self.local
        self._wake_keeper()

    def member(self, id: object) -> bytes | None:
        """What a read looks up. An optional id that is None is not the filter's to reject."""
        return None if id is None else digest(id)

    async def check(self, members: list[bytes]) -> Sequence[int]:
        if self.engine.background.is_waiting:
            self.engine.background.start()
        return await self.bitmap.check(members) if self.engine.settings.enabled else [1] * len(members)

    def additions(self, digests: bytes) -> list[Change]:
        return [
            Change("members", self.name, digests=some) for some in split_digests(digests, _MEMBERS_PER_CHANGE)
        ]

    def lets_one_through(self) -> bool:
        """The audit: now and then a rejected id is looked up anyway."""
        now = self.engine.clock.now()
        if now < self._audited_at + self._audit_every or now < self.bitmap.built_at + self._audit_every:
            return False
        self._audited_at = now
        return True

    async def on_false_rejection(self, member: bytes) -> None:
        # The row may have been written, and properly added, since it was rejected.
        if not (await self.bitmap.check([member]))[0]:
            logger.warning("filter %r rejected an id that exists: some write does not add its id", self.name)
            await self.engine.change(self.additions(member))
            self._is_suspect = True
            self._wake_keeper()

    async def rebuild(self, source: Source | None) -> bool:
        source = source or self._source
        if source is None:
            raise ValueError(f"the filter {self.name!r} has no source: pass the ids, as in rebuild(ids)")
        # A build that is under way began too early to count as this one.
        while (build := await self.bitmap.begin(0, 0)) == BUSY:  # noqa: ASYNC110 (it may be in another process)
            await asyncio.sleep(_RETRY / 4)
        return not isinstance(build, float | None) and await self._build(build, source, pause=0)

    async def _keep_whole(self) -> None:
        assert self._source is not None
        pause = 1
        while True:
            self._keeper = keeper = Waiter[bool]()
            build = None
            if self.engine.settings.enabled:
                most_age = 0 if self._is_suspect else self._rebuild_every
                build = await self.bitmap.begin(most_age, bits_for(self._capacity, self._error_rate))
            if isinstance(build, float) and build != BUSY:
                await keeper.wait(min(build, _CHECK_EVERY))
                continue
            if not isinstance(build, float | None):
                self._is_suspect = False
                try:
                    if await self._build(build, self._source, pause):
                        pause = 1
                        continue
                    logger.warning("filter %r: the build was lost; trying again in %d s", self.name, pause)
                except Exception:
                    logger.exception("filter %r: its source failed; trying again in %d s", self.name, pause)
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            await asyncio.sleep(_RETRY)

    async def _build(self, build: Build, source: Source, pause: float) -> bool:
        started = monotonic()
        scan = Scan(self.name, self._capacity, self._error_rate, build.former_members)
        renewing = asyncio.create_task(_renew(build))
        try:
            is_installed = await build.install(*await scan.run(source))
        except BaseException as error:
            build.abort(pause if isinstance(error, Exception) else 0)
            raise
        finally:
            renewing.cancel()
        if is_installed:
            logger.info(
                "filter %r: built from %d ids in %.1f s", self.name, scan.count, monotonic() - started
            )
        else:
            build.abort(pause)
        return is_installed

    def _wake_keeper(self) -> None:
        if self._keeper is not None and self._keeper.outcome is None:
            self._keeper.wake(True)


async def _renew(build: Build) -> None:
    while True:
        await asyncio.sleep(BUILDER_TTL / 4)
        await build.renew()
