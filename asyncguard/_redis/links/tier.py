"""The Redis tier of one cache in one process: what its links share, and what they know of the servers."""

import os
import socket
import threading
from collections.abc import Callable, Collection, Sequence
from time import monotonic

from asyncguard._core.entry import pack_compressed, pack_entry
from asyncguard._core.lifetimes import MOST_SKEW, Clock, milliseconds
from asyncguard._core.memory.tier import Memory
from asyncguard._core.store import Change
from asyncguard._core.variants import Origin
from asyncguard._fleet import Responder
from asyncguard._options import CacheOptions
from asyncguard._redis import script
from asyncguard._redis.client.address import Address, Node
from asyncguard._redis.client.pipeline import Pipeline
from asyncguard._redis.held_tags import TagHolder
from asyncguard._redis.links.ledger import Ledger
from asyncguard._redis.links.messages import Channel
from asyncguard._redis.links.restarts import CLEAR
from asyncguard._redis.links.status import Status
from asyncguard._redis.lookups import Bitmap, KnownTags
from asyncguard._redis.names import Names

# A new primary may lack what other processes invalidated. They notice it within a heartbeat, and replay.
_SUCCESSOR_GRACE = 1.5


class RedisTier:
    # Set by `locate`, before the first link is made.
    address: Address
    names: Names
    channel: Channel
    tag_holder: TagHolder

    def __init__(
        self,
        address: Address | Callable[[], Address],
        options: CacheOptions,
        memory: Memory,
        clock: Clock,
        respondent: Responder,
        origin: Origin,
    ) -> None:
        self.origin = origin
        self.respondent = respondent
        self.is_located = False
        self.timeout = options.redis_timeout
        self.pack = pack_compressed if options.compress else pack_entry
        self.settle = options.settle
        # An invalidation's token ends this much before the entries loaded under it. If it ended just
        # after them, the next load would fall under it too.
        self.settle_lead = min(0.02, self.settle / 10)
        self.settle_ms = milliseconds(self.settle - self.settle_lead)
        self.clock = clock
        self.ledger = Ledger()
        self.filters: dict[str, Bitmap] = {}
        self.log_position = b""  # of the tag log, when a link last came up
        self.data_position = b""  # of the data log, when a lock was last asked for
        self.known_tags = KnownTags()
        self.status = Status()
        self.signature = f"@{socket.gethostname()}:{os.getpid()}"  # in its locks, for whoever is on call
        self.memory = memory
        self._last_reading = self._last_answered = 0.0
        self._servers: dict[Node, str | Node] = {}  # the run_id of each, if it tells it
        self._trusted_from: dict[Node, float] = {}
        self._given, self._namespace, self._locating = address, options.namespace, threading.Lock()
        if isinstance(address, Address):
            self.locate()

    def locate(self) -> None:
        """Ask for the address, if it was given as a function."""
        address = self._given if isinstance(self._given, Address) else self._given()
        with self._locating:
            if not self.is_located:
                self.address = self.status.address = address
                self.names = Names(self._namespace, address.db, address.kind == "cluster")
                self.channel = Channel(self.names, self.memory, self.clock)
                self.tag_holder = TagHolder(self.names)
                if address.kind == "cluster":
                    self.ledger.hold_slots(self.names.keys_of)
                self.is_located = True

    @property
    def has_unreported_changes(self) -> bool:
        return self.is_located and bool(self.ledger.queued) and not self.status.has_reported_loss

    def hand_over_to(self, successor: "RedisTier") -> bool:
        """Give it the ledger, if it is on the same Redis and namespace."""
        if not (self.is_located and successor.is_located):
            return False
        ours, theirs = (
            (tier.address.dialer, tier.names.channel, str(tier.address)) for tier in (self, successor)
        )
        if ours == theirs:
            successor.ledger, self.ledger = self.ledger, Ledger()
        return ours == theirs

    def on_delivered(self, changes: Sequence[Change]) -> None:
        """In whole or in part."""
        # We drop our copy; a read, on another link, gets v1 from Redis and keeps it; our change arrives.
        for change in changes:
            self.memory.invalidate(change.tag)

    def on_server(self, node: Node, info: dict[str, str]) -> None:
        """Replay what a server other than those that confirmed it may lack."""
        # Without INFO, a restart looks like any other new connection. ElastiCache Serverless gives the
        # run_id 0, whichever server answers.
        is_blind = len(info.get("run_id", "")) <= 1
        name = node if is_blind else info["run_id"]
        is_stranger = name not in list(self._servers.values())
        if self.status.has_answered and (is_stranger or is_blind):
            self.ledger.queue_again()
            if is_blind:
                self.ledger.queue(Change("filter", name) for name in self.filters)
            if is_stranger or self.status.is_away or node in self.status.away_nodes:
                self._trusted_from[node] = monotonic() + _SUCCESSOR_GRACE
        self._servers[node] = name

    def keep_only(self, nodes: Collection[Node]) -> None:
        """The others are primaries no longer. Should one become so again, it is a stranger."""
        for node in self._servers.copy().keys() - nodes:
            self._servers.pop(node, None)
        self.status.away_nodes.intersection_update(nodes)

    def distrusts_for(self, node: Node) -> float:
        """Seconds until it may be read."""
        return self._trusted_from.get(node, 0) - monotonic()

    def on_time(self, reading: float, asked: float) -> None:
        """Entries and their expiry go by Redis's clock. If that is set back, they would all last too long."""
        # A reading that overlaps the last may be the older one, of a loop that was blocked.
        if not asked < self._last_answered <= monotonic():
            if reading < self._last_reading - MOST_SKEW:
                self.ledger.queue([CLEAR])
            self._last_reading, self._last_answered = reading, monotonic()
        self.clock.observe(reading, asked, monotonic())

    def read_data_position(self, pipeline: Pipeline) -> None:
        """With each pipeline that asks for a lock, if the cache watches a database."""
        if script.DATA_POSITION not in pipeline.gathered:
            item = pipeline.gathered[script.DATA_POSITION] = pipeline.run(
                script.DATA_POSITION, (self.names.data_log,), ("",)
            )

            def on_reply(_: Pipeline) -> None:
                self.data_position = item.reply or self.data_position

            pipeline.then(on_reply)
