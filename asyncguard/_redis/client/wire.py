"""One held connection, on which commands are pipelined and answered in order."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from hiredis import Reader, pack_command  # redis-py's own parser and packer, without its loops around them
from msgspec import Struct
from redis.asyncio.connection import DefaultParser
from redis.credentials import StreamingCredentialProvider
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import NoPermissionError, NoScriptError

from asyncguard._redis.client import sockets
from asyncguard._redis.client.address import Dialer, Node
from asyncguard._redis.client.credentials import Credentials

# A server is silent while a large command is still on its way to it.
_SLOWEST_UPLOAD = 4e6
_READ_SIZE = 1 << 18
_MOST_KEPT = 4 << 20  # of the parser's buffer, which it would otherwise free and grow for each large value


class Command(Struct, eq=False):
    args: tuple[Any, ...]
    on_reply: Callable[[Any], None]  # an error reply arrives as its exception
    slot: int = 0
    wants_run_id: bool = False  # as a last argument, of the server that it really goes to
    sha: bytes | None = None  # of the script that it sends, if that may go by EVALSHA
    node: Node | None = None  # overrides the slot's owner
    redirects: int = 0
    size: int = 0

    __repr__ = object.__repr__  # error trackers must not see a password or a value


class Wire(asyncio.BufferedProtocol):
    """redis-py connects, secures and signs in. Then this takes over its transport, so that a reply is
    handled in the turn of the event loop in which it arrives.

    `on_error` gets each command that is answered with an error, and `fail` whatever ends the connection.
    """

    _transport: asyncio.Transport  # once connected

    def __init__(
        self,
        dialer: Dialer,
        node: Node,
        on_error: Callable[[Command, Exception], None],
        fail: Callable[[Exception], None],
    ) -> None:
        wire = self

        class Parser(DefaultParser):  # type: ignore[misc, valid-type]
            """Each step of signing in is a sign of life."""

            def on_connect(self, connection: Any) -> None:
                super().on_connect(connection)
                wire._silence = 0.0

            async def read_from_socket(self) -> Any:
                more = await super().read_from_socket()
                wire._silence = 0.0
                return more

        self.node = node
        self.info: dict[str, str] = {}
        self.unanswered: deque[Command] = deque()
        self._scripts: set[bytes] = set()  # that it has sent
        self._silence = 0.0
        self._is_connecting = True
        self._is_closed = False
        self._on_message: Callable[[bytes], None] | None = None
        self._on_error = on_error
        self._fail = fail
        self._reader = Reader(replyError=DefaultParser.parse_error)
        self._reader.setmaxbuf(_MOST_KEPT)
        self._buffer = memoryview(bytearray(_READ_SIZE))
        self._channel: bytes | None = None  # that it is subscribed to
        self._renewing: asyncio.Task[None] | None = None
        self._connection = dialer.connection(node, parser_class=Parser, socket_connect_timeout=None)
        self._provider = self._connection.credential_provider
        if self._provider is not None:
            self._connection.credential_provider = self._credentials = Credentials(
                self._provider, self._allow
            )

    @property
    def run_id(self) -> str:
        return self.info.get("run_id", "")[:40].ljust(40, "-")

    @property
    def is_waiting(self) -> bool:
        """Whether the server owes it anything."""
        return self._is_connecting or bool(self.unanswered)

    @property
    def has_unwritten(self) -> bool:
        return self._transport.get_write_buffer_size() > 0

    def count_silence(self, seconds: float) -> float:
        """Gives the silence before these seconds, less the time that its oldest command takes to send."""
        upload = self.unanswered[0].size / _SLOWEST_UPLOAD if self.unanswered else 0
        before = self._silence
        self._silence += seconds
        return before - upload

    def listen(self, on_message: Callable[[bytes], None]) -> None:
        """Call it before subscribing."""
        self._on_message = on_message

    def stop_reading(self) -> None:
        """Its commands have been given up, so a late reply must reach none of them."""
        self._is_closed = True

    async def connect(self) -> None:
        try:
            await sockets.connect(self._connection, self._allow)
            self._transport = sockets.take_over(self._connection, self)
        finally:
            self._is_connecting = False
        if isinstance(self._provider, StreamingCredentialProvider):
            self._renewing = asyncio.create_task(self._keep_signed_in(), name="asyncguard credentials")

    def send(self, commands: Sequence[Command]) -> None:
        if not self.unanswered:
            self._silence = 0.0
        pieces = []
        for command in commands:
            args: Any = (*command.args, self.run_id) if command.wants_run_id else command.args
            if command.sha in self._scripts:
                args = (b"EVALSHA", command.sha, *args[2:])
            elif command.sha is not None:
                self._scripts.add(command.sha)
            packed = pack_command(args)
            command.size = len(packed)
            pieces.append(packed)
        self.unanswered += commands
        if not self._transport.is_closing():  # or else `connection_lost` is on its way
            self._transport.write(b"".join(pieces))

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._silence = 0.0  # part of a large reply is a sign of life too
        reader = self._reader
        try:
            reader.feed(self._buffer, 0, nbytes)  # type: ignore[arg-type]  # it takes any buffer
            while not self._is_closed and (reply := reader.gets()) is not False:
                if isinstance(reply, Exception):
                    if isinstance(reply, RedisConnectionError):  # such as LOADING
                        raise reply
                    self._on_refusal(self.unanswered.popleft(), reply)
                    continue
                if self._on_message is not None and type(reply) is list and reply:
                    if reply[0] == b"message":
                        self._on_message(reply[2])
                        continue
                    if reply[0] == b"subscribe":
                        self._channel = reply[1]
                self.unanswered.popleft().on_reply(reply)
        except Exception as error:
            self._fail(error)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._is_closed:
            self._fail(exc or ConnectionError("Connection closed by server."))

    async def disconnect(self) -> None:
        if self._renewing is not None:
            self._renewing.cancel()
        await sockets.disconnect(self._connection)

    def hang_up(self) -> None:
        sockets.hang_up(self._connection)

    def _on_refusal(self, command: Command, error: Exception) -> None:
        if command.sha is not None and isinstance(error, NoScriptError | NoPermissionError):
            self._scripts.discard(command.sha)
            command.sha = None
            self.send([command])
        else:
            self._on_error(command, error)

    async def _keep_signed_in(self) -> None:
        async for credentials in self._credentials.renewals():
            steps: list[tuple[Any, ...]] = [("AUTH", *credentials)]
            if self._channel is not None:
                # A subscriber may not send AUTH. Redis runs one write's commands with no message between.
                steps = [("UNSUBSCRIBE", self._channel), *steps, ("SUBSCRIBE", self._channel)]
            self.send([Command(step, self._fail_if_refused) for step in steps])

    def _fail_if_refused(self, reply: Any) -> None:
        if isinstance(reply, Exception):
            self._fail(reply)

    def _allow(self, seconds: float = 0.0) -> None:
        """Count silence afresh, and only after `seconds`."""
        self._silence = -seconds
