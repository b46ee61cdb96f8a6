"""Whether Redis answers, as a process's links have found, and what the log is told of it."""

import logging
import math
import re
from collections.abc import Collection
from time import monotonic

from redis.exceptions import AskError, AuthenticationError, RedisError, TryAgainError

from asyncguard._bounded import BoundedDict
from asyncguard._core.store import Change, Health
from asyncguard._redis.client.address import Address, Node
from asyncguard._redis.client.cluster import Unreachable

logger = logging.getLogger("asyncguard")

_WARN_EVERY = 300.0
_MOST_TOPICS = 100


class Status:
    address: Address  # set before the first link is made

    def __init__(self) -> None:
        self.has_answered = False
        self.is_away = False
        self.away_nodes: set[Node] = set()  # primaries of a cluster
        self.back_at = -math.inf  # when the last outage ended
        self.has_reported_loss = False
        self._outages = 0
        self._refused_credentials: str | None = None
        self._warned_at = BoundedDict[str, float](_MOST_TOPICS)

    def health(self, queued: int) -> Health:
        if self.is_away or self.away_nodes:
            return Health("away", self._outages, queued)
        return Health("up" if self.has_answered else "unused", self._outages, queued)

    def check_credentials(self) -> None:
        if self._refused_credentials is not None:
            raise AuthenticationError(
                f"Redis at {self.address} refuses the user name or password that the cache was given:"
                f" {self._refused_credentials}"
            )

    def on_signed_in(self) -> None:
        self._refused_credentials = None

    def on_up(self) -> None:
        self.has_answered = True
        if self.is_away:
            self.is_away, self.back_at = False, monotonic()
            logger.warning("Redis at %s is back", self.address)

    def on_away(self, error: Exception) -> None:
        is_users_mistake = isinstance(error, AuthenticationError) and not self.has_answered
        self._refused_credentials = without_password(error) if is_users_mistake else None
        if not self.is_away:
            self.is_away = True
            self._outages += not self.away_nodes
            logger.warning(
                "Redis at %s is away (%s). Calls go to their loaders, and invalidations are queued",
                self.address,
                without_password(error) + ("" if self.has_answered else self.address.hint(error)),
            )

    def on_node_up(self, node: Node) -> None:
        if node in self.away_nodes:
            self.away_nodes.discard(node)
            self.back_at = monotonic()
            logger.warning("The primary %s:%d of Redis at %s is back", *node, self.address)

    def on_node_away(self, node: Node, error: Exception) -> None:
        if node not in self.away_nodes:
            self._outages += not (self.is_away or self.away_nodes)
            self.away_nodes.add(node)
            logger.warning(
                "The primary %s:%d of Redis at %s is away (%s). Calls that need it go to their loaders,"
                " and its invalidations are queued",
                *node,
                self.address,
                without_password(error),
            )

    def on_cut(self, error: Exception) -> None:
        if isinstance(error, RedisError | OSError):
            logger.debug("Reconnecting to Redis at %s (%s)", self.address, without_password(error))
        else:
            logger.error(
                "Reconnecting to Redis at %s after an unexpected error", self.address, exc_info=error
            )

    def on_refusal(self, error: Exception) -> None:
        if not isinstance(error, AskError | TryAgainError | Unreachable):
            # Redis 6.2 begins with the script's line, which would make each line a topic of its own.
            reason = re.sub(r"^@user_script: \d+: -?", "", without_password(error))
            self.warn(reason[:20], f"Redis at {self.address} refuses a command ({reason}), which costs loads")

    def on_lost(self, changes: Collection[Change]) -> None:
        self.has_reported_loss = True
        logger.error(
            "Redis at %s has not received %d invalidation(s): %s", self.address, len(changes), listed(changes)
        )

    def warn(self, topic: str, message: str) -> None:
        """Unless it has lately on this topic."""
        if monotonic() > self._warned_at.get(topic, -math.inf) + _WARN_EVERY:
            self._warned_at.put(topic, monotonic())
            logger.warning("%s", message)


def listed(changes: Collection[Change]) -> str:
    return ", ".join(map(str, list(changes)[:20])) + (", ..." if len(changes) > 20 else "")


def without_password(error: Exception) -> str:
    # A server that does not know AUTH quotes its arguments.
    text = str(error).partition(", with args beginning with")[0]
    return " ".join(text.split()) or type(error).__name__
