"""Event loops whose time moves only when a test moves it."""

import asyncio
import selectors

from tests.support.clock import replace_monotonic


class Time:
    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now

    def rule_the_core(self, monkeypatch):
        replace_monotonic(monkeypatch, "asyncguard._core.", self)


class _Selector(selectors.DefaultSelector):
    def __init__(self, on_idle):
        super().__init__()
        self._on_idle = on_idle

    def select(self, timeout=None):
        if timeout != 0:
            self._on_idle(timeout)
        return super().select(0)


class VirtualLoop(asyncio.SelectorEventLoop):
    is_blocked = False  # it passes for running, as in a thread that is stuck in a blocking call

    def __init__(self, time):
        self.time = time
        super().__init__(_Selector(self._on_idle))

    def is_running(self):
        return self.is_blocked or super().is_running()

    def run_for(self, seconds):
        """Run all that is ready, and each timer that falls due within `seconds`."""
        self._until = self.time.now + seconds
        self.run_forever()

    def _on_idle(self, until_next_timer):
        if until_next_timer is not None and self.time.now + until_next_timer <= self._until:
            self.time.now += until_next_timer
        else:
            self.time.now = max(self.time.now, self._until)
            self.stop()
