"""Which section a request belongs to, and where the app's routers would take it."""

import logging
import re
import sys
from collections.abc import Callable
from functools import cache, partial
from itertools import filterfalse
from typing import Any

from msgspec import Struct
from starlette.routing import Host, Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from asyncguard._core.context.nesting import enclosing_loads
from asyncguard._http.routing.routes import (
    Leaf,
    Security,
    declared_names,
    first_match,
    is_more_literal,
    may_overlap,
    shape,
    without_names,
)
from asyncguard._http.rule import Page, Rule, page_of
from asyncguard._http.rules.memo import Memo
from asyncguard._http.section import Section
from asyncguard._http.sending.messages import watching
from asyncguard._http.site import Site

logger = logging.getLogger("asyncguard")


class Target(Struct, eq=False):
    """What follows from the path and host of a GET."""

    section: Section
    leaf: Leaf | None
    parameters: dict[str, Any]
    is_page: bool = False
    takes_head: bool = True
    security: Security | None = None

    def show_route(self, scope: Scope, leaf: Leaf) -> None:
        """For tracing and metrics outside. If the app is called after all, its routers write the same."""
        scope["route"], scope["endpoint"] = leaf.route, leaf.endpoint
        scope["path_params"] = (
            scope["path_params"] | self.parameters if "path_params" in scope else self.parameters.copy()
        )
        # FastAPI's spans take their name from a call that its routers make, and not from the scope.
        if "fastapi.telemetry" in scope and (
            selected := getattr(sys.modules["fastapi.routing"], "_route_selected", None)
        ):
            selected(scope=scope, path=leaf.compiled[1].replace("{__rest}", "{path}"))

    def checking(self, app: ASGIApp) -> ASGIApp:
        has_a_doubt = self.is_page or self.section.engine.partition is not None
        return partial(self._call_checked, app) if has_a_doubt else app

    async def _call_checked(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Call the app, and store nothing if it takes another route or partition than was foreseen."""
        tenants = self.section.site.tenants
        before, was_known = tenants.present(), not tenants.are_unknown()

        def check(head: Message) -> None:
            has_switched = was_known and tenants.present() != before
            tenants.is_set_inside |= has_switched
            if has_switched or (self.is_page and self.leaf and scope["endpoint"] != self.leaf.endpoint):
                for load in enclosing_loads():
                    load.dependencies.add_failure()

        await watching(app, check)(scope, receive, send)


class Targets:
    """The pages and rules of one middleware, over its app's routes as they are now.

    `is_left` says whether a route's page is for a middleware further in to serve.
    """

    def __init__(
        self, site: Site, rules: list[Section], leaves: list[Leaf], is_left: Callable[[Leaf], bool]
    ) -> None:
        self._leaves = leaves
        declared = {leaf: page for leaf in leaves if (page := _page_at(leaf, site))}
        self._pages: dict[Leaf, tuple[Section, Security]] = {}
        for leaf in filterfalse(is_left, declared):
            section = Section(declared[leaf].rule(leaf), site).declaring(declared_names(leaf.dependant))
            self._pages[leaf] = section, Security(leaf.dependant)
            declared[leaf].is_served = True
        self._given = rules
        self._rules = rules if rules or declared else [Section(Rule("/{path:path}"), site)]
        self._shapes = {leaf: shape(leaf.path) for leaf in leaves}
        self._exact = _meant_for_one_route(rules, self._shapes)
        sections = [*self._rules, *(section for section, _ in self._pages.values())]
        self.may_cover = re.compile("|".join(each.rule._pattern for each in sections) or "(?!)").match
        self.hosts = list({id(host): host for leaf in leaves for host in leaf.hosts}.values())
        self._router, self._rules_over = cache(self._make_router), cache(self._make_rules_over)
        self._declaring = cache(
            lambda section, leaf: section.declaring(declared_names(leaf and leaf.dependant))
        )
        self._found: Memo[tuple[str, bytes | None], Target | None] = Memo(lambda key: self.resolve(*key))

    def find(self, path: str, scope: Scope) -> Target | None:
        if not self.may_cover(path):
            return None
        host = next((value for name, value in scope["headers"] if name == b"host"), None)
        return self._found[path, host if self.hosts else None]

    def resolve(self, path: str, host: bytes | None = None) -> Target | None:
        if not self._leaves:
            return self._by_rule(path, None, {})
        entered: dict[int, dict[str, Any]] = {}
        for each in self.hosts:
            if (found := _enter(each, host)) is not None:
                entered[id(each)] = found
        hosts = frozenset(entered)
        leaf = self._router("GET", hosts)(path)
        if leaf is None or (parameters := leaf.parameters(path)) is None:
            return self._by_rule(path, None, {})
        if leaf.hosts:
            parameters = {
                name: v for each in leaf.hosts for name, v in entered[id(each)].items()
            } | parameters
        if leaf not in self._pages:
            return self._by_rule(path, leaf, parameters)
        section, security = self._pages[leaf]
        takes_head = self._router("HEAD", hosts)(path) is leaf and not hasattr(leaf.endpoint, "head")
        needed = security if security.schemes else None
        return Target(section, leaf, parameters, True, takes_head, needed)

    def report(self) -> None:
        """Log what will not be cached as its author expects."""
        reachable = [each for leaf, each in self._shapes.items() if leaf.is_route or leaf.is_opaque]
        for rule in (each.rule for each in self._given if self._leaves):
            if not any(may_overlap(shape(rule.path), each) for each in reachable):
                logger.warning(
                    "%r matches no route of the app. Write its path as the route's, with the prefixes of"
                    " routers and mounts that are inside the middleware",
                    rule,
                )
        for leaf, (section, security) in self._pages.items():
            if not security.admits_guests and not section.is_excluded:
                logger.warning(
                    "the page %s is not cached, as a hit would skip its security dependency. Use"
                    " @cache.cached on what it loads or, if guests may see it, a Rule for its path",
                    leaf.path,
                )

    def _by_rule(self, path: str, leaf: Leaf | None, parameters: dict[str, Any]) -> Target | None:
        sections, first = self._rules_over(leaf)
        if (index := first(path)) is None:
            return None
        return Target(self._declaring(sections[index], leaf), leaf, parameters)

    def _make_rules_over(self, leaf: Leaf | None) -> tuple[list[Section], Callable[[str], int | None]]:
        """The rules that may take the paths of a route: not those of which it is a literal sibling."""
        sections = [
            each
            for each in self._rules
            if not (leaf and each in self._exact and is_more_literal(self._shapes[leaf], self._exact[each]))
        ]
        return sections, first_match(each.rule._pattern for each in sections)

    def _make_router(self, method: str, hosts: frozenset[int]) -> Callable[[str], Leaf | None]:
        leaves = [each for each in self._leaves if each.takes(method) and hosts >= set(map(id, each.hosts))]
        first = first_match(without_names(each.compiled[0]) for each in leaves)
        return lambda path: None if (index := first(path)) is None else leaves[index]


def _page_at(leaf: Leaf, site: Site) -> Page | None:
    page = page_of(leaf.endpoint)
    return page if page and page.engine is site.engine and leaf.takes("GET") else None


def _meant_for_one_route(rules: list[Section], shapes: dict[Leaf, list[str]]) -> dict[Section, list[str]]:
    """With their shapes. /{lang}/about is not one, if the only routes are /en/about and /de/about."""
    routes = [each for leaf, each in shapes.items() if leaf.is_route and leaf.takes("GET")]
    return {
        each: form
        for each in rules
        if (form := shape(each.rule.path)) in routes and "{*}" not in "".join(form) and not each.is_excluded
    }


def _enter(route: Host, host: bytes | None) -> dict[str, Any] | None:
    """The parameters that a `Host` route takes from this header, if it matches."""
    try:
        match, child = route.matches({"type": "http", "headers": [] if host is None else [(b"host", host)]})
    except ValueError:
        return None
    return child["path_params"] if match is Match.FULL else None
