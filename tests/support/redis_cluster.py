"""A real Redis Cluster of three primaries."""

from collections import Counter
from contextlib import contextmanager
from itertools import combinations, cycle

import redis
from redis.cluster import ClusterNode
from redis.crc import REDIS_CLUSTER_HASH_SLOTS as SLOTS
from redis.crc import key_slot

from .redis_server import RedisServer
from .service import Service
from .waiting import PATIENCE, eventually_sync

_PRIMARIES = 3


class _Node(RedisServer):
    _second_port_offset = 10_000  # The cluster bus, whose port Redis 6.2 cannot be told.

    def cluster(self, *arguments):
        return self.client.execute_command("CLUSTER", *arguments)

    @property
    def id(self):
        return self.cluster("MYID").decode()

    def slot_map(self):
        """This node's view, as (first slot, last slot, primary's port, replicas' ports)."""
        return sorted(
            (first, last, primary[1], sorted(replica[1] for replica in replicas))
            for first, last, primary, *replicas in self.cluster("SLOTS")
        )


class RedisCluster(Service):
    """`replicas` is the number for each primary. Every one of `nodes` is a `RedisServer`."""

    def __init__(self, *extra_config, replicas=0):
        super().__init__()
        self._replicas = replicas
        self._config = (
            "cluster-enabled yes",
            # Short only where a failover waits for it: a busy machine must not look like a dead node.
            f"cluster-node-timeout {1000 if replicas else 5000}",
            "cluster-replica-validity-factor 0",
            "cluster-allow-replica-migration no",
            *extra_config,
        )

    @property
    def url(self):
        return f"redis+cluster://{self._running_nodes[0].address}"

    @property
    def primaries(self):
        return [node for node in self._running_nodes if node.is_primary()]

    def start(self):
        count = _PRIMARIES * (1 + self._replicas)
        self.nodes = [self._cleanup.enter_context(_Node(*self._config)) for _ in range(count)]
        self._assign_slots()
        self._introduce_nodes()
        self._attach_replicas()
        self._wait_until_agreed()
        seeds = [ClusterNode(node.host, node.port) for node in self.nodes]
        self.client = redis.RedisCluster(startup_nodes=seeds, protocol=2, socket_timeout=10)
        self._cleanup.callback(self.client.close)
        self._cleanup.callback(self.client.disconnect_connection_pools)

    def node_of(self, key):
        """The primary that owns the key's slot."""
        return self.owners_of(key)[0]

    def owners_of(self, key):
        """That primary, and then its replicas."""
        slot, by_port = _slot_of(key), {node.port: node for node in self.nodes}
        for first, last, primary, replicas in self._running_nodes[0].slot_map():
            if first <= slot <= last:
                return [by_port[port] for port in (primary, *replicas)]
        raise LookupError(f"no node owns slot {slot}")

    def commands(self):
        return sum((node.commands() for node in self._running_nodes), Counter())

    def flush(self):
        for node in self.primaries:
            node.flush()

    def move_slot(self, key, *, to=None):
        """Move the key's slot to another primary, and return that one."""
        with self.migrating(key, to=to) as target:
            return target

    @contextmanager
    def migrating(self, key, *, to=None):
        """Move the slot's keys and yield their new node. Until the block ends, the old one answers ASK."""
        slot, source = _slot_of(key), self.node_of(key)
        target = to or next(node for node in self.primaries if node is not source)
        target.cluster("SETSLOT", slot, "IMPORTING", source.id)
        source.cluster("SETSLOT", slot, "MIGRATING", target.id)
        try:
            _move_keys(slot, source, target)
            yield target
        finally:
            for node in dict.fromkeys([target, source, *self.primaries]):  # The order that Redis asks for.
                node.cluster("SETSLOT", slot, "NODE", target.id)
            self._wait_until_agreed()

    def failover(self, key, *, kill=True):
        """Replace the key's primary, by killing it or else by command, and return the new one."""
        if not self._replicas:
            raise ValueError("a failover needs RedisCluster(replicas=1)")
        former, *replicas = self.owners_of(key)
        if kill:
            former.kill()
        else:
            replicas[0].cluster("FAILOVER")
        eventually_sync(lambda: self.node_of(key) is not former, within=PATIENCE)
        self._wait_until_agreed()
        self.client.nodes_manager.initialize()
        return self.node_of(key)

    @property
    def _running_nodes(self):
        return [node for node in self.nodes if node.running]

    def _assign_slots(self):
        for index, node in enumerate(self.nodes):
            node.cluster("SET-CONFIG-EPOCH", index + 1)
        for index, node in enumerate(self.nodes[:_PRIMARIES]):
            node.cluster("ADDSLOTS", *range(SLOTS * index // _PRIMARIES, SLOTS * (index + 1) // _PRIMARIES))

    def _introduce_nodes(self):
        def all_acquainted():
            views = [node.cluster("NODES").decode() for node in self.nodes]
            return all(node_id in view for view in views for node_id in ids)

        ids = [node.id for node in self.nodes]
        for one, other in combinations(self.nodes, 2):  # Quicker than waiting for gossip.
            one.cluster("MEET", other.host, other.port)
        eventually_sync(all_acquainted, within=PATIENCE)

    def _attach_replicas(self):
        def all_listed():
            return all(len(replicas) == self._replicas for *_, replicas in self.nodes[0].slot_map())

        pairs = list(zip(self.nodes[_PRIMARIES:], cycle(self.nodes[:_PRIMARIES])))
        for replica, primary in pairs:
            replica.cluster("REPLICATE", primary.id)
        for replica, primary in pairs:
            eventually_sync(replica.is_replicating, within=PATIENCE)
            primary.client.flushall()  # CLUSTER SLOTS omits a replica until it has received a write.
        eventually_sync(all_listed, within=PATIENCE)

    def _wait_until_agreed(self):
        def agreed():
            nodes = self._running_nodes
            maps = [node.slot_map() for node in nodes]
            healthy = all(b"cluster_state:ok" in node.cluster("INFO") for node in nodes)
            return healthy and all(slot_map == maps[0] for slot_map in maps)

        eventually_sync(agreed, within=PATIENCE)


def _slot_of(key):
    return key_slot(key.encode() if isinstance(key, str) else key)


def _move_keys(slot, source, target):
    while keys := source.cluster("GETKEYSINSLOT", slot, 1000):
        source.client.migrate(target.host, target.port, keys, 0, timeout=5000, replace=True)
