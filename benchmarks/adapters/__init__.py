"""One module for each function cache, and the set-ups in which they run."""

import enum
import importlib
import logging
from dataclasses import dataclass, field

from benchmarks.results import OURS, Role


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

    @property
    def label(self):
        return f"{self.library} ({self.variant})" if self.variant else self.library

    @property
    def role(self):
        if self.library == OURS:
            return Role.OURS
        return Role.PEER_AT_DEFAULTS if self.at_defaults else Role.PEER

    async def open(self, url):
        """Import the library only now, so that it shares its process with no other peer."""
        logging.disable()  # Some log every failed call, and a terminal's speed is not theirs.
        module = importlib.import_module(f"{__name__}.{self.library.replace('-', '_')}")
        adapter = module.Adapter()
        await adapter.open(url, self.tier, **self.options)
        return adapter


_TUNED = {"tuned": True}

SETUPS = (
    Setup(OURS, "", Tier.MEMORY, "`Cache(url)`"),
    Setup("cashews", "defaults", Tier.MEMORY, "`client_side=True`; shares its object", at_defaults=True),
    Setup("cashews", "tuned", Tier.MEMORY, "the same with `protected=False`", _TUNED),
    Setup("cachekit", "defaults", Tier.MEMORY, "`@cache` on its Redis back end", at_defaults=True),
    Setup("cachekit", "tuned", Tier.MEMORY, "`@cache.minimal` with its orjson serializer", _TUNED),
    Setup(OURS, "", Tier.REDIS, "`Cache(url, memory_bytes=0)`"),
    Setup("aiocache", "defaults", Tier.REDIS, "`@cached`, with JSON", at_defaults=True),
    Setup("aiocache", "pickle", Tier.REDIS, "no timeouts; pickle", _TUNED),
    Setup("aiocache", "msgpack", Tier.REDIS, "no timeouts; MessagePack", {**_TUNED, "msgpack": True}),
    Setup("cashews", "defaults", Tier.REDIS, "`@cache`", at_defaults=True),
    Setup("cashews", "tuned", Tier.REDIS, "`protected=False`; no timeouts; 100 connections", _TUNED),
    Setup("cachekit", "tuned", Tier.REDIS, "`@cache.minimal`, orjson, `l1_enabled=False`", _TUNED),
    Setup("dogpile-breaker", "tuned", Tier.REDIS, "pickle; no timeouts; 100 connections"),
    Setup(OURS, "", Tier.PROCESS, "`Cache()`"),
    Setup("aiocache", "shared", Tier.PROCESS, "`Cache.MEMORY`, no timeout; shares its object"),
    Setup("aiocache", "pickle", Tier.PROCESS, "the same with pickle", _TUNED),
    Setup("cashews", "tuned", Tier.PROCESS, "`mem://`, `protected=False`; shares its object", _TUNED),
    Setup("cachekit", "local", Tier.PROCESS, "`@cache.local`; shares its object"),
    Setup(OURS, "", Tier.GUARDED, "`Cache(url)`"),
    Setup("cashews", "", Tier.GUARDED, "`lock=True`"),
    Setup("aiocache", "", Tier.GUARDED, "`@cached_stampede` with pickle, a 5 s lease and a 0.5 s timeout"),
    Setup("cachekit", "", Tier.GUARDED, "`@cache.production` with the `auto` serializer and 0.5 s timeouts"),
    Setup("dogpile-breaker", "", Tier.GUARDED, "its breaker, pickle, a 5 s lock and 0.5 s timeouts"),
)


def setups(*tiers, peers=True):
    return [setup for setup in SETUPS if setup.tier in tiers and (peers or setup.library == OURS)]
