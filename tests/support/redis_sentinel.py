"""A real primary and its replica, watched by three sentinels."""

from contextlib import suppress

import redis

from .redis_server import RedisServer
from .service import Service
from .waiting import PATIENCE, eventually_sync


class _Sentinel(RedisServer):
    _arguments = ("--sentinel",)


class SentinelSet(Service):
    """Every one of `servers` and `sentinels` is a `RedisServer`. `extra_config` is for `servers`."""

    name = "master"

    def __init__(self, *extra_config):
        super().__init__()
        self._extra_config = extra_config

    @property
    def url(self):
        addresses = ",".join(sentinel.address for sentinel in self.sentinels)
        return f"redis+sentinel://{addresses}/{self.name}/0"

    def start(self):
        run = self._cleanup.enter_context
        primary = run(RedisServer(*self._extra_config))
        replica = run(RedisServer(f"replicaof {primary.host} {primary.port}", *self._extra_config))
        self.servers = [primary, replica]
        # Sentinels that saw the replica unsynchronised would not look again for ten seconds.
        eventually_sync(replica.is_replicating, within=PATIENCE)
        config = (
            f"sentinel monitor {self.name} {primary.host} {primary.port} 2",
            f"sentinel known-replica {self.name} {replica.host} {replica.port}",
            f"sentinel down-after-milliseconds {self.name} 500",
            f"sentinel failover-timeout {self.name} 2000",
        )
        self.sentinels = [run(_Sentinel(*config)) for _ in range(3)]
        eventually_sync(self._sentinels_have_met, within=PATIENCE)

    def primary(self):
        """The server that all running sentinels name, once they agree."""
        return eventually_sync(self._agreed_primary, within=PATIENCE)

    def replica(self):
        primary = self.primary()
        return next(server for server in self.servers if server is not primary)

    def failover(self, *, kill=True):
        """Promote the replica, by killing the primary or else by command, and return it.

        After a command the former primary goes on taking writes for some seconds, as in production.
        """
        former, successor = self.primary(), self.replica()
        eventually_sync(successor.is_replicating, within=PATIENCE)
        if kill:
            former.kill()
        else:
            eventually_sync(self._order_failover, within=PATIENCE)
        eventually_sync(lambda: self._agreed_primary() is successor, within=PATIENCE)
        return successor

    @property
    def _clients(self):
        return [sentinel.client for sentinel in self.sentinels if sentinel.running]

    def _states(self):
        return [client.sentinel_master(self.name) for client in self._clients]

    def _sentinels_have_met(self):
        return all(state["num-other-sentinels"] == len(self.sentinels) - 1 for state in self._states())

    def _agreed_primary(self):
        ports = {state["port"] for state in self._states()}
        return next((server for server in self.servers if ports == {server.port}), None)

    def _order_failover(self):
        with suppress(redis.ResponseError):  # Refused until the sentinel has heard from the replica.
            return self._clients[0].execute_command("SENTINEL", "FAILOVER", self.name)
        return False
