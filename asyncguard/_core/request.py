"""What a call wants, and what it has found.

An entry's times say what it is still good for:

    stored_at         renew_at         fresh_until         stale_until         error_until
        |--- is_young ---|                  |                   |                   |
        |--- is_servable, while somebody reloads it ------------|                   |
        |--- hides_errors, if the reload fails -------------------------------------|
                                            |--- is_stale: past its ttl --->
"""

import enum
from typing import Any, final

from msgspec import Struct
from msgspec.structs import replace

from asyncguard._core.entry import Entry
from asyncguard._core.policy import Policy
from asyncguard._core.stats.records import Source
from asyncguard._core.store import Member
from asyncguard._core.tags import Tags, key_tag
from asyncguard._core.variants import Terms, home_of


class Purpose(enum.Enum):
    READ = enum.auto()
    RELOAD = enum.auto()  # for `keep_warm`: load, however fresh the entry is
    REFRESH = enum.auto()  # and void the loads under way


READ, RELOAD, REFRESH = Purpose


class Request(Struct, frozen=True, gc=False):
    policy: Policy
    key: str
    tags: Tags  # that its entry must carry
    member: Member | None
    began: int  # a tick: no value that was invalidated before it may answer the call
    terms: Terms
    purpose: Purpose = READ

    @property
    def home(self) -> str:
        """The key that invalidations name."""
        return home_of(self.key)

    @property
    def is_aside(self) -> bool:
        return " " in self.key

    def aside(self) -> "Request":
        return replace(self, key=self.terms.aside(self.key), tags=(*self.tags, key_tag(self.key)))

    def at_home(self) -> "Request":
        return replace(self, key=self.home, tags=self.tags[:-1]) if self.is_aside else self

    def has_tags_of(self, entry: Entry) -> bool:
        """An entry that lacks one of the reader's tags would outlive that tag's invalidation."""
        return entry.tags == self.tags or set(entry.tags).issuperset(self.tags)


@final
class Found(Struct, frozen=True, gc=False):
    """The result of one look at a key. An `entry` has not been invalidated, but may have expired."""

    source: Source = Source.NOWHERE
    entry: Entry | None = None
    value: Any = None  # the user's own; None is an absent row
    since: int = 0  # a tick at which the entry was known to be valid
    entry_id: bytes | str = b""  # of whatever was under the key, usable or not
    rest_until: float = 0  # nobody here tries to reload it until then
    is_stale: bool = False  # set by `as_answer`
    is_stored: bool = True  # if not, it has just been loaded, and is good for this call alone

    def is_young(self, now: float) -> bool:
        """So young that nobody needs to reload it."""
        return self.entry is not None and now < self.entry.renew_at

    def is_resting(self, now: float) -> bool:
        return self.entry is not None and now < self.rest_until

    def is_servable(self, now: float) -> bool:
        return self.entry is not None and now < self.entry.stale_until

    def hides_errors(self, now: float) -> bool:
        return self.entry is not None and now < self.entry.error_until

    def as_answer(self, now: float) -> "Found":
        """The same, saying whether it is served past its ttl."""
        if self.entry is None or now < self.entry.fresh_until:
            return self
        return replace(self, is_stale=True)


NOTHING = Found()
UNSEEN = Found()  # The store has not been asked. Asking it for the lock will tell.
TURNED_AWAY = Found(Source.FILTER)
