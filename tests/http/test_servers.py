"""Real servers, over real sockets."""

import asyncio
from pathlib import Path

import aiohttp
import pytest

from tests.http.support import expiry
from tests.support import RedisServer, eventually
from tests.support.asgi_server import serve

APP = "tests.http.site:app"


@pytest.fixture(scope="module", params=["uvicorn", "hypercorn", "granian"])
def site(request):
    with RedisServer() as redis, serve(APP, server=request.param, env={"REDIS_URL": redis.url}) as url:
        yield url


@pytest.fixture
async def client(site):
    # Each connection closes after its answer, which must not end the work that follows it.
    async with aiohttp.ClientSession(site, connector=aiohttp.TCPConnector(force_close=True)) as session:
        yield session


async def fetch(client, url, method="GET", **headers):
    async with client.request(method, url, headers=headers) as response:
        return response, await response.text()


async def test_400_requests_for_a_cold_page_over_two_servers_cause_one_call(redis):
    env = {"REDIS_URL": redis.url}
    with serve(APP, env=env) as first, serve(APP, env=env) as second:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as client:
            urls = [f"{first}/cold?takes=0.5", f"{second}/cold?takes=0.5"] * 200
            replies = await asyncio.gather(*(fetch(client, url, host="shop.test") for url in urls))
    assert {(response.status, text) for response, text in replies} == {(200, "call 1")}
    assert redis.client.get("calls:/cold") == b"1"


async def test_miss_hit_head_304_range_and_write(client):
    miss, _ = await fetch(client, "/page")
    hit, text = await fetch(client, "/page")
    assert (text, hit.headers["cache-status"], len(hit.headers.getall("date"))) == (
        "call 1",
        "asyncguard; hit",
        1,
    )
    head, _ = await fetch(client, "/page", "HEAD")
    assert head.headers["content-length"] == "6"
    assert (await fetch(client, "/page", **{"if-none-match": miss.headers["etag"]}))[0].status == 304
    assert (await fetch(client, "/page", range="bytes=-3"))[1] == "l 1"
    assert (await fetch(client, "/page", authorization="x"))[1] == "call 2"
    await fetch(client, "/page", "POST")
    assert (await fetch(client, "/page"))[1] == "call 4"


async def test_a_page_with_a_date_of_its_own_has_one_date(client):
    for method in ("GET", "GET", "POST"):
        assert len((await fetch(client, "/dated?dated", method))[0].headers.getall("date")) == 1


async def test_a_file(client):
    head, _ = await fetch(client, "/file", "HEAD")
    assert head.headers["cache-status"] == "asyncguard; fwd=uri-miss; stored"
    content = await asyncio.to_thread(Path(__file__).with_name("site.py").read_text)
    response, text = await fetch(client, "/file")
    assert (text, response.headers["cache-status"]) == (content, "asyncguard; hit")


async def test_a_stale_page_is_reloaded_after_its_client_has_left(client):
    async def text():
        return (await fetch(client, "/stale?takes=0.1"))[1]

    async def is_reloaded():
        return await text() == "call 2"

    await text()
    await expiry(0.2)
    assert await text() == "call 1"
    await eventually(is_reloaded)


async def test_event_streams(client):
    async with client.get("/events") as first, client.get("/events") as second:
        assert [await response.content.readline() for response in (first, second)] == [b"data: first\n"] * 2


async def test_a_websocket(client):
    async with client.ws_connect("/echo") as websocket:
        await websocket.send_str("hello")
        assert await websocket.receive_str() == "hello"
