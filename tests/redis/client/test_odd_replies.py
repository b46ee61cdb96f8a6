"""Whatever a server answers, no call hangs, raises or gives a wrong value."""

import asyncio
import random
from collections import defaultdict
from contextlib import asynccontextmanager

import httpx
import pytest
from hiredis import ReplyError
from starlette.responses import PlainTextResponse

from asyncguard import Cache, CacheMiddleware, Rule
from tests.redis.app import logged, running
from tests.support import eventually
from tests.support.imitation import Envoy, Imitation

HANG = 15
IDS = range(6)
ERROR = ReplyError("ERR upstream failure")
SHAPES = [ERROR, None, 7, b"OK", [], [None], [7, [b"x"]], [[]]]
COMMANDS = {b"MGET", b"EVAL", b"UNLINK", b"PUBLISH", b"TIME", b"PING", b"EXISTS"}


class Garbler(Imitation):
    """Gives a reply, or a part of one, another shape. A lie in the right shape is beyond any client."""

    def __init__(self, server, seed):
        super().__init__(server)
        self.share = 0
        self.commands = COMMANDS
        self.garbled = 0
        self._random = random.Random(seed)

    async def answer(self, command, ask):
        if command[0] not in self.commands or self._random.random() >= self.share:
            return await ask(command)
        self.garbled += 1
        return ERROR if self._random.random() < 0.15 else self._garble(await ask(command))

    def _garble(self, reply):
        roll = self._random.random()
        if type(reply) is list and reply and roll < 0.7:
            if roll < 0.15:
                return reply[:-1]
            at = self._random.randrange(len(reply))
            return [*reply[:at], self._garble(reply[at]), *reply[at + 1 :]]
        if type(reply) is bytes and roll < 0.4:
            return reply[: len(reply) // 2]
        return self._random.choice([shape for shape in SHAPES if type(shape) is not type(reply)])


class Shop:
    """Each way to read a row gives its version."""

    def __init__(self, cache, **options):
        self.cache, self.versions = cache, defaultdict(int)
        self.ids = cache.bloom("ids", capacity=100)

        def row(id: int) -> int:
            return self.versions[id]

        async def load(id: int) -> int | None:
            return row(id)

        async def load_many(ids: list[int]) -> dict[int, int]:
            return {id: row(id) for id in ids}

        async def load_nested(id: int) -> int:
            return await self.plain(id)

        async def load_with_late_tag(id: int) -> int:
            cache.add_tags(f"row:{id}")
            return row(id)

        async def page(scope, receive, send):
            await PlainTextResponse(str(await self.plain(int(scope["path"][1:]))))(scope, receive, send)

        self.plain = cache.cached(key="plain:{id}", **options)(load)
        self.guarded = cache.cached(key="guarded:{id}", tags="row:{id}", bloom=self.ids, **options)(load)
        self.many = cache.cached_many(key="many:{id}", tags="row:{id}", **options)(load_many)
        blocking = cache.cached(key="blocking:{id}", tags="row:{id}", **options)(row)
        app = CacheMiddleware(page, cache=cache, rules=[Rule("/{id}", **options)])
        self._client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://shop")
        self.readers = [
            self.plain,
            self.guarded,
            cache.cached(key="nested:{id}", **options)(load_nested),
            cache.cached(key="late:{id}", **options)(load_with_late_tag),
            lambda id: asyncio.to_thread(blocking, id),
            self._in_a_batch,
            self._on_a_page,
        ]

    async def change(self, id):
        self.versions[id] += 1
        return all(await asyncio.gather(self.plain.invalidate(id), self.cache.invalidate_tags(f"row:{id}")))

    async def check(self, read, id):
        assert await read(id) == self.versions[id]

    async def check_all(self):
        await asyncio.gather(*(self.check(read, id) for read in self.readers for id in IDS))

    async def _in_a_batch(self, id):
        return (await self.many(list(IDS)))[id]

    async def _on_a_page(self, id):
        return int((await self._client.get(f"/{id}")).text)


@asynccontextmanager
async def open_shop(url, takeover=0.2, **options):
    """A lock whose release was lost is waited for until `takeover`, which is no hang."""
    options = {"memory_bytes": 0, "settle": 0, "redis_timeout": 10} | options
    async with Cache(url, **options) as cache:
        shop = Shop(cache, ttl=60, takeover=takeover)
        assert await shop.ids.rebuild(IDS)
        yield shop


def assert_no_surprise(caplog):
    assert [record.getMessage() for record in caplog.records if record.exc_info] == []


@pytest.mark.parametrize("seed", range(4))
async def test_replies_of_any_shape(redis, seed, caplog):
    chance = random.Random(seed)
    with Garbler(redis, seed) as proxy:
        async with open_shop(proxy.url, memory_bytes=seed % 2 << 20) as shop:
            for _ in range(30):
                async with asyncio.timeout(HANG):
                    await eventually(lambda: shop.cache.stats().redis == "up", within=HANG)
                    proxy.share = chance.choice([0.05, 0.3])
                    for count in (1, 1, 8):
                        reads = [(chance.choice(shop.readers), chance.choice(IDS)) for _ in range(count)]
                        await asyncio.gather(*(shop.check(*read) for read in reads))
                    await shop.ids.add(id := chance.choice(IDS))
                    assert all(await shop.ids.contains_many(IDS))
                    await shop.change(id)
                    await shop.check(chance.choice(shop.readers), id)
                    proxy.share = 0
            await shop.check_all()
    assert proxy.garbled > 20
    assert_no_surprise(caplog)


@pytest.mark.parametrize("command", [b"MGET", b"EVAL"])
async def test_a_command_that_is_never_answered_well(redis, command, caplog):
    with Garbler(redis, 0) as proxy:
        async with open_shop(proxy.url) as shop, asyncio.timeout(HANG):
            await shop.check_all()
            await shop.change(0)
            proxy.share, proxy.commands = 1, {command}
            await shop.check_all()
            await shop.change(1)
            await shop.check_all()
    assert_no_surprise(caplog)


@pytest.mark.parametrize("part", [b":3", b"tag:", b"fence:", b"asyncguard"])
async def test_keys_that_a_proxy_cannot_fetch(redis, part, caplog):
    with Envoy(redis) as proxy:
        async with open_shop(proxy.url) as shop, asyncio.timeout(HANG):
            await shop.check_all()
            proxy.unreachable = part
            await shop.check_all()
            assert await shop.change(3)
            await shop.check_all()
    assert "upstream failure" in logged(caplog)[0]
    assert_no_surprise(caplog)


async def test_a_key_that_cannot_be_fetched_costs_the_others_nothing(redis):
    with Envoy(redis) as proxy:
        async with running(proxy.url, redis_timeout=10) as app, asyncio.timeout(HANG):
            await asyncio.gather(*map(app.get, IDS))
            proxy.unreachable, app.loads = b"row:3", 0
            await asyncio.gather(*map(app.get, IDS))
            assert app.loads == 1


@pytest.mark.parametrize("step", ["lookups.Lookups._follow_up", "bitmap.RedisBitmap.read_verdicts"])
async def test_an_exception_while_a_reply_is_handled_strands_nobody(redis, monkeypatch, caplog, step):
    async with open_shop(redis.url) as shop, asyncio.timeout(HANG):
        monkeypatch.setattr(f"asyncguard._redis.{step}", lambda *_: 1 / 0)
        await asyncio.gather(*(shop.check(shop.guarded, id) for id in IDS))
    assert "ZeroDivisionError" in caplog.text
