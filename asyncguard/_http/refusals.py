"""Saying what has kept a request from the cache: in its `Cache-Status`, the statistics and the log."""

import logging
from functools import lru_cache
from typing import NamedTuple

from asyncguard._http.rules.cache_status import cache_status
from asyncguard._http.rules.fields import Header, printable_name
from asyncguard._http.rules.sharing import Lists

logger = logging.getLogger("asyncguard")

_MOST_REPORTED_NAMES = 100
_PLACES = (b"cookie:", b"query:")
_UNFAMILIAR = (
    "requests with the %s %r are not cached, as it may be a credential. If it changes no response, add it to"
    " ignore_%ss; if it does, add it to the rule's vary. Or list your credentials in credentials="
)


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
