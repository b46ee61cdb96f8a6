"""Every GET and HEAD under a rule is under its limit, and a client that has left gives up its place."""

import asyncio

import pytest
from starlette.applications import Starlette
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Route

from asyncguard import Cache, CacheMiddleware, Rule
from tests.http.support import Origin, visit, waiting
from tests.support import eventually

UNKNOWN = {"x-foo": "1"}
PRIVATE = {"cache-control": "private"}


def cached(app, cache, **options):
    return CacheMiddleware(app, cache, [Rule("/{id}", **{"ttl": 60} | options)])


def limit_of(app):
    return app._sections["/1"].section.policy.limit


async def queued(app, count):
    await eventually(lambda: len(limit_of(app).queue) == count)


class Busy(Origin):
    """Knows the most calls that it has had at once, each counted until its response starts."""

    def __init__(self, headers=None):
        super().__init__(self._work)
        self.running = self.peak = 0
        self._headers = headers

    async def _work(self, request):
        self.running += 1
        self.peak = max(self.peak, self.running)
        await asyncio.sleep(0.002)
        self.running -= 1
        return PlainTextResponse("page", headers=self._headers)


CROWDS = {
    "unknown header": lambda app, number: visit(app, "/1", UNKNOWN),
    "credential": lambda app, number: visit(app, "/1", {"authorization": str(number)}),
    "head": lambda app, number: visit(app, "/1", method="HEAD"),
    "heads": lambda app, number: visit(app, f"/{number}", method="HEAD"),
    "junk query": lambda app, number: visit(app, f"/1?junk={number}"),
    "one page": lambda app, number: visit(app, "/1"),
}


@pytest.mark.parametrize("whose", ["rule", "cache"])
@pytest.mark.parametrize("headers", [None, PRIVATE, {"cache-control": "no-cache", "etag": '"1"'}])
@pytest.mark.parametrize("crowd", CROWDS)
async def test_400_requests_never_put_more_than_max_loads_in_the_app(redis, crowd, headers, whose):
    async with Cache(redis.url, max_loads=10 if whose == "cache" else None) as cache:
        app = cached(origin := Busy(headers), cache, max_loads=10 if whose == "rule" else None)
        replies = await asyncio.gather(*(CROWDS[crowd](app, number) for number in range(400)))
        assert {reply.status for reply in replies} == {200}
        assert 0 < origin.peak <= 10
        assert limit_of(app).running == 0


async def test_a_discarded_call_keeps_its_place_until_it_ends(cache):
    running = peak = 0

    async def origin(scope, receive, send):
        nonlocal running, peak
        is_discarded = scope["client"][1] == 0
        running += 1
        peak = max(peak, running)
        running -= not is_discarded
        await PlainTextResponse("page", headers=PRIVATE)(scope, receive, send)
        running -= is_discarded

    app = cached(origin, cache, max_loads=3)
    await asyncio.gather(*(visit(app, f"/{id}") for id in range(100)))
    assert peak <= 3


@pytest.mark.parametrize("case", ["POST", "ttl=0", "disabled", "no limit"])
async def test_what_is_under_no_limit(redis, case):
    async with Cache(redis.url, max_loads=1, enabled=case != "disabled") as cache:
        app = cached(origin := Origin(), cache, ttl={"ttl=0": 0, "no limit": None}.get(case, 60))
        origin.open.clear()
        crowd = [visit(app, "/1", UNKNOWN, method="POST" if case == "POST" else "GET") for _ in range(5)]
        await origin.called(5)
        origin.open.set()
        await asyncio.gather(*crowd)


async def test_a_bypass_that_waits_too_long_gets_503(cache):
    app = cached(origin := Origin(), cache, max_loads=1, max_wait=0.05)
    origin.open.clear()
    first, second = visit(app, "/1", UNKNOWN), await visit(app, "/1", UNKNOWN)
    assert (second.status, second.outcome) == (503, 'fwd=bypass; detail="overloaded"')
    assert cache.stats().loaders["/{id}"].shed == 1
    origin.open.set()
    assert ((await first).status, origin.calls) == (200, 1)


@pytest.mark.parametrize("window", [0, 60])
async def test_a_revalidation_that_waits_too_long(cache, window):
    origin = Origin(headers={"cache-control": "max-age=0", "etag": '"1"'})
    app = cached(origin, cache, max_loads=1, max_wait=0.05, stale_if_error=window)
    await visit(app, "/1")
    origin.open.clear()
    first = visit(app, "/2", UNKNOWN)
    assert (await visit(app, "/1")).status == (200 if window else 503)
    origin.open.set()
    await first
    assert origin.calls == 2


async def test_a_place_is_free_once_the_response_has_started(cache):
    app = cached(origin := Origin(), cache, max_loads=1)
    slow = [visit(app, "/1", UNKNOWN, is_reading=False) for _ in range(3)]
    await origin.called(3)
    for each in slow:
        each.reading.set()
    await asyncio.gather(*slow)


async def test_a_long_poll_gives_up_its_place_after_takeover(cache):
    app = cached(origin := Origin(), cache, max_loads=1, takeover=0.05)
    origin.open.clear()
    polls = [visit(app, "/1", UNKNOWN) for _ in range(3)]
    await origin.called(3)
    origin.open.set()
    await asyncio.gather(*polls)
    assert limit_of(app).running == 0


async def test_bypasses_raise_a_limit_that_overload_has_lowered(cache):
    app = cached(origin := Origin(), cache, max_loads=4)
    origin.open.clear()

    async def is_lowered():
        crowd = [asyncio.wait_for(visit(app, f"/{id}").task, 0.05) for id in range(4)]
        await asyncio.gather(*crowd, return_exceptions=True)
        return limit_of(app).size < 4

    await eventually(is_lowered, within=20)
    origin.open.set()
    await asyncio.gather(*(visit(app, "/1", UNKNOWN) for _ in range(100)))
    assert limit_of(app).size == 4


async def test_a_cancelled_or_crashed_bypass_frees_its_place(cache):
    app = cached(origin := Origin(lambda request: 1 / 0), cache, max_loads=1)
    origin.open.clear()
    running, waits, crashes = (visit(app, "/1", UNKNOWN) for _ in range(3))
    await queued(app, 2)
    waits.task.cancel()
    running.task.cancel()
    origin.open.set()
    with pytest.raises(ZeroDivisionError):
        await crashes
    assert (waits.task.cancelled(), limit_of(app).running) == (True, 0)


@pytest.mark.parametrize("inner", ["async", "plain", "batch", "page", "bypass"])
async def test_a_bypass_lends_its_place_to_what_it_calls(redis, inner):
    async with Cache(redis.url, max_loads=2) as cache:

        @cache.cached(key="a:{id}", ttl=60)
        async def row(id: str) -> str:
            return id

        @cache.cached(key="b:{id}", ttl=60)
        def plain_row(id: str) -> str:
            return id

        async def page(request):
            id = request.url.path[1:]
            if id.startswith("inner"):
                return PlainTextResponse(id.removeprefix("inner"))
            if inner in ("page", "bypass"):
                reply = await visit(app, f"/inner{id}", UNKNOWN if inner == "bypass" else ())
                return PlainTextResponse(reply.text)
            if inner == "batch":
                return PlainTextResponse((await asyncio.gather(row(id), row("shared")))[0])
            return PlainTextResponse(
                await (row(id) if inner == "async" else asyncio.to_thread(plain_row, id))
            )

        app = cached(Origin(page), cache, max_loads=2)
        replies = await asyncio.gather(*(visit(app, f"/{id}", UNKNOWN) for id in range(20)))
        assert [reply.text for reply in replies] == list(map(str, range(20)))


@pytest.mark.parametrize("chunks", [[b"a"], [b"a", b"b", b"c"], [bytes(50_000)] * 20, [b"x"] * 500])
async def test_a_body_that_has_queued_reaches_the_app_whole(cache, chunks):
    async def echo(request):
        return PlainTextResponse(await request.body())

    app = cached(origin := Origin(echo), cache, max_loads=1)
    origin.open.clear()
    first, second = visit(app, "/1", UNKNOWN), visit(app, "/1", UNKNOWN, chunks=chunks)
    await eventually(lambda: len(second.unread) < len(chunks))
    assert bool(second.unread) == (len(chunks) > 3)
    origin.open.set()
    await first
    assert (await second).body == b"".join(chunks)


async def test_a_request_that_has_queued_still_hears_its_client_leave(cache):
    async def endless():
        yield "a"
        await asyncio.Event().wait()

    app = cached(origin := Origin(lambda _: StreamingResponse(endless())), cache, max_loads=1)
    origin.open.clear()
    crowd = [visit(app, "/1", UNKNOWN) for _ in range(2)]
    await queued(app, 1)
    origin.open.set()
    await eventually(lambda: all(each.body for each in crowd))
    for each in crowd:
        each.left.set()
    assert [reply.text for reply in await asyncio.gather(*crowd)] == ["a", "a"]


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("crowd", ["unknown header", "junk query", "heads"])
async def test_800_clients_that_hang_up_cause_no_calls(cache, crowd, is_wrapped):
    app = cached(origin := Origin(), cache, max_loads=2)
    outer = BaseHTTPMiddleware(app, lambda request, call_next: call_next(request)) if is_wrapped else app
    origin.open.clear()
    first = [visit(outer, f"/first{id}") for id in range(2)]
    await origin.called(2)
    leaving = [CROWDS[crowd](outer, number) for number in range(800)]
    await queued(app, 800)
    for each in leaving:
        each.left.set()
    assert {reply.status for reply in await asyncio.gather(*leaving)} == {499}
    origin.open.set()
    await asyncio.gather(*first)
    assert (origin.calls, limit_of(app).running, cache._engine.reader.flights) == (2, 0, {})


async def test_a_queued_client_that_leaves_hands_over_to_one_that_stays(cache):
    app = cached(origin := Origin(), cache, max_loads=1)
    origin.open.clear()
    first = visit(app, "/first")
    await origin.called(1)
    leader = visit(app, "/1")
    await queued(app, 1)
    staying, follower = visit(app, "/1"), visit(app, "/1")
    await waiting(cache, 2)
    leader.left.set()
    follower.left.set()
    await asyncio.gather(leader, follower)
    origin.open.set()
    assert ((await first).text, (await staying).text, origin.calls) == ("1", "2", 2)


async def test_a_hit_does_not_listen_to_its_client(cache, other_cache):
    await visit(cached(origin := Origin(), cache), "/1")
    for worker in (cache, other_cache):
        reply = await visit(cached(origin, worker), "/1")
        assert (reply.outcome, reply.unread) == ("hit", [b""])


async def test_400_heads_are_one_get(cache):
    app = cached(origin := Origin(), cache)
    replies = await asyncio.gather(*(visit(app, "/1", method="HEAD") for _ in range(400)))
    assert {(reply.status, reply.body, reply.headers["content-length"]) for reply in replies} == {
        (200, b"", "1")
    }
    assert ((await visit(app, "/1")).text, [request.method for request in origin.requests]) == ("1", ["GET"])


@pytest.mark.parametrize("ttl", [60, None])
@pytest.mark.parametrize(
    ("status", "headers"),
    [(200, PRIVATE), (200, {"set-cookie": "a=b"}), (401, None), (500, None), (503, None)],
)
async def test_head_gets_no_body_whatever_the_response(cache, ttl, status, headers):
    app = cached(Origin(status=status, headers=headers), cache, ttl=ttl)
    for _ in range(5):
        reply = await visit(app, "/1", method="HEAD")
        assert (reply.status, reply.body, reply.answered.is_set()) == (status, b"", True)


@pytest.mark.parametrize("ttl", [60, None])
@pytest.mark.parametrize(
    ("method", "control", "status"),
    [("GET", "max-age=60", 200), ("GET", "private", 405), ("HEAD", "private", 200)],
)
async def test_a_route_that_takes_only_one_of_get_and_head(cache, ttl, method, control, status):
    route = Route("/1", lambda request: PlainTextResponse("page", headers={"cache-control": control}))
    route.methods = {method}
    app = cached(Starlette(routes=[route]), cache, ttl=ttl)
    assert [(await visit(app, "/1", method="HEAD")).status for _ in range(2)] == [status] * 2
    assert (await visit(app, "/1")).status == (200 if method == "GET" else 405)


@pytest.mark.parametrize("kind", ["huge", "huge with a length", "endless", "events"])
async def test_head_does_not_read_a_body_that_cannot_be_stored(cache, kind):
    made = 0

    async def body():
        nonlocal made
        while True:
            made += 1
            yield bytes(1 << 20 if "huge" in kind else 1)
            await asyncio.sleep(0 if "huge" in kind else 0.05)

    def respond(request):
        headers = {"content-length": str(1 << 40)} if "length" in kind else None
        content = body() if request.method == "GET" else iter(())
        return StreamingResponse(content, 200, headers, "text/event-stream" if kind == "events" else None)

    app = cached(Origin(respond), cache)
    for _ in range(2):
        reply = await visit(app, "/1", method="HEAD")
        assert (reply.status, reply.body, reply.answered.is_set()) == (200, b"", True)
    assert made < 60


async def test_a_head_with_a_route_of_its_own_is_under_the_pages_limit(cache):
    page = Route("/1", cache.page(ttl=60, max_loads=10)(lambda request: PlainTextResponse("page")))
    page.methods = {"GET"}
    app = CacheMiddleware(Starlette(routes=[page, Route("/1", origin := Busy(), methods=["HEAD"])]), cache)
    replies = await asyncio.gather(*(visit(app, "/1", method="HEAD") for _ in range(100)))
    assert {reply.outcome for reply in replies} == {'fwd=bypass; detail="head"'}
    assert (origin.calls, origin.peak) == (100, 10)
