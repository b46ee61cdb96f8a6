"""Nobody gets a response that was made for another."""

import asyncio
import itertools
import string
from contextvars import ContextVar

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.authentication import BaseUser, SimpleUser, UnauthenticatedUser
from starlette.middleware.sessions import SessionMiddleware
from starlette.responses import PlainTextResponse

from asyncguard import Cache, CacheMiddleware, Rule
from asyncguard._http.rules.known import HARMLESS, ORIGIN, TRACING
from asyncguard._http.sharing.headers import CONDITIONS
from tests.http.support import Origin, get, waiting

PUBLIC = {"cache-control": "public, max-age=60"}


def echo(name, headers=None):
    return Origin(lambda request: PlainTextResponse(repr(request.headers.getlist(name)), headers=headers))


async def each_gets_its_own(app, name, values):
    def visit(value):
        return get(app, "/me", {} if value is None else {name: value})

    expected = [repr([] if value is None else [value]) for value in values]
    assert [reply.text for reply in await asyncio.gather(*map(visit, values * 3))] == expected * 3
    assert [(await visit(value)).text for value in values * 2] == expected * 2


@pytest.mark.parametrize("name", ["authorization", "cookie", "x-api-key", "x-tenant", "x-forwarded-user"])
@pytest.mark.parametrize("headers", [None, PUBLIC])
async def test_two_tokens_and_none(cache, name, headers):
    app = CacheMiddleware(echo(name, headers), cache, [Rule("/me", ttl=60)])
    await each_gets_its_own(app, name, ["a=A", "a=B", None])
    assert (await get(app, "/me", {name: "a=A"})).outcome == f'fwd=bypass; detail="header {name}"'


_names = st.text(string.ascii_lowercase + "-_1", min_size=1, max_size=12)
_near_misses = st.builds("{}{}".format, st.sampled_from(sorted(map(bytes.decode, HARMLESS.exact))), _names)
_known = st.sampled_from(sorted(map(bytes.decode, ORIGIN.exact - {b"host"} | {b"authorization", b"cookie"})))
_values = st.lists(st.text("ABab01=:-", min_size=1, max_size=6), min_size=2, max_size=3, unique=True)
_namespaces = itertools.count()


@settings(max_examples=150)
@given(
    name=(_names | _near_misses | _known).filter(
        lambda name: all(name.encode() not in each for each in (HARMLESS, TRACING, CONDITIONS))
    ),
    values=_values,
    order=st.randoms(),
    ttl=st.sampled_from([None, 60]),
    in_the_rule=st.booleans(),
    memory_bytes=st.sampled_from([0, 1 << 20]),
)
def test_under_any_header_outside_the_harmless_list(
    _shared_redis, name, values, order, ttl, in_the_rule, memory_bytes
):
    async def check():
        namespace = f"sharing{next(_namespaces)}"
        async with Cache(_shared_redis.url, namespace=namespace, memory_bytes=memory_bytes) as cache:
            rule = Rule("/me", ttl=ttl, vary=[name] if in_the_rule else [])
            await each_gets_its_own(CacheMiddleware(echo(name, PUBLIC), cache, [rule]), name, visitors)

    visitors = [*values, None]
    order.shuffle(visitors)
    asyncio.run(check())


@pytest.mark.parametrize("name", ["user-agent", "accept-encoding", "referer", "x-forwarded-for"])
async def test_a_harmless_header_counts_once_the_response_varies_on_it(cache, other_cache, name):
    origin = echo(name, {"vary": name})
    for worker in (cache, other_cache):
        await each_gets_its_own(
            CacheMiddleware(origin, worker, [Rule("/me", ttl=60)]), name, ["a", "b", None]
        )
    assert origin.calls == 3


async def test_an_app_whose_vary_changes(cache):
    def respond(request):
        names = ["referer", "user-agent"] if request.headers.get("referer") == "b" else ["referer"]
        return PlainTextResponse(
            "".join(request.headers.get(name, "") for name in names), headers={"vary": ", ".join(names)}
        )

    app = CacheMiddleware(origin := Origin(respond), cache, [Rule("/", ttl=60)])
    for (referer, agent), text in [("ax", "a"), ("bx", "bx"), ("by", "by"), ("ay", "a")] * 2:
        assert (await get(app, "/", {"referer": referer, "user-agent": agent})).text == text
    assert origin.calls == 3 + 2  # and one for each header that was not yet known to count


async def test_what_is_in_the_key(cache):
    app = CacheMiddleware(Origin(), cache, [Rule("/{rest:path}", ttl=60)])
    requests = [
        ("/a/b", {}, {}),
        ("/a%2Fb", {}, {}),
        ("/a/b?q", {}, {}),
        ("/a/b", {}, {"path": "/rewritten"}),
        ("/a/b", {}, {"scheme": "https"}),
        ("/a/b", {}, {"root_path": "/a"}),
        *(("/a/b", {name: "x"}, {}) for name in ("host", "origin", "accept", "accept-language")),
    ]
    texts = [(await get(app, url, headers, **scope)).text for url, headers, scope in requests * 2]
    assert texts == [str(number + 1) for number in range(len(requests))] * 2


async def test_a_browser_with_only_analytics_cookies_hits(cache):
    app = CacheMiddleware(
        Origin(), cache, [Rule("/", ttl=60)], ignore_headers=["X-App-*"], ignore_cookies=["theme"]
    )
    await get(app, "/")
    headers = {
        "cookie": "_ga=GA1.2.3; theme=dark",
        "user-agent": "x",
        "x-app-build": "7",
        "cache-control": "no-cache",
    }
    assert (await get(app, "/", headers)).outcome == "hit"


async def test_vary_gives_each_user_a_copy_and_redis_no_token(cache, redis):
    origin = Origin(headers={"vary": "referer"})
    app = CacheMiddleware(origin, cache, [Rule("/", ttl=60, vary=["Authorization"])])
    tokens = ["secret-a", "secret-b"] * 2
    replies = [await get(app, "/?secret", {"authorization": token, "referer": "secret"}) for token in tokens]
    assert [reply.text for reply in replies] == ["2", "4", "2", "4"]  # 1 and 3 were made with no Referer
    keys = redis.client.keys()
    strings = [redis.client.get(key) for key in keys if redis.client.type(key) == b"string"]
    assert any(b"response1" in value for value in strings)
    assert b"secret" not in b"".join(keys + strings)


async def test_anyone_shares_until_the_rule_is_narrowed(cache):
    origin = Origin()
    app = CacheMiddleware(origin, cache, [Rule("/", ttl=60, anyone=True)])
    assert (await get(app, "/", {"authorization": "a"}, user=SimpleUser("ann"))).text == "1"
    assert (await get(app, "/", {"cookie": "session=b"})).text == "1"
    assert (await get(CacheMiddleware(origin, cache, [Rule("/", ttl=60)]), "/")).text == "2"


@pytest.mark.parametrize(
    ("scope", "detail"),
    [
        ({"user": SimpleUser("ann")}, "user"),
        ({"session": {"user": "ann"}}, "session"),
        ({"extensions": {"tls": {"client_cert_chain": ["PEM"]}}}, "client-certificate"),
    ],
)
async def test_a_credential_in_the_scope(cache, scope, detail):
    app = CacheMiddleware(
        Origin(), cache, [Rule("/", ttl=60, vary=["authorization", "cookie", "user-agent"])]
    )
    for text in "12":
        reply = await get(app, "/", {"user-agent": "x"}, **scope)
        assert (reply.text, reply.outcome) == (text, f'fwd=bypass; detail="{detail}"')
    for _ in range(2):
        assert (await get(app, "/", user=UnauthenticatedUser(), session={})).text == "3"


async def test_users_behind_one_varied_header_stay_apart(cache):
    app = CacheMiddleware(Origin(), cache, [Rule("/", ttl=60, vary=["x-tenant"])])
    users = [SimpleUser("ann"), SimpleUser("bob"), SimpleUser("ann"), BaseUser(), BaseUser()]
    assert [(await get(app, "/", {"x-tenant": "t"}, user=user)).text for user in users] == list("12134")


async def test_a_user_that_inner_middleware_finds_by_address(cache):
    def respond(request):
        request.scope["user"] = SimpleUser(request.client.host)
        return PlainTextResponse(request.client.host)

    app = CacheMiddleware(Origin(respond), cache, [Rule("/", ttl=60)])
    for host in "ab":
        assert (await get(app, "/", client=(host, 1))).text == host


@pytest.mark.parametrize("options", [{}, {"anyone": True}, {"vary": ["cookie"]}])
async def test_a_page_that_starts_a_session_in_outer_middleware(cache, options):
    tokens = itertools.count()

    def form(request):
        request.session["csrf"] = token = str(next(tokens))
        return PlainTextResponse(token)

    app = SessionMiddleware(CacheMiddleware(Origin(form), cache, [Rule("/", ttl=60, **options)]), "secret")
    replies = await asyncio.gather(*(get(app, "/") for _ in range(5)))
    assert (
        len({reply.text for reply in replies}) == len({reply.headers["set-cookie"] for reply in replies}) == 5
    )


async def test_thirty_requests_for_a_page_that_sets_a_cookie_run_in_parallel(cache):
    numbers, rest_arrived = itertools.count(), asyncio.Barrier(29)

    async def respond(request):
        number = next(numbers)
        await (waiting(cache, 29) if number == 0 else rest_arrived.wait())
        return PlainTextResponse("", headers={"set-cookie": f"id={number}"})

    app = CacheMiddleware(Origin(respond), cache, [Rule("/", ttl=60, max_loads=29)])
    replies = await asyncio.gather(*(get(app, "/") for _ in range(30)))
    assert len({reply.headers["set-cookie"] for reply in replies}) == 30
    # The mark lets later requests in with no first one to wait for.
    replies = await asyncio.gather(*(get(app, "/") for _ in range(29)))
    assert {reply.outcome for reply in replies} == {'fwd=uri-miss; detail="set-cookie"'}


async def test_a_cookie_whose_header_has_capitals(cache):
    async def origin(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": iter([[b"Set-Cookie", b"a=b"]])})
        await send({"type": "http.response.body", "body": b"x"})

    reply = await get(CacheMiddleware(origin, cache, [Rule("/", ttl=60)]), "/")
    assert (reply.headers["set-cookie"], reply.outcome) == ("a=b", 'fwd=uri-miss; detail="set-cookie"')


async def test_an_exception_stays_with_its_own_request(cache):
    async def respond(request):
        if origin.calls == 1:
            await waiting(cache, 1)
        if request.headers.get("user-agent") != "second":
            raise PermissionError
        return PlainTextResponse("fine")

    app = CacheMiddleware(origin := Origin(respond), cache, [Rule("/", ttl=60)])
    first = get(app, "/", {"user-agent": "first"})
    await origin.called(1)
    assert (await get(app, "/", {"user-agent": "second"})).text == "fine"
    with pytest.raises(PermissionError):
        await first


@pytest.mark.parametrize(
    "header", [{"content-length": "3"}, {"transfer-encoding": "chunked"}, {"if-match": '"a"'}]
)
async def test_a_body_or_an_origin_precondition_goes_to_the_app(cache, header):
    app = CacheMiddleware(Origin(), cache, [Rule("/", ttl=60, anyone=True)])
    assert [(await get(app, "/", headers)).text for headers in ({}, header, {})] == ["1", "2", "1"]


async def test_a_partition(redis):
    tenant = ContextVar("tenant")
    async with Cache(redis.url, partition=tenant.get) as cache:
        app = CacheMiddleware(Origin(), cache, [Rule("/", ttl=60)])

        async def text_for(name):
            tenant.set(name)
            return (await get(app, "/")).text

        assert [await text_for(name) for name in "abab"] == list("1212")
        await cache.invalidate_path("/")
        assert [await text_for(name) for name in "ab"] == list("13")


async def test_an_unfamiliar_header_is_logged_once_and_the_log_cannot_be_flooded(cache, caplog):
    app = CacheMiddleware(Origin(), cache)
    for name in ("x-odd", "x-odd", "authorization"):
        await get(app, "/", {name: "secret"})
    assert len(caplog.records) == 1
    assert "'x-odd'" in caplog.text
    assert "secret" not in caplog.text
    for number in range(300):
        await get(app, "/", {f"x-{number}": "1"})
    assert len(caplog.records) <= 100


@pytest.mark.parametrize(
    "control", ["private; max-age=0", "public; No-Store", "no-cache no-store", "private;"]
)
async def test_a_restriction_with_the_wrong_separator_still_counts(cache, control):
    app = CacheMiddleware(Origin(headers={"cache-control": control}), cache, [Rule("/", ttl=60)])
    assert [(await get(app, "/")).text for _ in range(2)] == ["1", "2"]


@pytest.mark.parametrize("status", [406, 415, 426, 451])
async def test_a_refusal_of_one_client_is_not_stored(cache, status):
    app = CacheMiddleware(Origin(status=status, headers={"cache-control": "max-age=60"}), cache)
    assert [(await get(app, "/")).text for _ in range(2)] == ["1", "2"]


async def test_a_server_that_keeps_the_capitals_of_header_names(cache):
    app = CacheMiddleware(Origin(), cache, [Rule("/", ttl=60, anyone=True)])
    assert [(await get(app, "/", {"X-Forwarded-Host": host})).text for host in "ab"] == ["1", "2"]


async def test_a_catch_all_rule_cannot_read_the_pages_of_another_apps_rule(cache):
    admin = CacheMiddleware(Origin(lambda request: PlainTextResponse("all")), cache, [Rule("/users", ttl=60)])
    public = CacheMiddleware(Origin(), cache, [Rule("/{path:path}", ttl=60)])
    assert [(await get(app, "/users")).text for app in (admin, public)] == ["all", "1"]


@pytest.mark.parametrize("separator", [";", "; ", ";  ", ",", ", ", " ", "\t", "; ; ", " ;"])
@pytest.mark.parametrize("end", ["", ";", "; "])
async def test_a_session_is_found_after_any_separator(cache, separator, end):
    app = CacheMiddleware(Origin(), cache, [Rule("/", ttl=60)], credentials=[])
    outcomes = [
        (await get(app, "/", {"cookie": f"a=1{separator}{name}=2{end}"})).outcome for name in ("b", "session")
    ]
    assert outcomes == ["fwd=uri-miss; stored", 'fwd=bypass; detail="header cookie"']
