"""What the cache keeps for a URL: a response, or a note that says why there is none.

The stored form is a MessagePack array that starts with the format's name. Releases share it, so a
change of fields needs a new name, which makes the other release's entries misses.
"""

from collections.abc import Iterable
from functools import cached_property
from hashlib import sha256
from typing import Annotated, TypeAlias

from msgspec import Meta, MsgspecError, Struct, msgpack

from asyncguard._codec import Undecodable
from asyncguard._core.entry import Entry
from asyncguard._core.lifetimes import Lifetime, trimmed
from asyncguard._http.rules.fields import Header, Headers, end_to_end, field, without
from asyncguard._http.rules.freshness import FOUND, Defaults, Freshness, assess, states_lifetime
from asyncguard._http.rules.variants import selector, varies_on

# Requests pass an `Unshared` note without queueing. Once it is stale, one looks whether it still holds.
_NOTE = Lifetime(1, stale_while_revalidate=60, renew_early=False)
_CONFIRMED_NOTE = _NOTE._replace(fresh=5)
_KEPT_FOR_REVALIDATION = 300
_NOT_KEPT = frozenset({b"age", b"cache-tag", b"date"})  # `born` and `tags` stand for them
_FIXED_BY_THE_BODY = frozenset({b"content-encoding", b"content-length", b"content-range", b"etag"})

_Time = Annotated[float, Meta(ge=-1e12, le=1e12)]


class Unshared(Struct, tag="unshared1", array_like=True, frozen=True):
    """The last response could not be shared, so nobody should wait for the next."""

    reason: Annotated[str, Meta(pattern=r"\A[a-z-]{1,32}\Z")]

    def lifetime(self, former: object) -> Lifetime:
        """Each check costs a lock and a store, so a note that has been confirmed lasts longer."""
        return _CONFIRMED_NOTE if former == self else _NOTE


class Stored(Struct, tag="response1", array_like=True, frozen=True, dict=True):
    status: Annotated[int, Meta(ge=200, le=599)]
    headers: tuple[Header, ...]
    body: bytes
    born: _Time  # when its age was zero
    vary: tuple[bytes, ...]
    selector: str  # of the request that it was made for
    tags: tuple[str, ...]  # from Cache-Tag, which a 304 need not repeat
    validators: tuple[Header, ...]  # the conditions that ask the app whether it has changed
    is_reusable: bool  # if not, it was never fresh, and each request asks the app
    spare_until: _Time  # until then, even one that is not reusable may stand in for an error

    @classmethod
    def of(
        cls, status: int, headers: Headers, body: bytes, request: Headers, freshness: Freshness, now: float
    ) -> "Stored":
        kept = without(end_to_end(headers), _NOT_KEPT)
        if status != 204 and field(kept, b"content-length") is None:
            kept.append((b"content-length", b"%d" % len(body)))
        if field(kept, b"etag") is None:
            kept.append((b"etag", _etag_of(body)))
        vary = varies_on(headers) or ()
        return cls(
            status,
            tuple(kept),
            body,
            now - freshness.age,
            vary,
            selector(vary, request),
            cache_tags(headers),
            validators(status, headers),
            freshness.is_reusable,
            now + freshness.stale_if_error if freshness.stale_if_error else 0.0,
        )

    @cached_property
    def digest(self) -> bytes:
        """Names the body. An ETag of ours does so already; the app's may be the same for other pages."""
        etag = field(self.headers, b"etag")
        is_ours = self.status == 200 and field(self.validators, b"if-none-match") is None
        return etag if etag and is_ours else _etag_of(self.body)

    @cached_property
    def is_plain(self) -> bool:
        """Whether it answers any request with its key. A redirect may lack an ignored parameter."""
        return self.is_reusable and not self.vary and self.status < 300

    def is_for(self, request: Headers) -> bool:
        return selector(self.vary, request) == self.selector

    def lifetime(self, freshness: Freshness) -> Lifetime:
        keep = _KEPT_FOR_REVALIDATION if self.validators else 0
        if not self.is_reusable:
            # To the core it is a note: requests that each have to ask the app must not queue.
            return _NOTE._replace(keep=max(keep, freshness.stale_if_error))
        return Lifetime(freshness.fresh, freshness.stale_while_revalidate, freshness.stale_if_error, keep)

    def is_confirmed_by(self, not_modified: Headers) -> bool:
        """A 304 that names another ETag is about another body (RFC 9111, section 4.3.4)."""
        ours, theirs = field(self.validators, b"if-none-match"), field(not_modified, b"etag")
        return not ours or not theirs or ours.removeprefix(b"W/") == theirs.removeprefix(b"W/")

    def updated_by(self, not_modified: Headers) -> list[Header]:
        """Its headers after a 304 (RFC 9111, section 3.2)."""
        new = without(end_to_end(not_modified), _FIXED_BY_THE_BODY)
        # The former Date would make it as old as before.
        replaced = {b"date", *(name for name, _ in new)}
        if field(self.validators, b"if-none-match") is None:
            replaced.add(b"etag")  # It is ours, and must not pass for the app's.
        tags = [] if b"cache-tag" in replaced else [(b"cache-tag", tag.encode()) for tag in self.tags]
        return without(self.headers, replaced) + new + tags


Page: TypeAlias = Stored | Unshared


def trim_page(defaults: Defaults, entry: Entry, page: object) -> Entry:
    """Hold a page to today's rule, as an earlier release may have had longer lifetimes."""
    if not isinstance(page, Stored):
        return entry
    given = (defaults.ttl if page.status in FOUND else defaults.null_ttl) or 0
    usual = Lifetime(given, defaults.stale_while_revalidate, defaults.stale_if_error)
    if trimmed(entry, usual) is entry or states_lifetime(page.headers):
        return entry
    freshness = assess(page.status, page.headers, defaults, entry.stored_at)  # It may state its own windows.
    return trimmed(entry, Lifetime(0) if isinstance(freshness, str) else page.lifetime(freshness))


def validators(status: int, headers: Headers) -> tuple[Header, ...]:
    if status != 200:
        return ()
    pairs = ((b"if-none-match", b"etag"), (b"if-modified-since", b"last-modified"))
    return tuple((condition, value) for condition, name in pairs if (value := field(headers, name)))


def cache_tags(headers: Headers) -> tuple[str, ...]:
    """Tags have no quoting: every comma separates two."""
    tags = map(bytes.strip, (field(headers, b"cache-tag") or b"").split(b","))
    return tuple(_text(tag) for tag in tags if tag)


def tag_header(tags: Iterable[str]) -> list[Header]:
    """An inner rule's tags come from the path, so they may hold what a header must not."""
    value = ",".join(tag for tag in tags if tag.isprintable()).strip()
    return [(b"cache-tag", value.encode())] if value else []


def _etag_of(body: bytes) -> bytes:
    return b'"%b"' % sha256(body).hexdigest()[:32].encode()


def _text(value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1")  # as Starlette writes headers


class PageCodec:
    def __init__(self) -> None:
        self._decoder: msgpack.Decoder[Page] = msgpack.Decoder(Page)

    def encode(self, value: Page, key: str) -> bytes:
        return msgpack.encode(value)

    def decode(self, payload: bytes, key: str) -> Page:
        try:
            return self._decoder.decode(payload)
        except (MsgspecError, UnicodeDecodeError, RecursionError) as error:
            raise Undecodable from error
