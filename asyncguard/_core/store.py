"""All that the core may ask of the store that processes share.

    Store.lookups() -> Lookups.one()                    what is under a key
    Store.lock()    -> Lock.acquire() -> Fence.commit()  the right to load it, and to store the value
    Store.claim()   -> Claim.acquire(), Claim.commit()  the same for the plain misses of a batch
    Store.send()                                         invalidations

Trouble is an answer, never an error: a store that is away finds nothing, and grants every lock with a
fence whose verdict is AWAY. The one exception is credentials that it has never accepted.
"""

import asyncio
import enum
import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Literal, NamedTuple, Protocol, TypeAlias
from urllib.parse import unquote

from asyncguard._core.entry import Entry
from asyncguard._core.tags import EVERYTHING, Tags, family_of, filter_tag, is_broad, is_family, key_tag
from asyncguard._secrets import masked

Member: TypeAlias = tuple[str, bytes]
"""The name of a filter, and the digests of an id's spellings, of which it needs to hold one."""


class Rejected(enum.Enum):
    REJECTED = enum.auto()


REJECTED = Rejected.REJECTED

Reply: TypeAlias = Entry | bytes | Rejected | None
"""A valid entry; the id of an entry that is invalid or unreadable; the filter's refusal; or nothing."""


class Lookups(Protocol):
    """The reads that travel together."""

    @property
    def since(self) -> int:
        """Once one is answered: a tick before it was sent."""

    def is_away_for(self, key: str) -> bool:
        """Once it is answered: the store could not be asked about this key, or about one of its tags."""

    def one(self, key: str, tags: Tags, member: Member | None) -> Awaitable[Reply]:
        """An entry is valid if it has all of `tags`, and none of its own tags was invalidated."""


class Piece(NamedTuple):
    """The replies for a part of a long list of keys."""

    where: slice
    replies: list[Reply]
    since: int


class Mode(enum.StrEnum):
    """How to ask for a lock. UNLOCKED and FORCE always give a fence."""

    LOCK = "lock"  # take it if it is free
    UNLESS_RESTING = "unless-resting"  # the same, unless a reload has just failed
    UNLOCKED = "unlocked"  # leave it alone
    FORCE = "force"  # for a refresh: take it from anyone, and void the loads under way but refreshes


class Held(NamedTuple):
    """Another process has the lock."""

    holder: bytes
    seconds_left: float


class Denied(enum.Enum):
    CHANGED = enum.auto()  # somebody has stored an entry since the caller looked
    RESTING = enum.auto()  # a reload has just failed


class Verdict(enum.Enum):
    CURRENT = enum.auto()  # neither the key nor a tag was invalidated since the load began
    OUTDATED = enum.auto()
    AWAY = enum.auto()  # the store could not be asked, or is full
    LOCAL = enum.auto()  # there is no store, so this process knows of every invalidation


class Fence(Protocol):
    """Tells one load whether its key or a tag was invalidated since it began.

    In Redis it is a token beside the key and one for each tag, which an invalidation replaces.
    """

    @property
    def verdict(self) -> Verdict:
        """So far. Only CURRENT can still change."""

    @property
    def tokens(self) -> bytes:
        """What each of its tags held before the load. The entry is valid while they hold the same."""

    @property
    def shard(self) -> int | None:
        """Where the tokens of its broad tags are, if the store splits those."""

    @property
    def settles_at(self) -> float:
        """Infinite, unless the key was invalidated less than `settle` before the load."""

    @property
    def tags_settle_at(self) -> float:
        """The same for its tags. Their tokens last one more `settle`."""

    @property
    def has_committed(self) -> bool:
        """The store has answered `commit`."""

    def renew(self, lock_ttl: float, if_outdated: Callable[[], None]) -> None:
        """Keep the fence and the lock alive. Does not wait."""

    async def add_tags(self, tags: Tags) -> None:
        """Guard tags that were unknown before the load, as if they had been known."""

    def inherit(self, tokens: dict[str, bytes], verdict: Verdict) -> None:
        """Guard these tags too, which must still hold these tokens. `verdict` is what is known of them."""

    async def commit(self, entry: Entry | None, *, announce: bool) -> Verdict:
        """In one step: store the entry if the fence stands, and release the lock.

        With None, drop the former entry instead. With `announce`, every process drops its copy.
        """


class Lock(Protocol):
    """One flight's lock on one key. It passes from each leader of the flight to the next."""

    async def acquire(
        self, mode: Mode, seen: bytes | str, ttl: float, tags: Tags, expects_more_tags: bool
    ) -> Fence | Held | Denied:
        """`seen` is the id of the entry that the caller found wanting, if any."""

    async def wait(self, seconds: float) -> None:
        """After `Held`, until the lock may have been released."""

    def release(self, loop: asyncio.AbstractEventLoop, *, rest: bool = False) -> None:
        """Does not wait, so a cancelled task may call it. With `rest`, the next to ask may hear RESTING."""


class Claim(Protocol):
    """The locks and fences of many keys, for as long as nothing unusual happens to them."""

    async def acquire(self, keys: list[str], tags: list[Tags], ttl: float) -> dict[str, bytes]:
        """Gives `Fence.tokens` for each key that was unused, is now ours, and has nothing that settles."""

    async def commit(self, entries: dict[str, Entry]) -> list[str]:
        """Gives the keys that are stored, CURRENT and released. The others need their `Fence.commit`."""

    def shard_of(self, key: str) -> int | None:
        """As `Fence.shard`."""

    def lock(self, key: str) -> Lock:
        """For a key that goes on alone. It may be held already."""

    def lock_and_fence(self, key: str) -> tuple[Lock, Fence]:
        """The same, for a key that `acquire` has given."""


class Change(NamedTuple):
    """The invalidation of a key or a tag, additions to a filter, or the loss of a filter."""

    kind: Literal["key", "tag", "members", "filter"]
    name: str
    scope: str = EVERYTHING  # the broad tag that covers a key or tag
    digests: bytes = b""
    settle: float | None = None  # of a tag, where it is not the cache's

    def widened(self) -> "Change":
        """A change that covers this one and all like it: clear the function, or the filter."""
        if self.kind in ("members", "filter"):
            return Change("filter", self.name)
        is_wide = self.kind == "tag" and (is_broad(self.name) or is_family(self.name))
        return self if is_wide else Change("tag", self.scope)

    def family(self) -> str:
        if self.kind in ("members", "filter"):
            return filter_tag(self.name)
        return family_of(key_tag(self.name) if self.kind == "key" else self.name)

    def __str__(self) -> str:
        if self.kind == "members":
            return f"additions to the filter {self.name!r}"
        name = unquote(self.name.removeprefix("=")) if self.kind == "tag" else self.name
        return f"{self.kind} {masked(name)!r}"


class Contents(NamedTuple):
    """What is under a key, valid or not, for a person to look at."""

    entry: Entry | None
    is_valid: bool  # none of its tags was invalidated
    is_junk: bool
    lock_holder: str | None
    changed: Tags = ()  # the tags that make it invalid


class Health(NamedTuple):
    state: Literal["none", "unused", "up", "away"]
    outages: int = 0
    queued: int = 0


class Store(Protocol):
    def lookups(self) -> Lookups: ...

    def read_many(self, keys: list[str], tags: list[Tags]) -> AsyncGenerator[Piece, None]:
        """As `Lookups.one` for each key, with no filter."""

    def look_blocking(self, loop: asyncio.AbstractEventLoop, key: str, tags: Tags) -> Entry | None:
        """A fast path for a thread whose calls run in `loop`: a valid entry, or None to ask there."""

    def lock(self, key: str) -> Lock: ...

    def claim(self) -> Claim | None:
        """None if it has no cheaper way than a lock for each key."""

    def pin(self, entries: list[tuple[str, str]]) -> Awaitable[list[bytes] | None]:
        """For each key and entry id, the token of the key's tag; or b"" if the key holds that entry no more.

        It is sent at once, awaited or not. None if the store is away.
        """

    async def hold(self, tags: Tags) -> list[bytes] | None:
        """The present token of each tag. None if the store is away."""

    @property
    def identity(self) -> str:
        """The same in all the processes that share it."""

    def settles_at(self, token: bytes) -> float:
        """When the invalidation that left a tag's token has settled. 0 if none left it."""

    def as_carried(self, key: str, tags: Tags, shard: int | None = None) -> Tags:
        """The tags of an entry, as an entry under any other key must name them."""

    async def send(self, changes: Sequence[Change]) -> bool:
        """True once the store has them, False if they are queued for it."""

    def queue(self, changes: Sequence[Change]) -> None:
        """As `send`, for a cache that is closing and cannot wait."""

    async def knows(self, changes: Sequence[Change]) -> bool:
        """Whether one of these keys or tags is in use. True if the store is away."""

    async def is_kept_warm(self, key: str) -> bool:
        """Whether some other process keeps the key warm."""

    async def inspect(self, key: str, known_here: Contents) -> Contents | None:
        """None if the store is away."""

    def health(self) -> Health: ...

    def open(self) -> None:
        """Begin to connect, and do not wait."""

    async def close(self) -> None: ...


class UnsharedFence:
    """Stands in where the store cannot give a fence. The load then asks its own process's history."""

    __slots__ = ("verdict",)
    tokens = b""
    shard = None
    settles_at = tags_settle_at = math.inf
    has_committed = False

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict

    def renew(self, lock_ttl: float, if_outdated: Callable[[], None]) -> None:
        pass

    async def add_tags(self, tags: Tags) -> None:
        pass

    def inherit(self, tokens: dict[str, bytes], verdict: Verdict) -> None:
        pass

    async def commit(self, entry: Entry | None, *, announce: bool) -> Verdict:
        return self.verdict
