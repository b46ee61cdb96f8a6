"""A cache on Redis that stops stampedes, lookups of rows that do not exist, and mass expiry."""

from typing import TYPE_CHECKING

from asyncguard._bloom.filter import FilterInfo
from asyncguard._bloom.public import BloomFilter
from asyncguard._cache import Cache
from asyncguard._codec import SignedPickle
from asyncguard._core.jobs import Job
from asyncguard._core.limits.waiting import Overloaded
from asyncguard._core.stats.inspection import EntryInfo
from asyncguard._core.stats.records import LoaderStats, Stats
from asyncguard._functions.types import AsyncCached, AsyncCachedMany, SyncCached, SyncCachedMany

__all__ = [
    "AsyncCached",
    "AsyncCachedMany",
    "BloomFilter",
    "Cache",
    "CacheMiddleware",
    "EntryInfo",
    "FilterInfo",
    "Job",
    "LoaderStats",
    "Overloaded",
    "Rule",
    "SignedPickle",
    "Stats",
    "SyncCached",
    "SyncCachedMany",
]

for _class in (BloomFilter, Cache, EntryInfo, FilterInfo, Job, LoaderStats, Overloaded, SignedPickle, Stats):
    _class.__module__ = __name__

if TYPE_CHECKING:
    from asyncguard._http import CacheMiddleware, Rule
else:

    def __getattr__(name):
        # Scripts and workers need not pay for importing the HTTP front.
        if name not in ("CacheMiddleware", "Rule"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from asyncguard import _http as http

        return getattr(http, name)

    def __dir__():
        return sorted({*globals(), *__all__})
