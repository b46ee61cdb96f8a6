"""Judges differences under test. A test is over within any grace, so order counts here, and not time.

    forgotten:  write ... read ... | write, invalidate |     the call that invalidates began after the read
    racing:     | write ...... read ...... invalidate |      it was under way, in another task or thread

So a difference notes the calls that are under way elsewhere. If its entry is then invalidated, it is
excused provided that one of those calls is still under way and has moved on. All others are mismatches.
"""

import asyncio
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from asyncguard._core.memory.history import History
from asyncguard._verify.verdict import Hit

# These outlast the calls that they run.
_RUNNERS = sys.stdlib_module_names | {"_pytest", "anyio", "asyncguard", "pluggy", "pytest_asyncio"}
_INVALIDATING = ("invalidate", "refresh", "clear")


class _Difference(NamedTuple):
    hit: Hit
    calls: dict[FrameType, int]  # with where each stood


class Referee:
    def __init__(self) -> None:
        self.is_on = False
        self._around: set[FrameType] = set()
        self._open: dict[str, _Difference] = {}  # by the entry's id
        self._mismatches: list[str] = []
        self._lock = threading.RLock()

    def switch(self, is_on: bool) -> None:
        self.is_on, self._around = is_on, own_calls() if is_on else set()

    def note(self, hit: Hit, readers_calls: set[FrameType], loop: asyncio.AbstractEventLoop | None) -> None:
        calls = _calls_under_way(loop) - readers_calls - self._around
        writers = {call: call.f_lasti for call in calls if _may_write(call)}
        with self._lock:
            # Asked last: a writer that is missing from `calls` because it has ended, has invalidated.
            if not hit.is_invalidated_here():
                self._open.setdefault(hit.entry.id, _Difference(hit, writers))
                _LOOPS.update([loop] if loop else [])

    def on_invalidation(self) -> None:
        with self._lock:
            for id, (hit, calls) in list(self._open.items()):
                if hit.is_invalidated_here():
                    del self._open[id]
                    going_on = calls.keys() & _calls_under_way(asyncio._get_running_loop())
                    if not any(call.f_lasti != calls[call] or _is_invalidating(call) for call in going_on):
                        self._mismatches.append(hit.report())

    def conclude(self) -> str | None:
        """Describe the mismatches since the last call, if there are any."""
        with self._lock:
            found = [*self._mismatches, *(hit.report() for hit, _ in self._open.values())]
            self._mismatches, self._open = [], {}
            _LOOPS.clear()
        advice = "A second load gave another value. Invalidate after each write that changes it."
        return "\n".join([*dict.fromkeys(found), advice]) if found else None


REFEREE = Referee()
_LOOPS: set[asyncio.AbstractEventLoop] = set()  # of the readers, as a thread may invalidate for a task


class WatchedHistory(History):
    def record(self, *args: Any, **kwargs: Any) -> bool:
        is_full = super().record(*args, **kwargs)
        REFEREE.on_invalidation()
        return is_full


def own_calls() -> set[FrameType]:
    return set(_stack(sys._getframe()))


def _calls_under_way(loop: asyncio.AbstractEventLoop | None) -> set[FrameType]:
    calls = {call for innermost in sys._current_frames().values() for call in _stack(innermost)}
    # A blocking reader in a worker thread does not know the loop of the app, but the loop's thread does.
    running = [call.f_locals.get("self") for call in calls if call.f_code.co_name == "run_forever"]
    for each in {loop, *running, *_LOOPS.copy()}:
        for task in asyncio.all_tasks(each) if isinstance(each, asyncio.AbstractEventLoop) else ():
            awaited: Any = task.get_coro()
            while (call := getattr(awaited, "cr_frame", None)) is not None:
                calls.add(call)
                awaited = awaited.cr_await
    return calls


def _stack(call: FrameType | None) -> Iterator[FrameType]:
    while call is not None:
        yield call
        call = call.f_back


def _package(call: FrameType) -> str:
    return str(call.f_globals.get("__name__")).partition(".")[0]


def _is_invalidating(call: FrameType) -> bool:
    return _package(call) == "asyncguard" and call.f_code.co_name.startswith(_INVALIDATING)


def _may_write(call: FrameType) -> bool:
    """A test's own body is under way throughout, so it proves nothing."""
    is_applications = _package(call) not in _RUNNERS and not call.f_code.co_name.startswith("test")
    return is_applications or _is_invalidating(call)
