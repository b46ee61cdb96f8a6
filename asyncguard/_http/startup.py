"""Making a wrong option stop the server.

Starlette builds its middleware inside its first call, which is the lifespan. A server takes an exception
there to mean that the app has no lifespan, and starts. Only the message `lifespan.startup.failed` stops it.
"""

import traceback
from collections.abc import Callable
from functools import wraps
from inspect import currentframe
from typing import Any, NoReturn, cast

from starlette.types import Message, Receive, Scope, Send

from asyncguard._options import Function


def failing_late(on_error: Callable[[Any, Exception], None]) -> Callable[[Function], Function]:
    """For an `__init__`. While Starlette builds its stack, an error goes to `on_error` and is not raised."""

    def decorate(init: Function) -> Function:
        @wraps(init)
        def guarded(self: object, *args: Any, **kwargs: Any) -> None:
            try:
                init(self, *args, **kwargs)
            except (TypeError, ValueError) as error:
                callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(currentframe()))
                if "build_middleware_stack" not in callers:
                    raise
                on_error(self, error)

        return cast("Function", guarded)

    return decorate


class Broken:
    """Stands for the app of a middleware that could not be made."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> NoReturn:
        if scope["type"] == "lifespan":
            await receive()
            await send(_failure(self._error))
        raise self._error.with_traceback(None)  # or it would grow with each request


def checking(check: Callable[[], None], send: Send) -> Send:
    """Runs `check` once the app has started, as its lifespan may add routes."""

    async def send_checked(message: Message) -> None:
        if message["type"] == "lifespan.startup.complete":
            check()  # Starlette reports what is raised here as a failed start.
        await send(message)

    return send_checked


def _failure(error: Exception) -> Message:
    return {"type": "lifespan.startup.failed", "message": f"CacheMiddleware: {type(error).__name__}: {error}"}
