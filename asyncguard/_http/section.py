"""A rule bound to a cache: the keys, tags and members of its requests."""

import re
from contextlib import suppress
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, NamedTuple

from starlette.types import ASGIApp, Scope

from asyncguard._core.policy import Policy
from asyncguard._core.store import Member
from asyncguard._core.variants import Terms
from asyncguard._http.delivery import Delivery
from asyncguard._http.hints import Hints
from asyncguard._http.identity import user_id
from asyncguard._http.nesting import FILLING, Filling
from asyncguard._http.rule import Rule
from asyncguard._http.rules.fields import Headers
from asyncguard._http.rules.memo import Memo
from asyncguard._http.rules.query import Queries
from asyncguard._http.rules.sharing import Screen, plain_value
from asyncguard._http.rules.stored import Stored, trim_page
from asyncguard._http.rules.variants import digest
from asyncguard._http.site import Site


def _key(parts: tuple[Any, ...]) -> str:
    terms, scheme, root, path, *rest, keyed = parts
    keyed = [(name, plain_value(name, value, scheme or "http")) for name, value in keyed]
    # The order of headers counts only among those of one name.
    return "http:" + digest(
        [terms, scheme, root, path.encode(errors="surrogatepass"), *rest, sorted(keyed, key=itemgetter(0))]
    )


_KEYS = Memo(_key)


def route_path(scope: Scope) -> str:
    """The path below the root, as Starlette's routes see it. Only some servers put the root into `path`."""
    path: str = scope["path"]
    prefix = scope.get("root_path")
    if prefix and path.startswith(prefix) and path[len(prefix) : len(prefix) + 1] in ("", "/"):
        return path[len(prefix) :]
    return path


class Place(NamedTuple):
    """What follows from a request's path alone."""

    tags: tuple[str, ...]
    member: Member | None


class Section:
    """The part of a site that one rule covers."""

    def __init__(self, rule: Rule, site: Site) -> None:
        engine, lists = site.engine, site.lists
        self.filter = None if rule._bloom is None else rule._bloom._filter
        if self.filter is not None and self.filter.engine is not engine:
            raise ValueError(
                f"the filter of {rule!r} belongs to another cache: make it with this one's bloom()"
            )
        self._rule = rule
        self.site = site
        self.engine = engine
        self.policy = engine.register(
            Policy.of(
                rule.path,
                rule._options,
                has_late_tags=True,
                audit=self.filter,
                trim=partial(trim_page, rule._defaults),
            )
        )
        self.defaults = rule._defaults
        self.is_excluded = self.defaults.ttl == 0
        self.anyone = rule._anyone
        self.caps_loads = rule._caps_loads
        self.not_found = rule._not_found
        self.delivery = Delivery(rule, site)
        self.hints = Hints()
        self._places = Memo(self._place)
        self.store_if = rule._store_if
        self.is_anonymous = self.defaults.ttl is not None  # see anonymous.py
        self.screen = Screen(lists, vary=rule._vary, is_anonymous=self.is_anonymous, anyone=rule._anyone)
        self.queries = Queries(rule._query, rule._ignore_query, lists.credential_query, rule._anyone)
        # A deploy that narrows who may share must not serve what was stored under the wider terms.
        # With the pattern among them, one app's catch-all rule cannot read the pages of another's rules.
        names = sorted(rule._vary), sorted(lists.ignore_headers), sorted(lists.ignore_cookies)
        self._sharing = digest([rule._format, self.is_anonymous, rule._anyone, *names])

    @cached_property
    def terms(self) -> Terms:
        """The app is its pages' variant. It may get its routes after it is wrapped, so this waits."""
        return self.policy.terms.of_variant(self.site.owner())

    def key(self, scope: Scope, keyed: Headers) -> str:
        query = scope.get("query_string")
        key = _KEYS[
            self._sharing,
            scope.get("scheme"),
            scope.get("root_path"),
            # Both: `path` merges "/a%2Fb" with "/a/b", and middleware that rewrites it leaves `raw_path`.
            scope["path"],
            scope.get("raw_path"),
            self.queries[query].kept if query else b"",
            user_id(scope) if "user" in scope and not self.anyone else "",
            tuple(keyed),
        ]
        return key if self.engine.partition is None else self.engine.prefix() + key

    def query(self, scope: Scope) -> bytes:
        return self.queries[scope.get("query_string", b"")].kept

    def is_for(self, page: Stored, scope: Scope) -> bool:
        """Whether it is the variant for this request."""
        return not page.vary or page.is_for(self.screen.selecting(scope["headers"]))

    def suits(self, page: Stored, scope: Scope) -> bool:
        if not page.vary and page.status < 300:
            return True
        return self.is_for(page, scope) and not self.loses_parameters(page.status, scope)

    def variant_key(self, key: str, scope: Scope) -> str:
        if key not in self.hints.occupants:
            return key
        return self.hints.variant_key(key, self.screen.selecting(scope["headers"]))

    def loses_parameters(self, status: int, scope: Scope) -> bool:
        """Whether this is a redirect that was made without a part of the request's query string."""
        return 300 <= status < 400 and self.query(scope) != scope.get("query_string", b"")

    def place(self, scope: Scope) -> Place | None:
        """None if a converter refuses its text, as `int` does with thousands of digits."""
        root = scope.get("root_path", "")
        return self._places[self.engine.prefix(), root, scope.get("app_root_path", root), route_path(scope)]

    def inside(self, scope: Scope, app: ASGIApp) -> ASGIApp:
        """The app to call while an outer middleware is filling."""
        outer: Filling = scope[FILLING]
        if (parameters := self._parameters(route_path(scope))) is not None:
            outer.tags.update(self._named_tags(parameters))
        return outer.watching(app)

    async def invalidate(self, scope: Scope) -> None:
        root, path = scope.get("root_path", ""), route_path(scope)
        spellings = self._spellings(path, self._parameters(path))
        await self.engine.tiers.change(self.engine.path_changes(root + each for each in spellings))

    def _place(self, where: tuple[str, str, str, str]) -> Place | None:
        _partition, root, app_root, path = where  # The engine puts the partition into each tag itself.
        if (parameters := self._parameters(path)) is None:
            return None
        # `invalidate_path` finds a page by its whole path, its path in the app, or that in its mount.
        prefixes = {root, root.removeprefix(app_root), ""}
        paths = sorted({prefix + each for each in self._spellings(path, parameters) for prefix in prefixes})
        named = self.engine.tags(self._named_tags(parameters))
        return Place((*self.policy.tags, *map(self.engine.path_tag, paths), *named), self._member(parameters))

    def _parameters(self, path: str) -> dict[str, Any] | None:
        found, converters = self._rule._regex.match(path), self._rule._converters
        assert found is not None
        try:
            return {name: converter.convert(found[name]) for name, converter in converters.items()}
        except ValueError:
            return None

    def _named_tags(self, parameters: dict[str, Any]) -> list[str]:
        return list(dict.fromkeys(template.render(parameters) for template in self._rule._tags))

    def _member(self, parameters: dict[str, Any]) -> Member | None:
        if self.filter is None or self._rule._member is None:
            return None
        return self.filter.member(self._rule._member.value(parameters))

    def _spellings(self, path: str, parameters: dict[str, Any] | None) -> set[str]:
        """The path as it came and as the app would write it: /products/007 must go with /products/7."""
        paths, converters = {path}, self._rule._converters
        if parameters:
            with suppress(AssertionError, NotImplementedError, ValueError):
                texts = {name: converters[name].to_string(value) for name, value in parameters.items()}
                paths.add(self._rule._format.format_map(texts))
        return paths


class Sections(Memo[str, Section | None]):
    """`sections[path]` is the first that covers the path."""

    def __init__(self, sections: list[Section]) -> None:
        by_group = {f"rule{index}": section for index, section in enumerate(sections)}
        # One expression for all, so that a path with no rule costs one match however many there are.
        match = re.compile(
            "|".join(f"(?P<{name}>{each._rule._pattern})" for name, each in by_group.items())
        ).match
        super().__init__(lambda path: by_group[found.lastgroup or ""] if (found := match(path)) else None)
