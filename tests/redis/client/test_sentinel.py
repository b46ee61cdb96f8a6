import asyncio

import pytest
from redis.asyncio import Sentinel
from redis.exceptions import AuthenticationError

from tests.redis.app import App, logged, running
from tests.support import SentinelSet, eventually
from tests.support.history import History
from tests.support.waiting import PATIENCE


@pytest.fixture(scope="module")
def lasting():
    """A set that tests share. They leave it whole, and write only to database 2."""
    with SentinelSet() as servers:
        yield servers


def client_of(servers, role="master_for", **options):
    manager = Sentinel([(each.host, each.port) for each in servers.sentinels])
    return getattr(manager, role)(servers.name, **options)


@pytest.mark.parametrize("kill", [True, False], ids=["killed", "by command"])
async def test_a_history_during_a_failover(sentinel, kill):
    async def fail_over(history):
        await history.advance(500)
        successor = await asyncio.to_thread(sentinel.failover, kill=kill)
        await eventually(lambda: successor.client.pubsub_numsub(channel)[0][1] == 3, within=PATIENCE)
        await history.recover()

    channel = "asyncguard:messages:0"
    history = await History(sentinel.url, seed=1, memory_bytes=0, settle=0).run(fail_over, tasks=2)
    assert history.stale_reads == []


async def test_an_idle_process_replays_what_the_promoted_replica_lacks(sentinel):
    former, replica = sentinel.primary(), sentinel.replica()
    async with running(client_of(sentinel)) as app:
        await app.get(1)
        await eventually(lambda: replica.client.exists("asyncguard:row:1"), within=PATIENCE)
        replica.stop_replicating(former)
        assert await app.update(1) is True
        former.freeze()
        assert replica.client.exists("asyncguard:row:1")
        await eventually(lambda: not replica.client.exists("asyncguard:row:1"), within=PATIENCE)
        await app.caches()
        assert await app.get(1) == "new"


async def test_the_users_client_and_the_url_reach_the_same_entries(lasting):
    client = client_of(lasting, db=2, decode_responses=True)
    async with running(client) as app, running(lasting.url.removesuffix("0") + "2") as other:
        await app.get(1)
        assert await other.is_cached(1)
    assert list(lasting.primary().client.info("keyspace")) == ["db2"]


async def test_a_frozen_sentinel_is_passed_over(lasting):
    lasting.sentinels[0].freeze()
    try:
        async with running(lasting.url.removesuffix("0") + "2") as app:
            await app.caches()
    finally:
        lasting.sentinels[0].thaw()


async def test_a_dead_sentinel_is_no_outage(lasting, own_redis, caplog):
    own_redis.kill()
    async with running(lasting.url.replace("//", f"//{own_redis.address},")):
        assert logged(caplog) == []


async def test_another_master_of_the_same_sentinels_is_another_redis(lasting, caplog):
    url = lasting.url.removesuffix("0") + "2"
    async with running(url.replace(f"/{lasting.name}/", "/unknown/"), state="away") as app:
        assert await app.update(1) is False
        app.cache.configure(url)
        assert app.cache.stats().queued == 0
        await eventually(lambda: any("/unknown has not received 1 " in line for line in logged(caplog)))


async def test_sentinels_have_credentials_of_their_own(lasting):
    for each in lasting.sentinels:
        each.client.execute_command("ACL", "SETUSER", "watcher", "on", ">secret", "+@all")
    url = lasting.url + "?sentinel_username=watcher&sentinel_password="
    async with running(url + "secret"):
        pass
    app = App(url + "wrong")
    async with app.cache:
        with pytest.raises(AuthenticationError):
            await app.get(1)


def test_a_client_that_reads_from_replicas_is_refused(lasting):
    with pytest.raises(ValueError, match="master_for"):
        App(client_of(lasting, "slave_for"))


async def test_mistakes_in_the_url_are_explained(lasting, caplog):
    for url in (lasting.url.replace("/master/", "/mistress/"), lasting.sentinels[0].url):
        app = App(url)
        async with app.cache:
            assert await app.get(1) == "old"
    unknown, plain = logged(caplog)
    assert "no master named 'mistress'" in unknown
    assert "use redis+sentinel://" in plain
