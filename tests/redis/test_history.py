import math
from hashlib import sha1
from unittest.mock import ANY

import pytest

from asyncguard._core.context.dependencies import CURRENT, Dependencies, Inherited
from asyncguard._core.memory.history import History as RecentInvalidations
from asyncguard._core.memory.tier import Memory
from asyncguard._redis import lookups, script
from asyncguard._redis.client.pipeline import Pipeline
from asyncguard._redis.links import heartbeat
from asyncguard._redis.links.link import Link
from tests.support.history import History, NestedHistory, cuts_and_evictions
from tests.support.history.faults import OPTIONS, Faults

OPERATIONS = 3000


async def check(url, servers, *, seed, kind=History, **options):
    async def disturb(history):
        await cuts_and_evictions(servers, OPERATIONS, seed=seed)(history)
        # A nested history writes seldom, and on a slow machine more entries expire before they are hit.
        for times in range(2, 6):
            if history.counts["confirmed"] <= OPERATIONS / 100 or history.hits <= OPERATIONS / 20:
                await cuts_and_evictions(servers, times * OPERATIONS, seed=seed)(history)

    history = await kind(url, seed=seed, **options).run(disturb)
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


async def suffer(server, fault, kind=History, *, in_caller=None, until=lambda history: True, **options):
    faults = Faults(getattr(server, "nodes", [server]), seed=11, in_caller=in_caller)

    async def disturb(history):
        for _ in range(200):
            await fault(faults, history)
            if until(history):
                break

    return await kind(server.url, seed=11, **OPTIONS | options).run(disturb)


@pytest.mark.parametrize(
    ("server", "kind", "options"),
    [
        ("redis", History, {"memory_bytes": 0}),
        ("redis", History, {}),
        ("redis", NestedHistory, {}),
        ("cluster", NestedHistory, {}),
    ],
    ids=["memory off", "plain", "nested", "nested on a cluster"],
)
async def test_with_lost_messages_flushes_and_callers_that_stop(request, server, kind, options):
    history = await suffer(request.getfixturevalue(server), Faults.each_in_turn, kind, **options)
    assert history.stale_reads == []
    assert history.counts["lost commits"] == 0
    assert history.hits > history.counts["operations"] / 20
    assert options or history.counts["lost messages"]


async def test_with_a_blocked_caller_whose_message_is_lost(redis):
    assert (await suffer(redis, Faults.block_a_deaf_caller)).stale_reads == []


def has_stale_reads(history):
    return history.stale_reads


@pytest.mark.parametrize("kind", [History, NestedHistory])
async def test_lost_messages_fail_it_if_the_heartbeat_vouches_regardless(redis, monkeypatch, kind):
    monkeypatch.setattr(heartbeat._Reading, "follows", lambda *_: True)
    history = await suffer(redis, Faults.lose_messages, kind, until=has_stale_reads, writes=["key", "tag"])
    assert history.stale_reads


async def test_a_flush_fails_it_if_a_lost_fence_and_lost_tags_go_unnoticed(redis, monkeypatch):
    rewrite(
        monkeypatch,
        script.COMMIT,
        b"stands = held[2] == expected",
        b"stands = (held[2] or expected) == expected",
    )
    monkeypatch.setattr(lookups, "tokens_in", lambda *_: ANY)
    # With `settle`, an invalidation replaces the fence. So only a flush removes it.
    options = {"writes": ["key"], "memory_bytes": 0, "settle": 60}
    assert not (await suffer(redis, lambda _, history: history.advance(OPERATIONS), **options)).stale_reads
    assert (await suffer(redis, Faults.flush, until=has_stale_reads, **options)).stale_reads


def return_before_the_commit_is_written():
    send = Link.send

    def send_later(link, pipeline):
        link.loop.call_soon(send, link, pipeline)
        return pipeline

    Link.send = send_later
    Pipeline.wait_until_written = lambda self: None


@pytest.mark.parametrize("fault", [Faults.kill_a_caller, Faults.block_a_caller])
async def test_a_caller_that_stops_fails_it_if_its_commit_was_not_written(redis, fault):
    history = await suffer(redis, fault, in_caller=return_before_the_commit_is_written, memory_bytes=0)
    assert history.counts["lost commits"]


def trust_copies_from_the_reply():
    admit = Memory.admit_many

    def admit_as_new(memory, rows, owner, since, now, confirmed_until=math.inf, age=0):
        admit(memory, rows, owner, since, now, confirmed_until)

    Memory.admit_many = admit_as_new


async def test_a_blocked_caller_fails_it_if_its_copy_is_trusted_from_the_reply(redis):
    assert (
        await suffer(redis, Faults.block_a_deaf_caller, in_caller=trust_copies_from_the_reply)
    ).stale_reads
