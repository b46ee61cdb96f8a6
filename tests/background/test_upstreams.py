"""Loaders that call an HTTP upstream, which here is a local server."""

import asyncio
import errno
import json
import random
from contextlib import AsyncExitStack
from dataclasses import dataclass
from email.utils import formatdate
from urllib.error import HTTPError
from urllib.request import urlopen

import aiohttp
import httpx
import pydantic
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from redis import Redis
from starlette.exceptions import HTTPException

from asyncguard import Cache
from asyncguard._core.flight import copy_error
from asyncguard._core.lifetimes import REST, rest_after
from tests.support import eventually
from tests.support.subjects import Subject, promptly, serves, stats

BRIEF = 0.05
NOON = "Mon, 04 Jan 2027 12:00:00 GMT"


class Upstream:
    def __init__(self):
        self.status, self.headers, self.calls = 200, {}, 0

    async def answer(self, request):
        self.calls += 1
        return web.Response(text="old", status=self.status, headers=self.headers)


@pytest.fixture
async def upstream():
    upstream, app = Upstream(), web.Application()
    app.router.add_get("/", upstream.answer)
    async with TestServer(app) as server:
        upstream.url = str(server.make_url("/"))
        yield upstream


async def with_httpx(url):
    async with httpx.AsyncClient(trust_env=False, verify=False) as client:
        return (await client.get(url)).raise_for_status().text


async def with_aiohttp(url):
    async with aiohttp.ClientSession(raise_for_status=True) as client, client.get(url) as response:
        return await response.text()


def with_urllib(url):
    try:
        with urlopen(url) as response:
            return response.read().decode()
    except HTTPError as error:
        error.close()  # It is a response too.
        raise


def busy(retry_after="600", status=429, **headers):
    return HTTPException(status, headers={"Retry-After": retry_after, **headers})


def rests(redis):
    with Redis.from_url(redis.url) as client:
        return [client.ttl(key) for key in client.keys("*lock:*") if client.get(key) == b"rest"]


@pytest.mark.parametrize("status", [408, 429, 503])
@pytest.mark.parametrize("fetch", [with_httpx, with_aiohttp, with_urllib])
async def test_the_fleet_serves_the_stale_value_and_keeps_to_retry_after(redis, upstream, fetch, status):
    async with AsyncExitStack() as stack:
        caches = [await stack.enter_async_context(Cache(redis.url, memory_bytes=n)) for n in (0, 1 << 20)]
        functions = [cache.cached(key="page:{url}", ttl=BRIEF, stale_if_error=60)(fetch) for cache in caches]

        def call(get):
            return asyncio.to_thread(get, upstream.url) if fetch is with_urllib else get(upstream.url)

        await call(functions[0])
        await asyncio.sleep(BRIEF)
        upstream.status, upstream.headers = status, {"retry-after": "600"}
        assert await call(functions[0]) == "old"
        await eventually(lambda: rests(redis))
        assert [await call(get) for get in functions * 10] == ["old"] * 20
        assert upstream.calls == 2
        assert 500 < rests(redis)[0] <= 600


async def test_a_batch_keeps_to_it_too(redis, db):
    async with Cache(redis.url) as cache:
        get = Subject(cache, db).many(ttl=BRIEF, stale_if_error=60)
        rows = await get([1, 2])
        await asyncio.sleep(BRIEF)
        db.error = busy()
        assert await get([1, 2]) == await get([1, 2]) == rows
        await eventually(lambda: [left > 500 for left in rests(redis)] == [True, True])
        assert len(db.calls) == 2


async def test_a_warm_key_is_kept_and_left_alone(simple, cache, db):
    get = simple.one(ttl=BRIEF)
    get.keep_warm(1, every=BRIEF)
    await db.reaches(2)
    db.error = busy()
    await eventually(lambda: stats(cache).hidden_errors)
    calls = len(db.calls)
    await asyncio.sleep(REST * 1.3)
    assert await get(1) == "old"
    assert len(db.calls) == calls


async def test_a_429_in_the_background_drops_nothing(simple, cache, db):
    get = simple.one(ttl=BRIEF, stale_while_revalidate=60)
    await get(1)
    await asyncio.sleep(BRIEF)
    db.error = busy()
    await get(1)
    await eventually(lambda: stats(cache).hidden_errors)
    assert await get(1) == "old"
    assert len(db.calls) == 2


@pytest.mark.parametrize("ends_by", ["expiry", "key", "tag"])
async def test_it_holds_only_while_a_stale_value_can_be_served(simple, cache, db, ends_by):
    get = simple.one(ttl=BRIEF, stale_if_error=1 if ends_by == "expiry" else 60, tags="rows")
    await get(1)
    await asyncio.sleep(BRIEF)
    db.error = busy()
    assert await get(1) == "old"
    db.error, db.value = None, "new"
    if ends_by == "expiry":
        await serves(get, 1, "new")
    else:
        await (get.invalidate(1) if ends_by == "key" else cache.invalidate_tags("rows"))
        assert await get(1) == "new"


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("120", 120),
        (" 2.5 ", 2.5),
        ("0", 1),
        ("9" * 5000, 3600),
        ("Mon, 04 Jan 2027 12:02:00 GMT", 120),
        ("Monday, 04-Jan-27 12:02:00 GMT", 120),
        ("Mon Jan  4 12:02:00 2027", 120),
        ("Mon, 04 Jan 2027 11:00:00 GMT", 1),
        ("Mon, 04 Jan 99999999999 12:00:00 GMT", 1),
        *[(junk, 1) for junk in ("", "-5", "nan", "inf", "soon", "\N{SUPERSCRIPT TWO}")],
    ],
    ids=lambda value: str(value)[:40],
)
def test_retry_after_is_seconds_or_a_date_and_is_bounded(header, seconds):
    assert rest_after(busy(header, Date=NOON)) == seconds


def test_a_date_counts_from_now_if_the_response_has_none(monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1e9)
    assert rest_after(busy(formatdate(1e9 + 90, usegmt=True))) == 90


def test_no_header_gives_a_rest_out_of_bounds():
    pieces, choose = (
        [*NOON.split(), *["0", "7", "-1", "1e9", ".", ",", ":", "+9999"], " ", "9" * 30],
        random.Random(1).choices,
    )
    for _ in range(1000):
        assert (
            1 <= rest_after(busy(" ".join(choose(pieces, k=6)), Date=" ".join(choose(pieces, k=6)))) <= 3600
        )


def test_retry_after_is_found_under_the_apps_own_error():
    error = web.HTTPBadGateway()
    error.__cause__ = busy("30")
    assert rest_after(error) == 30


async def test_five_aiohttp_handlers_each_send_the_error_of_a_shared_load(simple, cache, db):
    get, app, hold = simple.one(), web.Application(), db.hold()

    async def handle(request):
        try:
            await get(1)
        except web.HTTPBadGateway as error:
            error.headers.add("x-for", request.query["for"])
            raise

    app.router.add_get("/", handle)
    db.error = web.HTTPBadGateway(text="upstream is down")
    async with TestClient(TestServer(app)) as client:
        requests = asyncio.gather(*[client.get("/", params={"for": n}) for n in range(5)])
        await eventually(lambda: stats(cache).waiters == 4)
        hold.release()
        answers = [(r.status, r.headers.getall("x-for"), await r.text()) for r in await promptly(requests)]
    assert answers == [(502, [str(n)], "upstream is down") for n in range(5)]
    assert len(db.calls) == 1


@dataclass(frozen=True, slots=True)
class Frozen(Exception):
    reason: str


@pytest.mark.parametrize(
    ("error", "field"),
    [
        (FileNotFoundError(errno.ENOENT, "gone", "a.txt"), "filename"),
        (ConnectionError(errno.EPIPE, "cut"), "errno"),
        (json.JSONDecodeError("bad", "{", 1), "colno"),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), "object"),
        (ExceptionGroup("all", [OSError()]), "exceptions"),
        (httpx.HTTPStatusError("no", request=None, response=httpx.Response(500)), "response"),
        (busy(), "headers"),
        (Frozen("no"), "reason"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_waiters_error_is_like_the_loaders(error, field):
    object.__setattr__(error, "__cause__", KeyError())
    copy = copy_error(error)
    assert copy is not error
    assert (type(copy), repr(copy), copy.__cause__) == (type(error), repr(error), error.__cause__)
    assert getattr(copy, field) == getattr(error, field)


def test_an_error_that_cannot_be_copied_is_shared():
    with pytest.raises(pydantic.ValidationError) as raised:
        pydantic.TypeAdapter(int).validate_python("x")
    assert copy_error(raised.value) is raised.value
