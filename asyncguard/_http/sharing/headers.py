"""Sorting a request's headers, cookies and query, and what the app sees of them when it makes a shared page.

A header or cookie is harmless, part of the key, or possibly a credential. The last is the default: a
name that nobody listed keeps its request away from the cache.
"""

import enum
import re
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from asyncguard._http.rules import known
from asyncguard._http.rules.fields import Header, Headers, field, without
from asyncguard._http.rules.known import Names
from asyncguard._http.rules.memo import Memo

NEGOTIATED = frozenset({b"accept", b"accept-language"})
"""In the key under a rule's `ttl`: an app that never asked to be cached has no reason to send `Vary`."""

CONDITIONS = frozenset({b"if-modified-since", b"if-none-match", b"if-range", b"range"})
"""What the cache answers itself, for each client, from a whole response."""

FOR_THE_APP = frozenset({b"content-length", b"if-match", b"if-unmodified-since", b"transfer-encoding"})
"""A request body, and the preconditions that only an origin may evaluate (RFC 9111, section 4.3.2)."""

ONE_COOKIE = b"cookie:"
"""With a cookie's name after it, it stands for that cookie among the headers of a key."""

IMPERSONAL = b":impersonal"
"""Among the headers that a page varies on, it says to make the page without the personal ones."""

# Vercel adds `sig` and `exp`, which differ for each request.
_FORWARDED_NODE = re.compile(
    rb'(?<![^;, ])(?:for|by|sig|exp)=(?:"[\w.:\[\]-]*+"|[\w.:\[\]+/=-]*+)(?![^;, ])', re.IGNORECASE
)
# Some parsers also split at a space or a comma, and would find a session in "_ga=1 session=2".
_COOKIE_NAME = re.compile(rb"(?:^|;)\s*+(=|[^;=]++)|(?<=[,\s])([\w.-]++)(?=\s*+=)")
_SEPARATORS = b";, \t\n\r\f\v"
_USUAL_CODINGS = re.compile(
    rb"(?:(?:br|compress|dc[bz]|deflate|gzip|identity|zstd|\*)(?: ?; ?q=[01](?:\.\d)?)?(?:, ?|\Z)){1,9}", re.I
)
# Ids, with only the labels that AWS, Google and nginx give them. Any other pair may name a user.
_OPAQUE = re.compile(rb"(?:(?:(?:Root|Self|Parent|Sampled|Lineage|o|t)=)?[\w.:/+|~-]++=*+(?:;|\Z))*+")
_DEFAULT_PORTS = {"http": b":80", "https": b":443"}


class Kind(enum.Enum):
    HARMLESS = enum.auto()
    PERSONAL = enum.auto()
    TRACING = enum.auto()
    KEYED = enum.auto()
    CONDITION = enum.auto()
    FOR_THE_APP = enum.auto()
    COOKIES = enum.auto()  # a Cookie header that is not in the key as a whole
    CREDENTIAL = enum.auto()
    UNKNOWN = enum.auto()


HARMLESS, PERSONAL, TRACING, KEYED, CONDITION, _FOR_THE_APP, COOKIES, CREDENTIAL, UNKNOWN = Kind


@dataclass(frozen=True, slots=True)
class Lists:
    """What the user has told the middleware of names, for all its rules."""

    ignore_headers: tuple[str, ...] = ()
    ignore_cookies: tuple[str, ...] = ()
    credential_headers: tuple[str, ...] = ()
    credential_cookies: tuple[str, ...] = ()
    credential_query: tuple[str, ...] = ()
    names_all_credentials: bool = False  # so what is unknown is none

    def is_unfamiliar(self, place: bytes, name: bytes) -> bool:
        """Whether a request was refused only because nothing is known of this header or cookie."""
        if self.names_all_credentials or place == b"query":
            return False
        if place == b"cookie":
            return name not in known.CREDENTIAL_COOKIES
        return name not in known.CREDENTIALS and name not in FOR_THE_APP


class HeaderSorter:
    """Sorts the headers of the requests under one rule. `is_anonymous` is true under a `ttl`."""

    def __init__(
        self,
        lists: Lists = Lists(),
        *,
        vary: Collection[bytes] = (),
        is_anonymous: bool = False,
        anyone: bool = False,
    ) -> None:
        self._vary = vary
        self._is_anonymous = is_anonymous
        self._ignored_headers = Names(lists.ignore_headers)
        self._ignored_cookies = Names(lists.ignore_cookies)
        self._credentials = Names(lists.credential_headers)
        self._credential_cookies = Names(lists.credential_cookies)
        self._kinds, self._cookie_kinds = Memo(self._kind), Memo(self._cookie_kind)
        self._has_keyed_cookies = any(name.startswith(ONE_COOKIE) for name in vary)
        self._refused = (
            () if anyone else (CREDENTIAL,) if lists.names_all_credentials else (CREDENTIAL, UNKNOWN)
        )
        self._shown: tuple[Kind, ...] = (KEYED,)  # to a call that makes a shared page
        self._shown_at_first: tuple[Kind, ...] = self._shown
        if not is_anonymous:
            # The app states its own terms, and for that it must see what they are about.
            self._shown += (HARMLESS,)
            self._shown_at_first = (*self._shown, CREDENTIAL, PERSONAL, UNKNOWN)
            if not anyone:  # which lets in requests that have them
                self._shown += (CREDENTIAL,) if lists.names_all_credentials else (CREDENTIAL, UNKNOWN)

    def sort(self, headers: Headers) -> tuple[list[Header], list[Header]] | bytes:
        """The headers for the key and the conditions, or the name of one that rules out sharing."""
        keyed: list[Header] = []
        conditions: list[Header] = []
        kinds = self._kinds
        for name, value in headers:
            if (kind := kinds[name]) is HARMLESS or kind is PERSONAL:
                continue
            if kind is KEYED:
                keyed.append((name, _without_nodes(value) if name == b"forwarded" else value))
            elif kind is CONDITION:
                conditions.append((name, value))
            elif kind is COOKIES:
                if (refused := self._sort_cookies(value, keyed)) is not None:
                    return refused
            elif kind in self._refused or (
                kind is _FOR_THE_APP and (name, value) != (b"content-length", b"0")
            ):
                return name
        return keyed, conditions

    def for_the_app(
        self, headers: Headers, scheme: str, *, varied: Container[bytes] = (), traces: bool = False
    ) -> list[Header]:
        """The headers of a request that fills the cache. `varied` are those that the page's `Vary` names."""
        shown: list[Header] = []
        kinds = self._shown if IMPERSONAL in varied else self._shown_at_first
        for name, value in _plain_for_a_range(headers):
            kind = self._kinds[name]
            if kind is COOKIES:
                is_whole = name in varied and UNKNOWN in kinds
                shown += [(name, value)] if is_whole else self._only(kinds, value)
            elif name in varied:
                shown += self.selecting([(name, value)])
            elif kind in kinds or (kind is TRACING and traces and (PERSONAL in kinds or is_opaque(value))):
                shown.append((name, self._shown_value(name, value, scheme)))
            elif name == b"accept-encoding" and _USUAL_CODINGS.fullmatch(value):
                # An encoded response always varies on it. Without it, compression inside would stop.
                shown.append((name, value))
        return shown

    def selecting(self, headers: Headers) -> Headers:
        """The headers as `Vary` sees them: without what the app is never shown."""
        headers = _plain_for_a_range(headers)
        if UNKNOWN in self._shown:
            return headers
        kinds, found = self._kinds, []
        for header in headers:
            if (kind := kinds[header[0]]) is COOKIES:
                found += self._only(self._shown, header[1])
            elif kind is not CREDENTIAL or kind in self._shown:
                found.append(header)
        return found

    def has_strangers(self, headers: Headers) -> bool:
        """Whether a header or cookie outside the key may identify a user."""
        kinds = {self._kinds[name] for name, _ in headers}
        for name, value in headers:
            if self._kinds[name] is COOKIES:
                kinds.update(self._cookie_kinds[each] for each in _cookie_names(value))
        return CREDENTIAL in kinds or UNKNOWN in kinds

    def may_be_declared(self, name: bytes) -> bool:
        """Whether a name joins the key when an endpoint declares it. A credential must still be checked."""
        if name.startswith(ONE_COOKIE):
            return self._cookie_kinds[name.removeprefix(ONE_COOKIE)] in (PERSONAL, UNKNOWN)
        return self._kinds[name] in (HARMLESS, PERSONAL, UNKNOWN) and name not in self._ignored_headers

    def _sort_cookies(self, header: bytes, keyed: list[Header]) -> bytes | None:
        kinds, refused = self._cookie_kinds, self._refused
        for name in _cookie_names(header) if refused else ():
            if kinds[name] in refused:
                return ONE_COOKIE + name
        if self._has_keyed_cookies:
            keyed += [(ONE_COOKIE + name, value) for name, value in _cookies(header) if kinds[name] is KEYED]
        return None

    def _shown_value(self, name: bytes, value: bytes, scheme: str) -> bytes:
        return value if name == b"forwarded" and not self._is_anonymous else plain_value(name, value, scheme)

    def _only(self, kinds: Container[Kind], header: bytes) -> list[Header]:
        """A Cookie header with the cookies of these kinds, or none."""
        if self._is_anonymous and not self._has_keyed_cookies:
            return []
        cookies = _cookies(header)
        kept = [cookie for cookie in cookies if self._cookie_kinds[cookie[0]] in kinds]
        if kept == cookies and not self._is_anonymous:
            return [(b"cookie", header)]
        return [(b"cookie", b"; ".join(b"%b=%b" % cookie for cookie in kept))] if kept else []

    def _kind(self, name: bytes) -> Kind:
        # ASGI lets a server keep capitals, and "Host" would miss the key. A colon would pass for a cookie.
        if name in FOR_THE_APP or name != name.lower() or b":" in name:
            return _FOR_THE_APP
        if name in CONDITIONS:
            return CONDITION
        if name in self._vary or name in known.ORIGIN:
            return KEYED
        if name == b"cookie":
            return COOKIES
        # A pattern such as "cf-*" is not meant for the credentials that it happens to cover.
        if name in self._credentials or (
            name in known.CREDENTIALS and name not in self._ignored_headers.exact
        ):
            return CREDENTIAL
        if name in known.TRACING:
            return TRACING
        return HARMLESS if name in self._ignored_headers else self._usual_kind(name)

    def _usual_kind(self, name: bytes) -> Kind:
        if name in known.SELECTING or (self._is_anonymous and name in NEGOTIATED):
            return KEYED
        if name in known.PERSONAL:
            return PERSONAL
        return HARMLESS if name in known.HARMLESS else UNKNOWN

    def _cookie_kind(self, name: bytes) -> Kind:
        if ONE_COOKIE + name in self._vary:
            return KEYED
        if name in self._credential_cookies:
            return CREDENTIAL
        if name in known.CREDENTIAL_COOKIES and name not in self._ignored_cookies.exact:
            return CREDENTIAL
        if name in self._ignored_cookies:
            return HARMLESS
        return PERSONAL if name in known.COOKIES else UNKNOWN


def plain_value(name: bytes, value: bytes, scheme: str) -> bytes:
    """One spelling for the key and for the app (RFC 9110, section 4.2.3)."""
    if name == b"host":
        host, colon, port = value.lower().removesuffix(_DEFAULT_PORTS.get(scheme, b"")).partition(b":")
        return host.removesuffix(b".") + (colon + port if port else b"")
    return _without_nodes(value) if name == b"forwarded" else value


def is_opaque(value: bytes) -> bool:
    """A page would escape other text, and its echo could then not be found."""
    return _OPAQUE.fullmatch(value) is not None


def _plain_for_a_range(headers: Headers) -> Headers:
    """A range is of the plain bytes, so it must not be cut from a page that was compressed further in."""
    return headers if field(headers, b"range") is None else without(headers, (b"accept-encoding",))


def _without_nodes(forwarded: bytes) -> bytes:
    """Like X-Forwarded-For, the addresses in Forwarded would give every client its own entry."""
    return _FORWARDED_NODE.sub(b"", forwarded)


def _cookie_names(header: bytes) -> list[bytes]:
    pairs = header.split(b"; ")
    if len(header) - len(header.translate(None, _SEPARATORS)) == 2 * (len(pairs) - 1):
        # It has no other separator, as with most browsers. The pattern takes three times as long.
        return [pair.partition(b"=")[0] for pair in pairs if pair]
    return [(first or further).rstrip() for first, further in _COOKIE_NAME.findall(header)]


def _cookies(header: bytes) -> list[Header]:
    pairs = (cookie.partition(b"=") for cookie in header.split(b";"))
    return [(name.strip(), value.strip()) for name, _, value in pairs]


class Query(NamedTuple):
    kept: bytes  # for the key, and for the request that fills the cache
    credential: bytes | None  # the name of a parameter that rules out sharing


class Queries(Memo[bytes, Query]):
    """`queries[query_string]` sorts it. `counted` is a rule's `query`, and `ignored` its `ignore_query`."""

    def __init__(
        self, counted: Sequence[str] | None, ignored: Sequence[str], credentials: Sequence[str], anyone: bool
    ) -> None:
        super().__init__(self._sort)
        self._counted = None if counted is None else Names(counted)
        self._ignored = Names(ignored)
        self._credentials = Names(() if anyone else (*known.CREDENTIAL_QUERY.texts, *credentials))

    def _sort(self, query: bytes) -> Query:
        kept, counted = [], self._counted
        for pair in query.split(b"&"):
            name = unquote_to_bytes(pair.partition(b"=")[0].replace(b"+", b" "))
            # A rule that names a credential exactly wants a copy for each value.
            if name.lower() in self._credentials and (counted is None or name not in counted.exact):
                return Query(query, name)
            if name not in self._ignored and (counted is None or name in counted):
                kept.append(pair)
        return Query(b"&".join(kept), None)
