"""The life of a filter: who builds it and when, and what follows when it has rejected a row."""

import asyncio
import logging
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from time import monotonic

from asyncguard._bloom.arithmetic import (
    MOST_BITS,
    Header,
    bits_for,
    check_types,
    digests,
    digests_of,
    hashes_for,
    members_per_step,
    split_digests,
)
from asyncguard._bloom.audit import Audit
from asyncguard._bloom.bitmap import AWAY, CHANGES_PER_STEP, Bitmap, Build, OpenBitmap, Refusal
from asyncguard._bloom.build import carry_out
from asyncguard._bloom.scan import LiveSource, Scan, Source
from asyncguard._core.engine import Engine
from asyncguard._core.entry import Entry
from asyncguard._core.lifetimes import Clock
from asyncguard._core.scheduling import Waiter
from asyncguard._core.store import Change, Member
from asyncguard._core.tags import EVERYTHING, Tags, filter_tag
from asyncguard._options import Duration, seconds, whole_number
from asyncguard._tokens import tick

logger = logging.getLogger("asyncguard")

_CHECK_EVERY = 5.0
_RETRY = 0.25
_REST_PER_SCAN = 20
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0
# A long list goes in parts, so that it neither stalls the event loop nor fills Redis's buffers.
_PART = 1024
_LEAST_ERROR_RATE = 1e-9


@dataclass(frozen=True)
class FilterInfo:
    """The state of a filter, as `info()` gives it. The figures are None unless the filter is whole.

    Attributes:
        name: The filter's name.
        whole: Whether it is built and can be trusted. One that is not whole lets every id through.
        reason: Why it is not whole, or else None.
        bits: The size of its bitmap.
        hashes: The bits that each id sets.
        capacity: The ids that it has room for. Past that it is rebuilt larger, if it has a source.
        members: An estimate of the ids in it.
        error_rate: The share of absent ids that it lets through now.
        age: The seconds since it was built.
    """

    name: str
    whole: bool
    reason: str | None = None
    bits: int | None = None
    hashes: int | None = None
    capacity: int | None = None
    members: int | None = None
    error_rate: float | None = None
    age: float | None = None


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
        engine: Engine,
        open_bitmap: OpenBitmap,
        name: str,
        capacity: int,
        error_rate: float,
        source: Source | None,
        rebuild_every: Duration,
        audit_every: Duration,
    ) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[\w.:-]{1,128}", name):
            raise ValueError(f'name takes letters, digits and "_.:-", as in "users", not {name!r}')
        self._least_bits = _checked_bits(capacity, error_rate)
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
        hashes = hashes_for(self._least_bits, capacity, error_rate)
        self._members_per_change = members_per_step(hashes) // CHANGES_PER_STEP
        self._keeper: Waiter[bool] | None = None
        self._open_bitmap = open_bitmap
        self.attach(engine.clock)
        if isinstance(source, LiveSource):
            source.feed(self)
        if source is not None:
            engine.jobs.add(f"the keeper of the filter {name!r}", partial(self._keep, source))

    def attach(self, clock: Clock) -> None:
        """Use the store that the cache has now."""
        self.bitmap = self._open_bitmap(self.name, clock, self._on_due)
        self._audit = Audit(self.engine, self._audit_every, is_fed=isinstance(self._source, LiveSource))
        self._is_outdated = False  # an invalidation may have been for rows that the bitmap lacks
        self._paused_until = self._build_seconds = 0.0
        self._pause = _FIRST_PAUSE
        self._suspect_ms: int | None = None  # names the bitmap that rejected a row
        self._reported_ms = 0  # names the bitmap whose loss was logged
        self._has_existed = False
        self._wake_keeper()

    def member(self, id: object) -> Member | None:
        """What a read looks up. An optional id that is None is not the filter's to reject."""
        return None if id is None else (self.name, digests_of(id))

    def additions(self, digests: bytes) -> list[Change]:
        parts = split_digests(digests, self._members_per_change)
        return [Change("members", self.name, digests=part) for part in parts]

    async def add(self, ids: Sequence[object]) -> bool:
        self.engine.memory.tell_siblings()
        if len(ids) <= _PART:
            return await self.engine.tiers.change(self.additions(digests(ids)))
        check_types(ids)
        # A task of its own, so that a cancelled caller leaves out none of its later ids.
        starts = deque(range(0, len(ids), _PART))
        adding = self.engine.jobs.spawn(self._add_parts(ids, starts))
        adding.add_done_callback(lambda _: self._queue_rest(ids, starts))
        return await asyncio.shield(adding)

    async def check(self, ids: Sequence[object]) -> list[bool]:
        self._start_keeper()
        verdicts: list[bool] = []
        for start in range(0, len(ids), _PART):
            if start:
                await asyncio.sleep(0)
            members = list(map(digests_of, ids[start : start + _PART]))
            is_enabled = self.engine.options.enabled
            verdicts += map(bool, await self.bitmap.check(members) if is_enabled else [1] * len(members))
        return verdicts

    async def info(self) -> FilterInfo:
        self._start_keeper()
        return await describe(self.name, self.bitmap, self.engine.clock)

    def lets_through(self, key: str, tags: Tags, member: Member) -> bool:
        """Whether an id that the bitmap has rejected is looked up anyway."""
        self.engine.memory.ask_siblings()
        self._audit.note_bitmap(self.bitmap.built_ms)
        if self._audit.has_news_of(tags):
            if self._source is None:
                self._on_due()
            elif not self._is_outdated:
                self._is_outdated = True
                self._wake_keeper()
            return True
        is_voided = self._audit.has_news_of_key(key) or self._audit.has_news_of_any_table()
        return is_voided or self._audit.picks(member[1], self.bitmap.built_ms)

    def note_stored(self, entry: Entry) -> None:
        self._audit.note_stored(entry)

    async def on_false_rejection(self, key: str, tags: Tags, member: Member) -> None:
        # The row may have been written, and properly added, since it was rejected.
        if not (await self.bitmap.check([member[1]]))[0]:
            if not (self._audit.has_news_of(tags) or self._audit.has_news_of_key(key)):
                logger.warning(
                    "filter %r rejected an id that exists: some write does not add its id", self.name
                )
                self._suspect_ms = self.bitmap.built_ms
            await self.engine.tiers.change(self.additions(member[1]))
            self._wake_keeper()

    def drop_if_outdated(self) -> None:
        """As the cache closes, or at exit. A later process would not know that the bitmap may lack ids."""
        if self._source and (
            self._audit.has_news_of(self._broad_tags()) or self._audit.has_news_of_any_table()
        ):
            self.engine.tiers.store.queue([Change("filter", self.name)])
            self._audit.note_scan(tick())

    def _broad_tags(self) -> Tags:
        return (
            EVERYTHING,
            *(tag for each in self.engine.living_policies() if each.audit is self for tag in each.tags),
        )

    async def rebuild(self, source: Source | None) -> bool:
        source = source or self._source
        if source is None:
            raise ValueError(f"the filter {self.name!r} has no source: pass the ids, as in rebuild(ids)")
        # A build that is under way, perhaps in another process, began too early to count as this one.
        while (build := await self.bitmap.begin(None)) is Refusal.BUSY:  # noqa: ASYNC110
            await asyncio.sleep(_RETRY / 4)
        return not isinstance(build, Refusal) and await self._build(build, source)

    async def _build(self, build: Build, source: Source, delay: float = 0, pause: float = 0) -> bool:
        began, started = tick(), monotonic()
        is_installed = await carry_out(build, self._scan_for(build), source, delay=delay, pause=pause)
        if is_installed:
            # It may have found rows that a former bitmap rejected.
            await self.engine.invalidate_tags([filter_tag(self.name)])
            self._audit.note_scan(began)
            self._build_seconds = monotonic() - started - delay
            self._is_outdated = False
        return is_installed

    async def _add_parts(self, ids: Sequence[object], starts: deque[int]) -> bool:
        is_delivered = True
        while starts:
            start = starts.popleft()
            is_delivered &= await self.add(ids[start : start + _PART])
            await asyncio.sleep(0)
        return is_delivered

    def _queue_rest(self, ids: Sequence[object], starts: deque[int]) -> None:
        """The cache is closing. The store gets these as it closes."""
        for start in starts:
            self.engine.tiers.store.queue(self.additions(digests(ids[start : start + _PART])))

    async def _keep(self, source: Source) -> None:
        try:
            await self._keep_whole(source)
        finally:
            if self.engine.jobs.are_stopped:
                self.drop_if_outdated()

    async def _keep_whole(self, source: Source) -> None:
        while True:
            # Before the look, so that a loss noticed meanwhile cuts the wait short.
            self._keeper = keeper = Waiter[bool]()
            may_build = self.engine.options.enabled and monotonic() >= self._paused_until
            header = await self.bitmap.header() if may_build else AWAY
            if isinstance(header, Header):
                self._has_existed = True
                if self._audit.note_bitmap(header.built_ms):
                    self._is_outdated = False
                if (left := self._seconds_until_due(header)) > 0:
                    self._pause = _FIRST_PAUSE
                    await keeper.wait(min(left, _CHECK_EVERY))
                    continue
            if header != AWAY:
                build = await self.bitmap.begin(header.built_ms if isinstance(header, Header) else 0)
                if not isinstance(build, Refusal):
                    await self._build_or_pause(build, source)
                    continue
            await asyncio.sleep(_RETRY)

    def _seconds_until_due(self, header: Header) -> float:
        # A larger bitmap will do, or two releases would replace each other's without end.
        is_too_small = header.bits < self._least_bits or header.counted > header.capacity
        if is_too_small or header.built_ms == self._suspect_ms:
            return 0
        is_outdated = self._is_outdated or self._audit.has_news_of(self._broad_tags())
        # A table that is written all the time must not be scanned all the time.
        soonest = max(self._audit_every, _REST_PER_SCAN * self._build_seconds)
        every = min(soonest, self._rebuild_every) if is_outdated else self._rebuild_every
        return header.built_ms / 1000 + every - self.engine.clock.now()

    async def _build_or_pause(self, build: Build, source: Source) -> None:
        # A adds an id, Redis loses the journal, we scan, and only then does A commit its row.
        may_have_lost = self._has_existed or build.former is not None
        delay = max(0, self.engine.options.settle - build.journal_age) if may_have_lost else 0
        pause = self._pause
        try:
            is_installed = await self._build(build, source, delay, pause)
        except Exception:
            logger.exception("filter %r: its source failed; trying again in %g s", self.name, pause)
        else:
            self._has_existed = True
            if is_installed:
                return
            logger.warning("filter %r: the build was lost; trying again in %g s", self.name, pause)
        # Longer than the fleet's pause, or a process whose source is broken would win every turn.
        self._paused_until = monotonic() + pause + 2 * _RETRY
        self._pause = min(2 * pause, _LONGEST_PAUSE)

    def _scan_for(self, build: Build) -> Scan:
        # The former count includes additions that the source lacks, and that the journal brings back.
        # The bound is for a damaged header.
        former = build.former
        expected = 0 if former is None else min(former.members, 64 * former.bits)
        return Scan(self.name, self._capacity, self._error_rate, expected)

    def _start_keeper(self) -> None:
        if self.engine.jobs.are_waiting:
            self.engine.jobs.start()

    def _on_due(self) -> None:
        """The bitmap is not whole, or has outgrown its capacity."""
        self._wake_keeper()
        if self._source is None and self.bitmap.built_ms != self._reported_ms:
            self._reported_ms = self.bitmap.built_ms
            logger.warning(
                "filter %r is lost or over its capacity, or an invalidation has outdated it. It lets absent"
                " ids through until it is rebuilt, and has no source here: call rebuild(ids)",
                self.name,
            )

    def _wake_keeper(self) -> None:
        if self._keeper is not None and self._keeper.outcome is None:
            self._keeper.wake(True)


def _checked_bits(capacity: int, error_rate: float) -> int:
    if not isinstance(error_rate, int | float):
        raise TypeError(f"error_rate must be a number, such as 0.01 for 1%, not {error_rate!r}")
    if not _LEAST_ERROR_RATE <= error_rate <= 0.5:
        raise ValueError(f"error_rate must be from 1e-9 to 0.5 (0.01 is 1%), not {error_rate!r}")
    if whole_number("capacity", capacity, least=1) > MOST_BITS or bits_for(capacity, error_rate) > MOST_BITS:
        raise ValueError(
            f"capacity={capacity} at error_rate={error_rate} needs more than the 2^32 bits that a Redis"
            " string holds: raise error_rate, or split the ids over several filters"
        )
    return bits_for(capacity, error_rate)
