from aiohttp import web
from aiohttp.test_utils import TestServer as Upstream

from examples.proxy import create_app
from tests.http.support import get
from tests.http.test_frameworks import serving


async def test_the_example_proxy_caches(cache):
    cookies = []

    async def page(request):
        cookies.append(request.headers.get("cookie"))
        headers = {"set-cookie": "a=b"} if request.path == "/login" else {"cache-control": "max-age=60"}
        return web.Response(text=request.raw_path, headers=headers)

    site = web.Application()
    site.router.add_get("/{rest:.*}", page)
    async with Upstream(site, host="127.0.0.1") as upstream:
        app = create_app(str(upstream.make_url("")), cache)
        async with serving(app) as app:
            replies = [await get(app, url) for url in ("/login", "/a%2Fb?c", "/a%2Fb?c")]
    assert [reply.text for reply in replies] == ["/login", "/a%2Fb?c", "/a%2Fb?c"]
    assert (replies[2].outcome, cookies) == ("hit", [None, None])
    assert [len(reply.headers.getlist("date")) for reply in replies] == [1, 1, 1]
