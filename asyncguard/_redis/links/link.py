"""One event loop's link to Redis, and its breaker.

A link is up, connecting (pipelines wait) or away (pipelines fail at once, and it probes in the
background). It is up only once it is subscribed and the ledger has been replayed.

It is up while any primary is, and each has a breaker of its own (see primaries.py).
"""

import asyncio
import contextlib
import contextvars
from collections import deque
from collections.abc import Callable
from functools import partial

from redis.exceptions import ClusterDownError, NoPermissionError, RedisError, ResponseError

from asyncguard._core.scheduling import Alarms
from asyncguard._redis import script
from asyncguard._redis.client.cluster import Cluster
from asyncguard._redis.client.pipeline import Pipeline
from asyncguard._redis.client.wire import Command
from asyncguard._redis.links.changes import replay
from asyncguard._redis.links.listener import PING_EVERY, Listener
from asyncguard._redis.links.primaries import PROBE_EVERY, TAKEN_OVER, Primaries, look_for_shards
from asyncguard._redis.links.tier import RedisTier
from asyncguard._threads import call_soon

_LAST_ROUNDS = 3  # a release is followed by its message, but a task that goes on reading never ends
_MOST_DEFERRED = 10_000
_CROWD = 8


class Link:
    def __init__(self, links: "Links", loop: asyncio.AbstractEventLoop) -> None:
        self.tier = links.tier
        self._links = links
        self.loop = loop
        self.alarms = Alarms()  # of those who wait for locks
        self.is_away = links.is_retired
        self.listener = Listener(self.tier, loop, self._submit_if_up)
        self._was_up = False
        self._primaries: Primaries | None = None
        self._cluster: Cluster | None = None  # while up
        self.blocking_reads: Cluster | None = None  # likewise
        self.latest = Pipeline(loop)  # the pipeline that was opened last
        self.latest.finish(False)  # so that the first caller opens another
        self._deferred: deque[Callable[[], None]] = deque(maxlen=_MOST_DEFERRED)
        self._task = loop.create_task(
            self._run(not self.is_away), name="asyncguard link", context=contextvars.Context()
        )
        self._task.add_done_callback(self._on_closed)

    @property
    def is_up(self) -> bool:
        return self._cluster is not None and self.loop.is_running()

    def _is_lone_server_idle(self) -> bool:
        """A cluster's pipelines are too many commands to gain by splitting a crowd."""
        return self._cluster is not None and self._cluster.is_idle and self._cluster.sole is not None

    def pipeline(self, is_urgent: bool = False) -> Pipeline:
        """The pipeline that leaves next, at the end of the turn. If Redis is away, it has failed already.

        An urgent caller adds its commands and calls `send`. If it is alone they leave at once.
        """
        if not (latest := self.latest).is_sealed:
            latest.callers += 1
            return latest
        pipeline = self.latest = Pipeline(self.loop, self._is_lone_server_idle, self.check_refusal)
        cluster, self._links.is_crowded = self._cluster, latest.callers >= _CROWD
        if self.is_away or (cluster is not None and isinstance(cluster.failure, TimeoutError)):
            pipeline.finish(False)
        elif cluster is not None and cluster.failure is None:
            # Callers that came together last time probably will again, and are worth a turn's wait.
            is_alone = latest.callers == 1 and (latest.succeeded is not None or not latest.is_awaited)
            cluster.submit(pipeline, is_urgent and is_alone)
        return pipeline

    @property
    def is_quiet(self) -> bool:
        """Whether `send_alone` may be used. Callers that came together last time probably will again."""
        return self.latest.callers == 1 and self._cluster is not None and self._cluster.is_quiet

    def send_alone(self, *commands: Command) -> None:
        assert self._cluster is not None
        self._cluster.send_alone(commands)

    def send(self, pipeline: Pipeline) -> Pipeline:
        if pipeline.callers == 1 and self._cluster is not None:
            self._cluster.flush()
        return pipeline

    def _submit_if_up(self, pipeline: Pipeline) -> None:
        if self._cluster is not None:
            self._cluster.submit(pipeline)

    def when_up(self, callback: Callable[[], None]) -> None:
        """Call back once the link is up again. If there are many, the oldest are dropped."""
        self._deferred.append(callback)

    def reconnect(self, reason: str) -> None:
        if self._cluster is not None:
            self._cluster.fail(ConnectionError(reason))

    def on_undelivered(self, refusal: Exception | None) -> None:
        """The ledger holds the change's slots. For a lone server that is all of it, so it counts as away."""
        if self._is_lone:
            self.reconnect(f"an invalidation failed: {refusal}")
        elif self._primaries is not None:
            self._primaries.replay_soon()

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    def close_soon(self) -> None:
        """From any thread."""
        call_soon(self.loop, self._task.cancel)

    def hang_up(self) -> None:
        if self._cluster is not None:
            self._cluster.hang_up()

    async def _run(self, is_wanted: bool) -> None:
        try:
            while is_wanted:
                await self._use(Cluster(self.tier.address, self.tier.timeout))
                if self.is_away:
                    await asyncio.sleep(PROBE_EVERY)
        except asyncio.CancelledError:
            self._go_away()
            await self._replay_a_last_time()
            raise

    async def _use(self, cluster: Cluster) -> None:
        try:
            primaries = self._primaries = Primaries(
                self.tier, cluster, partial(self._on_primary_trusted, cluster)
            )
            await self._come_up(cluster, primaries)
            while True:
                if primaries.are_all_trusted:
                    self.tier.ledger.on_all_heard()
                await cluster.pause(PING_EVERY)
                primaries.replay_soon()  # what another thread has queued
                await primaries.look_for_others()
        except asyncio.CancelledError:
            # Send the releases and invalidations of the tasks that ended along with this one.
            await asyncio.sleep(0)
            for _ in range(_LAST_ROUNDS):
                if cluster is self._cluster:
                    await cluster.drain()
            raise
        except Exception as error:
            # A connection that was only cut gets one try before Redis counts as away.
            if self._cluster is None or isinstance(error, TimeoutError):
                self._go_away()
                self.tier.status.on_away(error)
            else:
                self.tier.status.on_cut(error)
        finally:
            self._cluster = self.blocking_reads = None
            self.listener.wake_all()
            await cluster.close()

    async def _come_up(self, cluster: Cluster, primaries: Primaries) -> None:
        tier, listener = self.tier, self.listener
        await primaries.connect()
        subscription = await listener.subscribe_anywhere(cluster, primaries)
        look_for_shards(cluster, tier.names)
        log = self._read_log(cluster)
        await (clock := listener.heartbeat.read_clock(cluster)).wait()
        await log.wait()
        if error := cluster.failure or clock.refusal or (self._is_lone and log.refusal):
            raise error
        await primaries.replay()
        await primaries.renew_markers()
        while self._is_lone and not primaries.are_all_trusted:
            self._go_away()
            tier.status.on_away(ConnectionError(TAKEN_OVER))
            await cluster.pause(PROBE_EVERY / 5)
            await primaries.replay()
        # From here new changes wait in the pipeline. What was queued meanwhile would hold its slots.
        self.is_away = False
        await primaries.replay()
        if cluster.failure is not None:
            raise cluster.failure

        # Memory has missed the messages until now, unless another loop has been listening all along.
        if self._was_up or not self._links.is_listening:
            tier.memory.clear()
        tier.status.on_up()
        self._cluster, self.blocking_reads, self._was_up = cluster, cluster, True
        if not self.latest.is_sealed:
            cluster.submit(self.latest)
        self._run_deferred()
        cluster.keep_running(primaries.keep_replaying())
        cluster.keep_running(listener.keep_subscribed(cluster, primaries, subscription))
        cluster.keep_running(listener.heartbeat.run(cluster, lambda: listener.is_subscribed))

    @property
    def _is_lone(self) -> bool:
        return self.tier.address.kind != "cluster"

    def _run_deferred(self) -> None:
        for _ in range(len(self._deferred)):
            self._deferred.popleft()()

    def _on_primary_trusted(self, cluster: Cluster) -> None:
        if cluster is self._cluster:
            self._read_log(cluster)
            self._run_deferred()

    def _read_log(self, cluster: Cluster) -> Pipeline:
        pipeline = Pipeline(self.loop)
        log = pipeline.run_once(script.LOG_TAG, self.tier.names.tag_log, "")

        def on_reply(_: Pipeline) -> None:
            self.tier.log_position = log.reply or self.tier.log_position

        pipeline.then(on_reply)
        cluster.submit(pipeline)
        return pipeline

    async def _replay_a_last_time(self) -> None:
        await asyncio.sleep(0)  # tasks that ended along with this one may still queue theirs
        if self.tier.ledger.queued:
            last = Cluster(self.tier.address, self.tier.timeout)
            try:
                with contextlib.suppress(RedisError, OSError):
                    await Primaries(self.tier, last, lambda: None).connect()
                    await replay(self.tier, last)
            finally:
                await last.close()

    def _go_away(self) -> None:
        self.is_away = True
        if not self.latest.is_sealed:
            self.latest.finish(False)

    def check_refusal(self, pipeline: Pipeline) -> None:
        if pipeline.refusal is None:
            return
        if "read only replica" in str(pipeline.refusal) or (
            isinstance(pipeline.refusal, ClusterDownError) and self._is_lone
        ):
            self.reconnect(str(pipeline.refusal))
        # A refused channel has been logged already.
        elif self.listener.is_subscribed or not isinstance(pipeline.refusal, NoPermissionError):
            self.tier.status.on_refusal(pipeline.refusal)

    def check_reply(self, reply: object) -> None:
        """As `check_refusal`, for a command that went alone."""
        if isinstance(reply, ResponseError):
            self.check_refusal(Pipeline(self.loop, refusal=reply))

    def _on_closed(self, task: "asyncio.Task[None]") -> None:
        self._go_away()
        if self._links.get(self.loop) is self:
            del self._links[self.loop]
        if not self._links.is_listening:
            self.tier.memory.clear()
        if not self._links and (lost := self.tier.ledger.snapshot()):
            self.tier.status.on_lost(lost)


class Links(dict[asyncio.AbstractEventLoop, Link]):
    """The links of one tier, made on first use."""

    def __init__(self, tier: RedisTier) -> None:
        self.tier = tier
        self.is_crowded = False  # the pipeline that left last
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
            self.tier.status.has_reported_loss = False
        return link

    def if_open(self, loop: asyncio.AbstractEventLoop) -> Link | None:
        """For clean-up that would expire anyway, which is no reason to open a link that has closed."""
        return None if loop.is_closed() else self.get(loop)

    def retire(self) -> None:
        for link in list(self.values()):
            link.close_soon()
        self.is_retired = True
