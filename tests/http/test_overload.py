"""Pages under overload: 503, stale pages, and the limits on loads behind the middleware."""

import asyncio
import threading
from contextlib import contextmanager

import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Route

from asyncguard import Cache, CacheMiddleware, Overloaded, Rule
from tests.http.support import Origin, expiry, get, waiting
from tests.support import eventually


def cached(app, cache, **options):
    return CacheMiddleware(app, cache, [Rule("/{id}", **options)])


def stats(cache):
    return cache.stats().loaders["/{id}"]


def assert_shed(reply):
    assert (reply.status, reply.headers["retry-after"]) == (503, "1")
    assert reply.headers["cache-control"] == "no-store"
    assert reply.outcome.endswith('detail="overloaded"')


def overloaded(request):
    raise Overloaded("the database is")


def bare(origin, cache, **options):
    return cached(origin, cache, **options)


def around_starlette(origin, cache, **options):
    return cached(Starlette(routes=[Route("/{id}", origin)]), cache, **options)


def around_base_http_middleware(origin, cache, **options):
    async def dispatch(request, call_next):
        return await call_next(request)

    return cached(BaseHTTPMiddleware(origin, dispatch), cache, **options)


def around_another(origin, cache, **options):
    return cached(CacheMiddleware(origin, cache, [Rule("/{path:path}")]), cache, **options)


stacks = pytest.mark.parametrize(
    "stack", [bare, around_starlette, around_base_http_middleware, around_another]
)


class Database:
    """Holds its queries until it is opened, and knows the most that it has had at once."""

    def __init__(self):
        self.running = self.peak = 0
        self.open = threading.Event()
        self._mutex = threading.Lock()

    @contextmanager
    def _counted(self):
        with self._mutex:
            self.running += 1
            self.peak = max(self.peak, self.running)
        try:
            yield
        finally:
            with self._mutex:
                self.running -= 1

    async def query(self):
        with self._counted():
            await eventually(self.open.is_set)

    def blocking_query(self):
        with self._counted():
            assert self.open.wait(10)

    async def serve(self, cache, requests, *, keys):
        """Opens once so many keys are being loaded, or are queueing for that."""
        try:
            await eventually(lambda: self.running and len(cache._engine.reader.flights) >= keys)
        finally:
            self.open.set()
        assert {reply.status for reply in await asyncio.gather(*requests)} == {200}


@pytest.mark.parametrize("whose", ["rule", "cache"])
async def test_a_request_that_waits_too_long_gets_503(redis, whose):
    async with Cache(redis.url, max_wait=0.05 if whose == "cache" else None) as cache:
        origin = Origin()
        app = cached(origin, cache, ttl=60, max_loads=1, max_wait=0.05 if whose == "rule" else None)
        origin.open.clear()
        first = get(app, "/1")
        await origin.called(1)
        for reply in await asyncio.gather(
            get(app, "/1"), get(app, "/2"), head := get(app, "/3", method="HEAD")
        ):
            assert_shed(reply)
        assert (origin.calls, stats(cache).shed, head.body) == (1, 3, b"")
        origin.open.set()
        assert [(await first).text, (await get(app, "/2")).text] == ["1", "2"]


async def test_a_request_that_waits_too_long_gets_a_stale_page_if_it_may(cache):
    app = cached(origin := Origin(), cache, ttl=0.1, max_loads=1, max_wait=0.05, stale_if_error=60)
    await get(app, "/1")
    await expiry()
    origin.open.clear()
    other = get(app, "/2")
    await origin.called(2)
    assert ((await get(app, "/1")).text, stats(cache).shed) == ("1", 0)
    origin.open.set()
    await other


@stacks
@pytest.mark.parametrize("window", [0, 60])
async def test_an_overloaded_app_is_called_once_for_a_crowd(cache, stack, window, caplog):
    app = stack(origin := Origin(), cache, ttl=0.1, stale_if_error=window)
    await get(app, "/1")
    await expiry()
    origin.respond = overloaded
    origin.open.clear()
    crowd = [get(app, "/1") for _ in range(10)]
    await waiting(cache, 9)
    origin.open.set()
    for reply in await asyncio.gather(*crowd):
        if window:
            assert (reply.status, reply.text) == (200, "1")
        else:
            assert_shed(reply)
    assert (origin.calls, stats(cache).shed) == (2, 0 if window else 10)
    assert not [record for record in caplog.records if record.exc_info]
    origin.respond = None
    assert (await get(app, "/1")).status == 200


@stacks
async def test_a_request_that_passes_the_cache_by_gets_503_too(cache, stack):
    app = stack(Origin(overloaded), cache, ttl=60)
    assert_shed(await get(app, "/1", {"authorization": "ann"}))
    assert_shed(await get(app, "/1", method="POST"))
    assert_shed(await get(app, "/1", method="HEAD"))


async def test_a_function_that_waits_too_long_in_a_task_group_gives_503(cache):
    database = Database()

    @cache.cached(key="row:{id}", ttl=60, max_loads=1, max_wait=0.05)
    async def row(id: str) -> None:
        await database.query()

    async def page(request):
        async with asyncio.TaskGroup() as group:
            group.create_task(row(request.url.path))
        return PlainTextResponse("page")

    first = get(app := cached(Origin(page), cache, ttl=60), "/1")
    await eventually(lambda: database.running)
    assert_shed(await get(app, "/2"))
    await database.serve(cache, [first], keys=1)
    assert (await get(app, "/2")).status == 200


@pytest.mark.parametrize("headers", [{}, {"authorization": "ann"}])
async def test_a_response_that_has_started_is_not_replaced(cache, headers):
    async def body():
        yield b"half"
        raise Overloaded

    app = cached(Origin(lambda _: StreamingResponse(body(), headers={"cache-control": "private"})), cache)
    with pytest.RaisesGroup(Overloaded, allow_unwrapped=True):  # Older Starlettes wrap it.
        await (reply := get(app, "/1", headers))
    assert (reply.status, reply.text) == (200, "half")


@pytest.mark.parametrize("is_away", [False, True])
@pytest.mark.parametrize("ttl", [0.1, None])
async def test_a_fill_that_hangs_serves_the_stale_page_and_is_stored(own_redis, is_away, ttl, clock):
    async def listening(scope, receive, send):
        """As a streaming response does, it hears that its client has left."""

        async def listen():
            while (await receive())["type"] != "http.disconnect":
                pass

        listener = asyncio.create_task(listen())
        await origin(scope, receive, send)
        listener.cancel()

    async with Cache(own_redis.url) as cache:
        origin = Origin(headers=None if ttl else {"cache-control": "max-age=1"})
        app = cached(listening, cache, ttl=ttl, stale_if_error=60)
        await get(app, "/1")
        clock.skip(ttl or 1)
        if is_away:
            own_redis.kill()
        origin.open.clear()
        origin.headers = {"cache-control": "max-age=60"}
        crowd = [get(app, "/1") for _ in range(3)]
        await eventually(lambda: all(reply.answered.is_set() for reply in crowd))
        assert [reply.text for reply in crowd] == ["1"] * 3
        origin.open.set()
        await asyncio.gather(*crowd)
        assert ((await get(app, "/1")).text, origin.calls) == ("2", 2)


async def test_a_fill_that_hangs_serves_no_page_that_was_invalidated(cache, other_cache):
    app = cached(origin := Origin(), other_cache, ttl=0.1, stale_if_error=60)
    await asyncio.gather(get(app, "/1"), get(app, "/2"))
    await expiry()
    origin.open.clear()
    invalidated = get(app, "/1")
    await origin.called(3)
    await cache.invalidate_path("/1")
    await (later := get(app, "/2")).answered.wait()  # so the first has hung too
    origin.open.set()
    await later
    assert (await invalidated).text == "3"


async def test_a_client_that_does_not_read_its_stale_page_holds_nothing_up(cache):
    app = cached(origin := Origin(), cache, ttl=0.1, stale_if_error=60)
    await get(app, "/1")
    await expiry()
    origin.open.clear()
    origin.headers = {"cache-control": "max-age=60"}
    slow = get(app, "/1", is_reading=False)
    await eventually(lambda: stats(cache).stale)
    origin.open.set()
    await eventually(lambda: not cache._engine.reader.flights)
    assert (await get(app, "/1")).text == "2"
    slow.reading.set()
    assert (await slow).text == "1"


async def test_a_rule_recovers_after_its_requests_were_cancelled(cache):
    app = cached(origin := Origin(), cache, ttl=60, max_loads=8)
    limit = app._sections["/1"].section.policy.limit
    origin.open.clear()

    async def time_out(id):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(get(app, f"/{id}").task, 0.05)

    async def is_at_its_lowest():
        await asyncio.gather(*map(time_out, range(8)))
        return limit.size == 1

    await eventually(is_at_its_lowest, within=20)
    origin.open.set()
    assert {reply.status for reply in await asyncio.gather(*(get(app, f"/{id}") for id in range(100)))} == {
        200
    }
    origin.open.clear()
    calls, crowd = origin.calls, [get(app, f"/new{id}") for id in range(8)]
    await origin.called(calls + 8)
    origin.open.set()
    await asyncio.gather(*crowd)


@pytest.mark.parametrize("ttl", [60, None])
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("whose", ["function", "cache"])
async def test_a_limit_holds_for_a_function_inside_pages(redis, ttl, is_nested, whose):
    database = Database()
    async with Cache(redis.url, max_loads=10 if whose == "cache" else None) as cache:

        @cache.cached(key="product:{id}", ttl=1800, max_loads=10 if whose == "function" else 100)
        async def get_product(id: str) -> str:
            await database.query()
            return id

        async def page(request):
            return PlainTextResponse(await get_product(request.path_params["id"]))

        inner = (
            [Middleware(CacheMiddleware, cache=cache, rules=[Rule("/{name}", ttl=ttl)])] if is_nested else []
        )
        app = Starlette(routes=[Route("/{id}", page, middleware=inner)])
        app.add_middleware(CacheMiddleware, cache=cache, rules=[Rule("/{id}", ttl=ttl)])
        crowd = [get(app, f"/{id}") for id in range(100)]
        await eventually(lambda: database.running >= 10)
        await database.serve(
            cache, crowd, keys=110 if whose == "cache" and ttl else 300 if is_nested else 200
        )
        assert (database.peak, [reply.text for reply in crowd]) == (10, list(map(str, range(100))))


async def test_the_caches_limit_is_shared_by_rules_and_functions(redis):
    database = Database()
    async with Cache(redis.url, max_loads=4) as cache:

        @cache.cached(key="row:{id}", ttl=60)
        async def row(id: int) -> None:
            await database.query()

        async def page(request):
            await database.query()
            return PlainTextResponse("page")

        app = CacheMiddleware(Origin(page), cache, [Rule("/a/{id}", ttl=60), Rule("/b/{id}", max_loads=50)])
        calls = asyncio.gather(*map(row, range(20)))
        crowd = [get(app, f"/{part}/{id}") for part in "ab" for id in range(20)]
        await eventually(lambda: database.running >= 4)
        await database.serve(cache, crowd, keys=60)
        await calls
        assert database.peak == 4


@pytest.mark.parametrize("whose", ["function", "cache"])
async def test_a_limit_holds_for_plain_endpoints_in_worker_threads(redis, whose):
    database = Database()
    async with Cache(redis.url, max_loads=3 if whose == "cache" else None) as cache:

        @cache.cached(key="row:{id}", ttl=60, max_loads=3 if whose == "function" else 100)
        def row(id: str) -> str:
            database.blocking_query()
            return id

        def page(request):
            return PlainTextResponse(row(request.path_params["id"]))

        app = around_starlette(page, cache, ttl=60)
        crowd = [get(app, f"/{id}") for id in range(60)]  # more than there are threads
        await eventually(lambda: database.running >= 3)
        await database.serve(cache, crowd, keys=63 if whose == "cache" else 90)
        assert database.peak == 3


async def test_head_gets_no_body_with_a_503_of_ours(cache):
    def respond(request):
        raise Overloaded

    reply = await get(cached(Origin(respond), cache), "/1", method="HEAD")
    assert (reply.status, reply.body, reply.answered.is_set()) == (503, b"", True)
