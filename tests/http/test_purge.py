"""What unsafe methods invalidate."""

import pytest
from starlette.responses import PlainTextResponse

from asyncguard import CacheMiddleware, Rule
from tests.http.support import Origin, get


def pointing(name, location, status=303):
    return Origin(
        lambda request: (
            PlainTextResponse("")
            if request.method == "GET"
            else PlainTextResponse("", status, {name: location})
        )
    )


@pytest.mark.parametrize(("method", "is_dropped"), [("POST", False), ("PUT", True), ("put", True)])
async def test_only_the_methods_that_are_named_purge(cache, method, is_dropped):
    app = CacheMiddleware(Origin(), cache, [Rule("/graphql", ttl=60, invalidate_on=["Put"])])
    await get(app, "/graphql?query=a")
    await get(app, "/graphql", method=method)
    assert ((await get(app, "/graphql?query=a")).outcome != "hit") == is_dropped


@pytest.mark.parametrize("name", ["location", "content-location"])
@pytest.mark.parametrize(
    ("location", "status", "is_dropped"),
    [
        ("/posts/7", 303, True),
        ("../posts/%37/?saved#top", 201, True),
        ("https://SHOP.test:443/posts/007", 302, True),
        ("/posts/7", 400, False),
        ("/posts/8", 303, False),
        ("http://other.test/posts/7", 303, False),
        ("//shop.test:81/posts/7", 303, False),
        ("http://[/posts/7", 303, False),
    ],
)
async def test_a_location_goes_before_the_client_sees_it(
    cache, other_cache, name, location, status, is_dropped
):
    origin, rules = pointing(name, location, status), [Rule("/posts/{id:int}", ttl=60)]
    writer, reader = (CacheMiddleware(origin, worker, rules) for worker in (cache, other_cache))
    await get(reader, "/posts/7")
    seen = []

    async def server(scope, receive, send):
        async def look_and_send(message):
            seen.append((await get(reader, "/posts/7")).outcome)
            await send(message)

        await writer(scope, receive, look_and_send)

    assert "cache-status" not in (await get(server, "/forms/comment", method="POST")).headers
    assert (seen[0] != "hit") == is_dropped


@pytest.mark.parametrize("location", ["/api/a", "/a", "a"])
async def test_a_location_under_a_root_path(cache, location):
    app = CacheMiddleware(pointing("location", location), cache, [Rule("/a", ttl=60)])
    await get(app, "/api/a", root_path="/api")
    await get(app, "/api/form", method="POST", root_path="/api")
    assert (await get(app, "/api/a", root_path="/api")).outcome != "hit"


async def test_the_version_of_the_middleware_is_each_rules_default(cache):
    origin, rules = Origin(), [Rule("/a", ttl=60), Rule("/b", ttl=60, version=1)]
    apps = [CacheMiddleware(origin, cache, rules, version=version) for version in (1, 1, 2)]
    assert [(await get(app, url)).text for url in ("/a", "/b") for app in apps] == list("112333")
