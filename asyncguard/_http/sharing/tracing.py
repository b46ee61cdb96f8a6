"""Keeping one request's tracing headers, which the app is shown, out of the page that it makes."""

import re
from collections.abc import Iterable, Mapping
from uuid import UUID

from asyncguard._http.rules import known
from asyncguard._http.rules.fields import Header, Headers

_SHORTEST_VALUE = 6  # below that it is a flag, such as `x-b3-sampled: 1`, and any page may contain it
_ID = re.compile(rb"[0-9A-Za-z]{8,}")
# Ids, with only the labels that AWS, Google and nginx give them. Any other pair may name a user.
_OPAQUE = re.compile(rb"(?:(?:(?:Root|Self|Parent|Sampled|Lineage|o|t)=)?[\w.:/+|~-]++=*+(?:;|\Z))*+")
_RANDOM_ID = re.compile(rb"[0-9A-Fa-f-]{16,}")
_MOST_ECHOES = 48
_IDS_IN_STATE = ("correlation_id", "request_id", "trace_id")


class Echoes:
    """The texts by which a response would betray the request: each whole value, and each id in one."""

    def __init__(self, request: Headers, ids: Iterable[bytes] = ()) -> None:
        values = [value for name, value in request if name in known.TRACING and len(value) >= _SHORTEST_VALUE]
        values += ids
        self._texts = {
            *values,
            *(each for value in values for each in _ID.findall(value) if not each.isalpha()),
        }

    def __bool__(self) -> bool:
        return bool(self._texts)

    def are_in(self, content: bytes) -> bool:
        """A client chooses how many there are, so too many count as found."""
        return len(self._texts) > _MOST_ECHOES or any(text in content for text in self._texts)


def ids_in_state(state: Mapping[str, object]) -> dict[str, bytes]:
    """The ids that outer middleware has left in `request.state`, for the app's log."""
    found = {name: state.get(name) for name in _IDS_IN_STATE}
    texts = {
        name: str(value).encode(errors="replace")
        for name, value in found.items()
        if isinstance(value, str | UUID)
    }
    return {name: text for name, text in texts.items() if is_opaque(text) and len(text) >= _SHORTEST_VALUE}


def ids_in_variables(values: Iterable[object]) -> list[bytes]:
    """The ids among what tracing and logging keep in the context. A path there may well be in its page."""
    texts = (str(value).encode(errors="replace") for value in values if isinstance(value, str | UUID))
    return list(filter(_RANDOM_ID.fullmatch, texts))


def is_opaque(value: bytes) -> bool:
    """A page would escape other text, and its echo could then not be found."""
    return _OPAQUE.fullmatch(value) is not None


def split_off_tracing(response: Headers) -> tuple[list[Header], list[Header]]:
    """The headers of the page, and those that name one request, such as an `X-Request-ID`."""
    own = [header for header in response if header[0] in known.TRACING]
    return [header for header in response if header not in own], own
