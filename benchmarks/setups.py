"""How a library is set up, and the check that its hits come from where the set-up says."""

import enum
import importlib
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from .results import OURS, Rate, Role, require


class Tier(enum.Enum):
    MEMORY = "a memory tier in front of Redis"
    REDIS = "Redis on every call"
    PROCESS = "one process, with no Redis"
    TRAFFIC = "whole workloads"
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
    checkout: Path | None = None

    @property
    def label(self):
        return f"{self.library} ({self.variant})" if self.variant else self.library

    @property
    def role(self):
        if self.library == OURS:
            return Role.OTHER_CHECKOUT if self.checkout else Role.OURS
        if self.is_limit:
            return Role.LIMIT
        return Role.PEER_AT_DEFAULTS if self.at_defaults else Role.PEER

    def new_rate(self, label=None):
        return Rate(label or self.label, self.role, f"{self.tier.value}: {self.description}")

    def module_in(self, package):
        """Imported only in the process that runs it, so that no peer shares a process with another."""
        if self.checkout:
            _import_ours_from(self.checkout)
        return importlib.import_module(f"{package}.{self.library.replace('-', '_')}")


def _import_ours_from(checkout):
    for name in [name for name in sys.modules if name.partition(".")[0] == OURS]:
        del sys.modules[name]  # The fork server has imported this checkout's.
    sys.path.insert(0, str(checkout))
    found = Path(importlib.import_module(OURS).__file__)
    sys.path.remove(str(checkout))
    require(found.parent.parent == checkout, f"imported {found}")


def with_other_checkout(setups, effort):
    """Each set-up of ours also runs on the code that `--against` names."""
    ours = [setup for setup in setups if setup.role is Role.OURS and effort.against]
    others = [replace(setup, variant=effort.against.name, checkout=effort.against) for setup in ours]
    return [*setups, *others]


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
