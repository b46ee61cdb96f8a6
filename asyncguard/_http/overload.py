"""Answering 503 for `Overloaded`, wherever under a rule it was raised."""

import sys
from collections.abc import Awaitable, Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from asyncguard._core.patience import Overloaded
from asyncguard._http.client import labelling
from asyncguard._http.delivery import BODY, START
from asyncguard._http.rules.fields import Header
from asyncguard._http.section import Section

_DETAIL = b'; detail="overloaded"'
_TEXT = b"Service Unavailable"
_HEADERS = (
    (b"content-type", b"text/plain; charset=utf-8"),
    (b"content-length", b"%d" % len(_TEXT)),
    (b"retry-after", b"1"),
    (b"cache-control", b"no-store"),
)


def is_overload(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):  # from a task group
        return all(map(is_overload, error.exceptions))
    return isinstance(error, Overloaded)


def reports_overload(head: Message) -> bool:
    """Whether a response that the app is sending at this moment stands for `Overloaded`.

    Around a whole Starlette app, its 500 reaches us first: it is sent from the `except` block that then
    raises the error again. And an inner `CacheMiddleware` has made its own 503.
    """
    if head["status"] == 500:
        return is_overload(sys.exception())
    return head["status"] == 503 and any(
        name == b"cache-status" and value.endswith(_DETAIL) for name, value in head.get("headers", ())
    )


async def send_overloaded(send: Send, cache_status: Header, *, is_head: bool = False) -> None:
    """Any detail of `cache_status` is replaced."""
    name, value = cache_status
    headers = [*_HEADERS, (name, value.partition(b"; detail=")[0] + _DETAIL)]
    await send({"type": START, "status": 503, "headers": headers})
    await send({"type": BODY, "body": b"" if is_head else _TEXT})


async def forward(
    app: ASGIApp,
    section: Section,
    scope: Scope,
    receive: Receive,
    send: Send,
    cache_status: Header,
    on_success: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """Call the app for a response that passes the cache by."""
    send_labelled = labelling(send, cache_status, on_success)
    has_started = is_shed = False

    async def shed() -> None:
        nonlocal is_shed
        is_shed = True
        section.policy.counters.count_shed()
        await send_overloaded(send, cache_status, is_head=scope["method"] == "HEAD")

    async def send_unless_shed(message: Message) -> None:
        nonlocal has_started
        if message["type"] == START:
            has_started = True
            if reports_overload(message):
                await shed()
        if not is_shed:
            await send_labelled(message)

    try:
        await app(scope, receive, send_unless_shed)
    except Exception as error:
        if not is_overload(error) or (has_started and not is_shed):
            raise
        if not is_shed:
            await shed()
