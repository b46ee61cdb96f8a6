"""What type checkers see of options and of decorated functions."""

# mypy: disable-error-code="overload-overlap"

from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeAlias, TypedDict, TypeVar, overload

from asyncguard._bloom.public import BloomFilter
from asyncguard._codec import Codec
from asyncguard._core.jobs import Job
from asyncguard._core.stats.inspection import EntryInfo
from asyncguard._options import Duration

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
V_co = TypeVar("V_co", covariant=True)
Flag_co = TypeVar("Flag_co", covariant=True)
Info_co = TypeVar("Info_co", covariant=True)
S = TypeVar("S")

Later: TypeAlias = Coroutine[Any, Any, R]


class LoadKeywords(TypedDict, total=False):
    """The types that users may give for `LoadOptions`."""

    null_ttl: Duration | None
    jitter: float
    bloom: BloomFilter | None
    not_found: Exception | type[Exception] | None
    lock_ttl: Duration
    takeover: Duration
    max_loads: int
    max_wait: Duration | None
    stale_while_revalidate: Duration
    stale_if_error: Duration
    version: str | int | None
    track: bool
    copy: bool
    codec: Codec | None


class Methods(Protocol[P, R_co, Flag_co, Info_co]):
    """For an async function the three results are coroutines; for a plain one they are not."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    def key(self, *args: Any, **kwargs: Any) -> str:
        """Give an entry's key, without the namespace and partition. Takes the arguments in the key."""
        ...

    def invalidate(self, *args: Any, **kwargs: Any) -> Flag_co:
        """Drop an entry everywhere. Takes the arguments in the key. False if it is queued for Redis."""
        ...

    def inspect(self, *args: Any, **kwargs: Any) -> Info_co:
        """Describe an entry without loading it. Takes the arguments in the key."""
        ...

    def clear(self) -> Flag_co:
        """Drop all the function's entries, in every partition. False if it is queued for Redis."""
        ...


class Refreshable(Methods[P, R_co, Flag_co, Info_co], Protocol[P, V_co, R_co, Flag_co, Info_co]):  # type: ignore[misc]
    @overload
    def peek(
        self: "Refreshable[P, V_co, Any, bool, Any]", *args: P.args, **kwargs: P.kwargs
    ) -> V_co | None: ...
    @overload
    def peek(self, *args: P.args, **kwargs: P.kwargs) -> Later[V_co | None]: ...

    # The value is only handed on, so a function that gives a subtype may stand in.
    def set(self, value: V_co, /, *args: P.args, **kwargs: P.kwargs) -> Flag_co:  # type: ignore[misc]
        """As `refresh`, with the value in hand. True once it is stored."""
        ...

    def refresh(self, *args: P.args, **kwargs: P.kwargs) -> R_co:
        """Load again now, store the value and return it. Readers get the former value meanwhile."""
        ...

    def keep_warm(self, *args: Any, every: Duration, **kwargs: Any) -> Job:
        """Keep the entry of these arguments for good, and have one process reload it `every` so often."""
        ...

    def refresh_from(self, stream: str) -> Job:
        """Have one process refresh on each message of a Redis Stream, whose fields are the arguments."""
        ...


# Below, V is the value and R what a call gives. The last `__get__` is for a staticmethod.


class CachedMany(Methods[P, R_co, Flag_co, Info_co], Protocol[P, V_co, R_co, Flag_co, Info_co]):
    """A function under `cached_many`. Annotate one as `AsyncCachedMany` or `SyncCachedMany`."""

    __name__: str

    @property
    def sync(self) -> Methods[P, V_co, bool, EntryInfo]:
        """The function and its methods, for callers that cannot await."""
        ...

    @overload
    def __get__(self, instance: None, owner: type[Any], /) -> Self: ...
    @overload
    def __get__(
        self: "CachedMany[Concatenate[S, Q], V_co, R_co, Flag_co, Info_co]",
        instance: S,
        owner: type[Any] | None = None,
        /,
    ) -> "CachedMany[Q, V_co, R_co, Flag_co, Info_co]": ...
    @overload
    def __get__(self, instance: object, owner: type[Any], /) -> Self: ...


class Cached(Refreshable[P, V_co, R_co, Flag_co, Info_co], Protocol[P, V_co, R_co, Flag_co, Info_co]):  # type: ignore[misc]
    """A function under `cached`. Annotate one as `AsyncCached` or `SyncCached`."""

    __name__: str

    @property
    def sync(self) -> Refreshable[P, V_co, V_co, bool, EntryInfo]:
        """The function and its methods, for callers that cannot await."""
        ...

    @overload
    def __get__(self, instance: None, owner: type[Any], /) -> Self: ...
    @overload
    def __get__(
        self: "Cached[Concatenate[S, Q], V_co, R_co, Flag_co, Info_co]",
        instance: S,
        owner: type[Any] | None = None,
        /,
    ) -> "Cached[Q, V_co, R_co, Flag_co, Info_co]": ...
    @overload
    def __get__(self, instance: object, owner: type[Any], /) -> Self: ...


# To annotate a cached function, as in `AsyncCached[[int], User | None]`.
AsyncCached: TypeAlias = Cached[P, R, Later[R], Later[bool], Later[EntryInfo]]
SyncCached: TypeAlias = Cached[P, R, R, bool, EntryInfo]
AsyncCachedMany: TypeAlias = CachedMany[P, R, Later[R], Later[bool], Later[EntryInfo]]
SyncCachedMany: TypeAlias = CachedMany[P, R, R, bool, EntryInfo]


class TakesCls(Protocol[P, R_co]):
    def __call__(self, cls: Any, *args: P.args, **kwargs: P.kwargs) -> R_co: ...


class ClassMethod(Protocol[R_co, V_co]):
    """Type checkers do not bind what is under `@classmethod` unless it is a bare function."""

    def __get__(self, instance: object, owner: type[Any], /) -> V_co: ...
    # A `Callable[..., R]` takes a `cls` too, and so ends up here.
    def __call__(self, *args: Any, **kwargs: Any) -> R_co: ...
    def __getattr__(self, name: str) -> Any: ...


class Decorator(Protocol):
    @overload
    def __call__(self, func: TakesCls[P, Later[R]], /) -> ClassMethod[Later[R], AsyncCached[P, R]]: ...
    @overload
    def __call__(self, func: TakesCls[P, R], /) -> ClassMethod[R, SyncCached[P, R]]: ...
    @overload
    def __call__(self, func: Callable[P, Later[R]], /) -> AsyncCached[P, R]: ...
    @overload
    def __call__(self, func: Callable[P, R], /) -> SyncCached[P, R]: ...


class BatchDecorator(Protocol):
    @overload
    def __call__(self, func: TakesCls[P, Later[R]], /) -> ClassMethod[Later[R], AsyncCachedMany[P, R]]: ...
    @overload
    def __call__(self, func: TakesCls[P, R], /) -> ClassMethod[R, SyncCachedMany[P, R]]: ...
    @overload
    def __call__(self, func: Callable[P, Later[R]], /) -> AsyncCachedMany[P, R]: ...
    @overload
    def __call__(self, func: Callable[P, R], /) -> SyncCachedMany[P, R]: ...
