"""One real Redis server, and the ways to break it."""

import os
import shutil
import signal
import tempfile
from collections import Counter
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from .ports import HOST, reserved_port
from .programs import Program
from .service import Service

# Sentinel closes a server's connections whenever it changes its role.
_ONCE_MORE = Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,))


class RedisServer(Service):
    """`extra_config` is lines of redis.conf, such as `"maxmemory-policy allkeys-lru"`."""

    host = HOST
    _arguments = ()
    _second_port_offset = None

    def __init__(self, *extra_config):
        super().__init__()
        self._binary = _find_binary()
        self._extra_config = extra_config
        self._program = None
        self._own_commands = Counter()
        self.directory = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="redis-")))
        self.port = self._cleanup.enter_context(reserved_port(also_at_offset=self._second_port_offset))
        self.client = redis.Redis(**self.client_options(), protocol=2, socket_timeout=10, retry=_ONCE_MORE)
        self._cleanup.callback(self.kill)

    @property
    def address(self):
        return f"{self.host}:{self.port}"

    @property
    def url(self):
        return f"redis://{self.address}/0"

    @property
    def running(self):
        return self._program is not None and self._program.running

    def client_options(self):
        return {"host": self.host, "port": self.port}

    def start(self):
        """Start it unless it is running, on the same port as before, with the snapshot if there is one."""
        if self.running:
            return
        self.kill()  # One that exited by itself has left its watchdog.
        config, log = self.directory / "redis.conf", self.directory / "redis.log"
        if not config.exists():  # Sentinels keep their state, and their servers' roles, in this file.
            config.write_text("\n".join([*self._config(), *self._extra_config, ""]))
        with log.open("w") as output:
            command = [self._binary, config, *self._arguments]
            self._program = Program(command, cwd=self.directory, stdout=output, stderr=output)
        try:
            self._program.wait_until(self._answers)
        except Exception as error:
            error.add_note(log.read_text())
            raise
        self._own_commands.clear()

    def kill(self):
        if self._program is not None:
            self._program.kill()
        self.client.connection_pool.disconnect()

    def restart(self):
        self.kill()
        self.start()

    def save(self):
        """Take the snapshot that later starts will load."""
        self.client.save()

    def freeze(self):
        """Keep connections open, and accept new ones, but answer nothing."""
        self._program.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._program.send_signal(signal.SIGCONT)

    def fill(self):
        """Refuse every write that needs memory, and keep the data."""
        self.client.config_set("maxmemory-policy", "noeviction")
        self.client.config_set("maxmemory", 1)

    def unfill(self):
        self.client.config_set("maxmemory", 0)

    def make_read_only(self):
        """Become the replica of a primary that never answers, and so keep the data."""
        self.client.replicaof(self.host, self._silent_port)

    def make_writable(self):
        self.client.replicaof("NO", "ONE")

    def stop_replicating(self, primary):
        """Miss what the primary writes from now on, and remain its replica."""
        self.client.config_set("masterauth", "refused")
        primary.client.client_kill_filter(_type="slave")

    def is_primary(self):
        return self._info("replication")["role"] == "master"

    def is_replicating(self):
        return self._info("replication").get("master_link_status") == "up"

    def cut_connections(self):
        """Close every connection but the one that `client` uses, subscribers included."""
        for kind in ("normal", "pubsub"):
            self.client.client_kill_filter(_type=kind, skipme=True)

    def commands(self):
        """Count calls by lower-case name, in scripts too, and EVALSHA as "eval". Looking is not counted."""
        counts, own = Counter(), self._own_commands.copy()
        for name, stats in self._info("commandstats").items():
            # Only Redis 7 and later tell subcommands apart, as in "config|set".
            counts[name.removeprefix("cmdstat_").partition("|")[0].replace("evalsha", "eval")] += stats[
                "calls"
            ]
        return counts - own

    def reset_commands(self):
        self.client.config_resetstat()
        self._own_commands = Counter(config=1)

    def flush(self):
        """Forget all keys and command counts."""
        self.client.flushall()
        self.reset_commands()

    @cached_property
    def _silent_port(self):
        return self._cleanup.enter_context(reserved_port())

    def _info(self, section):
        info = self.client.info(section)
        self._own_commands["info"] += 1
        return info

    def _config(self):
        return [f"bind {self.host}", f"port {self.port}", 'save ""', "repl-diskless-sync-delay 0"]

    def _answers(self):
        with suppress(redis.ConnectionError):
            return self.client.ping()
        return False


def _find_binary():
    name = os.environ.get("REDIS_SERVER") or "redis-server"
    if path := shutil.which(name):
        return os.path.abspath(path)
    raise RuntimeError(
        f"{name} was not found. Run scripts/test, which installs Redis, "
        "or set REDIS_SERVER to a Redis or Valkey server binary."
    )
