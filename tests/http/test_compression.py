"""The gzip copy of a page."""

import asyncio
import gzip
import random
import threading
import zlib
from types import SimpleNamespace

import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.middleware.sessions import SessionMiddleware
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route

from asyncguard import Cache, CacheMiddleware, Rule
from asyncguard._http.sending import gzip as gzip_copies
from tests.http.support import Origin, get, visit
from tests.support import eventually

PAGE = random.Random(1).randbytes(20_000).hex().encode()
GZIP = {"accept-encoding": "gzip, br"}
RULES = [Rule("/{rest:path}", ttl=60)]


def page(body=PAGE, media_type="text/html", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return Origin(lambda request: Response(body, headers=headers, media_type=media_type))


@pytest.fixture
def made(monkeypatch):
    """The thread of each compression."""
    made = SimpleNamespace(threads=[], may_end=threading.Event())
    made.may_end.set()

    def compress(*args, **options):
        made.threads.append(threading.current_thread())
        assert made.may_end.wait(10)
        return zlib.compress(*args, **options)

    monkeypatch.setattr(gzip_copies, "zlib", SimpleNamespace(**vars(zlib) | {"compress": compress}))
    return made


@pytest.fixture(params=["option", "wrapped", "stack", "mount"])
def site(request):
    def build(origin, cache):
        if request.param == "option":
            return CacheMiddleware(origin, cache, RULES, compress=True)
        if request.param == "wrapped":
            return GZipMiddleware(CacheMiddleware(origin, cache, RULES))
        ours = [Middleware(CacheMiddleware, cache=cache, rules=RULES)]
        others = [
            Middleware(GZipMiddleware),
            Middleware(CORSMiddleware),
            Middleware(SessionMiddleware, secret_key="key"),
        ]
        routes = [Route("/{rest:path}", origin)]
        if request.param == "stack":
            return Starlette(routes=routes, middleware=others + ours)
        return Starlette(routes=[Mount("", routes=routes, middleware=ours)], middleware=others)

    return build


@pytest.mark.parametrize("has_memory", [True, False])
async def test_a_page_is_compressed_once(site, cache, other_cache, made, has_memory):
    app = site(origin := page(), cache if has_memory else other_cache)
    miss, hit, plain = [await get(app, "/", headers) for headers in (GZIP, GZIP, {})]
    head = await get(app, "/", GZIP, method="HEAD")
    assert gzip.decompress(hit.body) == plain.body == PAGE
    assert (miss.body, miss.own_headers) == (hit.body, hit.own_headers)
    assert (head.body, head.own_headers) == (b"", hit.own_headers)
    assert (origin.calls, len(made.threads)) == (1, 1)
    assert hit.headers["etag"] != plain.headers["etag"]
    for reply in (hit, plain):
        assert reply.headers["etag"].startswith('"')
        assert "Accept-Encoding" in reply.headers["vary"]
        assert int(reply.headers["content-length"]) == len(reply.body)


async def test_a_crowd_shares_one_compression_off_the_loop_and_any_of_it_may_leave(other_cache, made):
    app = CacheMiddleware(page(), other_cache, RULES, compress=True)
    await get(app, "/")
    made.may_end.clear()
    first = get(app, "/", GZIP)
    await eventually(lambda: made.threads)
    crowd = [get(app, "/", GZIP) for _ in range(30)]
    await eventually(lambda: other_cache.stats().loaders[RULES[0].path].redis_hits == 31)
    first.task.cancel()
    await asyncio.wait([first.task])
    made.may_end.set()
    assert {gzip.decompress((await each).body) for each in crowd} == {PAGE}
    assert len(made.threads) == 1
    assert made.threads[0] is not threading.current_thread()


async def test_who_accepts_gzip(site, cache):
    app = site(page(), cache)
    yes = ["gzip", "GZip", "*", "br, gzip ; Q=0.001", "x-gzip", "gzip, *;q=0", "identity;q=0.5, gzip"]
    no = ["", "br", "gzip;q=0", "gzip;q=0.000, *", "*;q=0", "gzip;q=0.5, identity", "notgzip", "gzip;q=x"]
    for value in yes + no:
        reply = await get(app, "/", {"accept-encoding": value})
        assert (reply.headers.get("content-encoding") == "gzip") == (value in yes), value
        assert (gzip.decompress(reply.body) if value in yes else reply.body) == PAGE


async def test_each_encoding_has_its_own_conditions_and_ranges(site, cache):
    app = site(page(last_modified=(date := "Sun, 06 Nov 1994 08:49:37 GMT")), cache)
    packed, plain = await get(app, "/", GZIP), await get(app, "/")
    for whole, accepts, other in [(packed, GZIP, plain), (plain, {}, packed)]:
        etag = whole.headers["etag"]
        same = await get(app, "/", accepts | {"if-none-match": etag})
        assert (same.status, same.headers["etag"]) == (304, etag)
        assert "Accept-Encoding" in same.headers["vary"]
        assert (await get(app, "/", accepts | {"if-none-match": other.headers["etag"]})).status == 200
        rest = await get(app, "/", GZIP | {"range": "bytes=100-", "if-range": etag})
        assert (rest.status, whole.body[:100] + rest.body) == (206, whole.body)
    assert (await get(app, "/", GZIP | {"range": "bytes=100-"})).body == PAGE[100:]
    assert (await get(app, "/", GZIP | {"range": "bytes=100-", "if-range": date})).body == packed.body
    assert (await get(app, "/", {"range": "bytes=100-", "if-range": packed.headers["etag"]})).body == PAGE


async def test_a_range_of_an_unshared_response_is_not_compressed(cache):
    app = GZipMiddleware(CacheMiddleware(page(cache_control="private"), cache))
    reply = await get(app, "/", GZIP | {"range": "bytes=100-"})
    assert (reply.status, reply.body) == (206, PAGE[100:])


@pytest.mark.parametrize(
    "options", [{"cache_control": "No-Transform"}, {"content_encoding": "br"}, {"body": b"a" * 499}]
)
async def test_what_is_left_alone(site, cache, options):
    app = site(page(**options), cache)
    assert [(await get(app, "/", GZIP)).body for _ in range(2)] == [options.get("body", PAGE)] * 2


async def test_the_option_leaves_out_types_that_are_dense_already(cache):
    app = CacheMiddleware(page(media_type="video/mp4"), cache, RULES, compress=True)
    reply = await get(app, "/", GZIP)
    assert (reply.body, reply.headers.get("vary")) == (PAGE, None)


@pytest.mark.parametrize(("minimum", "count"), [(len(PAGE), 1), (len(PAGE) + 1, 0)])
async def test_the_minimum_size_of_an_outer_gzip(cache, made, minimum, count):
    reply = await get(GZipMiddleware(CacheMiddleware(page(), cache, RULES), minimum), "/", GZIP)
    assert (len(made.threads), reply.body != PAGE) == (count, bool(count))


async def test_the_excluded_types_of_an_outer_gzip(cache):
    outer = GZipMiddleware(CacheMiddleware(page(media_type="image/png"), cache, RULES))
    alone = GZipMiddleware(page(media_type="image/png"))
    ours, theirs = await get(outer, "/", GZIP), await get(alone, "/", GZIP)
    assert ours.headers.get("content-encoding") == theirs.headers.get("content-encoding")


@pytest.mark.parametrize("compress", [False, True])
async def test_middleware_in_between_gets_a_plain_body_unless_the_option_is_set(cache, compress):
    seen = []

    async def read(request, call_next):
        response = await call_next(request)
        seen.append(body := b"".join([chunk async for chunk in response.body_iterator]))
        return Response(body, response.status_code, response.headers)

    middleware = [
        Middleware(GZipMiddleware),
        Middleware(BaseHTTPMiddleware, dispatch=read),
        Middleware(CacheMiddleware, cache=cache, rules=RULES, compress=compress),
    ]
    app = Starlette(routes=[Route("/", page())], middleware=middleware)
    for _ in range(2):
        reply = await get(app, "/", GZIP)
        assert (gzip.decompress(reply.body), seen[-1] == PAGE) == (PAGE, not compress)
    rest = await get(app, "/", GZIP | {"range": "bytes=100-", "if-range": reply.headers["etag"]})
    assert (rest.status, rest.body) == (206, reply.body[100:]) if compress else rest.status == 200
    assert (await get(app, "/", GZIP | {"if-none-match": reply.headers["etag"]})).status == 304


async def test_pages_with_one_etag_keep_their_own_copies(cache):
    origin = Origin(lambda request: Response(request.url.path * 500, headers={"etag": 'W/"1"'}))
    app = CacheMiddleware(origin, cache, RULES, compress=True)
    for path in ["/a", "/b"] * 2:
        reply = await get(app, path, GZIP)
        assert gzip.decompress(reply.body).decode() == path * 500
        assert reply.headers["etag"].startswith('W/"1-gzip-')


async def test_one_cache_inside_another(cache, made):
    ours = [
        Middleware(CacheMiddleware, cache=cache, rules=[Rule(path, ttl=60)]) for path in ("/", "/{a:path}")
    ]
    app = Starlette(routes=[Route("/", page())], middleware=[Middleware(GZipMiddleware), *ours])
    assert {gzip.decompress((await get(app, "/", GZIP)).body) for _ in range(3)} == {PAGE}
    assert ((await get(app, "/")).body, len(made.threads)) == (PAGE, 1)


async def test_copies_are_within_the_budget_of_the_memory_tier(redis):
    origin = Origin(lambda request: Response(request.url.path.encode() + PAGE))
    async with Cache(redis.url, memory_bytes=(budget := 500_000)) as cache:
        app, memory = CacheMiddleware(origin, cache, RULES, compress=True), cache._engine.memory
        for number in range(40):
            await get(app, f"/{number}", GZIP)
        copies = gzip_copies.copies_beside(memory)
        assert budget // 8 < copies.weight <= budget // 4
        assert budget // 2 < memory.weight <= budget - copies.weight


async def test_a_write_may_be_conditional_on_the_etag_of_a_gzip_copy(site, cache):
    app = site(origin := page(etag='"v1"'), cache)
    etag = (await get(app, "/", GZIP)).headers["etag"]
    await get(app, "/", {"if-match": etag}, method="PUT")
    assert (etag != '"v1"', origin.requests[-1].headers["if-match"]) == (True, '"v1"')


@pytest.mark.parametrize("ttl", [60, None])
@pytest.mark.parametrize("control", ["max-age=60", "private"])
@pytest.mark.parametrize("is_warm", [False, True])
async def test_a_range_is_of_the_plain_bytes_with_gzip_inside(cache, tmp_path, is_warm, control, ttl):
    (path := tmp_path / "file.txt").write_bytes(content := b"".join(b"%05d" % each for each in range(4000)))
    origin = Origin(lambda request: FileResponse(path, headers={"cache-control": control}))
    app = CacheMiddleware(GZipMiddleware(origin), cache, [Rule("/", ttl=ttl)])
    accepts = {"accept-encoding": "gzip"}
    if is_warm:
        await visit(app, "/", accepts)
    for start in (10000, 10, 10000):
        reply = await visit(app, "/", accepts | {"range": f"bytes={start}-{start + 9}"})
        assert (reply.status, reply.body) == (206, content[start : start + 10])
        assert "content-encoding" not in reply.headers
    assert (reply.outcome == "hit") == (control != "private")
    # An older GZipMiddleware does not say that its plain response varies, which then serves everyone.
    may_be_plain = not is_warm and "vary" not in reply.headers and control != "private"
    whole = await visit(app, "/", accepts)
    assert (whole.body if may_be_plain else gzip.decompress(whole.body)) == content
