"""Puts Redis a given round trip away."""

import functools
import socket
import statistics
import time

from tests.support import Proxy, RedisServer
from tests.support.ports import HOST

SAME_ZONE = 0.0003  # seconds for a round trip between two machines in one data centre


def round_trip(port, *, pings=200, pause=0):
    """The median time of a `PING`, in seconds."""
    times = []
    with socket.create_connection((HOST, port)) as connection:
        for _ in range(pings):
            time.sleep(pause)
            started = time.perf_counter()
            connection.sendall(b"PING\r\n")
            connection.recv(64)
            times.append(time.perf_counter() - started)
    return statistics.median(times)


@functools.cache
def delay_for(wanted, *, pause=0):
    """What a proxy must add to its own time. It is found once, so that all set-ups get the same.

    `pause` is the time between calls, as a process that has slept takes longer to answer.
    """
    with RedisServer() as redis, Proxy(redis.port, delay=wanted) as proxy:
        excess = min(round_trip(proxy.port, pings=50, pause=pause) for _ in range(3)) - wanted
    return max(0, wanted - excess)
