"""Tells a pattern, which an invalidation does not take, from a real name that looks like one.

"user:*" and "/posts/{id}" are nearly always mistakes, which would drop nothing. But either may be a real
key, tag or path. It is real if this process has loaded something under it, or if the store knows it.
"""

import re
from collections.abc import Collection

# A final "*", a "*" for a whole part, or a field. Braces that begin a name are a cluster's hash tag.
_FIELD = r"\{[^\W\d][\w.]*(?::\w+)?\}|<(?:\w+:)?[^\W\d]\w*>"
looks_like_pattern = re.compile(rf"\*\Z|(?:\A|[:/])\*[:/.]|[:/](?:{_FIELD})(?:[:/]|\Z)").search
_may_be_pattern = re.compile(r"[*<]|%2A|%7B|%3C").search
_MOST_NAMES = 10_000


class OddNames:
    """The keys and tags with a star or a bracket that this process has loaded under."""

    def __init__(self) -> None:
        self._names: set[str] = set()

    def note(self, names: Collection[str]) -> None:
        text = "".join(names)  # far quicker to rule out than each name
        if ("*" in text or "<" in text or "%" in text) and len(self._names) < _MOST_NAMES:
            self._names.update(filter(_may_be_pattern, names))

    def note_load(self, key: str, own_tags: tuple[str, ...]) -> None:
        if own_tags or "*" in key or "<" in key or "%" in key:
            self.note((key.partition(" ")[0], *own_tags))

    def __contains__(self, name: str) -> bool:
        """An application that has too many to remember evidently means them."""
        return name in self._names or len(self._names) >= _MOST_NAMES


def not_a_pattern(kind: str, text: str) -> ValueError:
    return ValueError(
        f"nothing is stored under the {kind} {text!r}, and an invalidation takes no wildcard or template. "
        "Put the value in its place. To drop many entries, give them tags= and invalidate that tag, or call "
        f"clear() on the function or the cache. If the {kind} is really spelt so, pass literal=True."
    )
