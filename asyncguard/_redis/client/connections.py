"""The connections of one attempt to use Redis. Any failure ends them all."""

import asyncio
import contextlib
import contextvars
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from redis.exceptions import AskError, MovedError, ResponseError, TryAgainError

from asyncguard._redis.client.address import Address, Dialer, Node
from asyncguard._redis.client.pipeline import Pipeline
from asyncguard._redis.client.wire import Command, Wire

SLOTS = 16384
MOST_REDIRECTS = 8
_REDIRECTS = (AskError, TryAgainError)  # MovedError is an AskError
USE_CLUSTER = "the server is part of a cluster: use redis+cluster://"
_TICKS = 5


class Connections:
    def __init__(self, address: Address, timeout: float) -> None:
        self.loop = asyncio.get_running_loop()
        self.address = address
        self.failure: Exception | None = None
        self.wires: dict[Node, Wire] = {}
        self.owners: list[Node] = []  # of each slot; a lone server has the one slot 0
        self.primaries: set[Node] = set()
        self.timeout = timeout
        self._is_cluster = address.kind == "cluster"
        self._all_wires: list[Wire] = []
        self._tasks: set[asyncio.Task[Any]] = set()
        self._unstarted: list[Pipeline] = []
        self._unfinished: set[Pipeline] = set()
        self._outbox: list[Command] = []
        self._is_sending = False  # `_send` is scheduled, or waits for a connection
        self._context = contextvars.Context()
        self._ended: asyncio.Future[None] = self.loop.create_future()
        self._watchdog: asyncio.TimerHandle | None = None

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    def route_to(self, owners: list[Node]) -> None:
        self.owners, self.primaries = owners, set(owners)

    def submit(self, pipeline: Pipeline, awaits_flush: bool = False) -> None:
        """Send the pipeline in the next turn of the loop, or at `flush`. Until then it may grow."""
        if self.failure is not None:
            pipeline.finish(False)
            return
        self._unstarted.append(pipeline)
        pipeline.unfinished = self._unfinished
        self._unfinished.add(pipeline)
        if not awaits_flush:
            self._wake_sender()

    def flush(self) -> None:
        """Send now what was submitted for this, unless other commands are waiting for the next turn."""
        if not self._is_sending and self._unstarted:
            self._is_sending = True
            self._send()

    async def execute(self, pipeline: Pipeline) -> None:
        self.submit(pipeline)
        await pipeline.wait()
        if error := self.failure or pipeline.refusal:
            raise error

    async def drain(self) -> None:
        for pipeline in list(self._unfinished):
            await pipeline.wait()

    async def dial(self, node: Node, dialer: Dialer | None = None) -> Wire:
        """Open a connection that no pipeline uses."""
        wire = Wire(dialer or self.address.dialer, node, self._on_error, self.fail)
        self._all_wires.append(wire)
        self._watch()
        connecting = self._spawn(wire.connect, is_vital=False)
        await self.unless_failed(connecting)
        if error := connecting.result():
            raise error
        return wire

    async def wire_to(self, node: Node) -> Wire:
        if node not in self.wires:
            wire = await self.dial(node)
            try:
                info = await self.ask(wire, "INFO", "server")
            except ResponseError as error:
                if str(error).startswith("BUSY"):
                    raise
                info = None
            # An ACL may forbid it, and a proxy may answer with a list, for all the servers behind it.
            lines = info.decode(errors="replace").splitlines() if isinstance(info, bytes) else []
            wire.info = dict(line.split(":", 1) for line in lines if ":" in line)
            self.wires[node] = wire
        return self.wires[node]

    async def ask(self, wire: Wire, *args: Any) -> Any:
        answered: asyncio.Future[Any] = self.loop.create_future()
        command = Command(args, answered.set_result)
        command.redirects = MOST_REDIRECTS  # no other server will do
        wire.send([command])
        self._watch()
        await self.unless_failed(answered)
        if isinstance(reply := answered.result(), Exception):
            raise reply
        return reply

    async def ping(self, wire: Wire) -> None:
        with contextlib.suppress(ResponseError):  # a refusal is a sign of life too
            await self.ask(wire, "PING")

    async def pause(self, duration: float) -> None:
        """Sleep, but raise as soon as a connection fails."""
        await asyncio.wait([self._ended], timeout=duration)
        if self.failure is not None:
            raise self.failure

    def fail(self, error: Exception) -> None:
        if self.failure is not None:
            return
        self.failure = error
        self._ended.set_result(None)
        if self._watchdog is not None:
            self._watchdog.cancel()
        for wire in self._all_wires:
            wire.stop_reading()
        for task in self._tasks:
            task.cancel()
        for pipeline in list(self._unfinished):
            pipeline.finish(False)

    def hang_up(self) -> None:
        """Its loop is closed."""
        for wire in self._all_wires:
            wire.hang_up()
        for pipeline in list(self._unfinished):
            pipeline.abandon()

    async def close(self) -> None:
        if self.loop.is_closed():  # the garbage collector is ending the link's task
            return
        self.fail(ConnectionError("the connection was closed"))
        try:
            if self._tasks:
                await asyncio.wait(self._tasks)
        finally:
            for wire in self._all_wires:
                await wire.disconnect()

    def node(self, host: bytes | str, port: int | bytes, asked: Node) -> Node:
        """A node as a server names it. An empty host is that of the server that was asked."""
        node = ((host.decode() if isinstance(host, bytes) else host) or asked[0], int(port))
        return self.address.remap(node) if self.address.remap else node

    async def unless_failed(self, future: "asyncio.Future[Any]") -> None:
        await asyncio.wait([future, self._ended], return_when=asyncio.FIRST_COMPLETED)
        if self.failure is not None:
            raise self.failure

    def _spawn(
        self, work: Callable[[], Awaitable[None]], is_vital: bool = True
    ) -> "asyncio.Task[Exception | None]":
        async def run() -> Exception | None:
            """Error trackers report every task that ends in an exception, and an outage has many."""
            try:
                await work()
            except Exception as error:
                return error
            return None

        task = self.loop.create_task(run(), name="asyncguard redis", context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(partial(self._on_task_done, is_vital))
        return task

    def _on_task_done(self, is_vital: bool, task: "asyncio.Task[Exception | None]") -> None:
        self._tasks.discard(task)
        if task.cancelled():
            self.fail(ConnectionError("the event loop is closing"))
        elif (error := task.result()) and is_vital:
            self.fail(error)

    def _enqueue(self, commands: list[Command]) -> None:
        self._outbox += commands
        self._wake_sender()

    def _wake_sender(self) -> None:
        if not self._is_sending:
            self._is_sending = True
            self.loop.call_soon(self._send, context=self._context)

    def _send(self) -> None:
        if self.failure is not None:
            return
        try:
            started = []
            while self._unstarted:
                started.append(pipeline := self._unstarted.pop(0))
                self._outbox += pipeline.start(self._enqueue, self._is_cluster, self.address.sharding)
            if (missing := self._write(self._outbox)) is not None:
                self._spawn(partial(self._send_once_connected, missing))
                return
            self._outbox, self._is_sending = [], False
            if not self._has_unwritten():
                for pipeline in started:
                    pipeline.on_written()
        except Exception as error:
            self.fail(error)

    def _has_unwritten(self) -> bool:
        return self.wires[self.owners[0]].has_unwritten

    async def _send_once_connected(self, node: Node) -> None:
        await self.wire_to(node)
        self._send()

    def _write(self, commands: list[Command]) -> Node | None:
        """Write them all, or else give a node to which there is no connection yet."""
        queues: dict[Node, list[Command]] = {}
        for command in commands:
            queues.setdefault(command.node or self.owners[command.slot], []).extend(self._as_sent(command))
        for node in queues:
            if node not in self.wires:
                return node
        for node, queue in queues.items():
            self.wires[node].send(queue)
        self._watch()
        return None

    def _as_sent(self, command: Command) -> tuple[Command, ...]:
        return (command,) if command.node is None else (Command((b"ASKING",), _ignore), command)

    def _on_error(self, command: Command, reply: Exception) -> None:
        if not isinstance(reply, _REDIRECTS) or command.redirects == MOST_REDIRECTS:
            command.on_reply(reply)
            return
        command.redirects += 1
        command.node = command.sha = None
        if isinstance(reply, TryAgainError):
            # The keys of one script are on both sides of a slot that is moving.
            self.loop.call_later(0.002 * command.redirects, self._enqueue, [command])
            return
        if not self._is_cluster:
            raise ConnectionError(USE_CLUSTER)
        target = self.node(reply.host, reply.port, self.owners[command.slot])
        self._on_redirection(target, isinstance(reply, MovedError))
        if isinstance(reply, MovedError):
            self.owners[command.slot] = target
        else:
            command.node = target
        self._enqueue([command])

    def _on_redirection(self, node: Node, is_owner: bool) -> None:
        """A redirection has named this node."""
        if is_owner and node not in self.primaries:
            raise ConnectionError("the cluster has a new primary")

    def _watch(self) -> None:
        if self._watchdog is None and self.failure is None:
            step = self.timeout / _TICKS
            self._watchdog = self.loop.call_later(
                step, self._check_silence, self.loop.time() + step, context=self._context
            )

    def _check_silence(self, due: float) -> None:
        """Count silence in ticks. A late tick means that the loop was busy, not Redis: it counts little."""
        self._watchdog = None
        step = self.timeout / _TICKS
        elapsed = step if self.loop.time() - due < step else step / 4
        for wire in self._all_wires:
            if wire.is_waiting:
                if wire.count_silence(elapsed) >= self.timeout - step / 2:
                    self.fail(TimeoutError(f"no answer for {self.timeout:g} s"))
                self._watch()


def _ignore(reply: Any) -> None:
    pass
