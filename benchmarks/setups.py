"""How a library is set up, and the check that its hits come from where the set-up says."""

import enum
import importlib
from dataclasses import dataclass, field

from .results import OURS, Rate, Role, require


class Tier(enum.Enum):
    MEMORY = "a memory tier in front of Redis"
    REDIS = "Redis on every call"
    PROCESS = "one process, with no Redis"
    GUARDED = "fault drills and the stampede"


@dataclass(frozen=True)
class Setup:
    library: str
    variant: str
    tier: Tier
    description: str
    options: dict = field(default_factory=dict)
    at_defaults: bool = False
    is_limit: bool = False

    @property
    def label(self):
        return f"{self.library} ({self.variant})" if self.variant else self.library

    @property
    def role(self):
        if self.library == OURS:
            return Role.OURS
        if self.is_limit:
            return Role.LIMIT
        return Role.PEER_AT_DEFAULTS if self.at_defaults else Role.PEER

    def new_rate(self, label=None):
        return Rate(label or self.label, self.role, f"{self.tier.value}: {self.description}")

    def module_in(self, package):
        """Imported only in the process that runs it, so that no peer shares a process with another."""
        return importlib.import_module(f"{package}.{self.library.replace('-', '_')}")


def select(setups, *tiers, peers=True):
    return [setup for setup in setups if setup.tier in tiers and (peers or setup.role is Role.OURS)]


def keys_read(redis):
    return sum(node.client.info("stats")["keyspace_hits"] for node in getattr(redis, "nodes", [redis]))


def check_tier(tier, *, hits, reads):
    """The margins allow for a rare merged read, and for a memory tier that confirms its copies."""
    if tier is Tier.REDIS:
        require(reads >= 0.98 * hits, "did not read Redis for every hit")
    elif tier is Tier.MEMORY:
        require(reads <= hits / 4, "read Redis for what should be memory hits")
