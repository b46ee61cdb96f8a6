"""Responses, subclasses with no state, live objects, and values that are too large."""

import asyncio
import io
import itertools
from types import SimpleNamespace

import httpx
import pytest
from bson import ObjectId
from django.utils.safestring import SafeString
from fastapi import BackgroundTasks, Depends, FastAPI, Request
from redis.asyncio import Redis
from starlette.background import BackgroundTask
from starlette.middleware.sessions import SessionMiddleware
from starlette.responses import (
    FileResponse,
    HTMLResponse,
    JSONResponse,
    RedirectResponse,
    Response,
    StreamingResponse,
)

from asyncguard import Cache, SignedPickle

PAST_PREPARING = 12  # hits, after which memory copies a value in another way


def counted(cache, make, **options):
    loads = []

    @cache.cached(ttl=60, key="value", **options)
    async def get():
        loads.append(None)
        await asyncio.sleep(0)
        return make()

    return get, loads


def state_of(response):
    return type(response), response.status_code, response.headers, response.body, response.background


def with_cookie():
    response = JSONResponse({})
    response.set_cookie("session", "secret")
    return response


@pytest.mark.parametrize(
    "make",
    [
        lambda: JSONResponse({"a": 1}, 201, {"x-source": "upstream"}),
        lambda: HTMLResponse("<p>gone</p>" * 500, 404),
        lambda: RedirectResponse("/there", headers={"cache-control": "public, no-cache"}),
        lambda: Response(memoryview(b"abc"), media_type="image/png"),
    ],
)
async def test_each_caller_gets_a_response_of_its_own(cache, make):
    async with cache:
        get, loads = counted(cache, make)
        for _ in range(PAST_PREPARING):
            response = await get()
            assert state_of(response) == state_of(make())
            response.set_cookie("session", "secret")
    assert len(loads) == 1


@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (with_cookie, {}, "sets a cookie"),
        (lambda: JSONResponse({}, background=BackgroundTask(print)), {}, "background task"),
        (lambda: StreamingResponse(iter([b"a"])), {}, "does not stream"),
        (lambda: StreamingResponse(iter([b"a"])), {"copy": False}, "StreamingResponse"),
        (lambda: FileResponse(__file__), {}, "does not stream"),
        (lambda: JSONResponse({}, 502), {}, "status is 502"),
        (lambda: Response(status_code=304), {}, "status is 304"),
        (lambda: JSONResponse({}), {"copy": False}, "remove copy=False"),
        (lambda: (JSONResponse({}), 1), {"copy": False}, "remove copy=False"),
        (lambda: {"client": object(), "pages": [Response()]}, {"copy": False}, "remove copy=False"),
        (lambda: SimpleNamespace(page=Response()), {"copy": False}, "remove copy=False"),
        (lambda: Response(headers={"Cache-Control": "max-age=5, Private"}), {}, "private or no-store"),
        (lambda: [Response(headers={"Cache-Control": "no-store"})], {}, "private or no-store"),
        (lambda: Response(headers={"Content-Security-Policy": "script-src 'nonce-secret'"}), {}, "a nonce"),
        (with_cookie, {"codec": SignedPickle("k" * 16)}, "sets a cookie"),
        (lambda: {"page": with_cookie()}, {"codec": SignedPickle("k" * 16)}, "sets a cookie"),
    ],
)
async def test_a_response_for_one_request_is_not_cached(make, options, cause, caplog):
    get, loads = counted(Cache(), make, **options)
    assert await get() is not await get()
    assert len(loads) == 2
    assert cause in caplog.text
    assert "secret" not in caplog.text


async def test_a_route_that_returns_a_response_runs_once(on_redis):
    app, loads, tasks, visitors = FastAPI(), [], [], itertools.count()

    async def visit(request: Request, background: BackgroundTasks):
        request.session["visitor"] = visitor = next(visitors)
        background.add_task(tasks.append, visitor)

    async with on_redis() as cache:

        @app.get("/{id}", dependencies=[Depends(visit)])
        @cache.cached(ttl=60)
        async def item(id: int) -> JSONResponse:
            loads.append(id)
            return JSONResponse({"id": id})

        transport = httpx.ASGITransport(SessionMiddleware(app, "key"))
        async with httpx.AsyncClient(transport=transport, base_url="http://site") as client:
            for _ in range(PAST_PREPARING):
                response = await client.get("/1")
                assert (response.json(), len(response.headers.get_list("set-cookie"))) == ({"id": 1}, 1)
    assert (loads, tasks) == ([1], list(range(PAST_PREPARING)))


class DocumentId(ObjectId):
    """As Beanie defines its own."""


class Cents(int):
    def __new__(cls, dollars):
        return super().__new__(cls, dollars * 100)


class Ratio(float):
    pass


class Digest(bytes):
    pass


@pytest.mark.parametrize(
    "value", [SafeString("<b>"), DocumentId(), Cents(3), Ratio(0.5), Digest(b"a")], ids=type
)
async def test_a_subclass_with_no_state_comes_back_as_its_class(cache, value):
    async with cache:
        get, loads = counted(cache, lambda: (value, [value] * 3, {value: 1}))
        for _ in range(PAST_PREPARING):
            alone, items, keys = await get()
            assert [(type(each), each) for each in (alone, *items, *keys)] == [(type(value), value)] * 5
    assert len(loads) == 1


async def test_as_an_argument_a_subclass_is_keyed_by_its_value():
    @Cache().cached(ttl=60)
    async def echo(value):
        return value

    values = [SafeString("a"), SafeString("b"), Cents(1), Cents(2)]
    assert [await echo(value) for value in values] == values


async def test_a_subclass_with_an_attribute_is_refused(caplog):
    value = Ratio(0.5)
    value.unit = "m"
    get, loads = counted(Cache(), lambda: value)
    assert [(await get()).unit, (await get()).unit, len(loads)] == ["m", "m", 2]
    assert "attributes besides its value" in caplog.text


async def test_a_live_client_is_kept_as_it_is(redis, caplog):
    async with Redis.from_url(redis.url) as client, Cache(memory_bytes=1 << 20, verify=1) as cache:
        await client.ping()
        ballast = asyncio.get_running_loop().call_later(60, print, bytes(2 << 20))  # the loop's, not its own
        get, _ = counted(cache, lambda: {"client": client}, copy=False)
        first, *others = [*await asyncio.gather(get(), get()), await get(), await get()]
        assert first["client"] is client
        assert all(other is first for other in others)
        await get.inspect()
        await get.invalidate()
        assert await get() is not first
        ballast.cancel()
    assert not caplog.records


async def test_a_live_object_is_not_kept_for_redis_or_for_callers_that_want_copies(on_redis):
    async with on_redis() as shared, Cache() as local:
        for get, _ in (counted(shared, object, copy=False), counted(local, object)):
            assert await get() is not await get()


@pytest.mark.parametrize("make", [lambda: iter([1]), lambda: (n for n in [1]), io.BytesIO])
async def test_what_one_caller_would_use_up_is_not_kept(make):
    get, _ = counted(Cache(), make, copy=False)
    assert await get() is not await get()


async def test_a_value_past_max_size_is_logged_once(cache, caplog):
    async with cache:
        get, loads = counted(cache, lambda: bytes(9_000_000))
        assert len(await get()) == len(await get()) == 9_000_000
    [message] = caplog.messages
    assert "more than max_size, which is 8,388,608 bytes (key 'value')" in message
    assert len(loads) == 2
