"""`Cache.page`: a rule's options, left on an endpoint for the middleware to find."""

import inspect
import logging
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

from starlette.endpoints import HTTPEndpoint
from starlette.routing import compile_path

from asyncguard._annotations import resolve_annotations
from asyncguard._core.engine import Engine
from asyncguard._http.routing.routes import Leaf, Types, without_names
from asyncguard._http.rule import Rule

logger = logging.getLogger("asyncguard")

_ATTRIBUTE = "_asyncguard_page"


class _RouteRule(Rule):
    """The rule of one route. With no `leaf` it only checks the options, and templates may name anything."""

    def __init__(self, leaf: Leaf | None, options: dict[str, Any]) -> None:
        self._names = None
        if leaf is not None:
            self._types = Types(leaf.dependant)
            self._of_hosts = tuple(name for host in leaf.hosts for name in host.param_convertors)
            self._names = [*self._of_hosts, *leaf.compiled[2]]
        super().__init__("/{id}" if leaf is None else leaf.path, **options)

    def _compile_path(self) -> None:
        self._regex, self._format, self._converters = compile_path(self.path)
        self._pattern = without_names(self._regex)


class Page:
    def __init__(self, engine: Engine, options: dict[str, Any], endpoint: Any) -> None:
        self.engine = engine
        self.name = f"{endpoint.__module__}.{getattr(endpoint, '__qualname__', type(endpoint).__qualname__)}"
        self._is_served = False
        self._options = options
        self._is_reported = False

    def rule(self, leaf: Leaf) -> Rule:
        try:
            return _RouteRule(leaf, self._options)
        except (TypeError, ValueError) as error:
            raise type(error)(f"@cache.page on {self.name} ({leaf.path}): {error}") from None

    def note_served(self) -> None:
        self._is_served = True

    def report_if_unserved(self) -> None:
        if not self._is_served and not self._is_reported:
            self._is_reported = True
            logger.warning(
                "%s has @cache.page but is not cached, as no CacheMiddleware of that cache has found a GET"
                " route to it. Add the route before the app starts, and app.add_middleware(CacheMiddleware,"
                " cache=cache) with the same cache",
                self.name,
            )


def declaring(engine: Engine, options: dict[str, Any], note: Callable[[Page], None]) -> Callable[[Any], Any]:
    # Each route of the endpoint reads them again.
    options = {name: tuple(each) if isinstance(each, Iterator) else each for name, each in options.items()}
    _RouteRule(None, options)  # so that a wrong option fails where it is written

    def declare(endpoint: Any) -> Any:
        is_class = isinstance(endpoint, type) and issubclass(endpoint, HTTPEndpoint)
        if not (hasattr(endpoint, "get") if is_class else inspect.isfunction(endpoint)):
            raise TypeError(
                f"@cache.page goes on a function, or on an HTTPEndpoint that has a get, not on {endpoint!r}"
            )
        if _ATTRIBUTE in vars(endpoint):
            raise ValueError(f"{endpoint.__qualname__} already has @cache.page: merge the two")
        note(page := Page(engine, options, endpoint))
        # On the original, which a route already holds if this decorator stands above `@app.get`.
        setattr(endpoint, _ATTRIBUTE, page)
        if not is_class:
            return _reporting(endpoint, page)
        endpoint.get = _reporting(endpoint.get, page)
        return endpoint

    return declare


def page_of(endpoint: Any) -> Page | None:
    while isinstance(endpoint, partial):
        endpoint = endpoint.func
    if isinstance(endpoint, type):  # A subclass is another page, unless it inherits a declared `get`.
        found = vars(endpoint).get(_ATTRIBUTE) or getattr(getattr(endpoint, "get", None), _ATTRIBUTE, None)
    else:
        found = getattr(endpoint, _ATTRIBUTE, None)
    return found if isinstance(found, Page) else None


def _reporting(function: Any, page: Page) -> Any:
    """In an app with no middleware and no lifespan, this is the only code of ours that runs."""
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        return function

    def plain(*args: Any, **kwargs: Any) -> Any:
        page.report_if_unserved()
        return function(*args, **kwargs)

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return await plain(*args, **kwargs)

    wrapper = wraps(function)(awaited if inspect.iscoroutinefunction(function) else plain)
    resolve_annotations(wrapper, function)
    return wrapper
