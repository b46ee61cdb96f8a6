"""What a shared page may read in `request.state`: the lifespan's entries, and the tenant."""

from collections import deque
from contextlib import asynccontextmanager
from dataclasses import dataclass
from enum import Enum
from types import SimpleNamespace

import pytest
from fastapi import FastAPI, Request
from msgspec import Struct
from pydantic import BaseModel
from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route

from asyncguard import CacheMiddleware, Rule
from tests.http.support import Origin, visit
from tests.http.test_frameworks import serving


@pytest.mark.parametrize("outermost", [Starlette, FastAPI])
@pytest.mark.parametrize("place", ["route", "mount", "mounted app"])
async def test_middleware_that_gets_no_lifespan_is_told_its_state(cache, place, outermost):
    @asynccontextmanager
    async def lifespan(app):
        yield {"settings": SimpleNamespace(title="Shop"), "site": {"visits": 0}}

    async def page(request: Request):
        request.state.site["visits"] += 1
        return PlainTextResponse(request.state.settings.title)

    shared = ["state:settings", "state:site"]
    caching = [Middleware(CacheMiddleware, cache=cache, rules=[Rule("/page", ttl=60)], shared=shared)]
    route = {
        "route": Route("/page", page, middleware=caching),
        "mount": Mount("", routes=[Route("/page", page)], middleware=caching),
        "mounted app": Mount("", Starlette(routes=[Route("/page", page)], middleware=caching)),
    }[place]
    site = outermost(routes=[route], lifespan=lifespan)
    for run in range(2):
        async with serving(site) as app:
            replies = [await visit(app, f"/page?{run}") for _ in range(2)]
        assert [each.outcome for each in replies] == ["fwd=uri-miss; stored", "hit"]
        assert {each.text for each in replies} == {"Shop"}


@dataclass(slots=True)
class Record:
    name: str


class Packed(Struct):
    name: str


class Model(BaseModel, extra="allow"):
    pass


class Base(DeclarativeBase):
    pass


class Row(Base):
    __tablename__ = "tenants"
    name: Mapped[str] = mapped_column(primary_key=True)


class Nested:
    def __init__(self, name):
        self._details = {"names": [name], "owner": self, "plans": {"a", "b"}}

    @property
    def name(self):
        return self._details["names"][0]


def shop(cache, **rule):
    origin = Origin(lambda request: PlainTextResponse(request.state.tenant.name))
    return CacheMiddleware(origin, cache, [Rule("/", ttl=60, **rule)])


@pytest.mark.parametrize("anyone", [False, True])
@pytest.mark.parametrize("kind", [SimpleNamespace, Record, Packed, Model, Row, Nested])
async def test_each_tenant_has_its_own_page(cache, other_cache, kind, anyone):
    headers = {"authorization": "token"} if anyone else {}
    apps = [shop(worker, anyone=anyone) for worker in (cache, cache, other_cache)]
    replies = [
        await visit(app, "/", headers, state={"tenant": kind(name=name)}) for app in apps for name in "ab"
    ]
    assert [reply.text for reply in replies] == ["a", "b"] * 3
    assert [reply.outcome for reply in replies[2:]] == ["hit"] * 4


async def test_a_request_with_a_tenant_does_not_get_the_page_of_one_without(cache):
    origin = Origin(lambda request: PlainTextResponse(getattr(request.state, "tenant", "none")))
    app = CacheMiddleware(origin, cache, [Rule("/", ttl=60, browser_ttl=5)])
    replies = [await visit(app, state=state) for state in ({}, {}, {"tenant": "acme"})]
    assert [reply.text for reply in replies] == ["none", "none", "acme"]
    assert [reply.headers["cache-control"] for reply in replies[1:]] == ["max-age=5", "private, max-age=5"]


@pytest.mark.parametrize("part", [object(), list(range(1000))])
async def test_a_tenant_that_cannot_go_into_the_key_is_not_shared(cache, part):
    app = shop(cache)
    for name in "ab":
        reply = await visit(app, state={"tenant": SimpleNamespace(name=name, part=part)})
        assert (reply.text, reply.outcome) == (name, 'fwd=uri-miss; detail="state"')


async def test_a_tenant_in_an_entry_of_the_scope_reaches_the_app(cache):
    origin = Origin(lambda request: PlainTextResponse(request.scope["tenant"].name))
    app = CacheMiddleware(origin, cache, [Rule("/", ttl=60)])
    replies = [await visit(app, "/", {"host": name}, tenant=Record(name)) for name in "abab"]
    assert ([reply.text for reply in replies], origin.calls) == (list("abab"), 2)


async def test_tenants_whose_rows_a_commit_has_emptied_stay_apart(cache):
    origin = Origin(lambda request: PlainTextResponse(request.state.tenant.name))
    app, engine = CacheMiddleware(origin, cache, [Rule("/", ttl=60)]), create_engine("sqlite://")
    Row.metadata.create_all(engine)
    with Session(engine) as session:
        session.add_all(rows := [Row(name="ann"), Row(name="bob")])
        session.commit()
        texts = [(await visit(app, state={"tenant": row})).text for row in rows]
    engine.dispose()
    assert texts == ["ann", "bob"]


@pytest.mark.parametrize("key", [Enum("Key", {"CITY": "city"}, type=str).CITY, Record, 7])
async def test_an_entry_whose_key_is_not_plain_text_is_withheld_too(cache, key):
    origin = Origin(lambda request: PlainTextResponse(request.scope["state"][key]))
    app = CacheMiddleware(origin, cache, [Rule("/", ttl=60)])
    assert [(await visit(app, state={key: city})).text for city in ("Ulm", "Graz")] == ["Ulm", "Graz"]


class Masked(str):
    name = property(str.lower)

    def __repr__(self):
        return "***"


class Settings(dict):
    def __init__(self, name):
        self.name = name


class Trail(deque):
    name = property(lambda self: self[0])

    def __init__(self, name):
        super().__init__([name])
        self.kind = "shop"


@pytest.mark.parametrize("kind", [Masked, Settings, Trail])
async def test_tenants_of_a_built_in_types_subclass_stay_apart(cache, kind):
    app = shop(cache)
    replies = [await visit(app, state={"tenant": kind(name)}) for name in "aba"]
    assert ([reply.text for reply in replies], replies[-1].outcome) == (list("aba"), "hit")
