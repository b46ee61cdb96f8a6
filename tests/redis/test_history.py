from hashlib import sha1
from unittest.mock import ANY

import pytest

from asyncguard._core.context.dependencies import CURRENT, Dependencies, Inherited
from asyncguard._core.memory.history import History as RecentInvalidations
from asyncguard._redis import lookups, script
from tests.support.history import History, NestedHistory, cuts_and_evictions

OPERATIONS = 3000


async def check(url, servers, *, seed, kind=History, **options):
    history = await kind(url, seed=seed, **options).run(cuts_and_evictions(servers, OPERATIONS, seed=seed))
    assert history.stale_reads == []
    # A cache that was away all along would pass too.
    assert history.hits > OPERATIONS / 20
    assert history.counts["confirmed"] > OPERATIONS / 100
    assert history.counts["cuts"]
    assert history.counts["evictions"]
    return history


@pytest.mark.parametrize(("seed", "settle"), [(1, 0), (2, 0.05), (3, 5)])
async def test_with_memory_off(own_redis, seed, settle):
    await check(own_redis.url, [own_redis], seed=seed, settle=settle, memory_bytes=0)


@pytest.mark.parametrize(("seed", "caches", "settle"), [(4, 1, 0), (5, 1, 5), (6, 3, 0.05)])
async def test_with_memory_on_in_the_process_that_invalidates(own_redis, seed, caches, settle):
    await check(own_redis.url, [own_redis], seed=seed, caches=caches, settle=settle)


@pytest.mark.parametrize("options", [{"memory_bytes": 0}, {"caches": 1}], ids=["memory off", "memory on"])
async def test_on_a_cluster(cluster, options):
    await check(cluster.url, cluster.nodes, seed=7, settle=0.05, **options)


NESTED = {"memory off": {"memory_bytes": 0}, "memory on": {"caches": 1}, "withheld": {"one_deaf": True}}


@pytest.mark.parametrize("settle", [0, 0.05])
@pytest.mark.parametrize("set_up", NESTED)
async def test_nested(own_redis, set_up, settle):
    options = {"kind": NestedHistory, "settle": settle, **NESTED[set_up]}
    hits = (await check(own_redis.url, [own_redis], seed=9, **options)).hits_by_level
    assert all(hits[level] for level in ("card", "shelf", "page"))


@pytest.mark.parametrize("set_up", NESTED)
async def test_nested_on_a_cluster(cluster, set_up):
    await check(cluster.url, cluster.nodes, seed=10, kind=NestedHistory, settle=0, **NESTED[set_up])


async def stale_reads(server, write, kind=History, **options):
    async def until_one_is_found(history):
        while not history.stale_reads and history.counts["operations"] < 10 * OPERATIONS:
            await history.advance(100)

    history = kind(server.url, seed=8, writes=[write], settle=0, **options)
    return (await history.run(until_one_is_found)).stale_reads


def rewrite(monkeypatch, lua, old, new):
    assert old in lua.source
    monkeypatch.setattr(lua, "source", lua.source.replace(old, new))
    monkeypatch.setattr(lua, "sha", sha1(lua.source).hexdigest().encode())


async def test_it_fails_without_the_fence(redis, monkeypatch):
    rewrite(monkeypatch, script.COMMIT, b"held[2] == expected", b"true")
    assert await stale_reads(redis, "key", memory_bytes=0)


@pytest.mark.parametrize("write", ["tag", "result tag", "function", "cache"])
async def test_it_fails_without_the_tag_check(redis, monkeypatch, write):
    monkeypatch.setattr(lookups, "tokens_in", lambda *_: ANY)
    assert await stale_reads(redis, write, memory_bytes=0)


async def test_it_fails_without_the_log_of_invalidated_tags(redis, monkeypatch):
    rewrite(monkeypatch, script.READ_TAG_LOG, b"return -1", b"return 0")
    rewrite(monkeypatch, script.READ_TAG_LOG, b"and -1", b"and 0")
    assert await stale_reads(redis, "result tag", memory_bytes=0)


async def test_it_fails_without_the_tag_check_in_memory(redis, monkeypatch):
    monkeypatch.setattr(RecentInvalidations, "changed", lambda *_: False)
    assert await stale_reads(redis, "tag", caches=1)


@pytest.mark.parametrize("write", ["key", "tag", "result tag", "function", "refresh"])
async def test_it_fails_if_names_are_inherited_without_their_tokens(redis, monkeypatch, write):
    carried = Dependencies._carried

    async def with_the_present_tokens(self):
        inherited = await carried(self)
        tags = tuple(inherited.tokens)
        present = await self._tiers.store.hold(tags)
        return Inherited(dict(zip(tags, present, strict=True)), CURRENT) if present else inherited

    monkeypatch.setattr(Dependencies, "_carried", with_the_present_tokens)
    assert await stale_reads(redis, write, NestedHistory, one_deaf=True)


@pytest.mark.parametrize("level", ["card", "shelf", "page", "wide"])
async def test_it_fails_at_each_level_if_nothing_is_inherited(redis, monkeypatch, level):
    monkeypatch.setattr(Dependencies, "_note", lambda *_: None)
    found = await stale_reads(redis, "tag", NestedHistory, levels=[level], memory_bytes=0)
    assert {read.level for read in found} == {level}
