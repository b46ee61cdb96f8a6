"""The package's time, which a test moves on. So a lifetime can be too long for a slow machine to outlast."""

import sys
import time

from asyncguard._core.lifetimes import Clock


class SkippingClock:
    """Entries and copies age by each `skip`. A loop's timers and Redis's own expiry do not."""

    def __init__(self, monkeypatch):
        self._skipped = 0
        observe = Clock.observe
        monkeypatch.setattr(
            Clock, "observe", lambda clock, reading, *times: observe(clock, reading + self._skipped, *times)
        )
        replace_monotonic(monkeypatch, "asyncguard.", lambda: time.monotonic() + self._skipped)

    def skip(self, seconds):
        self._skipped += seconds


def replace_monotonic(monkeypatch, prefix, monotonic):
    """In each module under the prefix that has imported it."""
    for name, module in list(sys.modules.items()):
        if name.startswith(prefix) and vars(module).get("monotonic") is time.monotonic:
            monkeypatch.setattr(module, "monotonic", monotonic)
