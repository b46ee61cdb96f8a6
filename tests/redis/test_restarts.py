"""A server that restarts from disk starts cold, whoever is there to see it."""

from tests.redis.app import running
from tests.support import RedisCluster, RedisServer, eventually


async def revoke_after_a_snapshot(url, servers, ids):
    async with running(url) as script:
        for id in ids:
            await script.get(id)
        await eventually(lambda: all(server.client.keys("*{server-*") for server in servers))
        for server in servers:
            server.save()
        for id in ids:
            assert await script.update(id)
    return script.rows


async def test_what_a_script_has_revoked_does_not_come_back(own_redis):
    rows = await revoke_after_a_snapshot(own_redis.url, [own_redis], [1])
    own_redis.restart()
    assert own_redis.client.exists("asyncguard:row:1")
    async with running(own_redis.url, rows) as first:
        assert await first.get(1) == "new"
    async with running(own_redis.url, rows) as second:
        assert await second.is_cached(1)


async def test_a_server_that_is_full_goes_cold_too(own_redis):
    rows = await revoke_after_a_snapshot(own_redis.url, [own_redis], [1])
    own_redis.restart()
    own_redis.fill()
    async with running(own_redis.url, rows) as app:
        assert await app.get(1) == "new"
    assert own_redis.client.get("asyncguard:{server-0}").startswith(
        own_redis.client.info()["run_id"].encode()
    )


async def test_so_does_one_that_was_full_when_it_was_saved(own_redis):
    async with running(own_redis.url) as first:
        await first.caches(1)
    own_redis.fill()
    rows = await revoke_after_a_snapshot(own_redis.url, [own_redis], [1])
    own_redis.restart()
    async with running(own_redis.url, rows) as app:
        assert await app.get(1) == "new"


async def test_nor_on_one_primary_of_a_cluster():
    with RedisCluster() as cluster:
        rows = await revoke_after_a_snapshot(cluster.url, cluster.nodes, range(20))
        cluster.nodes[0].restart()
        await eventually(lambda: all(b"cluster_state:ok" in state(node) for node in cluster.nodes), within=20)
        assert cluster.nodes[0].client.keys("asyncguard:row:*")
        async with running(cluster.url, rows) as app:
            assert [await app.get(id) for id in range(20)] == ["new"] * 20


def state(node):
    connection = node.client.connection_pool.get_connection()
    connection.send_command("CLUSTER", "INFO")
    reply = connection.read_response()
    node.client.connection_pool.release(connection)
    return reply


async def test_a_replica_that_takes_over_stays_warm(own_redis):
    with RedisServer(f"replicaof {own_redis.host} {own_redis.port}") as replica:
        await eventually(lambda: replica.is_replicating() and replica.client.info()["uptime_in_seconds"] > 1)
        async with running(own_redis.url) as before:
            await before.get(1)
        await eventually(lambda: replica.client.exists("asyncguard:row:1"))
        replica.make_writable()
        async with running(replica.url) as after:
            assert await after.is_cached(1)
