from __future__ import annotations

import asyncio
import threading
from typing import Annotated
from uuid import UUID

import httpx
import pytest
from fastapi import Depends, FastAPI, Header, HTTPException, Query
from pydantic import BaseModel

from asyncguard import Cache
from tests.support import eventually


class Item(BaseModel):
    id: UUID
    name: str


class Session:
    pass


def session() -> Session:
    return Session()


def user(name: Annotated[str, Header()]) -> str:
    return name


Db = Annotated[Session, Depends(session)]


def client(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")


def build(decorate):
    app = FastAPI()

    @app.get("/async/{id}")
    @decorate(ignore="db")
    async def read_async(id: UUID, db: Db, q: Annotated[str, Query(max_length=3)] = "") -> Item:
        """Described."""
        return Item(id=id, name=q)

    @app.get("/plain/{id}")
    @decorate(ignore="db")
    def read_plain(id: UUID, db: Db, who: str = Depends(user)) -> list[Item]:
        return [Item(id=id, name=who)]

    class Service:
        @decorate(ignore="self")
        async def described(self, id: UUID) -> Item:
            """A method's own text."""
            return Item(id=id, name="method")

        @decorate(ignore="self")
        def bare(self, id: UUID) -> Item:
            return Item(id=id, name="method")

    service = Service()
    app.get("/described/{id}")(service.described)
    app.get("/bare/{id}")(service.bare)

    @app.get("/dependent/{id}")
    def dependent(item: Item = Depends(service.described)) -> Item:  # noqa: B008
        return item

    return app


async def test_the_schema_and_the_responses_are_unchanged():
    cache = Cache()
    plain, cached = build(lambda **_: lambda f: f), build(lambda **options: cache.cached(ttl=60, **options))
    assert cached.openapi() == plain.openapi()
    for route in 2 * ["async", "plain", "described", "bare", "dependent"]:
        bodies = []
        for app in (plain, cached):
            async with client(app) as http:
                response = await http.get(f"/{route}/{UUID(int=1)}", headers={"name": "ann"})
                bodies.append(response.raise_for_status().json())
        assert bodies[0] == bodies[1]


async def test_a_dependency_in_the_key_keeps_users_apart_and_invalidating_needs_no_session(cache):
    app, loads = FastAPI(), []

    @app.get("/{id}")
    @cache.cached(ttl=60, ignore="db")
    async def read(id: int, db: Db, who: str = Depends(user)):
        loads.append(who)
        return who

    async with client(app) as http:
        for name in ("ann", "ann", "bob"):
            assert (await http.get("/1", headers={"name": name})).json() == name
        await read.invalidate(1, "ann")
        for name in ("ann", "bob"):
            await http.get("/1", headers={"name": name})
    assert loads == ["ann", "bob", "ann"]


@pytest.mark.parametrize(("status", "expected_loads"), [(404, 1), (403, 100)])
async def test_a_routes_404_is_cached_and_its_403_is_not(cache, status, expected_loads):
    app, loads = FastAPI(), []

    @app.get("/{id}")
    @cache.cached(ttl=60, not_found=HTTPException(404, "No"))
    def read(id: int):
        loads.append(id)
        raise HTTPException(status, "No")

    async with client(app) as http:
        for _ in range(100):
            response = await http.get("/1")
            assert (response.status_code, response.json()) == (status, {"detail": "No"})
    assert len(loads) == expected_loads


async def test_more_sync_routes_than_threads_on_one_cold_key_cause_one_load(cache):
    app, entered, loads, finish = FastAPI(), [], [], threading.Event()

    @cache.cached(ttl=60)
    def get():
        loads.append(1)
        assert finish.wait(30)
        return "row"

    @app.get("/")
    def read():
        entered.append(1)
        return get()

    async with client(app) as http:
        requests = asyncio.gather(*(http.get("/") for _ in range(100)))
        await eventually(lambda: len(entered) == 40, within=30)
        finish.set()
        assert [response.json() for response in await requests] == ["row"] * 100
    assert len(loads) == 1


async def test_with_no_lifespan_a_sync_route_still_runs_async_code_in_the_apps_loop(cache):
    app, loops = FastAPI(), []

    async def source():
        loops.append(asyncio.get_running_loop())
        yield 1

    @cache.cached(ttl=60, bloom=cache.bloom("ids", capacity=10, source=source))
    async def get(id: int):
        loops.append(asyncio.get_running_loop())
        return id

    app.get("/")(lambda: get.sync(1))
    async with client(app) as http:
        assert (await http.get("/")).json() == 1
    await eventually(lambda: len(loops) == 2, within=30)
    assert set(loops) == {asyncio.get_running_loop()}


async def test_a_bypass_in_a_dependency_needs_async_def(cache):
    rows, app = ["old"], FastAPI()

    @cache.cached(ttl=60)
    async def get():
        return rows[0]

    async def in_the_task():
        with cache.bypass():
            yield

    def in_a_thread():
        with cache.bypass():
            yield

    app.get("/async", dependencies=[Depends(in_the_task)])(get)
    app.get("/plain", dependencies=[Depends(in_a_thread)])(get)
    await get()
    rows[0] = "new"
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test") as client:
        assert (await client.get("/async")).json() == "new"
        with pytest.raises(RuntimeError, match="write async def"):
            await client.get("/plain")


async def test_a_lifespan_that_hides_the_apps_own_start_up_is_logged(caplog):
    cache = Cache()
    app = FastAPI(lifespan=cache.lifespan)
    async with cache.lifespan(app):
        assert "on_event" not in caplog.text
    app.router.on_startup.append(print)
    async with cache.lifespan(app):
        assert "on_event handlers do not run" in caplog.text
