"""Values that share a key, and so its invalidations, but that do not suit each other's readers.

They may differ in `version`, in the fields of a class, or in something of the call that the key leaves
out, such as the subclass of an ignored `self`. The first lives under the key. A reader that finds the key
occupied by another goes *aside*: it uses a key that is derived from that one, and its entry carries the
key's own tag. So whatever invalidates the key drops them all, release 0.1 too.

A refresh always takes the key itself, and drops the others as it does so.
"""

from functools import lru_cache
from hashlib import blake2b
from typing import Any, Protocol

from msgspec import Struct

from asyncguard._core.entry import Entry

_MOST_KEPT = 1024
_LONGEST_KEPT = 200


class Trim(Protocol):
    def __call__(self, entry: Entry, value: Any, /) -> Entry:
        """The entry with no longer a life than this reader would have given it."""


class Terms(Struct, frozen=True):
    """What one reader asks of an entry, beyond its key and tags."""

    version: str
    variant: str | None = None  # None if the reader's calls have only one. Such an entry suits any call
    trim: Trim | None = None

    def suits(self, entry: Entry) -> bool:
        return entry.version == self.version and (
            entry.variant is None or entry.variant == (self.variant or "")
        )

    def is_like(self, other: "Terms") -> bool:
        return self is other or (self.version, self.variant or "") == (other.version, other.variant or "")

    def of_variant(self, variant: str) -> "Terms":
        """Any text names a variant. The entry keeps only a digest of it."""
        return Terms(self.version, variant and _digest(variant), self.trim)

    def aside(self, key: str) -> str:
        """No other key holds a space."""
        return key + _suffix(self.version, self.variant or "")


class TermsByVariant(dict[str, Terms]):
    """Saves a call its digest."""

    def __init__(self, terms: Terms) -> None:
        self._terms = terms

    def __missing__(self, variant: str) -> Terms:
        terms = self._terms.of_variant(variant)
        if len(self) >= _MOST_KEPT:
            self.clear()
        if len(variant) <= _LONGEST_KEPT:
            self[variant] = terms
        return terms


class Rivalry(Struct, eq=False, gc=False):
    """Whether a reader has ever had to go aside. Until then it need not look there."""

    is_known: bool = False

    def note(self) -> None:
        self.is_known = True


def home_of(key: str) -> str:
    return key.partition(" ")[0]


@lru_cache(maxsize=_MOST_KEPT)
def _suffix(version: str, variant: str) -> str:
    return " " + _digest(repr(version) + variant)


def _digest(text: str) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=12).hexdigest()
