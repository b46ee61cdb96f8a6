"""What this process has learned about a rule's pages. Hints save time; none decides who gets a response."""

from itertools import accumulate
from time import monotonic

from asyncguard._bounded import BoundedDict, Once
from asyncguard._http.filling.failures import Failures
from asyncguard._http.rules.fields import Headers
from asyncguard._http.rules.stored import Stored
from asyncguard._http.rules.variants import selector

_MOST_HINTS = 2048
_WAIT_FOR_A_NEW_PAGE = 1.0
_UNTRACED_AFTER_AN_ECHO = 60.0


class Hints:
    def __init__(self) -> None:
        self.occupants = BoundedDict[str, tuple[tuple[bytes, ...], str]](_MOST_HINTS)
        self.failures = Failures()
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
