"""`CacheMiddleware`: match a rule, decide whether the request may share, and answer from memory."""

import logging
from collections.abc import Awaitable, Iterable, Iterator
from functools import cache as once
from functools import partial
from inspect import isfunction
from typing import Any, Protocol
from weakref import WeakSet

from starlette.applications import Starlette
from starlette.types import ASGIApp, Receive, Scope, Send

from asyncguard._core.engine import Engine, HasEngine
from asyncguard._core.nesting import FRAME
from asyncguard._http.identity import unkeyed_credential
from asyncguard._http.lists import checked_lists
from asyncguard._http.nesting import FILLING
from asyncguard._http.overload import forward
from asyncguard._http.owner import owner_of
from asyncguard._http.pages import Page, page_of
from asyncguard._http.purge import purging
from asyncguard._http.routes import Leaf, has_router, leaves_of, route_path
from asyncguard._http.rule import SAFE_METHODS, Rule
from asyncguard._http.rules.cache_status import HIT, cache_status
from asyncguard._http.rules.codings import with_plain_etags
from asyncguard._http.rules.fields import Header, Headers, printable_name
from asyncguard._http.rules.memo import Memo
from asyncguard._http.rules.stored import Stored, Unshared
from asyncguard._http.section import Section
from asyncguard._http.shortcut import answer_at_once
from asyncguard._http.site import Site
from asyncguard._http.startup import Broken, checking, failing_late
from asyncguard._http.targets import Target, Targets
from asyncguard._http.verified import verified
from asyncguard._http.visit import Visit
from asyncguard._options import LoadOptions, switch
from asyncguard._verify.check import is_chosen

logger = logging.getLogger("asyncguard")

_MOST_REPORTED_NAMES = 100
_PLACES = (b"cookie:", b"query:")
_UNFAMILIAR = (
    "requests with the %s %r are not cached, as it may be a credential. If it changes no response, add it to"
    " ignore_%ss; if it does, add it to the rule's vary. Or list your credentials in credentials="
)
_METHOD = cache_status("fwd=method")
_EXCLUDED = cache_status("fwd=bypass", "rule")


class Declaring(HasEngine, Protocol):
    """A `Cache`, with what its decorators have been put on."""

    @property
    def _pages(self) -> Iterable[Page]: ...

    @property
    def _loaders(self) -> WeakSet[Any]: ...


class CacheMiddleware:
    """A shared HTTP cache (RFC 9111) around any ASGI app.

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
        version: The `version` of each rule and page that has none of its own.
        compress: Keep a gzip copy of each page for the clients that accept it. It is also done where
            Starlette's `GZipMiddleware` stands outside.

    A hit runs nothing inside it, so checks of address, rate or token expiry belong outside.
    """

    def _break(self, error: Exception) -> None:
        self.app: ASGIApp = Broken(error)
        self._sections: Memo[str, Target | bool | None] = Memo(lambda path: None)

    @failing_late(_break)
    def __init__(
        self,
        app: ASGIApp,
        cache: Declaring,
        rules: Iterable[Rule] | None = None,
        *,
        ignore_headers: Iterable[str] = (),
        ignore_cookies: Iterable[str] = (),
        credentials: Iterable[str] | None = None,
        version: str | int | None = None,
        compress: bool = False,
    ) -> None:
        if not isinstance(getattr(cache, "_engine", None), Engine):
            raise TypeError(
                f'cache must be a Cache, such as Cache("redis://localhost"), not a {type(cache).__name__}'
            )
        lists = checked_lists(ignore_headers, ignore_cookies, credentials)
        rules = _reachable(rules)
        self.app = app
        self._engine = cache._engine
        self._cache = cache
        self._site = Site(
            cache._engine,
            lists,
            once(partial(owner_of, app)),
            switch("compress", compress),
            LoadOptions(ttl=0, version=version).version,
        )
        self._rules = [Section(rule, self._site) for rule in rules]
        self._refusals: dict[bytes, Header] = {}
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
            if type(target) is Target and target.is_plain and FILLING not in scope:
                engine, answer = self._engine, None
                if engine.options.enabled and not engine.partitions_or_verifies and FRAME.get() is None:
                    answer = answer_at_once(engine, target, scope, send)
                return await (answer or self._read(self.app, target, scope, receive, send))
        await self._sort(target, scope, receive, send)

    def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] == "lifespan" and type(self.app) is not Broken:
            self._site.on_lifespan(scope.get("state", {}))
            try:
                self._scan()  # before `Cache.lifespan` asks which pages are served
            except (TypeError, ValueError) as error:
                return Broken(error)(scope, receive, send)
            if has_router(self.app):
                send = checking(partial(self._on_start, scope.get("app", self.app)), send)
        return self.app(scope, receive, send)

    def _on_start(self, whole_app: object) -> None:
        self._start()
        check_app(whole_app, self._cache)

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
        """Any request but a plain GET."""
        app, method, targets = self.app, scope["method"], getattr(self, "_targets", None)
        if targets is None:
            return app(scope, receive, send)  # which is `Broken`
        target = targets.find(route_path(scope), scope) if isinstance(found, bool) else found
        if method not in SAFE_METHODS:
            scope["headers"] = with_plain_etags(scope["headers"])
            send = purging(self._site, targets, scope, send)
        if target is None or (method == "HEAD" and not target.takes_head):
            return app(scope, receive, send)
        if method in ("GET", "HEAD"):
            return self._read_with_care(target, scope, receive, send)
        if target.is_page:  # The route that takes this method has not asked for the page's limits.
            return app(scope, receive, send)
        section = target.section
        app = section.inside(scope, app) if FILLING in scope else app
        return forward(app, section, scope, receive, send, _EXCLUDED if section.is_excluded else _METHOD)

    def _read_with_care(self, target: Target, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        app, section = self.app, target.section
        if FILLING in scope:
            if target.leaf is not None:
                target.show_route(scope, target.leaf)
            app = section.inside(scope, app)
        if section.is_excluded:
            return forward(app, section, scope, receive, send, _EXCLUDED)
        if target.security is not None and target.security.must_check(scope):
            return forward(app, section, scope, receive, send, cache_status("fwd=bypass", "security"))
        return self._read(app, target, scope, receive, send)

    def _read(
        self, app: ASGIApp, target: Target, scope: Scope, receive: Receive, send: Send
    ) -> Awaitable[None]:
        section, engine = target.section, self._engine
        if (leaf := target.leaf) is not None:
            target.show_route(scope, leaf)
        if not engine.is_in_use():
            status = cache_status("fwd=bypass", "disabled")
        elif isinstance(screened := section.screen.sort(scope["headers"]), bytes):
            status = self._refusals.get(screened) or self._refuse(screened)
        elif (query := scope.get("query_string")) and (name := section.queries[query].credential):
            status = self._refuse(b"query:" + name)
        elif not section.anyone and (credential := unkeyed_credential(scope, screened[0])):
            status = cache_status("fwd=bypass", credential)
        elif not engine.partitions_or_verifies:
            return self._share(app, target, scope, receive, send, screened)
        elif self._may_name_a_tenant(section, scope, screened[0]):
            status = cache_status("fwd=bypass", "partition")
        else:
            answer = partial(self._share, app, target, scope, receive, send, screened)
            is_verified = is_chosen(engine, target.policy)
            return verified(app, section, scope, screened[0], answer) if is_verified else answer()
        return forward(app, section, scope, receive, send, status)

    def _may_name_a_tenant(self, section: Section, scope: Scope, keyed: Headers) -> bool:
        """`anyone` and `credentials` widen sharing within a partition, so only where that is known."""
        if not (section.anyone or self._site.lists.names_all_credentials):
            return False
        return self._site.tenants.are_unknown() and (
            section.screen.has_strangers(scope["headers"]) or bool(unkeyed_credential(scope, ()))
        )

    def _share(
        self,
        app: ASGIApp,
        target: Target,
        scope: Scope,
        receive: Receive,
        send: Send,
        screened: tuple[Headers, Headers],
    ) -> Awaitable[None]:
        """Answer a request that may share a response: from memory if it can, and otherwise by a `Visit`."""
        engine, section, policy, (keyed, conditions) = self._engine, target.section, target.policy, screened
        key = section.key(scope, keyed)
        variant = section.variant_key(key, scope) if key in section.hints.occupants else key
        make = (
            None
            if FILLING in scope or FRAME.get() is not None
            else engine.memory.hit(variant, policy) or engine.memory.hit_aside(variant, policy, section.terms)
        )
        page = make and make()
        if type(page) is Stored and page.is_reusable and section.suits(page, scope):
            policy.counters.memory_hits.add()
            age = engine.clock.now() - page.born
            return section.delivery.send(scope, send, page, HIT, age, conditions)
        if type(page) is Unshared:
            status = cache_status("fwd=uri-miss", page.reason)
            return forward(app, section, scope, receive, send, status)
        if target.is_page or engine.partition is not None:
            app = partial(target.call_checked, app)
        return Visit(app, section, scope, receive, send, keyed, conditions, key).serve()

    def _refuse(self, refused: bytes) -> Header:
        """`refused` is a header's name, or "cookie:" or "query:" and a name there."""
        place, _, raw = refused.partition(b":") if refused.startswith(_PLACES) else (b"header", b"", refused)
        name = printable_name(raw)
        status = cache_status(
            "fwd=bypass", "header cookie" if place == b"cookie" else f"{place.decode()} {name}"
        )
        # Clients choose the names, so they must not be able to fill the log or the memory.
        if len(self._refusals) < _MOST_REPORTED_NAMES and len(raw) == len(name):
            self._refusals[refused] = status
            if self._site.lists.is_unfamiliar(place, raw):
                logger.warning(_UNFAMILIAR, place.decode(), name, place.decode())
        return status


def check_app(app: object, cache: Declaring) -> None:
    """At start-up: raise the errors of mounted apps, which get no lifespan, and log misplaced decorators."""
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


def _reachable(rules: Iterable[Rule] | None) -> list[Rule]:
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
