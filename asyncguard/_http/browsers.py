"""`browser_ttl`: what browsers are told of a page that states no lifetime. None of it is stored."""

from starlette.types import Scope

from asyncguard._http.rule import Rule
from asyncguard._http.rules import known
from asyncguard._http.rules.fields import Header, Headers, field, members, without
from asyncguard._http.rules.freshness import states_lifetime
from asyncguard._http.rules.memo import Memo
from asyncguard._http.rules.query import Queries
from asyncguard._http.rules.sharing import NEGOTIATED, ONE_COOKIE
from asyncguard._http.rules.stored import Stored
from asyncguard._http.rules.variants import varying_on
from asyncguard._http.site import Site
from asyncguard._http.state import tenants_in

_IMPERSONAL = (known.HARMLESS, known.ORIGIN, known.SELECTING)
# In the key, and one browser asks for one URL both with and without them.
_ASKED_BOTH_WAYS = frozenset({b"hx-request", b"origin", b"turbo-frame", b"x-requested-with", b"x-up-version"})


class BrowserLifetime:
    def __init__(self, seconds: float, rule: Rule, site: Site) -> None:
        self._max_age = b"max-age=%d" % seconds
        self._site = site
        self._vary = {b"cookie" if name.startswith(ONE_COOKIE) else name for name in rule._vary}
        self._queries = Queries(None, (), site.lists.credential_query, False)
        self._heads = Memo(self._head)
        self._selects = Memo(known.SELECTING.__contains__)

    def headers(self, page: Stored, scope: Scope) -> Headers | None:
        """None if the page states its own lifetime."""
        selecting = [name for name, _ in scope["headers"] if self._selects[name]]
        # A partition or tenant may be a user. Any other is in the key only beside a header of `vary`.
        is_personal = (
            self._site.engine.partition is not None
            or bool(self._queries[scope.get("query_string", b"")].credential)
            or bool(scope.get("state") and tenants_in(scope, self._site.lifespan))
        )
        return self._heads[page.headers, page.vary, tuple(selecting), is_personal]

    def _head(self, terms: tuple[Headers, tuple[bytes, ...], tuple[bytes, ...], bool]) -> Headers | None:
        headers, page_vary, selecting, is_personal = terms
        if states_lifetime(headers):
            return None
        named = self._vary.union(page_vary)
        control = members(field(headers, b"cache-control"))
        if is_personal or not all(map(self._is_impersonal, named)):
            control = [b"private", *(each for each in control if each.lower() != b"public")]
        lifetime: Header = (b"cache-control", b", ".join([*control, self._max_age]))
        # Caches further out must keep apart what our key does.
        vary = sorted(named.union(NEGOTIATED, _ASKED_BOTH_WAYS, selecting))
        return varying_on([*without(headers, (b"cache-control",)), lifetime], vary)

    def _is_impersonal(self, name: bytes) -> bool:
        is_known = any(name in names for names in _IMPERSONAL)
        return is_known and name not in known.Names(self._site.lists.credential_headers)
