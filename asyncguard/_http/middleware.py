"""`CacheMiddleware`: match a rule, decide whether the request may share, and answer from memory."""

import logging
from collections.abc import Awaitable, Iterable
from functools import cache as once
from functools import partial

from starlette.types import ASGIApp, Receive, Scope, Send

from asyncguard._core.engine import Engine, HasEngine
from asyncguard._core.nesting import FRAME
from asyncguard._http.identity import unkeyed_credential
from asyncguard._http.lists import checked_lists
from asyncguard._http.nesting import FILLING
from asyncguard._http.overload import forward
from asyncguard._http.owner import owner_of
from asyncguard._http.rule import Rule
from asyncguard._http.rules.cache_status import HIT, cache_status
from asyncguard._http.rules.fields import Header, Headers, printable_name
from asyncguard._http.rules.stored import Stored, Unshared
from asyncguard._http.section import Section, Sections, route_path
from asyncguard._http.site import Site
from asyncguard._http.verified import verified
from asyncguard._http.visit import Visit
from asyncguard._options import switch
from asyncguard._verify.check import is_chosen

logger = logging.getLogger("asyncguard")

_SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "PROPFIND", "QUERY", "TRACE"})
_MOST_REPORTED_NAMES = 100
_PLACES = (b"cookie:", b"query:")
_UNFAMILIAR = (
    "requests with the %s %r are not cached, as it may be a credential. If it changes no response, add it to"
    " ignore_%ss; if it does, add it to the rule's vary. Or list your credentials in credentials="
)
_METHOD = cache_status("fwd=method")


class CacheMiddleware:
    """A shared HTTP cache (RFC 9111) around any ASGI app.

    Args:
        cache: The `Cache` that keeps the pages.
        rules: The paths to take; the first that matches applies. With none it takes every path, and
            stores what the app gives a lifetime.
        ignore_headers: Request headers, or patterns such as `"x-app-*"`, that carry no identity and do
            not change a response. A request with any other unfamiliar header passes the cache by.
        ignore_cookies: The same for cookies.
        credentials: All that identifies a user here, such as `["cookie:sessionid", "x-token", "query:sig"]`.
            These and the well-known ones pass the cache by. Other unfamiliar headers and cookies then
            share, and the app does not see them.
        compress: Keep a gzip copy of each page for the clients that accept it. It is also done where
            Starlette's `GZipMiddleware` stands outside.

    A hit runs nothing inside it, so checks of address, rate or token expiry belong outside.
    """

    def __init__(
        self,
        app: ASGIApp,
        cache: HasEngine,
        rules: Iterable[Rule] | None = None,
        *,
        ignore_headers: Iterable[str] = (),
        ignore_cookies: Iterable[str] = (),
        credentials: Iterable[str] | None = None,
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
        self._site = Site(cache._engine, lists, once(partial(owner_of, app)), switch("compress", compress))
        self._sections = Sections([Section(rule, self._site) for rule in rules])
        self._refusals: dict[bytes, Header] = {}

    def __repr__(self) -> str:
        return f"<asyncguard.CacheMiddleware around {self.app!r}>"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A hit is a few microseconds, so here even a call that would do nothing is worth a test.
        if scope["type"] != "http":
            return await self._pass_on(scope, receive, send)
        section = self._sections[route_path(scope) if scope.get("root_path") else scope["path"]]
        if section is None:
            return await self.app(scope, receive, send)
        method = scope["method"]
        app = section.inside(scope, self.app) if FILLING in scope else self.app
        if section.is_excluded:
            status = cache_status("fwd=bypass", "rule")
        elif method != "GET" and method != "HEAD":
            # With a copy of the scope, which routing edits.
            invalidate = None if method in _SAFE_METHODS else partial(section.invalidate, dict(scope))
            return await forward(app, section, scope, receive, send, _METHOD, invalidate)
        elif not self._engine.is_in_use():
            status = cache_status("fwd=bypass", "disabled")
        elif isinstance(screened := section.screen.sort(scope["headers"]), bytes):
            status = self._refusals.get(screened) or self._refuse(screened)
        elif name := section.queries[scope.get("query_string", b"")].credential:
            status = self._refuse(b"query:" + name)
        elif not section.anyone and (credential := unkeyed_credential(scope, screened[0])):
            status = cache_status("fwd=bypass", credential)
        else:
            return await self._share(app, section, scope, receive, send, screened)
        await forward(app, section, scope, receive, send, status)

    def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] == "lifespan":
            self._site.on_lifespan(scope.get("state", {}))
        return self.app(scope, receive, send)

    def _share(
        self,
        app: ASGIApp,
        section: Section,
        scope: Scope,
        receive: Receive,
        send: Send,
        screened: tuple[Headers, Headers],
        may_verify: bool = True,
    ) -> Awaitable[None]:
        """Answer a request that may share a response: from memory if it can, and otherwise by a `Visit`."""
        engine, (keyed, conditions) = self._engine, screened
        if engine.partitions_or_verifies and may_verify and is_chosen(engine, section.policy):
            answer = partial(self._share, app, section, scope, receive, send, screened, may_verify=False)
            return verified(app, section, scope, keyed, answer)
        key = section.key(scope, keyed)
        variant = section.variant_key(key, scope) if key in section.hints.occupants else key
        make = (
            None
            if FILLING in scope or FRAME.get() is not None
            else engine.memory.hit(variant, section.policy)
            or engine.memory.hit_aside(variant, section.policy, section.terms)
        )
        page = make and make()
        if type(page) is Stored and page.is_reusable and section.suits(page, scope):
            section.policy.counters.memory_hits.add()
            age = engine.clock.now() - page.born
            return section.delivery.send(scope, send, page, HIT, age, conditions)
        if type(page) is Unshared:
            status = cache_status("fwd=uri-miss", page.reason)
            return forward(app, section, scope, receive, send, status)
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
    return found or [Rule("/{path:path}")]
