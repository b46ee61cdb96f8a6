"""Keeping one request's tracing headers, which the app is shown, out of the page that it makes."""

import re

from asyncguard._http.rules import known
from asyncguard._http.rules.fields import Header, Headers

_SHORTEST_VALUE = 6  # below that it is a flag, such as `x-b3-sampled: 1`, and any page may contain it
_ID = re.compile(rb"[0-9A-Za-z]{8,}")
_MOST_MARKS = 32


class Marks:
    """The texts by which a response would betray the request: each whole value, and each id in one."""

    def __init__(self, request: Headers) -> None:
        values = [value for name, value in request if name in known.TRACING and len(value) >= _SHORTEST_VALUE]
        self._texts = {
            *values,
            *(each for value in values for each in _ID.findall(value) if not each.isalpha()),
        }

    def __bool__(self) -> bool:
        return bool(self._texts)

    def are_in(self, content: bytes) -> bool:
        """A client chooses how many there are, so too many count as found."""
        return len(self._texts) > _MOST_MARKS or any(text in content for text in self._texts)


def split_off_tracing(response: Headers) -> tuple[list[Header], list[Header]]:
    """The headers of the page, and those that name one request, such as an `X-Request-ID`."""
    own = [header for header in response if header[0] in known.TRACING]
    return [header for header in response if header not in own], own
