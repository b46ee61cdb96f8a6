"""Whose page it is, and whose lifetime applies to it."""

import asyncio

import pytest
from starlette.responses import PlainTextResponse

from asyncguard import CacheMiddleware, Rule
from asyncguard._http.routing.owner import owner_of
from tests.http.support import Visitor
from tests.support import eventually
from tests.support.counts import total

FASTAPI = """
from fastapi import APIRouter, FastAPI
from fastapi.responses import PlainTextResponse
from starlette.middleware.gzip import GZipMiddleware
app, router = FastAPI(), APIRouter()
@router.get("/", response_class=PlainTextResponse)
async def index(): return NAME
app.include_router(router)
app.add_middleware(GZipMiddleware)
"""
STARLETTE = """
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route
async def index(request): return PlainTextResponse(NAME)
app = Starlette(routes=[Route("/", index)])
"""
BARE = """
from starlette.responses import PlainTextResponse
async def app(scope, receive, send): await PlainTextResponse(NAME)(scope, receive, send)
"""
WRAPPED = f"""{STARLETTE}
def wrap(app):
    async def middleware(scope, receive, send): await app(scope, receive, send)
    return middleware
app = wrap(app)
"""
MORE_ROUTES = "".join(f"@app.get('/{name}')\ndef {name}(): ...\n" for name in "abcde")


@pytest.fixture
def service(tmp_path_factory):
    """Each call runs a `main.py` in a folder of its own."""

    def service(name, source):
        path = tmp_path_factory.mktemp("release") / "main.py"
        path.write_text(f"NAME = {name!r}\n{source}")
        module = {"__name__": "main"}
        exec(compile(path.read_text(), path, "exec"), module)
        return module["app"]

    return service


@pytest.mark.parametrize("source", [FASTAPI, STARLETTE, BARE, WRAPPED], ids=range(4))
async def test_services_keep_their_own_pages_and_workers_share(cache, other_cache, service, source):
    def worker(name, cache):
        return CacheMiddleware(service(name, source), cache, [Rule("/", ttl=60)])

    async def visit(*apps):
        return [
            (page.text, page.outcome.startswith("hit")) for page in [await Visitor(app, "/") for app in apps]
        ]

    shop, blog = worker("shop", cache), worker("blog", cache)
    assert await visit(shop, blog) == [("shop", False), ("blog", False)]
    others = worker("blog", other_cache), worker("shop", other_cache)
    assert await visit(*others, blog, shop) == [("blog", True), ("shop", True)] * 2
    await cache.invalidate_path("/")
    assert await visit(blog, shop) == [("blog", False), ("shop", False)]


def test_an_app_with_many_routes_is_known_by_them_and_its_title(service):
    source = FASTAPI + MORE_ROUTES
    owner = owner_of(service("old", source))
    assert owner_of(service("new", source)) == owner
    assert owner_of(service("old", source.replace("/e", "/f"))) != owner
    assert owner_of(service("old", source.replace("FastAPI()", "FastAPI(title='Blog')"))) != owner


@pytest.mark.parametrize(
    ("status", "control", "shorter", "is_reloaded"),
    [
        (200, "public", {"ttl": 0.02}, True),
        (404, "public", {"ttl": 600, "null_ttl": 0.02}, True),
        (200, "public", {"ttl": 300}, False),
        (200, "max-age=600", {"ttl": 0.02}, False),
    ],
)
async def test_a_shorter_rule_applies_at_once(cache, other_cache, status, control, shorter, is_reloaded):
    calls = []

    async def app(scope, receive, send):
        calls.append(scope)
        await PlainTextResponse("page", status, {"cache-control": control})(scope, receive, send)

    await Visitor(CacheMiddleware(app, other_cache, [Rule("/", ttl=600, null_ttl=600)]), "/")
    await asyncio.sleep(0.03)
    await Visitor(CacheMiddleware(app, cache, [Rule("/", **shorter)]), "/")
    assert len(calls) == 1 + is_reloaded


async def test_a_page_aside_varies_and_is_verified(redis, cache, service):
    texts = {"de": "Hallo", "en": "Hello"}

    async def app(scope, receive, send):
        text = texts[dict(scope["headers"])[b"accept-language"].decode()]
        headers = {"vary": "accept-language", "cache-control": "max-age=60"}
        await PlainTextResponse(text, headers=headers)(scope, receive, send)

    other = service("other", BARE.replace("(NAME)", "(NAME, headers={'cache-control': 'max-age=60'})"))
    await Visitor(CacheMiddleware(other, cache), "/", {"accept-language": "de"})
    async with type(cache)(redis.url, verify=1, settle=0) as checked:
        site = CacheMiddleware(app, checked)
        pages = [await Visitor(site, "/", {"accept-language": each}) for each in ["de", "en"] * 2]
        assert [page.text for page in pages] == ["Hallo", "Hello"] * 2
        assert [page.outcome for page in pages[2:]] == ["hit", "hit"]
        texts["de"] = "Servus"
        await Visitor(site, "/", {"accept-language": "de"})
        await eventually(lambda: total(checked, "mismatches") == 1)
