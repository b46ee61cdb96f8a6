"""Stores one value of many megabytes without holding up Redis, the link or the event loop.

Redis reads a long argument bit by bit, between other clients' commands, and then keeps the buffer
as the value. Growing a string with APPEND copies it again and again: tens of ms at 60 MB.
"""

import asyncio
from collections.abc import Iterator
from itertools import chain

from redis.exceptions import RedisError

from asyncguard._redis.client import sockets
from asyncguard._redis.client.address import Node
from asyncguard._redis.client.connections import Connections
from asyncguard._redis.client.discovery import discover
from asyncguard._redis.client.pipeline import slot_of
from asyncguard._redis.links.tier import RedisTier

_PIECE_BYTES = 1 << 18
_LEAST_PATIENCE = 5.0


def pieces_of(data: memoryview) -> Iterator[bytes]:
    return (bytes(data[start : start + _PIECE_BYTES]) for start in range(0, len(data), _PIECE_BYTES))


async def set_in_pieces(tier: RedisTier, key: str, head: bytes, body: memoryview, ttl_ms: int) -> bool:
    """SET `key` to `head + body`, on a connection of its own. False if Redis is away or refuses."""
    opening = b"*5\r\n" + _bulk(b"SET") + _bulk(key.encode()) + b"$%d\r\n" % (len(head) + len(body))
    closing = b"\r\n" + _bulk(b"PX") + _bulk(b"%d" % ttl_ms)
    loop, patience = asyncio.get_running_loop(), max(tier.timeout, _LEAST_PATIENCE)
    try:
        connection = tier.address.dialer.connection(await _owner_of(tier, key))
        try:
            async with asyncio.timeout(patience) as limit:
                await sockets.connect(connection)
                for piece in chain([opening + head], pieces_of(body), [closing]):
                    if not connection.is_connected:
                        # redis-py would reconnect unasked, and Redis take the rest for commands.
                        raise ConnectionError("the connection was closed")
                    await connection.send_packed_command((piece,), False)
                    await asyncio.sleep(0)
                    limit.reschedule(loop.time() + patience)
                await connection.read_response()
        finally:
            await sockets.disconnect(connection)
    except (RedisError, OSError) as error:
        tier.status.on_refusal(error)
        return False
    return True


async def _owner_of(tier: RedisTier, key: str) -> Node:
    connections = Connections(tier.address, tier.timeout)
    try:
        await discover(connections)
        return connections.owners[slot_of(key) % len(connections.owners)]
    finally:
        await connections.close()


def _bulk(argument: bytes) -> bytes:
    return b"$%d\r\n%b\r\n" % (len(argument), argument)
