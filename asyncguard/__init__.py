"""A cache on Redis that stops stampedes, lookups of rows that do not exist, and mass expiry."""

from asyncguard._engine.background import Job
from asyncguard._engine.counters import LoaderStats, Stats
from asyncguard._engine.filter import FilterInfo
from asyncguard._engine.inspection import EntryInfo
from asyncguard._fronts.bloom import BloomFilter
from asyncguard._fronts.cache import Cache
from asyncguard._fronts.http import CacheMiddleware, Rule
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
