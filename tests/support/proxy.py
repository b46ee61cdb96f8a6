"""A network that is slow or broken, in front of one of our servers."""

import multiprocessing

from .ports import HOST, reserved_port
from .relay import run_relay
from .service import Service
from .waiting import PATIENCE
from .workers import Worker


class Proxy(Service):
    """Runs in its own process, so it neither needs the caller's event loop nor competes with it.

    Each change is in effect by the time that its call returns.
    """

    def __init__(self, port, *, delay=0):
        super().__init__()
        self._upstream_port = port
        self._delay = delay

    @property
    def url(self):
        return f"redis://{HOST}:{self.port}/0"

    @property
    def delay(self):
        """Seconds for which each reply is held back. Requests reach the server at once."""
        return self._delay

    @delay.setter
    def delay(self, seconds):
        self._order("set_delay", seconds)
        self._delay = seconds

    def start(self):
        enter = self._cleanup.enter_context
        self.port = enter(reserved_port())
        self._control, relay_end = map(enter, multiprocessing.Pipe())
        self._relay = enter(Worker(run_relay, self.port, self._upstream_port, relay_end))
        self._order("set_delay", self._delay)

    def cut(self):
        """Close every connection, and lose the replies held back. New connections work."""
        self._order("cut")

    def blackhole(self):
        """Silently drop all traffic, on open connections and on new ones."""
        self._order("blackhole")

    def heal(self):
        """Let new connections work. Silenced ones have lost bytes, so they stay silent until `cut`."""
        self._order("heal")

    def _order(self, *order):
        self._control.send(order)
        if not self._control.poll(PATIENCE):
            self._relay.result(within=0)  # Raises whatever stopped it.
        self._control.recv()
