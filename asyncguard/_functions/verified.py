"""The calls that `verify=` has chosen: for one key or a batch, async or blocking."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from asyncguard._core.context.nesting import enclosing_dependencies
from asyncguard._core.request import Request
from asyncguard._functions.loader import Loader
from asyncguard._sync.bridge import run_engine
from asyncguard._verify.check import Check


class Again(Protocol):
    """How to load a call's keys a second time."""

    @property
    def requests(self) -> list[Request]: ...

    def load(self, keys: list[str]) -> Any: ...

    def values_in(self, result: Any) -> dict[str, Any]:
        """By key, in what the loader has returned."""


class OneAgain:
    def __init__(self, request: Request, load: Callable[[], Any]) -> None:
        self.requests = [request]
        self._load = load

    def load(self, keys: list[str]) -> Any:
        return self._load()

    def values_in(self, result: Any) -> dict[str, Any]:
        return {self.requests[0].key: result}


async def verified(loader: Loader, again: Again, answer: Callable[[], Awaitable[Any]]) -> Any:
    check, value = Check(loader.engine), None
    with loader.absent_as_none():
        value = await answer()
    try:
        await check.find_hits(again.requests)
        with check.second_load() as has_room:
            if has_room:
                result = None
                with loader.absent_as_none():
                    called = again.load([hit.request.home for hit in check.hits])
                    result = await called if inspect.isawaitable(called) else called
                _compare(check, again.values_in(result))
        await check.judge()
    except BaseException:
        # A loader's timeout has cut the check short, so what it returns is not built on the hit.
        if (outer := enclosing_dependencies()) is not None:
            outer.add_failure()
        raise
    return loader.answer(value)


def verified_blocking(loader: Loader, again: Again, answer: Callable[[], Any]) -> Any:
    check, value = Check(loader.engine), None
    with loader.absent_as_none():
        value = answer()
    run_engine(loader.engine, check.find_hits(again.requests))
    with check.second_load() as has_room:
        if has_room:
            result = None
            with loader.absent_as_none():
                result = again.load([hit.request.home for hit in check.hits])
            _compare(check, again.values_in(result))
    if check.differences:
        run_engine(loader.engine, check.judge())
    return loader.answer(value)


def _compare(check: Check, values: dict[str, Any]) -> None:
    for hit in check.hits:
        check.compare(hit, values.get(hit.request.home))
