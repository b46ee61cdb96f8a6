"""`Rule`: which paths the middleware takes, and how. `Cache.page` leaves the same options on an endpoint."""

import inspect
import logging
import re
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

from starlette.endpoints import HTTPEndpoint
from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import ASGIApp

from asyncguard._bloom.public import BloomFilter
from asyncguard._core.engine import Engine
from asyncguard._core.lifetimes import LifetimeRule
from asyncguard._http.routing.routes import Leaf, Types, without_names
from asyncguard._http.rules.fields import TOKEN
from asyncguard._http.rules.freshness import Defaults
from asyncguard._http.rules.stored import PageCodec
from asyncguard._http.sharing.carriers import Name
from asyncguard._http.sharing.headers import CONDITIONS, FOR_THE_APP, ONE_COOKIE
from asyncguard._keys import Template
from asyncguard._options import Duration, LoadOptions, seconds, switch

logger = logging.getLogger("asyncguard")

SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "PROPFIND", "QUERY", "TRACE"})

_FOREIGN_PARAMETER = re.compile(r"<(?:\w+:)?\w+>|(?<=/):[A-Za-z_]\w*")
_MAX_LOADS = 100
_CODEC = PageCodec()
_ATTRIBUTE = "_asyncguard_page"


class Rule:
    """Caches the paths that match a Starlette pattern, such as `"/products/{id:int}"`.

    Args:
        ttl: The lifetime of a 200, 203, 204, 301 or 308 that states none. Without it, only responses
            that state one are stored. 0 keeps these paths out of the cache altogether. A shorter one
            applies at once to the pages that are stored.
        null_ttl: The same for a 404 or 410. Beside a `ttl` it is 300 by default, and at most `ttl`.
        browser_ttl: A lifetime for browsers, sent as `max-age` with a stored page that states none.
        vary: What else goes into the key: a request header, `"cookie:lang"`, `"state:account"` for an entry
            of `request.state`, `"scope:name"`, or a `ContextVar`. `["authorization"]` gives each user a copy.
        anyone: Share with every client, whatever credentials it sends.
        query: The query parameters, or patterns, that change the response. By default, all. Name a
            credential here to get a copy for each of its values.
        ignore_query: Query parameters, or patterns such as `"utm_*"`, that do not change the response.
        store_if: A plain or async function that gets a whole `Response` and says whether to store it.
        invalidate_on: The methods that drop a page when they succeed, such as `["PUT", "DELETE"]`. By
            default, all that are not read-only.
        tags: Templates over the path's parameters, for `Cache.invalidate_tags`.
        bloom: A filter of the ids that exist. Others get `not_found`, and the app is not called.
        member: A template for that id, where the path has several parameters.
        not_found: The response for a rejected id, by default a plain 404.
        max_loads: GETs and HEADs in the app at once, bypasses included. 100 with a `ttl`; unlimited
            without, as such a rule may cover long polls.
        max_wait: After this long in the queue, or waiting for another request's call of the app, a
            request gets a stale page if it may, and otherwise 503. By default it is the cache's.
        stale_while_revalidate: Serve an expired page this much longer while one request reloads it,
            where the response states no such window.
        stale_if_error: The same while the app answers 500, 502, 503 or 504, raises or hangs.
        jitter: Each lifetime is shortened by a random share up to this.
        lock_ttl: How long a dead process can hold a lock. A live one renews it.
        takeover: How long a call of the app may run before one waiting request starts another.
        version: A page of another version is a miss. By default it is the middleware's.
        track: False lets a page live by its own `ttl` and tags, whatever cached calls it was built from.
    """

    _names: Collection[str] | None  # that its templates may use
    _of_hosts: tuple[str, ...] = ()  # those among them that come from a `Host` route
    _types = Types()

    def __init__(
        self,
        path: str,
        *,
        ttl: Duration | None = None,
        null_ttl: Duration | None = None,
        browser_ttl: Duration | None = None,
        vary: Iterable[str | ContextVar[Any]] = (),
        anyone: bool = False,
        query: Iterable[str] | None = None,
        ignore_query: Iterable[str] = (),
        store_if: Callable[[Response], bool | Awaitable[bool]] | None = None,
        invalidate_on: Iterable[str] | None = None,
        tags: Iterable[str] = (),
        bloom: BloomFilter | None = None,
        member: str | None = None,
        not_found: ASGIApp | None = None,
        stale_while_revalidate: Duration = 0,
        stale_if_error: Duration = 0,
        jitter: float = 0.1,
        lock_ttl: Duration = 5,
        takeover: Duration = 30,
        max_loads: int | None = None,
        max_wait: Duration | None = None,
        version: str | int | None = None,
        track: bool = True,
    ) -> None:
        self.path = path
        self._compile_path()
        self._defaults = _defaults(ttl, null_ttl, stale_while_revalidate, stale_if_error)
        self._browser_ttl = None if browser_ttl is None else seconds("browser_ttl", browser_ttl)
        varied = names_in("vary", vary, "authorization")
        self._carried = tuple(filter(None, map(carrier, varied)))
        self._vary = frozenset(_header_name(str(each)) for each in varied if carrier(each) is None)
        self._anyone = switch("anyone", anyone)
        self._query = None if query is None else texts("query", query, "page")
        self._ignore_query = texts("ignore_query", ignore_query, "utm_*")
        if store_if is not None and not callable(store_if):
            raise TypeError(f"store_if must be a function of the response, not {store_if!r}")
        self._store_if = store_if
        self._invalidate_on = None if invalidate_on is None else _methods(invalidate_on)
        self._tags = [Template(tag, self._names, option="tags") for tag in texts("tags", tags, "products")]
        self._bloom = bloom
        self._member = self._compile_member(member, not_found)
        self._not_found = not_found
        self._caps_loads = ttl is not None or max_loads is not None
        # Checked here: Starlette builds its middleware late, far from the line that has a wrong option.
        self._options = LoadOptions(
            ttl=0,  # each response brings its own
            jitter=jitter,
            lock_ttl=seconds("lock_ttl", lock_ttl),
            takeover=seconds("takeover", takeover),
            max_loads=_MAX_LOADS if max_loads is None else max_loads,
            max_wait=None if max_wait is None else seconds("max_wait", max_wait),
            version=version,
            track=track,
            copy=False,
            codec=_CODEC,
        )

    def __repr__(self) -> str:
        return f"Rule({self.path!r})"

    def _covers(self, later: "Rule") -> bool:
        """Whether this rule surely takes every path of a later one. It finds the common cases only."""
        if not later._converters:
            return self._regex.match(later.path) is not None
        prefix, _, rest = self.path.partition("{")
        if len(self._converters) == 1 and rest.endswith(":path}") and later.path.startswith(prefix):
            return True
        return self._pattern == later._pattern

    def _compile_path(self) -> None:
        path = self.path
        if not isinstance(path, str) or not path.startswith("/"):
            raise ValueError(
                f'a rule\'s path must be text that starts with "/", such as "/products", not {path!r}'
            )
        try:
            self._regex, self._format, self._converters = compile_path(path)
        except (AssertionError, KeyError, ValueError) as error:
            raise ValueError(f"the path {path!r} is not a Starlette pattern: {error}") from None
        self._pattern, self._names = without_names(self._regex), self._converters
        literals = self._format
        for name in self._converters:
            literals = literals.replace(f"{{{name}}}", "")
        if foreign := _FOREIGN_PARAMETER.search(literals):
            raise ValueError(
                f"the path {path!r} would match only itself, as {foreign[0]} is not Starlette's way to write"
                ' a parameter. Write "{id}" or "{id:int}", whatever the framework'
            )
        if not set(literals).isdisjoint("*?{}"):
            raise ValueError(
                f'the path {path!r} would match only itself. Write a parameter as "{{id}}" '
                'or "{id:int}" and a wildcard as "{rest:path}", and leave out the query string'
            )

    def _compile_member(self, member: str | None, not_found: object) -> Template | None:
        if self._bloom is None:
            if member is not None or not_found is not None:
                raise ValueError("member= and not_found= are for ids that a filter rejects: add bloom=")
            return None
        if not isinstance(self._bloom, BloomFilter):
            raise TypeError(f"bloom must be a filter from cache.bloom(...), not {self._bloom!r}")
        if self._defaults.ttl == 0:
            raise ValueError("ttl=0 sends every request to the app, so bloom= would do nothing: remove one")
        if not_found is not None and (not callable(not_found) or isinstance(not_found, type)):
            raise TypeError(
                f"not_found must be a response, such as JSONResponse({{}}, 404), not {not_found!r}"
            )
        if member is None and len(self._converters) == 1:
            member = "{{{}}}".format(*self._converters)
        template = None if member is None else Template(member, self._names, option="member")
        if template is None or not template.fields:
            raise ValueError(
                f'bloom= needs the id among the parameters of {self.path!r}, as in member="{{id}}"'
            )
        return template


def reachable(rules: Iterable[Rule] | None) -> list[Rule]:
    if not isinstance(rules, Iterable | None) or isinstance(rules, str):
        raise TypeError(f'rules must be a list, such as [Rule("/products", ttl=60)], not {rules!r}')
    found: list[Rule] = []
    for rule in rules or ():
        if not isinstance(rule, Rule):
            raise TypeError(f'each rule must be a Rule, such as Rule("/products", ttl=60), not {rule!r}')
        for earlier in found:
            if earlier._covers(rule):
                raise ValueError(
                    f"{rule!r} would never apply, as {earlier!r} comes first: reorder or merge them"
                )
        found.append(rule)
    return found


def texts(option: str, values: Iterable[str], example: str) -> tuple[str, ...]:
    if isinstance(values, Iterable):
        found = (values,) if isinstance(values, str) else tuple(values)
        if all(isinstance(value, str) and value for value in found):
            return found
    raise TypeError(f'{option} must be a list of strings, such as ["{example}"], not {values!r}')


def names_in(option: str, values: Iterable[Name], example: str) -> tuple[Name, ...]:
    """As `texts`, with context variables among them."""
    found = tuple(values) if isinstance(values, Iterable) and not isinstance(values, str) else (values,)
    texts(option, [each for each in found if not isinstance(each, ContextVar)], example)
    return found


def carrier(name: Name) -> Name | None:
    """In its one spelling, if it names a context variable, or an entry of the state or the scope."""
    if isinstance(name, ContextVar):
        return name
    place, _, entry = map(str.strip, name.partition(":"))
    return f"{place.lower()}:{entry}" if entry and place.lower() in ("state", "scope", "context") else None


def _methods(given: Iterable[str]) -> frozenset[str]:
    methods = frozenset(text.strip().upper() for text in texts("invalidate_on", given, "POST"))
    for method in sorted(methods):
        if method in SAFE_METHODS or "*" in method or not TOKEN.fullmatch(method.encode(errors="replace")):
            raise ValueError(
                f'invalidate_on takes methods that write, one in each string, such as "PUT", not {method!r}'
            )
    return methods


def _header_name(text: str) -> bytes:
    place, colon, rest = (part.strip() for part in text.encode(errors="replace").partition(b":"))
    is_cookie = bool(colon) and place.lower() == b"cookie"
    name = rest if is_cookie else place.lower() + colon + rest
    if b"*" in name or not TOKEN.fullmatch(name):
        raise ValueError(
            'vary takes exact header names, one in each string, such as "cookie" or "cookie:lang",'
            f' or "state:name" or a ContextVar, not {text!r}'
        )
    if is_cookie:
        return ONE_COOKIE + name
    if name in CONDITIONS | FOR_THE_APP:
        raise ValueError(f"vary cannot name {text!r}, which the cache handles for each request: remove it")
    return name


def _defaults(
    ttl: Duration | None, null_ttl: Duration | None, while_revalidating: Duration, if_error: Duration
) -> Defaults:
    windows = seconds("stale_while_revalidate", while_revalidating), seconds("stale_if_error", if_error)
    if ttl is None:
        return Defaults(None, None if null_ttl is None else seconds("null_ttl", null_ttl), *windows)
    ttl = seconds("ttl", ttl)
    return Defaults(
        ttl, LifetimeRule(LoadOptions.given("Rule", ttl, {"null_ttl": null_ttl})).of(None).fresh, *windows
    )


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
        self.is_served = False
        self._options = options
        self._is_reported = False

    def rule(self, leaf: Leaf) -> Rule:
        try:
            return _RouteRule(leaf, self._options)
        except (TypeError, ValueError) as error:
            raise type(error)(f"@cache.page on {self.name} ({leaf.path}): {error}") from None

    def report_if_unserved(self) -> None:
        if not self.is_served and not self._is_reported:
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
        # With no wrapper, as a route already holds the endpoint if this decorator stands above `@app.get`.
        setattr(endpoint, _ATTRIBUTE, page)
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
