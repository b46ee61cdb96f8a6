"""Cached reads against uncached ones, in two processes. `python -m benchmarks.differential` runs longer."""

import pytest

from tests.support.differential.operator import OPERATIONS, OperatedServer
from tests.support.differential.run import compare
from tests.support.differential.site import WAYS


@pytest.mark.parametrize(
    ("driver", "store"), [("asyncpg", "cluster"), ("psycopg", "redis"), ("aiosqlite", "redis")]
)
def test_no_read_is_stale(driver, store, request, tmp_path):
    if driver == "aiosqlite":
        url = f"sqlite+aiosqlite:///{tmp_path}/forum.db"
    else:
        postgres = request.getfixturevalue("postgres")
        url = postgres.url(postgres.new_database(), driver)
    outcome = compare(request.getfixturevalue(store).url, url, reads=1200, seed=1)
    assert outcome.stale == outcome.failed_writes == []
    # Neither a cache that stores nothing, nor writes that change nothing, would prove anything.
    assert len(outcome.hits) == len(WAYS)
    assert min(outcome.hits.values()) > 30
    assert outcome.counts["changed results"] > 20
    assert outcome.counts["concurrent"] > 20
    assert outcome.counts["outside writes"] or driver == "aiosqlite"


def test_no_read_is_stale_and_no_write_fails_whatever_an_operator_does(redis):
    with OperatedServer() as server:
        url = server.url(server.new_database(), "asyncpg")
        outcome = compare(redis.url, url, reads=0, seed=1, server=server, operate_every=1)
    assert outcome.stale == outcome.failed_writes == []
    assert outcome.counts["operations"] == len(OPERATIONS)
    assert min(outcome.hits.values()) > 30
    assert outcome.counts["changed results"] > 50
