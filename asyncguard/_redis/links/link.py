"""One event loop's link to Redis, and its breaker.

A link is up, connecting (pipelines wait) or away (pipelines fail at once, and it probes in the
background). It is up only once it is subscribed and the ledger has been replayed.

On a cluster it is up while any primary is, and each has a breaker of its own (see primaries.py).
"""

import asyncio
import contextlib
import contextvars
import itertools
from collections import deque
from collections.abc import Callable
from functools import partial

from redis.exceptions import ClusterDownError, NoPermissionError, RedisError, ResponseError

from asyncguard._core.scheduling import Alarms
from asyncguard._redis import script
from asyncguard._redis.client.blocking import BlockingReads
from asyncguard._redis.client.cluster import Cluster
from asyncguard._redis.client.connections import Connections
from asyncguard._redis.client.discovery import discover, has_new_primary
from asyncguard._redis.client.pipeline import Pipeline
from asyncguard._redis.client.wire import Command, Wire
from asyncguard._redis.links.changes import replay
from asyncguard._redis.links.listener import BEATS_PER_ROUND, HEARTBEAT, Listener
from asyncguard._redis.links.primaries import PROBE_EVERY, Primaries
from asyncguard._redis.links.restarts import Marker
from asyncguard._redis.links.shards import look_for_shards
from asyncguard._redis.links.tier import RedisTier
from asyncguard._threads import call_soon

_LAST_ROUNDS = 3  # a release is followed by its message, but a task that goes on reading never ends
_MOST_DEFERRED = 10_000


class Link:
    def __init__(self, links: "Links", loop: asyncio.AbstractEventLoop) -> None:
        self.tier = links.tier
        self._links = links
        self.loop = loop
        self.alarms = Alarms()  # of those who wait for locks
        self.is_away = links.is_retired
        self.listener = Listener(self.tier, loop, self._submit_if_up)
        self._was_up = False
        self._connections: Connections | None = None  # while up
        self.blocking_reads: BlockingReads | Cluster | None = None  # likewise
        self._pipeline = Pipeline(loop)
        self._pipeline.finish(False)  # so that the first caller opens another
        self._deferred: deque[Callable[[], None]] = deque(maxlen=_MOST_DEFERRED)
        self._task = loop.create_task(
            self._run(not self.is_away), name="asyncguard link", context=contextvars.Context()
        )
        self._task.add_done_callback(self._on_closed)

    @property
    def is_up(self) -> bool:
        return self._connections is not None and self.loop.is_running()

    def _is_lone_server_idle(self) -> bool:
        """A cluster's pipelines are too many commands to gain by splitting a crowd."""
        return self._connections is not None and self._connections.is_idle and self.tier.names.shards == 1

    def pipeline(self, *, is_urgent: bool = False) -> Pipeline:
        """The pipeline that leaves next, at the end of the turn. If Redis is away, it has failed already.

        An urgent caller adds its commands and calls `send`. If it is alone they leave at once.
        """
        if not (latest := self._pipeline).is_sealed:
            latest.callers += 1
            return latest
        pipeline = self._pipeline = Pipeline(self.loop, self._is_lone_server_idle)
        connections = self._connections
        if self.is_away or (connections is not None and isinstance(connections.failure, TimeoutError)):
            pipeline.finish(False)
        else:
            pipeline.then(self.check_refusal)
            if connections is not None and connections.failure is None:
                # Callers that came together last time probably will again, and are worth a turn's wait.
                is_alone = latest.callers == 1 and (latest.succeeded is not None or not latest.is_awaited)
                connections.submit(pipeline, awaits_flush=is_urgent and is_alone)
        return pipeline

    @property
    def is_quiet(self) -> bool:
        """Whether `send_alone` may be used. Callers that came together last time probably will again."""
        return self._pipeline.callers == 1 and self._connections is not None and self._connections.is_quiet

    def send_alone(self, *commands: Command) -> None:
        assert self._connections is not None
        self._connections.send_alone(commands)

    def send(self, pipeline: Pipeline) -> Pipeline:
        if pipeline.callers == 1 and self._connections is not None:
            self._connections.flush()
        return pipeline

    def _submit_if_up(self, pipeline: Pipeline) -> None:
        if self._connections is not None:
            self._connections.submit(pipeline)

    def when_up(self, callback: Callable[[], None]) -> None:
        """Call back once the link is up again. If there are many, the oldest are dropped."""
        self._deferred.append(callback)

    def reconnect(self, reason: str) -> None:
        if self._connections is not None:
            self._connections.fail(ConnectionError(reason))

    def on_undelivered(self, refusal: Exception | None) -> None:
        """A lone server must not be read until it has the change. On a cluster the ledger holds its slots."""
        if not isinstance(self._connections, Cluster):
            self.reconnect(f"an invalidation failed: {refusal}")

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    def close_soon(self) -> None:
        """From any thread."""
        call_soon(self.loop, self._task.cancel)

    def hang_up(self) -> None:
        if self._connections is not None:
            self._connections.hang_up()

    async def _run(self, is_wanted: bool) -> None:
        try:
            while is_wanted:
                await self._use(self._new_connections())
                if self.is_away:
                    await asyncio.sleep(PROBE_EVERY)
        except asyncio.CancelledError:
            self._go_away()
            await self._replay_a_last_time()
            raise

    def _new_connections(self) -> Connections:
        address = self.tier.address
        return (Cluster if address.kind == "cluster" else Connections)(address, self.tier.timeout)

    async def _use(self, connections: Connections) -> None:
        try:
            if isinstance(connections, Cluster):
                await self._use_cluster(connections)
            else:
                witness = await discover(connections)
                wire = await connections.wire_to(connections.owners[0])
                marker = Marker(connections, wire, self.tier.names.marker(0), self.tier.ledger)
                subscription = await self._come_up(connections, marker)
                await self._keep_watch(connections, subscription, witness, marker)
        except asyncio.CancelledError:
            # Send the releases and invalidations of the tasks that ended along with this one.
            await asyncio.sleep(0)
            for _ in range(_LAST_ROUNDS):
                if connections is self._connections:
                    await connections.drain()
            raise
        except Exception as error:
            # A connection that was only cut gets one try before Redis counts as away.
            if self._connections is None or isinstance(error, TimeoutError):
                self._go_away()
                self.tier.on_away(error)
            else:
                self.tier.on_cut(error)
        finally:
            self._connections = None
            self.listener.wake_all()
            reads, self.blocking_reads = self.blocking_reads, None
            try:
                await connections.close()
            finally:
                if isinstance(reads, BlockingReads):
                    reads.close()

    async def _come_up(self, connections: Connections, marker: Marker) -> Wire:
        tier, node = self.tier, connections.owners[0]
        subscription = await connections.dial(node)
        await self.listener.subscribe(connections, subscription)
        look_for_shards(connections, tier.names)
        # A replica, or a user who may not run scripts, cannot invalidate and so must not read.
        pipeline = Pipeline(self.loop)
        pipeline.run_once(script.DELETE, tier.names.write_test)
        log = pipeline.run_once(script.LOG_TAG, tier.names.tag_log, "")
        await connections.execute(pipeline)
        tier.on_log_read(log.reply)
        tier.on_server(node, connections.wires[node].info)
        tier.keep_only([node])
        await self._read_clock(connections)
        await marker.check()
        await self._replay(connections)
        await marker.renew_if_due()
        while (left := tier.distrusts_for(node)) > 0:
            self._go_away()
            tier.on_away(ConnectionError("another server has taken over"))
            await connections.pause(min(left, PROBE_EVERY))
            await self._replay(connections)
        # From here new changes wait in the pipeline. Queued instead, a steady flow would never let us finish.
        self.is_away = False
        while tier.ledger.queued:
            await self._replay(connections)

        connections.hold_while_any(tier.ledger.queued)
        self._open(connections, BlockingReads(connections))
        return subscription

    def _open(self, connections: Connections, blocking_reads: BlockingReads | Cluster) -> None:
        # Memory has missed the messages until now, unless another loop has been listening all along.
        self.tier.on_up(has_missed_messages=self._was_up or not self._links.is_listening)
        self._connections, self.blocking_reads, self._was_up = connections, blocking_reads, True
        if not self._pipeline.is_sealed:
            connections.submit(self._pipeline)
        connections.keep_running(
            self.listener.heartbeat.run(connections, lambda: self.listener.is_subscribed)
        )
        self._run_deferred()

    def _run_deferred(self) -> None:
        for _ in range(len(self._deferred)):
            self._deferred.popleft()()

    async def _use_cluster(self, cluster: Cluster) -> None:
        tier = self.tier
        primaries = Primaries(tier, cluster, partial(self._on_primary_trusted, cluster))
        await primaries.connect()
        subscription = await self.listener.subscribe_anywhere(cluster, primaries)
        await self._read_clock(cluster)
        await self._read_log(cluster).wait()
        await replay(tier, cluster)
        self.is_away = False
        await replay(tier, cluster)  # what was queued meanwhile would hold its slots until the next probe
        if cluster.failure is not None:
            raise cluster.failure
        self._open(cluster, cluster)
        cluster.keep_running(primaries.keep_replaying())
        cluster.keep_running(self.listener.keep_subscribed(cluster, primaries, subscription))
        while True:
            await cluster.pause(HEARTBEAT)
            await primaries.read_map()
            if primaries.are_all_trusted:
                tier.on_heard()

    def _on_primary_trusted(self, cluster: Cluster) -> None:
        if cluster is self._connections:
            self._read_log(cluster)
            self._run_deferred()

    def _read_log(self, cluster: Cluster) -> Pipeline:
        pipeline = Pipeline(self.loop)
        log = pipeline.run_once(script.LOG_TAG, self.tier.names.tag_log, "")
        pipeline.then(lambda _: None if log.reply is None else self.tier.on_log_read(log.reply))
        cluster.submit(pipeline)
        return pipeline

    async def _keep_watch(
        self, connections: Connections, subscription: Wire, witness: Wire | None, marker: Marker
    ) -> None:
        for beat in itertools.count(1):
            await connections.pause(HEARTBEAT)
            connections.check_queue()
            # redis-py's own health check does not wait for the answer.
            await connections.ping(subscription)
            self.tier.on_heard()
            await marker.renew_if_due()
            if witness is not None and await has_new_primary(connections, witness):
                raise ConnectionError("there is a new primary")
            if beat % BEATS_PER_ROUND == 0:
                # A server's `timeout` closes an idle connection, and a NAT forgets it without a word.
                for wire in list(connections.wires.values()):
                    await connections.ping(wire)
                if not self.listener.is_subscribed:
                    await self.listener.subscribe(connections, subscription)

    async def _read_clock(self, connections: Connections) -> None:
        await (pipeline := self.listener.heartbeat.read_clock(connections)).wait()
        if error := connections.failure or pipeline.refusal:
            raise error

    async def _replay(self, connections: Connections) -> None:
        if (refusal := await replay(self.tier, connections)) is not None:
            raise refusal

    async def _replay_a_last_time(self) -> None:
        await asyncio.sleep(0)  # tasks that ended along with this one may still queue theirs
        if self.tier.ledger.queued:
            last = self._new_connections()
            try:
                with contextlib.suppress(RedisError, OSError):
                    if isinstance(last, Cluster):
                        await Primaries(self.tier, last, lambda: None).connect()
                    else:
                        await discover(last)
                    await self._replay(last)
            finally:
                await last.close()

    def _go_away(self) -> None:
        self.is_away = True
        if not self._pipeline.is_sealed:
            self._pipeline.finish(False)

    def check_refusal(self, pipeline: Pipeline) -> None:
        if pipeline.refusal is None:
            return
        if "read only replica" in str(pipeline.refusal) or (
            isinstance(pipeline.refusal, ClusterDownError) and not isinstance(self._connections, Cluster)
        ):
            self.reconnect(str(pipeline.refusal))
        # A refused channel has been logged already.
        elif self.listener.is_subscribed or not isinstance(pipeline.refusal, NoPermissionError):
            self.tier.on_refusal(pipeline.refusal)

    def check_reply(self, reply: object) -> None:
        """As `check_refusal`, for a command that went alone."""
        if isinstance(reply, ResponseError):
            self.check_refusal(Pipeline(self.loop, refusal=reply))

    def _on_closed(self, task: "asyncio.Task[None]") -> None:
        self._go_away()
        if self._links.get(self.loop) is self:
            del self._links[self.loop]
        self.tier.on_closed(is_listening=self._links.is_listening, was_last=not self._links)


class Links(dict[asyncio.AbstractEventLoop, Link]):
    """The links of one tier, made on first use."""

    def __init__(self, tier: RedisTier) -> None:
        self.tier = tier
        self.is_retired = False  # `configure` has replaced the tier: any new link is away, and ends at once

    @property
    def is_listening(self) -> bool:
        return any(link.is_up for link in list(self.values()))

    def current(self) -> Link:
        loop = asyncio.get_running_loop()
        link = self.get(loop)
        if link is None:
            self.tier.locate()
            for other in [other for other in list(self) if other.is_closed()]:
                if (left := self.pop(other, None)) is not None:
                    left.hang_up()  # its loop was closed with its tasks still pending
            link = self[loop] = Link(self, loop)
            self.tier.on_new_link()
        return link

    def if_open(self, loop: asyncio.AbstractEventLoop) -> Link | None:
        """For clean-up that would expire anyway, which is no reason to open a link that has closed."""
        return None if loop.is_closed() else self.get(loop)

    def retire(self) -> None:
        for link in list(self.values()):
            link.close_soon()
        self.is_retired = True
