"""The path of a call for many keys, whose misses are loaded in one call of the loader."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import aclosing
from functools import partial
from itertools import chain, repeat
from time import monotonic
from typing import Any, NamedTuple

from asyncguard._core.bundle import BUNDLE_SIZE, Bundle
from asyncguard._core.context.dependencies import recall
from asyncguard._core.context.nesting import FRAME, enclosing_dependencies, refuse_recursion
from asyncguard._core.entry import Entry
from asyncguard._core.limits.slots import Slot
from asyncguard._core.limits.waiting import Overloaded
from asyncguard._core.load import Load
from asyncguard._core.policy import Policy
from asyncguard._core.read import Reader
from asyncguard._core.request import NOTHING, Found, Request
from asyncguard._core.scheduling import together
from asyncguard._core.stats.records import FILTER, FLIGHT
from asyncguard._core.store import Member, Piece
from asyncguard._core.tags import Tags
from asyncguard._core.variants import Terms
from asyncguard._tokens import tick

_UNKNOWN = object()


class _Wanted(NamedTuple):
    request: Request
    found: Found | None = None  # a miss that saves the first look


class BatchRead:
    """After `look`, call `advance` until it gives no loads, and always `close`. Whoever gets loads ends them.

    A asks for [1, 2] and B for [2, 1]. If each locked its first key and waited for the second, neither
    would end. So a batch loads what is free before it waits for anything, and never waits while it holds
    a lock. All the loads of one call of the loader share one slot.
    """

    def __init__(
        self,
        reader: Reader,
        policy: Policy,
        keys: list[str],
        terms: list[Terms] | None,
        alone_after: Callable[[str], float | None],
    ) -> None:
        """Takes the hits in memory, and needs no event loop. Without `terms`, every key has the policy's."""
        self._reader = reader
        self._policy = policy
        self._keys = keys
        self._terms = terms
        self._alone_after = alone_after
        self._values: list[Any] = [None] * len(keys)
        self._unknown: range | list[int] = range(len(keys))
        self._first_places: dict[str, int] = {}  # of the keys that were no plain hit
        self._repeats: list[tuple[int, int]] = []  # a place, and the first with the same key
        self._pending: list[_Wanted] = []
        self._misses: list[Request] = []  # pending too, and nothing at all was found for them
        self._loads: list[Load] = []
        self._bundles: list[Bundle] = []
        self._slot: Slot | None = None  # until a load takes it over
        self._asked_at = 0.0  # when it looked in the store
        self._outer = enclosing_dependencies()  # those of the load around the caller
        memory = reader.tiers.memory
        if memory.has_any(keys) or (policy.variants.are_many and len(memory)):
            self._take_memory_hits()
        policy.counters.reads.add_many(len(self._unknown))

    @property
    def is_complete(self) -> bool:
        return not (self._unknown or self._misses or self._pending or self._loads)

    def values(self) -> list[Any]:
        """One for each key, once it is complete."""
        for place, first in self._repeats:
            self._values[place] = self._values[first]
        return self._values

    def place_of(self, load: Load) -> int:
        return self._first_places[load.request.home]

    def places_of(self, loads: list[Load], bundles: list[Bundle]) -> dict[str, int]:
        """By key, in the order of the call."""
        keys = chain([load.request.home for load in loads], *[bundle.keys for bundle in bundles])
        return {self._keys[place]: place for place in sorted(map(self._first_places.__getitem__, keys))}

    def give(self, load: Load, value: Any) -> None:
        self._values[self.place_of(load)] = value

    def give_all(self, values: dict[str, Any]) -> None:
        for key, value in values.items():
            self._values[self._first_places[key]] = value

    async def look(
        self, tags_of: Callable[[int], Tags] | None, member_of: Callable[[int], Member | None] | None
    ) -> None:
        """Take the plain hits in the store, at far less cost than a read of each would."""
        tiers, policy, places, began = self._reader.tiers, self._policy, self._unknown, tick()
        self._asked_at = monotonic()
        if self._reader.jobs.are_waiting:
            self._reader.jobs.start()
        keys = self._keys if isinstance(places, range) else [self._keys[place] for place in places]
        tags = [policy.tags] * len(keys) if tags_of is None else list(map(tags_of, places))
        async with aclosing(tiers.store.read_many(keys, tags)) as pieces:
            async for piece in pieces:
                some, their_tags, their_places = keys[piece.where], tags[piece.where], places[piece.where]
                if member_of is None and self._are_new_misses(piece, some):
                    self._first_places.update(zip(some, their_places, strict=True))
                    terms = self._terms_at(their_places)
                    self._misses += map(
                        Request, repeat(policy), some, their_tags, repeat(None), repeat(began), terms
                    )
                    continue
                for at in self._take_store_hits(piece, some, their_places):
                    place = their_places[at]
                    member = None if member_of is None else member_of(place)
                    request = Request(policy, some[at], their_tags[at], member, began, self._terms_of(place))
                    self._want(place, request, is_empty=not piece.replies[at])
        self._unknown = []

    async def advance(self) -> tuple[list[Load], list[Bundle]]:
        """What one call of the loader is to load. The bundles add to the list of loads, which has some."""
        slot = self._slot = self._reader.waiting.slot(self._policy)
        while self._misses or self._pending or self._loads:
            if not slot.try_take():
                await self._queue_for(slot)
            await self._lock_what_is_free(slot)
            self._bundles = [bundle for bundle in self._bundles if bundle.keys]
            if self._loads or self._bundles:
                return self._hand_over(slot)
            slot.give_back()
            await self._wait_for_others()
        return [], []

    def on_failure(self) -> None:
        """The call ends with an error."""
        if self._outer is not None:
            self._outer.add_failure()

    def close(self) -> None:
        if self._slot is not None:
            self._slot.give_back()
        for load in self._loads:
            load.abandon()
        for bundle in self._bundles:
            bundle.abandon()

    def _hand_over(self, slot: Slot) -> tuple[list[Load], list[Bundle]]:
        loads, bundles = self._loads, self._bundles
        for bundle in bundles[:1]:
            # The loader runs inside a load. And one with no former value shows that the caller must wait.
            bundle.split_off([next(iter(bundle.keys))])
        self._loads, self._bundles, self._slot = [], [], None
        loads.sort(key=self.place_of)
        keys = {load.request.home for load in loads}.union(*[bundle.keys for bundle in bundles])
        for load in loads:
            load.join_batch(keys, slot, loads[0])
        for bundle in bundles:
            bundle.join_batch(keys, loads[0])
        return loads, bundles

    def _take_memory_hits(self) -> None:
        tiers, policy = self._reader.tiers, self._policy
        if self._outer is None and self._terms is None and not policy.variants.are_many:
            makers = map(tiers.memory.hit, self._keys, repeat(policy))
        elif self._outer is None and self._terms is not None:
            makers = map(tiers.memory.hit_variant, self._keys, repeat(policy), self._terms)
        else:
            makers = map(
                partial(recall, tiers, policy, self._outer), self._terms_at(self._unknown), self._keys
            )
        values = self._values = [make() if make else _UNKNOWN for make in makers]
        self._unknown = [place for place, value in enumerate(values) if value is _UNKNOWN]
        policy.counters.memory_hits.add_many(len(values) - len(self._unknown))

    def _are_new_misses(self, piece: Piece, keys: list[str]) -> bool:
        """Whether neither tier has any of these keys, and the call names each for the first time."""
        return (
            not any(piece.replies)
            and not self._reader.tiers.memory.has_any(keys)
            and len(set(keys).difference(self._first_places)) == len(keys)
        )

    def _take_store_hits(self, piece: Piece, keys: list[str], places: range | list[int]) -> list[int]:
        """Gives the offsets in the piece of the other keys."""
        tiers, policy, since, asked_at = self._reader.tiers, self._policy, piece.since, self._asked_at
        # A load around the caller notes how long each copy is trusted, so it cannot wait for them.
        to_admit: list[tuple[str, Entry, Any]] | None = [] if self._outer is None else None
        now, others = tiers.clock.now(), []
        for offset, (key, place, terms, reply) in enumerate(
            zip(keys, places, self._terms_at(places), piece.replies, strict=False)
        ):
            found = None
            if type(reply) is Entry:
                found = tiers.decoded(policy, terms, key, reply, since, asked_at, to_admit)
            if found is None or found.entry is None or now >= found.entry.renew_at:
                others.append(offset)
                continue
            self._values[place] = found.value
            if self._outer is not None:
                self._outer.add(tiers, key, found)
        if to_admit:
            tiers.memory.admit_many(to_admit, policy, since, tiers.clock.now(), age=monotonic() - asked_at)
        policy.counters.redis_hits.add_many(len(keys) - len(others))
        return others

    def _terms_of(self, place: int) -> Terms:
        return self._policy.terms if self._terms is None else self._terms[place]

    def _terms_at(self, places: Iterable[int]) -> Iterator[Terms]:
        return repeat(self._policy.terms) if self._terms is None else map(self._terms.__getitem__, places)

    def _want(self, place: int, request: Request, *, is_empty: bool) -> None:
        if (first := self._first_places.setdefault(request.key, place)) != place:
            self._repeats.append((place, first))
            self._policy.counters.count_answer(FLIGHT, is_stale=False)
            return
        if is_empty and request.member is None and not self._reader.tiers.may_recall(request.key):
            self._misses.append(request)
        else:
            self._pending.append(_Wanted(request))

    async def _bundle_misses(self, slot: Slot) -> list[Request]:
        """Gives those that are not for a bundle."""
        reader, policy, misses, self._misses = self._reader, self._policy, self._misses, []
        if FRAME.get() is not None:
            for request in misses:
                refuse_recursion(reader.tiers, request)
        is_plain = not (policy.variants.are_many or policy.expects_late_tags) and (
            not policy.slow_keys or not any(request.key in policy.slow_keys for request in misses)
        )

        left: list[Request] = []

        async def bundle(some: list[Request]) -> None:
            if not is_plain or len(some) == 1 or (claim := reader.tiers.store.claim()) is None:
                left.extend(some)
                return
            self._bundles.append(new := Bundle(reader, policy, claim, slot, self._loads))
            others = await new.claim(some)
            await together(others, new.attempt, lambda request, result: self._sort(_Wanted(request), result))

        pieces = [misses[start : start + BUNDLE_SIZE] for start in range(0, len(misses), BUNDLE_SIZE)]
        await together(pieces, bundle, steps_per_turn=1)
        return left

    async def _lock_what_is_free(self, slot: Slot) -> None:
        pending, self._pending = self._pending, []
        if self._misses:
            pending += [_Wanted(request, NOTHING) for request in await self._bundle_misses(slot)]
        attempt = self._reader.attempt
        await together(pending, lambda wanted: attempt(*wanted, None, False), self._sort)

    async def _wait_for_others(self) -> None:
        """Wait until all the pending keys have a value, or some load has fallen to us."""
        pending, self._pending = self._pending, []
        # Each needs a task: it may come to lead a flight, for which others wait whatever we do.
        tasks: dict[asyncio.Task[Found | Load], _Wanted] = {}
        enough, errors, is_left = asyncio.Event(), [], False

        def on_done(task: "asyncio.Task[Found | Load]") -> None:
            wanted = tasks.pop(task)
            if not task.cancelled() and (error := task.exception()):
                errors.append(error)
            else:
                self._sort(wanted, None if task.cancelled() else task.result())
            if is_left:
                self.close()
            if self._loads or errors or not tasks:
                enough.set()

        for wanted in pending:
            deadlines = self._reader.waiting.deadlines(self._policy, self._alone_after(wanted.request.key))
            read = self._reader.read(*wanted, deadlines._replace(is_counted=False), needs_slot=False)
            tasks[task := asyncio.ensure_future(read)] = wanted
            task.add_done_callback(on_done)
        try:
            if tasks:
                await enough.wait()
            # Left to run, they could win locks that nobody loads while our loader is busy.
            for task in tasks:
                task.cancel()
            if tasks:
                await asyncio.wait(tasks)
        finally:
            is_left = True
            for task in tasks:
                task.cancel()
        if errors:
            if isinstance(errors[0], Overloaded):
                self._policy.counters.count_shed()
            raise errors[0]

    def _sort(self, wanted: _Wanted, result: Found | Load | None) -> None:
        if isinstance(result, Load):
            self._loads.append(result)
        elif result is None:
            self._pending.append(_Wanted(wanted.request))
        else:
            self._policy.counters.count_answer(result.source, result.is_stale)
            self._values[self._first_places[wanted.request.home]] = result.value
            if self._outer is not None:
                self._outer.add_answer(self._reader.tiers, wanted.request, result)

    async def _queue_for(self, slot: Slot) -> None:
        """Queue with no lock in hand, and only for keys that have no value to serve meanwhile."""
        reader, tiers = self._reader, self._reader.tiers
        deadlines = reader.waiting.deadlines(self._policy)
        self._pending += map(_Wanted, [*self._misses, *[load.request.at_home() for load in self._loads]])
        self.close()
        self._misses, self._loads = [], []

        def sort(wanted: _Wanted, found: Found) -> None:
            now = tiers.clock.now()
            if found.is_servable(now) or found.source is FILTER:
                self._sort(wanted, found.as_answer(now))
            else:
                waiting.append((wanted.request, found))

        async def look(wanted: _Wanted) -> Found:
            return (await reader.locate(wanted.request))[1]

        while self._pending:
            pending, self._pending = self._pending, []
            waiting: list[tuple[Request, Found]] = []
            await together(pending, look, sort)
            until = reader.waiting.overloaded_at(deadlines)
            if all(found.hides_errors(tiers.clock.now()) for _, found in waiting):
                until = min(deadlines.give_up_at, monotonic() + self._policy.limit.throttle.hang)
            if not waiting or await slot.take_unless_starving(until):
                self._pending = [_Wanted(request) for request, _ in waiting]
                return
            await together(
                waiting,
                lambda each: reader.waiting.give_up(*each, deadlines),
                lambda each, found: self._sort(_Wanted(each[0]), found),
            )
