"""What this process has learned about a rule's pages. Hints save time; none decides who gets a response."""

from dataclasses import dataclass, field
from itertools import accumulate
from time import monotonic
from typing import NamedTuple

from starlette.types import Scope

from asyncguard._bounded import BoundedDict, Once
from asyncguard._http.rules import known
from asyncguard._http.rules.fields import Headers
from asyncguard._http.rules.stored import Stored
from asyncguard._http.rules.variants import selector

_MOST_HINTS = 2048
_WAIT_FOR_A_NEW_PAGE = 1.0
_UNTRACED_AFTER_AN_ECHO = 60.0
_PAUSE = 1.0
_IN_A_ROW = 3  # One or two may be a blip, which the next client need not suffer for.
_FORGOTTEN_AFTER = 60.0
_MOST_KINDS = 64


class Fingerprint(NamedTuple):
    """Hashes of a request: its method and the names of its headers, and all that it says."""

    kind: int
    whole: int

    @classmethod
    def of(cls, scope: Scope) -> "Fingerprint":
        headers = tuple((name, value) for name, value in scope["headers"] if name not in known.TRACING)
        address = (scope.get("client") or ("",))[0]
        kind = hash((scope["method"], frozenset(name for name, _ in headers)))
        return cls(kind, hash((kind, headers, address, scope.get("query_string"))))


EVERYONE = Fingerprint(0, 0)
"""For a failure that has nothing to do with the request."""

RELOAD = Fingerprint(1, 1)
"""For a call with no client, which cannot tell whether a client's own request would have worked."""


@dataclass(slots=True)
class _Failing:
    status: int = 0
    at: float = 0
    count: int = 0
    kinds: set[int] = field(default_factory=set)
    wholes: set[int] = field(default_factory=set)

    def covers(self, request: Fingerprint) -> bool:
        """One client with a request that breaks the app must not close the page to all that look like it."""
        if EVERYONE.kind in self.kinds:
            return True
        return request.kind in self.kinds and (request.whole in self.wholes or len(self.wholes) >= _IN_A_ROW)


class Failures(BoundedDict[str, _Failing]):
    """By key, the pages that keep failing, so that the app is asked once a second and not once a client.

    Only the status is kept. A failure may be the request's own doing, so it is passed on only to a request
    that has no reason to fare better.
    """

    def note(self, key: str, status: int, request: Fingerprint, took: float) -> None:
        now, page = monotonic(), self.get(key)
        if page is None or now - took > page.at + _FORGOTTEN_AFTER:
            page = self.put(key, _Failing())
        if request != EVERYONE:
            page.kinds.discard(EVERYONE.kind)
        page.status, page.at = status, now
        page.count += 1 if took < _PAUSE else _IN_A_ROW  # Its waiters should not sit through two more.
        if len(page.kinds) < _MOST_KINDS:
            page.kinds.add(request.kind)
        if len(page.wholes) < _IN_A_ROW:
            page.wholes.add(request.whole)

    def is_paused(self, key: str) -> bool:
        page = self.get(key)
        return page is not None and page.count >= _IN_A_ROW and monotonic() < page.at + _PAUSE

    def status_for(self, key: str, scope: Scope) -> int | None:
        """What this request gets without a call of the app."""
        page = self.get(key)
        return page.status if page and self.is_paused(key) and page.covers(Fingerprint.of(scope)) else None


class Hints:
    def __init__(self) -> None:
        self.occupants = BoundedDict[str, tuple[tuple[bytes, ...], str]](_MOST_HINTS)
        self.failures = Failures(_MOST_HINTS)
        self.warnings = Once()
        self._traces_from = 0.0
        self._shared_keys = BoundedDict[str, None](_MOST_HINTS)
        self._unshared_paths = BoundedDict[int, None](_MOST_HINTS)  # hashed, since a path can be long

    def variant_key(self, key: str, request: Headers) -> str:
        """A page's first variant lives under the page's key, and each other under one derived from it."""
        while (occupant := self.occupants.get(key)) is not None:
            names, theirs = occupant
            if (ours := selector(names, request)) == theirs:
                break
            key = f"{key}:{ours}"
        return key

    def varied(self, page_key: str, key: str) -> set[bytes]:
        """The headers that have led from a page's key to that of a variant."""
        steps = accumulate(key.removeprefix(page_key).split(":")[1:], "{}:{}".format, initial=page_key)
        return {name for step in steps if (occupant := self.occupants.get(step)) for name in occupant[0]}

    @property
    def may_trace(self) -> bool:
        return monotonic() >= self._traces_from

    def note_echo(self) -> None:
        """A page has shown a tracing header. Any client can make it seem so, so this does not last."""
        self._traces_from = monotonic() + _UNTRACED_AFTER_AN_ECHO

    def note_other_variant(self, key: str, occupant: Stored) -> None:
        self.occupants.put(key, (occupant.vary, occupant.selector))

    def note_outcome(self, key: str, path: str, *, is_shared: bool) -> None:
        if is_shared:
            self._shared_keys.put(key, None)
            self._unshared_paths.pop(hash(path), None)
        else:
            self._unshared_paths.put(hash(path), None)
            self._shared_keys.pop(key, None)

    def patience(self, key: str, path: str) -> float | None:
        """How long to wait for another's load, where no `ttl` promises that it can be shared.

        Until it answers, a long poll looks like a slow page. Its cursor makes each key new, so the
        note on the last key is no help, but the path is.
        """
        if key in self._shared_keys:
            return None
        return 0 if hash(path) in self._unshared_paths else _WAIT_FOR_A_NEW_PAGE
