"""A caching reverse proxy: an ASGI app that passes every request on, inside `CacheMiddleware`.

python examples/proxy.py http://127.0.0.1:8000 --port 8080 [--redis redis://127.0.0.1:6379/0]
"""

import argparse
from contextlib import asynccontextmanager

import aiohttp
import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Mount
from yarl import URL

from asyncguard import Cache, CacheMiddleware

HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-connection", b"te", b"transfer-encoding", b"upgrade"}
UPSTREAM_DATE = b"upstream-date"


def end_to_end(headers):
    headers = [(name.lower(), value.strip()) for name, value in headers]
    named = b",".join(value.lower() for name, value in headers if name == b"connection")
    dropped = HOP_BY_HOP.union(name.strip() for name in named.split(b","))
    return [(name, value) for name, value in headers if name not in dropped]


def keeping_the_date(app):
    """A proxy passes on the upstream's Date, which `CacheMiddleware` leaves to the server."""

    async def dated(scope, receive, send):
        async def send_dated(message):
            if message["type"] == "http.response.start":
                message["headers"] = [
                    (b"date" if name == UPSTREAM_DATE else name, value) for name, value in message["headers"]
                ]
            await send(message)

        await app(scope, receive, send_dated)

    return dated


def create_app(upstream, cache, ignore_headers=()):
    origin = URL(upstream)

    @asynccontextmanager
    async def lifespan(app):
        session = aiohttp.ClientSession(
            # A connection for each request, so that one badly framed response cannot spoil the next.
            connector=aiohttp.TCPConnector(force_close=True, limit=0),
            # A jar would send one client's cookies with the next client's request.
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=["Accept", "Accept-Encoding", "Content-Type", "User-Agent"],
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=60),
        )
        async with cache, session:
            yield {"session": session}

    async def forward(scope, receive, send):
        request = Request(scope, receive)
        url = URL.build(
            scheme=origin.scheme,
            authority=origin.raw_authority,
            path=scope["raw_path"].decode("latin-1"),
            query_string=scope["query_string"].decode("latin-1"),
            encoded=True,
        )
        has_body = "content-length" in request.headers or "transfer-encoding" in request.headers
        try:
            answer = await request.state.session.request(
                request.method,
                url,
                headers=[
                    (name.decode(), value.decode("latin-1")) for name, value in end_to_end(scope["headers"])
                ],
                data=request.stream() if has_body else None,
                allow_redirects=False,
            )
        except (aiohttp.ClientError, TimeoutError):
            await PlainTextResponse("Bad Gateway", 502)(scope, receive, send)
            return
        async with answer:
            response = StreamingResponse(answer.content.iter_any(), answer.status)
            headers = end_to_end(answer.raw_headers)
            dates = [(UPSTREAM_DATE, value) for name, value in headers if name == b"date"]
            response.raw_headers = headers + dates
            await response(scope, receive, send)

    middleware = [
        Middleware(keeping_the_date),
        Middleware(CacheMiddleware, cache=cache, ignore_headers=ignore_headers),
    ]
    return Starlette(routes=[Mount("", forward)], middleware=middleware, lifespan=lifespan)


def main():
    parser = argparse.ArgumentParser(description="Cache what an HTTP server gives a lifetime.")
    parser.add_argument("upstream", help="the server's scheme, host and port")
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--redis", help="a Redis URL; without it, the cache is in memory")
    parser.add_argument("--ignore-headers", nargs="*", default=(), metavar="PATTERN")
    options = parser.parse_args()
    app = create_app(
        options.upstream, Cache(options.redis) if options.redis else Cache(), options.ignore_headers
    )
    # The upstream server sends these two, and uvicorn would add a second of each.
    uvicorn.run(app, host="127.0.0.1", port=options.port, date_header=False, server_header=False)


if __name__ == "__main__":
    main()
