"""A proxy that reads the commands and replies of one of our servers, to behave as a hosted service does."""

import asyncio
import threading
from contextlib import closing, suppress

from hiredis import Reader, ReplyError, pack_command
from redis.crc import key_slot

from .ports import HOST
from .service import Service
from .waiting import PATIENCE


class Imitation(Service):
    """Runs in a thread. Override `answer`. As it is, it changes nothing."""

    def __init__(self, server):
        super().__init__()
        self._upstream_port = server.port

    @property
    def url(self):
        return f"redis://{HOST}:{self.port}/0"

    async def answer(self, command, ask):
        """The reply to a command, which is a list of bytes. `ask` sends one to the real server."""
        return await ask(command)

    def start(self):
        is_listening = threading.Event()
        thread = threading.Thread(target=asyncio.run, args=(self._serve(is_listening),), daemon=True)
        thread.start()
        assert is_listening.wait(PATIENCE)
        self._cleanup.callback(thread.join, PATIENCE)
        self._cleanup.callback(self._loop.call_soon_threadsafe, self._stop.set)

    async def _serve(self, is_listening):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._connect, HOST, 0)
        self.port = server.sockets[0].getsockname()[1]
        is_listening.set()
        await self._stop.wait()
        server.close()
        await asyncio.sleep(0.01)  # A connection that was just accepted reaches its task, which closes it.

    async def _connect(self, from_client, client):
        with closing(client), suppress(asyncio.CancelledError):
            from_server, server = await asyncio.open_connection(HOST, self._upstream_port)
            with closing(server):
                await self._relay(from_client, client, from_server, server)

    async def _relay(self, from_client, client, from_server, server):
        replies = asyncio.Queue()

        async def listen():
            async for reply in _parsed(from_server):
                if type(reply) is list and reply[:1] == [b"message"]:
                    client.write(_packed(reply))
                else:
                    replies.put_nowait(reply)
            client.close()

        async def ask(command):
            server.write(pack_command(tuple(command)))
            return await replies.get()

        listening = asyncio.create_task(listen())
        try:
            async for command in _parsed(from_client):
                reply = await self.answer(command, ask)
                if not client.is_closing():
                    client.write(_packed(reply))
        finally:
            listening.cancel()


class Enterprise(Imitation):
    """Redis Enterprise, Redis Cloud and Azure Managed Redis: a script's keys must be in one slot."""

    is_sharded = True
    refused = 0
    slot = staticmethod(key_slot)

    async def answer(self, command, ask):
        if self.is_sharded and len(set(map(self.slot, keys_of_script(command)))) > 1:
            self.refused += 1
            return ReplyError("CROSSSLOT Keys in request don't hash to the same slot (command='EVAL')")
        return await ask(command)


class Dragonfly(Imitation):
    """A script gets a score as a number."""

    _PRELUDE = b"""local function scored(call) return function(name, ...)
        local reply = call(name, ...)
        return name == 'ZSCORE' and type(reply) == 'string' and tonumber(reply) or reply
    end end
    local redis = {call = scored(redis.call), pcall = scored(redis.pcall)}
    """

    async def answer(self, command, ask):
        if command[0] == b"EVAL":
            command[1] = self._PRELUDE + command[1]
        return await ask(command)


class Envoy(Imitation):
    """MGET has an error in the place of each key that contains `unreachable`."""

    unreachable = None

    async def answer(self, command, ask):
        reply = await ask(command)
        if command[0] != b"MGET" or (part := self.unreachable) is None:
            return reply
        failure = ReplyError("upstream failure")
        return [failure if part in key else value for key, value in zip(command[1:], reply, strict=True)]


def keys_of_script(command):
    return command[3 : 3 + int(command[2])] if command[0] in (b"EVAL", b"EVALSHA") else []


async def _parsed(stream):
    reader = Reader()
    with suppress(OSError):
        while chunk := await stream.read(1 << 18):
            reader.feed(chunk)
            while (item := reader.gets()) is not False:
                yield item


def _packed(reply):
    match reply:
        case None:
            return b"$-1\r\n"
        case int():
            return b":%d\r\n" % reply
        case bytes():
            return b"$%d\r\n%b\r\n" % (len(reply), reply)
        case list():
            return b"*%d\r\n%b" % (len(reply), b"".join(map(_packed, reply)))
    return b"-%b\r\n" % str(reply).encode()
