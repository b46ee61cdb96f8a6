"""Values that share a key, and so its invalidations, but that do not suit each other's readers.

They may differ in `version`, in the fields of a class, or in something of the call that the key leaves
out, such as the subclass of an ignored `self`. The first lives under the key. A reader that finds the key
occupied by another goes *aside*: it uses a key that is derived from that one, and its entry carries the
key's own tag. So whatever invalidates the key drops them all.

A refresh always takes the key itself, and drops the others as it does so.
"""

from functools import lru_cache
from hashlib import blake2b
from typing import Any, Protocol

from msgspec import Struct, field
from msgspec.structs import replace

from asyncguard._bounded import BoundedDict
from asyncguard._core.entry import Entry
from asyncguard._core.tags import may_cover_data
from asyncguard._tokens import tick

CODE_VERSION = "\t"  # begins a default version, and none that a user gives
_END_OF_MARK = "\n"  # which no version holds
_MOST_KEPT = 1024
_LONGEST_KEPT = 200


class Trim(Protocol):
    def __call__(self, entry: Entry, value: Any, /) -> Entry:
        """The entry with no longer a life than this reader would have given it."""


class Terms(Struct, frozen=True):
    """What one reader asks of an entry, beyond its key and tags."""

    version: str  # the user's; a digest of the loader's code; or empty, for a reader with neither
    variant: str | None = None  # None if the reader's calls have only one. Such an entry suits any call
    trim: Trim | None = None
    siblings: set[str] = field(default_factory=set)  # the default versions of functions with its template

    def accepts(self, version: str) -> bool:
        """Among readers with no version of the user's, an empty one suits all, and all suit an empty one."""
        if version == self.version or version in self.siblings:
            return True
        return not (version and self.version) and is_default(version) and is_default(self.version)

    def suits(self, entry: Entry) -> bool:
        return (entry.version == self.version or self.accepts(entry.version)) and (
            entry.variant is None or entry.variant == (self.variant or "")
        )

    def is_like(self, other: "Terms") -> bool:
        """Whether what is loaded on these terms suits the other reader."""
        return self is other or (
            (self.variant or "") == (other.variant or "") and other.accepts(self.version)
        )

    def of_variant(self, variant: str) -> "Terms":
        """Any text names a variant. The entry keeps only a digest of it."""
        return replace(self, variant=variant and _digest(variant))

    def aside(self, key: str) -> str:
        """No other key holds a space. A variant has one place for all default versions, which may share."""
        return key + _suffix(
            "" if self.variant and is_default(self.version) else self.version, self.variant or ""
        )


def is_default(version: str) -> bool:
    return version[:1] in CODE_VERSION


class TermsByVariant(BoundedDict[str, Terms]):
    """Saves a call its digest."""

    def __init__(self, terms: Terms) -> None:
        super().__init__(_MOST_KEPT)
        self._terms = terms

    def __missing__(self, variant: str) -> Terms:
        terms = self._terms.of_variant(variant)
        return self.put(variant, terms) if len(variant) <= _LONGEST_KEPT else terms


class Variants(Struct, eq=False, gc=False):
    """Whether one function or rule has ever had to go aside. Until then it need not look there."""

    are_many: bool = False


class Origin:
    """The databases that a cache watches. An entry in the store suits only a cache with the same ones.

    Its version there begins with their digest. Copies in memory need none, so a hit pays nothing.
    What no loader has made has an empty digest, and suits every cache: nothing could load it again.
    """

    def __init__(self) -> None:
        self.mark = ""
        self.replaced_at = 0  # a tick. A load that began earlier may have read the former database
        self._identities: dict[object, str | None] = {}

    def note(self, watch: object, identity: str | None) -> bool:
        """None stands for a database that has not answered yet. True if it has replaced a known one."""
        former, self._identities[watch] = self._identities.get(watch), identity
        self.mark = _digest(repr(sorted(set(map(str, [*self._identities.values()]))))) + _END_OF_MARK
        if is_replaced := former not in (None, identity):
            self.replaced_at = tick()
        return is_replaced

    def lacks_watch_for(self, entry: Entry) -> bool:
        """Whether it stands on rows while a database has no triggers, so that no write would drop it.

        The triggers go, and the mark changes; a load takes a value from memory, before that is cleared.
        """
        return None in self._identities.values() and any(map(may_cover_data, entry.tags))

    def marked(self, entry: Entry, has_loader: bool = True) -> Entry:
        mark = self.mark if has_loader else _END_OF_MARK
        return replace(entry, version=mark + entry.version) if mark else entry

    def unmarked(self, entry: Entry) -> Entry | None:
        """None if it is of other databases, or from before they were watched."""
        if not (mark := _END_OF_MARK if entry.version.startswith(_END_OF_MARK) else self.mark):
            return entry
        return replace(entry, version=entry.version[len(mark) :]) if entry.version.startswith(mark) else None


def without_mark(version: str) -> str:
    return version.rpartition(_END_OF_MARK)[2]


def home_of(key: str) -> str:
    return key.partition(" ")[0]


@lru_cache(maxsize=_MOST_KEPT)
def _suffix(version: str, variant: str) -> str:
    return " " + _digest(repr(version) + variant)


def _digest(text: str) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=12).hexdigest()
