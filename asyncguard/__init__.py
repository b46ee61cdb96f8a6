"""A cache on Redis that stops stampedes, lookups of rows that do not exist, and mass expiry."""

from typing import TYPE_CHECKING

from asyncguard._engine.background import Job
from asyncguard._engine.counters import LoaderStats, Stats
from asyncguard._engine.filter import FilterInfo
from asyncguard._engine.inspection import EntryInfo
from asyncguard._fronts.bloom import BloomFilter
from asyncguard._fronts.cache import Cache
from asyncguard._pure.codec import SignedPickle

__all__ = [
    "BloomFilter",
    "Cache",
    "CacheMiddleware",
    "EntryInfo",
    "FilterInfo",
    "Job",
    "LoaderStats",
    "Rule",
    "SignedPickle",
    "Stats",
]

if TYPE_CHECKING:
    from asyncguard._fronts.http import CacheMiddleware, Rule
else:

    def __getattr__(name):
        # Scripts and workers need not pay for importing the HTTP front.
        if name not in ("CacheMiddleware", "Rule"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from asyncguard._fronts import http

        return getattr(http, name)

    def __dir__():
        return sorted({*globals(), *__all__})
