"""Finds the servers to write to: the one given, Sentinel's master, or a cluster's primaries."""

from collections.abc import Awaitable, Callable

from redis.exceptions import AuthenticationError, RedisError

from asyncguard._tiers.redis.address import Node
from asyncguard._tiers.redis.circuit import SLOTS, Circuit
from asyncguard._tiers.redis.wire import Wire


async def discover(circuit: Circuit) -> Wire | None:
    """Connect to every primary. Returns the connection to a sentinel, if one was asked."""
    sentinel = None
    if circuit.address.kind == "single":
        circuit.owners = [circuit.address.seeds[0]]
    elif circuit.address.kind == "cluster":
        await _ask_any_seed(circuit, _read_slots)
    else:
        sentinel = await _ask_any_seed(circuit, _read_master)
    for node in dict.fromkeys(circuit.owners):
        await circuit.wire_to(node)
    return sentinel


async def master_of(circuit: Circuit, sentinel: Wire) -> Node:
    service = circuit.address.service
    reply = await circuit.ask(sentinel, "SENTINEL", "get-master-addr-by-name", service)
    if reply is None:
        raise ConnectionError(f"Sentinel knows no master named {service!r}")
    return circuit.node(reply[0], reply[1], sentinel.node)


async def _ask_any_seed(circuit: Circuit, ask: Callable[[Circuit, Node], Awaitable[Wire]]) -> Wire:
    seeds = circuit.address.seeds
    failure: Exception = ConnectionError("no node is known")
    for seed in list(seeds):
        # A frozen seed ends this circuit, so the next circuit must begin with another.
        seeds.rotate(-1)
        try:
            wire = await ask(circuit, seed)
        except (RedisError, OSError) as error:
            if circuit.failure is not None or isinstance(error, AuthenticationError):
                raise
            failure = error
        else:
            seeds.rotate(1)
            return wire
    raise failure


async def _read_master(circuit: Circuit, seed: Node) -> Wire:
    sentinel = await circuit.dial(seed, circuit.address.sentinel_dialer)
    circuit.owners = [await master_of(circuit, sentinel)]
    return sentinel


async def _read_slots(circuit: Circuit, seed: Node) -> Wire:
    wire = await circuit.wire_to(seed)
    owners = [seed] * SLOTS
    for first, last, (host, port, *_), *_ in await circuit.ask(wire, "CLUSTER", "SLOTS"):
        owners[first : last + 1] = [circuit.node(host or "", port, seed)] * (last + 1 - first)
    circuit.owners = owners
    # The seed that we were given may be the node that dies.
    seeds = circuit.address.seeds
    seeds.extendleft(set(owners) - set(seeds))
    return wire
