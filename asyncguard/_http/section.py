"""A rule bound to a cache: the keys, tags and members of its requests, and which request is behind a key."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes
from weakref import WeakSet

from msgspec import Struct
from starlette.types import ASGIApp, Scope

from asyncguard._core.engine import Engine
from asyncguard._core.policy import Policy
from asyncguard._core.store import Member
from asyncguard._core.tags import path_tag, user_tag
from asyncguard._core.variants import Terms
from asyncguard._fleet import add_topic
from asyncguard._http.filling.hints import Hints
from asyncguard._http.routing.routes import route_path
from asyncguard._http.rule import Rule
from asyncguard._http.rules import known
from asyncguard._http.rules.fields import Header, field
from asyncguard._http.rules.known import Names
from asyncguard._http.rules.memo import Memo
from asyncguard._http.rules.stored import Stored, trim_page
from asyncguard._http.rules.variants import SELECTORS, digest
from asyncguard._http.sending.delivery import Delivery
from asyncguard._http.sending.messages import FILLING, Filling, watching
from asyncguard._http.sharing.carriers import Carriers, text_of
from asyncguard._http.sharing.headers import HeaderSorter, Queries, plain_value
from asyncguard._http.site import Site

_SECTIONS: "WeakSet[Section]" = WeakSet()
PAGES = "pages"

_HIDDEN = b"<hidden>"
# Any other header may identify a client, so its value stays in the process.
_TOLD = Names(
    (
        "accept",
        "accept-encoding",
        "accept-language",
        "origin",
        "x-forwarded-host",
        "x-forwarded-proto",
        *known.SELECTING.texts,
    )
)


class PathInfo(NamedTuple):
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
        self.hints = Hints()
        self._places = Memo(self._place)
        self.is_anonymous = self.defaults.ttl is not None  # see anonymous.py
        self.queries = Queries(rule._query, rule._ignore_query, lists.credential_query, rule._anyone)
        self.carriers = Carriers(
            site.common, site.tenants, rule._carried, anyone=self.anyone, is_anonymous=self.is_anonymous
        )
        self._by_declared = {frozenset[bytes](): self}
        self._vary_on(rule._vary)

    def _vary_on(self, vary: frozenset[bytes]) -> None:
        rule, site, lists = self.rule, self.site, self.site.lists
        self.sorter = HeaderSorter(lists, vary=vary, is_anonymous=self.is_anonymous, anyone=self.anyone)
        self.delivery = Delivery(rule, site, vary, self.carriers)
        self.keys = Memo(self._key)
        # A deploy that narrows who may share must not serve what was stored under the wider terms.
        # With the pattern among them, one app's catch-all rule cannot read the pages of another's rules.
        names = sorted(vary), sorted(lists.ignore_headers), sorted(lists.ignore_cookies)
        carried = sorted(map(text_of, rule._carried)), sorted(map(text_of, site.common.shared))
        self._sharing = digest(
            [rule._format, self.is_anonymous, self.anyone, *names, *(carried if any(carried) else ())]
        )
        _SECTIONS.add(self)
        add_topic(PAGES, _recall)

    def declaring(self, names: Iterable[bytes]) -> "Section":
        """For a route that declares these headers and cookies. The limits and counters stay the rule's."""
        declared = frozenset(filter(self.sorter.may_be_declared, names))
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
        return not page.vary or page.is_for(self.sorter.selecting(scope["headers"]))

    def suits(self, page: Stored, scope: Scope) -> bool:
        return self.is_for(page, scope) and not self.loses_parameters(page.status, scope)

    def variant_key(self, key: str, scope: Scope) -> str:
        if key not in self.hints.occupants:
            return key
        return self.hints.variant_key(key, self.sorter.selecting(scope["headers"]))

    def loses_parameters(self, status: int, scope: Scope) -> bool:
        """Whether this is a redirect that was made without a part of the request's query string."""
        return 300 <= status < 400 and self.query(scope) != scope.get("query_string", b"")

    def place(self, scope: Scope) -> PathInfo | None:
        """None if a converter refuses its text, as `int` does with thousands of digits."""
        root = scope.get("root_path", "")
        where = root, scope.get("app_root_path", root), route_path(scope), self._of_hosts(scope)
        return self._places["" if self.engine.partition is None else self.site.tenants.of_tags(), where]

    def inside(self, scope: Scope, app: ASGIApp) -> ASGIApp:
        """The app to call while an outer middleware is filling."""
        outer: Filling = scope[FILLING]
        if (parameters := self._parameters(route_path(scope))) is not None:
            outer.tags.update(self._named_tags(dict(self._of_hosts(scope)) | parameters))
        return watching(app, outer.note_tags)

    def is_purged_by(self, method: str) -> bool:
        methods = self.rule._invalidate_on
        return not self.is_excluded and (methods is None or method.upper() in methods)

    def _of_hosts(self, scope: Scope) -> tuple[tuple[str, Any], ...]:
        names = self.rule._of_hosts
        return tuple([(name, scope["path_params"][name]) for name in names]) if names else ()

    def _place(self, key: tuple[str, tuple[str, str, str, tuple[tuple[str, Any], ...]]]) -> PathInfo | None:
        partition, (root, app_root, path, of_hosts) = key
        if (parameters := self._parameters(path)) is None:
            return None
        # `invalidate_path` finds a page by its whole path, its path in the app, or that in its mount.
        prefixes = {root, root.removeprefix(app_root), ""}
        paths = sorted({prefix + each for each in self.spellings(path) for prefix in prefixes})
        parameters = dict(of_hosts) | parameters
        tags = [path_tag(partition, each) for each in paths]
        tags += [user_tag(partition, name) for name in self._named_tags(parameters)]
        template = self.rule._member
        member = self.filter.member(template.value(parameters)) if self.filter and template else None
        return PathInfo((*self.policy.tags, *tags), member)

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

    def spellings(self, path: str) -> set[str]:
        """The path as it came and as the app would write it: /products/007 must go with /products/7."""
        paths, converters = {path}, self.rule._converters
        if parameters := self._parameters(path):
            with suppress(AssertionError, AttributeError, NotImplementedError, TypeError, ValueError):
                texts = {name: converters[name].to_string(value) for name, value in parameters.items()}
                paths.add(self.rule._format.format_map(texts))
        return paths


class Asked(Struct):
    """What is behind a page's key or, with `headers` alone, behind a selector."""

    headers: list[str]
    rule: str = ""
    scheme: str = ""
    host: str = ""
    path: str = ""
    query: str = ""
    is_personal: bool = False  # its key holds a user or a tenant


def _recall(engine: Engine, digests: Sequence[str]) -> dict[str, Asked]:
    """For the command. Redis has only digests, but the memos still know the recent requests behind them."""
    wanted = set(digests)
    found = {
        selector: Asked(_told(request))
        for (_, *request), selector in SELECTORS.copy().items()
        if selector in wanted
    }
    for section in list(_SECTIONS):
        if section.site.engine is engine:
            found |= {
                key: _asked(section, parts) for parts, key in section.keys.copy().items() if key in wanted
            }
    return found


def _asked(section: Section, parts: tuple[Any, ...]) -> Asked:
    """`parts` are those of `decide`."""
    query, _, path, _, scheme, who, _, keyed = parts
    credentials = Names((*known.CREDENTIAL_QUERY.texts, *section.site.lists.credential_query))
    pairs = []
    for pair in section.queries[query].kept.split(b"&") if query else ():
        name = pair.partition(b"=")[0]
        is_secret = unquote_to_bytes(name.replace(b"+", b" ")).lower() in credentials
        pairs.append(name + b"=" + _HIDDEN if is_secret else pair)
    return Asked(
        _told(header for header in keyed if header[0] != b"host"),
        section.policy.name,
        scheme or "http",
        (field(keyed, b"host") or b"").decode("latin-1").lower(),
        path.encode(errors="replace").decode(),
        b"&".join(pairs).decode("latin-1"),
        bool(who),
    )


def _told(headers: Iterable[Header]) -> list[str]:
    return [
        (name + b": " + (value if name in _TOLD else _HIDDEN)).decode("latin-1") for name, value in headers
    ]
