"""Finds the servers to write to: the one given, Sentinel's master, or a cluster's primaries."""

from redis.exceptions import AuthenticationError, RedisError

from asyncguard._pure.tokens import random_share
from asyncguard._tiers.redis.address import Node
from asyncguard._tiers.redis.circuit import SLOTS, USE_CLUSTER, Circuit
from asyncguard._tiers.redis.wire import Wire


async def discover(circuit: Circuit) -> Wire | None:
    """Connect to every primary. Returns the connection to the sentinel or node that named them, if any."""
    address, witness = circuit.address, None
    if address.kind == "single":
        circuit.owners = [address.given[0]]
    else:
        witness, circuit.owners = await _ask_any_seed(circuit)
    circuit.primaries = set(circuit.owners)
    if address.kind == "cluster":
        # The seed that we were given may be the node that dies.
        address.seeds[:] = dict.fromkeys([address.seeds[0], *circuit.primaries, *address.given])
    for node in circuit.primaries:
        info = (await circuit.wire_to(node)).info
        mode = info.get("redis_mode") or info.get("server_mode")
        if mode == "sentinel":
            raise ConnectionError("the server is a sentinel: use redis+sentinel://")
        if mode == "cluster" and address.kind != "cluster":
            raise ConnectionError(USE_CLUSTER)
    return witness


async def has_new_primary(circuit: Circuit, witness: Wire) -> bool:
    """A primary that was replaced may never say so itself."""
    if circuit.address.kind == "cluster":
        # Any node knows, and the whole fleet must not ask the one in its URL.
        witness = circuit.wires[any_owner(circuit)]
    return any(node not in circuit.primaries for _, _, node in await _read_primaries(circuit, witness))


def any_owner(circuit: Circuit) -> Node:
    return circuit.owners[int(random_share() * len(circuit.owners))]


async def _ask_any_seed(circuit: Circuit) -> tuple[Wire, list[Node]]:
    address = circuit.address
    failure: Exception = ConnectionError("no node is known")
    for seed in list(address.seeds):
        try:
            if address.kind == "cluster":
                wire = await circuit.wire_to(seed)
            else:
                wire = await circuit.dial(seed, address.sentinel_dialer)
            ranges = await _read_primaries(circuit, wire)
        except (RedisError, OSError) as error:
            # A frozen seed ends this circuit, so the next circuit must begin with another.
            address.seeds[:] = [*(other for other in address.seeds if other != seed), seed]
            if circuit.failure is not None or isinstance(error, AuthenticationError):
                raise
            failure = error
        else:
            owners = [ranges[0][2]] * (SLOTS if address.kind == "cluster" else 1)
            for first, last, node in ranges:
                owners[first : last + 1] = [node] * (last + 1 - first)
            return wire, owners
    raise failure


async def _read_primaries(circuit: Circuit, witness: Wire) -> list[tuple[int, int, Node]]:
    """Each primary, after the first and the last slot of a range that it owns."""
    if circuit.address.kind == "cluster":
        if not (ranges := await circuit.ask(witness, "CLUSTER", "SLOTS")):
            raise ConnectionError("the cluster has assigned no slots")
        return [
            (first, last, circuit.node(host or "", port, witness.node))
            for first, last, (host, port, *_), *_ in ranges
        ]
    service = circuit.address.service
    reply = await circuit.ask(witness, "SENTINEL", "get-master-addr-by-name", service)
    if reply is None:
        raise ConnectionError(f"Sentinel knows no master named {service!r}")
    return [(0, 0, circuit.node(reply[0], reply[1], witness.node))]
