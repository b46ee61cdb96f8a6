"""Cached answers against uncached ones, for queries from a grammar. `benchmarks.grammar` runs longer."""

import pytest

from tests.support.differential.grammar.run import compare


@pytest.mark.parametrize(
    ("driver", "options"),
    [("pysqlite", {"has_foreign_keys": False}), ("asyncpg", {"memory_bytes": 0})],
)
async def test_no_answer_is_stale(driver, options, redis, request, tmp_path):
    url = f"sqlite:///{tmp_path}/grammar.db"
    if driver != "pysqlite":
        postgres = request.getfixturevalue("postgres")
        url = postgres.url(postgres.new_database(), driver)
    counts, stale = await compare(redis.url, url, reads=900, seed=1, **options)
    assert not stale, stale[0]
    # Neither a cache that stores nothing, nor writes that change nothing, would prove anything.
    assert counts["hits"] > counts["compared"] / 4
    assert counts["changed answers"] > 50
    assert counts["races"] > 3
