"""All that the core may ask of the store that processes share.

    Store.look()                                       what is under a key
    Store.lock()  -> Lock.acquire(), Lock.commit()     the right to load it, and to store the value
    Store.claim() -> Claim.acquire(), Claim.commit()   the same for the plain misses of a batch
    Store.send()                                       invalidations

Trouble is an answer, never an error: a store that is away finds nothing, and grants every lock with the
verdict AWAY. The one exception is credentials that it has never accepted.
"""

import asyncio
import enum
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Literal, NamedTuple, Protocol, TypeAlias
from urllib.parse import unquote

from asyncguard._core.entry import Entry
from asyncguard._core.tags import EVERYTHING, Tags, families_of, filter_tag, is_broad, is_family, key_tag
from asyncguard._secrets import masked

Member: TypeAlias = tuple[str, bytes]
"""The name of a filter, and the digests of an id's spellings, of which it needs to hold one."""


class Rejected(enum.Enum):
    REJECTED = enum.auto()


REJECTED = Rejected.REJECTED


class Unknown(bytes):
    """The store could not be asked about the key, or about one of its entry's tags. Then this is its id."""


Reply: TypeAlias = Entry | bytes | Rejected | None
"""A valid entry; the id of an entry that is invalid or unreadable; the filter's refusal; or nothing."""


class Piece(NamedTuple):
    """The replies for a part of a long list of keys."""

    where: slice
    replies: list[Reply]
    since: int


class Mode(enum.StrEnum):
    """How to ask for a lock."""

    LOCK = "lock"  # take it if it is free
    UNLESS_RESTING = "unless-resting"  # the same, unless a reload has just failed
    UNLOCKED = "unlocked"  # leave it alone, and only set up the fence
    FORCE = "force"  # for a refresh: take it from anyone, and void the loads under way but refreshes

    @property
    def may_be_denied(self) -> bool:
        return self in (LOCK, UNLESS_RESTING)


LOCK, UNLESS_RESTING, UNLOCKED, FORCE = Mode


class Held(NamedTuple):
    """Another process has the lock."""

    holder: bytes
    seconds_left: float


class Changed(NamedTuple):
    """The key has an entry that the caller has not seen. If the store has read it too, `since` is not 0."""

    reply: Reply = None
    since: int = 0  # a tick before it was read
    asked_at: float = 0  # the same moment, monotonic


class Resting:
    """A reload has just failed."""


Denial: TypeAlias = Held | Changed | Resting


class Verdict(enum.Enum):
    CURRENT = enum.auto()  # neither the key nor a tag was invalidated since the load began
    OUTDATED = enum.auto()
    AWAY = enum.auto()  # the store could not be asked, or is full
    LOCAL = enum.auto()  # there is no store, so this process knows of every invalidation


CURRENT, OUTDATED, AWAY, LOCAL = Verdict


class Lock(Protocol):
    """One load's lock on its key, which makes processes take turns.

    It comes with a *fence*, which tells the load whether its key or a tag was invalidated since it began.
    In Redis that is a token beside the key and one for each tag. An invalidation replaces a token. A
    commit stores only if the key's is unchanged, and its entry is valid only while the tags' are. The fence
    outlives the lock. The fields describe it.
    """

    verdict: Verdict  # so far. Only CURRENT can still change
    tokens: bytes  # what each of its tags held before the load. The entry is valid while they hold the same
    shard: int | None  # where the tokens of its broad tags are, if the store splits those
    settles_at: float  # infinite, unless the key was invalidated less than `settle` before the load
    tags_settle_at: float  # the same for its tags. Their tokens last one more `settle`
    has_committed: bool  # the store has answered `commit`

    async def acquire(
        self, mode: Mode, seen: bytes | str | None, ttl: float, tags: Tags, expects_more_tags: bool
    ) -> Denial | None:
        """None if the load may begin. `seen` is the id of the entry that the caller found wanting, if any.

        It is None if the caller has not looked. Then the entry is read too.
        """

    async def wait(self, seconds: float) -> None:
        """After `Held`, until the lock may have been released."""

    def renew(self, lock_ttl: float, if_outdated: Callable[[], None]) -> None:
        """Keep the lock and the fence alive. Does not wait."""

    async def add_tags(self, tags: Tags) -> None:
        """Guard tags that were unknown before the load, as if they had been known."""

    def inherit(self, tokens: dict[str, bytes], verdict: Verdict) -> None:
        """Guard these tags too, which must still hold these tokens. `verdict` is what is known of them."""

    def commit(
        self, entry: Entry | None, on_verdict: Callable[[Verdict], None], announce: bool, waits: bool
    ) -> Awaitable[object] | None:
        """In one step: store the entry if the fence stands, and release the lock.

        With None, drop the former entry instead. With `announce`, every process drops its copy. The caller
        awaits the result, if any: until `on_verdict` has been called or, without `waits`, until the
        commit is sure to leave this process.
        """

    def release(self, *, rest: float = 0, has_failed: bool = False) -> None:
        """Does not wait, so a cancelled task may call it. For `rest` seconds, others may hear `Resting`.

        With `has_failed`, the processes that wait for the lock all load at once, and not in turn.
        """

    def passed_on(self) -> "Lock":
        """For the next leader of the flight: the same lock, held or not, with no fence yet."""


class Claim(Protocol):
    """The locks and fences of many keys, for as long as nothing unusual happens to them."""

    async def acquire(self, keys: list[str], tags: list[Tags], ttl: float) -> dict[str, bytes]:
        """Gives `Lock.tokens` for each key that was unused, is now ours, and has nothing that settles."""

    async def commit(self, entries: dict[str, Entry]) -> set[str]:
        """Gives the keys that need their own `Lock.commit`. The others are stored, CURRENT and released."""

    def shards_of(self, keys: list[str]) -> list[int | None]:
        """As `Lock.shard`, for each."""

    def lock(self, key: str) -> Lock:
        """For a key that goes on alone. If `acquire` has given the key, it is held and has its fence."""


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

    @property
    def tag(self) -> str:
        """The tag that it invalidates. A key and a filter each have their own."""
        if self.kind == "key":
            return key_tag(self.name)
        return self.name if self.kind == "tag" else filter_tag(self.name)

    def families(self) -> Tags:
        return families_of(self.tag)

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
    @property
    def is_crowded(self) -> bool:
        """Whether many callers share each trip. Then this process is busy, and hardly waits for one."""

    def look(self, key: str, tags: Tags, member: Member | None) -> Awaitable[Reply]:
        """An entry is valid if it has all of `tags`, and none of its own tags was invalidated."""

    def read_many(self, keys: list[str], tags: list[Tags]) -> AsyncGenerator[Piece, None]:
        """As `look` for each key, with no filter."""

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
    def data_position(self) -> bytes:
        """A past moment in the log of data tags. In a cache that watches, asking for a lock advances it."""

    async def hold_data(
        self, tags: Tags, position: bytes
    ) -> tuple[list[bytes], Callable[[str], bool]] | None:
        """As `hold`. Also tells of any data tag whether it may have been invalidated since `position`."""

    @property
    def identity(self) -> str:
        """The same in all the processes that share it."""

    def settles_at(self, token: bytes) -> float:
        """When the invalidation that left a tag's token has settled. 0 if none left it."""

    def as_carried(self, key: str, tags: Tags, shard: int | None = None) -> Tags:
        """The tags of an entry, as an entry under any other key must name them."""

    def send(self, changes: Sequence[Change]) -> Awaitable[bool]:
        """True once the store has them, False if they are queued for it. They may leave before the await."""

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
