"""The least that a middleware can do for a hit, and so the most that any cache can reach."""

from starlette.responses import JSONResponse

from benchmarks.http.pages import PAGES


def install(app, url, tier):
    app.add_middleware(_ConstantBytes)


class _ConstantBytes:
    def __init__(self, app):
        self._app = app
        self._messages = {path: _messages(JSONResponse(page)) for path, page in PAGES.items()}

    async def __call__(self, scope, receive, send):
        if messages := self._messages.get(scope.get("path")):
            await send(messages[0])
            await send(messages[1])
        else:
            await self._app(scope, receive, send)


def _messages(response):
    start = {"type": "http.response.start", "status": 200, "headers": response.raw_headers}
    return start, {"type": "http.response.body", "body": response.body}
