"""The plain misses of a batch, which share one claim, one timer and one commit.

Each key has its own flight, so other callers join it as usual. But the bundle leads them all, and it knows
only the plain course: nothing is under the key, nothing happens during the load, and the value is stored.
A key to which anything else happens is *split off*. It becomes the `Load` that it would have been, under
the same flight, lock and fence, and that applies the rules.
"""

import asyncio
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from contextvars import copy_context
from itertools import chain, groupby, repeat
from time import monotonic
from typing import Any

from asyncguard._codec import BUILT_IN, encode_flat_rows
from asyncguard._core.commit import new_entry, obstacle_to
from asyncguard._core.context.nesting import enclosing_dependencies
from asyncguard._core.entry import Entry
from asyncguard._core.flight import Flight, Shared
from asyncguard._core.lifetimes import Lifetime
from asyncguard._core.limits.slots import Slot
from asyncguard._core.limits.throttle import SHORTEST_WASTE
from asyncguard._core.load import Load
from asyncguard._core.policy import Policy
from asyncguard._core.read import Reader
from asyncguard._core.request import NOTHING, Found, Request
from asyncguard._core.scheduling import Alarm
from asyncguard._core.stats.records import FLIGHT, Cause
from asyncguard._core.store import Claim
from asyncguard._core.tags import key_tag, plain_tags
from asyncguard._threads import call_soon
from asyncguard._tokens import new_tokens, tick

# Its commands hold up neither Redis nor the event loop, and travel while the next bundle is prepared.
BUNDLE_SIZE = 125


class Bundle:
    """`claim`, run the loader, and `commit`. Always `abandon`. What is split off is added to `loads`."""

    def __init__(self, reader: Reader, policy: Policy, claim: Claim, slot: Slot, loads: list[Load]) -> None:
        self.slot = slot
        self.loop = asyncio.get_running_loop()
        self._reader = reader
        self._policy = policy
        self._claim = claim
        self._loads = loads
        self._context = copy_context()  # a `Load` looks there for the load around its caller
        self._requests: dict[str, Request] = {}
        self._tags: set[str] = set()  # of all its keys
        self._flights: dict[str, Flight] = {}  # those that it still leads
        self._tokens: dict[str, bytes] = {}  # of the keys that the store has granted
        self.is_committing = False  # its caller waits for the reply
        self._began, self._started, self._renew_at = 0, 0.0, 0.0  # a tick, and two monotonic times
        self._cause: Cause = "cold"  # of its first key
        self._alarm: Alarm | None = None  # while the loader runs
        self._batch: tuple[Collection[str], Slot, Load] | None = None

    @property
    def keys(self) -> Collection[str]:
        return self._flights.keys()

    async def claim(self, requests: list[Request]) -> list[Request]:
        """Gives the requests that are not plain after all. `attempt` each."""
        tiers = self._reader.tiers
        self._requests = {request.key: request for request in requests}
        self._flights = self._reader.flights.lead_free(requests, self)
        if keys := list(self._flights):
            tags = [self._requests[key].tags for key in keys]
            self._tags.update(*[each for each, _ in groupby(tags)])
            question = self._claim.acquire(keys, tags, self._policy.lock_ttl)
            self._tokens = await tiers.delays.timed(question)
        if self._tokens:
            self._begin()
        if len(self._tokens) == len(requests):
            return []
        return [request for request in requests if request.key not in self._tokens]

    async def attempt(self, request: Request) -> Found | Load | None:
        """As `Reader.attempt` with no deadlines."""
        if (flight := self._flights.pop(request.key, None)) is None:
            return await self._reader.attempt(request, NOTHING, None, False)
        flight.lock = self._claim.lock(request.key)
        return await self._reader.lead_if_free(request, flight)

    def join_batch(self, batch_keys: Collection[str], first: Load) -> None:
        self._batch = batch_keys, self.slot, first

    def is_hopeless(self, key: str) -> bool:
        if self._alarm is not None and key in self._tokens:
            history = self._reader.tiers.memory.history
            if history.changed(key, self._requests[key].tags, self._began):
                call_soon(self.loop, self._free_lock, key)
                return True
        return not self.loop.is_running()

    def split_off(self, keys: Iterable[str]) -> None:
        tiers, flights = self._reader.tiers, self._reader.flights
        for key in list(keys):
            flight = self._flights.pop(key)
            flight.lock = self._claim.lock(key)
            load = self._context.run(
                Load.leading, tiers, flights, flight, self._requests[key], NOTHING, self.slot
            )
            load.cause = self._cause
            load.run_from(self._began, self._started, max(0, self._renew_at - monotonic()))
            if self._batch is not None:
                load.join_batch(*self._batch)
            self._loads.append(load)

    async def commit(self, values: Mapping[str, Any], lifetime_of: Callable[[Any], Lifetime]) -> None:
        """Store the values that depend on nothing. The other keys, and those with none, are split off."""
        tiers, duration = self._reader.tiers, self._stop()
        if self._is_plain() and (entries := self._entries(values, lifetime_of, duration)):
            since, origin = tick(), tiers.origin
            marked = {key: origin.marked(each) for key, each in entries.items()} if origin.mark else entries
            for key in await tiers.delays.timed(self._claim.commit(marked)):
                del entries[key]
            if entries:
                self._finish(entries, values, since, duration)
        self.split_off(self.keys)

    def abandon(self) -> None:
        """As `Load.abandon`, for each key that it still has."""
        duration, policy, flights, self._flights = self._stop(), self._policy, self._flights, {}
        for key, flight in flights.items():
            if key in self._tokens:
                policy.counters.time_load(duration)
                if duration >= SHORTEST_WASTE:
                    policy.slow_keys.put(key, duration)
            self._reader.flights.pass_on(flight, self._claim.lock(key).passed_on())
        if flights and (outer := self._context.run(enclosing_dependencies)) is not None:
            outer.add_failure()

    def _begin(self) -> None:
        tiers, policy = self._reader.tiers, self._policy
        pause, now = policy.first_renewal, monotonic()
        causes = list(map(tiers.memory.why_missing, self._tokens))
        self._began, self._started, self._renew_at, self._cause = tick(), now, now + pause, causes[0]
        self._alarm = tiers.alarms.set(self.loop, pause, self, self._on_slow)
        policy.counters.count_loads(causes)
        tiers.odd_names.note(self._tokens)
        tiers.odd_names.note(self._tags.difference(policy.tags))

    def _on_slow(self) -> None:
        """A `Load` knows how to renew its lock, and when to step aside."""
        self.split_off(self._flights.keys() & self._tokens.keys())

    def _free_lock(self, key: str) -> None:
        if self._alarm is not None and key in self._flights:
            self.split_off([key])
            self._loads[-1].is_hopeless(key)

    def _stop(self) -> float:
        """Gives how long the loader has run."""
        if self._alarm is not None:
            self._alarm.cancel(self)
            self._alarm = None
        return monotonic() - self._started

    def _is_plain(self) -> bool:
        """False if something settles, a tag has another spelling, or the watched database was replaced."""
        tiers = self._reader.tiers
        tags, started = chain(self._tags, map(key_tag, self._flights)), self._started + tiers.clock.offset
        return (
            tiers.memory.history.settles_at(tags, started) == math.inf
            and not plain_tags(self._tags)
            and self._began > tiers.origin.replaced_at
        )

    def _entries(
        self, values: Mapping[str, Any], lifetime_of: Callable[[Any], Lifetime], duration: float
    ) -> dict[str, Entry]:
        tiers, policy = self._reader.tiers, self._policy
        now, max_size = tiers.clock.now(), tiers.options.max_size
        keys = [key for key in self._flights if key in values and key not in tiers.warm_keys]
        rows, entries = list(map(values.__getitem__, keys)), {}
        payloads = (policy.codec is BUILT_IN and encode_flat_rows(rows)) or repeat(None)
        ids, shards = new_tokens(len(keys)), self._claim.shards_of(keys)
        for key, value, payload, id, shard in zip(keys, rows, payloads, ids, shards, strict=False):
            try:
                lifetime = lifetime_of(value)
                if payload is None and value is not None:
                    payload = policy.encode(value, key)
            except Exception:  # its `Load` meets the same error, and deals with it
                continue
            request, tokens = self._requests[key], self._tokens[key]
            entry = new_entry(
                tiers, request, id, shard, payload, lifetime, request.tags, tokens, now, duration, math.inf
            )
            if obstacle_to(entry, lifetime, max_size) is None:
                entries[key] = entry
        return entries

    def _finish(
        self, stored: dict[str, Entry], values: Mapping[str, Any], since: int, duration: float
    ) -> None:
        tiers, policy = self._reader.tiers, self._policy
        policy.counters.time_load(duration, len(stored))
        policy.counters.count_absent(sum([entry.payload is None for entry in stored.values()]))
        rows = zip(stored, stored.values(), map(values.__getitem__, stored), strict=True)
        policy.voids.on_stored()
        now = tiers.clock.now()
        age = now - next(iter(stored.values())).stored_at
        tiers.memory.admit_many(rows, policy, self._began, now, age=age)

        def found(key: str) -> Found:
            return Found(FLIGHT, stored[key], values[key], since)

        if (outer := self._context.run(enclosing_dependencies)) is not None:
            for key in stored:
                outer.add(tiers, key, found(key))
        self._reader.flights.end(map(self._flights.pop, stored), lambda key: Shared(found(key), policy))
