"""Makes a server that has restarted from disk start cold.

Its snapshot may lack any invalidation, and the process that sent that one may be gone. So each primary has
a marker, which names the server that it was written on, and when. Processes keep it recent. A marker that
another server's name is in has come by replication if it was written after this server started, and
otherwise from disk.
"""

from time import monotonic

from redis.exceptions import ResponseError

from asyncguard._core.store import Change
from asyncguard._core.tags import EVERYTHING
from asyncguard._redis import script
from asyncguard._redis.client.connections import Connections
from asyncguard._redis.client.wire import Wire
from asyncguard._redis.links.ledger import Ledger

CLEAR = Change("tag", EVERYTHING, settle=0)
_RENEW_EVERY = 10.0


class Marker:
    """For one connection, made as soon as that has its INFO. Without INFO, it does nothing."""

    def __init__(self, connections: Connections, wire: Wire, key: str, ledger: Ledger) -> None:
        self._connections, self._wire, self._key, self._ledger = connections, wire, key, ledger
        self._run_id = wire.info.get("run_id", "")
        self._seen_at = self._due_at = monotonic()
        try:
            self._time_then = int(wire.info["server_time_usec"]) // 1_000_000
            self._started = self._time_then - int(wire.info["uptime_in_seconds"])
        except (KeyError, ValueError):
            self._run_id = ""
        self._is_known = len(self._run_id) > 1  # ElastiCache Serverless gives 0, whichever server answers

    async def check(self) -> None:
        """Before anything is read. If the data has come from disk, queues a `CLEAR`."""
        if self._is_known and type(marker := await self._ask(b"GET", self._key)) is bytes:
            run_id, _, written_at = marker.decode(errors="replace").partition(" ")
            if run_id != self._run_id and not (written_at.isdecimal() and int(written_at) > self._started):
                self._ledger.queue([CLEAR])

    async def renew_if_due(self) -> None:
        """Not before the `CLEAR` has arrived: should this process die first, the next must send it."""
        if self._is_known and (now := monotonic()) >= self._due_at and CLEAR not in self._ledger.queued:
            self._due_at = now + _RENEW_EVERY
            marker = f"{self._run_id} {self._time_then + int(now - self._seen_at)}"
            if await self._ask(b"SET", self._key, marker) is None:  # it is full
                await self._ask(b"EVAL", script.REPLACE.source, 1, self._key, marker)

    async def _ask(self, *command: object) -> object:
        try:
            return await self._connections.ask(self._wire, *command)
        except ResponseError:
            return None
