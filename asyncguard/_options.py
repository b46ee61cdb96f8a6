"""The options of a cache and of a loader, with their defaults. A wrong one fails where it is written.

Their meanings are in the docstrings of `Cache` and `Cache.cached`, where an editor shows them.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields, replace
from datetime import timedelta
from typing import Any, TypeAlias, TypeVar

from asyncguard._codec import Codec

Duration: TypeAlias = float | timedelta
Ttl: TypeAlias = Duration | Callable[[Any], Duration]
Function = TypeVar("Function", bound=Callable[..., Any])

LONGEST = 100 * 365 * 86400
_MOST_REDIS_TAKES = 511 << 20


@dataclass(frozen=True, kw_only=True, slots=True)
class CacheOptions:
    """Once it is made, every duration is in seconds."""

    namespace: str = "asyncguard"
    memory_bytes: int = 64 << 20
    memory_ttl: float = 5
    settle: float = 5
    redis_timeout: float = 0.5
    max_size: int = 8 << 20
    compress: bool = True
    partition: Callable[[], Any] | None = None
    tenants: bool = True
    enabled: bool = True
    max_loads: int | None = None
    max_wait: float | None = None
    verify: float = 0

    def __post_init__(self) -> None:
        name, partition = self.namespace, self.partition
        if not isinstance(name, str) or not (name.isprintable() and re.fullmatch(r"[^\s{}]{1,128}", name)):
            raise ValueError(f"namespace must be 1 to 128 characters with no brace or space, not {name!r}")
        whole_number("memory_bytes", self.memory_bytes, least=0)
        _to_seconds(self, "memory_ttl", "settle")
        _to_seconds(self, "redis_timeout", allow_zero=False)
        if whole_number("max_size", self.max_size, least=1) > _MOST_REDIS_TAKES:
            raise ValueError(
                f"max_size must be at most 511 MiB, which is what Redis takes, not {self.max_size}"
            )
        if partition is not None and (not callable(partition) or inspect.iscoroutinefunction(partition)):
            raise TypeError(
                f"partition must be a plain function, such as current_tenant.get, not {partition!r}"
            )
        switch("compress", self.compress)
        switch("tenants", self.tenants)
        switch("enabled", self.enabled)
        share("verify", self.verify, allow_all=True)
        if self.max_loads is not None:
            whole_number("max_loads", self.max_loads, least=1)
        if self.max_wait is not None:
            _to_seconds(self, "max_wait")


@dataclass(frozen=True, kw_only=True, slots=True)
class LoadOptions:
    """Of `cached`, `cached_many`, `get_or_load` and a rule. Once it is made, durations are in seconds."""

    ttl: float | Callable[[Any], Duration]
    null_ttl: float | None = None
    jitter: float = 0.1
    bloom: object = None  # checked by the filter's folder, and `not_found` by the functions'
    not_found: object = None
    lock_ttl: float = 5
    takeover: float = 30
    max_loads: int = 100
    max_wait: float | None = None
    stale_while_revalidate: float = 0
    stale_if_error: float = 0
    version: str | int | None = None
    track: bool = True
    copy: bool = True
    codec: Codec | None = None

    def __post_init__(self) -> None:
        if not callable(self.ttl):
            _to_seconds(self, "ttl")
        elif inspect.iscoroutinefunction(self.ttl):
            raise TypeError("ttl must be a duration or a plain function of the value, not an async one")
        for option in ("null_ttl", "max_wait"):
            if getattr(self, option) is not None:
                _to_seconds(self, option)
        _to_seconds(self, "stale_while_revalidate", "stale_if_error")
        _to_seconds(self, "lock_ttl", "takeover", allow_zero=False)
        share("jitter", self.jitter)
        whole_number("max_loads", self.max_loads, least=1)
        if self.version is not None and type(self.version) not in (str, int):
            raise TypeError(f"version must be a str or an int, not {self.version!r}")
        switch("track", self.track)
        switch("copy", self.copy)
        codec = self.codec
        # On its type, which rules out a class and a module such as `msgspec.json`.
        if codec is not None and not (hasattr(type(codec), "encode") and hasattr(type(codec), "decode")):
            raise TypeError(f"codec must be a codec such as SignedPickle(secret), not {type(codec).__name__}")

    @classmethod
    def given(cls, where: str, ttl: Any, keywords: Mapping[str, Any]) -> "LoadOptions":
        return cls(ttl=ttl, **known(cls, where, keywords))

    def without_lifetimes(self) -> "LoadOptions":
        return replace(self, ttl=0, null_ttl=None, not_found=None, stale_while_revalidate=0, stale_if_error=0)


def known(record: type, where: str, keywords: Mapping[str, Any]) -> Mapping[str, Any]:
    """The keywords, provided that the record has a field for each."""
    names = [field.name for field in fields(record)]
    for name in keywords.keys() - names:
        import difflib

        close = difflib.get_close_matches(name, names, n=1)
        advice = f"Did you mean {close[0]}?" if close else f"It also takes {', '.join(names)}"
        raise TypeError(f"{where} has no option {name!r}. {advice}")
    return keywords


def shows_options(record: type, keywords: type, *, without: str = "") -> Callable[[Function], Function]:
    """Have `help` show a function's `**options` one by one, each with its type and default."""

    def decorate(function: Function) -> Function:
        signature, types = inspect.signature(function), keywords.__annotations__
        *named, rest = signature.parameters.values()
        options = [
            inspect.Parameter(
                field.name, rest.KEYWORD_ONLY, default=field.default, annotation=types[field.name]
            )
            for field in fields(record)
            if field.default is not MISSING and field.name != without
        ]
        vars(function)["__signature__"] = signature.replace(parameters=[*named, *options])
        return function

    return decorate


def _to_seconds(record: object, *options: str, allow_zero: bool = True) -> None:
    for option in options:
        object.__setattr__(record, option, seconds(option, getattr(record, option), allow_zero=allow_zero))


def seconds(option: str, value: object, *, allow_zero: bool = True) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{option} must be a number of seconds or a timedelta, such as 60, not {value!r}")
    if not (value > 0 or (value == 0 and allow_zero)):  # NaN is neither
        least = "0 seconds or more" if allow_zero else "more than 0 seconds"
        raise ValueError(f"{option} must be {least}, not {value!r}")
    if value > LONGEST:
        raise ValueError(f"{option} must be at most 100 years, not {value!r} seconds")
    return float(value)


def whole_number(option: str, value: object, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{option} must be a whole number, not {value!r}")
    if value < least:
        raise ValueError(f"{option} must be {least} or more, not {value!r}")
    return value


def share(option: str, value: object, *, allow_all: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{option} must be a number, such as 0.1 for 10%, not {value!r}")
    if not (0 <= value < 1 or (allow_all and value == 1)):
        most = "to 1" if allow_all else "up to but not including 1"
        raise ValueError(f"{option} must be from 0 {most} (0.1 is 10%), not {value!r}")
    return float(value)


def switch(option: str, value: object) -> bool:
    # The text "false" from an environment variable is truthy.
    if not isinstance(value, bool):
        raise TypeError(f"{option} must be True or False, not {value!r}")
    return value
