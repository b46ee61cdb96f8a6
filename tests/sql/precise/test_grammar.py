"""Cached answers against uncached ones, for queries from a grammar. `benchmarks.grammar` runs longer."""

from random import Random

import pytest

from asyncguard._sql.reads import joins
from tests.support.differential.grammar.run import compare
from tests.support.differential.grammar.tags import open_database


@pytest.fixture
def url(driver, request, tmp_path):
    if driver == "pysqlite":
        return f"sqlite:///{tmp_path}/grammar.db"
    postgres = request.getfixturevalue("postgres")
    return postgres.url(postgres.new_database(), driver)


@pytest.mark.parametrize(
    ("driver", "options"), [("pysqlite", {"has_foreign_keys": False}), ("asyncpg", {"memory_bytes": 0})]
)
async def test_no_answer_is_stale(url, options, redis):
    counts, stale = await compare(redis.url, url, reads=400, seed=1, **options)
    assert not stale, stale[0]
    # Neither a cache that stores nothing, nor writes that change nothing, would prove anything.
    assert counts["hits"] > counts["compared"] / 5
    assert counts["changed answers"] > 30
    assert counts["races"] > 3


@pytest.mark.parametrize(("driver", "rounds"), [("pysqlite", 3), ("psycopg", 1)])
def test_a_write_that_changes_an_answer_drops_one_of_its_tags(url, rounds):
    with open_database(url, has_foreign_keys=False) as database:
        assert database.search(Random(1), rounds) is None
    assert database.counts["changed answers"] > 300


@pytest.mark.parametrize("driver", ["pysqlite"])
def test_a_proof_that_lacks_a_condition_is_found_out(url, monkeypatch):
    monkeypatch.setattr(joins, "_filters_nothing", lambda *_: True)
    with open_database(url, has_foreign_keys=False) as database:
        assert database.search(Random(1), 10) is not None
