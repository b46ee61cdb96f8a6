"""The process behind `Proxy`."""

import asyncio
import select
import selectors
from contextlib import suppress

from .ports import HOST

_CHUNK = 256 * 1024


def run_relay(port, upstream_port, control):
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(_PreciseSelector())) as runner:
        runner.run(_Relay(upstream_port).serve(port, control))


class _PreciseSelector(selectors.DefaultSelector):
    """epoll rounds a timeout up to a whole millisecond, and `select` does not."""

    def select(self, timeout=None):
        if timeout != 0:
            select.select([self.fileno()], [], [], timeout)
        return super().select(0)


class _Relay:
    def __init__(self, upstream_port):
        self._upstream_port = upstream_port
        self._delay = 0
        self._dropping = False
        self._clients = set()
        self._silenced = set()

    async def serve(self, port, control):
        def obey():
            name, *arguments = control.recv()
            getattr(self, name)(*arguments)
            loop.call_soon(control.send, None)  # After the sockets of a cut have closed.

        loop = asyncio.get_running_loop()
        server = await asyncio.start_server(self._connect, HOST, port, backlog=1024)
        loop.add_reader(control, obey)
        await server.serve_forever()

    def set_delay(self, seconds):
        self._delay = seconds

    def cut(self):
        for client in self._clients:
            client.transport.abort()

    def blackhole(self):
        self._dropping = True
        self._silenced |= self._clients

    def heal(self):
        self._dropping = False

    async def _connect(self, from_client, client):
        self._clients.add(client)
        if self._dropping:
            self._silenced.add(client)
        try:
            with suppress(OSError):
                from_server, server = await asyncio.open_connection(HOST, self._upstream_port)
                async with asyncio.TaskGroup() as tasks:
                    replies = tasks.create_task(self._return_replies(from_server, client))
                    async for chunk in _chunks(from_client):
                        self._write(server, chunk, client)
                    replies.cancel()
                server.close()
        finally:
            client.close()
            self._clients.discard(client)
            self._silenced.discard(client)

    async def _return_replies(self, from_server, client):
        loop, due = asyncio.get_running_loop(), 0
        async for chunk in _chunks(from_server):
            # Strictly later than the chunk before, which a shortened delay must not overtake.
            due = max(loop.time() + self._delay, due + 1e-6)
            loop.call_at(due, self._write, client, chunk, client)
        await asyncio.sleep(max(due - loop.time(), 0) + 1e-3)
        if client not in self._silenced:
            client.close()

    def _write(self, destination, chunk, client):
        if client not in self._silenced and not destination.is_closing():
            destination.write(chunk)


async def _chunks(reader):
    with suppress(OSError):
        while chunk := await reader.read(_CHUNK):
            yield chunk
