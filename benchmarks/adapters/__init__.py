"""One module for each function cache, and the set-ups in which they run."""

import logging
from functools import partial

from benchmarks.results import OURS
from benchmarks.setups import Setup, Tier

_TUNED = {"tuned": True}
_CLIENT_SIDE = {**_TUNED, "client_side": True}

SETUPS = (
    Setup(OURS, "", Tier.MEMORY, "`Cache(url)`"),
    Setup("cashews", "defaults", Tier.MEMORY, "`client_side=True`; shares its object", at_defaults=True),
    Setup("cashews", "tuned", Tier.MEMORY, "the same with `protected=False`", _TUNED),
    Setup("cachekit", "defaults", Tier.MEMORY, "`@cache` on its Redis back end", at_defaults=True),
    Setup("cachekit", "tuned", Tier.MEMORY, "`@cache.minimal` with its orjson serializer", _TUNED),
    Setup(OURS, "", Tier.REDIS, "`Cache(url, memory_bytes=0)`"),
    Setup("aiocache", "defaults", Tier.REDIS, "`@cached`, with JSON", at_defaults=True),
    Setup("aiocache", "pickle", Tier.REDIS, "no timeouts; pickle", _TUNED),
    Setup("aiocache", "msgpack", Tier.REDIS, "no timeouts; MessagePack", {**_TUNED, "serializer": "msgpack"}),
    Setup("cashews", "defaults", Tier.REDIS, "`@cache`", at_defaults=True),
    Setup("cashews", "tuned", Tier.REDIS, "`protected=False`; no timeouts; 100 connections", _TUNED),
    Setup("cachekit", "tuned", Tier.REDIS, "`@cache.minimal`, orjson, no lock, `l1_enabled=False`", _TUNED),
    Setup("dogpile-breaker", "tuned", Tier.REDIS, "pickle; no timeouts; 100 connections"),
    Setup(OURS, "", Tier.PROCESS, "`Cache()`"),
    Setup("aiocache", "shared", Tier.PROCESS, "`Cache.MEMORY`, no timeout; shares its object"),
    Setup("aiocache", "pickle", Tier.PROCESS, "the same with pickle", _TUNED),
    Setup("cashews", "tuned", Tier.PROCESS, "`mem://`, `protected=False`; shares its object", _TUNED),
    Setup("cachekit", "local", Tier.PROCESS, "`@cache.local`; shares its object"),
    Setup("async-lru", "defaults", Tier.PROCESS, "`@alru_cache(ttl=)`; shares its object", at_defaults=True),
    Setup("async-lru", "tuned", Tier.PROCESS, "the same with `maxsize=None`", _TUNED),
    Setup("cachebox", "defaults", Tier.PROCESS, "`@cached(TTLCache)`; a shallow copy", at_defaults=True),
    Setup("cachebox", "tuned", Tier.PROCESS, "no lock or `postprocess`; shares its object", _TUNED),
    Setup("cachebox", "deep copy", Tier.PROCESS, "no lock; `postprocess_deepcopy`", {**_TUNED, "deep": True}),
    Setup(OURS, "", Tier.TRAFFIC, "`Cache(url)`"),
    Setup("aiocache", "", Tier.TRAFFIC, "no timeouts; pickle", _TUNED),
    Setup("cashews", "", Tier.TRAFFIC, "`protected=False`; no timeouts", _TUNED),
    Setup("cashews", "client-side", Tier.TRAFFIC, "the same with `client_side=True`", _CLIENT_SIDE),
    Setup("cachekit", "", Tier.TRAFFIC, "`@cache.minimal`, orjson, and its invalidation listener", _TUNED),
    Setup(OURS, "", Tier.GUARDED, "`Cache(url)`"),
    Setup("cashews", "", Tier.GUARDED, "`lock=True` and a 0.5 s timeout"),
    Setup("aiocache", "", Tier.GUARDED, "`@cached_stampede` with pickle and a 0.5 s timeout"),
    Setup("cachekit", "", Tier.GUARDED, "`@cache.production` with the `auto` serializer and 0.5 s timeouts"),
    Setup("dogpile-breaker", "", Tier.GUARDED, "its breaker, pickle, a 2 s lock and 0.5 s timeouts"),
)

_limit = partial(Setup, "limit", is_limit=True)
BARE_DICT = _limit("dict", Tier.PROCESS, "a lookup in a dict, with no expiry or copy")
BARE_COMMANDS = _limit("commands", Tier.REDIS, "pipelined commands on one connection, and MessagePack")
BARE_LEASE = _limit("lease", Tier.REDIS, "the same, with a `SET NX` that nobody checks", {"lease": True})


async def open_adapter(setup, url):
    logging.disable()  # Some log every failed call, and a terminal's speed is not theirs.
    adapter = setup.module_in(__name__).Adapter()
    await adapter.open(url, setup.tier, **setup.options)
    return adapter
