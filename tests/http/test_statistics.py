"""The statistics account for every request under a rule."""

import asyncio
import re

from starlette.responses import PlainTextResponse

from asyncguard import CacheMiddleware, Overloaded, Rule
from tests.http.support import Origin, get
from tests.support import eventually


def site(cache, origin=None, **options):
    return CacheMiddleware(origin or Origin(), cache, [Rule("/{name}", **{"ttl": 60} | options)])


def stats(cache):
    return cache.stats().loaders["/{name}"]


async def test_the_hit_rate_is_the_share_that_came_from_the_cache(cache):
    def respond(request):
        is_private = request.url.path == "/me"
        return PlainTextResponse("page", headers={"cache-control": "private"} if is_private else None)

    app = site(cache, Origin(respond))
    requests = [
        *[("/a", {})] * 4,
        *[("/a", {"x-foo": "1"})] * 3,
        *[("/a", {"cookie": "_ga=1; cart=2"})] * 2,
        *[("/me", {})] * 3,
        ("/a", {"authorization": "Bearer x"}),
        ("/a?api_key=x", {}),
    ]
    outcomes = [(await get(app, *request)).outcome for request in requests]
    await get(app, "/b", method="POST")
    with cache.bypass():
        await get(app, "/a")
    assert stats(cache).bypassed == {
        "header:x-foo": 3,
        "cookie:cart": 2,
        "response:private": 2,
        "header:authorization": 1,
        "query:api_key": 1,
        "method": 1,
        "cache.bypass()": 1,
    }
    assert (stats(cache).calls, stats(cache).missed) == (16, 2)
    assert stats(cache).hit_rate == outcomes.count("hit") / 16 == 3 / 16


async def test_labels_stay_few_whatever_clients_send(cache):
    app = site(cache)
    for number in range(300):
        await get(app, "/a", {f"x-{number}": "1"})
        await get(app, "/a", {"cookie": f'\x1b["{number}=1'})
    bypassed = stats(cache).bypassed
    assert (len(bypassed), sum(bypassed.values())) == (12, 600)
    assert all(re.fullmatch(r"\w+:[\w*-]+", label) for label in bypassed)


async def test_a_bypass_that_is_shed_counts_once(cache):
    def respond(request):
        if request.url.path == "/overloaded":
            raise Overloaded
        return PlainTextResponse("page")

    origin, signed_in = Origin(respond), {"authorization": "Bearer x"}
    app = site(cache, origin, max_loads=1, max_wait=0.01)
    origin.open.clear()
    first = get(app, "/a", signed_in)
    await origin.called(1)
    assert (await get(app, "/a", signed_in)).status == 503
    origin.open.set()
    await first
    assert (await get(app, "/overloaded", signed_in)).status == 503
    after = stats(cache)
    assert (after.calls, after.shed, after.bypassed, after.missed) == (3, 2, {"header:authorization": 1}, 0)


async def test_a_crowd_behind_a_slow_page(cache):
    origin = Origin()
    app = site(cache, origin, max_loads=1)
    origin.open.clear()
    crowd = [get(app, path) for path in ["/a", "/b", "/c"] * 3]
    await eventually(lambda: (stats(cache).running, stats(cache).queued, stats(cache).waiters) == (1, 2, 6))
    origin.open.set()
    await asyncio.gather(*crowd)
    assert (stats(cache).merged, stats(cache).missed, stats(cache).load_causes) == (6, 3, {"cold": 3})
