"""Real servers and real processes for the tests and the benchmarks. Nothing here imports pytest."""

from .asgi_server import serve
from .events import Barrier, Event
from .proxy import Proxy
from .redis_cluster import RedisCluster
from .redis_sentinel import SentinelSet
from .redis_server import RedisServer
from .redis_variants import AclRedisServer, TlsRedisServer, UnixRedisServer
from .waiting import eventually, eventually_sync
from .workers import Fleet, Worker, WorkerDied, fleet

__all__ = [
    "AclRedisServer",
    "Barrier",
    "Event",
    "Fleet",
    "Proxy",
    "RedisCluster",
    "RedisServer",
    "SentinelSet",
    "TlsRedisServer",
    "UnixRedisServer",
    "Worker",
    "WorkerDied",
    "eventually",
    "eventually_sync",
    "fleet",
    "serve",
]
