"""A rule bound to a cache: the keys, tags and members of its requests."""

from collections.abc import Iterable
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, NamedTuple

from starlette.types import ASGIApp, Scope

from asyncguard._core.policy import Policy
from asyncguard._core.store import Member
from asyncguard._core.tags import path_tag, user_tag
from asyncguard._core.variants import Terms
from asyncguard._http.filling.hints import Hints
from asyncguard._http.recent import answer_for
from asyncguard._http.routing.routes import route_path
from asyncguard._http.rule import Rule
from asyncguard._http.rules.memo import Memo
from asyncguard._http.rules.stored import Stored, trim_page
from asyncguard._http.rules.variants import digest
from asyncguard._http.sending.delivery import Delivery
from asyncguard._http.sending.messages import FILLING, Filling
from asyncguard._http.sharing.carriers import Carriers, text_of
from asyncguard._http.sharing.headers import Screen, plain_value
from asyncguard._http.sharing.query import Queries
from asyncguard._http.site import Site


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
        self.rule = rule
        self.site = site
        self.engine = engine
        options = rule._options
        self.policy = engine.register(
            Policy.of(
                rule.path,
                replace(options, version=site.version) if options.version is None else options,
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
        self.hints = Hints()
        self._places = Memo(self._place)
        self.store_if = rule._store_if
        self.is_anonymous = self.defaults.ttl is not None  # see anonymous.py
        self.queries = Queries(rule._query, rule._ignore_query, lists.credential_query, rule._anyone)
        self.carriers = Carriers(
            site.common, site.tenants, rule._carried, anyone=self.anyone, is_anonymous=self.is_anonymous
        )
        self._by_declared = {frozenset[bytes](): self}
        self._vary_on(rule._vary)

    def _vary_on(self, vary: frozenset[bytes]) -> None:
        rule, site, lists = self.rule, self.site, self.site.lists
        self.screen = Screen(lists, vary=vary, is_anonymous=self.is_anonymous, anyone=self.anyone)
        self.delivery = Delivery(rule, site, vary, self.carriers)
        self.keys = Memo(self._key)
        # A deploy that narrows who may share must not serve what was stored under the wider terms.
        # With the pattern among them, one app's catch-all rule cannot read the pages of another's rules.
        names = sorted(vary), sorted(lists.ignore_headers), sorted(lists.ignore_cookies)
        carried = sorted(map(text_of, rule._carried)), sorted(map(text_of, site.common.shared))
        self._sharing = digest(
            [rule._format, self.is_anonymous, self.anyone, *names, *(carried if any(carried) else ())]
        )
        answer_for(self)

    def declaring(self, names: Iterable[bytes]) -> "Section":
        """For a route that declares these headers and cookies. The limits and counters stay the rule's."""
        declared = frozenset(filter(self.screen.may_be_declared, names))
        if declared not in self._by_declared:
            section = self._by_declared[declared] = copy(self)
            section._vary_on(self.rule._vary | declared)
        return self._by_declared[declared]

    @cached_property
    def terms(self) -> Terms:
        """The app is its pages' variant. It may get its routes after it is wrapped, so this waits."""
        return self.policy.terms.of_variant(self.site.owner())

    def _key(self, asked: tuple[Any, ...]) -> str:
        query, raw_path, path, root, scheme, who, names, keyed = asked
        path, query = path.encode(errors="surrogatepass"), self.queries[query].kept if query else b""
        headers = [(name, plain_value(name, value, scheme or "http")) for name, value in keyed]
        headers.sort(key=itemgetter(0))  # The order of headers counts only among those of one name.
        return "http:" + digest([self._sharing, scheme, root, path, raw_path, query, who, headers, *names])

    def query(self, scope: Scope) -> bytes:
        return self.queries[scope.get("query_string", b"")].kept

    def is_for(self, page: Stored, scope: Scope) -> bool:
        """Whether it is the variant for this request."""
        return not page.vary or page.is_for(self.screen.selecting(scope["headers"]))

    def suits(self, page: Stored, scope: Scope) -> bool:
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
        where = root, scope.get("app_root_path", root), route_path(scope), self._of_hosts(scope)
        return self._places["" if self.engine.partition is None else self.site.tenants.of_tags(), where]

    def inside(self, scope: Scope, app: ASGIApp) -> ASGIApp:
        """The app to call while an outer middleware is filling."""
        outer: Filling = scope[FILLING]
        if (parameters := self._parameters(route_path(scope))) is not None:
            outer.tags.update(self._named_tags(dict(self._of_hosts(scope)) | parameters))
        return outer.watching(app)

    def is_purged_by(self, method: str) -> bool:
        methods = self.rule._invalidate_on
        return not self.is_excluded and (methods is None or method.upper() in methods)

    def spellings(self, path: str) -> set[str]:
        return self._spellings(path, self._parameters(path))

    def _of_hosts(self, scope: Scope) -> tuple[tuple[str, Any], ...]:
        names = self.rule._of_hosts
        return tuple([(name, scope["path_params"][name]) for name in names]) if names else ()

    def _place(self, key: tuple[str, tuple[str, str, str, tuple[tuple[str, Any], ...]]]) -> Place | None:
        partition, (root, app_root, path, of_hosts) = key
        if (parameters := self._parameters(path)) is None:
            return None
        # `invalidate_path` finds a page by its whole path, its path in the app, or that in its mount.
        prefixes = {root, root.removeprefix(app_root), ""}
        paths = sorted({prefix + each for each in self._spellings(path, parameters) for prefix in prefixes})
        parameters = dict(of_hosts) | parameters
        tags = [path_tag(partition, each) for each in paths]
        tags += [user_tag(partition, name) for name in self._named_tags(parameters)]
        return Place((*self.policy.tags, *tags), self._member(parameters))

    def _parameters(self, path: str) -> dict[str, Any] | None:
        if (found := self.rule._regex.match(path)) is None:
            return None
        converters = self.rule._converters
        try:
            return self.rule._types.read(
                {name: each.convert(found[name]) for name, each in converters.items()}
            )
        except ValueError:
            return None

    def _named_tags(self, parameters: dict[str, Any]) -> list[str]:
        return list(dict.fromkeys(template.render(parameters) for template in self.rule._tags))

    def _member(self, parameters: dict[str, Any]) -> Member | None:
        if self.filter is None or self.rule._member is None:
            return None
        return self.filter.member(self.rule._member.value(parameters))

    def _spellings(self, path: str, parameters: dict[str, Any] | None) -> set[str]:
        """The path as it came and as the app would write it: /products/007 must go with /products/7."""
        paths, converters = {path}, self.rule._converters
        if parameters:
            with suppress(AssertionError, AttributeError, NotImplementedError, TypeError, ValueError):
                texts = {name: converters[name].to_string(value) for name, value in parameters.items()}
                paths.add(self.rule._format.format_map(texts))
        return paths
