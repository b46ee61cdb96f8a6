"""A client that calls an ASGI app directly, so that a test decides when it reads and when it leaves."""

import asyncio
import inspect
from urllib.parse import unquote

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import PlainTextResponse

from tests.support import eventually
from tests.support.waiting import PATIENCE


class Visitor:
    """One request. Awaiting it gives itself, once the app's call has returned."""

    def __init__(self, app, url, headers=(), *, method="GET", is_reading=True, chunks=(b"",), **scope):
        path, _, query = url.partition("?")
        pairs = list(headers.items() if isinstance(headers, dict) else headers)
        if all(name != "host" for name, _ in pairs):
            pairs.append(("host", "shop.test"))
        self.scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": "1.1",
            "method": method,
            "scheme": "http",
            "root_path": "",
            "path": unquote(path),
            "raw_path": path.encode(),
            "query_string": query.encode(),
            "headers": [(_raw(name), _raw(value)) for name, value in pairs],
            **scope,
        }
        self.status, self.headers, self.body = None, None, b""
        self.reading, self.answered, self.left = asyncio.Event(), asyncio.Event(), asyncio.Event()
        if is_reading:
            self.reading.set()
        self.unread = list(chunks)  # of the request's body
        self.task = asyncio.create_task(app(self.scope, self._receive, self._send))

    def __await__(self):
        yield from asyncio.wait_for(self.task, PATIENCE).__await__()
        return self

    @property
    def text(self):
        return self.body.decode()

    @property
    def outcome(self):
        return self.headers["cache-status"].removeprefix("asyncguard; ")

    @property
    def own_headers(self):
        """Those that must be the same on a hit and a miss."""
        return [header for header in self.headers.raw if header[0] not in (b"age", b"cache-status")]

    async def _receive(self):
        if self.unread:
            return {"type": "http.request", "body": self.unread.pop(0), "more_body": bool(self.unread)}
        await self.left.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message):
        await self.reading.wait()
        assert not self.answered.is_set()
        if message["type"] == "http.response.start":
            assert self.status is None
            self.status, self.headers = message["status"], Headers(raw=list(message["headers"]))
        else:
            assert self.status is not None
            self.body += message.get("body", b"")
            if not message.get("more_body"):
                self.answered.set()
                self.left.set()


get = Visitor


def visit(app, url="/", headers=(), **options):
    """With an address, as a real request has. So under a `ttl` there is always something to withhold."""
    return Visitor(app, url, headers, **{"client": ("203.0.113.7", 4000)} | options)


class Origin:
    """An app that keeps its requests, and answers with `respond(request)` or else the call's number."""

    def __init__(self, respond=None, *, status=200, headers=None):
        self.respond, self.status, self.headers = respond, status, headers
        self.requests = []
        self.open = asyncio.Event()
        self.open.set()

    @property
    def calls(self):
        return len(self.requests)

    async def called(self, times):
        await eventually(lambda: self.calls >= times)

    async def __call__(self, scope, receive, send):
        self.requests.append(request := Request(scope, receive))
        number = self.calls
        await self.open.wait()
        if self.respond is None:
            response = PlainTextResponse(str(number), self.status, self.headers)
        elif inspect.isawaitable(response := self.respond(request)):
            response = await response
        await response(scope, receive, send)


async def waiting(cache, count):
    """Return once so many requests are waiting for another's load."""
    await eventually(
        lambda: sum(len(flight.waiters or ()) for flight in cache._engine.reader.flights.values()) >= count
    )


async def expiry(seconds=0.1):
    """Lifetimes are real time, so this one wait cannot be an event."""
    await asyncio.sleep(seconds + 0.02)


def _raw(text):
    return text if isinstance(text, bytes) else text.encode("latin-1")
