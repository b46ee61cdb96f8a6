"""A breaker for each primary. That of a lone server trips the link's, as no other primary is left.

A primary is away (probed in the background), connected (it takes changes) or trusted (it is read too).
Apart from that, a slot is not read while the ledger owes it a change.
"""

import asyncio
import contextlib
from collections.abc import Callable

from redis.exceptions import RedisError, ResponseError

from asyncguard._redis import script
from asyncguard._redis.client.address import Node
from asyncguard._redis.client.cluster import Cluster, Part
from asyncguard._redis.client.connections import SLOTS, Connections
from asyncguard._redis.client.discovery import Ranges, check_mode, find_primaries, owners_in, read_primaries
from asyncguard._redis.client.pipeline import Pipeline, slot_of
from asyncguard._redis.client.wire import Command, Wire
from asyncguard._redis.links.changes import replay
from asyncguard._redis.links.restarts import CLEAR, Marker
from asyncguard._redis.links.tier import RedisTier
from asyncguard._redis.names import Names
from asyncguard._tokens import new_token, random_share

PROBE_EVERY = 0.25
_PING_EVERY = 4.0
TAKEN_OVER = "another server has taken over"
_SAFE_COMMANDS = (b"PUBLISH", b"TIME")
_SAFE_SCRIPTS = (
    script.LOG_TAG,
    script.LOG_DATA,
    script.ADD_MEMBERS,
    script.DELETE,
    script.INVALIDATE_KEY,
    script.INVALIDATE_TAG,
    script.CHANGE_FAMILIES,
    script.RELEASE,
)


class Primaries:
    def __init__(self, tier: RedisTier, cluster: Cluster, on_trusted: Callable[[], None]) -> None:
        self._tier = tier
        self._cluster = cluster
        self._on_trusted = on_trusted
        self._is_lone = tier.address.kind != "cluster"
        self._sentinel: Wire | None = None
        self._ranges: Ranges = []
        # The nodes that are kept connected, each with the outcome of its first attempt.
        self._kept: dict[Node, asyncio.Future[Exception | None]] = {}
        self._markers: dict[Node, Marker] = {}
        self._has_news = asyncio.Event()
        cluster.supervise(held=tier.ledger.held, is_always_safe=_is_always_safe, on_redirected=self._keep)

    @property
    def are_all_trusted(self) -> bool:
        parts = self._cluster.parts
        return all(node in parts and parts[node].is_trusted for node in self._cluster.primaries)

    def any_part(self) -> Part:
        """At random: the whole fleet must not ask the node in its URL."""
        if self._cluster.failure is not None:
            raise self._cluster.failure
        parts = list(self._cluster.parts.values())
        return parts[int(random_share() * len(parts))]

    async def connect(self) -> None:
        """Try every primary. Raises if none can be used."""
        cluster, scout = self._cluster, Connections(self._tier.address, self._tier.timeout)
        try:
            # The connection to a sentinel stays, and its loss ends the others.
            witness, ranges = await find_primaries(cluster if self._is_lone else scout)
        finally:
            await scout.close()
        self._sentinel = witness if self._is_lone else None
        self._adopt(ranges)
        attempts = dict(self._kept)
        # Calls wait for this, so one that is known to be away is waited for only if no other answers.
        for nodes in (attempts.keys() - self._tier.status.away_nodes, attempts):
            for node in nodes:
                await cluster.unless_failed(attempts[node])
            if cluster.parts:
                return
        errors = filter(None, (attempt.result() for attempt in attempts.values()))
        raise next(errors, ConnectionError("no primary answers"))

    async def look_for_others(self) -> None:
        """A primary that was replaced may never say so itself."""
        if not self._is_lone:
            with contextlib.suppress(RedisError, OSError):  # its own breaker sees to that
                await self._read_map(self.any_part())
        if self._sentinel is not None and await read_primaries(self._cluster, self._sentinel) != self._ranges:
            raise ConnectionError("there is a new primary")

    async def replay(self) -> None:
        """A refusal holds some slots of a cluster. Of a lone server it leaves nothing to use."""
        if (refusal := await replay(self._tier, self._cluster)) is not None:
            if self._is_lone:
                raise refusal
            self._tier.status.on_refusal(refusal)

    async def renew_markers(self) -> None:
        """After a `CLEAR`, and before a short script can exit: or else the next process would clear again."""
        for marker in list(self._markers.values()):
            with contextlib.suppress(RedisError, OSError):  # its own breaker sees to that
                await marker.renew_if_due()

    def replay_soon(self) -> None:
        if self._tier.ledger.queued:
            self._has_news.set()

    async def keep_replaying(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(PROBE_EVERY if self._tier.ledger.queued else None):
                    await self._has_news.wait()
            self._has_news.clear()
            await self.replay()

    async def _read_map(self, part: Part) -> None:
        if (ranges := await read_primaries(part, part.wires[part.owners[0]])) != self._ranges:
            self._adopt(ranges)

    def _adopt(self, ranges: Ranges) -> None:
        cluster, former = self._cluster, self._cluster.primaries
        self._ranges = ranges
        cluster.route_to(owners_in(ranges, cluster.address))
        for node in cluster.primaries:
            self._keep(node)
        for node in former - cluster.primaries:
            self._kept.pop(node, None)
            self._markers.pop(node, None)
            cluster.lose(node, ConnectionError("it is no longer a primary"))
        self._tier.names.place(cluster.owners)
        self._tier.keep_only(self._kept)

    def _keep(self, node: Node) -> None:
        if node not in self._kept and self._cluster.failure is None:
            first = self._kept[node] = self._cluster.loop.create_future()
            self._cluster.keep_running(self._keep_connected(node, first))

    async def _keep_connected(self, node: Node, first: "asyncio.Future[Exception | None]") -> None:
        cluster = self._cluster
        while self._kept.get(node) is first:
            part, is_cut, failure = Part(cluster, node), False, None
            try:
                await self._vet(part, node)
                if self._kept.get(node) is first:
                    is_cut = True
                    await self._use(part, node, first)
            except (RedisError, OSError) as error:
                # A connection that was only cut gets one try before its node counts as away.
                is_cut = is_cut and not isinstance(error, TimeoutError)
                if self._kept.get(node) is first and not is_cut:
                    if node in cluster.primaries:
                        self._on_away(node, error)
                    else:
                        del self._kept[node]  # until the next redirection to it
                failure = error
            if not first.done():
                first.set_result(failure)
            await part.close()
            if not is_cut:
                await asyncio.sleep(PROBE_EVERY)

    def _on_away(self, node: Node, error: Exception) -> None:
        if not self._is_lone:
            self._tier.ledger.on_one_away()
            self._tier.status.on_node_away(node, error)

    async def _vet(self, part: Part, node: Node) -> None:
        check_mode(wire := await part.wire_to(node), part.address)
        if node not in self._cluster.primaries:
            await self._read_map(part)
        # A replica, or a user who may not run scripts, cannot invalidate and so must not read.
        if node in self._cluster.primaries and (key := self._test_key_on(node)):
            reply = await part.ask(wire, b"EVAL", script.DELETE.source, 1, key)
            if isinstance(reply, list) and reply and isinstance(reply[0], ResponseError):
                raise reply[0]

    async def _use(self, part: Part, node: Node, first: "asyncio.Future[Exception | None]") -> None:
        tier, wire = self._tier, part.wires[node]
        marker = self._markers[node] = Marker(
            part, wire, tier.names.marker_on(node, self._cluster.owners), tier.ledger
        )
        await marker.check()
        tier.status.on_signed_in()
        tier.on_server(node, wire.info)  # which holds the slots of what this server may lack
        self._cluster.admit(part)
        self._has_news.set()
        if not first.done():
            first.set_result(None)
        while (left := tier.distrusts_for(node)) > 0:
            self._on_away(node, ConnectionError(TAKEN_OVER))
            await part.pause(left)
        tier.status.on_node_up(node)
        part.trust()
        self._on_trusted()
        while CLEAR in tier.ledger.queued:
            await part.pause(PROBE_EVERY / 10)
        while True:
            await marker.renew_if_due()
            # A server's `timeout` closes an idle connection, and a NAT forgets it without a word.
            await part.pause(_PING_EVERY)
            await part.ping(wire)

    def _test_key_on(self, node: Node) -> str | None:
        """Another each time, as its slot may be moving."""
        start = self._tier.names.write_test.removesuffix("}") + new_token()
        keys = (f"{start}{n}}}" for n in range(8 * SLOTS))
        owners = self._cluster.owners
        return next((key for key in keys if owners[slot_of(key) % len(owners)] == node), None)


def look_for_shards(connections: Connections, names: Names) -> None:
    """Does one address hide several? A script that spans slots finds out before a caller's has to."""
    if connections.address.kind == "single":
        pipeline = Pipeline(connections.loop)
        for key in (names.write_test, names.prefix + "{shard-test}"):
            pipeline.run_once(script.DELETE, key)
        connections.submit(pipeline)


def _is_always_safe(command: Command) -> bool:
    """It tells nothing of an entry or a token, so it may go ahead of a change that is owed."""
    name, *rest = command.args
    return name in _SAFE_COMMANDS or any(rest[:1] == [each.source] for each in _SAFE_SCRIPTS)
