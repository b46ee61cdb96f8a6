"""The traffic: who asks for which key and when, and which answers were out of date."""

import itertools
import random
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

PROCESSES = 3
RATE = 60  # calls a second in each process. With more, the set-ups would queue for two cores
TTL = 60
QUERY_SECONDS = 0.002
# Time for the message of an invalidation to reach another process, on a machine that is busy.
GRACE = 0.05

_ROW_BYTES = 300


class Arrival(NamedTuple):
    at: float
    key: int
    is_write: bool


class Read(NamedTuple):
    """Times are on the monotonic clock, which the processes of a machine share."""

    key: int
    began: float
    added: float  # seconds that it took, less those in which its key's query was running
    queried_at: float  # when the value that it got was read from the database


class Write(NamedTuple):
    key: int
    committed_at: float
    invalidated_at: float


@dataclass(frozen=True)
class Traffic:
    zipf: float
    value_bytes: int
    write_share: float
    keys: int = 100_000

    def arrivals(self, seconds, *, seed):
        """A Poisson process. Reads and writes follow the same Zipf law."""
        choices, ranks = random.Random(seed), range(1, self.keys + 1)
        weights = list(itertools.accumulate(rank**-self.zipf for rank in ranks))
        arrivals, at = [], 0
        while (at := at + choices.expovariate(RATE)) < seconds:
            [key] = choices.choices(ranks, cum_weights=weights)
            arrivals.append(Arrival(at, key, choices.random() < self.write_share))
        return arrivals

    def rows(self):
        """Records that come to about `value_bytes` of MessagePack."""
        choices = random.Random(0)
        words = ["".join(choices.choices("etaoinshrdlu", k=choices.randint(2, 9))) for _ in range(400)]
        return [
            {
                "id": choices.getrandbits(30),
                "title": " ".join(choices.choices(words, k=3)),
                "price": choices.randrange(10_000) / 100,
                "in_stock": choices.random() < 0.9,
                "description": " ".join(choices.choices(words, k=36)),
            }
            for _ in range(round(self.value_bytes / _ROW_BYTES))
        ]


def count_stale(reads, writes):
    """Reads that missed a write, though they began over `GRACE` after its invalidation had returned."""
    by_key = defaultdict(list)
    for write in writes:
        by_key[write.key].append(write)
    return sum(
        any(
            read.queried_at < write.committed_at and write.invalidated_at + GRACE < read.began
            for write in by_key[read.key]
        )
        for read in reads
    )
