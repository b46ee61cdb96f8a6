"""What surrounds a call: the loads whose loaders made it, any `bypass()`, and its transactions.

A context variable holds it, so child tasks and worker threads see it too.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, Token
from operator import attrgetter
from typing import Protocol

from msgspec import Struct

from asyncguard._core.context.dependencies import Dependencies
from asyncguard._core.context.transactions import TRANSACTIONS, Borrowed, Choice, Transaction
from asyncguard._core.limits.slots import Slot
from asyncguard._core.policy import Policy
from asyncguard._core.request import Request
from asyncguard._core.stats.records import Unstored
from asyncguard._core.tiers import Tiers
from asyncguard._secrets import masked
from asyncguard._tokens import tick

_HANGS_IN_A_BATCH = 4
_IS_OPEN = attrgetter("is_open")
# The slot of work that is under a limit and stores nothing. A frame would slow the hits inside it.
HOLDER: ContextVar[Slot | None] = ContextVar("asyncguard holder", default=None)


class Running(Protocol):
    """A load, as the calls inside it see it."""

    tiers: Tiers
    request: Request
    batch_keys: Collection[str]
    slot: Slot
    began: int  # a tick
    is_detached: bool  # it may outlive its caller

    @property
    def dependencies(self) -> Dependencies: ...


class Frame(Struct, eq=False):
    """One level of nesting. A task may outlive the load in which it began, and its frame is then empty."""

    load: Running | None = None
    outer: "Frame | None" = None
    bypassed: tuple[object, ...] = ()  # the caches, also those of the outer frames

    @classmethod
    def inside(cls, load: Running | None, *bypassed: object) -> "Frame":
        outer = FRAME.get()
        return cls(load, outer, (*outer.bypassed, *bypassed) if outer else bypassed)

    def loads(self) -> Iterator[Running]:
        """The innermost first."""
        frame: Frame | None = self
        while frame is not None:
            if (load := frame.load) is not None:
                yield load
            frame = frame.outer

    def dependencies(self) -> Dependencies | None:
        """Where a call that is made here must note what it has read."""
        load = self.load or next(self.loads(), None)
        return load.dependencies if load is not None and load.request.policy.options.track else None


FRAME: ContextVar[Frame | None] = ContextVar("asyncguard frame", default=None)
# A hit tests nothing but whether there is a frame. So a caller with a transaction has at least this one.
_OUTERMOST = Frame()


def leave(entered: Token[Frame | None]) -> None:
    FRAME.reset(entered)
    if TRANSACTIONS.get() and FRAME.get() is None:
        FRAME.set(_OUTERMOST)


def join(transaction: Transaction) -> None:
    """Until it ends, the calls that are made in this context belong to it."""
    if transaction not in (joined := TRANSACTIONS.get()):
        TRANSACTIONS.set((*forget_ended(), transaction) if joined else (transaction,))
        if FRAME.get() is None:
            FRAME.set(_OUTERMOST)


def forget_ended() -> tuple[Transaction, ...]:
    """Gives the transactions that are left."""
    joined = TRANSACTIONS.get()
    if len(left := tuple(filter(_IS_OPEN, joined))) < len(joined):
        TRANSACTIONS.set(left)
    if not left and FRAME.get() is _OUTERMOST:
        FRAME.set(None)
    return left


def has_written() -> bool:
    for each in TRANSACTIONS.get():
        if not each.is_open:
            forget_ended()
        elif each.has_written:
            return True
    return False


def only_reads(frame: Frame, given: tuple[Choice, ...] = ()) -> bool:
    """Whether nothing surrounds the call but plain transactions, so that a hit is as ever.

    Settings make no difference if they are those of the first session that the call is given.
    """
    if frame is not _OUTERMOST:
        return False
    for each in TRANSACTIONS.get():
        if not each.is_plain:
            if not each.is_open:
                forget_ended()
            elif not given or each.has_written or not each.settings <= given[0]:
                return False
    return True


def doubt_loads(is_private: Callable[[], bool], begun_after: int = 0) -> None:
    """If this is true when one of the loads around the caller ends, its value is for its own caller alone."""
    for load in enclosing_loads() if is_in_a_load() else ():
        if load.began > begun_after:
            load.dependencies.add_doubt(is_private)


class _Certain(Struct, frozen=True):
    reason: Unstored

    def __call__(self) -> bool:
        return True


def doubt_load(load: Running, reason: Unstored) -> None:
    """Its value is for its own caller alone, and is counted under this reason."""
    load.dependencies.add_doubt(_Certain(reason))


class Opened(Struct, frozen=True):
    """When and where a session or a connection was opened."""

    at: int  # a tick
    in_background: bool  # so it is no request's: that of a `scoped_session` in a job's thread, say

    @classmethod
    def now(cls) -> "Opened":
        return cls(tick(), is_in_a_load() and any(load.is_detached for load in enclosing_loads()))


def note_borrowing(opened: Opened | None) -> None:
    """The caller is about to use a session or a connection. None is one that is older than our hooks."""
    for load in enclosing_loads() if is_in_a_load() else ():
        if opened is None or load.began > opened.at:
            load.request.policy.borrowing.note()
            if load.is_detached and not (opened and opened.in_background):
                doubt_loads(always)
                raise Borrowed(
                    f"{load.request.policy.name} cannot load in the background, as it uses a session or"
                    " connection that it did not open. Have it open its own"
                )


def always() -> bool:
    return True


@contextmanager
def bypassing(cache: object) -> Iterator[None]:
    token = FRAME.set(Frame.inside(None, cache))
    try:
        yield
    finally:
        try:
            leave(token)
        except ValueError:
            raise RuntimeError(
                "bypass() ended in another context than it began in, so the calls in between were not"
                " bypassed. In a FastAPI dependency that yields, write async def"
            ) from None


def enclosing_loads() -> Iterator[Running]:
    frame = FRAME.get()
    return iter(()) if frame is None else frame.loads()


def is_in_a_load() -> bool:
    frame = FRAME.get()
    return frame is not None and frame is not _OUTERMOST and next(frame.loads(), None) is not None


def enclosing_dependencies() -> Dependencies | None:
    frame = FRAME.get()
    return None if frame is None else frame.dependencies()


def enclosing_slot() -> Slot | None:
    return None if FRAME.get() is None else next((load.slot for load in enclosing_loads()), None)


def refuse_recursion(tiers: Tiers, request: Request) -> None:
    key = request.home
    for load in enclosing_loads():
        is_same_key = load.request.home == key or key in load.batch_keys
        if is_same_key and load.tiers is tiers and load.request.terms.is_like(request.terms):
            raise RecursionError(
                f"the loader of {masked(key)!r} calls the cache for that same key, so it would wait for"
                " itself. Give the inner call a key of its own"
            )


def patience_inside_batches(policy: Policy) -> float | None:
    """How long a call of `policy` may wait for another's load, if the caller is inside a batch's.

    A loads [1, 4] and needs 3 for 1; B loads [5, 3] and needs 4 for 5. No row depends on itself, yet each
    waits for the other. So where functions call each other in a circle, such a call loads for itself at
    once. A circle may also run unseen through other processes, so it never waits for long.
    """
    batches = {load.request.policy.limit for load in enclosing_loads() if len(load.batch_keys) > 1}
    if not batches:
        return None
    is_circle = policy.limit in batches or not batches.isdisjoint(policy.limit.downstream())
    return 0 if is_circle else _HANGS_IN_A_BATCH * policy.limit.throttle.hang


def innermost_slot() -> Slot | None:
    other = HOLDER.get()
    if FRAME.get() is None or (load := enclosing_slot()) is None:
        return other
    return other if other is not None and other.is_inside(load) else load
