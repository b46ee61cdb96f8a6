"""`.sync`: an object's methods in blocking form."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from asyncguard._engine.engine import Engine
from asyncguard._engine.portal import PORTAL
from asyncguard._fronts.loader import start_jobs_in_apps_loop

# These may run the user's async code, whose connections belong to the app's loop if there is one.
_RUN_LOADERS = ("refresh", "rebuild", "get_or_load", "__call__")


class Blocking:
    """Gives `name_blocking` where the target has one, and otherwise runs `name` on the portal."""

    def __init__(
        self,
        target: Any,
        engine: Engine,
        function: Callable[..., Any] | None = None,
        args: tuple[Any, ...] = (),
        bound_methods: frozenset[str] = frozenset(),
    ) -> None:
        self._target = target
        self._engine = engine
        self._function = function
        self._args = args
        self._bound_methods = bound_methods

    def bound(self, args: tuple[Any, ...], methods: frozenset[str]) -> "Blocking":
        return Blocking(self._target, self._engine, self._function, args, methods)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._function is None:
            raise TypeError("sync is not a function: call one of its methods, as in .sync.invalidate(...)")
        return self._blocking("__call__", self._function)(*self._args, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        method = getattr(self._target, f"_{name}_blocking", None) or getattr(self._target, name)
        method = self._blocking(name, method)
        return functools.partial(method, *self._args) if name in self._bound_methods else method

    def _blocking(self, name: str, method: Any) -> Any:
        if not inspect.iscoroutinefunction(method):
            return method

        def blocking(*args: Any, **kwargs: Any) -> Any:
            start_jobs_in_apps_loop(self._engine)
            home = self._engine.background.home if name in _RUN_LOADERS else None
            return PORTAL.run(method(*args, **kwargs), home)

        blocking.__name__, blocking.__doc__ = name, method.__doc__
        return blocking
