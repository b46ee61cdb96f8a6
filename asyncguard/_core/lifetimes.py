"""How long an entry is fresh, stale and kept. Jitter and `settle` only ever shorten these."""

import math
import re
import time
from email.utils import mktime_tz, parsedate_tz
from time import monotonic
from typing import NamedTuple

from msgspec.structs import replace

from asyncguard._core.entry import Entry
from asyncguard._options import LoadOptions, seconds
from asyncguard._tokens import random_share

_NULL_TTL = 300.0
_ROUNDING = 1e-5
REST = 1.0  # after a failed reload, the old value is served this long before the next try
_LONGEST_REST = 3600.0  # whatever an upstream asks for
_MOST_CAUSES = 8
MOST_SKEW = 2.0  # between the clocks of two healthy processes
_MOST_AT_ONCE = 100
_INSTANT = 0.5


class Lifetime(NamedTuple):
    """Seconds. The last three count from the end of `fresh`."""

    fresh: float
    stale_while_revalidate: float = 0.0
    stale_if_error: float = 0.0
    keep: float = 0.0  # for revalidation only
    renew_early: bool = True


class LifetimeRule:
    """The lifetime that a function's or rule's options give each value."""

    def __init__(self, options: LoadOptions) -> None:
        self._windows = options.stale_while_revalidate, options.stale_if_error
        self._ttl = options.ttl if callable(options.ttl) else self._lifetime(options.ttl)
        absent = _NULL_TTL if options.null_ttl is None else options.null_ttl
        if isinstance(self._ttl, Lifetime):
            absent = min(absent, self._ttl.fresh)
        self._absent = self._lifetime(absent)._replace(renew_early=False)

    def of(self, value: object) -> Lifetime:
        """A `ttl` function never sees None."""
        if value is None:
            return self._absent
        if isinstance(self._ttl, Lifetime):
            return self._ttl
        return self._lifetime(seconds("the result of the ttl function", self._ttl(value)))

    def trim(self, entry: Entry, value: object) -> Entry:
        """An earlier release, or another function with the same key, may have had longer lifetimes.

        A `ttl` function is not asked again, as its answer may depend on when it is asked.
        """
        lifetime = self._absent if entry.payload is None else self._ttl
        if type(lifetime) is not Lifetime or entry.error_until <= entry.stored_at + lifetime.fresh:
            return entry  # as nearly every hit does, which this spares a call
        return trimmed(entry, lifetime)

    def _lifetime(self, fresh: float) -> Lifetime:
        return Lifetime(fresh, *self._windows) if fresh else Lifetime(0)


def expiry_times(
    lifetime: Lifetime, now: float, jitter: float, load_time: float, ends_at: float
) -> tuple[float, float, float, float, float]:
    """Give an entry's `renew_at`, `fresh_until`, `stale_until`, `error_until` and `kept_until`."""
    fresh, while_revalidating, if_error, keep, renew_early = lifetime
    if now + fresh > ends_at:
        # With no jitter: what is loaded again before then would only end there too.
        return ends_at, ends_at, ends_at, ends_at, ends_at
    fresh *= 1 - jitter * random_share()
    fresh_until = now + fresh
    # Early enough that a load like the last one ends in time, and never in the first half.
    lead = 3 * load_time
    lead = 0 if not renew_early else fresh / 20 if lead < fresh / 20 else min(fresh / 2, lead)
    if not (while_revalidating or if_error or keep):
        return fresh_until - lead, fresh_until, fresh_until, fresh_until, fresh_until
    stale_until = min(fresh_until + while_revalidating, ends_at)
    error_until = max(stale_until, min(fresh_until + if_error, ends_at))
    kept_until = max(error_until, min(fresh_until + keep, ends_at))
    return fresh_until - lead, fresh_until, stale_until, error_until, kept_until


def trimmed(entry: Entry, lifetime: Lifetime) -> Entry:
    fresh_until = entry.stored_at + lifetime.fresh + _ROUNDING
    if entry.error_until <= fresh_until:
        return entry
    stale_until = min(entry.stale_until, fresh_until + lifetime.stale_while_revalidate)
    error_until = min(entry.error_until, max(stale_until, fresh_until + lifetime.stale_if_error))
    if entry.fresh_until <= fresh_until:
        is_same = (stale_until, error_until) == (entry.stale_until, entry.error_until)
        return entry if is_same else replace(entry, stale_until=stale_until, error_until=error_until)
    return replace(
        entry,
        renew_at=min(entry.renew_at, fresh_until),
        fresh_until=fresh_until,
        stale_until=stale_until,
        error_until=error_until,
    )


def milliseconds(duration: float) -> int:
    return math.ceil(duration * 1000)


def is_client_error(error: BaseException) -> bool:
    """A 4xx is an answer, so no stale value may hide it. But 408 and 429 only say "not now"."""
    status = status_of(error) or 0
    return 400 <= status < 500 and status not in (408, 429)


def rest_after(error: BaseException | None) -> float:
    """Seconds until the next try. An upstream's `Retry-After` counts also if its error was wrapped."""
    for _ in range(_MOST_CAUSES):
        if error is None:
            break
        try:
            if retry_after := (headers := _headers_of(error)).get("retry-after"):
                return min(max(REST, _seconds_until(retry_after, headers.get("date", ""))), _LONGEST_REST)
        except Exception:  # Neither a bad header nor an odd error class may fail the call.
            break
        error = error.__cause__
    return REST


def _headers_of(error: BaseException) -> dict[str, str]:
    """Starlette, aiohttp and urllib keep them on the error, httpx and requests on its response."""
    headers = getattr(error, "headers", None) or getattr(getattr(error, "response", None), "headers", None)
    return {name.lower(): str(value).strip() for name, value in (headers or {}).items()}


def _seconds_until(retry_after: str, date: str) -> float:
    """A date counts from the response's own `Date`, as the upstream's clock may differ from ours."""
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after):
        return float(retry_after)
    if (then := parsedate_tz(retry_after)) is None:
        return 0
    return mktime_tz(then) - (mktime_tz(sent) if (sent := parsedate_tz(date)) else time.time())


def is_timeout(error: BaseException) -> bool:
    """By name, as pools, drivers and HTTP clients each have their own class for it."""
    return any("Timeout" in cls.__name__ or "QueryCanceled" in cls.__name__ for cls in type(error).__mro__)


def status_of(error: BaseException) -> int | None:
    """Where Starlette, aiohttp, httpx, requests and Werkzeug keep it."""
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status", "code"):
            if isinstance(status := getattr(holder, name, None), int):
                return status
    return None


class Clock:
    """The clock of entries. It follows Redis's, so that hosts whose clocks differ agree on expiry."""

    def __init__(self) -> None:
        self.offset = time.time() - monotonic()

    def now(self) -> float:
        return monotonic() + self.offset

    def observe(self, reading: float, asked: float, answered: float) -> None:
        """Move no further than needed to agree with a `reading` taken between two monotonic times."""
        self.offset = min(max(self.offset, reading - answered), reading - asked)


class Waves:
    """Spreads the second wave of loads that follows a wide invalidation.

    All that is loaded within `settle` of an invalidation ends with it. After a tag with many entries, or a
    `clear`, they would all be loaded again at that one instant.
    """

    def __init__(self, settle: float) -> None:
        self._settle = settle
        self._sizes: dict[int, int] = {}  # by the instant at which they end

    def end_of_next(self, settles_at: float, now: float) -> float:
        """When the next entry ends that is loaded under a tag which settles then."""
        if settles_at <= now:
            return settles_at
        instant = int(settles_at / _INSTANT)
        if instant not in self._sizes:
            self._sizes = {at: size for at, size in self._sizes.copy().items() if at >= now // _INSTANT}
        size = self._sizes[instant] = self._sizes.get(instant, 0) + 1
        return settles_at if size <= _MOST_AT_ONCE else settles_at + self._settle * random_share()
