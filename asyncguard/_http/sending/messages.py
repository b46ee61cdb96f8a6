"""The ASGI messages of a response, and what one `CacheMiddleware` tells another that it stands inside."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from asyncguard._http.rules.fields import Header, lower_cased
from asyncguard._http.rules.stored import cache_tags

START, BODY = "http.response.start", "http.response.body"
DISCONNECT = "http.disconnect"
FILLING = "asyncguard.filling"


@dataclass(slots=True)
class Filling:
    """What a fill leaves in the scope.

    An inner middleware removes `Cache-Tag`, and its rule has tags of its own. It reports both here, or
    the outer copy of the page would outlive their invalidation.
    """

    page_key: str | None
    tags: set[str] = field(default_factory=set)

    def note_tags(self, head: Message) -> None:
        self.tags.update(cache_tags(lower_cased(head["headers"])))


def watching(app: ASGIApp, on_head: Callable[[Message], Awaitable[None] | None]) -> ASGIApp:
    """The app, with `on_head` called before the head of its response goes on."""

    async def watched(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_watched(message: Message) -> None:
            if message["type"] == START:
                # An app may give its headers as an iterator, and a look would leave none for the client.
                message = {**message, "headers": list(message.get("headers", ()))}
                if pending := on_head(message):
                    await pending
            await send(message)

        await app(scope, receive, send_watched)

    return watched


def for_the_method(scope: Scope, send: Send) -> Send:
    """HEAD gets no body."""
    if scope["method"] != "HEAD":
        return send
    return lambda message: send({**message, "body": b""} if message["type"] == BODY else message)


def labelled(head: Message, cache_status: Header) -> Message:
    """The app's `Date` is left out, as in a stored page: uvicorn and Hypercorn would send their own too."""
    headers = [header for header in head.get("headers", ()) if header[0].lower() != b"date"]
    headers.append(cache_status)
    return {**head, "headers": headers}


async def end_unsent(scope: Scope, status: int) -> None:
    """End a call whose response goes to no client: a reload, a check, or one that was discarded.

    Litestar frees what a request has used, such as its database session, in `before_send` hooks. They stand
    outside every middleware, so for such a call they have run too early, or on another scope. They commit
    or roll back by its status.
    """
    hooks = getattr(scope.get("litestar_app"), "before_send", ())
    head = {"type": START, "status": status, "headers": []}
    for message in (head, {"type": BODY, "body": b"", "more_body": False}):
        for hook in hooks:
            await hook(message, scope)
