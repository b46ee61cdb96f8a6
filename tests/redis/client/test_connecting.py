"""Every way to reach Redis, and every way to get it wrong."""

import asyncio
import traceback

import pytest
import redis as blocking_redis
from redis.asyncio import BlockingConnectionPool, Redis, RedisCluster
from redis.credentials import UsernamePasswordCredentialProvider
from redis.exceptions import AuthenticationError

from asyncguard import Cache
from tests.redis.app import App, logged, running, timed
from tests.redis.test_acl import LEAST_RULES
from tests.support import AclRedisServer, RedisServer, TlsRedisServer, UnixRedisServer, eventually
from tests.support.waiting import PATIENCE

# As docs/redis.md gives them.


async def assert_works(redis):
    async with running(redis) as app, running(redis, app.rows) as other:
        await app.get(1)
        assert await other.is_cached(1)
        assert await other.update(1) is True
        assert await app.get(1) == "new"
        app.rows[1] = "newer"
        assert await other.cache.invalidate_tags("row:1") is True
        assert await app.get(1) == "newer"
        assert await app.cache.clear() is True


@pytest.mark.parametrize("kind", [TlsRedisServer, AclRedisServer, UnixRedisServer])
async def test_by_url_and_by_the_users_client(kind, caplog):
    with kind() as server:
        await assert_works(server.url)
        await assert_works(Redis.from_url(server.url))
        await assert_works(Redis(**server.client_options()))
    assert logged(caplog) == []


@pytest.mark.parametrize("options", [{}, {"decode_responses": True}, {"protocol": 3}, {"socket_timeout": 5}])
async def test_the_users_client_is_neither_used_up_nor_closed(redis, options):
    async with Redis(host=redis.host, port=redis.port, db=3, max_connections=1, **options) as client:
        connection_id = await client.client_id()
        await assert_works(client)
        assert await client.client_id() == connection_id
    assert list(redis.client.info("keyspace")) == ["db3"]


async def test_a_client_with_a_pool_of_its_own(redis):
    await assert_works(Redis(connection_pool=BlockingConnectionPool.from_url(redis.url, max_connections=1)))


@pytest.mark.parametrize("is_in_use", [False, True])
async def test_the_users_cluster_client(cluster, is_in_use):
    client = RedisCluster(host=cluster.nodes[0].host, port=cluster.nodes[0].port, decode_responses=True)
    if is_in_use:
        await client.ping()
    await assert_works(client)
    await client.aclose()


async def test_a_credential_provider():
    with AclRedisServer() as server:
        provider = UsernamePasswordCredentialProvider(server.username, server.password)
        await assert_works(Redis(host=server.host, port=server.port, credential_provider=provider))


async def test_a_tls_server_that_restarts_is_found_again():
    with TlsRedisServer() as server:
        async with running(server.url) as app:
            server.kill()
            assert await app.get(1) == "old"
            server.start()
            await app.caches()


async def test_an_untrusted_certificate_is_not_accepted(caplog):
    with TlsRedisServer() as server:
        app = App(f"rediss://{server.address}")
        async with app.cache:
            assert await app.get(1) == "old"
        assert server.client.dbsize() == 0
    assert "certificate" in logged(caplog)[0]


@pytest.mark.parametrize("rules", [LEAST_RULES, LEAST_RULES + " -info"], ids=["least", "no INFO"])
async def test_a_user_with_few_rights(rules, caplog):
    with AclRedisServer(rules=rules) as server:
        await assert_works(server.url)
        async with running(server.url) as app:
            ids = app.cache.bloom("ids", capacity=100)
            await ids.rebuild([1])
            assert await ids.add(2) is True
            assert await ids.contains_many([1, 2, 3]) == [True, True, False]
    assert logged(caplog) == []


class TlsClusterNode(TlsRedisServer):
    _second_port_offset = 10_000


async def test_a_cluster_over_tls_with_a_user_with_few_rights(caplog):
    user = f"user app on >secret {LEAST_RULES} +cluster|slots +asking"
    with TlsClusterNode(
        "cluster-enabled yes", "tls-cluster yes", "tls-ca-cert-file certificate.pem", user
    ) as node:
        node.client.execute_command("CLUSTER", "ADDSLOTS", *range(16384))
        await eventually(lambda: b":ok" in node.client.execute_command("CLUSTER", "INFO"), within=PATIENCE)
        await assert_works(node.url.replace("rediss://", "rediss+cluster://app:secret@"))
    assert logged(caplog) == []


async def test_a_user_who_may_not_ping_keeps_its_connections():
    with AclRedisServer(rules=LEAST_RULES + " -ping") as server:
        async with running(server.url):
            connections = server.client.info("stats")["total_connections_received"]
            await asyncio.sleep(1.3)  # One heartbeat.
            assert server.client.info("stats")["total_connections_received"] == connections


async def test_a_user_without_channels_polls_and_is_told_once(caplog):
    with AclRedisServer(rules="~* resetchannels +@all") as server:
        await assert_works(server.url)
        caplog.clear()
        options = {"memory_bytes": 1 << 20, "memory_ttl": 0.3}
        async with running(server.url) as app, running(server.url, app.rows, **options) as other:
            loading, resume = await app.paused_get(2)
            waiting = asyncio.gather(loading, other.get(2))
            await asyncio.sleep(0.05)
            resume.set()
            assert await timed(waiting) < 1
            assert other.loads == 0
            assert await app.update(2) is True
            await other.comes_to_read(2, "new", within=2)
    assert ["refuses the channel" in line for line in logged(caplog)] == [True, True]


@pytest.mark.parametrize("rules", ["~* &* +@all -@scripting", "~other:* &* +@all"])
async def test_a_user_who_cannot_invalidate_does_not_read(rules, caplog):
    with AclRedisServer(rules=rules) as server:
        app = App(server.url)
        async with app.cache:
            assert await app.get(1) == "old"
            assert app.cache.stats().redis == "away"
    assert "permission" in logged(caplog)[0]


@pytest.mark.parametrize("credentials", ["app:hunter2@", "nobody:hunter2@", ":hunter2@", ""])
async def test_credentials_that_were_never_accepted_raise(credentials, caplog):
    with AclRedisServer() as server:
        app = App(f"redis://{credentials}{server.address}")
        async with app.cache:
            for call in (app.get, app.get, app.update):
                with pytest.raises(AuthenticationError, match="user name or password") as raised:
                    await call(1)
    assert app.loads == 0
    assert "hunter2" not in caplog.text + str(raised.value) + repr(app.cache) + repr(app.cache.stats())


async def test_credentials_that_stop_working_are_an_outage(caplog):
    with AclRedisServer() as server:
        async with running(server.url) as app:
            server.client.execute_command("ACL", "SETUSER", server.username, "off")
            server.cut_connections()
            await app.becomes("away")
            assert await app.get(1) == "old"
            assert await app.update(1) is False
            server.client.execute_command("ACL", "SETUSER", server.username, "on")
            await app.caches()
    assert len(logged(caplog)) == 2
    assert "s3cret" not in caplog.text


async def test_a_server_that_quotes_the_password_back_does_not_get_it_logged(caplog):
    with RedisServer('rename-command AUTH ""') as server:
        app = App(f"redis://app:{'hunter2' * 30}@{server.address}")  # It quotes only the first part.
        async with app.cache:
            assert await app.get(1) == "old"
    assert "unknown command" in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("", "environment variable"),
        (None, "environment variable"),
        ("localhost:6379", "scheme"),
        ("http://:hunter2@localhost", "scheme"),
        ("redis://", "no host"),
        ("redis://:hunter2@localhost:port", "port"),
        ("redis://:hunter2@localhost:70000", "port"),
        ("redis://:hunter2@localhost/first", "database"),
        ("redis://app:hunter2/x@localhost", "percent-encode"),
        ("redis://app:1234/hunter2@localhost", "percent-encode"),
        ("redis://app:1234#hunter2@localhost", "percent-encode"),
        ("redis://app:1234?hunter2@localhost", "percent-encode"),
        ("redis://app:[hunter2@localhost", "percent-encode"),
        ("redis://:hunter2@localhost?ssl=true", "unknown option"),
        ("redis://:hunter2@localhost?ssl_ca_certs=ca.pem", "does not fit"),
        ("rediss://:hunter2@localhost?ssl=false", "disagrees with the scheme"),
        ("valkey://:hunter2@localhost?tls=1", "write rediss://"),
        ("redis+socket:///redis.sock?ssl=true", "disagrees with the scheme"),
        ('"redis://:hunter2@localhost"', "in quotes"),
        ("'redis://:hunter2@localhost'", "in quotes"),
        ("${REDIS_URL}", "not expanded"),
        ("REDIS_URL=redis://:hunter2@localhost", "variable's name"),
        ("redis-cli -u redis://:hunter2@localhost", "command line"),
        ("redis://:hunter2@localhost?pool_size=5", "unknown option 'pool_size'"),
        ("rediss://:hunter2@localhost?ssl_cafile=ca.pem", "ssl_cafile"),
        ("redis://localhost?password=a&hunter2=b", "percent-encode"),
        ("redis://app:1234?hunter2=a@localhost", "percent-encode"),
        ("redis://localhost:1,localhost:2", "several hosts"),
        ("redis+cluster://localhost/1", "only database 0"),
        ("redis+sentinel://localhost:26379", "name the master"),
        ("unix://", "socket path"),
        ("unix://tmp/redis.sock", "socket path"),
    ],
)
def test_a_wrong_url_fails_where_it_is_written_and_shows_no_password(url, complaint):
    with pytest.raises(ValueError, match=complaint) as raised:
        Cache(url)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


async def test_the_options_that_redis_py_takes_in_a_url_are_tolerated(redis):
    await assert_works(
        redis.url + "?decode_responses=True&socket_timeout=1&health_check_interval=5&protocol=3"
    )


def test_a_blocking_client_is_refused():
    with pytest.raises(TypeError, match=r"redis\.asyncio"):
        Cache(blocking_redis.Redis())
