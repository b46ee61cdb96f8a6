"""The ACL of the manual allows what the cache needs, and no more."""

import asyncio
import re
from pathlib import Path

import pytest
from redis import Redis
from redis.exceptions import NoPermissionError

import asyncguard
from asyncguard import Cache
from tests.support import eventually
from tests.support.redis_variants import AclRedisServer

PAGE = (Path(__file__).parents[2] / "docs/redis.md").read_text()
LEAST_RULES = " ".join(re.search(r"```text\n(~asyncguard.*?)```", PAGE, re.DOTALL)[1].split())
STREAM_RULES = re.search(r"`(\+xreadgroup.*?)`", PAGE)[1]


@pytest.fixture(scope="module")
def server():
    with AclRedisServer(rules=f"{LEAST_RULES} {STREAM_RULES} ~changes") as server:
        yield server


@pytest.mark.parametrize(
    "command", ["FLUSHALL", "FLUSHDB", "KEYS *", "SWAPDB 0 1", "SCRIPT FLUSH", "RANDOMKEY", "GET other"]
)
def test_it_refuses(server, command):
    with Redis.from_url(server.url) as client, pytest.raises(NoPermissionError):
        client.execute_command(*command.split())


def test_it_allows_each_command_of_the_scripts():
    scripts = "".join(path.read_text() for path in Path(asyncguard.__file__).parent.rglob("*.lua"))
    commands = {f"+{name.lower()}" for name in re.findall(r"call\('([A-Z]+)'", scripts)}
    assert "+setbit" in commands
    assert commands - {rule.partition("|")[0] for rule in f"{LEAST_RULES} {STREAM_RULES}".split()} == set()


async def test_the_features_and_the_command_meet_no_refusal(server, script):
    server.client.acl_log_reset()
    rows, cache = {1: "old"}, Cache(server.url, redis_timeout=10, settle=0)
    ids = cache.bloom("ids", capacity=100)

    @cache.cached(key="row:{id}", ttl=60, tags="value:{result}", bloom=ids)
    async def row(id: int) -> str | None:
        return rows.get(id)

    @cache.cached_many(key="outer:{id}", ttl=60)
    async def outer(some: list[int]):
        return {id: await row(id) for id in some}

    async with cache:
        await ids.rebuild([1])
        assert await outer([1, 2, 3]) == {1: "old"}
        row.keep_warm(1, every=30)
        row.refresh_from("changes")
        await eventually(lambda: server.client.exists("changes"), within=10)
        rows[1] = "new"
        server.client.xadd("changes", {"id": 1})

        async def is_new():
            return await row(1) == "new"

        await eventually(is_new, within=10)
        assert await row.invalidate(2) and await cache.invalidate_tags("value:new") and await cache.clear()
        commands = ["doctor", "stats", "filters", "inspect outer:1", "invalidate key row:1"]
        source = f"""
            import sys
            from asyncguard._cli import main
            for command in {commands}:
                sys.argv = ["asyncguard", *command.split()]
                try:
                    main()
                except SystemExit as exit:
                    assert not exit.code, command
            """
        await asyncio.to_thread(script, source, url=server.url)
    assert [(each["reason"], each["object"]) for each in server.client.acl_log()] == []
