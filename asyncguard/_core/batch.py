"""The path of a call for many keys, whose misses are loaded in one call of the loader."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import aclosing
from functools import partial
from itertools import chain, repeat
from time import monotonic
from typing import Any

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


class BatchRead:
    """Call `advance` until it gives no loads, and always `close`. Whoever gets loads ends them.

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
        self._values: list[Any] = [_UNKNOWN] * len(keys)  # by place: the plain hits
        self._unknown: range | list[int] = range(len(keys))  # the places to look up in the store
        self.answers: dict[str, Any] = {}  # by key: the values of the others, which loads add to
        self._first_places: dict[str, int] = {}  # of those others
        self._pending: list[Request] = []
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
        if not self._first_places:
            return self._values
        return [
            self.answers.get(key) if value is _UNKNOWN else value
            for key, value in zip(self._keys, self._values, strict=True)
        ]

    def places_of(self, loads: list[Load], bundles: list[Bundle]) -> dict[str, int]:
        """By key, in the order of the call."""
        keys = chain([load.request.home for load in loads], *[bundle.keys for bundle in bundles])
        return {self._keys[place]: place for place in sorted(map(self._first_places.__getitem__, keys))}

    async def advance(
        self, tags_of: Callable[[int], Tags] | None, member_of: Callable[[int], Member | None] | None
    ) -> tuple[list[Load], list[Bundle]]:
        """What one call of the loader is to load. The bundles add to the list of loads, which has some."""
        try:
            if self._unknown:
                await self._look(tags_of, member_of)
            slot = self._slot = self._reader.waiting.slot(self._policy)
            while not self.is_complete:
                if not slot.try_take():
                    await self._queue_for(slot)
                await self._lock_what_is_free(slot)
                self._bundles = [bundle for bundle in self._bundles if bundle.keys]
                if self._loads or self._bundles:
                    return self._hand_over(slot)
                slot.give_back()
                await self._wait_for_others()
        except BaseException:
            if self._outer is not None:
                self._outer.add_failure()
            raise
        return [], []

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
        loads.sort(key=lambda load: self._first_places[load.request.home])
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

    async def _look(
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
        to_admit: list[tuple[str, Entry, Any]] | None = None
        if self._outer is None and tiers.memory.is_on:
            to_admit = []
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
        if self._first_places.setdefault(request.key, place) != place:  # the call names it twice
            self._policy.counters.count_answer(FLIGHT, is_stale=False)
        elif is_empty and request.member is None and not self._reader.tiers.may_recall(request.key):
            self._misses.append(request)
        else:
            self._pending.append(request)

    async def _lock_what_is_free(self, slot: Slot) -> None:
        pending, self._pending = self._pending, []
        misses = await self._bundle_misses(slot) if self._misses else []
        attempt, missing = self._reader.attempt, {request.key: NOTHING for request in misses}
        await together(
            pending + misses, lambda each: attempt(each, missing.get(each.key), None, False), self._sort
        )

    async def _bundle_misses(self, slot: Slot) -> list[Request]:
        """Gives those that are not for a bundle."""
        reader, policy, misses, self._misses = self._reader, self._policy, self._misses, []
        if FRAME.get() is not None:
            for request in misses:
                refuse_recursion(reader.tiers, request)
        has_slow_keys = policy.slow_keys and any(request.key in policy.slow_keys for request in misses)
        if has_slow_keys or policy.variants.are_many or policy.expects_late_tags:
            return misses
        left: list[Request] = []

        async def bundle(some: list[Request]) -> None:
            if len(some) == 1 or (claim := reader.tiers.store.claim()) is None:
                left.extend(some)
                return
            self._bundles.append(new := Bundle(reader, policy, claim, slot, self._loads))
            await together(await new.claim(some), new.attempt, self._sort)

        pieces = [misses[start : start + BUNDLE_SIZE] for start in range(0, len(misses), BUNDLE_SIZE)]
        await together(pieces, bundle, steps_per_turn=1)
        return left

    async def _wait_for_others(self) -> None:
        """Wait until all the pending keys have a value, or some load has fallen to us."""
        pending, self._pending = self._pending, []
        # Each needs a task: it may come to lead a flight, for which others wait whatever we do.
        tasks: dict[asyncio.Task[Found | Load], Request] = {}
        enough, errors, is_left = asyncio.Event(), [], False

        def on_done(task: "asyncio.Task[Found | Load]") -> None:
            request = tasks.pop(task)
            if not task.cancelled() and (error := task.exception()):
                errors.append(error)
            else:
                self._sort(request, None if task.cancelled() else task.result())
            if is_left:
                self.close()
            if self._loads or errors or not tasks:
                enough.set()

        for request in pending:
            deadlines = self._reader.waiting.deadlines(self._policy, self._alone_after(request.key))
            read = self._reader.read(request, None, deadlines._replace(is_counted=False), needs_slot=False)
            tasks[task := asyncio.ensure_future(read)] = request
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

    def _sort(self, request: Request, result: Found | Load | None) -> None:
        if isinstance(result, Load):
            self._loads.append(result)
        elif result is None:
            self._pending.append(request)
        else:
            self._policy.counters.count_answer(result.source, result.is_stale)
            self.answers[request.home] = result.value
            if self._outer is not None:
                self._outer.add_answer(self._reader.tiers, request, result)

    async def _queue_for(self, slot: Slot) -> None:
        """Queue with no lock in hand, and only for keys that have no value to serve meanwhile."""
        reader, clock = self._reader, self._reader.tiers.clock
        deadlines = reader.waiting.deadlines(self._policy)
        self._pending += self._misses + [load.request.at_home() for load in self._loads]
        self.close()
        self._misses, self._loads = [], []
        formers: dict[str, Found] = {}

        async def serve_if_possible(request: Request) -> Found | None:
            _, found = await reader.locate(request)
            if found.is_servable(now := clock.now()) or found.source is FILTER:
                return found.as_answer(now)
            formers[request.key] = found
            return None

        while self._pending:
            formers.clear()
            pending, self._pending = self._pending, []
            await together(pending, serve_if_possible, self._sort)
            until = reader.waiting.overloaded_at(deadlines)
            if all(found.hides_errors(clock.now()) for found in formers.values()):
                until = min(deadlines.give_up_at, monotonic() + self._policy.limit.throttle.hang)
            if not self._pending or await slot.take_unless_starving(until):
                return
            pending, self._pending = self._pending, []
            await together(
                pending, lambda each: reader.waiting.give_up(each, formers[each.key], deadlines), self._sort
            )
