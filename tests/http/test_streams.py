"""Slow clients, clients that leave and endless responses hold up nobody, and no part is stored as a whole."""

import asyncio
import contextlib
import tracemalloc

import pytest
from starlette.background import BackgroundTask
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import PlainTextResponse, Response, StreamingResponse

from asyncguard import CacheMiddleware, Rule
from asyncguard._http.filling import fill, hints
from tests.http.support import Origin, expiry, get, waiting
from tests.support import eventually

RULES = [Rule("/", ttl=60)]


def in_base_middleware(app):
    return BaseHTTPMiddleware(app, dispatch=lambda request, call_next: call_next(request))


def bare(app):
    return app


async def chunks(*steps):
    for step in steps:
        if isinstance(step, Exception):
            raise step
        if isinstance(step, asyncio.Event):
            await step.wait()
        else:
            yield step


@pytest.mark.parametrize("headers", [None, {"set-cookie": "a=b"}])
async def test_a_slow_client(cache, headers):
    app = CacheMiddleware(origin := Origin(headers=headers), cache, RULES)
    slow = get(app, "/", is_reading=False)
    await origin.called(1)
    assert (await get(app, "/")).text == ("2" if headers else "1")
    slow.reading.set()
    assert (await slow).text == "1"


async def test_a_slow_client_of_a_stale_page_does_not_delay_the_reload(cache):
    app = CacheMiddleware(origin := Origin(), cache, [Rule("/", ttl=0.1, stale_while_revalidate=60)])
    await get(app, "/")
    await expiry()
    slow = get(app, "/", is_reading=False)
    await origin.called(2)
    slow.reading.set()
    assert (await slow).text == "1"


@pytest.mark.parametrize("wrap", [bare, in_base_middleware])
async def test_a_client_that_leaves_cuts_nothing_short(cache, wrap):
    rest = asyncio.Event()
    origin = Origin(lambda request: StreamingResponse(chunks("a", rest, "b")))
    app = CacheMiddleware(wrap(origin), cache, RULES)
    leaving = get(app, "/")
    await origin.called(1)
    staying = get(app, "/")
    leaving.left.set()
    await waiting(cache, 1)
    rest.set()
    assert ((await staying).text, origin.calls) == ("ab", 1)
    await leaving


@pytest.mark.parametrize("phase", ["before the head", "in the body"])
async def test_a_cancelled_request_hands_over(cache, phase):
    rest = asyncio.Event()
    origin = Origin(lambda request: StreamingResponse(chunks("a", rest, "b")))
    if phase == "before the head":
        origin.open.clear()
    app = CacheMiddleware(origin, cache, RULES)
    cancelled = get(app, "/")
    await origin.called(1)
    others = [get(app, "/") for _ in range(5)]
    await waiting(cache, 5)
    cancelled.task.cancel()
    await origin.called(2)
    origin.open.set()
    rest.set()
    assert ({reply.text for reply in await asyncio.gather(*others)}, origin.calls) == ({"ab"}, 2)


@pytest.mark.parametrize("wrap", [bare, in_base_middleware])
@pytest.mark.parametrize("is_stream", [False, True])
async def test_a_background_task(cache, wrap, is_stream):
    may_end, ended = asyncio.Event(), []

    async def task():
        await may_end.wait()
        ended.append(True)

    def respond(request):
        kind, content = (StreamingResponse, chunks("pa", "ge")) if is_stream else (Response, "page")
        return kind(content, background=BackgroundTask(task))

    app = CacheMiddleware(wrap(origin := Origin(respond)), cache, RULES)
    crowd = [get(app, "/") for _ in range(3)]
    await eventually(lambda: all(visitor.answered.is_set() for visitor in crowd))
    may_end.set()
    assert {reply.text for reply in await asyncio.gather(*crowd)} == {"page"}
    assert len(ended) == origin.calls == (3 if is_stream else 1)


async def test_a_failing_background_task_is_still_raised(cache):
    origin = Origin(lambda request: Response("page", background=BackgroundTask(lambda: 1 / 0)))
    app = CacheMiddleware(origin, cache, RULES)
    with pytest.raises(ZeroDivisionError):
        await get(app, "/")
    assert (await get(app, "/")).outcome == "hit"


async def test_long_polls(cache, monkeypatch):
    app = CacheMiddleware(origin := Origin(), cache)
    origin.open.clear()
    polls = [get(app, "/poll?after=1") for _ in range(3)] + [get(app, f"/{number}") for number in range(150)]
    await origin.called(153)
    origin.open.set()
    await asyncio.gather(*polls)

    # Now that the path is known, not even a new cursor makes anybody wait.
    monkeypatch.setattr(hints, "_WAIT_FOR_A_NEW_PAGE", 600)
    origin.open.clear()
    polls = [get(app, "/poll?after=2") for _ in range(3)]
    await eventually(lambda: origin.calls == 156)
    origin.open.set()
    assert len({reply.text for reply in await asyncio.gather(*polls)}) == 3


async def test_a_long_poll_hears_its_client_leave_and_its_answer_is_not_stored(cache):
    async def poll(request):
        while (await request.receive())["type"] != "http.disconnect":
            pass
        return PlainTextResponse("", headers={"cache-control": "max-age=60"})

    app = CacheMiddleware(origin := Origin(poll), cache)
    leaving = get(app, "/")
    leaving.left.set()
    await leaving
    origin.respond = None
    assert (await get(app, "/")).text == "2"


async def test_a_slow_page_that_is_known_to_be_shared_is_waited_for(cache):
    app = CacheMiddleware(origin := Origin(headers={"cache-control": "max-age=60"}), cache)
    await get(app, "/")
    await cache.invalidate_path("/")
    origin.open.clear()
    crowd = [get(app, "/") for _ in range(3)]
    await expiry(1.1)
    origin.open.set()
    assert {reply.text for reply in await asyncio.gather(*crowd)} == {"2"}


@pytest.mark.parametrize(("media_type", "detail"), [("text/event-stream", "stream"), ("text/plain", "slow")])
async def test_an_endless_response_flows_to_each_client_until_it_leaves(
    cache, media_type, detail, monkeypatch
):
    if detail == "stream":  # which is told by its type, and not by time
        monkeypatch.setattr(hints, "_WAIT_FOR_A_NEW_PAGE", 600)
        monkeypatch.setattr(fill, "_HOLD", 600)
    origin = Origin(lambda request: StreamingResponse(chunks("a", asyncio.Event()), media_type=media_type))
    app = CacheMiddleware(origin, cache, [Rule("/", ttl=60, max_loads=1)])
    crowd = [get(app, "/") for _ in range(5)]
    await eventually(lambda: all(visitor.body == b"a" for visitor in crowd))
    for visitor in crowd:
        visitor.left.set()
    assert {reply.outcome for reply in await asyncio.gather(*crowd)} == {f'fwd=uri-miss; detail="{detail}"'}


async def test_a_reload_that_never_ends_is_stopped(cache, caplog):
    async def endless():
        while True:
            yield "a"
            await asyncio.sleep(0.05)

    app = CacheMiddleware(origin := Origin(), cache, [Rule("/", ttl=0.1, stale_while_revalidate=60)])
    await get(app, "/")
    await expiry()
    origin.respond = lambda request: StreamingResponse(endless())
    assert (await get(app, "/", asgi={"spec_version": "2.4"})).text == "1"
    assert not caplog.records


@pytest.mark.parametrize("wrap", [bare, in_base_middleware])
@pytest.mark.parametrize(
    ("steps", "headers"),
    [
        (["a", KeyError()], None),
        ([KeyError()], None),
        (["a", KeyError()], {"content-length": "2"}),
        (["a"], {"content-length": "2"}),
        (["abc"], {"content-length": "2"}),
    ],
)
async def test_a_truncated_body_is_never_stored(cache, wrap, steps, headers):
    origin = Origin(lambda request: StreamingResponse(chunks(*steps), headers=headers))
    app = CacheMiddleware(wrap(origin), cache, RULES)
    crash = pytest.raises((KeyError, ExceptionGroup))  # Older Starlette wraps it.
    with crash if isinstance(steps[-1], KeyError) else contextlib.nullcontext():
        await get(app, "/")
    origin.respond = None
    assert [(await get(app, "/")).text for _ in range(2)] == ["2", "2"]


async def test_an_app_that_returns_halfway(cache):
    async def halfway(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"a", "more_body": True})

    app = CacheMiddleware(origin := Origin(lambda request: halfway), cache, RULES)
    for _ in range(2):
        reply = await get(app, "/")
        assert (reply.text, reply.answered.is_set()) == ("a", False)
    assert origin.calls == 2


@pytest.mark.parametrize("headers", [None, {"content-length": str(1 << 30)}])
async def test_a_gigabyte_passes_in_constant_memory(cache, headers):
    async def download():
        for _ in range(1 << 12):
            yield bytes(1 << 18)

    received = 0

    async def server(scope, receive, send):
        async def count(message):
            nonlocal received
            received += len(message.get("body", b""))

        await app(scope, receive, count)

    app = CacheMiddleware(
        Origin(lambda request: StreamingResponse(download(), headers=headers)), cache, RULES
    )
    tracemalloc.start()
    try:
        await get(server, "/")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert received == 1 << 30
    assert peak < (2 if headers else 20) << 20


async def test_a_crashed_stream_whose_compressor_held_everything_back(cache):
    async def origin(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"", "more_body": True})
        await send({"type": "http.response.body", "body": b"the first half"})
        raise ZeroDivisionError

    app = CacheMiddleware(origin, cache, [Rule("/", ttl=60)])
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            await get(app, "/")
