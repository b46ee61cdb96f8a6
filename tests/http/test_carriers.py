"""Whatever carries a visitor's data to the app, no other visitor gets it, and the log has the cure."""

import asyncio
import io
import json
import random
import re
import secrets
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import Annotated

import pytest
from fastapi import Cookie, Depends, FastAPI, Header
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.authentication import AuthCredentials, UnauthenticatedUser
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from asyncguard import Cache, CacheMiddleware, Rule
from tests.http.support import Origin, visit
from tests.http.test_frameworks import serving

CITY = ContextVar("city")
LASTING = {"cache-control": "max-age=60"}
ttls = pytest.mark.parametrize("ttl", [60, None])


def site(cache, read, *, ttl=60, vary=(), anyone=False, **options):
    origin = Origin(lambda request: PlainTextResponse(str(read(request)), headers=LASTING))
    return CacheMiddleware(origin, cache, [Rule("/", ttl=ttl, vary=vary, anyone=anyone)], **options)


def carrying(app, carrier, value, headers=()):
    """A request in which outer middleware has left the value."""

    async def outer(scope, receive, send):
        place, _, name = carrier.partition(":")
        if place == "context":
            CITY.set(value)
        else:
            (scope["state"] if place == "state" else scope)[name] = value
        await app(scope, receive, send)

    return visit(outer, "/", headers, state={})


def guest(secret):
    user = UnauthenticatedUser()
    user.city = secret
    return user


SHAPES = {
    "text": (str, str),
    "list": (lambda secret: [secret], lambda value: value[0]),
    "dict": (lambda secret: {"city": secret}, lambda value: value["city"]),
    "object": (lambda secret: SimpleNamespace(city=secret), lambda value: value.city),
    "lambda": (lambda secret: lambda: secret, lambda value: value()),
    "partial": (lambda secret: partial(str, secret), lambda value: value()),
    "closeable": (io.StringIO, lambda value: value.getvalue()),
    "guest": (guest, lambda value: value.city),
    "scopes": (lambda secret: AuthCredentials([secret]), lambda value: value.scopes[0]),
}
CARRIERS = [
    "state:city",
    "state:tenant",
    "scope:city",
    "scope:auth",
    "scope:user",
    "scope:session",
    "context:city",
]
WAYS = [
    lambda entries, name: entries[name],
    lambda entries, name: entries.get(name),
    lambda entries, name: entries.setdefault(name, None),
    lambda entries, name: dict(entries)[name],
    lambda entries, name: entries.copy().pop(name),
    lambda entries, name: next(value for each, value in entries.items() if each == name),
]


def value_in(request, carrier, way=WAYS[0]):
    place, _, name = carrier.partition(":")
    if place == "context":
        return CITY.get()
    return way(request.scope["state"] if place == "state" else request.scope, name)


@ttls
@pytest.mark.parametrize("carrier", CARRIERS)
async def test_each_visitor_gets_their_own_in_every_shape(carrier, ttl):
    for make, unwrap in SHAPES.values():
        for way in WAYS:
            async with Cache() as cache:
                app = site(cache, lambda request: unwrap(value_in(request, carrier, way)), ttl=ttl)  # noqa: B023
                replies = [await carrying(app, carrier, make(city)) for city in ("Ulm", "Graz", "Ulm")]
                assert [reply.text for reply in replies] == ["Ulm", "Graz", "Ulm"]


def reachable(value, depth=0):
    """All the text that a page can get out of a value."""
    if depth > 4 or value is None or isinstance(value, str | bytes | int):
        return repr(value)
    if isinstance(value, dict):
        inner = list(value.values())
    elif isinstance(value, list | tuple):
        inner = list(value)
    elif isinstance(value, io.StringIO):
        inner = [value.getvalue()]
    else:
        inner = [value()] if callable(value) else list(getattr(value, "__dict__", {}).values())
    return " ".join(reachable(each, depth + 1) for each in inner)


@pytest.mark.parametrize("seed", range(40))
async def test_a_page_that_prints_all_it_can_reach_shows_no_other_visitor(cache, seed):
    chance, outcomes = random.Random(seed), []
    places = ["headers", "state", "city", "auth", "user", "session", "client", "query_string"]
    printed = chance.sample(places, chance.choice([1, 3, len(places)]))
    app = site(
        cache,
        lambda request: reachable([CITY.get(None), *map(request.scope.get, printed)]),
        ttl=(ttl := chance.choice([60, 60, None])),
        anyone=chance.random() < 0.3,
        vary=chance.sample(["state:city", "scope:city", CITY, "cookie:lang"], chance.randrange(3)),
        shared=chance.choice([[], ["client"]]),
    )
    in_headers = ["x-datadog-tags", "tracestate", "baggage", "x-request-id", "x-foo", "cookie"]
    in_headers += ["user-agent"] if ttl else []  # With no ttl, the app must name it in Vary.

    async def visitor(number):
        secret, carrier = f"secret{number}x", chance.choice([*CARRIERS, *in_headers, "client", "", "", ""])
        if carrier in CARRIERS:
            reply = await carrying(app, carrier, chance.choice(list(SHAPES.values()))[0](secret))
        elif carrier in in_headers:
            value = chance.choice(["_ga={}", "lang={}", "{}"]).format(secret)
            reply = await visit(app, "/", {carrier: value}, state={}, client=None)
        else:
            reply = await visit(app, state={}, client=(secret, 1) if carrier else None)
        outcomes.append(reply.outcome)
        assert set(re.findall(r"secret\d+x", reply.text)) <= {secret}, (carrier, reply.outcome, reply.text)

    for round_ in range(20):
        await asyncio.gather(*(visitor(round_ * 5 + each) for each in range(5)))
        if round_ % 2:
            await cache.clear()
    if "client" not in printed:
        assert any(outcome == "hit" or "collapsed" in outcome for outcome in outcomes)


@ttls
@pytest.mark.parametrize("absent", [{}, {"account": None}, {"account": False}])
async def test_an_entry_that_only_some_requests_have(cache, ttl, absent):
    app = site(cache, lambda request: getattr(request.state, "account", None) or "guest", ttl=ttl)
    states = [absent, {"account": "ann"}, {"account": True}, {"account": "bob"}, absent]
    replies = [await visit(app, state=dict(state)) for state in states]
    assert [reply.text for reply in replies] == ["guest", "ann", "True", "bob", "guest"]
    assert replies[-1].outcome == "hit"


@ttls
@pytest.mark.parametrize("carrier", ["state:city", "scope:city"])
async def test_an_entry_that_no_page_reads_costs_no_hit(cache, carrier, ttl, caplog):
    app = site(cache, lambda request: "page", ttl=ttl)
    replies = [await carrying(app, carrier, city) for city in ("Ulm", "Graz")]
    assert (replies[1].outcome, caplog.messages) == ("hit", [])
    assert value_in(replies[0], carrier) == "Ulm"  # as outer middleware finds it afterwards


def counted(cache):
    (stats,) = cache.stats().loaders.values()
    return {**stats.bypassed, **stats.unstored}


@ttls
@pytest.mark.parametrize("option", ["vary", "shared"])
@pytest.mark.parametrize(
    ("carrier", "reason"),
    [("state:city", "state"), ("scope:city", "scope"), ("context:city", "context:city")],
)
async def test_following_the_log_gives_hits(cache, caplog, carrier, reason, option, ttl):
    read = partial(value_in, carrier=carrier)
    app = site(cache, read, ttl=ttl)
    for _ in range(3):
        assert (await carrying(app, carrier, "Ulm")).outcome != "hit"
    (line,) = caplog.messages
    assert counted(cache)[reason] >= 1

    app = site(cache, read, ttl=ttl, **{option: json.loads(re.search(rf"{option}=(\[.*?\])", line)[1])})
    cities = ["Ulm", "Graz" if option == "vary" else "Ulm"] * 2
    replies = [await carrying(app, carrier, city) for city in cities]
    assert [reply.text for reply in replies] == cities
    assert ([reply.outcome for reply in replies[2:]], len(caplog.messages)) == (["hit"] * 2, 1)


@ttls
async def test_following_the_log_about_the_address_gives_hits(cache, caplog, ttl):
    app = site(cache, lambda request: request.client.host, ttl=ttl)
    assert [(await visit(app, client=(host, 1))).text for host in ("192.0.2.1", "::1")] == [
        "192.0.2.1",
        "::1",
    ]
    (line,) = caplog.messages
    assert counted(cache)["client"] == 1
    shared = json.loads(re.search(r"shared=(\[.*?\])", line)[1])
    app = site(cache, lambda request: request.client.host, ttl=ttl, shared=shared)
    replies = [await visit(app, client=(host, 1)) for host in ("192.0.2.1", "192.0.2.2")]
    assert ([reply.text for reply in replies], replies[1].outcome) == (["unknown"] * 2, "hit")


@ttls
@pytest.mark.parametrize("hosts", [("192.0.2.1", "192.0.2.6"), ("192.0.2.6", "192.0.2.1")])
@pytest.mark.parametrize(
    "is_refused",
    [
        lambda request: request.client.host == "192.0.2.6",
        lambda request: re.match(r".*\.6", request.client.host),
        lambda request: request.scope["client"][0] in {"192.0.2.6"},
        lambda request: request.scope["client"][0].endswith(".6"),
        lambda request: f"<{request.scope['client'][0]}>" == "<192.0.2.6>",
        lambda request: "ip:" + request.scope["client"][0] == "ip:192.0.2.6",
    ],
)
async def test_a_refused_address_is_refused(ttl, hosts, is_refused):
    origin = Origin(lambda request: PlainTextResponse("", 403 if is_refused(request) else 200, LASTING))
    async with Cache() as cache:
        app = CacheMiddleware(origin, cache, [Rule("/", ttl=ttl)])
        for host in hosts * 2:
            assert (await visit(app, client=(host, 1))).status == (403 if host == "192.0.2.6" else 200)


@ttls
async def test_an_address_that_is_printed_without_a_sign(cache, ttl):
    app = site(cache, lambda request: json.dumps([request.scope["client"][0]]), ttl=ttl)
    for host in ("192.0.2.1", "192.0.2.2"):
        assert (await visit(app, client=(host, 1))).text == f'["{host}"]'


@ttls
@pytest.mark.parametrize("carrier", ["state:city", "scope:city", "context:city", "client"])
async def test_one_middleware_inside_another_shares_no_more(cache, other_cache, carrier, ttl):
    if carrier == "client":
        inner = site(other_cache, lambda request: request.client.host.upper(), ttl=ttl)
    else:
        inner = site(other_cache, partial(value_in, carrier=carrier), ttl=ttl)
    app = CacheMiddleware(inner, cache, [Rule("/{rest:path}", ttl=60)])
    for city in ("ULM", "GRAZ"):
        reply = visit(app, client=(city, 1)) if carrier == "client" else carrying(app, carrier, city)
        assert (await reply).text == city


async def test_two_variables_with_one_name_are_kept_apart(cache):
    first, second = ContextVar("name"), ContextVar("name")
    app = site(cache, lambda request: first.get() + second.get(), vary=[first, second])
    for text, is_hit in (("ab", False), ("ba", False), ("ab", True)):
        first.set(text[0])
        second.set(text[1])
        reply = await visit(app)
        assert (reply.text, reply.outcome == "hit") == (text, is_hit)


@pytest.mark.parametrize("name", ["correlation_id", "current_context", "current_scope"])
async def test_a_variable_is_not_trusted_for_having_a_tracers_name(cache, name):
    ContextVar(name).set("ann")
    assert (await visit(site(cache, str))).outcome == f'fwd=bypass; detail="context {name}"'


async def test_what_was_set_before_any_request_describes_nobody():
    early, late = ContextVar("early"), ContextVar("late")
    early.set("a")
    cache = Cache()
    late.set("b")

    @asynccontextmanager
    async def lifespan(app):
        async with cache:
            yield

    page = Route("/", lambda request: PlainTextResponse(early.get() + late.get()))
    whole = CacheMiddleware(Starlette(routes=[page], lifespan=lifespan), cache, [Rule("/", ttl=60)])
    async with serving(whole) as app:
        assert [(await visit(app)).outcome for _ in range(2)][1] == "hit"
        late.set("c")
        assert (await visit(app)).text == "ac"


@pytest.mark.parametrize("holds_more", [False, True])
async def test_a_variable_that_holds_the_partition_and_no_more(holds_more):
    async with Cache(partition=lambda: CITY.get()[0]) as cache:
        app = site(cache, lambda request: CITY.get())
        values = ["a1", "b1", "a2"] if holds_more else ["a", "b", "a"]
        replies = [await carrying(app, "context:city", value) for value in values]
        assert ([reply.text for reply in replies], replies[2].outcome == "hit") == (values, not holds_more)


@pytest.mark.parametrize("place", ["outside", "inside"])
@pytest.mark.parametrize("header", ["content-security-policy", "content-security-policy-report-only"])
async def test_each_visitor_gets_a_nonce_that_matches(cache, place, header, caplog):
    nonces = iter(range(100))

    def with_a_nonce(app):
        async def middleware(scope, receive, send):
            async def send_policy(message):
                if message["type"] == "http.response.start":
                    message["headers"].append((header.encode(), f"script-src 'nonce-{nonce}'".encode()))
                await send(message)

            token = CITY.set(nonce := f"n{next(nonces)}")
            await app(scope, receive, send_policy)
            CITY.reset(token)

        return middleware

    page, rules = Origin(lambda request: PlainTextResponse(CITY.get())), [Rule("/", ttl=60)]
    if place == "inside":
        app = CacheMiddleware(with_a_nonce(page), cache, rules)
    else:
        app = with_a_nonce(CacheMiddleware(page, cache, rules))
    replies = await asyncio.gather(*(visit(app) for _ in range(3)))
    replies.append(await visit(app))
    assert all(reply.headers[header] == f"script-src 'nonce-{reply.text}'" for reply in replies)
    assert (len({reply.text for reply in replies}), len(caplog.messages)) == (4, 1)
    assert ("nonce" if place == "inside" else "context:city") in counted(cache)


class Device(BaseModel):
    user_agent: str = ""


@pytest.mark.parametrize("by", ["page", "rule"])
@pytest.mark.parametrize("path", ["/header", "/dependency", "/model", "/cookie"])
async def test_what_an_endpoint_declares_joins_its_key(cache, by, path):
    app = FastAPI()
    app.add_middleware(CacheMiddleware, cache=cache, rules=[Rule("/{name}", ttl=60)] if by == "rule" else [])
    page = cache.page(ttl=60) if by == "page" else lambda endpoint: endpoint

    async def agent(name: Annotated[str, Header(alias="User-Agent")]):
        return name

    @app.get("/header")
    @page
    async def header(user_agent: str = Header()):
        return user_agent

    @app.get("/dependency")
    @page
    async def dependency(name: Annotated[str, Depends(agent)]):
        return name

    @app.get("/model")
    @page
    async def model(device: Annotated[Device, Header()]):
        return device.user_agent

    @app.get("/cookie")
    @page
    async def cookie(layout: Annotated[str, Cookie()] = ""):
        return layout

    @app.get("/plain")
    @page
    async def plain(authorization: Annotated[str, Header()] = ""): ...

    for number, name in enumerate(["desktop", "phone"] * 2):
        reply = await visit(
            app, path, {"cookie": f"layout={name}"} if path == "/cookie" else {"user-agent": name}
        )
        assert (reply.text, reply.outcome == "hit") == (f'"{name}"', number > 1)
    assert [(await visit(app, "/plain", {"user-agent": name})).outcome for name in "ab"][1] == "hit"
    assert (await visit(app, "/plain", {"authorization": "a"})).outcome.startswith("fwd=bypass")


@ttls
@pytest.mark.parametrize(
    "name", ["x-datadog-tags", "tracestate", "newrelic", "x-amzn-trace-id", "x-request-id", "fly-tracestate"]
)
async def test_a_tracing_header_that_names_a_user_makes_no_shared_page(cache, name, ttl):
    app = site(cache, lambda request: request.headers.get(name, "").rpartition("=")[2], ttl=ttl)
    await visit(app, "/", {name: "_dd.p.usr.id=ann"})
    assert (await visit(app)).text == ""


async def test_names_as_users_type_them(cache):
    app = site(cache, lambda request: request.state.city, vary=" State: city ", shared=" Client")
    assert [(await carrying(app, "state:city", "Ulm")).outcome for _ in range(2)][1] == "hit"
    assert (
        await carrying(site(cache, lambda request: CITY.get(), vary=CITY), "context:", "Ulm")
    ).text == "Ulm"


@pytest.mark.parametrize(
    "options", [{"shared": ["pool"]}, {"shared": [1]}, {"shared": None}, {"vary": ["state:"]}]
)
def test_names_that_make_no_sense(options):
    with pytest.raises((TypeError, ValueError), match="state:"):
        site(Cache(), str, **options)


@ttls
@pytest.mark.parametrize("shared", [[], ["state:csrf"]])
async def test_a_page_that_shows_a_token_which_it_has_left_in_the_state(cache, caplog, ttl, shared):
    def new_token(request):
        request.state.csrf = secrets.token_urlsafe()
        return request.state.csrf

    app, cookies = site(cache, new_token, ttl=ttl, shared=shared), []

    async def outer(scope, receive, send):
        await app(scope, receive, send)
        cookies.append(scope["state"].get("csrf"))

    pages = [(await visit(outer, "/", state={})).body.decode() for _ in range(3)]
    assert pages == ([cookies[0]] * 3 if shared else cookies)
    assert ('shared=["state:csrf"]' in caplog.text) is not bool(shared)
