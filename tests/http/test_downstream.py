"""What browsers and CDNs are told."""

import time
from email.utils import formatdate

import pytest

from asyncguard import Cache, CacheMiddleware, Rule
from tests.http.support import Origin, expiry, get


def site(cache, headers=None, **options):
    return CacheMiddleware(Origin(headers=headers), cache, [Rule("/", **{"ttl": 60} | options)])


async def test_a_browser_gets_its_whole_lifetime_however_old_the_page_is(cache):
    app = site(cache, {"age": "40"}, browser_ttl=10)
    miss, hit = await get(app, "/"), await get(app, "/")
    same = await get(app, "/", {"if-none-match": hit.headers["etag"]})
    assert (hit.outcome, same.status, miss.own_headers) == ("hit", 304, hit.own_headers)
    for reply in (miss, hit, same):
        assert (reply.headers["cache-control"], reply.headers.get("age")) == ("max-age=10", None)


@pytest.mark.parametrize(("ttl", "browser_ttl", "text"), [(0.1, 60, "2"), (60, 0, "1")])
@pytest.mark.parametrize("is_nested", [False, True])
async def test_browser_ttl_does_not_change_how_long_a_page_is_kept(cache, ttl, browser_ttl, text, is_nested):
    app = site(cache, ttl=ttl, browser_ttl=browser_ttl)
    if is_nested:
        app = CacheMiddleware(app, cache, [Rule("/{rest:path}", ttl=ttl)])
    await get(app, "/")
    await expiry()
    assert (await get(app, "/")).text == text


@pytest.mark.parametrize("control", ["max-age=5", "s-maxage=5", "no-store", "private"])
async def test_a_page_that_states_its_terms_keeps_them(cache, control):
    app = site(cache, {"cache-control": control}, browser_ttl=10)
    assert [(await get(app, "/")).headers.getlist("cache-control") for _ in range(2)] == [[control]] * 2


@pytest.mark.parametrize(
    ("options", "url", "headers", "varies", "is_private"),
    [
        ({"vary": ["authorization"]}, "/", {"authorization": "a"}, "Authorization", True),
        ({"vary": ["x-token"]}, "/", {"x-token": "a"}, "X-Token", True),
        ({"vary": ["cookie"]}, "/", {"cookie": "a=b"}, "Cookie", True),
        ({"vary": ["cookie:lang"]}, "/", {"cookie": "lang=fr"}, "Cookie", True),
        ({"query": ["token"]}, "/?token=a", {}, "Accept", True),
        ({"vary": ["user-agent"]}, "/", {}, "User-Agent", False),
        ({"anyone": True}, "/", {"authorization": "a"}, "Accept-Language", False),
        ({}, "/", {}, "Hx-Request", False),
    ],
)
async def test_other_caches_keep_apart_what_the_key_does(cache, options, url, headers, varies, is_private):
    app = site(cache, {"cache-control": "public, immutable"}, browser_ttl=10, **options)
    for _ in range(2):
        reply = await get(app, url, headers)
        first = "private" if is_private else "public"
        assert reply.headers.getlist("cache-control") == [f"{first}, immutable, max-age=10"]
        assert varies in reply.headers["vary"].split(", ")


async def test_a_page_of_a_partition_is_private():
    reply = await get(site(Cache(partition=lambda: "ann"), browser_ttl=10), "/")
    assert reply.headers["cache-control"] == "private, max-age=10"


@pytest.mark.parametrize("cdn", [{"cdn-loop": "cloudflare"}, {"via": "1.1 google"}])
async def test_a_cdn_gets_the_tags_of_a_stored_page(cache, other_cache, cdn):
    for app in (site(each, {"cache-tag": "a, b"}) for each in (cache, other_cache)):
        replies = [await get(app, "/", headers) for headers in (cdn, cdn, {})]
        assert [reply.headers.getlist("cache-tag") for reply in replies] == [["a,b"], ["a,b"], []]


async def test_a_cdn_gets_the_tags_through_two_caches(cache):
    app = CacheMiddleware(site(cache, {"cache-tag": "a"}), cache, [Rule("/{rest:path}", ttl=60)])
    assert [(await get(app, "/", {"via": "1.1 a"})).headers["cache-tag"] for _ in range(2)] == ["a", "a"]


async def test_a_tag_from_a_path_cannot_add_a_header(cache):
    inner = CacheMiddleware(Origin(), cache, [Rule("/{id}", ttl=60, tags=["all", "id:{id}"])])
    app = CacheMiddleware(inner, cache, [Rule("/{rest}", ttl=60)])
    await get(app, "/a%0D%0Ax:%201")
    assert (await get(app, "/a%0D%0Ax:%201", {"via": "1.1 a"})).headers["cache-tag"] == "all"


async def test_a_416_has_no_lifetime_for_any_cache(cache):
    names = ["cache-control", "cdn-cache-control", "cloudflare-cdn-cache-control", "surrogate-control"]
    app = site(cache, dict.fromkeys(names, "max-age=60"))
    for _ in range(2):
        reply = await get(app, "/", {"range": "bytes=9-"})
        assert (reply.status, set(names) & set(reply.headers)) == (416, set())


@pytest.mark.parametrize("control", ["max-age=600", "no-store"])
async def test_the_date_is_left_to_the_server(cache, control):
    app = site(cache, {"date": formatdate(time.time() - 100, usegmt=True), "cache-control": control})
    replies = [await get(app, "/"), await get(app, "/"), await get(app, "/", method="POST")]
    assert not any("date" in reply.headers for reply in replies)
    assert control == "no-store" or int(replies[1].headers["age"]) >= 100


async def test_if_modified_since_is_compared_with_the_time_that_the_page_was_made(cache):
    await get(app := site(cache), "/")
    for offset, status in [(-5, 200), (5, 304)]:
        since = formatdate(time.time() + offset, usegmt=True)
        assert (await get(app, "/", {"if-modified-since": since})).status == status
