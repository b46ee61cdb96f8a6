"""What a load tells a tracing system. `asyncguard.opentelemetry` is the one that listens."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol, TypeAlias

from asyncguard._core.stats.records import Cause

Result: TypeAlias = Literal["loaded", "absent", "unshared", "error", "cancelled"]


class Subject(NamedTuple):
    """All that a span may say about its load: nothing here depends on a key."""

    cache: str
    loader: str
    cause: Cause
    batch_size: int | None


class Span(Protocol):
    """It is current from its start until `leave`. A page's load may `end` before that."""

    def leave(self, error: BaseException | None) -> None:
        """The loader has returned or raised. Called in the context that started the span."""

    def end(self, result: Result, error: Exception | None) -> None:
        """Called once, in any thread."""


class Tracing:
    """A cache's choice of tracer, which outlives `configure`."""

    start: Callable[[Subject], Span | None] | None = None
