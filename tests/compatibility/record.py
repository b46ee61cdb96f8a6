"""Prints what a release stores for each case of app.py. To pin a release, from the project's root:

mkdir -p build/release && git archive COMMIT asyncguard | tar -x -C build/release
PYTHONPATH=build/release:. python -P -m tests.compatibility.record > tests/compatibility/COMMIT/stored.json
"""

import asyncio
import json

from asyncguard import Cache
from tests.compatibility.app import LIFE, READS, App
from tests.support import RedisServer, eventually


async def keep_warm(app):
    async def is_warm():
        return (await app.price.inspect(1)).warm

    app.price.keep_warm(1, every=LIFE / 2)
    await eventually(is_warm)


async def build_filter(app):
    await app.users.rebuild([1, 2, "ann"])
    await app.users.add(3)


async def build_filter_of_spellings(app):
    await app.users.rebuild(["Ann", "007"])
    await app.users.add("Bob ")


FILTERS = {"filter": build_filter, "filter of spellings": build_filter_of_spellings}


async def load_while_settling(app):
    await app.user.invalidate(7)
    await app.user(7)


async def load_plain_variant_last(app):
    await app.label(True)
    await app.label("True")


async def read_watched_row(app):
    async with app.watching("guest") as role_of:
        assert [await role_of(1), await role_of(1), app.loads] == ["guest", "guest", 1]


def contents(client, key):
    """Bytes are in hex. DUMP would be shorter, but only some servers could restore it."""
    match client.type(key):
        case b"string":
            value = {"string": client.get(key).hex()}
        case b"list":
            value = {"list": [item.hex() for item in client.lrange(key, 0, -1)]}
        case b"zset":
            value = {
                "zset": {item.hex(): score for item, score in client.zrange(key, 0, -1, withscores=True)}
            }
        case other:
            raise TypeError(f"{key} is a {other}: add that type here and to test_stored.py")
    return {"ttl_ms": max(0, client.pttl(key)), **value}


async def record(redis, fill):
    redis.flush()
    options = {"settle": LIFE / 2} if fill is load_while_settling else {}
    async with Cache(redis.url, redis_timeout=10, **options) as cache:
        await fill(App(cache))
    if fill is READS["many dependencies"][0]:
        redis.client.delete(*redis.client.keys("*asyncguard:price:*"))  # They would be most of the file.
    return {key.decode(): contents(redis.client, key) for key in sorted(redis.client.keys())}


if __name__ == "__main__":
    fills = {case: read for case, (read, _) in READS.items()}
    fills |= {"warm": keep_warm, "settling": load_while_settling, "data tags": read_watched_row}
    fills |= {"plain variant last": load_plain_variant_last, **FILTERS}
    with RedisServer() as server:
        print(json.dumps({case: asyncio.run(record(server, fill)) for case, fill in fills.items()}, indent=2))
