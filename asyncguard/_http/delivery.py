"""Sending a stored response.

Every message is a new dict with a new list of headers: outer middleware edits them in place, and would
otherwise put one client's `Set-Cookie` into a stored response.
"""

from time import time

from starlette.types import Scope, Send

from asyncguard._http.rule import Rule
from asyncguard._http.rules.conditions import excerpt
from asyncguard._http.rules.fields import Header, Headers
from asyncguard._http.rules.stored import Stored
from asyncguard._http.site import Site

START, BODY = "http.response.start", "http.response.body"


class Delivery:
    """How the pages of one rule reach their clients."""

    def __init__(self, rule: Rule, site: Site) -> None:
        self._rule = rule
        self._site = site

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
        status, body = stored.status, b"" if scope["method"] == "HEAD" else stored.body
        headers = [*stored.headers, cache_status]
        if age is not None:
            headers.append((b"age", b"%d" % age if age > 0 else b"0"))
        # With no body, HEAD has no size here, and so no ranges.
        if conditions and (part := excerpt(conditions, status, headers, len(body), time())):
            status, headers, body = part.status, part.headers, body[part.start : part.stop]
        await send({"type": START, "status": status, "headers": headers})
        await send({"type": BODY, "body": body})
