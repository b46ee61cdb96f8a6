"""Trouble in one part of a cluster costs only what lives there."""

import asyncio
from itertools import count

import pytest
from msgspec import msgpack

from asyncguard._redis.links import ledger
from asyncguard._redis.names import Names
from tests.redis.app import INVALIDATIONS, logged, running
from tests.support import RedisCluster, eventually
from tests.support.history import History, NestedHistory
from tests.support.redis_server import RedisServer
from tests.support.waiting import PATIENCE

FAMILIES, LOG = "asyncguard:tag:{~}", "asyncguard:{tag-log}"
FAULTS = {"killed": (RedisServer.kill, RedisServer.start), "frozen": (RedisServer.freeze, RedisServer.thaw)}


@pytest.fixture
def own():
    with RedisCluster("cluster-require-full-coverage no") as servers:
        yield servers


def entry(id):
    return f"asyncguard:row:{id}"


def tag(id):
    return f"asyncguard:tag:{{=row%3A{id}}}"


def ids_on(cluster, nodes, many=1):
    """Ids whose entry and own tag are both on these nodes."""
    ids = (id for id in count() if cluster.node_of(entry(id)) in nodes and cluster.node_of(tag(id)) in nodes)
    return [next(ids) for _ in range(many)]


def but(cluster, node):
    return [other for other in cluster.nodes if other is not node]


def bystander_of(cluster):
    """A node that invalidations of other nodes' keys do not need."""
    return next(node for node in cluster.nodes if node not in map(cluster.node_of, (FAMILIES, LOG)))


async def loads_for(app, ids):
    before = app.loads
    assert await asyncio.gather(*map(app.get, ids)) == [app.rows[id] for id in ids]
    return app.loads - before


async def delivered(app):
    await eventually(lambda: app.cache.stats().queued == 0, within=PATIENCE)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("index", range(3))
async def test_a_primary_that_is_away_costs_only_its_own_keys(own, index, fault, caplog):
    node, (strike, heal) = own.nodes[index], FAULTS[fault]
    lost, healthy = ids_on(own, [node], 10), ids_on(own, but(own, node), 80)
    warm, cold = healthy[:40], healthy[40:]
    async with running(own.url) as app:
        await loads_for(app, lost + warm)
        strike(node)
        assert await loads_for(app, lost + warm) == len(lost)
        await app.becomes("away")
        assert await loads_for(app, lost + warm + cold) == len(lost + cold)
        assert await loads_for(app, lost + warm + cold) == len(lost)
        assert all([await app.is_cached(id) for id in warm])
        await asyncio.to_thread(heal, node)
        await app.caches(lost[0])
        await app.becomes("up")
        assert await loads_for(app, warm + cold) == 0
        assert app.cache.stats().outages == 1
    assert [f"primary {node.address} " in line for line in logged(caplog)] == [True, True]


async def test_a_batch_keeps_the_rows_of_the_healthy_primaries(own):
    node, loaded = own.nodes[1], []
    async with running(own.url) as app:

        @app.cache.cached_many(key="many:{id}", ttl=600)
        async def many(ids: list[int]) -> dict[int, int]:
            loaded[:] = sorted(ids)
            return {id: id for id in ids}

        lost = [id for id in range(200) if own.node_of(f"asyncguard:many:{id}") is node]
        await many(list(range(100)))
        node.kill()
        for _ in range(2):
            assert await many(list(range(200))) == {id: id for id in range(200)}
        assert loaded == lost


async def test_a_process_starts_while_a_primary_is_dead(own):
    node = own.node_of(LOG)
    (lost,), (healthy,) = ids_on(own, [node]), ids_on(own, but(own, node))
    node.kill()
    async with running(own.url, state="away") as app:
        late = app.cache.cached(key="late:{id}", tags="late:{result}", ttl=60)(app.get.__wrapped__)
        await app.caches(healthy)
        assert not await app.is_cached(lost)
        await asyncio.to_thread(node.start)
        await app.becomes("up")
        await eventually(lambda: is_stored(app, late), within=PATIENCE)


async def is_stored(app, function):
    before = app.loads
    await function(1)
    return app.loads == before


@pytest.mark.parametrize("how", INVALIDATIONS)
@pytest.mark.parametrize("index", range(2))
async def test_an_invalidation_reaches_a_healthy_primary_while_another_is_frozen(own, how, index):
    for key in (tag(1), entry(1)):
        if own.node_of(key) is not bystander_of(own):
            own.move_slot(key, to=bystander_of(own))
    node = but(own, bystander_of(own))[index]
    is_needed = how in ("function", "cache") or node in map(
        own.node_of, [FAMILIES, LOG][: 1 + (how == "tag")]
    )
    async with (
        running(own.url) as app,
        running(own.url, app.rows, memory_bytes=1 << 20, memory_ttl=600) as other,
    ):
        await other.get(1)
        node.freeze()
        app.rows[1] = "new"
        assert await INVALIDATIONS[how](app) is not is_needed
        assert await app.get(1) == "new"
        await other.comes_to_read(1, "new", within=PATIENCE)
        node.thaw()
        await delivered(app)


@pytest.mark.parametrize("how", ["key", "tag", "function"])
async def test_a_primary_that_returns_from_a_snapshot_is_not_read_before_its_replay(own, how):
    node = own.node_of(tag(1) if how == "tag" else entry(1))
    async with running(own.url) as app, running(own.url, app.rows) as other:
        await app.get(1)
        node.save()
        node.kill()
        app.rows[1] = "new"
        assert await INVALIDATIONS[how](app) is False
        starting = asyncio.create_task(asyncio.to_thread(node.start))
        async with asyncio.timeout(PATIENCE):
            while {app.cache.stats().redis, other.cache.stats().redis} != {"up"}:
                assert [await app.get(1), await other.get(1)] == ["new", "new"]
        await starting
        await app.caches(1)
        assert [await app.get(1), await other.get(1)] == ["new", "new"]


async def test_a_failover_costs_only_the_keys_of_its_primary():
    with RedisCluster("cluster-require-full-coverage no", replicas=1) as cluster:
        node = cluster.nodes[1]
        (lost,), healthy = ids_on(cluster, [node]), ids_on(cluster, but(cluster, node), 20)
        async with running(cluster.url) as app:
            await loads_for(app, [lost, *healthy])
            failing_over = asyncio.create_task(asyncio.to_thread(cluster.failover, entry(lost)))
            await app.becomes("away")
            assert await app.update(lost) is False
            async with asyncio.timeout(PATIENCE):
                while not await app.is_cached(lost):
                    assert await loads_for(app, healthy) == 0
                    assert await app.get(lost) == "new"
            assert await app.get(lost) == "new"
            await failing_over
            await app.becomes("up")


async def test_a_replay_goes_only_where_it_is_owed(own):
    node = bystander_of(own)
    (lost,), healthy = ids_on(own, [node]), ids_on(own, but(own, node), 20)
    async with running(own.url) as app:
        await loads_for(app, [lost, *healthy])
        node.freeze()
        app.rows[lost] = "new"
        assert await app.get.clear() is False
        assert await loads_for(app, healthy) == len(healthy)
        node.thaw()
        await delivered(app)
        assert await loads_for(app, [lost, *healthy]) == 1


@pytest.mark.parametrize("is_cluster", [False, True])
async def test_a_change_that_is_refused_is_sent_again_alone(request, is_cluster):
    servers = request.getfixturevalue("own" if is_cluster else "own_redis")
    nodes = servers.nodes if is_cluster else [servers]
    async with running(servers.url) as app, running(servers.url, app.rows) as other:
        for node in nodes:
            node.client.execute_command("ACL SETUSER default resetkeys ~asyncguard:[^x]*")
        assert await app.cache.invalidate("x") is False
        await app.cache.invalidate_tags("row:1")
        await eventually(lambda: app.cache.stats().queued == 1, within=PATIENCE)
        await other.get(1)

        def refusals():
            return sum(each["count"] for node in nodes for each in node.client.acl_log())

        before = refusals()
        await eventually(lambda: refusals() > before + 2, within=PATIENCE)
        assert await other.is_cached(1)
        assert await app.is_cached(1) is is_cluster
        for node in nodes:
            node.client.execute_command("ACL SETUSER default allkeys")
        await delivered(app)


async def test_a_value_built_on_a_family_is_not_read_while_a_change_is_owed(own):
    node = bystander_of(own)
    (lost,) = ids_on(own, [node])
    name = next(name for name in map(str, count()) if own.node_of(f"asyncguard:all:{name}") is not node)

    def total_of(app):
        async def total(name: str) -> int:
            return (await asyncio.gather(*map(app.get, range(200)))).count("new")

        return app.cache.cached(key="all:{name}", ttl=600)(total)

    async with running(own.url) as app, running(own.url, app.rows) as other:
        ours, theirs = total_of(app), total_of(other)
        await other.get(lost)
        # Only this key refuses to go, so the other process builds on it after the family has changed.
        node.client.execute_command("ACL SETUSER default -unlink")
        assert await app.update(lost) is False
        assert await theirs(name) == 0
        assert own.client.exists(f"asyncguard:all:{name}")
        assert await ours(name) == 1
        node.client.execute_command("ACL SETUSER default +unlink")
        await delivered(app)
        assert await theirs(name) == 1


async def test_a_full_queue_for_the_families_clears_nothing(own, monkeypatch):
    monkeypatch.setattr(ledger, "MOST_CHANGES", 3)
    node = own.node_of(FAMILIES)
    kept, *changed = ids_on(own, but(own, node), 10)
    async with running(own.url) as app:
        await loads_for(app, [kept, *changed])
        node.kill()
        assert [await app.update(id) for id in changed] == [False] * 9
        assert app.cache.stats().queued == 4
        assert await loads_for(app, [kept, *changed]) == 9
        assert await loads_for(app, [kept, *changed]) == 0


async def test_the_queue_is_bounded_where_each_key_is_a_family_of_its_own(own, monkeypatch):
    monkeypatch.setattr(ledger, "MOST_CHANGES", 3)
    node = own.node_of(FAMILIES)
    keys = [f"user:{'x' * length}:profile" for length in range(1, 40)]
    keys = [key for key in keys if own.node_of(f"asyncguard:{key}") is not node]
    async with running(own.url) as app:
        node.kill()
        assert not any([await app.cache.invalidate(key) for key in keys])
        assert app.cache.stats().queued <= 2 * 3 + 1 < len(keys)


async def test_copies_are_dropped_when_the_node_of_the_subscription_dies(own):
    def listeners(node):
        return node.client.pubsub_numsub("asyncguard:messages:0")[0][1]

    async with running(own.url, memory_bytes=1 << 20, memory_ttl=600) as app:
        (node,) = filter(listeners, own.nodes)
        unheard, heard = ids_on(own, but(own, node), 2)
        await loads_for(app, [unheard, heard])
        app.rows[unheard] = "new"
        own.node_of(entry(unheard)).client.delete(entry(unheard))  # as if its message were lost
        node.kill()
        await app.comes_to_read(unheard, "new", within=PATIENCE)
        assert await app.is_cached(heard)
        async with running(own.url, app.rows, state="away") as writer:
            await writer.update(heard)
            await app.comes_to_read(heard, "new", within=PATIENCE)


async def test_threads_read_the_healthy_primaries_and_no_slot_that_is_owed_a_change(own):
    node = bystander_of(own)
    (refused,), healthy = ids_on(own, [node]), ids_on(own, but(own, node), 10)
    async with running(own.url) as app:

        @app.cache.cached(key="plain:{id}", tags="row:{id}", ttl=600)
        def get(id: int) -> str:
            return app.rows[id]

        def read(ids):
            return {get(id) for id in ids for _ in range(20)}

        assert await asyncio.to_thread(read, [refused, *healthy]) == {"old"}
        node.client.execute_command("ACL SETUSER default -del")
        app.rows[refused] = "new"
        assert await app.cache.invalidate_tags(f"row:{refused}") is False
        assert await asyncio.to_thread(read, [refused]) == {"new"}
        healthy = [id for id in healthy if own.node_of(f"asyncguard:plain:{id}") is not node]
        app.rows.update(dict.fromkeys(healthy, "not invalidated"))
        node.kill()
        assert await asyncio.to_thread(read, healthy) == {"old"}


async def test_a_copy_hides_errors_only_for_a_key_that_redis_cannot_be_asked_about(own):
    node = bystander_of(own)
    (lost,), (gone,) = ids_on(own, [node]), ids_on(own, but(own, node))
    async with running(own.url, memory_bytes=1 << 20, memory_ttl=0.01) as app:
        rows = {lost: "old", gone: "old"}

        @app.cache.cached(key="row:{id}", ttl=600, stale_if_error=600)
        async def get(id: int) -> str:
            return rows.pop(id)

        await asyncio.gather(get(lost), get(gone))
        own.node_of(entry(gone)).client.delete(entry(gone))
        node.freeze()
        await asyncio.sleep(0.02)
        first, second = await asyncio.gather(get(lost), get(gone), return_exceptions=True)
        assert first == "old"
        assert isinstance(second, KeyError)
        node.thaw()


async def test_a_slot_that_is_held_in_migration_costs_only_its_own_keys(cluster, caplog):
    async with running(cluster.url) as app, running(cluster.url, app.rows) as other:
        ids = range(2, 100)
        await loads_for(app, [1, *ids])
        with cluster.migrating(entry(1)):
            assert await app.update(1) is False
            for id in range(2, 7):
                assert await app.update(id) is True
                assert await loads_for(app, [1, *ids]) == 2
            assert app.cache.stats().redis == "up"
        await delivered(app)
        assert await other.get(1) == "new"
    assert logged(caplog) == []


async def test_the_entries_of_a_shard_that_is_moving_and_has_moved_still_hit(cluster):
    async with running(cluster.url) as app, running(cluster.url, app.rows) as other:
        await loads_for(app, range(200))
        shard = next(key for node in cluster.nodes for key in node.client.keys("asyncguard:tag:{[0-9]*}\\*"))
        source, slot = cluster.node_of(shard), cluster.client.keyslot(shard)
        target = but(cluster, source)[0]
        target.cluster("SETSLOT", slot, "IMPORTING", source.id)
        source.cluster("SETSLOT", slot, "MIGRATING", target.id)
        source.client.migrate(target.host, target.port, [shard], 0, timeout=5000)  # and not its neighbour
        try:
            assert await loads_for(app, range(200)) == 0
        finally:
            cluster.move_slot(shard, to=target)
        async with running(cluster.url, app.rows) as newcomer:
            assert all([await newcomer.is_cached(id) for id in range(200)])
            app.rows.update(dict.fromkeys(range(200), "new"))
            assert await other.get.clear()
            assert await loads_for(newcomer, range(200)) == 200


async def test_entries_that_name_no_shard_hit_and_are_cleared(cluster, monkeypatch):
    """As release 0.1 stores them: its shard follows from the key, wherever that shard is."""
    ids = range(60)
    with monkeypatch.context() as patch:
        patch.setattr(Names, "place", lambda *_: None)
        async with running(cluster.url) as former:
            await loads_for(former, ids)
    for id in ids:
        items = msgpack.decode(cluster.client.get(entry(id)))
        cluster.client.set(entry(id), msgpack.encode([1, f"{id:016x}", *items[2:13]]))
    async with running(cluster.url, former.rows) as app, running(cluster.url, app.rows) as alone:

        @app.cache.cached(key="all", ttl=600)
        async def everything() -> list[str]:
            return [await app.get(id) for id in ids[:20]]

        assert await loads_for(app, ids) == 0
        assert all([await alone.is_cached(id) for id in ids])
        assert await everything() == ["old"] * 20
        assert cluster.client.exists("asyncguard:all")
        app.rows.update(dict.fromkeys(ids, "new"))
        assert await alone.get.clear()
        assert await everything() == ["new"] * 20
        assert await loads_for(app, ids) == 40


async def test_a_caller_cancelled_during_its_claim_leaves_no_lock(own):
    log = own.node_of(LOG)
    (id,) = ids_on(own, but(own, log))
    node = own.node_of(entry(id))
    async with running(own.url, redis_timeout=30) as app:
        # Its claim follows a reading of the tag log, which is on another node.
        get = app.cache.cached(key="row:{id}", tags="late:{result}", ttl=60, lock_ttl=600)(
            app.get.__wrapped__
        )
        log.client.execute_command("CLIENT PAUSE 60000 WRITE")
        call = asyncio.create_task(get(id))
        await eventually(lambda: log.client.info("clients")["blocked_clients"], within=PATIENCE)
        call.cancel()
        await asyncio.wait([call])
        node.reset_commands()
        await get.inspect(id)  # a release that did not wait has run by now
        log.client.execute_command("CLIENT UNPAUSE")
        await eventually(lambda: node.commands()["getrange"], within=PATIENCE)
        await eventually(lambda: not node.client.keys("asyncguard:lock:*"), within=PATIENCE)


@pytest.mark.parametrize(("kind", "fault"), [(History, "frozen"), (NestedHistory, "killed")])
async def test_a_history_while_each_primary_is_away_in_turn(own, kind, fault):
    strike, heal = FAULTS[fault]

    async def break_each(history):
        for node in own.nodes:
            await history.advance(300)
            await asyncio.to_thread(strike, node)
            await history.advance(300)
            await asyncio.to_thread(heal, node)
            await history.recover()

    history = await kind(own.url, seed=3, memory_bytes=0, settle=0).run(break_each, tasks=2)
    assert history.stale_reads == []
