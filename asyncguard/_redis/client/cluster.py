"""Connections that fail by parts: a node that fails takes only its own commands with it.

Those get `Unreachable` for an answer, and the rest of their pipeline goes on. A lone server is a cluster of
one node and one slot.
"""

import asyncio
import contextvars
from collections.abc import Callable, Collection, Coroutine, Sequence
from functools import partial
from typing import Any

from redis.exceptions import ClusterDownError, RedisError, TryAgainError

from asyncguard._redis.client.address import Address, Node
from asyncguard._redis.client.blocking import BlockingReads
from asyncguard._redis.client.connections import MOST_REDIRECTS, Connections
from asyncguard._redis.client.pipeline import by_slot
from asyncguard._redis.client.wire import Command, Wire

_ANY_NODE = (b"PUBLISH", b"TIME")


class Unreachable(ConnectionError):
    """The command was not sent."""


class Unanswered(Unreachable):
    """The command was sent, and may have run."""


class Part(Connections):
    """One attempt to use one node."""

    wire: Wire  # once admitted

    def __init__(self, cluster: "Cluster", node: Node) -> None:
        super().__init__(cluster.address, cluster.timeout)
        self.owners = [node]
        self.is_trusted = False  # until then it takes only commands that are always safe
        self.blocking_reads = BlockingReads(self)
        self._cluster = cluster
        cluster.opened.add(self)

    def trust(self) -> None:
        self.is_trusted = True
        if len(self._cluster.owners) == 1:
            self._cluster.sole = self

    def send(self, commands: Sequence[Command]) -> None:
        self.wire.send(commands)
        if self._watchdog is None:
            self._watch()

    def fail(self, error: Exception) -> None:
        if self.failure is None:
            super().fail(error)
            self._cluster.on_lost(self, error)

    async def close(self) -> None:
        try:
            await super().close()
        finally:
            self.blocking_reads.close()
        self._cluster.opened.discard(self)

    def _on_error(self, command: Command, reply: Exception) -> None:
        if isinstance(reply, ClusterDownError) and "not served" not in str(reply):
            self.fail(reply)
        self._cluster._on_error(command, reply)


class Cluster(Connections):
    """It routes to the `parts` that its user has admitted, and fails when the last of them does."""

    def __init__(self, address: Address, timeout: float) -> None:
        super().__init__(address, timeout)
        self.parts: dict[Node, Part] = {}
        self.opened: set[Part] = set()
        self.sole: Part | None = None  # that of a lone server, once it is trusted
        self._sent_alone: Command | None = None
        self._held: Collection[int] = ()
        self._is_always_safe: Callable[[Command], bool] = lambda _: False
        self._on_redirected: Callable[[Node], None] = lambda _: None

    def supervise(
        self,
        *,
        held: Collection[int],
        is_always_safe: Callable[[Command], bool],
        on_redirected: Callable[[Node], None],
    ) -> None:
        """The slots in `held`, which may change, take only commands that are always safe."""
        self._held, self._is_always_safe, self._on_redirected = held, is_always_safe, on_redirected

    def admit(self, part: Part) -> None:
        part.wire = part.wires[part.owners[0]]
        self.parts[part.wire.node] = part

    def keep_running(self, work: Coroutine[Any, Any, None]) -> None:
        """Until these connections end. If the loop cancels it first, they stay open for the last releases."""
        task = self.loop.create_task(work, name="asyncguard redis", context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._on_stopped)

    @property
    def is_quiet(self) -> bool:
        """Whether it is a lone server that may be read, and has nothing under way."""
        return not ((part := self.sole) is None or self._unfinished or self._held or part.wire.unanswered)

    def send_alone(self, commands: Sequence[Command]) -> None:
        """While it is quiet, write at once, with no pipeline. A failure is the first one's reply."""
        part, self._sent_alone = self.sole, commands[0]
        assert part is not None
        part.wire.send(commands)  # as `Part.send`, which would cost a hit 2%
        if part._watchdog is None:
            part._watch()

    def takes_writes(self, slot: int) -> bool:
        return self.owners[slot] in self.parts

    def mget(self, names: list[str]) -> list[Any] | None:
        """As `BlockingReads.mget`, from any thread."""
        if (sole := self.sole) is not None:
            return None if self._held else sole.blocking_reads.mget(names)
        if len(self.owners) == 1:  # a lone server, which the loop has lost since this thread looked
            return None
        values: dict[str, Any] = {}
        for slot, some in by_slot(names, str):
            part = self.parts.get(self.owners[slot])
            if part is None or not part.is_trusted or slot in self._held:
                return None
            if (reply := part.blocking_reads.mget(some)) is None:
                return None
            values.update(zip(some, reply, strict=True))
        return [values[name] for name in names]

    def lose(self, node: Node, error: Exception) -> None:
        if node in self.parts:
            self.parts[node].fail(error)

    def on_lost(self, part: Part, error: Exception) -> None:
        if self.failure is not None or self.parts.get(node := part.owners[0]) is not part:
            return
        del self.parts[node]
        if not self.parts or not isinstance(error, RedisError | OSError):
            self.fail(error)
        else:
            self.loop.call_soon(self._refuse, list(part.wire.unanswered), Unanswered(str(error)))

    def fail(self, error: Exception) -> None:
        sole, self.sole = self.sole, None
        super().fail(error)
        for part in list(self.opened):
            part.fail(error)
        if sole and (command := self._sent_alone) and command in sole.wire.unanswered:
            command.on_reply(error)

    def hang_up(self) -> None:
        super().hang_up()
        for part in self.opened:
            part.hang_up()

    async def close(self) -> None:
        try:
            await super().close()
        finally:
            for part in list(self.opened):
                await part.close()

    def _on_stopped(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self.fail(error)

    def _write(self, commands: list[Command]) -> None:
        # Here and not when a pipeline opens: another thread may queue a change while it still grows.
        if self.sole is not None and not self._held:
            return self.sole.send(commands)
        queues: dict[Part, list[Command]] = {}
        refused = []
        for command in commands:
            part = self.parts.get(command.node or self.owners[command.slot])
            if part is None and command.args[0] in _ANY_NODE:
                part = next(iter(self.parts.values()), None)
            if part is None or not (
                (part.is_trusted and command.slot not in self._held) or self._is_always_safe(command)
            ):
                refused.append(command)
            else:
                queues.setdefault(part, []).extend(self._as_sent(command))
        for part, queue in queues.items():
            part.send(queue)
        if refused:
            # Not at once: an answer may start its pipeline's next stage, while this one is being written.
            self.loop.call_soon(self._refuse, refused, Unreachable("that part of the cluster is away"))

    def _has_unwritten(self) -> bool:
        if self.sole is not None:
            return self.sole.wire.has_unwritten
        return any(part.wire.has_unwritten for part in self.parts.values())

    def _refuse(self, commands: list[Command], error: Unreachable) -> None:
        try:
            for command in commands:
                if self.failure is not None:
                    return
                if command.args[0] in _ANY_NODE and command.redirects < MOST_REDIRECTS:
                    command.redirects += 1
                    self._enqueue([command])
                else:
                    command.on_reply(error)
        except Exception as unexpected:
            self.fail(unexpected)

    def _on_error(self, command: Command, reply: Exception) -> None:
        if not (isinstance(reply, TryAgainError) and command.args[0] == b"MGET" and len(command.args) > 2):
            return super()._on_error(command, reply)
        # A slot that is moving answers for several keys only if it has them all, but always for one.
        keys, replies = command.args[1:], {}

        def on_reply(at: int, one: Any) -> None:
            replies[at] = one
            if len(replies) == len(keys):
                lists = [replies[index] for index in range(len(keys))]
                errors = [each for each in lists if type(each) is not list]
                command.on_reply(errors[0] if errors else [value for each in lists for value in each])

        self._enqueue(
            [Command((b"MGET", key), partial(on_reply, at), command.slot) for at, key in enumerate(keys)]
        )

    def _on_redirection(self, node: Node, is_owner: bool) -> None:
        self._on_redirected(node)
