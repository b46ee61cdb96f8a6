"""`asyncguard stats`, with real processes."""

import asyncio
import os
import threading
from contextlib import suppress

import msgspec
import pytest

from asyncguard import Cache
from tests.support import AclRedisServer, Worker
from tests.support.events import Barrier, Event
from tests.support.waiting import PATIENCE, eventually
from tests.support.workers import fleet

CHANNEL = "asyncguard:messages:0"


async def serve(url, ready, may_end):
    """With two event loops. It ends with one load running, two queued and a caller that waits for one."""
    cache = Cache(url, redis_timeout=10)

    @cache.cached(key="user:{id}", ttl=600, max_loads=1)
    async def user(id):
        if id.startswith("slow"):
            await may_end.wait()
        return {"good": 1}[id[:4]]

    me = os.getpid()
    for _ in range(3):
        await user(f"good{me}")
    with suppress(KeyError):
        await user(f"bad{me}")
    with cache.bypass():
        await user("good")
    await asyncio.to_thread(cache.sync.invalidate_tags, "tag")
    calls = [asyncio.create_task(user(f"slow{me}-{id}")) for id in (1, 2, 3, 1)]

    def is_stuck():
        (stats,) = cache.stats().loaders.values()
        return (stats.running, stats.queued, stats.waiters) == (1, 2, 1)

    await eventually(is_stuck, within=PATIENCE)
    await ready.wait()
    await asyncio.gather(*calls)


@pytest.mark.parametrize("server", ["redis", "cluster"])
def test_it_sums_the_fleet_and_counts_each_process_once(command, request, server):
    url, ready = request.getfixturevalue(server).url, Barrier(4)
    with fleet(3, serve, url, ready, Event()) as workers:
        ready.wait_sync()
        found = command("stats", "--json", "--by-process", "--redis", url, "--wait", "30")
        table = command("stats", "--redis", url, "--wait", "30")
        assert command("stats", "--by-process", "--redis", url, "--wait", "30").count("Process ") == 3
        pids = {worker.pid for worker in workers}
    assert (found["processes"], found["silent_listeners"], found["invalidations"]) == (3, 0, {"tag": 3})
    assert {int(each["process"].rpartition(":")[2]) for each in found["by_process"]} == pids
    (user,) = found["loaders"].values()
    assert (user["calls"], user["errors"], user["bypassed"]) == (27, 3, {"cache.bypass()": 3})
    assert user["hit_rate"] == pytest.approx(6 / 27)
    assert table.startswith("3 processes answered.")
    for part in (" 27 ", "22.2%", " 3/6/3 ", f"cold {user['loads']}", "cache.bypass() 3"):
        assert part in table


def keep_calling(url, ready):
    cache = Cache(url, redis_timeout=10)
    before = cache.cached(key="before:{id}", ttl=600)(lambda id: id)
    for id in range(5):
        before(id)
    get = cache.cached(key="during", ttl=600)(lambda: 1)
    get()
    ready.set()
    while not threading.Event().wait(0.005):
        get()


def test_a_watch_leaves_out_what_came_before(command, redis):
    ready = Event()
    with Worker(keep_calling, redis.url, ready):
        ready.wait_sync()
        found = command("stats", "--json", "--over", "0.3", "--wait", "30")
        assert "/s " in command("stats", "--over", "0.2", "--wait", "30")
    (during,) = found["loaders"].values()
    assert found["seconds"] >= 0.29 and found["memory_entries"] == 6
    assert (during["loads"], during["hit_rate"]) == (0, 1)


def test_two_caches_of_one_process_are_summed_and_other_namespaces_are_not(command, on_redis):
    caches = [on_redis(), on_redis(), on_redis(namespace="other")]
    for cache in caches:
        cache.sync.get_or_load("k", lambda: 1, ttl=60)
    found = command("stats", "--json", "--wait", "30")
    assert (found["processes"], sum(each["calls"] for each in found["loaders"].values())) == (1, 2)
    assert "Check --namespace" in command("stats", "--namespace", "third", status=1)


def test_a_listener_of_the_first_release_ignores_the_question_and_is_counted(command, on_redis, redis):
    class FirstMessage(msgspec.Struct, array_like=True):
        sender: str
        keys: list[str] = []

    with redis.client.pubsub() as listener:
        listener.subscribe(CHANNEL)
        listener.get_message(timeout=PATIENCE)
        assert "1 listener did not answer" in command("stats", "--wait", "0.1", status=1)
        with pytest.raises(msgspec.DecodeError):  # which that release catches
            msgspec.msgpack.decode(listener.get_message(timeout=PATIENCE)["data"], type=FirstMessage)
        cache = on_redis()
        cache.sync.get_or_load("k", lambda: 1, ttl=60)
        found = command("stats", "--json", "--wait", "1")
    assert (found["processes"], found["silent_listeners"]) == (1, 1)


def test_odd_questions_harm_no_process(command, on_redis, redis):
    cache = on_redis()
    cache.sync.get_or_load("k", lambda: 1, ttl=60)
    with redis.client.pubsub() as answers:
        answers.psubscribe("*answers*")
        answers.get_message(timeout=PATIENCE)
        for question in ({}, {"id": "x y", "topic": "stats"}, {"id": 1}, {"id": "0" * 16, "topic": "later"}):
            redis.client.publish(CHANNEL, msgspec.msgpack.encode(question))
        answer = answers.get_message(timeout=PATIENCE)
    assert (answer["channel"], msgspec.msgpack.decode(answer["data"])["body"]) == (
        b"asyncguard:answers:" + b"0" * 16,
        None,
    )
    found = command("stats", "--json", "--wait", "30")
    assert (found["outages"], found["memory_entries"]) == (0, 1)


def test_a_process_that_may_not_answer_goes_on_and_one_that_may_not_count_says_so(command, caplog):
    with AclRedisServer(rules=f"~* resetchannels &{CHANNEL} +@all") as server:
        server.client.execute_command("ACL", "SETUSER", "oncall", "on", ">pw", "~*", "&*", "+@all")
        url = ("--redis", f"redis://oncall:pw@{server.address}")
        cache = Cache(server.url, redis_timeout=10)
        cache.sync.get_or_load("k", lambda: 1, ttl=60)
        assert "1 listener did not answer" in command("stats", *url, "--wait", "0.3", status=1)
        assert cache.sync.invalidate("k") and cache.stats().outages == 0
        assert "channel" in command("stats", "--redis", server.url, status=1)
        server.client.execute_command("ACL", "SETUSER", "app", "&*")
        server.client.execute_command("ACL", "SETUSER", "oncall", "-pubsub")
        assert "there may be more" in command("stats", *url, "--wait", "1")


@pytest.mark.parametrize("by_tag", [False, True])
def test_it_points_out_needless_reloads(command, on_redis, by_tag):
    cache, counter = on_redis(settle=0), iter(range(100))

    @cache.cached(key="constant", tags=["all"], ttl=60)
    def constant():
        return 1

    @cache.cached(key="changing", tags=["all"], ttl=60)
    def changing():
        return next(counter)

    for _ in range(21):
        for _ in range(2):
            constant(), changing()
        if by_tag:
            cache.sync.invalidate_tags("all")
        else:
            constant.invalidate(), changing.invalidate()
    found = command("stats", "--json", "--wait", "30")["loaders"]
    assert sorted((each["reloads"], each["same_values"]) for each in found.values()) == [(20, 0), (20, 20)]
    assert command("stats", "--wait", "30").count("100% of its reloads bring back the same value") == 1


def test_it_points_out_a_function_that_costs_more_than_it_saves(command, on_redis):
    get = on_redis().cached(key="never-again:{id}", ttl=60)(lambda id: id)
    for id in range(100):
        get(id)
    assert "saved 0 s: leave it uncached" in command("stats", "--wait", "30")
