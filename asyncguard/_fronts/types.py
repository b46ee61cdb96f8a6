"""What type checkers see of options and of decorated functions."""

from collections.abc import Callable, Coroutine
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypedDict,
    TypeVar,
    overload,
)

from asyncguard._engine.background import Job
from asyncguard._engine.inspection import EntryInfo
from asyncguard._pure.codec import Codec
from asyncguard._pure.options import Duration

if TYPE_CHECKING:
    from asyncguard._fronts.bloom import BloomFilter

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
Flag_co = TypeVar("Flag_co", covariant=True)
Info_co = TypeVar("Info_co", covariant=True)
S = TypeVar("S")

Ttl: TypeAlias = Duration | Callable[[Any], Duration]
Later: TypeAlias = Coroutine[Any, Any, R]


class CacheOptions(TypedDict, total=False):
    namespace: str
    memory_bytes: int
    memory_ttl: Duration
    settle: Duration
    redis_timeout: Duration
    max_size: int
    partition: Callable[[], Any] | None
    enabled: bool


class LoadOptions(TypedDict, total=False):
    null_ttl: Duration | None
    jitter: float
    bloom: "BloomFilter | None"
    not_found: Exception | type[Exception] | None
    lock_ttl: Duration
    takeover: Duration
    max_loads: int
    stale_while_revalidate: Duration
    stale_if_error: Duration
    version: str | int | None
    copy: bool
    codec: Codec | None


class Entries(Protocol[P, R_co, Flag_co, Info_co]):
    """For an async function the three results are coroutines; for a plain one they are not."""

    __name__: str

    @property
    def sync(self) -> Any: ...
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    def key(self, *args: Any, **kwargs: Any) -> str: ...
    def invalidate(self, *args: Any, **kwargs: Any) -> Flag_co: ...
    def inspect(self, *args: Any, **kwargs: Any) -> Info_co: ...
    def clear(self) -> Flag_co: ...


class CachedMany(Entries[P, R_co, Flag_co, Info_co], Protocol):
    @overload
    def __get__(self, instance: None, owner: type[Any], /) -> "CachedMany[P, R_co, Flag_co, Info_co]": ...
    @overload
    def __get__(
        self: "CachedMany[Concatenate[S, Q], R_co, Flag_co, Info_co]",
        instance: S,
        owner: type[Any] | None = None,
        /,
    ) -> "CachedMany[Q, R_co, Flag_co, Info_co]": ...


class Cached(Entries[P, R_co, Flag_co, Info_co], Protocol):
    def refresh(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    def keep_warm(self, *args: Any, every: Duration, **kwargs: Any) -> Job: ...
    def refresh_from(self, stream: str) -> Job: ...
    @overload
    def __get__(self, instance: None, owner: type[Any], /) -> "Cached[P, R_co, Flag_co, Info_co]": ...
    @overload
    def __get__(
        self: "Cached[Concatenate[S, Q], R_co, Flag_co, Info_co]",
        instance: S,
        owner: type[Any] | None = None,
        /,
    ) -> "Cached[Q, R_co, Flag_co, Info_co]": ...


class Decorator(Protocol):
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, func: Callable[P, Later[R]], /
    ) -> Cached[P, Later[R], Later[bool], Later[EntryInfo]]: ...
    @overload
    def __call__(self, func: Callable[P, R], /) -> Cached[P, R, bool, EntryInfo]: ...


class BatchDecorator(Protocol):
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, func: Callable[P, Later[R]], /
    ) -> CachedMany[P, Later[R], Later[bool], Later[EntryInfo]]: ...
    @overload
    def __call__(self, func: Callable[P, R], /) -> CachedMany[P, R, bool, EntryInfo]: ...
