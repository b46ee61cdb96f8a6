"""The commands of one turn of the event loop, which travel together and succeed or fail together."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, Protocol

from msgspec import Struct, field
from redis.crc import key_slot
from redis.exceptions import ResponseError

from asyncguard._redis.client.address import Sharding
from asyncguard._redis.client.wire import Command
from asyncguard._tokens import new_token

logger = logging.getLogger("asyncguard")

_MAX_KEYS = 1000
_MAX_BYTES = 1 << 20
_CROWD = 48
_rank = attrgetter("rank")
_VALUES = frozenset({bytes, type(None)})
_SPANS_SLOTS = re.compile(r"same (hash )?slot")


class _Unread(bytes):
    pass


# What a pipeline's `reads` holds until the answer comes, and so if none does. It is no entry and no token.
UNREAD = _Unread()


class Script(Protocol):
    """What a pipeline needs to know of a Lua script that handles many items in one EVAL."""

    rank: int  # scripts run in this order
    most_items: int  # in one EVAL
    goes_first: bool  # on a cluster, it is answered before other commands are sent
    fits: Callable[[Any], bool]  # whether the script could have returned this for an item

    @property
    def source(self) -> bytes: ...

    @property
    def sha(self) -> bytes: ...

    @property
    def wants_token(self) -> bool: ...

    @property
    def wants_run_id(self) -> bool: ...


class Item(Struct, eq=False):
    """One item of a script, or one plain command. `reply` stays None if Redis is away or refuses."""

    keys: Sequence[str]
    args: Sequence[Any]
    size: int = 0
    reply: Any = None

    __repr__ = object.__repr__  # as for a command


class Pipeline(Struct, eq=False):
    loop: asyncio.AbstractEventLoop
    is_alone: Callable[[], bool] = bool  # whether the server has nothing else of ours to work on
    on_refusal: "Callable[[Pipeline], None] | None" = None
    unfinished: "set[Pipeline] | None" = None  # which it leaves as it finishes
    callers: int = 1
    is_sealed: bool = False
    is_written: bool = False  # all of it has gone to the operating system
    is_awaited: bool = True  # some caller waits for its replies
    succeeded: bool | None = None
    refusal: Exception | None = None
    reads: dict[str, bytes | None] = field(default_factory=dict)
    gathered: dict[object, Any] = field(default_factory=dict)  # by whom; see `before_start`
    _items: dict[Script, list[Item]] = field(default_factory=dict)
    _plain: list[tuple[bool, Item]] = field(default_factory=list)
    _preparations: "list[Callable[[Pipeline], None]]" = field(default_factory=list)
    _callbacks: "list[Callable[[Pipeline], None]]" = field(default_factory=list)
    _waiters: "list[tuple[asyncio.Future[bool], int]]" = field(default_factory=list)
    _until_written: "list[asyncio.Future[None]]" = field(default_factory=list)
    _stages: list[tuple[Callable[[list[Command]], None], list[Command]]] = field(default_factory=list)
    _unanswered: int = 0
    _sharding: Sharding | None = None  # once started

    __repr__ = object.__repr__  # as for a command

    @classmethod
    def of_reply(cls, loop: asyncio.AbstractEventLoop, keys: list[str], reply: Any) -> "Pipeline":
        """One that is done, and whose only command was an MGET that has been sent without it."""
        pipeline = cls(loop, reads=dict.fromkeys(keys, UNREAD), _unanswered=1)
        if isinstance(reply, Exception) and not isinstance(reply, ResponseError):
            pipeline.finish(False)
        else:
            pipeline._on_values(keys, reply)
        return pipeline

    def run(self, script: Script, keys: Sequence[str], args: Sequence[Any], size: int = 0) -> Item:
        item = Item(keys, args, size)
        if script in self._items:
            self._items[script].append(item)
        else:
            self._items[script] = [item]
        return item

    def run_once(self, script: Script, key: str, *args: Any) -> Item:
        """Share one item among all who ask for the same."""
        item: Item | None = self.gathered.get((script, key, args))
        if item is None:
            item = self.gathered[script, key, args] = self.run(script, (key,), args)
        return item

    def send(self, key: str, *args: Any, last: bool = False) -> Item:
        """Send a plain command to the owner of `key`; if `last`, after all others have run."""
        item = Item((key,), args)
        self._plain.append((last, item))
        return item

    def before_start(self, prepare: Callable[["Pipeline"], None]) -> None:
        """Let `prepare` add commands for all that the turn has gathered."""
        self._preparations.append(prepare)

    def then(self, callback: Callable[["Pipeline"], None]) -> None:
        """If `callback` raises, the pipeline has failed, and it is called again to tell its callers so."""
        if self.succeeded is None:
            self._callbacks.append(callback)
        else:
            callback(self)

    def wait(self) -> "asyncio.Future[bool]":
        """Each waiter has a future of its own, so that its cancellation touches nothing else."""
        future: asyncio.Future[bool] = self.loop.create_future()
        if self.succeeded is None:
            self._waiters.append((future, 0))
        else:
            future.set_result(self.succeeded)
        return future

    def wait_until_written(self) -> "asyncio.Future[None] | None":
        """Until its commands will reach Redis even if this loop is blocked. None if that is so already."""
        if self.is_written or self.succeeded is not None:
            self.is_awaited = False
            return None
        self._until_written.append(future := self.loop.create_future())
        return future

    def start(
        self, submit: Callable[[list[Command]], None], is_cluster: bool, sharding: Sharding
    ) -> list[Command]:
        """Seal the pipeline and give its first commands. Later ones go to `submit`."""
        self.is_sealed, self._sharding = True, sharding
        while self._preparations:
            self._preparations.pop()(self)
        # One connection keeps the order by itself. Across shards, a stage waits for the one before.
        has_shards = is_cluster or sharding.is_hidden
        main: list[Command] = []
        first, last = ([], []) if has_shards else (main, main)
        if self._items:
            self._add_scripts(first, main, is_cluster)
        if self.reads:
            self._add_reads(main, is_cluster)
        for is_last, item in self._plain:
            slot = slot_of(item.keys[0]) if is_cluster else 0
            (last if is_last else main).append(Command(tuple(item.args), partial(self._on_reply, item), slot))
        if has_shards:
            main, *later = list(filter(None, (first, main, last))) or [main]
            self._stages = [(submit, stage) for stage in later]
        self._unanswered = len(main)
        if not main:
            self.finish(True)
        return main

    def on_written(self) -> None:
        """The commands that `start` has given."""
        if not self._stages:
            self.is_written = True
            if self._until_written:
                self._wake_until_written()

    def finish(self, succeeded: bool) -> None:
        if self.succeeded is not None:
            return
        self.is_sealed, self.succeeded = True, succeeded
        if self.unfinished is not None:
            self.unfinished.discard(self)
        if self.refusal is not None and self.on_refusal is not None:
            self._callbacks.insert(0, self.on_refusal)
        if self._callbacks:
            for callback in self._callbacks:
                try:
                    callback(self)
                except Exception as error:
                    self._recover(callback, error)
            self._callbacks.clear()
        if self._waiters:
            self.wake(self._waiters, (self.succeeded,))
        if self._until_written:
            self._wake_until_written()

    def abandon(self) -> None:
        """Its loop is closed. A commit whose caller has gone on must still end, or its flight would stay."""
        if self.is_written and not self._waiters:
            self.succeeded = False
            while self._callbacks:
                with contextlib.suppress(RuntimeError):  # it has tried to wake a task of that loop
                    self._callbacks.pop(0)(self)

    def wake(self, waiters: "list[tuple[asyncio.Future[Any], Any]]", results: Sequence[Any]) -> None:
        """Give each future the result at its index or slice.

        Out of step, one half of a crowd works while Redis serves the other. Two turns let the first half's
        next pipeline leave.
        """
        if len(waiters) >= _CROWD and self.is_alone():
            half = len(waiters) // 2
            self.loop.call_soon(self.loop.call_soon, _wake, waiters[half:], results)
            waiters = waiters[:half]
        _wake(waiters, results)

    def _wake_until_written(self) -> None:
        for future in self._until_written:
            if not future.done():
                future.set_result(None)
        self._until_written.clear()

    def _recover(self, callback: Callable[["Pipeline"], None], error: Exception) -> None:
        logger.error("An answer from Redis could not be handled, and counts as none", exc_info=error)
        self.succeeded, self.refusal = False, error
        try:
            callback(self)
        except Exception:
            logger.exception("Nor could the failure be handled")

    def _groups(self, items: list[Item], is_cluster: bool) -> list[tuple[int, list[Item]]]:
        """Those that may share an EVAL, after their slot."""
        if is_cluster:
            return by_slot(items, _first_key)
        if not (self._sharding and self._sharding.is_hidden):
            return [(0, items)]
        # A proxy may have slots of its own, so only keys with the same hash tag are sure to share one.
        groups: dict[str, list[Item]] = {}
        for item in items:
            groups.setdefault(_hash_tag(item.keys[0]), []).append(item)
        return [(0, group) for group in groups.values()]

    def _add_scripts(self, first: list[Command], main: list[Command], is_cluster: bool) -> None:
        for script in sorted(self._items, key=_rank) if len(self._items) > 1 else self._items:
            stage, items = first if script.goes_first else main, self._items[script]
            if len(items) == 1:
                stage.append(self._eval(script, items, slot_of(items[0].keys[0]) if is_cluster else 0))
                continue
            for slot, group in self._groups(items, is_cluster):
                for part in _bounded(group, script.most_items):
                    stage.append(self._eval(script, part, slot))

    def _add_reads(self, stage: list[Command], is_cluster: bool) -> None:
        keys = list(self.reads)
        for slot, names in by_slot(keys, str) if is_cluster else ((0, keys),):
            while len(names) > _MAX_KEYS:
                some, names = names[:_MAX_KEYS], names[_MAX_KEYS:]
                stage.append(Command((b"MGET", *some), partial(self._on_values, some), slot))
            stage.append(Command((b"MGET", *names), partial(self._on_values, names), slot))

    def _eval(self, script: Script, items: list[Item], slot: int) -> Command:
        keys: list[str] = []
        args: list[Any] = []
        for item in items:
            keys += item.keys
            args += item.args
        if script.wants_token:
            args.append(new_token())
        # A script that Redis has lost is sent again, and so runs late. Where order matters, its source goes.
        sha = None if script.goes_first or self._plain else script.sha
        on_reply = partial(self._on_items, script.fits, items)
        return Command(
            (b"EVAL", script.source, len(keys), *keys, *args), on_reply, slot, script.wants_run_id, sha
        )

    def _on_values(self, keys: list[str], reply: Any) -> None:
        if type(reply) is not list or len(reply) != len(keys):
            self._refuse(reply)
        elif _VALUES.issuperset(map(type, reply)):
            self.reads.update(zip(keys, reply))  # noqa: B905 (a keyword doubles its cost)
        else:  # Envoy puts an error in the place of each key that it could not fetch
            for key, value in zip(keys, reply, strict=True):
                if type(value) in _VALUES:
                    self.reads[key] = value
                else:
                    self._refuse(value)
        self._answered()

    def _on_items(self, fits: Callable[[Any], bool], items: list[Item], reply: Any) -> None:
        if type(reply) is not list or len(reply) != len(items):
            self._refuse(reply)
        else:
            for at, each in enumerate(reply):
                if fits(each):
                    items[at].reply = each
                else:
                    self._refuse(each)
        self._answered()

    def _on_reply(self, item: Item, reply: Any) -> None:
        if isinstance(reply, Exception):
            self._refuse(reply)
        else:
            item.reply = reply
        self._answered()

    def _refuse(self, reply: Any) -> None:
        if not isinstance(reply, Exception):
            reply = ResponseError(f"an answer of the wrong shape: {type(reply).__name__}")
        elif self._sharding and _SPANS_SLOTS.search(str(reply)):
            self._sharding.is_hidden = True
        self.refusal = reply

    def _answered(self) -> None:
        self._unanswered -= 1
        if self._unanswered:
            return
        if self._stages:
            submit, stage = self._stages.pop(0)
            self._unanswered = len(stage)
            submit(stage)
        else:
            self.finish(True)


def _wake(waiters: "list[tuple[asyncio.Future[Any], Any]]", results: Sequence[Any]) -> None:
    for future, where in waiters:
        if not future.done():
            future.set_result(results[where])


def slot_of(key: str) -> int:
    return key_slot(key.encode())


def _hash_tag(key: str) -> str:
    tag, closing, _ = key.partition("{")[2].partition("}")
    return tag if tag and closing else key


def _first_key(item: Item) -> str:
    return item.keys[0]


def by_slot(items: list[Any], key_of: Callable[[Any], str]) -> list[tuple[int, list[Any]]]:
    groups: dict[int, list[Any]] = {}
    for item in items:
        groups.setdefault(slot_of(key_of(item)), []).append(item)
    return list(groups.items())


def _bounded(items: list[Item], most_items: int) -> Iterator[list[Item]]:
    start = size = 0
    for end, item in enumerate(items, 1):
        size += item.size
        if end - start == most_items or size >= _MAX_BYTES or end == len(items):
            yield items[start:end]
            start, size = end, 0
