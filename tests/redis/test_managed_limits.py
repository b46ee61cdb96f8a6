"""What ElastiCache Serverless and Dragonfly refuse is never sent."""

import asyncio

from asyncguard import Cache

MOST_ARGUMENTS = 3999
ALLOWED = {
    "INFO",
    "CLIENT SETINFO",
    "SUBSCRIBE",
    "PING",
    "TIME",
    "GET",
    "SET",
    "MGET",
    "EVAL",
    "EVALSHA",
    "PUBLISH",
    "UNLINK",
}


async def exercise(url, count, **options):
    async with Cache(url, memory_bytes=0, **options) as cache:
        ids = cache.bloom("ids", capacity=count)
        await ids.rebuild(range(count))

        @cache.cached(
            ttl=60, key="row:{id}", tags=["row:{id}", "of:{result.real}"], bloom=ids, max_loads=count
        )
        async def get(id: int):
            return id

        for _ in range(2):
            await asyncio.gather(*map(get, range(count)))
        await get.refresh(1)
        await get.inspect(1)
        await asyncio.gather(*map(get.invalidate, range(count)))
        await cache.invalidate_tags(*(f"row:{id}" for id in range(count)))
        await cache.clear()


def monitored(connection):
    """Yield whether a script ran each command, and its words."""
    while b'"ECHO"' not in (line := connection.read_response()):
        source, _, words = line.decode().partition('] "')
        yield source.endswith(" lua"), words[:-1].split('" "')


async def test_commands_stay_within_the_limits_of_managed_services(own_redis):
    connection = own_redis.client.connection_pool.get_connection()
    connection.send_command("MONITOR")
    connection.read_response()
    own_redis.client.ping()
    await exercise(own_redis.url, 2100)
    own_redis.client.echo("done")

    declared, sent = set(), set()
    for is_in_script, (name, *arguments) in monitored(connection):
        if is_in_script:
            assert name != "PUBLISH", "UNLINK"
            keys = arguments if name in ("MGET", "DEL", "UNLINK", "RENAME") else arguments[:1]
            assert declared.issuperset(keys), name
        else:
            sent.add(f"{name} {arguments[0]}" if name == "CLIENT" else name)
            assert len(arguments) < MOST_ARGUMENTS
            if name in ("EVAL", "EVALSHA"):
                declared = set(arguments[2 : 2 + int(arguments[1])])
                assert declared
    assert {"EVAL", "MGET"} <= sent <= ALLOWED
