"""The model behind the benchmark of whole traffic."""

from collections import Counter

import pytest
from msgspec import msgpack

from benchmarks.traffic.model import GRACE, RATE, Read, Traffic, Write, count_stale


def test_arrivals_have_the_stated_rate_and_shares():
    arrivals = Traffic(zipf=1.2, value_bytes=300, write_share=0.02).arrivals(500, seed=1)
    by_key = Counter(each.key for each in arrivals)
    assert len(arrivals) == pytest.approx(500 * RATE, rel=0.02)
    assert sum(each.is_write for each in arrivals) == pytest.approx(0.02 * len(arrivals), rel=0.1)
    assert by_key[1] / by_key[2] == pytest.approx(2**1.2, rel=0.1)


@pytest.mark.parametrize("size", [300, 2400])
def test_values_have_the_stated_size(size):
    assert len(msgpack.encode(Traffic(1.1, size, 0).rows())) == pytest.approx(size, rel=0.15)


@pytest.mark.parametrize(
    ("key", "began", "queried_at", "stale"),
    [(1, 11 + 2 * GRACE, 9, 1), (1, 11 + GRACE / 2, 9, 0), (1, 12, 10.5, 0), (2, 12, 9, 0)],
    ids=["missed the write", "within the grace", "queried after the commit", "another key"],
)
def test_which_reads_are_stale(key, began, queried_at, stale):
    write = Write(key=1, committed_at=10, invalidated_at=11)
    assert count_stale([Read(key, began, 0, queried_at)], [write]) == stale
