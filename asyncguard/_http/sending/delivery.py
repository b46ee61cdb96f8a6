"""Sending a stored response.

Every message is a new dict with a new list of headers: outer middleware edits them in place, and would
otherwise put one client's `Set-Cookie` into a stored response.
"""

from dataclasses import dataclass
from time import time

from starlette.types import Scope, Send

from asyncguard._http.rule import Rule
from asyncguard._http.rules import known
from asyncguard._http.rules.conditions import excerpt
from asyncguard._http.rules.fields import Header, Headers, directives, field, members, without
from asyncguard._http.rules.freshness import states_lifetime
from asyncguard._http.rules.memo import Memo
from asyncguard._http.rules.stored import Stored, tag_header
from asyncguard._http.rules.variants import varying_on
from asyncguard._http.sending.gzip import (
    PREFERS_GZIP,
    Compression,
    OuterGzip,
    copies_beside,
    find_outer_gzip,
    gzip_headers,
    with_weak_etag,
    would_compress,
    would_show_itself,
)
from asyncguard._http.sending.messages import BODY, FILLING, START
from asyncguard._http.sharing.carriers import Carriers
from asyncguard._http.sharing.headers import NEGOTIATED, ONE_COOKIE, Queries
from asyncguard._http.site import Site

_IMPERSONAL = (known.HARMLESS, known.ORIGIN, known.SELECTING)
# In the key, and one browser asks for one URL both with and without them.
_ASKED_BOTH_WAYS = frozenset({b"hx-request", b"origin", b"turbo-frame", b"x-requested-with", b"x-up-version"})


class BrowserLifetime:
    """`browser_ttl`: what browsers are told of a page that states no lifetime. None of it is stored."""

    def __init__(self, seconds: float, site: Site, vary: frozenset[bytes], carriers: Carriers) -> None:
        self._max_age = b"max-age=%d" % seconds
        self._site = site
        self._vary = {b"cookie" if name.startswith(ONE_COOKIE) else name for name in vary}
        self._carriers = carriers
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
            or bool(self._carriers.sort(scope).values)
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


@dataclass(slots=True)
class _Reply:
    """A page on its way to one client."""

    headers: Headers
    body: bytes
    age: float | None
    conditions: Headers
    is_left_to_gzip: bool = False


class Delivery:
    """How the pages of one rule reach their clients."""

    def __init__(self, rule: Rule, site: Site, vary: frozenset[bytes], carriers: Carriers) -> None:
        self._site = site
        seconds = rule._browser_ttl
        self._browsers = None if seconds is None else BrowserLifetime(seconds, site, vary, carriers)
        self._compression = Compression() if site.compress else None
        self._outer: OuterGzip | None = None
        self._has_looked_outside = False
        self._is_plain = False  # known to send pages as they are stored
        self._negotiated = Memo(self._negotiated_head)

    async def send(
        self,
        scope: Scope,
        send: Send,
        stored: Stored,
        cache_status: Header,
        age: float | None,
        conditions: Headers,
    ) -> None:
        """`age` is None for a response that the app has just made."""
        if self._is_plain:
            reply, headers, body = None, [*stored.headers, cache_status], stored.body
        else:
            reply = _Reply(stored.headers, stored.body, age, conditions)
            await self._adapt(reply, scope, send, stored)
            headers, body = [*reply.headers, cache_status], reply.body
            age, conditions = reply.age, reply.conditions
        status, body = stored.status, b"" if scope["method"] == "HEAD" else body
        if age is not None:
            headers.append((b"age", b"%d" % age if age > 0 else b"0"))
        if stored.tags and _is_from_a_cache(scope):
            headers += tag_header(stored.tags)
        # With no body, HEAD has no size here, and so no ranges.
        if conditions and (part := excerpt(conditions, status, headers, len(body), time(), stored.born)):
            status, headers, body = part.status, part.headers, body[part.start : part.stop]
        if reply is not None and not reply.is_left_to_gzip:
            self.keep_plain(scope, send, headers, len(body))
        await send({"type": START, "status": status, "headers": headers})
        await send({"type": BODY, "body": body})

    def keep_plain(self, scope: Scope, send: Send, headers: list[Header], size: int) -> None:
        """Keep an outer GZip from changing the bytes that an ETag or a range describes.

        A `Content-Encoding` is the one thing that stops every version of it.
        """
        self._look_outside(scope, send)
        if self._outer is None or size < self._outer.compression.minimum_size or FILLING in scope:
            return
        if self._outer.compression.covers(headers) and would_compress(scope):
            headers.append((b"content-encoding", b"identity"))

    def _look_outside(self, scope: Scope, send: Send) -> None:
        # A CacheMiddleware further out, which is filling, deals with what stands outside itself.
        if self._has_looked_outside or FILLING in scope or not would_show_itself(scope):
            return
        if outer := find_outer_gzip(scope, send, self._site):
            self._outer, self._compression = outer, outer.compression
            self._negotiated.clear()
        self._has_looked_outside = True
        self._is_plain = self._compression is None and self._browsers is None

    async def _adapt(self, reply: _Reply, scope: Scope, send: Send, page: Stored) -> None:
        self._look_outside(scope, send)
        # An outer CacheMiddleware would take the lifetime for its own.
        if self._browsers and FILLING not in scope and (lasting := self._browsers.headers(page, scope)):
            reply.headers, reply.age = lasting, None  # A browser would take the age off its lifetime.
        if self._compression is None or len(page.body) < max(self._compression.minimum_size, 1):
            return
        if (negotiated := self._negotiated[tuple(reply.headers)]) is None:
            return
        reply.headers = negotiated
        if PREFERS_GZIP[field(scope["headers"], b"accept-encoding") or b""]:
            await self._compress(reply, page)

    def _negotiated_head(self, headers: Headers) -> Headers | None:
        """None for a page that is never compressed."""
        may_transform = b"no-transform" not in directives(field(headers, b"cache-control"))
        if self._compression and self._compression.covers(headers) and may_transform:
            return varying_on(headers, [b"accept-encoding"])
        return None

    async def _compress(self, reply: _Reply, page: Stored) -> None:
        if page.status == 200 and field(reply.conditions, b"range") is not None:
            # Most clients accept gzip unasked, and could not unpack a part of it. So a range is of the
            # plain bytes, unless its If-Range names the gzip copy. A date names neither.
            resumed = field(reply.conditions, b"if-range")
            if resumed is None or resumed == field(reply.headers, b"etag"):
                return
            if not resumed.startswith(b'"'):
                reply.conditions = without(reply.conditions, (b"range",))
        if self._site.compress or (self._outer and self._outer.is_direct):
            memory = self._site.engine.memory
            reply.body, checksum = await copies_beside(memory).get(page, memory)
            reply.headers = gzip_headers(reply.headers, len(reply.body), checksum)
        else:
            reply.headers, reply.is_left_to_gzip = with_weak_etag(reply.headers), True


def _is_from_a_cache(scope: Scope) -> bool:
    """A CDN purges by `Cache-Tag`, which is of no use to a browser."""
    for name, _ in scope["headers"]:
        if name == b"cdn-loop" or name == b"via":
            return True
    return FILLING in scope
