"""Rules, their options, and invalidation."""

import pytest
from starlette.responses import JSONResponse, PlainTextResponse

from asyncguard import Cache, CacheMiddleware, Rule
from tests.http.support import Origin, expiry, get


async def texts(app, *urls):
    return "".join([(await get(app, url)).text for url in urls])


async def test_the_first_matching_rule_applies_and_other_paths_pass_untouched(cache):
    rules = [Rule("/a/live", ttl=0), Rule("/a/{id:int}", ttl=60), Rule("/a/{id}")]
    app = CacheMiddleware(Origin(), cache, rules)
    assert await texts(app, "/a/live", "/a/live", "/a/1", "/a/1", "/a/x", "/a/x") == "123345"
    assert "cache-status" not in (await get(app, "/b")).headers
    assert (await get(app, "/a/" + "9" * 5000)).outcome == 'fwd=bypass; detail="path"'


async def test_null_ttl(cache, clock):
    app = CacheMiddleware(Origin(status=404), cache, [Rule("/", ttl=60, null_ttl=20)])
    assert await texts(app, "/", "/") == "11"
    clock.skip(20)
    assert await texts(app, "/") == "2"


async def test_ignored_query_parameters_reach_neither_the_key_nor_the_page(cache):
    origin = Origin(lambda request: PlainTextResponse(f"[{request.url.query}]"))
    app = CacheMiddleware(origin, cache, [Rule("/", ttl=60, ignore_query=["utm_*", "gclid"])])
    assert (
        await texts(app, "/?utm_source=a&page=2", "/?page=2&gclid", "/?gclid=1", "/")
        == "[page=2][page=2][][]"
    )
    assert origin.calls == 2


async def test_tags_see_converted_parameters(cache):
    app = CacheMiddleware(Origin(), cache, [Rule("/{id:int}", ttl=60, tags=["product:{id}"])])
    assert await texts(app, "/007", "/8") == "12"
    await cache.invalidate_tags("product:7")
    assert await texts(app, "/007", "/8") == "32"


async def test_cache_tag_adds_tags_and_is_passed_on_with_what_is_not_stored(cache, other_cache):
    origin = Origin(headers={"cache-tag": "a, brand:{x}"})
    app = CacheMiddleware(origin, other_cache, [Rule("/", ttl=60)])
    replies = [await get(app, "/"), await get(app, "/"), await get(app, "/", {"cookie": "a=b"})]
    await cache.invalidate_tags("brand:{x}")
    origin.headers["set-cookie"] = "a=b"
    replies.append(await get(app, "/"))
    assert [reply.text for reply in replies] == list("1123")
    assert ["cache-tag" in reply.headers for reply in replies] == [False, False, True, True]


@pytest.mark.parametrize("by", ["path", "cache-tag"])
async def test_a_response_made_before_an_invalidation_is_not_stored(cache, other_cache, by):
    app = CacheMiddleware(origin := Origin(headers={"cache-tag": "t"}), cache, [Rule("/", ttl=60)])
    origin.open.clear()
    early = get(app, "/")
    await origin.called(1)
    await (other_cache.invalidate_path("/") if by == "path" else other_cache.invalidate_tags("t"))
    origin.open.set()
    assert (await early).outcome == "fwd=uri-miss"
    assert await texts(app, "/") == "2"


@pytest.mark.parametrize("by", ["invalidate_path", "clear", "POST", "DELETE"])
async def test_every_query_string_and_variant_of_a_path_goes(cache, by):
    app = CacheMiddleware(Origin(headers={"vary": "referer"}), cache, [Rule("/p/{id:int}", ttl=60)])

    async def outcomes():
        requests = [
            ("/p/7", {}),
            ("/p/07", {}),
            ("/p/7?a", {}),
            ("/p/7", {"referer": "x"}),
            ("/p/7", {"host": "x"}),
        ]
        return [(await get(app, *request)).outcome == "hit" for request in requests]

    await outcomes()
    await get(app, "/p/8")
    assert all(await outcomes())
    if by.isupper():
        assert (await get(app, "/p/7?b", {"authorization": "x"}, method=by)).outcome == "fwd=method"
    else:
        await (cache.clear() if by == "clear" else cache.invalidate_path("/p/7"))
    assert not any(await outcomes())
    assert ((await get(app, "/p/8")).outcome == "hit") == (by != "clear")


async def test_a_write_invalidates_before_its_client_hears_of_it(cache, other_cache):
    origin = Origin()
    writer, reader = (CacheMiddleware(origin, worker, [Rule("/", ttl=60)]) for worker in (cache, other_cache))
    await get(reader, "/")
    seen = []

    async def server(scope, receive, send):
        async def send_and_look(message):
            seen.append((await get(reader, "/")).text)
            await send(message)

        await writer(scope, receive, send_and_look)

    await get(server, "/", method="PUT")
    assert seen == ["3", "3"]


@pytest.mark.parametrize(("method", "status"), [("POST", 403), ("PUT", 500), ("OPTIONS", 200)])
async def test_a_failed_or_safe_request_invalidates_nothing(cache, method, status):
    app = CacheMiddleware(origin := Origin(), cache, [Rule("/", ttl=60)])
    await get(app, "/")
    origin.status = status
    await get(app, "/", method=method)
    assert await texts(app, "/") == "1"


async def test_a_disabled_cache_serves_nothing_and_still_invalidates(cache, other_cache):
    cache.configure(enabled=False)
    origin = Origin()
    disabled, enabled = (
        CacheMiddleware(origin, worker, [Rule("/", ttl=60)]) for worker in (cache, other_cache)
    )
    assert await texts(enabled, "/") + await texts(disabled, "/", "/") == "123"
    await get(disabled, "/", method="POST")
    assert await texts(enabled, "/") == "5"


async def test_another_version_is_a_miss(cache):
    origin = Origin()
    apps = [CacheMiddleware(origin, cache, [Rule("/", ttl=60, version=version)]) for version in (1, 1, 2)]
    assert [await texts(app, "/") for app in apps] == ["1", "1", "2"]


async def test_a_filter_answers_404_without_the_app(cache):
    products = cache.bloom("products", capacity=1000, error_rate=1e-6)
    await products.rebuild([7])
    missing = JSONResponse({"detail": "no such product"}, 404)
    rules = [
        Rule("/{id:int}", ttl=60, bloom=products),
        Rule("/{shop}/{id:int}", ttl=60, bloom=products, member="{id}", not_found=missing),
    ]
    app = CacheMiddleware(origin := Origin(), cache, rules)
    for url, body in [("/8", b"Not Found"), ("/a/8", missing.body)] * 2:
        reply = await get(app, url)
        assert (reply.status, reply.body, reply.outcome) == (404, body, 'hit; detail="rejected"')
        assert len(reply.headers.getlist("cache-status")) == 1
    assert origin.calls == 0
    await products.add(8)
    assert await texts(app, "/007", "/a/8") == "12"


@pytest.mark.parametrize("status", [200, 302, 404])
async def test_the_audit_adds_an_id_only_if_its_page_exists(cache, status):
    products = cache.bloom("products", capacity=1000, error_rate=1e-6, audit_every=0.1)
    await products.rebuild([7])
    app = CacheMiddleware(Origin(status=status), cache, [Rule("/{id:int}", ttl=60, bloom=products)])
    await expiry()
    assert await texts(app, "/8") == "1"
    assert await products.contains(8) == (status == 200)


_FILTER = Cache().bloom("elsewhere", capacity=10)


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("products", {}, 'starts with "/"'),
        ("/{id:number}", {}, "number"),
        ("/{id}/{id}", {}, "Duplicated"),
        ("/static/*", {}, "rest:path"),
        ("/search?q=", {}, "query string"),
        ("/{id: int}", {}, "only itself"),
        ("/post/<int:pk>", {}, "<int:pk> is not Starlette's"),
        ("/post/:id", {}, ":id is not Starlette's"),
        ("/", {"invalidate_on": ["get"]}, "methods that write"),
        ("/", {"invalidate_on": "PUT, POST"}, "one in each"),
        ("/", {"ttl": -1}, "ttl"),
        ("/", {"ttl": "60"}, "ttl"),
        ("/", {"null_ttl": -1}, "null_ttl"),
        ("/", {"stale_if_error": True}, "stale_if_error"),
        ("/", {"jitter": 2}, "jitter"),
        ("/", {"max_loads": 0}, "max_loads"),
        ("/", {"anyone": "false"}, "anyone"),
        ("/", {"vary": ["cookie, origin"]}, "one in each"),
        ("/", {"vary": ["*"]}, "exact header names"),
        ("/", {"vary": ["range"]}, "cannot name"),
        ("/", {"vary": [b"cookie"]}, "list of strings"),
        ("/{id}", {"tags": ["user:{user_id}"]}, "user_id"),
        ("/{id}", {"member": "{id}"}, "add bloom="),
        ("/{id}", {"bloom": "products"}, "cache.bloom"),
        ("/{a}/{b}", {"bloom": _FILTER}, "member="),
        ("/{id}", {"bloom": _FILTER, "ttl": 0}, "do nothing"),
        ("/{id}", {"bloom": _FILTER, "not_found": KeyError()}, "must be a response"),
    ],
)
def test_a_rule_that_cannot_work(path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Rule(path, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache": "redis://localhost"}, "must be a Cache"),
        ({"rules": Rule("/")}, "must be a list"),
        ({"rules": ["/products"]}, "must be a Rule"),
        ({"rules": [Rule("/{id}"), Rule("/me")]}, "never apply"),
        ({"rules": [Rule("/{id}"), Rule("/{name}")]}, "never apply"),
        ({"rules": [Rule("/a/{rest:path}"), Rule("/a/b/{id}")]}, "never apply"),
        ({"rules": [Rule("/{id}", bloom=_FILTER)]}, "another cache"),
        ({"ignore_headers": ["*"]}, "anyone=True"),
        ({"ignore_headers": ["Cookie"]}, "credential"),
        ({"ignore_cookies": ["*"]}, "every cookie"),
    ],
)
def test_a_middleware_that_cannot_work(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CacheMiddleware(Origin(), **{"cache": Cache(), **options})


@pytest.mark.parametrize(
    ("header", "tag"), [("café", "café"), ("café".encode().decode("latin-1"), "café"), ('5", b', "b")]
)
async def test_cache_tags_with_accents_or_quotes(cache, header, tag):
    app = CacheMiddleware(Origin(headers={"cache-tag": header}), cache, [Rule("/", ttl=60)])
    assert await texts(app, "/", "/") == "11"
    await cache.invalidate_tags(tag)
    assert await texts(app, "/") == "2"
