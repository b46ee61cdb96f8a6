"""The read of a caller that is alone. It leaves at once, as there is nobody to wait a turn for."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import Struct, field

from asyncguard._core.entry import Entry
from asyncguard._core.store import Member, Reply
from asyncguard._core.tags import Tags
from asyncguard._redis.client.connections import Connections
from asyncguard._redis.client.pipeline import by_slot
from asyncguard._redis.client.wire import Command
from asyncguard._redis.lookups import Lookups, entry_elsewhere, examine_values
from asyncguard._redis.tier import RedisTier
from asyncguard._tokens import tick


class LoneLookup(Struct):
    """The core's `Lookups`, for one key. Whatever is not plain it leaves to those of a `pipeline`."""

    _connections: Connections
    _tier: RedisTier
    _pipelined: Callable[[], Lookups]
    _future: "asyncio.Future[Reply]"
    since: int = field(default_factory=tick)
    _asked: tuple[str, Tags, Member | None] = ("", (), None)
    _shard: int = 0
    _stand_in: Lookups | None = None
    _has_failed: bool = False

    def is_away_for(self, key: str) -> bool:
        return self._has_failed if self._stand_in is None else self._stand_in.is_away_for(key)

    def one(self, key: str, tags: Tags, member: Member | None) -> "asyncio.Future[Reply]":
        names, known = self._tier.names, self._tier.known_tags
        name = names.prefix + key
        self._asked = key, tags, member
        if member is None and not (known and known.of(name)):
            if names.shards == 1:
                commands = [Command((b"MGET", name, *names.tags(tags, 0)), self._on_values)]
            else:
                self._shard = names.shard(name)
                commands = self._by_slot([name, *names.tags(tags, self._shard)])
            if self._connections.send_alone(commands, self._on_failure):
                return self._future
        return self._ask_in_pipeline()

    def _ask_in_pipeline(self) -> "asyncio.Future[Reply]":
        self._stand_in = self._pipelined()
        return self._stand_in.one(*self._asked)

    def _by_slot(self, names: list[str]) -> list[Command]:
        values: dict[str, Any] = {}

        def on_reply(some: list[str], reply: Any) -> None:
            is_whole = type(reply) is list and len(reply) == len(some)
            values.update(zip(some, reply if is_whole else [False] * len(some), strict=True))
            if len(values) == len(set(names)):
                self._on_values([values[name] for name in names])

        return [
            Command((b"MGET", *some), partial(on_reply, some), slot) for slot, some in by_slot(names, str)
        ]

    def _on_values(self, values: Any) -> None:
        self._connections.end_alone()
        (key, tags, _), names = self._asked, self._tier.names
        if (reply := examine_values(values, tags)) is not False:
            entry = reply if type(reply) is Entry and reply.tags != tags else None
            if type(reply) is bytes and names.shards > 1:
                entry = entry_elsewhere(names, names.prefix + key, values[0], self._shard)
            if entry is None:
                return self._resolve(reply)
            name = names.prefix + key
            self._tier.known_tags.note(name, names.tags(entry.tags, names.shard_of(name, entry.shard)))
        self._ask_in_pipeline().add_done_callback(lambda answered: self._resolve(answered.result()))

    def _on_failure(self) -> None:
        self._has_failed = True
        self._resolve(None)

    def _resolve(self, reply: Reply) -> None:
        if not self._future.done():
            self._future.set_result(reply)
