"""A page that keeps failing is asked about once a second, and nobody gets another's failure."""

import asyncio
from time import monotonic

import pytest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from asyncguard import CacheMiddleware, Rule
from tests.http.support import Origin, expiry, visit, waiting

FAILURES = [500, 502, 503, 504, "raises"]


def cached(app, cache, **options):
    return CacheMiddleware(app, cache, [Rule("/{rest:path}", **{"ttl": 60} | options)])


def failing(how):
    def respond(request):
        name = request.headers.get("user-agent", "nobody")
        if how == "raises":
            raise LookupError(name)
        return PlainTextResponse(f"Sorry, {name}", how, {"set-cookie": f"name={name}"})

    return respond


async def ask(app, name):
    """The status that a server would send, having checked that all the rest is the client's own."""
    try:
        reply = await visit(app, "/", {"user-agent": name})
    except LookupError as error:
        return 500 if error.args == (name,) else error
    if reply.outcome.endswith('detail="failing"'):
        assert (reply.headers["cache-control"], reply.headers["retry-after"]) == ("no-store", "1")
        assert ("set-cookie" in reply.headers, "Sorry" in reply.text) == (False, False)
    else:
        assert reply.text in (f"Sorry, {name}", "Sorry, nobody")
    return reply.status


@pytest.mark.parametrize("ttl", [60, None])
@pytest.mark.parametrize("is_crowd", [False, True])
@pytest.mark.parametrize("how", FAILURES)
async def test_1000_requests_for_a_failing_page(cache, how, is_crowd, ttl, monkeypatch):
    # A busy machine can take longer than this wait just to start the crowd.
    monkeypatch.setattr("asyncguard._http.filling.hints._WAIT_FOR_A_NEW_PAGE", 10)
    app, began = cached(origin := Origin(failing(how)), cache, ttl=ttl), monotonic()
    asks = [ask(app, f"user{number}") for number in range(1000)]
    statuses = await asyncio.gather(*asks) if is_crowd else [await each for each in asks]
    assert set(statuses) == {500 if how == "raises" else how}
    calls_each = 2 if ttl and how in (500, "raises") else 1
    assert origin.calls <= calls_each * (3 + monotonic() - began)


@pytest.mark.parametrize("how", [500, 503])
async def test_it_is_served_again_a_second_after_it_recovers(cache, how):
    app = cached(origin := Origin(failing(how)), cache)
    for _ in range(5):
        await ask(app, "ann")
    origin.respond, calls = None, origin.calls
    await expiry(1)
    replies = await asyncio.gather(*(visit(app) for _ in range(50)))
    assert ({reply.status for reply in replies}, origin.calls) == ({200}, calls + 1)


async def test_a_page_that_another_process_has_stored_is_served_at_once(cache, other_cache):
    app = cached(origin := Origin(failing(503)), cache)
    for _ in range(5):
        await ask(app, "ann")
    origin.respond = None
    await visit(cached(origin, other_cache))
    assert (await visit(app)).outcome == "hit"


async def test_a_blip_costs_one_client(cache):
    async def respond(request):
        if origin.calls > 1:
            return PlainTextResponse("page")
        await waiting(cache, 49)
        return PlainTextResponse("", 503)

    app = cached(origin := Origin(respond), cache)
    replies = await asyncio.gather(*(visit(app) for _ in range(50)))
    assert (sorted(reply.status for reply in replies), origin.calls) == ([200] * 49 + [503], 2)


async def test_waiters_sit_through_only_one_slow_failure(cache):
    app = cached(origin := Origin(status=504), cache)
    origin.open.clear()
    crowd = [visit(app) for _ in range(10)]
    await origin.called(1)
    await expiry(1)
    origin.open.set()
    assert ({reply.status for reply in await asyncio.gather(*crowd)}, origin.calls) == ({504}, 1)


def needs_a_header(request):
    return PlainTextResponse(request.headers["user-agent"].removeprefix("ok "))


@pytest.mark.parametrize("max_loads", [1, 100])
@pytest.mark.parametrize("is_framework", [False, True])
async def test_a_500_that_only_the_anonymous_call_gets(cache, caplog, is_framework, max_loads, clock):
    origin, began = Origin(needs_a_header), monotonic()
    app = cached(
        Starlette(routes=[Route("/", origin)]) if is_framework else origin, cache, max_loads=max_loads
    )
    names = [f"user{number}" for number in range(200)]
    for pause in (0, 1):
        clock.skip(pause)
        replies = await asyncio.gather(*(visit(app, "/", {"user-agent": name}) for name in names))
        replies += [await visit(app, "/", {"user-agent": name}) for name in names]
        assert [reply.text for reply in replies] == names * 2
    assert origin.calls - 800 <= 1 + (monotonic() - began + 1)  # one more a second, of which one was skipped
    (record,) = caplog.records
    assert "vary" in record.message


@pytest.mark.parametrize("ttl", [60, None])
@pytest.mark.parametrize("bad", [[{"user-agent": "bad"}] * 5, [{"referer": str(each)} for each in range(5)]])
async def test_requests_that_break_the_app_do_not_close_the_page_to_others(cache, bad, ttl):
    def respond(request):
        return PlainTextResponse("", 200 if request.headers.get("user-agent") == "good" else 500)

    app = cached(Origin(respond), cache, ttl=ttl)
    assert {(await visit(app, "/", headers)).status for headers in bad} == {500}
    assert (await visit(app, "/", {"user-agent": "good"})).status == 200


async def test_a_client_error_is_no_failure(cache):
    def refuse(request):
        raise HTTPException(403)

    app = cached(Origin(refuse), cache)
    for _ in range(5):
        with pytest.raises(HTTPException):
            await visit(app)


async def test_other_pages_and_bypasses_still_reach_the_app(cache):
    app = cached(origin := Origin(failing(503)), cache)
    for _ in range(5):
        await ask(app, "ann")
    origin.respond = None
    assert [(await visit(app, "/other")).status, (await visit(app, "/", {"x-foo": "1"})).status] == [200, 200]


@pytest.mark.parametrize("how", [500, 503, "raises"])
async def test_a_failing_reload_is_tried_once_a_second(cache, how):
    app = cached(origin := Origin(), cache, ttl=0.1, stale_while_revalidate=60)
    await visit(app)
    await expiry()
    origin.respond, began = failing(how), monotonic()
    assert {(await visit(app)).text for _ in range(200)} == {"1"}
    assert origin.calls <= 1 + 3 + monotonic() - began
