"""How the core treats the entries of one function or rule."""

from dataclasses import dataclass
from typing import Any, Protocol

from asyncguard._bounded import BoundedDict
from asyncguard._codec import BUILT_IN, Codec
from asyncguard._codec.contract import Unsupported
from asyncguard._codec.responses import check_responses_in
from asyncguard._core.entry import Entry
from asyncguard._core.limits.limit import FunctionLimit
from asyncguard._core.limits.slots import Slot
from asyncguard._core.memory.copies import Shortcuts
from asyncguard._core.stats.counters import Counters
from asyncguard._core.stats.warnings import Refusals, Voids
from asyncguard._core.store import Change, Member
from asyncguard._core.tags import EVERYTHING, Tags, scope_tag
from asyncguard._core.variants import Terms, Trim, Variants, home_of
from asyncguard._options import LoadOptions

_NO_STORED_FORM = b"\xc1"  # which MessagePack never uses, so to decode it is a miss
_MOST_SLOW_KEYS = 1000
_MISS_WEIGHT = 8  # in hits
_LONGEST_BETWEEN_RENEWALS = 60.0  # a fence needs them too, whatever lock_ttl is


class Borrowing:
    """Whether its loader has been seen to use a session that it did not open."""

    is_known = False

    def note(self) -> None:
        self.is_known = True


class Misses:
    """Whether more than one in nine of the recent reads from the store has ended in a load."""

    __slots__ = ("are_likely", "score")

    def __init__(self) -> None:
        self.score, self.are_likely = 0, False

    def note_miss(self) -> None:
        if self.score <= 2 * _MISS_WEIGHT:
            self.score += _MISS_WEIGHT
            self.are_likely = self.score > _MISS_WEIGHT  # one miss is no pattern

    def note_hit(self) -> None:
        self.score -= 1
        self.are_likely = self.score > _MISS_WEIGHT


class Audit(Protocol):
    """A filter's check on itself: now and then an id that it has rejected is loaded all the same."""

    def lets_through(self, key: str, tags: Tags, member: Member) -> bool: ...

    def note_stored(self, entry: Entry) -> None: ...

    async def on_false_rejection(self, key: str, tags: Tags, member: Member) -> None: ...


@dataclass(eq=False, slots=True, weakref_slot=True)
class Policy:
    name: str  # labels its statistics
    options: LoadOptions
    tags: Tags  # that all its entries carry; the last is the one that `clear` invalidates
    expects_late_tags: bool  # that are unknown before the load. Guarding those costs a command
    audit: Audit | None
    terms: Terms  # of a call that has no variant
    variants: Variants
    shortcuts: Shortcuts
    misses: Misses
    borrowing: Borrowing
    voids: Voids
    lock_ttl: float  # of a new lock
    renew_every: float  # the lock of a running load
    first_renewal: float
    codec: Codec
    copy: bool
    limit: FunctionLimit[Slot]
    slow_keys: BoundedDict[str, float]  # whose last load has outlasted its caller, who had waited this long
    refusals: Refusals
    counters: Counters
    has_loader: bool = True  # or else its values come from no database

    @classmethod
    def of(
        cls,
        name: str,
        options: LoadOptions,
        *,
        scopes: tuple[str, ...] = (),
        has_late_tags: bool = False,
        audit: Audit | None = None,
        limit: FunctionLimit[Slot] | None = None,
        trim: Trim | None = None,
        default_version: str = "",
    ) -> "Policy":
        """Each of `scopes` names a set of entries that this policy's belong to, the narrowest last."""
        version = default_version if options.version is None else ascii(str(options.version))[1:-1]
        renew_every = min(options.lock_ttl / 3, _LONGEST_BETWEEN_RENEWALS)
        return cls(
            name,
            options,
            tags=(EVERYTHING, *[scope_tag(scope) for scope in scopes if scope]),
            expects_late_tags=has_late_tags,
            audit=audit,
            terms=Terms(version, None, trim),
            variants=Variants(),
            shortcuts={},
            misses=Misses(),
            borrowing=Borrowing(),
            voids=Voids(),
            lock_ttl=min(options.lock_ttl, options.takeover),
            renew_every=renew_every,
            first_renewal=min(renew_every, options.takeover),
            codec=options.codec or BUILT_IN,
            copy=options.copy,
            limit=limit or FunctionLimit(name, options.max_loads),
            slow_keys=BoundedDict(_MOST_SLOW_KEYS),
            refusals=Refusals(),
            counters=Counters(),
        )

    def decode(self, entry: Entry, key: str) -> Any:
        payload = entry.payload
        return None if payload is None else self.codec.decode(payload, key)

    def encode(self, value: Any, key: str, is_local: bool = False) -> bytes | None:
        """`is_local` says that memory is the only tier, where a value that is not copied needs no bytes."""
        if not self.copy or self.codec is not BUILT_IN:  # which checks each response that it meets
            check_responses_in(value, is_copied=self.copy)
        try:
            return None if value is None else self.codec.encode(value, key)
        except Unsupported:
            if self.copy or not is_local:
                raise
            return _NO_STORED_FORM

    def invalidation(self, key: str) -> Change:
        return Change("key", home_of(key), self.tags[-1])

    def reset(self) -> None:
        self.counters.reset()
        self.limit.forget_overload()
        self.slow_keys.clear()
        self.refusals.clear()
