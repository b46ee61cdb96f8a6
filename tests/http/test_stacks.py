"""Where the middleware can stand, and what can stand around it."""

import gzip

import pytest
from fastapi import FastAPI, HTTPException
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.middleware.sessions import SessionMiddleware
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route

from asyncguard import CacheMiddleware, Rule
from tests.http.support import Origin, expiry, get


@pytest.fixture(params=["inside", "outside"])
def stack(request, cache):
    def build(origin, other, rule=None, **options):
        rules = [rule or Rule("/{rest:path}", ttl=60)]
        if request.param == "inside":
            return CacheMiddleware(other(origin, **options), cache, rules)
        return other(CacheMiddleware(origin, cache, rules), **options)

    return build


@pytest.mark.parametrize("place", ["app", "around", "mount", "route"])
@pytest.mark.parametrize("root", [{}, {"root_path": "/v1", "path": "/v1/api/p/7"}], ids=["bare", "root_path"])
async def test_places(cache, place, root):
    def ours(at):
        rule = Rule("/api/p/{id:int}" if at in ("app", "around") else "/p/{id:int}", ttl=60)
        return [Middleware(CacheMiddleware, cache=cache, rules=[rule])] if place == at else []

    route = Route("/p/{id:int}", Origin(), methods=["GET", "PUT"], middleware=ours("route"))
    app = Starlette(routes=[Mount("/api", routes=[route], middleware=ours("mount"))], middleware=ours("app"))
    for wrapper, _, options in ours("around"):
        app = wrapper(app, **options)

    async def texts():
        return [(await get(app, "/api/p/7", **root)).text for _ in range(2)]

    assert await texts() == ["1", "1"]
    await cache.invalidate_path("/api/p/7")
    assert await texts() == ["2", "2"]
    await get(app, "/api/p/7", method="PUT", **root)
    assert await texts() == ["4", "4"]


async def test_a_server_that_leaves_the_root_out_of_the_path(cache):
    app = CacheMiddleware(Origin(), cache, [Rule("/v1x", ttl=60)])
    for text, path in [("1", "/v1/v1x"), ("2", "/v1x"), ("3", "/v1x")]:
        assert [(await get(app, "/v1x", root_path="/v1")).text for _ in range(2)] == [text, text]
        await cache.invalidate_path(path)


async def test_fastapi(cache):
    app, calls = FastAPI(), []
    app.add_middleware(CacheMiddleware, cache=cache, rules=[Rule("/p/{id:int}", ttl=60)])

    @app.get("/p/{id}")
    def product(id: int):
        calls.append(id)
        if id != 7:
            raise HTTPException(404)
        return {"id": id}

    replies = [await get(app, url) for url in ["/p/7", "/p/8"] * 2]
    assert ([reply.status for reply in replies], calls) == ([200, 404] * 2, [7, 8])
    assert replies[0].scope["route"].path == "/p/{id}"


async def test_one_inside_another(cache):
    rules = [Rule("/", ttl=60)]
    app = CacheMiddleware(CacheMiddleware(Origin(), cache, rules), cache, rules)
    assert [(await get(app, "/")).text for _ in range(2)] == ["1", "1"]


@pytest.mark.parametrize("kind", ["websocket", "lifespan"])
async def test_other_protocols_pass_through(cache, kind):
    seen, call = [], ({"type": kind}, object(), object())

    async def app(*arguments):
        seen.append(arguments)

    await CacheMiddleware(app, cache)(*call)
    assert seen == [call]


async def test_gzip(stack):
    app = stack(origin := Origin(lambda request: PlainTextResponse("page" * 500)), GZipMiddleware)
    for wants_gzip in [True, False] * 3:
        reply = await get(app, "/", {"accept-encoding": "gzip"} if wants_gzip else {})
        assert (gzip.decompress(reply.body) if wants_gzip else reply.body) == b"page" * 500
        assert int(reply.headers["content-length"]) == len(reply.body)
    assert origin.calls <= 2


async def test_cors(stack):
    app = stack(Origin(), CORSMiddleware, allow_origins=["https://a.test", "https://b.test"])
    for is_hit in (False, True):
        for origin in (None, "https://c.test", "https://a.test", "https://b.test"):
            reply = await get(app, "/", {"origin": origin} if origin else {})
            allowed = [] if origin in (None, "https://c.test") else [origin]
            assert reply.headers.getlist("access-control-allow-origin") == allowed
            assert (reply.outcome == "hit") == is_hit


@pytest.mark.parametrize("vary", [[], ["cookie"]])
async def test_sessions(stack, vary):
    def respond(request):
        if name := request.query_params.get("login"):
            request.session["name"] = name
        return PlainTextResponse(request.session.get("name", "nobody"))

    app = stack(Origin(respond), SessionMiddleware, Rule("/", ttl=60, vary=vary), secret_key="secret")
    cookies = {"nobody": {}}
    for name in ["ann", "bob"] * 2:
        cookies[name] = {"cookie": (await get(app, f"/?login={name}")).headers["set-cookie"].split(";")[0]}
    for name in ["ann", "nobody", "bob"] * 2:
        reply = await get(app, "/", cookies[name])
        assert reply.text == name
        assert name != "nobody" or "set-cookie" not in reply.headers


async def test_a_header_that_other_middleware_adds_appears_once_on_the_tenth_hit(stack):
    async def stamp(request, call_next):
        response = await call_next(request)
        response.headers.append("x-stamp", "1")
        return response

    app = stack(Origin(), BaseHTTPMiddleware, dispatch=stamp)
    for _ in range(11):
        reply = await get(app, "/")
    assert (reply.text, reply.outcome, reply.headers.getlist("x-stamp")) == ("1", "hit", ["1"])


async def test_a_stale_page_is_sent_and_then_reloaded_beside_other_middleware(stack):
    rule = Rule("/", ttl=0.1, stale_while_revalidate=60)
    app = stack(
        origin := Origin(), BaseHTTPMiddleware, rule, dispatch=lambda request, call_next: call_next(request)
    )
    await get(app, "/")
    await expiry()
    origin.open.clear()
    origin.headers = {"cache-control": "max-age=60"}
    reloading = get(app, "/")
    await reloading.answered.wait()
    origin.open.set()
    assert [(await reloading).text, (await get(app, "/")).text] == ["1", "2"]


@pytest.mark.parametrize("tag", ["from-header", "from-rule:7"])
@pytest.mark.parametrize("inner", [{"ttl": 60}, {}], ids=["same key", "own key"])
async def test_an_outer_cache_keeps_the_tags_of_an_inner_one(cache, inner, tag):
    origin = Origin(headers={"cache-tag": "from-header", "cache-control": "max-age=60"})
    inside = CacheMiddleware(origin, cache, [Rule("/{id}", tags=["from-rule:{id}"], **inner)])
    app = CacheMiddleware(inside, cache, [Rule("/{id}", ttl=60)])
    for text in "12":
        if not inner:
            await get(inside, "/7")  # The outer fill is then an inner hit.
        replies = [await get(app, "/7") for _ in range(2)]
        assert [(reply.text, "cache-tag" in reply.headers) for reply in replies] == [(text, False)] * 2
        await cache.invalidate_tags(tag)


@pytest.mark.parametrize("control", ["max-age=60", "no-store"])
async def test_outer_middleware_sees_the_route_of_a_miss_when_the_head_arrives(cache, control):
    app = FastAPI()
    app.add_middleware(CacheMiddleware, cache=cache)

    @app.middleware("http")
    async def label(request, call_next):
        response = await call_next(request)
        response.headers["x-route"] = request.scope["route"].path
        return response

    @app.get("/p/{id}")
    async def product(id: int):
        return PlainTextResponse("page", headers={"cache-control": control})

    assert (await get(app, "/p/7")).headers["x-route"] == "/p/{id}"


def with_header_iterator(status, *headers):
    """ASGI lets an app give its headers as any iterable, which may be read only once."""

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": status, "headers": iter(headers)})
        await send({"type": "http.response.body", "body": b"for one client"})

    return app


async def test_nested_middleware_keeps_headers_that_come_as_an_iterator(cache):
    app = with_header_iterator(200, (b"cache-control", b"private"))
    for _ in range(2):
        app = CacheMiddleware(app, cache, [Rule("/", ttl=60)])
    for _ in range(2):
        response = await get(app, "/")
        assert (response.outcome != "hit", response.headers.get("cache-control")) == (True, "private")


async def test_a_503_that_passes_by_keeps_headers_that_come_as_an_iterator(cache):
    app = CacheMiddleware(with_header_iterator(503, (b"retry-after", b"30")), cache, [Rule("/", ttl=60)])
    assert (await get(app, "/", {"authorization": "Bearer a"})).headers.get("retry-after") == "30"


async def test_a_hit_that_read_the_session_varies_on_cookie_beside_a_like_name(cache):
    def respond(request):
        return PlainTextResponse(request.session.get("name", "guest"), headers={"vary": "X-Cookie-Consent"})

    app = SessionMiddleware(CacheMiddleware(Origin(respond), cache, [Rule("/", ttl=60)]), "secret")
    uncached = await get(SessionMiddleware(Origin(respond), "secret"), "/")  # Older Starlettes add no Cookie.
    await get(app, "/")
    hit = await get(app, "/")
    assert (hit.outcome, hit.headers["vary"]) == ("hit", uncached.headers["vary"])


async def test_an_echo_is_found_in_a_later_member_of_a_gzip_body(cache):
    def respond(request):
        parts = [b"request ", request.headers.get("x-request-id", "").encode()]
        return PlainTextResponse(b"".join(map(gzip.compress, parts)), headers={"content-encoding": "gzip"})

    app = CacheMiddleware(Origin(respond), cache, [Rule("/", ttl=60)])
    await get(app, "/", {"x-request-id": "first-12345678"})
    assert b"first" not in gzip.decompress((await get(app, "/", {"x-request-id": "other-87654321"})).body)
