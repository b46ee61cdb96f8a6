"""Finds the servers to write to: the one given, Sentinel's master, or a cluster's primaries."""

from typing import TypeAlias

from redis.exceptions import AuthenticationError, RedisError

from asyncguard._redis.client.address import Address, Node
from asyncguard._redis.client.connections import SLOTS, USE_CLUSTER, Connections
from asyncguard._redis.client.wire import Wire

Ranges: TypeAlias = list[tuple[int, int, Node]]  # each primary, after the first and the last slot of a range


async def discover(connections: Connections) -> None:
    """Connect to every primary."""
    _, ranges = await find_primaries(connections)
    connections.route_to(owners_in(ranges, connections.address))
    for node in connections.primaries:
        check_mode(await connections.wire_to(node), connections.address)


def check_mode(wire: Wire, address: Address) -> None:
    mode = wire.info.get("redis_mode") or wire.info.get("server_mode")
    if mode == "sentinel":
        raise ConnectionError("the server is a sentinel: use redis+sentinel://")
    if mode == "cluster" and address.kind != "cluster":
        raise ConnectionError(USE_CLUSTER)


def owners_in(ranges: Ranges, address: Address) -> list[Node]:
    owners = [ranges[0][2]] * (SLOTS if address.kind == "cluster" else 1)
    for first, last, node in ranges:
        owners[first : last + 1] = [node] * (last + 1 - first)
    return owners


async def find_primaries(connections: Connections) -> tuple[Wire | None, Ranges]:
    """Ask any seed. Also gives the connection to the sentinel or node that named them, if any."""
    if (address := connections.address).kind == "single":
        return None, [(0, 0, address.given[0])]
    failure: Exception = ConnectionError("no node is known")
    for seed in list(address.seeds):
        try:
            if address.kind == "cluster":
                wire = await connections.wire_to(seed)
            else:
                wire = await connections.dial(seed, address.sentinel_dialer)
            ranges = await read_primaries(connections, wire)
        except (RedisError, OSError) as error:
            # A frozen seed ends these connections, so the next attempt must begin with another.
            address.seeds[:] = [*(other for other in address.seeds if other != seed), seed]
            if connections.failure is not None or isinstance(error, AuthenticationError):
                raise
            failure = error
        else:
            if address.kind == "cluster":
                # The seed that we were given may be the node that dies.
                address.seeds[:] = dict.fromkeys([seed, *(node for _, _, node in ranges), *address.given])
            return wire, ranges
    raise failure


async def read_primaries(connections: Connections, witness: Wire) -> Ranges:
    if connections.address.kind == "cluster":
        if not (ranges := await connections.ask(witness, "CLUSTER", "SLOTS")):
            raise ConnectionError("the cluster has assigned no slots")
        return sorted(
            (first, last, connections.node(host or "", port, witness.node))
            for first, last, (host, port, *_), *_ in ranges
        )
    service = connections.address.service
    reply = await connections.ask(witness, "SENTINEL", "get-master-addr-by-name", service)
    if reply is None:
        raise ConnectionError(f"Sentinel knows no master named {service!r}")
    return [(0, 0, connections.node(reply[0], reply[1], witness.node))]
