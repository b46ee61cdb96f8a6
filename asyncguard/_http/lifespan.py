"""The part of `request.state` that comes from the app's lifespan, and so is the same for every client."""

import asyncio
from collections.abc import Callable
from typing import Any

from starlette.routing import Router
from starlette.types import Scope


class Lifespan:
    def __init__(self) -> None:
        self._state: dict[str, Any] = {}
        self._is_current: Callable[[], bool] = lambda: False

    def begin(self, state: dict[str, Any]) -> None:
        """With the state that the app is about to fill."""
        self._state, self._is_current = state, lambda: True

    def holds(self, scope: Scope, name: str) -> bool:
        """Whether this entry of the request's state is the lifespan's own object."""
        if isinstance(router := scope.get("router"), Router) and not self._is_current():
            self._find(router)
        return name in self._state and self._state[name] is scope["state"][name]

    def _find(self, router: Router) -> None:
        """Middleware on a mount or a route gets no lifespan, and a request's state is a mere copy.

        But the outermost router waits in its `lifespan` for as long as the app runs. Tests start it anew.
        """
        loop = asyncio.get_running_loop()
        task = next((each for each in asyncio.all_tasks() if _state_in(each, router) is not None), None)
        if task is None:
            self._is_current = lambda: asyncio.get_running_loop() is loop
        else:
            self._state, self._is_current = _state_in(task, router) or {}, lambda: not task.done()


def _state_in(task: asyncio.Task[Any], router: Router) -> dict[str, Any] | None:
    call: Any = task.get_coro()
    while (frame := getattr(call, "cr_frame", None)) is not None:
        if frame.f_code.co_name == "lifespan" and frame.f_locals.get("self") is router:
            state: dict[str, Any] = frame.f_locals.get("scope", {}).get("state", {})
            return state
        call = call.cr_await
    return None
