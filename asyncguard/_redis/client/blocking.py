"""Blocking connections, on which a thread reads for itself and spares the hop to an event loop.

They last as long as the `Connections` that vouch for their servers. A thread never waits to connect: the
first that finds none starts one in the background, and meanwhile takes the usual way.
"""

import contextlib
import socket
import threading
from typing import Any, NamedTuple

import redis.asyncio.connection as asynchronous
import redis.connection as blocking
from hiredis import Reader, pack_command

from asyncguard._redis.client.connections import Connections
from asyncguard._threads import call_soon, start_thread

_MOST_LINES = 8
_READ_SIZE = 1 << 16
_TWINS = {
    getattr(asynchronous, name): getattr(blocking, name)
    for name in ("Connection", "SSLConnection", "UnixDomainSocketConnection")
}


class _Line(NamedTuple):
    connection: Any
    socket: socket.socket
    reader: Reader


class BlockingReads:
    """To the one server of `connections`, which are a `Part`."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._idle: list[_Line] = []
        self._opened = 0
        self._opening = threading.Lock()

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().connection.disconnect()

    def mget(self, names: list[str]) -> list[Any] | None:
        """None if it takes the event loop: to connect, to follow a redirection, or to tell what is wrong."""
        if self._connections.failure is not None:
            return None
        try:
            line = self._idle.pop()
        except IndexError:
            self._open_another()
            return None
        command: tuple[Any, ...] = (b"MGET", *names)
        try:
            line.socket.sendall(pack_command(command))
            while (reply := line.reader.gets()) is False:
                if not (data := line.socket.recv(_READ_SIZE)):
                    raise ConnectionError("Connection closed by server.")
                line.reader.feed(data)
        except BaseException as error:  # Ctrl-C too: the reply must never reach the next caller
            line.connection.disconnect()
            self._opened -= 1
            if isinstance(error, TimeoutError):  # or the caller would wait a second time
                silence = TimeoutError(f"no answer for {self._connections.timeout:g} s")
                call_soon(self._connections.loop, self._connections.fail, silence)
            if not isinstance(error, Exception):
                raise
            return None
        self._put_back(line)
        return reply if type(reply) is list and len(reply) == len(names) else None

    def _put_back(self, line: _Line) -> None:
        self._idle.append(line)
        if self._connections.failure is not None:  # `close` may have run while we had it
            self.close()

    def _open_another(self) -> None:
        if "redis_connect_func" in self._connections.address.dialer.settings:
            return  # it is written for asynchronous connections, and none may go without it
        if self._opened < _MOST_LINES and self._opening.acquire(blocking=False):
            self._opened += 1  # one that fails counts too, so a server that refuses is left alone
            start_thread(self._open)

    def _open(self) -> None:
        dialer, connection = self._connections.address.dialer, None
        node, timeout = self._connections.owners[0], self._connections.timeout
        try:
            where = {} if "path" in dialer.settings else {"host": node[0], "port": node[1]}
            limits = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
            connection = _TWINS[dialer.connection_class](**dialer.settings | where | limits | {"protocol": 2})
            connection.send_command("INFO", "server")
            # Another server at the same address may lack our invalidations.
            run_id = self._connections.wires[node].info["run_id"]
            if len(run_id) == 40 and f"run_id:{run_id}".encode() in connection.read_response():
                self._put_back(_Line(connection, connection._sock, Reader()))
                connection = None
        except Exception:  # whatever the cause, the usual way remains
            pass
        finally:
            if connection is not None:
                connection.disconnect()
            self._opening.release()
