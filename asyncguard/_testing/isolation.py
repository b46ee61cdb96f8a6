"""Takes every cache in the process off Redis, for tests."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Protocol
from weakref import WeakSet

from asyncguard._options import switch
from asyncguard._sync.portal import LOADERS
from asyncguard._verify.referee import REFEREE


class Restartable(Protocol):
    def restart(self) -> None:
        """Start empty and count from zero, in the mode that is now in force."""


class Isolation:
    """A cache asks for `mode` whenever it is configured, so it also holds in the app's lifespan."""

    def __init__(self) -> None:
        self.mode: bool | None = None  # whether isolated caches store anything; None if not isolated
        self.has_filters = True
        self._caches: WeakSet[Restartable] = WeakSet()

    def watch(self, cache: Restartable) -> None:
        self._caches.add(cache)

    def switch(self, mode: bool | None, *, verify: bool = False, filters: bool = True) -> None:
        if mode is None and self.mode is None:
            return
        # A job that a sync test has started must not carry that test's rows on, least of all to Redis.
        LOADERS.end_tasks()
        self.mode, self.has_filters = mode, filters
        REFEREE.switch(verify)
        for cache in list(self._caches):
            cache.restart()


ISOLATION = Isolation()


@contextmanager
def failing_on_mismatches() -> Iterator[None]:
    """An error from the block stands, and gets the mismatches as a note: they are its likely cause."""
    __tracebackhide__ = True
    try:
        yield
    except BaseException as error:
        if (mismatches := REFEREE.conclude()) is not None:
            error.add_note(mismatches)
        raise
    if (mismatches := REFEREE.conclude()) is not None:
        raise AssertionError(mismatches)


@contextmanager
def isolated(*, enabled: bool = True, verify: bool = False, filters: bool = True) -> Iterator[None]:
    """Inside, every cache starts empty and uses no Redis.

    In `unittest`, call `self.enterContext(isolated())` in `setUp`.

    Args:
        enabled: False stores nothing, like the fixture `no_caching`.
        verify: True loads every hit again, like `verified_caches`. The block ends with an `AssertionError`
            if one was outdated.
        filters: False has every filter let every id through, like `no_filters`.
    """
    former, verified, had_filters = ISOLATION.mode, REFEREE.is_on, ISOLATION.has_filters
    ISOLATION.switch(
        switch("enabled", enabled), verify=switch("verify", verify), filters=switch("filters", filters)
    )
    try:
        with failing_on_mismatches() if verify else nullcontext():
            yield
    finally:
        ISOLATION.switch(former, verify=verified, filters=had_filters)
