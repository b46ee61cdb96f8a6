"""Saying what has kept a request from the cache: in its `Cache-Status`, the statistics and the log."""

import json
import logging
from functools import lru_cache
from typing import NamedTuple, final

from asyncguard._bounded import Once
from asyncguard._http.rules.fields import Header, cache_status, printable_name
from asyncguard._http.sharing.headers import Lists

logger = logging.getLogger("asyncguard")

_MOST_REPORTED_NAMES = 100
_PLACES = (b"cookie:", b"query:")
_UNFAMILIAR = (
    "requests with the %s %r are not cached, as it may be a credential. If it changes no response, add it to"
    " ignore_%ss; if it does, add it to the rule's vary. Or list your credentials in credentials="
)
_VARY_OR_SHARE = (
    "%s. If pages depend on it, add vary=[%s] to their rule. If it describes no visitor, or no page depends"
    " on it, add shared=[%s] to CacheMiddleware"
)
_ADDRESS = (
    "a page of %s is not shared, as the app uses the client's address. If no page depends on it, as with a"
    ' log line, add shared=["client"] to CacheMiddleware. A check of the address belongs in outer middleware'
)
NONCE = (
    "a page of %s is not shared, as its Content-Security-Policy has a nonce, which must differ for each"
    " response. To cache it, allow its scripts by their hashes, as in script-src 'sha256-...'"
)
OWN_TOKEN = (
    "a page of %s is not shared, as it shows a text that it has put into request.state, which may be a token"
    " for one visitor. If it is the same for everyone, write CacheMiddleware(shared=[%s])"
)
PARTITION = (
    "requests with a credential or an unknown name are not cached, as the cache's partition is not yet set"
    " when they arrive. Set it in outer middleware. If it is a constant, use Cache(namespace=...) instead"
)


@final
class Refusal(NamedTuple):
    status: Header
    reason: str  # in the statistics
    name: str | None = None  # of the header, cookie or query parameter, which a client chooses


OTHER_METHOD = Refusal(cache_status("fwd=method"), "method")


@lru_cache
def because(detail: str, reason: str | None = None) -> Refusal:
    return Refusal(cache_status("fwd=bypass", detail), reason or detail)


@lru_cache
def because_of_the_response(detail: str) -> Refusal:
    """For a page that has lately proved unshareable."""
    return Refusal(cache_status("fwd=uri-miss", detail), f"response:{detail}")


class Refusals(dict[bytes, Refusal]):
    """For a header's name, or for "cookie:" or "query:" and a name there.

    An unfamiliar name is logged the first time.
    """

    def __init__(self, lists: Lists) -> None:
        self._lists = lists
        self._once = Once()

    def of_variable(self, name: str) -> Refusal:
        self._advise(f"requests are not cached while the context variable {name!r} is set", f"context:{name}")
        label = printable_name(name.encode(errors="replace"))
        return Refusal(cache_status("fwd=bypass", f"context {label}"), "context", label)

    def report_use(self, rule: str, name: str) -> None:
        """A page has used a withheld value."""
        place, _, entry = name.partition(":")
        if place != "client":
            self._advise(f"a page of {rule} is not shared, as it reads {entry!r} in request.{place}", name)
        else:
            self.report(_ADDRESS, rule)

    def report(self, message: str, *args: str) -> None:
        if self._once.is_new((message, args)):
            logger.warning(message, *args)

    def _advise(self, problem: str, name: str) -> None:
        if self._once.is_new(name):
            logger.warning(_VARY_OR_SHARE, problem, json.dumps(name), json.dumps(name))

    def __missing__(self, refused: bytes) -> Refusal:
        place, _, raw = refused.partition(b":") if refused.startswith(_PLACES) else (b"header", b"", refused)
        name = printable_name(raw)
        status = cache_status(
            "fwd=bypass", "header cookie" if place == b"cookie" else f"{place.decode()} {name}"
        )
        refusal = Refusal(status, place.decode(), name)
        # Clients choose the names, so they must not be able to fill the log or the memory.
        if len(self) < _MOST_REPORTED_NAMES and len(raw) == len(name):
            self[refused] = refusal
            if self._lists.is_unfamiliar(place, raw):
                logger.warning(_UNFAMILIAR, place.decode(), name, place.decode())
        return refusal
