"""`@cache.page`, and what else follows from seeing an app's routes."""

import asyncio
from contextlib import asynccontextmanager
from typing import Annotated
from uuid import UUID, uuid4

import pytest
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Path, Security
from fastapi.security import APIKeyCookie, APIKeyHeader, APIKeyQuery, HTTPBearer
from starlette.applications import Starlette
from starlette.endpoints import HTTPEndpoint
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse
from starlette.routing import Host, Mount, Route, Router

from asyncguard import Cache, CacheMiddleware, Rule
from tests.http.support import Origin, get, waiting


async def is_cached(app, url, headers=(), **scope):
    await get(app, url, headers, **scope)
    return await is_hit(app, url, headers, **scope)


async def is_hit(app, url, headers=(), **scope):
    return (await get(app, url, headers, **scope)).headers.get("cache-status") == "asyncguard; hit"


async def start(app):
    """The app's answer to the start of a lifespan. Like a server, it makes nothing of an exception."""
    events, sent = [{"type": "lifespan.shutdown"}, {"type": "lifespan.startup"}], []

    async def receive():
        return events.pop()

    async def send(message):
        sent.append(message)

    await asyncio.gather(app({"type": "lifespan", "state": {}}, receive, send), return_exceptions=True)
    return sent[0]


def endpoint():
    async def respond(request):
        return PlainTextResponse(repr(request.path_params))

    return respond


def served(cache, rules=None, **options):
    app = FastAPI(**options)
    app.add_middleware(CacheMiddleware, cache=cache, rules=rules)
    return app


@pytest.mark.parametrize("place", ["added", "around", "mount", "mounted app"])
@pytest.mark.parametrize("is_above", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
async def test_a_page_is_found_through_routers_and_mounts(cache, caplog, place, is_above, is_async):
    def plain(id: int):
        return id

    async def awaited(id: int):
        return id

    inner, outer, api = APIRouter(prefix="/items"), APIRouter(), FastAPI()
    first, second = cache.page(ttl=60, tags=["item:{id}"]), inner.get("/{id}")
    first, second = (second, first) if is_above else (first, second)
    second(first(awaited if is_async else plain))
    outer.include_router(inner, prefix="/v1")
    api.include_router(outer)
    ours = [Middleware(CacheMiddleware, cache=cache)]
    if place == "mounted app":
        api.add_middleware(CacheMiddleware, cache=cache)
    mount = Mount("/api", api, middleware=ours if place == "mount" else None)
    app = Starlette(routes=[mount], middleware=ours if place == "added" else None, lifespan=cache.lifespan)
    app = CacheMiddleware(app, cache) if place == "around" else app
    assert (await start(app))["type"] == "lifespan.startup.complete"
    assert await is_cached(app, "/api/v1/items/007")
    assert (await get(app, "/api/v1/items/007")).text == "7"
    await cache.invalidate_tags("item:7")
    assert not await is_hit(app, "/api/v1/items/007")
    await cache.invalidate_path("/api/v1/items/7")
    assert not await is_hit(app, "/api/v1/items/007")
    assert "cache-status" not in (await get(app, "/api/openapi.json")).headers
    assert not caplog.messages


async def test_a_page_covers_exactly_its_route(cache):
    app = served(cache)
    app.get("/items/export")(lambda: "export")
    app.put("/items/{id}")(lambda id: id)
    app.mount("/items/static", Origin())
    app.get("/items/{id:path}")(cache.page(ttl=60)(lambda id: id))
    assert await is_cached(app, "/items/1")
    assert not await is_cached(app, "/items/export")
    assert not await is_cached(app, "/items/static/a")
    assert (await get(app, "/items/1", method="HEAD")).status == (
        await get(app, "/items/2", method="HEAD")
    ).status
    await get(app, "/items/1", method="PUT")
    assert not await is_hit(app, "/items/1")


async def test_classes_hosts_and_the_parameters_of_mounts(cache):
    @cache.page(ttl=60, tags=["{shop}:{lang}:{id}"])
    class Item(HTTPEndpoint):
        def get(self, request):
            return PlainTextResponse(repr(request.path_params))

    class Child(Item): ...

    class ByMethod(HTTPEndpoint):
        @cache.page(ttl=60)
        async def get(self, request):
            return PlainTextResponse("")

    routes = [Route("/child", Child), Route("/method", ByMethod), Route("/{id:int}", Item)]
    shops = Host("{shop}.test", Router([Mount("/{lang}", routes=routes)]))
    app = CacheMiddleware(Starlette(routes=[shops, Route("/en/1", endpoint())]), cache)
    assert await is_cached(app, "/en/1", {"host": "a.test"})
    assert await is_cached(app, "/en/1", {"host": "b.test:8000"})
    assert await is_hit(app, "/en/1", {"host": "a.test"}, method="HEAD")
    assert await is_cached(app, "/en/method")
    assert not await is_cached(app, "/en/child")
    assert not await is_cached(app, "/en/1", {"host": "elsewhere"})
    await cache.invalidate_tags("a:en:1")
    assert not await is_hit(app, "/en/1", {"host": "a.test"})
    assert await is_hit(app, "/en/1", {"host": "b.test:8000"})


async def test_a_host_may_hold_a_number_of_any_size(cache):
    route = Route("/", cache.page(ttl=60, tags=["{shop}"])(endpoint()))
    app = CacheMiddleware(Router([Host("{shop:int}.test", Router([route]))]), cache)
    assert await is_cached(app, "/", {"host": f"{2**64}.test"})


async def test_a_parameter_hides_a_mounts_of_the_same_name(cache):
    route = Route("/{id:int}", cache.page(ttl=60, tags=["{id}"])(endpoint()))
    app = CacheMiddleware(Router([Mount("/{id}", routes=[route])]), cache)
    assert await is_cached(app, "/a/1")
    assert (await get(app, "/a/1")).scope["path_params"] == {"id": 1}


async def test_a_filter_gets_typed_ids_and_a_refused_value_goes_to_the_app(cache):
    ids, known = cache.bloom("ids", capacity=100, error_rate=1e-6), uuid4()
    await ids.rebuild([7, known])
    app = served(cache)

    @app.get("/n/{id}")
    @cache.page(ttl=60, bloom=ids)
    async def number(id: Annotated[int, Path(gt=0)]): ...

    def find(id: UUID): ...

    @app.get("/u/{id}", dependencies=[Depends(find)])
    @cache.page(ttl=60, bloom=ids)
    async def by_dependency(): ...

    urls = ["/n/+07", "/n/8", "/n/x", "/n/0", f"/u/{known.hex.upper()}", f"/u/{uuid4()}", "/u/x"]
    assert [(await get(app, url)).status for url in urls] == [200, 404, 422, 422, 200, 404, 422]
    assert (await get(app, "/n/x")).outcome == 'fwd=bypass; detail="path"'


async def test_a_page_comes_before_rules_and_before_an_outer_middleware(cache):
    def guarded(app):
        async def check(scope, receive, send):
            checks.append(scope["path"])
            await app(scope, receive, send)

        return check

    checks, page = [], cache.page(ttl=60)(endpoint())
    inner = Mount(
        "/in",
        routes=[Route("/", page)],
        middleware=[Middleware(guarded), Middleware(CacheMiddleware, cache=cache)],
    )
    app = CacheMiddleware(Router([inner, Route("/out", page)]), cache, [Rule("/out", ttl=0)])
    assert await is_cached(app, "/out") and await is_cached(app, "/in/")
    assert len(checks) == 2


async def test_a_page_is_found_under_the_root_path_of_a_wrapped_app(cache):
    api = FastAPI()
    api.root_path = "/api"  # as FastAPI(root_path=) does, which newer versions deprecate
    app = CacheMiddleware(api, cache)
    api.get("/a")(cache.page(ttl=60)(lambda: 1))
    assert await is_cached(app, "/a") and await is_cached(app, "/api/a")


async def test_another_routes_response_is_not_stored_as_the_page(cache):
    def rewriting(app):
        async def rewrite(scope, receive, send):
            scope["path"] = "/other"
            await app(scope, receive, send)

        return rewrite

    routes = [Route("/page", cache.page(ttl=60)(endpoint())), Route("/other", endpoint())]
    assert not await is_cached(CacheMiddleware(rewriting(Router(routes)), cache), "/page")


@pytest.mark.parametrize("options", [{}, {"anyone": True}, {"vary": ["authorization", "x-k", "cookie"]}])
@pytest.mark.parametrize("is_required", [False, True])
@pytest.mark.parametrize(
    ("make", "url", "headers"),
    [
        (HTTPBearer, "/a", {"authorization": "Bearer 1"}),
        (lambda **more: APIKeyHeader(name="X-K", **more), "/a", {"x-k": "1"}),
        (lambda **more: APIKeyCookie(name="_ga", **more), "/a", {"cookie": "_ga=1"}),
        (lambda **more: APIKeyQuery(name="k", **more), "/a?k=1", {}),
    ],
)
async def test_a_hit_never_skips_a_security_dependency(
    cache, caplog, make, url, headers, is_required, options
):
    scheme, is_revoked = make(auto_error=is_required), False

    def check(credential: Annotated[object, Security(scheme)]):
        if credential and is_revoked:
            raise HTTPException(403)

    app, router = served(cache), APIRouter()
    router.get("/a")(cache.page(ttl=60, **options)(lambda: 1))
    app.include_router(router, dependencies=[Depends(check)])
    assert (await get(app, url, headers)).status == 200
    assert await is_cached(app, "/a") != is_required
    is_revoked = True
    assert (await get(app, url, headers)).status == 403
    assert ("security dependency" in caplog.text) == is_required


@pytest.mark.parametrize("mistake", ["no middleware", "another cache", "not a GET", "no route"])
async def test_a_page_that_is_not_served_is_reported_at_start_up(cache, caplog, mistake):
    app = FastAPI(lifespan=cache.lifespan) if mistake == "no middleware" else served(cache)
    declare = (Cache() if mistake == "another cache" else cache).page(ttl=60)
    if mistake == "no route":
        page = declare(endpoint())
    else:
        page = declare((app.post if mistake == "not a GET" else app.get)("/")(lambda: 1))
    await start(app)
    assert [page.__qualname__ in message for message in caplog.messages] == [True]


async def test_a_route_that_the_lifespan_adds_is_found(cache, caplog):
    @asynccontextmanager
    async def lifespan(app):
        app.get("/late")(cache.page(ttl=60)(lambda: 1))
        yield

    await start(app := served(cache, lifespan=lifespan))
    assert await is_cached(app, "/late")
    assert not caplog.messages


def test_a_declaration_that_cannot_work():
    page = Cache().page
    with pytest.raises(TypeError, match="ttl"):
        page(ttl="60")
    with pytest.raises(TypeError, match="HTTPEndpoint"):
        page(ttl=60)(dict)
    with pytest.raises(ValueError, match="already"):
        page(ttl=60)(page(ttl=60)(endpoint()))


@pytest.mark.parametrize("is_mounted", [False, True])
@pytest.mark.parametrize(
    ("options", "tag", "message"),
    [
        ({"rules": [Rule("/{id}"), Rule("/me")]}, "a", "never apply"),
        ({"ignore_header": []}, "a", "ignore_header"),
        ({"version": 1.5}, "a", "version"),
        ({}, "{name}", "(/{id}): "),
    ],
)
async def test_a_wrong_option_stops_the_server(cache, options, tag, message, is_mounted):
    app = Starlette(routes=[Route("/{id}", cache.page(ttl=60, tags=[tag])(endpoint()))])
    app.add_middleware(CacheMiddleware, cache=cache, **options)
    answer = await start(Starlette(routes=[Mount("/a", app)], lifespan=cache.lifespan) if is_mounted else app)
    assert answer["type"] == "lifespan.startup.failed" and message in answer["message"]
    with pytest.raises((TypeError, ValueError)):
        await get(app, "/1")


async def test_a_rule_leaves_a_literal_sibling_alone(cache):
    paths = ["/items/export", "/items/{id}.csv", "/items/{id}", "/en/about", "/all/a", "/all/{rest:path}"]
    rules = [Rule(path, ttl=60) for path in ("/items/{name}", "/{lang}/about", "/all/{rest:path}")]
    app = CacheMiddleware(Router([Route(path, endpoint()) for path in paths]), cache, rules)
    urls = ["/items/export", "/items/1.csv", "/items/1", "/en/about", "/all/a"]
    assert [await is_cached(app, url) for url in urls] == [False, False, True, True, True]


async def test_a_rule_with_no_route_and_a_misplaced_cached_are_reported(cache, caplog):
    paths = ["/item/{id}", "/items/{id}/", "/items/{id:int}", "/static/a.css", "/{rest:path}"]
    app = served(cache, [Rule(path, ttl=60) for path in paths], lifespan=cache.lifespan)
    app.mount("/static", Origin())

    @cache.cached(ttl=60)
    @app.get("/items/{id}")
    async def above(id: int): ...

    @app.get("/below")
    @cache.cached(ttl=60)
    async def below(): ...

    await start(app)
    assert sorted(message.partition(" ma")[0].partition(" is ")[0] for message in caplog.messages) == [
        "Rule('/item/{id}')",
        "Rule('/items/{id}/')",
        "the route /items/{id}",
    ]


@pytest.mark.parametrize("by", ["page", "rule"])
@pytest.mark.parametrize("source", ["memory", "redis", "flight"])
async def test_a_hit_leaves_its_route_in_the_scope(cache, other_cache, source, by):
    worker, may_answer = other_cache if source == "redis" else cache, asyncio.Event()
    api, router = FastAPI(), APIRouter()

    async def item(id: int):
        await may_answer.wait()

    router.get("/{id:int}")(worker.page(ttl=60)(item) if by == "page" else item)
    api.include_router(router, prefix="/items")
    bare = Starlette(routes=[Mount("/{shop}", api)])
    app = CacheMiddleware(bare, worker, [Rule("/{shop}/items/{id}", ttl=60)] if by == "rule" else None)
    first = get(app, "/a/items/7")
    if source == "flight":
        hit = get(app, "/a/items/7")
        await waiting(worker, 1)
    may_answer.set()
    await first
    hit = await (hit if source == "flight" else get(app, "/a/items/7"))
    routed = await get(bare, "/a/items/7")
    assert "hit" in hit.outcome + first.outcome or "collapsed" in hit.outcome + first.outcome
    for name in ("route", "endpoint", "path_params"):
        assert hit.scope[name] == first.scope[name] == routed.scope[name]
    hit.scope["path_params"].clear()
    assert (await get(app, "/a/items/7")).scope["path_params"] == {"shop": "a", "id": 7}


@pytest.mark.parametrize(
    "change",
    [
        {"query_string": b"a"},
        {"raw_path": b"/%61"},
        {"scheme": "https"},
        {"root_path": "/root"},
        {"user": "ann"},
        {"session": {"id": 1}},
        {"extensions": {"tls": {"client_cert_chain": ["a"]}}},
        {"extensions": {"tls": {"client_cert_name": "CN=ann"}}},
    ],
)
async def test_a_hit_is_not_given_to_the_next_request_if_that_differs(cache, change):
    app = CacheMiddleware(Origin(), cache, [Rule("/a", ttl=60)])
    assert await is_cached(app, "/a")
    assert (await get(app, "/a", **change)).text == "2"
