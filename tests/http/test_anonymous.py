"""A stored page is made from its key alone."""

import asyncio
import gzip
import html
import random
import re
from time import monotonic
from types import SimpleNamespace
from uuid import uuid4

import pytest
from starlette.applications import Starlette
from starlette.authentication import AuthCredentials, SimpleUser, UnauthenticatedUser
from starlette.background import BackgroundTask
from starlette.middleware.gzip import GZipMiddleware
from starlette.middleware.sessions import SessionMiddleware
from starlette.responses import PlainTextResponse, RedirectResponse, StreamingResponse
from starlette.routing import Route

from asyncguard import Cache, CacheMiddleware, Rule
from tests.http.support import Origin, get, waiting

ADDRESS = ("203.0.113.7", 4000)
TRACE = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"


def site(origin, cache, middleware=(), **rule):
    return CacheMiddleware(origin, cache, [Rule("/{rest:path}", **{"ttl": 60} | rule)], **dict(middleware))


def visit(app, url="/", headers=(), **scope):
    return get(app, url, headers, **{"client": ADDRESS} | scope)


def printing(read, **headers):
    return Origin(lambda request: PlainTextResponse(str(read(request)), headers=headers))


async def test_the_app_sees_the_key_and_tracing_headers(cache):
    headers = {
        "accept-language": "de",
        "cookie": "_ga=1; lang=de",
        "forwarded": "for=198.51.100.1;proto=https",
        "referer": "https://mail.test/inbox",
        "traceparent": TRACE,
        "user-agent": "Firefox",
        "x-forwarded-for": "198.51.100.1",
    }
    app = site(
        origin := Origin(), cache, {"shared": ["client"]}, vary=["Cookie: lang"], ignore_query=["utm_*"]
    )
    await visit(app, "/?page=2&utm_source=mail", headers)
    (request,) = origin.requests
    assert dict(request.headers) == {
        "accept-language": "de",
        "cookie": "lang=de",
        "forwarded": ";proto=https",
        "host": "shop.test",
        "traceparent": TRACE,
    }
    assert (request.url.query, request.client.host) == ("page=2", "unknown")


async def test_with_no_ttl_the_app_sees_the_request(cache):
    headers = {
        "referer": "a",
        "cookie": "_ga=1",
        "cf-ipcity": "Ulm",
        "forwarded": "for=192.0.2.1",
        "host": "a",
    }
    await visit(site(origin := Origin(), cache, ttl=None), "/", headers)
    (request,) = origin.requests
    assert (dict(request.headers), request.client) == (headers, ADDRESS)


PERSONAL = {"cf-ipcity": "{}", "hx-current-url": "/{}", "baggage": "user={}", "cookie": "OptanonConsent={}"}


@pytest.mark.parametrize("name", PERSONAL)
@pytest.mark.parametrize("control", ["max-age=60", "no-cache"])
async def test_with_no_ttl_a_shared_page_is_made_without_what_is_personal(cache, other_cache, name, control):
    origin = printing(lambda request: request.headers.get(name), **{"cache-control": control, "etag": '"1"'})
    apps = [site(origin, worker, ttl=None) for worker in (cache, other_cache)]
    crowd = [visit(apps[number % 2], "/", {name: PERSONAL[name].format(number)}) for number in range(10)]
    assert {reply.text for reply in [*await asyncio.gather(*crowd), await visit(apps[0])]} == {"None"}
    assert control == "no-cache" or origin.calls == 2


@pytest.mark.parametrize("name", PERSONAL)
async def test_with_no_ttl_a_page_may_vary_on_what_is_personal(cache, name):
    origin = printing(lambda request: request.headers.get(name), vary=name, **{"cache-control": "max-age=60"})
    app = site(origin, cache, ttl=None)
    for value in map(PERSONAL[name].format, "abab"):
        reply = await visit(app, "/", {name: value, "fly-client-ip": f"192.0.2.{origin.calls}"})
        assert reply.text == value
    assert reply.outcome == "hit"


async def test_with_no_ttl_a_page_that_turns_private_sees_its_client_again(cache):
    headers = {"cache-control": "max-age=60"}
    origin = Origin(lambda request: PlainTextResponse(request.headers.get("cf-ipcity", "-"), headers=headers))
    app = site(origin, cache, ttl=None)
    assert (await visit(app, "/", {"cf-ipcity": "Ulm"})).text == "-"
    headers["cache-control"] = "private"
    await cache.invalidate_path("/")
    assert (await visit(app, "/", {"cf-ipcity": "Ulm"})).text == "Ulm"


async def test_with_no_ttl_a_page_without_what_is_personal_passes_verification(redis):
    origin = printing(lambda request: request.headers.get("cf-ipcity"), **{"cache-control": "max-age=60"})
    async with Cache(redis.url, verify=1) as cache:
        app = site(origin, cache, ttl=None)
        outcomes = [(await visit(app, "/", {"cf-ipcity": city})).outcome for city in "abc"]
    assert outcomes[1:] == ["hit", "hit"]
    assert {request.headers.get("cf-ipcity") for request in origin.requests[2:]} == {None}


@pytest.mark.parametrize("ttl", [60, None])
@pytest.mark.parametrize(
    "read",
    [
        lambda request: request.headers.get("cf-ipcity"),
        lambda request: request.headers.get("traceparent"),
        lambda request: getattr(request.state, "city", None),
    ],
)
async def test_verification_does_not_take_its_own_client_for_a_difference(redis, ttl, read, monkeypatch):
    differences = []  # They are reported only after a pause.
    monkeypatch.setattr("asyncguard._verify.check.judge_after_grace", lambda _, hit: differences.append(hit))
    async with Cache(redis.url, verify=1) as cache:
        origin = printing(
            lambda request: read(request) if origin.calls > 1 else None, **{"cache-control": "max-age=60"}
        )
        app = site(origin, cache, ttl=ttl)
        await visit(app, state={"city": "Graz"})
        reply = await visit(app, "/", {"cf-ipcity": "Ulm", "traceparent": TRACE}, state={"city": "Ulm"})
        assert (reply.outcome, differences) == ("hit", [])
        origin.respond = lambda request: PlainTextResponse("changed")
        await visit(app, state={"city": "Graz"})
        assert len(differences) == 1


def with_state(app, make):
    async def outer(scope, receive, send):
        scope.setdefault("state", {}).update(make(scope))
        await app(scope, receive, send)

    return outer


@pytest.mark.parametrize("wrap", [str, lambda text: [text], lambda text: SimpleNamespace(address=text)])
@pytest.mark.parametrize("option", [{}, {"anyone": True}, {"vary": ["cookie"]}])
async def test_state_about_an_anonymous_client_reaches_no_other(cache, wrap, option):
    app = site(printing(lambda request: request.state.place), cache, **option)
    app = with_state(app, lambda scope: {"place": wrap(scope["client"][0])})
    for address in ("192.0.2.1", "192.0.2.2"):
        reply = await visit(app, "/", {"cookie": "cookieconsent_status=allow"}, client=(address, 1))
        assert (reply.text, reply.outcome) == (str(wrap(address)), 'fwd=uri-miss; detail="state"')


async def test_with_no_ttl_a_city_in_the_state_reaches_no_other_client(cache):
    app = site(
        printing(lambda request: request.state.city, **{"cache-control": "max-age=60"}), cache, ttl=None
    )
    for city in ("Ulm", "Graz"):
        assert (await visit(app, "/", {"cf-ipcity": city}, state={"city": city})).text == city


async def test_state_that_keeps_a_page_from_being_shared_is_named_once(cache, caplog):
    app = site(printing(lambda request: request.state.nonce == "abc"), cache)
    for url in ("/a", "/b"):
        assert (await visit(app, url, state={"nonce": "abc"})).text == "True"
    assert caplog.text.count("reads 'nonce' in request.state") == 1


@pytest.mark.parametrize("value", [None, False, UnauthenticatedUser()])
async def test_state_that_describes_nobody_costs_no_hit(cache, value):
    app = site(
        printing(lambda request: request.state.value is value and bool(request.state.request_id)), cache
    )
    app = with_state(
        app, lambda scope: {"value": value, "request_id": str(uuid4()), "unread": scope["client"]}
    )
    replies = [await visit(app), await visit(app)]
    assert [(reply.text, reply.outcome) for reply in replies] == [
        ("True", "fwd=uri-miss; stored"),
        ("True", "hit"),
    ]


async def test_a_request_id_in_the_state_is_not_replayed(cache):
    app = site(printing(lambda request: request.state.request_id), cache)
    for own in ("request-1", "request-2", "request-3"):
        assert (await visit(app, state={"request_id": own})).text == own


@pytest.mark.parametrize("cookie", ["theme=dark", "session=1", "sid=0123456789abcdef"])
async def test_a_cookie_in_the_key_does_not_account_for_the_state(cache, cookie):
    app = site(printing(lambda request: request.state.city), cache, vary=["cookie"])
    for city in ("Ulm", "Graz"):
        assert (await visit(app, "/", {"cookie": cookie}, state={"city": city})).text == city


@pytest.mark.parametrize("name", ["authorization", "x-token"])
async def test_a_users_own_copy_may_show_that_users_state(cache, name):
    app = site(
        printing(lambda request: request.state.name),
        cache,
        {"credentials": ["x-token"]},
        vary=[name, "state:name"],
    )
    replies = [await visit(app, "/", {name: user}, state={"name": user.upper()}) for user in "aba"]
    assert ([reply.text for reply in replies], replies[-1].outcome) == (["A", "B", "A"], "hit")


@pytest.mark.parametrize("ttl", [60, None])
async def test_a_tracing_header_that_a_page_would_escape_makes_no_shared_page(cache, ttl):
    control = {"cache-control": "max-age=60"}
    origin = printing(lambda request: html.escape(request.headers.get("x-request-id", "")), **control)
    app = site(origin, cache, ttl=ttl)
    await visit(app, "/", {"x-request-id": "<ann's text>"})
    assert (await visit(app)).text == ""


def signing_in(app):
    """Outer middleware that finds the user, and leaves it wherever real ones do."""

    async def outer(scope, receive, send):
        name = dict(scope["headers"]).get(b"authorization", b"").decode()
        scope["user"] = SimpleUser(name) if name else UnauthenticatedUser()
        scope["auth"] = AuthCredentials([name] if name else [])
        scope["session"] = {"name": name} if name else {}
        scope.setdefault("state", {})["name"] = name
        await app(scope, receive, send)

    return outer


@pytest.mark.parametrize(
    "read",
    [
        lambda request: request.user.display_name,
        lambda request: "".join(request.auth.scopes),
        lambda request: request.session.get("name", ""),
        lambda request: request.headers.get("authorization", ""),
    ],
)
async def test_a_page_for_anyone_is_made_for_a_guest(cache, read):
    app = signing_in(site(origin := printing(read), cache, anyone=True))
    assert [(await visit(app, "/", headers)).text for headers in ({"authorization": "alice"}, {})] == ["", ""]
    assert origin.calls == 1


@pytest.mark.parametrize(
    "read", [lambda request: request.state.name, lambda request: getattr(request.state, "name", "wrong")]
)
async def test_a_page_that_reads_a_users_state_is_that_users_own(cache, read):
    app = signing_in(site(printing(read), cache, anyone=True))
    assert [(await visit(app, "/", headers)).text for headers in ({"authorization": "alice"}, {})] == [
        "alice",
        "",
    ]


async def test_the_state_of_the_lifespan_is_everyones(cache):
    async def origin(scope, receive, send):
        if scope["type"] == "lifespan":
            scope["state"]["pool"] = "open"
        else:
            await PlainTextResponse(scope["state"]["pool"])(scope, receive, send)

    app, state = site(origin, cache, anyone=True), {}
    await app({"type": "lifespan", "state": state}, None, None)
    reply = await visit(signing_in(app), "/", {"authorization": "alice"}, state=dict(state))
    assert (reply.text, reply.outcome) == ("open", "fwd=uri-miss; stored")


@pytest.mark.parametrize(
    "refuse",
    [
        lambda: PlainTextResponse("Who are you?", 401),
        lambda: RedirectResponse("/login"),
        lambda: PlainTextResponse("guest", headers={"set-cookie": "guest=1"}),
        lambda: PlainTextResponse("guest", headers={"cache-control": "private"}),
        lambda: PlainTextResponse("Oops", 500),
        lambda: 1 / 0,
    ],
)
async def test_if_it_cannot_be_shared_each_client_asks_for_itself(cache, refuse):
    async def respond(request):
        if name := request.headers.get("authorization"):
            return PlainTextResponse(f"{name} at {request.client.host}")
        if origin.calls == 1:
            await waiting(cache, 1)
        return refuse()

    app = site(origin := Origin(respond), cache, anyone=True)
    for _ in range(2):
        replies = await asyncio.gather(*(visit(app, "/", {"authorization": name}) for name in ("ann", "bob")))
        assert [reply.text for reply in replies] == ["ann at 203.0.113.7", "bob at 203.0.113.7"]


async def test_a_client_does_not_wait_for_the_call_that_was_of_no_use(cache):
    finish = asyncio.Event()

    def respond(request):
        task = None if "user-agent" in request.headers else BackgroundTask(finish.wait)
        return PlainTextResponse(str(task is None), headers={"cache-control": "private"}, background=task)

    reply = visit(site(Origin(respond), cache), "/", {"user-agent": "a"})
    await asyncio.wait_for(reply.answered.wait(), 5)
    finish.set()
    assert (await reply).text == "True"


async def test_an_event_stream_that_was_of_no_use_is_ended(cache):
    async def events(name):
        yield name
        if name == "nobody":
            await asyncio.Event().wait()

    def respond(request):
        name = request.headers.get("user-agent", "nobody")
        return StreamingResponse(events(name), media_type="text/event-stream")

    assert (await visit(site(Origin(respond), cache), "/", {"user-agent": "ann"})).text == "ann"


async def test_a_write_to_the_session_reaches_its_own_client(cache):
    async def count(request):
        request.session["visits"] = request.session.get("visits", 0) + 1
        return PlainTextResponse(str(request.session["visits"]))

    app = SessionMiddleware(site(Starlette(routes=[Route("/", count)]), cache), "secret")
    for reply in (await visit(app), await get(app, "/?other")):
        assert (reply.text, "set-cookie" in reply.headers) == ("1", True)


@pytest.mark.parametrize("ttl", [60, None])
async def test_a_hit_varies_on_cookie_as_its_miss_did(cache, ttl):
    origin = printing(lambda request: request.session.get("name"), **{"cache-control": "max-age=60"})
    app = SessionMiddleware(site(origin, cache, ttl=ttl), "secret")
    miss, hit = await visit(app, "/", {"cookie": "_ga=1"}), await visit(app, "/", {"cookie": "_ga=2"})
    assert (hit.outcome, hit.headers.getlist("vary")) == ("hit", miss.headers.getlist("vary"))


async def test_vary_cookie_does_not_split_visitors_with_only_analytics(cache, other_cache):
    origin = Origin(headers={"vary": "Cookie"})
    apps = [site(origin, worker) for worker in (cache, other_cache)]
    replies = [await visit(apps[number % 2], "/", {"cookie": f"_ga={number}"}) for number in range(50)]
    assert {(reply.text, reply.headers["vary"]) for reply in replies} == {("1", "Cookie")}


async def test_compression_inside_still_works(cache):
    app = site(GZipMiddleware(origin := Origin(lambda _: PlainTextResponse("a" * 1000))), cache)
    for _ in range(2):
        reply = await visit(app, "/", {"accept-encoding": "gzip, deflate, br, zstd", "traceparent": TRACE})
        assert gzip.decompress(reply.body) == (await visit(app)).body == b"a" * 1000
    assert origin.calls == 2


@pytest.mark.parametrize("ttl", [60, None])
async def test_a_request_id_stays_with_its_request(cache, ttl):
    def respond(request):
        own = request.headers.get("x-request-id", "made-by-the-app")
        return PlainTextResponse("page", headers={"x-request-id": own, "cache-control": "max-age=60"})

    app = site(Origin(respond), cache, ttl=ttl)
    for url, headers, own in [
        ("/a", {"x-request-id": "abcdef-123"}, "abcdef-123"),
        ("/b", {}, "made-by-the-app"),
    ]:
        assert (await visit(app, url, headers)).headers["x-request-id"] == own
        hit = await visit(app, url)
        assert (hit.outcome, hit.headers.get("x-request-id")) == ("hit", None)


@pytest.mark.parametrize("wrap", [lambda app: app, lambda app: GZipMiddleware(app, minimum_size=0)])
async def test_a_page_that_prints_its_trace_is_made_again_without_one(cache, wrap):
    app = site(wrap(printing(lambda request: request.headers.get("traceparent", "")[3:35])), cache)
    headers = {"traceparent": TRACE, "accept-encoding": "gzip"}
    assert [(await visit(app, "/", headers)).outcome for _ in range(3)] == [
        'fwd=uri-miss; detail="tracing"',
        "fwd=uri-miss; stored",
        "hit",
    ]


async def test_fills_are_traced_again_a_while_after_an_echo(cache, monkeypatch):
    app = site(origin := printing(lambda request: request.query_params.get("q")), cache)
    for url in (f"/?q={TRACE}", "/a"):
        await visit(app, url, {"traceparent": TRACE})
    monkeypatch.setattr("asyncguard._http.filling.hints.monotonic", lambda: monotonic() + 61)
    await visit(app, "/b", {"traceparent": TRACE})
    assert ["traceparent" in request.headers for request in origin.requests] == [True, False, True]


@pytest.mark.parametrize("status", [301, 307])
@pytest.mark.parametrize("ttl", [60, None])
@pytest.mark.parametrize("option", [{"ignore_query": ["utm_*"]}, {"query": ["page"]}])
async def test_a_redirect_keeps_each_visitors_campaign(cache, other_cache, status, ttl, option):
    headers = {"cache-control": "max-age=60"} if status == 301 else None
    origin = Origin(lambda request: RedirectResponse(f"/new?{request.url.query}", status, headers))
    for worker in (cache, other_cache):
        app = site(origin, worker, ttl=ttl, **option)
        for query in ("utm_source=a", "", "utm_source=b", ""):
            reply = await visit(app, f"/old?{query}")
            assert reply.headers["location"] == f"/new?{query}"
    assert (reply.outcome == "hit") == (status == 301)


async def test_query_names_the_parameters_that_count(cache):
    app = site(printing(lambda request: request.url.query), cache, query=["page", "filter[name]", "sort*"])
    asked = {
        "page=1&junk=1": "page=1",
        "junk=2&page=1": "page=1",
        "p%61ge=2": "p%61ge=2",
        "filter%5Bname%5D=a&sort_by=b&x": "filter%5Bname%5D=a&sort_by=b",
        "junk=3": "",
    }
    assert {query: (await visit(app, f"/?{query}")).text for query in asked} == asked
    assert (await visit(app, "/?page=1&junk=9")).outcome == "hit"


@pytest.mark.parametrize("name", ["api_key", "API_KEY", "access%5Ftoken", "X-Amz-Signature", "seal"])
@pytest.mark.parametrize("option", [{}, {"query": ["page"]}, {"ignore_query": ["*"]}])
async def test_a_credential_in_the_query_is_checked_every_time(cache, name, option):
    app = site(origin := Origin(), cache, {"credentials": ["query:seal"]}, **option)
    assert (await visit(app, f"/?{name}=1")).outcome.startswith('fwd=bypass; detail="query ')
    origin.status = 401
    assert (await visit(app, f"/?{name}=1")).status == 401


async def test_a_rule_may_put_a_credential_of_the_query_in_the_key(cache):
    app = site(Origin(), cache, query=["token"])
    assert [(await visit(app, f"/?token={token}")).text for token in "aba"] == ["1", "2", "1"]


@pytest.mark.parametrize("ttl", [60, None])
async def test_with_credentials_named_the_rest_shares_unseen(cache, ttl):
    origin = Origin(headers={"cache-control": "max-age=60"})
    app = site(origin, cache, {"credentials": ["Cookie: sid", " X-Token"]}, ttl=ttl)
    for number in range(3):
        reply = await visit(app, "/", {"x-foo": str(number), "cookie": f"new={number}"})
        assert reply.text == ("1" if ttl else "2")
    assert {"x-foo", "cookie"}.isdisjoint(origin.requests[-1].headers)
    for headers in (
        {"cookie": "new=1; sid=2"},
        {"x-token": "1"},
        {"authorization": "1"},
        {"cookie": "session=1"},
    ):
        assert (await visit(app, "/", headers)).outcome.startswith("fwd=bypass")


async def test_one_cookie_in_the_key(cache):
    app = site(printing(lambda request: request.cookies), cache, vary=["cookie:lang"])
    cookies = ["lang=de; _ga=1", "_ga=2;lang=en", "_ga=3", "_ga=4; lang=de"]
    replies = [await visit(app, "/", {"cookie": cookie}) for cookie in cookies]
    assert [reply.text for reply in replies] == ["{'lang': 'de'}", "{'lang': 'en'}", "{}", "{'lang': 'de'}"]
    assert replies[-1].outcome == "hit"
    for headers in ({"cookie": "lang=de; sid=1"}, {"cookie:lang": "de"}):
        assert (await visit(app, "/", headers)).outcome.startswith("fwd=bypass")
    assert (await visit(app, "/", {"cookie": "lang=de"}, session={"user": 1})).outcome.startswith(
        "fwd=bypass"
    )


@pytest.mark.parametrize("value", ["a,b", '{"ads": false, "stats": true}', "consent:yes,id:YQ==,action:no"])
async def test_an_ignored_cookie_may_have_any_value(cache, value):
    app = site(Origin(), cache, {"ignore_cookies": ["choices"]})
    await visit(app)
    assert (await visit(app, "/", {"cookie": f"choices={value}; _ga=1"})).outcome == "hit"


async def test_an_ignored_language_leaves_the_key(cache):
    app = site(origin := Origin(), cache, {"ignore_headers": ["Accept-Language"]})
    assert [(await visit(app, "/", {"accept-language": each})).text for each in ("de", "en")] == ["1", "1"]
    assert "accept-language" not in origin.requests[0].headers


async def test_the_spellings_of_a_host_are_one_page(cache):
    app = site(printing(lambda request: request.headers["host"]), cache)
    hosts = [
        "Shop.Test.:80",
        "shop.test",
        "SHOP.TEST",
        "shop.test:80",
        "shop.test.",
        "shop.test:8080",
        "[::1]:80",
    ]
    replies = [await visit(app, "/", {"host": host}) for host in hosts]
    assert [reply.text for reply in replies] == ["shop.test"] * 5 + ["shop.test:8080", "[::1]"]
    assert [reply.outcome for reply in replies[1:5]] == ["hit"] * 4


@pytest.mark.parametrize("is_async", [False, True])
async def test_store_if_has_the_last_word(cache, is_async):
    def is_good(response):
        return (
            response.status_code == 200 and response.headers["x-a"] == "1" and b"error" not in response.body
        )

    async def is_good_later(response):
        return is_good(response)

    origin = printing(lambda request: request.url.path, **{"x-a": "1"})
    app = site(origin, cache, store_if=is_good_later if is_async else is_good)
    replies = [await visit(app, url) for url in ("/error", "/fine") * 2]
    assert [reply.text for reply in replies] == ["/error", "/fine"] * 2
    assert [reply.outcome for reply in replies[2:]] == ['fwd=uri-miss; detail="store-if"', "hit"]


async def test_a_store_if_that_raises_costs_only_the_hit(cache, caplog):
    assert (await visit(site(Origin(), cache, store_if=lambda _: 1 / 0))).status == 200
    assert "store_if of /{rest:path} failed" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"credentials": ["body:id"]}, "one name in each string"),
        ({"credentials": ["a, b"]}, "one name in each string"),
        ({"credentials": [1]}, "list of strings"),
        ({"ignore_headers": ["Host"]}, "always in the key"),
    ],
)
def test_lists_that_make_no_sense(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        site(Origin(), Cache(), options)


PLACES = """
    referer user-agent x-forwarded-for x-real-ip x-request-id traceparent tracestate accept-encoding
    accept-language authorization x-foo x-app-build cookie:_ga cookie:lang cookie:theme cookie:sid
    query:utm_source query:page query:api_key query:junk forwarded client
    cf-ipcity baggage hx-current-url hx-target x-vercel-id cookie:OptanonConsent
    """.split()  # noqa: SIM905


def options_at_random(chance):
    def some(*names):
        return [name for name in names if chance.random() < 0.3]

    rule = {
        "anyone": chance.random() < 0.5,
        "vary": some("authorization", "cookie:lang", "user-agent", "x-foo"),
        "ignore_query": some("utm_*", "junk"),
        "query": chance.choice([None, ["page"], []]),
        "stale_while_revalidate": chance.choice([0, 60]),
    }
    middleware = {
        "ignore_headers": some("x-app-*", "accept-language", "x-foo"),
        "ignore_cookies": some("theme", "sid"),
        "credentials": chance.choice([None, [], ["cookie:sid"]]),
    }
    return rule, middleware


def request_with(secrets):
    def part(prefix):
        return [
            f"{name.removeprefix(prefix)}={value}"
            for name, value in secrets.items()
            if name.startswith(prefix)
        ]

    headers = {name: value for name, value in secrets.items() if ":" not in name and name != "client"}
    if "forwarded" in headers:
        headers["forwarded"] = f"for={headers['forwarded']};proto=https"
    if cookies := part("cookie:"):
        headers["cookie"] = "; ".join(cookies)
    return "/?" + "&".join(part("query:")), headers, (secrets.get("client", "proxy"), 1)


@pytest.mark.parametrize("seed", range(40))
async def test_nothing_outside_the_key_reaches_another_client(cache, seed):
    """Each value is one client's secret. So if it is in the key, no other client has that page either."""
    chance = random.Random(seed)
    vary = chance.choice(["", "cookie", "referer", "authorization, x-foo", "accept-encoding, forwarded"])

    def echo(request):
        user, is_curious = request.user, chance.random() < 0.05
        address = (request.state.address, request.scope) if is_curious else None
        scope = {name: value for name, value in request.scope.items() if name not in ("client", "state")}
        seen = repr((scope, user.display_name, request.auth.scopes, address))
        headers = {"vary": vary, "x-seen": ",".join(re.findall(r"secret\w+", seen))}
        return PlainTextResponse(seen, chance.choice([200, 200, 200, 301, 404]), headers)

    rule, middleware = options_at_random(chance)
    app = signing_in(site(Origin(echo), cache, middleware, **rule))
    app = with_state(app, lambda scope: {"address": scope["client"][0].removeprefix("proxy") or None})
    outcomes = []

    async def client(number):
        places = chance.sample(PLACES, chance.choice([0, 1, 1, 2, 3]))
        secrets = {place: f"secret{number}x{index}" for index, place in enumerate(places)}
        url, headers, address = request_with(secrets)
        reply = await get(app, url, headers, client=address, method=chance.choice(["GET"] * 5 + ["HEAD"]))
        outcomes.append(reply.outcome)
        assert set(re.findall(r"secret\w+", repr((reply.body, reply.headers.raw)))) <= set(secrets.values())

    for round_ in range(20):
        await asyncio.gather(*(client(round_ * 5 + each) for each in range(5)))
        if round_ % 2:
            await cache.clear()
    assert any(outcome == "hit" or "collapsed" in outcome for outcome in outcomes)
