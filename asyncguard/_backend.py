"""Builds the parts of one cache, and alone chooses between Redis and no store. Also sees to fork and exit."""

import asyncio
import atexit
import dataclasses
import math
import weakref
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import TYPE_CHECKING

from asyncguard._background.ports import Consumer, Turns
from asyncguard._background.warm import LocalTurns
from asyncguard._bloom.bitmap import Bitmap, LocalBitmap, NoBitmap
from asyncguard._bloom.filter import Filter
from asyncguard._core.engine import Engine
from asyncguard._core.lifetimes import Clock
from asyncguard._core.memory.tier import Memory
from asyncguard._core.null_store import NullStore
from asyncguard._fleet import Responder
from asyncguard._options import CacheOptions
from asyncguard._redis.bitmap import RedisBitmap
from asyncguard._redis.client.address import Address
from asyncguard._redis.client.late_address import LateAddress
from asyncguard._redis.links.tier import RedisTier
from asyncguard._redis.store import RedisStore
from asyncguard._redis.stream import RedisConsumer
from asyncguard._redis.turns import RedisTurns
from asyncguard._redis.unconfigured import UnconfiguredStore, Unsent, forget_unsent, report_unsent
from asyncguard._siblings import shared_file
from asyncguard._sql.activation import activate
from asyncguard._sql.arguments import SqlDatabases
from asyncguard._sync.portal import LOADERS, PORTAL
from asyncguard._testing.isolation import ISOLATION
from asyncguard._threads import at_fork, green_threads
from asyncguard._verify.referee import REFEREE, WatchedHistory

if TYPE_CHECKING:
    from asyncguard._redis.survey import Survey

_SHORTEST_TRUST = 0.05
_BACKENDS: "weakref.WeakSet[Backend]" = weakref.WeakSet()
# Closing the parent's sockets in the child of a fork would take them out of the selector that they share.
_INHERITED: list[object] = []


class Backend:
    """`address` and `options` are what the application has asked for. Under test, less may be in force."""

    turns: Turns

    def __init__(self, address: Address | LateAddress | None, options: CacheOptions) -> None:
        activate()
        self.databases = SqlDatabases()
        self.engine = Engine(self)
        self.filters: dict[str, Filter] = {}
        self.store: RedisStore | NullStore = NullStore()
        self._unsent = Unsent()
        self.configure(address, options)
        _BACKENDS.add(self)
        ISOLATION.watch(self)

    def configure(self, address: Address | LateAddress | None, options: CacheOptions) -> None:
        """Start afresh. Only what is still queued for the same Redis is kept."""
        self.address, self.options = address, options
        if ISOLATION.mode is not None:
            address = None
            options = dataclasses.replace(
                options,
                enabled=options.enabled and ISOLATION.mode,
                verify=int(REFEREE.is_on),  # never by chance, so that a test can count its loads
                memory_bytes=options.memory_bytes or CacheOptions().memory_bytes,  # the only tier left
            )
        former, clock = self.store, Clock()
        memory = _memory(options, is_alone=address is None)
        redis = None
        if (where := self._now_or_later(address)) is not None:
            tier = RedisTier(where, options, memory, clock, Responder(self.engine), self.engine.origin)
            redis = RedisStore(tier)
        self.store = redis or self._without_redis()
        self.turns = LocalTurns() if redis is None else RedisTurns(redis.links)
        if isinstance(former, RedisStore):
            former.retire(redis)
        # Before any call can reach the new store, which must know their bitmaps.
        for filter in self.filters.values():
            filter.attach(clock)
        self.engine.use(options, memory, self.store, clock)
        if redis is not None and redis.tier.is_located and self._unsent:
            redis.queue(self._unsent.take())
            _connect(redis)

    def reconfigure(self, address: Address | LateAddress | None, options: CacheOptions) -> None:
        """For the application's own call. Jobs and queued changes need the address at once."""
        is_at_work = self._unsent or self.engine.jobs.are_running or self.store.health().queued
        if isinstance(address, LateAddress) and is_at_work and ISOLATION.mode is None:
            address.get()
        self.configure(address, options)

    def _now_or_later(self, address: Address | LateAddress | None) -> Address | Callable[[], Address] | None:
        self.engine.jobs.prepare = None
        if not isinstance(address, LateAddress):
            return address
        if address.known is None:
            self.engine.jobs.prepare = partial(self._ask, address)
        return address.known or partial(self._ask, address)

    def _ask(self, address: LateAddress) -> Address:
        known = address.get()
        if address is self.address:
            self.engine.jobs.prepare = None
        return known

    def _without_redis(self) -> NullStore:
        if ISOLATION.mode is not None or self.options.namespace == CacheOptions().namespace:
            return NullStore()
        return UnconfiguredStore(self.options.namespace, self._unsent)

    def restart(self) -> None:
        self.engine.reset_policies()
        self.configure(self.address, self.options)

    def bitmap(self, name: str, clock: Clock, on_due: Callable[[], None]) -> Bitmap:
        if isinstance(self.store, RedisStore):
            return RedisBitmap(self.store.links, name, on_due)
        bitmap = LocalBitmap(clock, on_due) if ISOLATION.has_filters else NoBitmap(clock)
        self.store.add_filter(name, bitmap)
        return bitmap

    def consumer(self, stream: str, group: str, claim_after: float) -> Consumer | None:
        if isinstance(self.store, RedisStore):
            self.store.tier.locate()
            return RedisConsumer(self.store.links, stream, group, claim_after)
        return None

    def survey(self) -> AbstractAsyncContextManager["Survey"]:
        """Entering it raises `ConnectionError`, in one line with no password, if Redis cannot be asked."""
        from asyncguard._redis.survey import survey  # only the command needs it

        assert isinstance(self.store, RedisStore)
        return survey(self.store.tier)

    def _leave_parent(self) -> None:
        _INHERITED.append(self.engine.forget_parent())
        self.store, self._unsent = NullStore(), Unsent()
        if isinstance(self.address, LateAddress):
            self.address.forget_threads()
        self.configure(self.address, self.options)

    def _send_queued_changes(self) -> None:
        """A link sends or logs them as it closes. A script that leaves its loop open never closes it."""
        for filter in self.filters.values():
            filter.drop_if_outdated()
        if isinstance(store := self.store, RedisStore) and store.tier.has_unreported_changes:

            async def open_another_link() -> None:
                store.links.clear()
                store.open()

            PORTAL.run(open_another_link())
            PORTAL.end_tasks()


def _memory(options: CacheOptions, *, is_alone: bool) -> Memory:
    history = WatchedHistory() if REFEREE.is_on else None
    if not is_alone:
        return Memory(options.memory_bytes, options.memory_ttl, history)
    if ISOLATION.mode is not None:
        return Memory(options.memory_bytes, math.inf, history)
    # As the only tier, it is not switched off by memory_ttl=0.
    trust = max(options.memory_ttl, _SHORTEST_TRUST)
    return Memory(options.memory_bytes, trust, history, shared_file(options.namespace))


def _connect(store: RedisStore) -> None:
    """Now, as a link sends what is queued when it comes up."""

    async def connect() -> None:
        store.open()

    if asyncio._get_running_loop():
        store.open()
    elif not green_threads():
        PORTAL.run(connect())


def _after_fork() -> None:
    forget_unsent()
    for backend in list(_BACKENDS):
        backend._leave_parent()


def _at_exit() -> None:
    LOADERS.end_tasks()
    PORTAL.end_tasks()
    for backend in list(_BACKENDS):
        backend._send_queued_changes()
    report_unsent()


atexit.register(_at_exit)
at_fork(after_in_child=_after_fork)
