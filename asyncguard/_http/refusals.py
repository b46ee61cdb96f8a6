"""Saying which header, cookie or query parameter has kept a request from the cache."""

import logging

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


class Refusals(dict[bytes, Header]):
    """The `Cache-Status` for a header's name, or for "cookie:" or "query:" and a name there.

    An unfamiliar name is logged the first time.
    """

    def __init__(self, lists: Lists) -> None:
        self._lists = lists

    def __missing__(self, refused: bytes) -> Header:
        place, _, raw = refused.partition(b":") if refused.startswith(_PLACES) else (b"header", b"", refused)
        name = printable_name(raw)
        status = cache_status(
            "fwd=bypass", "header cookie" if place == b"cookie" else f"{place.decode()} {name}"
        )
        # Clients choose the names, so they must not be able to fill the log or the memory.
        if len(self) < _MOST_REPORTED_NAMES and len(raw) == len(name):
            self[refused] = status
            if self._lists.is_unfamiliar(place, raw):
                logger.warning(_UNFAMILIAR, place.decode(), name, place.decode())
        return status
