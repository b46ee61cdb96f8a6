"""What a client sees of RFC 9111 and RFC 5861."""

import asyncio

import pytest
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, PlainTextResponse, Response

from asyncguard import Cache, CacheMiddleware, Rule
from tests.http.support import Origin, expiry, get, waiting


def cached(origin, cache, **options):
    return CacheMiddleware(origin, cache, [Rule("/", **{"ttl": 60, **options})])


def failing(request):
    raise ConnectionError("the database is down")


def unavailable(request):
    return PlainTextResponse("unavailable", 503)


async def test_a_crowd_causes_one_call(cache):
    app = cached(origin := Origin(), cache)
    origin.open.clear()
    crowd = [get(app, "/") for _ in range(50)]
    await waiting(cache, 49)
    origin.open.set()
    outcomes = sorted(reply.outcome for reply in await asyncio.gather(*crowd))
    assert outcomes == ["fwd=uri-miss; collapsed"] * 49 + ["fwd=uri-miss; stored"]
    assert ((await get(app, "/")).outcome, origin.calls) == ("hit", 1)


async def test_a_cache_with_no_redis():
    app = cached(Origin(), Cache())
    assert [(await get(app, "/")).outcome for _ in range(2)] == ["fwd=uri-miss; stored", "hit"]


async def test_redis_going_away_fails_no_request(own_redis):
    async with Cache(own_redis.url, memory_bytes=0) as cache:
        app = cached(Origin(), cache)
        await get(app, "/")
        own_redis.kill()
        assert [(await get(app, "/", method=method)).status for method in ("GET", "POST", "GET")] == [200] * 3


@pytest.mark.parametrize("status", [200, 204, 301, 404])
async def test_a_hit_matches_the_miss(cache, other_cache, status):
    def png(request):
        response = Response(b"" if status == 204 else b"\x89PNG\x00\xff", status, media_type="image/png")
        response.raw_headers += [
            (b"link", b"</a>"),
            (b"connection", b"x"),
            (b"x", b"1"),
            (b"link", b"</\xe9>"),
        ]
        return response

    app = cached(origin := Origin(png), cache, ttl=300)
    miss = await get(app, "/")
    for hit in (await get(app, "/"), await get(cached(origin, other_cache, ttl=300), "/")):
        assert (hit.status, hit.own_headers, hit.body) == (miss.status, miss.own_headers, miss.body)
        assert (hit.outcome, hit.headers["age"]) == ("hit", "0")
    assert miss.headers.getlist("link") == ["</a>", "</\xe9>"]
    assert not {"cache-control", "expires", "date", "connection", "x"} & set(miss.headers)


@pytest.mark.parametrize(
    ("headers", "status", "detail"),
    [
        ({"cache-control": "private"}, 200, "private"),
        ({"cache-control": "no-store"}, 200, "no-store"),
        ({"cache-control": "no-cache"}, 200, "stale"),
        ({"cache-control": "max-age=60", "age": "61"}, 200, "stale"),
        ({"cache-control": "max-age=60"}, 403, "status"),
        ({"vary": "*"}, 200, "vary"),
        ({}, 302, "no-lifetime"),
        ({}, 500, "no-lifetime"),
    ],
)
async def test_responses_that_are_not_stored(cache, headers, status, detail):
    app = cached(Origin(status=status, headers=headers), cache)
    for text in "12":
        reply = await get(app, "/")
        assert (reply.text, reply.outcome) == (text, f'fwd=uri-miss; detail="{detail}"')


async def test_with_no_rules_the_app_gives_the_lifetime(cache):
    app = CacheMiddleware(origin := Origin(), cache)
    assert [(await get(app, "/plain")).text for _ in range(2)] == ["1", "2"]
    origin.headers = {"cache-control": "max-age=60", "age": "10"}
    await get(app, "/fresh")
    hit = await get(app, "/fresh")
    assert (hit.text, hit.headers.getlist("age")) == ("3", ["10"])


async def test_a_page_is_cached_again_once_it_can_be_shared(cache, clock):
    app = cached(origin := Origin(headers={"set-cookie": "a=b"}), cache)
    await get(app, "/")
    origin.headers = None
    clock.skip(1)
    assert [(await get(app, "/")).text for _ in range(2)] == ["2", "2"]


async def test_one_workers_etag_is_good_at_another(cache, other_cache):
    text = "old"
    origin = Origin(lambda request: PlainTextResponse(text))
    etag = (await get(cached(origin, cache), "/")).headers["etag"]
    second = cached(origin, other_cache)
    for _ in ("a hit", "a miss"):
        reply = await get(second, "/", {"if-none-match": etag})
        assert (reply.status, reply.body, reply.headers["etag"]) == (304, b"", etag)
        await cache.invalidate_path("/")
    text = "new"
    reply = await get(second, "/", {"if-none-match": etag})
    assert (reply.status, reply.text) == (200, "new")
    assert not any("if-none-match" in request.headers for request in origin.requests)


async def test_head_reads_and_fills(cache):
    app = cached(origin := Origin(), cache)
    assert (await get(app, "/", method="HEAD")).outcome == "fwd=uri-miss; stored"
    page = await get(app, "/")
    head = await get(app, "/", {"range": "bytes=0-0"}, method="HEAD")
    assert (page.text, origin.calls) == ("1", 1)
    assert (head.status, head.body, head.own_headers) == (200, b"", page.own_headers)


@pytest.mark.parametrize("kind", ["stored", "private", "too large"])
@pytest.mark.parametrize(
    ("wanted", "status", "part"),
    [
        ("bytes=65530-131080", 206, slice(65530, 131081)),
        ("bytes=-3", 206, slice(-3, None)),
        ("bytes=999999-", 416, None),
    ],
)
async def test_a_range_of_a_file(redis, tmp_path, kind, wanted, status, part):
    (file := tmp_path / "file").write_bytes(content := bytes(range(251)) * 1000)
    origin = Origin(
        lambda request: FileResponse(file, headers={"cache-control": "private"} if kind == "private" else {})
    )
    async with Cache(redis.url, max_size=1000 if kind == "too large" else 1 << 20) as cache:
        app = cached(origin, cache)
        for _ in range(2):
            reply = await get(app, "/", {"range": wanted})
            assert reply.status == status
            if part is not None:
                assert (reply.body, reply.headers["content-length"]) == (
                    content[part],
                    str(len(content[part])),
                )
        assert (await get(app, "/")).body == content
    assert origin.calls == {"stored": 1, "private": 3, "too large": 4}[kind]


async def test_a_file_is_stored_where_the_server_offers_pathsend(cache, tmp_path):
    (file := tmp_path / "file").write_text("content")
    app = cached(origin := Origin(lambda request: FileResponse(file)), cache)
    for _ in range(2):
        assert (await get(app, "/", extensions={"http.response.pathsend": {}})).text == "content"
    assert origin.calls == 1


async def test_a_private_page_still_gets_its_304(cache):
    app = cached(Origin(headers={"cache-control": "private", "etag": '"a"', "set-cookie": "a=b"}), cache)
    reply = await get(app, "/", {"if-none-match": '"a"'})
    assert (reply.status, reply.body, reply.headers["set-cookie"]) == (304, b"", "a=b")


def validating(first, later):
    def respond(request):
        if request.headers.get("if-none-match") == '"a"':
            return Response(status_code=304, headers=later)
        return PlainTextResponse("page", headers={"etag": '"a"', **first})

    return Origin(respond)


async def test_an_expired_response_is_revalidated_and_keeps_its_tags(cache):
    origin = validating(
        {"x-kept": "1", "x-new": "1", "cache-tag": "t"}, {"x-new": "2", "cache-control": "max-age=60"}
    )
    app = cached(origin, cache, ttl=0.1)
    await get(app, "/")
    await expiry()
    for outcome in ("fwd=stale; fwd-status=304; stored", "hit"):
        reply = await get(app, "/")
        assert (reply.status, reply.text, reply.outcome) == (200, "page", outcome)
        assert (reply.headers["x-kept"], reply.headers["x-new"]) == ("1", "2")
    await cache.invalidate_tags("t")
    assert (await get(app, "/")).outcome == "fwd=uri-miss; stored"


async def test_a_cookie_on_a_304_goes_to_its_own_client(cache):
    app = cached(validating({}, {"set-cookie": "a=b"}), cache, ttl=0.1)
    await get(app, "/")
    await expiry()
    first, second = await get(app, "/"), await get(app, "/")
    assert (first.text, first.headers["set-cookie"]) == ("page", "a=b")
    assert "set-cookie" not in second.headers


async def test_no_cache_asks_the_app_for_each_request_in_parallel(cache):
    app = cached(origin := validating({"cache-control": "no-cache"}, {}), cache)
    await get(app, "/")
    origin.open.clear()
    crowd = [get(app, "/") for _ in range(5)]
    await origin.called(6)
    origin.open.set()
    replies = await asyncio.gather(*crowd)
    assert {(reply.text, reply.outcome) for reply in replies} == {("page", "fwd=stale; fwd-status=304")}


async def test_stale_while_revalidate_answers_everyone_during_one_reload(cache):
    app = cached(origin := Origin(), cache, ttl=0.1, stale_while_revalidate=60)
    await get(app, "/")
    await expiry()
    origin.open.clear()
    origin.headers = {"cache-control": "max-age=60"}
    reloading = get(app, "/")
    await reloading.answered.wait()
    await origin.called(2)
    for reply in (reloading, *await asyncio.gather(*(get(app, "/") for _ in range(10)))):
        assert (reply.text, reply.outcome) == ("1", "hit; ttl=-1")
    origin.open.set()
    await reloading
    assert ((await get(app, "/")).text, origin.calls) == ("2", 2)


async def test_a_failed_reload_is_logged_and_spoils_no_answer(cache, caplog):
    app = cached(origin := Origin(headers={"cache-control": "max-age=0, stale-while-revalidate=60"}), cache)
    await get(app, "/")
    origin.respond = failing
    assert [(await get(app, "/")).text for _ in range(3)] == ["1"] * 3
    assert origin.calls == 2
    assert "the database is down" in caplog.text


async def test_each_variant_has_its_own_stale_copy(cache, other_cache):
    origin = Origin(headers={"vary": "referer"})
    first, second = (cached(origin, worker, ttl=0.1, stale_if_error=60) for worker in (cache, other_cache))
    for referer in "ab":
        await get(first, "/", {"referer": referer})
    await expiry()
    origin.respond = unavailable
    assert [(await get(second, "/", {"referer": referer})).text for referer in "bac"] == [
        "3",
        "2",
        "unavailable",
    ]


@pytest.mark.parametrize("trouble", [failing, unavailable])
@pytest.mark.parametrize("headers", [None, {"cache-control": "max-age=0, stale-if-error=60"}])
async def test_stale_if_error(cache, trouble, headers):
    app = cached(origin := Origin(headers=headers), cache, ttl=0.1, stale_if_error=0 if headers else 60)
    await get(app, "/")
    await expiry()
    origin.respond = trouble
    replies = await asyncio.gather(*(get(app, "/") for _ in range(5)))
    assert {(reply.status, reply.text) for reply in replies} == {(200, "1")}
    assert origin.calls == (6 if headers else 2)


@pytest.mark.parametrize("why", ["not asked", "must-revalidate", "invalidated"])
async def test_no_stale_response_hides_an_error(cache, why):
    origin = Origin(headers={"etag": '"a"', "cache-control": why})
    app = cached(origin, cache, ttl=0.1, stale_if_error=0 if why == "not asked" else 60)
    await get(app, "/")
    await expiry()
    origin.respond = unavailable
    origin.open.clear()
    crowd = [get(app, "/") for _ in range(3)]
    await waiting(cache, 2)
    await origin.called(2)
    if why == "invalidated":
        await cache.invalidate_path("/")
    origin.open.set()
    assert [reply.status for reply in await asyncio.gather(*crowd)] == [503] * 3


async def test_no_stale_response_hides_a_refusal(cache):
    def forbidden(request):
        raise HTTPException(403)

    app = cached(origin := Origin(), cache, ttl=0.1, stale_if_error=60)
    await get(app, "/")
    await expiry()
    origin.respond = forbidden
    with pytest.raises(HTTPException):
        await get(app, "/")


@pytest.mark.parametrize("window", [0, 60])
async def test_a_304_for_another_etag_does_not_renew_the_former_body(cache, window, clock):
    version = "old"

    def by_date_alone(request):
        headers = {"etag": f'"{version}"', "last-modified": "Sun, 06 Nov 1994 08:49:37 GMT"}
        if "if-modified-since" in request.headers:
            return Response(None, 304, headers)
        return Response(version, 200, headers)

    app = cached(Origin(by_date_alone), cache, ttl=20, stale_while_revalidate=window)
    await get(app, "/")
    version = "new"
    clock.skip(20)
    assert [(await get(app, "/")).text for _ in range(2)] == ["old" if window else "new", "new"]


@pytest.mark.parametrize(
    "headers", [{"cache-control": "no-store"}, {"cache-control": "no-cache", "etag": '"a"'}]
)
async def test_a_request_that_reaches_the_app_is_no_hit_in_the_statistics(cache, other_cache, headers):
    origin = Origin(headers=headers)
    app, other_app = (cached(origin, each) for each in (cache, other_cache))
    origin.open.clear()
    crowd = [get(app, "/") for _ in range(3)]
    await waiting(cache, 2)
    origin.open.set()
    await asyncio.gather(*crowd)
    for each in (app, other_app):
        await get(each, "/")
    for each in (cache, other_cache):
        counts = each.stats().loaders["/"]
        assert (counts.memory_hits, counts.redis_hits, counts.merged, counts.stale) == (0, 0, 0, 0)


async def test_a_page_that_stays_private_is_checked_less_often(cache, clock):
    app = cached(Origin(headers={"cache-control": "private"}), cache, ttl=60)
    for _ in range(35):
        await get(app, "/")
        clock.skip(0.1)
    (stats,) = cache.stats().loaders.values()
    assert stats.unstored["private"] == 2  # the first request, and the check after a second
