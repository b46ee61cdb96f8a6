"""No cache: only the work that none could leave out. It has no timeouts, and checks nothing.

Its functions take one id, whatever the loader's signature.
"""

import asyncio
import inspect
import socket
from collections import deque

import hiredis
from msgspec.msgpack import decode, encode

from benchmarks.setups import Tier

from .base import TTL, BaseAdapter, host_and_port


class Adapter(BaseAdapter):
    async def open(self, url, tier, lease=False):
        self._tier, self._lease, self._address = tier, lease, host_and_port(url)
        _, pipeline = await asyncio.get_running_loop().create_connection(_Pipeline, *self._address)
        self._send = pipeline.send

    def cached(self, function, key=None):
        is_async = inspect.iscoroutinefunction(function)
        if self._tier is Tier.PROCESS:
            return _in_a_dict(function) if is_async else _in_a_dict_blocking(function)
        return self._in_redis(function) if is_async else _in_redis_blocking(function, self._address)

    def _in_redis(self, function):
        send, lease = self._send, self._lease

        async def cached(user_id):
            key = f"user:{user_id}"
            if found := await (
                send(("SET", key, "", "NX", "GET", "EX", 10)) if lease else send(("GET", key))
            ):
                return decode(found)
            value = await function(user_id)
            await send(("SET", key, encode(value), "EX", TTL))
            return value

        return cached

    def invalidator(self, cached):
        return lambda user_id: self._send(("DEL", f"user:{user_id}"))

    def cached_many(self, function):
        async def cached(user_ids):
            found = await self._send(("MGET", *[f"user:{user_id}" for user_id in user_ids]))
            if None not in found:
                return dict(zip(user_ids, map(decode, found), strict=True))
            loaded = await function(user_ids)
            replies = [self._send(("SET", f"user:{n}", encode(row), "EX", TTL)) for n, row in loaded.items()]
            await replies[-1]
            return loaded

        return cached


def _in_a_dict(function):
    values = {}

    async def cached(user_id):
        try:
            return values[user_id]
        except KeyError:
            return values.setdefault(user_id, await function(user_id))

    return cached


def _in_a_dict_blocking(function):
    values = {}

    def cached(user_id):
        try:
            return values[user_id]
        except KeyError:
            return values.setdefault(user_id, function(user_id))

    return cached


def _in_redis_blocking(function, address):
    connection, reader = socket.create_connection(address), hiredis.Reader()

    def ask(command):
        connection.sendall(hiredis.pack_command(command))
        while (reply := reader.gets()) is False:
            reader.feed(connection.recv(65536))
        return reply

    def cached(user_id):
        if found := ask(("GET", f"user:{user_id}")):
            return decode(found)
        value = function(user_id)
        ask(("SET", f"user:{user_id}", encode(value), "EX", TTL))
        return value

    return cached


class _Pipeline(asyncio.Protocol):
    """A command on an idle connection goes out at once. The others of that turn of the loop go together."""

    def connection_made(self, transport):
        self._transport, self._loop = transport, asyncio.get_running_loop()
        self._reader, self._replies, self._unsent = hiredis.Reader(), deque(), []

    def send(self, command):
        if not self._replies:
            self._transport.write(hiredis.pack_command(command))
        else:
            if not self._unsent:
                self._loop.call_soon(self._flush)
            self._unsent.append(hiredis.pack_command(command))
        self._replies.append(reply := self._loop.create_future())
        return reply

    def _flush(self):
        self._transport.write(b"".join(self._unsent))
        self._unsent.clear()

    def data_received(self, data):
        self._reader.feed(data)
        while (reply := self._reader.gets()) is not False:
            self._replies.popleft().set_result(reply)
