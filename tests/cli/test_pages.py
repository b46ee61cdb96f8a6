"""`inspect` with a page's URL. The apps run in a thread, so that they can answer while the command waits."""

import gc
from contextvars import ContextVar

import httpx
import pytest
from anyio.from_thread import start_blocking_portal
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from asyncguard import Cache, CacheMiddleware, Rule

TENANT = ContextVar("tenant")


@pytest.fixture
def get():
    async def get(app, url, tenant=None, **headers):
        TENANT.set(tenant)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
            return await http.get(url, headers={k.replace("_", "-"): v for k, v in headers.items()})

    with start_blocking_portal() as portal:
        yield lambda *args, **kwargs: portal.call(lambda: get(*args, **kwargs))


def site(cache, headers=None, *, also=None, **rule):
    async def page(request):
        return PlainTextResponse(str(also and await also(request)), headers=headers)

    app = Starlette(routes=[Route("/{path:path}", page)])
    return CacheMiddleware(app, cache, [Rule("/{path:path}", ttl=600, **rule)])


@pytest.mark.parametrize("server", ["redis", "cluster"])
def test_every_copy_is_shown_with_its_request(command, request, get, server):
    url = request.getfixturevalue(server).url
    cache = Cache(url, redis_timeout=10)

    @cache.cached(key="price:{id}", ttl=600)
    async def price(id):
        return 5

    app = site(cache, {"Vary": "Accept-Language", "Cache-Tag": "shop"}, also=lambda _: price(42))
    for asked, language in [
        ("http://a.test/p/42", "en"),
        ("http://a.test/p/42", "de"),
        ("https://b.test/p/42?size=9", "en"),
        ("http://a.test/p/421", "en"),
        ("http://a.test/x/p/42", "en"),
    ]:
        get(app, asked, accept_language=language)
    copies = command("inspect", "https://b.test/p/42?size=9#top", "--json", "--redis", url)["copies"]
    assert [(copy["url"], copy["request_headers"]) for copy in copies] == [
        ("https://b.test/p/42?size=9", ["accept-language: en", "accept: */*"]),
        ("http://a.test/p/42", ["accept-language: de", "accept: */*"]),
        ("http://a.test/p/42", ["accept-language: en", "accept: */*"]),
    ]
    for copy in copies:
        assert (copy["state"], copy["status"], copy["tags"]) == ("fresh", 200, ["shop"])
        assert (copy["depends_on"], copy["body_size"]) == (["price:42"], 1)
        assert ["vary", "Accept-Language"] in copy["headers"]
    price.sync.invalidate(42)
    output = command("inspect", "/p/42", "--redis", url)
    assert output.startswith("3 copies of /p/42.") and output.count("the key price:42") == 3
    assert "b.test" in command("inspect", copies[0]["key"], "--redis", url)


@pytest.mark.parametrize(
    "pasted", ["/café/7", "/caf%C3%A9/007/", "a.test/café/7?x=1", " HTTP://u:p@A.test/café/7 "]
)
def test_a_url_is_read_as_people_paste_it(command, on_redis, get, pasted):
    get(site(on_redis()), "http://a.test/café/7")
    assert len(command("inspect", pasted, "--json")["copies"]) == 1


def test_the_likeliest_of_many_copies_comes_first(command, on_redis, get):
    app = site(on_redis(), ignore_query=["utm"])
    for page in range(12):
        get(app, f"http://a.test/?page={page}")
    found = command("inspect", "http://a.test/?page=7&utm=mail", "--json", "--most", "2")
    assert (found["copies"][0]["url"], found["left_out"]) == ("http://a.test/?page=7", 10)


def test_it_says_when_no_copy_has_the_query(command, on_redis, get):
    app = site(on_redis())
    get(app, "http://a.test/items?id=7&size=1")
    assert "exactly this query" in command("inspect", "/items?id=2&size=1")
    assert "exactly this query" not in command("inspect", "/items?size=1&id=7") + command("inspect", "/items")


def test_a_note_says_why_a_page_is_not_shared(command, on_redis, get):
    get(site(on_redis(), {"Set-Cookie": "id=1"}), "http://a.test/me")
    assert command("inspect", "/me", "--json")["copies"][0]["not_shared"] == "set-cookie"
    assert "set-cookie" in command("inspect", "/me")
    assert "no copy of /you" in command("inspect", "/you", status=1)


def test_credentials_in_a_key_stay_in_their_process(command, on_redis, get):
    app = site(on_redis(), vary=["authorization"], query=["token"])
    get(app, "http://a.test/me?token=hunter2", authorization="Bearer hunter2")
    output = command("inspect", "/me")
    assert "token=<hidden>" in output and "authorization: <hidden>" in output
    assert "hunter2" not in output


def test_copies_of_other_apps_and_tenants_are_found_with_no_process_to_ask(command, on_redis, get):
    cache = on_redis(partition=TENANT.get)
    for version, tenant in [(1, "acme"), (2, "acme"), (1, "http")]:
        get(site(cache, version=version), "http://a.test/p", tenant)
    gc.collect()
    copies = command("inspect", "/p", "--json")["copies"]
    assert sorted((each["key"][:4], each["version"], each["url"]) for each in copies) == [
        ("acme", "1", None),
        ("acme", "2", None),
        ("http", "1", None),
    ]
    for copy in copies:
        assert command("inspect", copy["key"], "--json")["version"] == copy["version"]
    assert command("inspect", "/p", "--partition", "acme").startswith("2 copies")


def test_a_page_is_no_copy_of_one_inside_it(command, on_redis, get):
    cache = on_redis()
    inner = site(cache)

    async def ask_inner(request):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(inner)) as http:
            return (await http.get("http://a.test/inner")).text

    get(site(cache, also=ask_inner), "http://a.test/outer")
    assert command("inspect", "/outer", "--json")["copies"][0]["paths"] == ["/outer", "/inner"]
    assert [copy["paths"] for copy in command("inspect", "/inner", "--json")["copies"]] == [["/inner"]]


def test_a_key_that_looks_like_a_url_is_a_key_first(command, on_redis, get, redis):
    cache, url = on_redis(), "http://a.test/p"
    cache.sync.get_or_load(url, lambda: "fetched", ttl=60)
    redis.client.rpush("asyncguard:http:not-ours", "x")
    get(site(cache, {"X-Odd": "\x1b[2J"}), url)
    assert command("inspect", url, "--json")["value"] == "fetched"
    assert "x-odd: \\x1b[2J" in command("inspect", url, "--page")
    assert "not a URL" in command("inspect", "user:1", "--page", status=1)


def test_many_copies_are_summed_up_by_what_they_differ_in(command, on_redis, get):
    app = site(on_redis())
    for n in range(6):
        get(app, f"http://a.test/list?size=9&_={n}&{n % 3}", accept_language=["en", "de"][n % 2])
    found = command("inspect", "/list", "--json", "--most", "1", "--wait", "30")
    assert found["differences"] == {"query:_": 6, "query": 3, "header:accept-language": 2}
    assert "They differ in query:_ (6 values), " in command("inspect", "/list", "--most", "1", "--wait", "30")
    assert "differ" not in command("inspect", "/list")
