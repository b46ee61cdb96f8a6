"""`CacheMiddleware`: start up, find a request's rule, and invalidate what an unsafe method changes."""

import logging
import traceback
from collections.abc import Awaitable, Iterable, Iterator
from contextvars import Context, ContextVar, copy_context
from functools import cache as once
from functools import partial, wraps
from inspect import isfunction
from typing import Any, NoReturn, Protocol, cast
from urllib.parse import quote, unquote, urljoin, urlsplit
from weakref import WeakSet

from starlette.applications import Starlette
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from asyncguard._core.engine import Engine, HasEngine
from asyncguard._http.routing.owner import owner_of
from asyncguard._http.routing.routes import Leaf, below, has_router, leaves_of, route_path
from asyncguard._http.routing.targets import Target, Targets
from asyncguard._http.rule import SAFE_METHODS, Page, Rule, page_of, reachable
from asyncguard._http.rules.memo import Memo
from asyncguard._http.section import Section
from asyncguard._http.sending.forward import forward
from asyncguard._http.sending.gzip import with_plain_etags
from asyncguard._http.sending.messages import FILLING, watching
from asyncguard._http.sharing.carriers import Common
from asyncguard._http.sharing.refusals import OTHER_METHOD, because
from asyncguard._http.site import Site, checked_lists, checked_shared
from asyncguard._http.visit import read
from asyncguard._invalidation import path_changes
from asyncguard._options import Function, LoadOptions, switch

logger = logging.getLogger("asyncguard")

_LOCATIONS = (b"location", b"content-location")
_HOSTS = (b"host", b"x-forwarded-host")


def _failing_late(init: Function) -> Function:
    """While Starlette builds its stack, an error of the middleware's `__init__` is kept for later.

    It does that inside the lifespan. A server takes an exception there to mean that the app has no
    lifespan, and starts. Only the message `lifespan.startup.failed` stops it.
    """

    @wraps(init)
    def guarded(self: "CacheMiddleware", *args: Any, **kwargs: Any) -> None:
        try:
            init(self, *args, **kwargs)
        except (TypeError, ValueError) as error:
            if all(caller.name != "build_middleware_stack" for caller in traceback.extract_stack()):
                raise
            self.app, self._sections, self._targets = Broken(error), Memo(lambda path: None), None

    return cast("Function", guarded)


class Broken:
    """Stands for the app of a middleware that could not be made."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> NoReturn:
        if scope["type"] == "lifespan":
            await receive()
            reason = f"CacheMiddleware: {type(self._error).__name__}: {self._error}"
            await send({"type": "lifespan.startup.failed", "message": reason})
        raise self._error.with_traceback(None)  # or it would grow with each request


class Declaring(HasEngine, Protocol):
    """A `Cache`, with what its decorators have been put on."""

    _context: Context
    _pages: WeakSet[Page]
    _loaders: WeakSet[Any]


class CacheMiddleware:
    """A shared HTTP cache (RFC 9111) around any ASGI app.

    The `detail` in a response's `Cache-Status` header says why it was not shared.

    | `detail` of a bypass | Cause |
    |---|---|
    | `header <name>`, `query <name>` | That name is, or may be, a credential. The log names a cookie. |
    | `session`, `user`, `client-certificate` | The scope has one that is not in the key. |
    | `context <name>` | Outer middleware has set that context variable. |
    | `security` | A FastAPI security scheme of the page has to run. |
    | `partition` | The partition is not yet set, and the request may name a tenant. |
    | `rule`, `disabled` | `ttl=0`; or the cache is off, or bypassed in this context. |
    | `path` | A converter or a parameter's type refused the path. |
    | `head` | The route has no HEAD. In FastAPI, write `@app.api_route(path, methods=["GET", "HEAD"])`. |
    | `nested` | An outer `CacheMiddleware` is filling the same page. |

    | `detail` of a miss | Cause |
    |---|---|
    | `set-cookie`, `private`, `no-store` | The response has that header or directive. |
    | `status`, `vary` | It has a status that is never stored, or `Vary: *`. |
    | `no-lifetime`, `stale` | It has no lifetime, or none left. |
    | `stream`, `slow`, `too-large` | It is an event stream, took over a second, or exceeds `max_size`. |
    | `incomplete`, `framing` | It was cut short, or has trailers or a bad length. |
    | `validator` | It is a 304 for another `ETag`. |
    | `session`, `user`, `client-certificate` | The app changed the session, or found a credential. |
    | `state`, `scope`, `client` | It used an entry there, or the address, which is not in the key. |
    | `nonce` | Its `Content-Security-Policy` has a nonce. |
    | `tracing` | It shows the request's tracing id. |
    | `redirect` | The shared redirect lacks this client's ignored parameters. |
    | `store-if` | `store_if` said no, or raised. |
    | `error` | The app failed on the anonymous request, so it got the client's own. |
    | `failing`, `overloaded`, `stale-if-error` | The cache gave the last status, 503, or a stale page. |

    Args:
        cache: The `Cache` that keeps the pages.
        rules: The paths to take, besides the endpoints that have `@cache.page`; the first that matches
            applies. With no rules and no pages it takes every path, and stores what the app gives a lifetime.
        ignore_headers: Request headers, or patterns such as `"x-app-*"`, that carry no identity and do
            not change a response. A request with any other unfamiliar header passes the cache by.
        ignore_cookies: The same for cookies.
        credentials: All that identifies a user here, such as `["cookie:sessionid", "x-token", "query:sig"]`.
            These and the well-known ones pass the cache by. Other unfamiliar headers and cookies then
            share, and the app does not see them.
        shared: What describes no visitor, so that a shared page may use it: `"state:pool"`, `"scope:config"`,
            `"context:db"` or a `ContextVar`. With `"client"`, a page may use `"unknown"` for the address.
        version: The `version` of each rule and page that has none of its own.
        compress: Keep a gzip copy of each page for the clients that accept it. It is also done where
            Starlette's `GZipMiddleware` stands outside.

    A hit runs nothing inside it, so checks of address, rate or token expiry belong outside.
    """

    @_failing_late
    def __init__(
        self,
        app: ASGIApp,
        cache: Declaring,
        rules: Iterable[Rule] | None = None,
        *,
        ignore_headers: Iterable[str] = (),
        ignore_cookies: Iterable[str] = (),
        credentials: Iterable[str] | None = None,
        shared: Iterable[str | ContextVar[Any]] = (),
        version: str | int | None = None,
        compress: bool = False,
    ) -> None:
        if not isinstance(getattr(cache, "_engine", None), Engine):
            raise TypeError(
                f'cache must be a Cache, such as Cache("redis://localhost"), not a {type(cache).__name__}'
            )
        self.app = app
        self._engine = cache._engine
        self._cache = cache
        self._site = Site(
            cache._engine,
            checked_lists(ignore_headers, ignore_cookies, credentials),
            Common(checked_shared(shared), cache._context),
            once(partial(owner_of, app)),
            switch("compress", compress),
            LoadOptions(ttl=0, version=version).version,
        )
        self._rules = [Section(rule, self._site) for rule in reachable(rules)]
        self._sections = Memo(self._target)
        self._targets: Targets | None = None
        self._scan()  # for its errors; the app may get more routes before it starts

    def __repr__(self) -> str:
        return f"<asyncguard.CacheMiddleware around {self.app!r}>"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A hit is a few microseconds, so here even a call that would do nothing is worth a test.
        if scope["type"] != "http":
            return await self._pass_on(scope, receive, send)
        target = self._sections[route_path(scope) if scope.get("root_path") else scope["path"]]
        if scope["method"] == "GET":
            if target is None:
                return await self.app(scope, receive, send)
            if type(target) is Target:
                return await read(self.app, target, scope, receive, send)
        await self._sort(target, scope, receive, send)

    def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] == "lifespan" and type(self.app) is not Broken:
            self._site.common.state, self._site.common.lifespan = scope.get("state", {}), copy_context()
            try:
                self._scan()  # before `Cache.lifespan` asks which pages are served
            except (TypeError, ValueError) as error:
                return Broken(error)(scope, receive, send)
            if has_router(self.app):
                send = partial(self._on_lifespan, scope.get("app", self.app), send)
        return self.app(scope, receive, send)

    async def _on_lifespan(self, whole_app: object, send: Send, message: Message) -> None:
        """The lifespan may add routes. Starlette reports what is raised here as a failed start."""
        if message["type"] == "lifespan.startup.complete":
            self._site.common.lifespan = copy_context()
            self._start()
            check_app(whole_app, self._cache)
        await send(message)

    def _scan(self) -> Targets:
        def is_left(leaf: Leaf) -> bool:
            return any(self._engine in _engines_of(layer) for layer in leaf.layers)

        return Targets(self._site, self._rules, leaves_of(self.app), is_left)

    def _start(self) -> Targets:
        """With no lifespan, as on a mount, the first request does this."""
        self._targets = self._scan()
        self._sections.clear()
        self._targets.report()
        return self._targets

    def _target(self, path: str) -> Target | bool | None:
        """True if it depends on the host."""
        targets = self._targets or self._start()
        if not targets.may_cover(path):
            return None
        return True if targets.hosts else targets.resolve(path)

    def _sort(
        self, found: Target | bool | None, scope: Scope, receive: Receive, send: Send
    ) -> Awaitable[None]:
        """Any request but a GET whose target follows from its path."""
        app, method, targets = self.app, scope["method"], self._targets
        if targets is None:
            return app(scope, receive, send)  # which is `Broken`
        target = targets.find(route_path(scope), scope) if isinstance(found, bool) else found
        if method not in SAFE_METHODS:
            scope["headers"] = with_plain_etags(scope["headers"])
            app = _purging(app, self._site, targets, scope)
        if target is None:
            return app(scope, receive, send)
        if method == "HEAD" and not target.takes_head:  # The app has its own answer, which may cost as much.
            return forward(app, target.section, scope, receive, send, because("head"))
        if method in ("GET", "HEAD"):
            return read(app, target, scope, receive, send)
        if target.is_page:  # The route that takes this method has not asked for the page's limits.
            return app(scope, receive, send)
        section = target.section
        app = section.inside(scope, app) if FILLING in scope else app
        why = because("rule") if section.is_excluded else OTHER_METHOD
        return forward(app, section, scope, receive, send, why)


def check_app(app: object, cache: Declaring) -> None:
    """At start-up: raise the errors of mounted apps, which get no lifespan, and log misplaced decorators."""
    router = getattr(app, "router", None)
    if getattr(router, "on_startup", None) or getattr(router, "on_shutdown", None):
        logger.warning(
            "the app's on_event handlers do not run, as it has a lifespan. Call them in a lifespan of your"
            " own, around `async with cache:`"
        )
    if not (leaves := leaves_of(app)):
        return
    for layer in {id(each): each for leaf in leaves for each in leaf.layers}.values():
        _try_out(layer)
    for page in (*cache._pages, *filter(None, (page_of(leaf.endpoint) for leaf in leaves))):
        page.report_if_unserved()
    for leaf in leaves:
        if isfunction(leaf.endpoint) and leaf.endpoint in cache._loaders:
            cache._loaders.discard(leaf.endpoint)  # to say it once
            logger.warning(
                "the route %s is not cached, as @cache.cached stands above its decorator. Put it below, or"
                " use @cache.page",
                leaf.path,
            )


def _try_out(layer: object) -> None:
    if isinstance(layer, CacheMiddleware):
        layer._scan()
    elif isinstance(layer, Starlette) and layer.middleware_stack is None:
        for args, kwargs in _added_to(layer):
            # A trial would use up an iterator.
            if not any(isinstance(each, Iterator) for each in (*args, *kwargs.values())):
                CacheMiddleware(layer.router, *args, **kwargs)


def _added_to(app: Starlette) -> list[tuple[Any, dict[str, Any]]]:
    """The arguments of each `add_middleware(CacheMiddleware, ...)`."""
    return [(args, kwargs) for cls, args, kwargs in app.user_middleware if cls is CacheMiddleware]


def _engines_of(layer: object) -> list[Engine | None]:
    if isinstance(layer, Starlette):
        caches = [args[0] if args else kwargs.get("cache") for args, kwargs in _added_to(layer)]
        return [getattr(each, "_engine", None) for each in caches]
    return [layer._engine] if isinstance(layer, CacheMiddleware) else []


def _purging(app: ASGIApp, site: Site, targets: Targets, scope: Scope) -> ASGIApp:
    """An unsafe method invalidates its own path, and those that its response names (RFC 9111, section 4.4).

    It is done before the head leaves: a client follows a redirect without waiting for the body.
    """
    asked, partition = dict(scope), site.tenants.present()  # The app may change both.

    async def purge(head: Message) -> None:
        paths = _changed_paths(targets, asked, head) if head["status"] < 400 else ()
        if changes := path_changes(site.engine, partition, paths):
            await site.engine.tiers.change(changes)

    return watching(app, purge)


def _changed_paths(targets: Targets, scope: Scope, head: Message) -> Iterator[str]:
    root, own = scope.get("root_path") or "", route_path(scope)
    mount = root.removeprefix(scope.get("app_root_path", root))  # Apps often leave out a proxy's prefix.
    paths = {own}
    for name, value in head["headers"]:
        if name.lower() in _LOCATIONS and (whole := _on_this_host(value, root + own, scope)):
            inner = [path for prefix in (root, mount) if (path := below(prefix, whole)) is not None]
            paths.update(inner[:1])
            if not inner:
                yield whole  # outside this mount, where another middleware may keep it
    for path in paths:
        if target := targets.find(path, scope) or (path != own and targets.find(_twin(path), scope)):
            section = target.section
            if section.is_purged_by(scope["method"]):
                yield from (root + each for each in section.spellings(path))


def _twin(path: str) -> str:
    """Routers redirect between a path with a final slash and one without."""
    return path[:-1] if path.endswith("/") else path + "/"


def _on_this_host(location: bytes, base: str, scope: Scope) -> str | None:
    """Its path. The scheme is not compared, as behind a proxy the app often has the wrong one."""
    try:
        url = urlsplit(urljoin(quote(base), location.decode(errors="replace").strip()))
    except ValueError:
        return None
    hosts = {_plain_host(value.decode("latin-1")) for name, value in scope["headers"] if name in _HOSTS}
    if url.scheme not in ("", "http", "https") or (url.netloc and _plain_host(url.netloc) not in hosts):
        return None
    return unquote(url.path) or "/"


def _plain_host(host: str) -> str:
    return host.lower().removesuffix(":80").removesuffix(":443").removesuffix(".")
