import asyncio
import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from redis.crc import key_slot
from starlette.responses import PlainTextResponse

from asyncguard import Cache, CacheMiddleware, Rule
from tests.support import AclRedisServer, RedisServer
from tests.support.imitation import Enterprise, Imitation
from tests.support.ports import reserved_port
from tests.support.waiting import eventually_sync

HOSTILE = "\x1b]0;title\x07\x9b2J\u202e\n[red]\x7f"


@dataclasses.dataclass
class Row:
    id: int


def test_the_installed_command_shows_another_processs_entry(on_redis, redis):
    on_redis().sync.get_or_load("row", lambda: Row(1), ttl=600, tags="rows")
    result = subprocess.run(
        [Path(sys.executable).with_name("asyncguard"), "inspect", "row"],
        env={**os.environ, "REDIS_URL": redis.url},
        capture_output=True,
        text=True,
    )
    rows = dict(map(str.strip, line.split("  ", 1)) for line in result.stdout.splitlines())
    assert (result.returncode, result.stderr) == (0, "")
    assert (rows["state"], rows["tags"], rows["value"]) == ("fresh", "rows", "Row(id=1)")


def test_inspect_shows_the_lock_holder_and_then_the_value(command, on_redis):
    seen = []

    def load():
        seen.append(command("inspect", "user:1", "--json")["lock_holder"])
        return {"name": "Ann", (1, 2): {b"x"}, "ratio": float("nan")}

    on_redis().sync.get_or_load("user:1", load, ttl=600, jitter=0)
    assert seen[0].endswith(f":{os.getpid()}")
    info = command("inspect", "user:1", "--json")
    assert info["value"] == {"name": "Ann", "(1, 2)": ["b'x'"], "ratio": "nan"}
    assert info["age"] + info["life_left"] == pytest.approx(600, abs=1)
    assert "'name': 'Ann'" in command("inspect", "user:1")


def test_inspect_shows_what_an_entry_depends_on(command, on_redis):
    load = on_redis().sync.get_or_load
    load("card:1", lambda: load("price:1", lambda: 5, ttl=600), ttl=600)
    assert command("inspect", "card:1", "--json")["depends_on"] == ["price:1"]
    assert "price:1" in command("inspect", "card:1")


def test_stored_text_cannot_control_the_terminal(command, on_redis, redis):
    on_redis().sync.get_or_load("k", lambda: HOSTILE, ttl=60, tags=HOSTILE, version=HOSTILE)
    redis.client.set("asyncguard:lock:{asyncguard:k}", f"token@{HOSTILE}")
    redis.client.set(f"asyncguard:filter:{{{HOSTILE}}}", "junk")
    assert len(command("inspect", "k").splitlines()) == 9
    assert command("inspect", "k", "--json")["value"] == HOSTILE
    assert len(command("filters").splitlines()) == 2
    command("inspect", HOSTILE, status=1)


@pytest.mark.parametrize("target", [("key", "k"), ("tag", "team:1")])
def test_invalidate_acts_within_its_namespace_and_partition(command, on_redis, target):
    cache = on_redis(namespace="shop", partition=lambda: 7, memory_bytes=0)

    def get(value):
        return cache.sync.get_or_load("k", lambda: value, ttl=60, tags="team:1")

    assert get("old") == "old"
    command("invalidate", *target, "--namespace", "shop", "--partition", "8")
    assert get("new") == "old"
    command("invalidate", *target, "--namespace", "shop", "--partition", "7")
    assert get("new") == "new"


def test_invalidate_drops_a_paths_responses(command, on_redis):
    cache = on_redis(memory_bytes=0)

    async def get(text):
        app = CacheMiddleware(PlainTextResponse(text), cache, [Rule("/page", ttl=60)])
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
            return (await http.get("http://test/page?a=1")).text

    assert [asyncio.run(get(text)) for text in ("old", "new")] == ["old", "old"]
    assert command("invalidate", "path", "/page", "--json")["invalidated"] == "path"
    assert asyncio.run(get("new")) == "new"


def test_filters_are_listed_with_their_health_on_a_cluster_too(command, redis, cluster):
    for url in (redis.url, cluster.url):
        cache = Cache(url, namespace="a[b]*", redis_timeout=10)
        for name in ("orders", "users", "posts"):
            assert cache.bloom(name, capacity=1000).sync.rebuild(range(100))
        infos = command("filters", "--json", "--redis", url, "--namespace", "a[b]*")
        assert [info["name"] for info in infos if info["whole"]] == ["orders", "posts", "users"]
        assert command("filters", "--json", "--redis", url) == []
        assert "failed" not in command("doctor", "--redis", url)


def test_doctor_finds_a_full_or_read_only_server(command, own_redis):
    url = ("--redis", own_redis.url)
    checks = {check["check"]: check["status"] for check in command("doctor", "--json", *url)}
    assert list(checks) == ["reachability", "latency", "version", "eviction", "writes", "pub/sub"]
    assert (checks["eviction"], checks["pub/sub"]) == ("warning", "ok")
    own_redis.fill()
    assert "a full server stores nothing" in command("doctor", *url, status=1)
    own_redis.unfill()
    own_redis.make_read_only()
    assert "read only" in command("doctor", *url, status=1)
    assert "was not invalidated" in command("invalidate", "path", "/a", *url, status=1)


def test_doctor_finds_a_missing_permission_and_a_wrong_password(command):
    with AclRedisServer(rules="~* resetchannels +@all") as server:
        assert "pub/sub" in command("doctor", "--redis", server.url, status=1)
        for arguments in (["doctor"], ["inspect", "k"], ["invalidate", "key", "k"]):
            line = command(*arguments, "--redis", f"redis://app:hunter2@{server.address}", status=1)
            assert "password" in line and "hunter2" not in line


def test_the_documented_rights_are_enough(command):
    manual = (Path(__file__).parents[2] / "docs/redis.md").read_text()
    (rules,) = [line for line in manual.splitlines() if line.startswith("~asyncguard")]
    with AclRedisServer(rules=rules) as server:
        for arguments in (["doctor"], ["filters"], ["invalidate", "tag", "t"]):
            assert "unknown" not in command(*arguments, "--redis", server.url)
        cache = Cache(server.url, redis_timeout=10)
        cache.sync.get_or_load("row", lambda: Row(1), ttl=60)
        assert command("stats", "--json", "--redis", server.url)["silent_listeners"] == 0
        assert "Row(id=1)" in command("inspect", "row", "--redis", server.url)
        assert "no copy" in command("inspect", "/page", "--redis", server.url, status=1)


@pytest.mark.parametrize(
    "arguments",
    [
        ["doctor"],
        ["filters"],
        ["filters", "add", "f", "1"],
        ["stats"],
        ["inspect", "k"],
        ["inspect", "/p"],
        ["invalidate", "tag", "t"],
    ],
)
def test_an_unreachable_server_is_one_line(command, arguments):
    with reserved_port() as port:
        assert f"127.0.0.1:{port}" in command(*arguments, "--redis", f"redis://127.0.0.1:{port}", status=1)


def test_mistakes_are_one_line(command, monkeypatch):
    assert "has not been asked for" in command("inspect", "nothing", status=1)
    assert "Leave the namespace out" in command("inspect", "asyncguard:k", status=1)
    assert 'begins with "/"' in command("invalidate", "path", "products", status=1)
    assert "--help" in command("invalidate", "everything", "now", status=2)
    assert "doctor" in command()
    monkeypatch.delenv("REDIS_URL")
    assert "REDIS_URL" in command("doctor", status=1)


def test_an_invalidation_that_can_drop_nothing_fails(command, on_redis, redis):
    on_redis(namespace="shop").sync.get_or_load("user:1", lambda: 1, ttl=60)
    for _ in range(2):
        assert "has shop" in command("invalidate", "key", "user:1", "--namespace", "shpo", status=1)
    for arguments in (["inspect", "user:1"], ["inspect", "/users/1"], ["stats"]):
        assert "has shop" in command(*arguments, "--namespace", "shpo", status=1)
    assert "--namespace" not in command("inspect", "user:2", "--namespace", "shop", status=1)
    assert "--literal" in command("invalidate", "key", "user:*", "--namespace", "shop", status=1)
    command("invalidate", "key", "user:*", "--namespace", "shop", "--literal")
    assert redis.client.exists("shop:user:1")
    command("invalidate", "key", "shop:user:1", "--namespace", "shop")
    assert not redis.client.exists("shop:user:1")


@pytest.mark.parametrize(
    "policy", ["volatile-lru", "allkeys-lru", "volatile-ttl", "allkeys-lfu", "volatile-random"]
)
def test_doctor_accepts_only_policies_that_evict_the_oldest(command, policy):
    with RedisServer("maxmemory 100mb", f"maxmemory-policy {policy}") as server:
        checks = {c["check"]: c["status"] for c in command("doctor", "--json", "--redis", server.url)}
        assert checks["eviction"] == ("ok" if policy.endswith("lru") else "warning")
        assert server.client.dbsize() == 0


def test_doctor_accepts_hidden_shards_unless_they_ignore_hash_tags(command, redis):
    with Enterprise(redis) as proxy:
        assert "failed" not in command("doctor", "--redis", proxy.url)
        proxy.slot = bytes
        assert "hashing policy" in command("doctor", "--redis", proxy.url, status=1)


def test_doctor_finds_a_proxy_that_spreads_a_scripts_keys(command, redis):
    class Spreading(Imitation):
        """Two databases stand for two servers. A script goes where its first key is."""

        async def answer(self, command, ask):
            async def on_the_server_of(key, command):
                await ask(["SELECT", key_slot(key) % 2])
                return await ask(command)

            if command[0] == b"MGET":
                return [await on_the_server_of(key, ["GET", key]) for key in command[1:]]
            if command[:2] == [b"INFO", b"memory"]:
                return [await ask(command)]
            return await (on_the_server_of(command[3], command) if command[0] == b"EVAL" else ask(command))

    with Spreading(redis) as proxy:
        assert "cannot be read back" in command("doctor", "--redis", proxy.url, status=1)


def test_doctor_warns_of_a_cluster_that_stops_for_one_shard(command, cluster):
    def coverage():
        checks = command("doctor", "--json", "--redis", cluster.url)
        return [check["status"] for check in checks if check["check"] == "coverage"]

    setting = "cluster-require-full-coverage"
    try:
        assert coverage() == ["warning"]
        for node in cluster.nodes:
            node.client.config_set(setting, "no")
        assert coverage() == ["ok"]
        for node in cluster.nodes:
            node.client.execute_command("ACL", "SETUSER", "default", "-config")
        assert coverage() == []
    finally:
        for node in cluster.nodes:
            node.client.execute_command("ACL", "SETUSER", "default", "+@all")
            node.client.config_set(setting, "yes")


def test_an_id_is_tested_and_added_for_every_process(command, on_redis):
    cache = on_redis()
    users = cache.bloom("users", capacity=1000)
    users.sync.rebuild([1, 2])
    get = cache.cached(key="user:{id}", ttl=60, bloom=users)(lambda id: f"row {id}")
    assert (get(1), get(42)) == ("row 1", None)
    assert command("filters", "test", "users", "1", "42", "--json")["passes"] == {"1": True, "42": False}
    assert "rejected" in command("filters", "test", "users", "42")
    assert "Added 2 ids" in command("filters", "add", "users", "42", HOSTILE)
    eventually_sync(lambda: get(42) == "row 42")
    assert command("filters", "test", "users", "42", HOSTILE).count("passes") == 2
    assert (users.sync.info().capacity, users.sync.contains(43)) == (1000, False)


def test_a_filter_that_is_mistyped_or_not_whole_is_said_to_be(command, redis):
    redis.client.set("asyncguard:filter:{users}", "junk")
    assert "not whole" in command("filters", "test", "users", "1")
    assert "It has users" in command("filters", "add", "usres", "1", status=1)
    assert not redis.client.keys("*usres*")
    assert "an id" in command("filters", "add", "users", status=2)


def test_a_nearly_empty_filter_has_a_readable_error_rate(command, on_redis):
    on_redis().bloom("ids", capacity=100_000).sync.rebuild([1, 2])
    assert "<0.0001%" in command("filters")
