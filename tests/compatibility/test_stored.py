"""What a release left in Redis is served, and can be invalidated. record.py made the bytes."""

import json
from pathlib import Path

import pytest

from asyncguard import Cache
from asyncguard._core.entry import unpack_entry
from tests.compatibility.app import LIFE, READS, App
from tests.compatibility.record import FILTERS

RELEASES = {
    path.parent.name: json.loads(path.read_text())
    for path in sorted(Path(__file__).parent.glob("*/stored.json"))
}
BITMAP = "asyncguard:filter:{users}"
BUILT_AT_OFFSET, RUN_ID_OFFSET, BITS_OFFSET = 40, 48, 88


def stored(*cases):
    """Runs a test on each case, as each release that has it stored it. A case may bring a second argument."""
    rows = []
    for case, *rest in (each if isinstance(each, tuple) else (each,) for each in cases):
        releases = [release for release, recorded in RELEASES.items() if case in recorded]
        assert releases, f"no release has stored {case!r}"
        rows += [pytest.param((release, case), *rest, id=f"{release}-{case}") for release in releases]
    return pytest.mark.parametrize(["case", "invalidate"][: len(rows[0].values)], rows, indirect=["case"])


@pytest.fixture
def case(request, redis):
    """Puts what the release stored into Redis."""
    release, case = request.param
    for key, kept in RELEASES[release][case].items():
        match kept:
            case {"string": value}:
                redis.client.set(key, bytes.fromhex(value))
            case {"list": items}:
                redis.client.rpush(key, *map(bytes.fromhex, items))
            case {"zset": scores}:
                redis.client.zadd(key, {bytes.fromhex(item): score for item, score in scores.items()})
        if kept["ttl_ms"]:
            redis.client.pexpire(key, kept["ttl_ms"])
    return case


@pytest.fixture(params=[{}, {"memory_bytes": 0}], ids=["memory", "no memory"])
async def app(request, redis):
    async with Cache(redis.url, redis_timeout=10, **request.param) as cache:
        yield App(cache)


@stored(*READS)
async def test_an_entry_is_a_hit(case, app):
    read, value = READS[case]
    assert [await read(app), await read(app)] == [value, value]
    assert app.loads == 0


@stored(
    ("plain", lambda app: app.user.invalidate(42)),
    ("plain", lambda app: app.cache.clear()),
    ("default key", lambda app: app.search.clear()),
    ("tags", lambda app: app.cache.invalidate_tags("author:ann")),
    ("result tags", lambda app: app.cache.invalidate_tags("owner:7")),
    ("absent row", lambda app: app.ghost.invalidate(404)),
    ("cached_many", lambda app: app.members.invalidate([2])),
    ("get_or_load", lambda app: app.cache.invalidate_tags("posts")),
    ("page", lambda app: app.cache.invalidate_path("/about")),
    ("page with Cache-Tag", lambda app: app.cache.invalidate_tags("brand:acme")),
    ("page with Cache-Tag", lambda app: app.cache.invalidate_tags("product:42")),
    ("settling", lambda app: app.user.invalidate(7)),
    ("page with dependencies", lambda app: app.cache.invalidate_path("/profiles/42")),
)
async def test_an_invalidation_reaches_an_entry(case, app, invalidate):
    read, value = READS[case]
    assert (await read(app), app.loads) == (value, 0)
    assert await invalidate(app)
    assert (await read(app), app.loads) == (value, 1)


@stored(
    ("dependencies", lambda app: app.user.invalidate(42)),
    ("dependencies", lambda app: app.user.clear()),
    ("dependencies", lambda app: app.cache.invalidate_tags("author:ann")),
    ("page with dependencies", lambda app: app.user.invalidate(42)),
    ("variants", lambda app: app.label.invalidate(True)),
)
async def test_an_invalidation_reaches_a_second_entry_through_the_first(case, app, invalidate):
    read, value = READS[case]
    assert (await read(app), app.loads) == (value, 0)
    assert await invalidate(app)
    assert (await read(app), app.loads) == (value, 2)


@stored("many dependencies")
async def test_an_invalidation_reaches_an_entry_that_names_only_its_family(case, app):
    assert (await app.total.inspect()).state == "fresh"
    assert await app.price.invalidate(99)
    assert (await app.total.inspect()).state != "fresh"


@stored("plain variant last")
async def test_a_plain_variant_that_came_second_is_loaded_once_more(case, app):
    """Its key is derived from the version, whose default is now a digest of the code."""
    read, value = READS["variants"]
    assert [await read(app), await read(app), app.loads] == [value, value, 1]


@stored("settling")
async def test_an_entry_keeps_its_end(case, app, redis):
    entry = unpack_entry(redis.client.get("asyncguard:user:7"))
    assert entry.ends_at == pytest.approx(entry.stored_at + (LIFE / 2).total_seconds(), abs=60)


@stored("data tags")
async def test_an_entry_of_a_watched_table_opens(case, app):
    assert await app.cache.get("role:1") == "guest"


@stored("data tags")
async def test_a_watching_cache_starts_cold_once(case, app):
    """The entry does not say which database it was read from."""
    async with app.watching("admin") as role_of:
        assert [await role_of(1), await role_of(1), app.loads] == ["admin", "admin", 1]


@stored("warm")
async def test_a_warm_entry_is_still_warm(case, app):
    assert (await app.price.inspect(1)).warm


def adopt_filter(redis):
    """A bitmap names its server, and that one is gone. An upgrade keeps the server, so this one stands in."""
    redis.client.setrange(BITMAP, RUN_ID_OFFSET, redis.client.info("server")["run_id"])


@stored("filter")
async def test_a_filter_is_whole_on_the_server_that_built_it(case, app, redis):
    adopt_filter(redis)
    info = await app.users.info()
    assert (info.whole, info.capacity) == (True, 1000)
    assert await app.users.contains_many([1, 2, 3, "ann", 4, "bob"]) == [True] * 4 + [False] * 2
    assert await app.users.add(4)
    assert await app.users.contains_many([1, 4, "bob"]) == [True, True, False]


@stored("filter of spellings")
async def test_a_filter_knows_the_other_spellings_of_its_ids(case, app, redis):
    adopt_filter(redis)
    assert await app.users.contains_many(["Ann", "ANN", "007", 7, "bob", "cy"]) == [True] * 5 + [False]


@stored("filter", "filter of spellings")
async def test_a_filter_is_built_with_the_same_bits(case, app, redis):
    former = redis.client.get(BITMAP)
    redis.flush()
    await FILTERS[case](app)
    built = redis.client.get(BITMAP)
    assert (built[:BUILT_AT_OFFSET], built[BITS_OFFSET:]) == (former[:BUILT_AT_OFFSET], former[BITS_OFFSET:])


@stored("filter")
async def test_a_filter_from_another_server_rejects_nothing(case, app):
    assert (await app.users.info()).reason == "built on another server"
    assert await app.users.contains_many([1, 4, "bob"]) == [True] * 3
