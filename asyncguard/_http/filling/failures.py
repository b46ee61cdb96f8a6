"""The pages that keep failing in this process, so that the app is asked once a second and not once a client.

Nothing of a failed response is kept but its status. And since a failure may be the request's own doing, it
is passed on only to a request that has no reason to fare better.
"""

from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

from starlette.types import Scope

from asyncguard._http.rules import known

_PAUSE = 1.0
_IN_A_ROW = 3  # One or two may be a blip, which the next client need not suffer for.
_FORGOTTEN_AFTER = 60.0
_MOST_PAGES = 2048
_MOST_KINDS = 64


class Asker(NamedTuple):
    """Hashes of a request: its method and the names of its headers, and all that it says."""

    kind: int
    whole: int

    @classmethod
    def of(cls, scope: Scope) -> "Asker":
        headers = tuple((name, value) for name, value in scope["headers"] if name not in known.TRACING)
        address = (scope.get("client") or ("",))[0]
        kind = hash((scope["method"], frozenset(name for name, _ in headers)))
        return cls(kind, hash((kind, headers, address, scope.get("query_string"))))


EVERYONE = Asker(0, 0)
"""For a failure that has nothing to do with the request."""

RELOAD = Asker(1, 1)
"""For a call with no client, which cannot tell whether a client's own request would have worked."""


@dataclass(slots=True)
class _Failing:
    status: int = 0
    at: float = 0
    count: int = 0
    kinds: set[int] = field(default_factory=set)
    wholes: set[int] = field(default_factory=set)

    def covers(self, asker: Asker) -> bool:
        """One client with a request that breaks the app must not close the page to all that look like it."""
        if EVERYONE.kind in self.kinds:
            return True
        return asker.kind in self.kinds and (asker.whole in self.wholes or len(self.wholes) >= _IN_A_ROW)


class Failures(dict[str, _Failing]):
    """By the key of the page."""

    def note(self, key: str, status: int, asker: Asker, took: float) -> None:
        now, page = monotonic(), self.get(key)
        if page is None or now - took > page.at + _FORGOTTEN_AFTER:
            if len(self) >= _MOST_PAGES:
                self.clear()
            page = self[key] = _Failing()
        if asker != EVERYONE:
            page.kinds.discard(EVERYONE.kind)
        page.status, page.at = status, now
        page.count += 1 if took < _PAUSE else _IN_A_ROW  # Its waiters should not sit through two more.
        if len(page.kinds) < _MOST_KINDS:
            page.kinds.add(asker.kind)
        if len(page.wholes) < _IN_A_ROW:
            page.wholes.add(asker.whole)

    def forget(self, key: str) -> None:
        self.pop(key, None)

    def is_paused(self, key: str) -> bool:
        page = self.get(key)
        return page is not None and page.count >= _IN_A_ROW and monotonic() < page.at + _PAUSE

    def status_for(self, key: str, scope: Scope) -> int | None:
        """What this request gets without a call of the app."""
        page = self.get(key)
        return page.status if page and self.is_paused(key) and page.covers(Asker.of(scope)) else None
