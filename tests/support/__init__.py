"""Real servers and real processes for the tests and the benchmarks. Nothing here imports pytest."""

from .events import Barrier, Event
from .redis_server import RedisServer
from .waiting import eventually, eventually_sync
from .workers import Fleet, Worker, WorkerDied, fleet

__all__ = [
    "Barrier",
    "Event",
    "Fleet",
    "RedisServer",
    "Worker",
    "WorkerDied",
    "eventually",
    "eventually_sync",
    "fleet",
]
