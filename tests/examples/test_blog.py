import asyncio
import os
import sys
from importlib import import_module

import httpx
import pytest
from sqlalchemy import event

from tests.support import eventually


@pytest.fixture(params=["redis", "no server"])
def blog(request, redis, tmp_path, monkeypatch):
    monkeypatch.setenv("BLOG_DATABASE", str(tmp_path / "blog.db"))
    monkeypatch.delenv("REDIS_URL", raising=False)
    if request.param == "redis":
        monkeypatch.setenv("REDIS_URL", redis.url)
    monkeypatch.delitem(sys.modules, "examples.blog", raising=False)  # It makes its engines on import.
    blog = import_module("examples.blog")
    blog.cache.configure(redis_timeout=10)
    return blog


@pytest.fixture
async def client(blog):
    client = httpx.AsyncClient(transport=httpx.ASGITransport(blog.app), base_url="http://blog.test")
    async with blog.lifespan(blog.app), client:
        await eventually(lambda: is_whole(blog.post_ids))
        yield client


@pytest.fixture
def selects(blog, client):
    statements, engines = [], [blog.sync_engine, blog.async_engine.sync_engine]

    def note(connection, cursor, statement, *rest):
        if statement.startswith("SELECT"):
            statements.append(statement)

    for engine in engines:
        event.listen(engine, "before_cursor_execute", note)
    yield statements
    for engine in engines:
        event.remove(engine, "before_cursor_execute", note)


async def is_whole(ids):
    return (await ids.info()).whole


async def publish(client, author, title="Hello"):
    response = await client.post("/posts", json={"author": author, "title": title})
    assert response.status_code == 201
    return response.json()


async def listed(client, author, page=1):
    response = await client.get("/posts", params={"author": author, "page": page})
    return [post["id"] for post in response.json()]


async def test_a_burst_on_the_async_route_is_one_query(client, selects, redis):
    post = await publish(client, "ann")
    responses = await asyncio.gather(*(client.get("/posts/1") for _ in range(50)))
    assert [response.json() for response in responses] == [post] * 50
    assert len(selects) == 1
    assert redis.client.exists("blog:post:1") == ("REDIS_URL" in os.environ)


async def test_a_burst_on_the_sync_route_is_one_query(client, selects):
    await publish(client, "ann")
    assert await asyncio.gather(*(listed(client, "ann") for _ in range(100))) == [[1]] * 100
    assert len(selects) == 1


async def test_a_404_needs_no_query_and_ends_when_the_post_exists(client, selects):
    for _ in range(5):
        response = await client.get("/posts/1")
        assert (response.status_code, response.json()) == (404, {"detail": "Not Found"})
    assert selects == []
    post = await publish(client, "ann")
    assert (await client.get("/posts/1")).json() == post


async def test_a_new_post_drops_every_page_of_its_author_and_no_other(client, selects):
    for _ in range(10):
        await publish(client, "ann")
    assert await listed(client, "ann") == list(range(10, 0, -1))
    assert await listed(client, "ann", page=2) == await listed(client, "bob") == []
    await publish(client, "ann")
    selects.clear()
    assert await listed(client, "ann") == list(range(11, 1, -1))
    assert await listed(client, "ann", page=2) == [1]
    assert await listed(client, "bob") == []
    assert len(selects) == 2


@pytest.mark.parametrize("author", ["ann", "a:b {c} 100% é"])
async def test_the_sync_route_that_deletes_drops_the_post_and_its_pages(client, author):
    await publish(client, author)
    assert (await client.get("/posts/1")).status_code == 200
    assert await listed(client, author) == [1]
    assert (await client.delete("/posts/1")).status_code == 204
    assert (await client.get("/posts/1")).status_code == 404
    assert await listed(client, author) == []
