"""The check of one call. It is answered as usual; then its hits are loaded again, in its own task."""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from math import inf
from types import FrameType
from typing import Any

from msgspec import Struct

from asyncguard._core.context.dependencies import Dependencies
from asyncguard._core.context.nesting import FRAME, Frame, leave
from asyncguard._core.engine import Engine
from asyncguard._core.limits.slots import Slot
from asyncguard._core.policy import Policy
from asyncguard._core.request import Found, Request
from asyncguard._core.scheduling import together
from asyncguard._core.tiers import Tiers
from asyncguard._secrets import masked
from asyncguard._tokens import random_share, tick
from asyncguard._verify.compare import same, where
from asyncguard._verify.referee import REFEREE, own_calls
from asyncguard._verify.verdict import IN_GRACE, Hit, judge_after_grace

logger = logging.getLogger("asyncguard")

# The entries that have been checked since the outermost second load began. It is emptied when that ends.
_CHECKED: ContextVar[set[str] | None] = ContextVar("asyncguard checked", default=None)


def is_chosen(engine: Engine, policy: Policy) -> bool:
    """Inside a second load every call is, or a value would be confirmed by the outdated one it stands on.

    With `track=False` a value is known to lag behind its sources.
    """
    share = engine.options.verify
    if not (share and policy.options.track and engine.is_in_use()):
        return False
    return bool(_CHECKED.get()) or random_share() < share


class _SecondLoad(Struct):
    """To the calls inside it, it is a load like any other."""

    tiers: Tiers
    request: Request
    slot: Slot
    dependencies: Dependencies
    began: int
    batch_keys: Collection[str] = ()
    is_detached: bool = False


class Check:
    """Make it before the call. Afterwards `find_hits`, load them inside `second_load`, and `judge`."""

    _loop: asyncio.AbstractEventLoop

    def __init__(self, engine: Engine, path: str | None = None) -> None:
        self.engine = engine
        self.hits: list[Hit] = []
        self.differences: list[Hit] = []
        self._reader, self._tiers = engine.reader, engine.tiers
        self._began = engine.clock.now()
        self._path = path
        self._readers_calls: set[FrameType] = set()

    async def find_hits(
        self, requests: Sequence[Request], suits: Callable[[Any], bool] = lambda value: True
    ) -> None:
        """An entry that was stored before the call began, and is still fresh, is what has answered it."""
        if not self.engine.is_in_use():  # Only the call itself may have found its transaction.
            return
        tiers, checked = self._tiers, _CHECKED.get() or ()
        self._loop = asyncio.get_running_loop()

        def sort(_: Request, located: tuple[Request, Found]) -> None:
            request, found = located
            entry, key = found.entry, masked(request.home)
            if entry is None or entry.id in checked or entry.id in IN_GRACE or entry.warm:
                return
            is_fresh = entry.stored_at <= self._began and tiers.clock.now() < entry.fresh_until
            # In a test nearly every value is settling, as it was written a moment ago.
            if is_fresh and (REFEREE.is_on or not entry.ends_at) and suits(found.value):
                shown_as = f"the key {key!r}" if self._path is None else f"the path {self._path!r} ({key!r})"
                self.hits.append(Hit(tiers, request, entry, shown_as))

        await together(requests, self._reader.locate, sort)

    @contextmanager
    def second_load(self, needs_slot: bool = True) -> Iterator[bool]:
        """Gives whether to load. No error leaves it, and no load around it inherits what it reads."""
        slot = self._reader.waiting.slot(self.hits[0].request.policy, needs_slot) if self.hits else None
        if slot is None or not slot.try_take():
            yield False
            return
        request, outer = self.hits[0].request, _CHECKED.get()
        read = Dependencies(self._tiers, self._loop, has_tokens=False)
        frame, checked = Frame.inside(_SecondLoad(self._tiers, request, slot, read, tick())), outer or set()
        checked.update(hit.entry.id for hit in self.hits)
        entered, noted = FRAME.set(frame), _CHECKED.set(checked)
        try:
            yield True
        except Exception as error:
            logger.debug("the second load of %s raised %s", request.policy.name, type(error).__name__)
        finally:
            slot.give_back()
            frame.load = None
            if not outer:
                checked.clear()
            leave(entered)
            _CHECKED.reset(noted)
        # It has itself read something stale or settling, or what its transaction alone can see.
        if read.is_private or (not REFEREE.is_on and read.ends_at < inf):
            self.differences.clear()
        if REFEREE.is_on and self.differences:
            self._readers_calls = own_calls()

    def compare(self, hit: Hit, value: Any) -> None:
        """Both values pass through the codec, so that only what it keeps can differ."""
        policy, key, stored = hit.request.policy, hit.request.key, hit.entry.payload
        loaded = None if value is None else policy.codec.encode(value, key)
        if loaded != stored:
            old = policy.decode(hit.entry, key)
            new = None if loaded is None else policy.codec.decode(loaded, key)
            if not same(old, new):
                self.note_difference(hit, f"value{where(old, new)}")

    def note_difference(self, hit: Hit, place: str) -> None:
        self.differences.append(hit._replace(differs_at=place))

    async def judge(self) -> None:
        for hit in self.differences:
            if REFEREE.is_on:
                REFEREE.note(hit, self._readers_calls, self._loop)
            else:
                judge_after_grace(self.engine, hit)
