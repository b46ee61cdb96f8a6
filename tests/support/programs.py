"""External programs that cannot outlive this process."""

import os
import signal
import subprocess
from contextlib import suppress

from .waiting import PATIENCE, eventually_sync

# Its input ends when we do, even by SIGKILL. HUP is ignored because the kernel sends it
# to an orphaned group that has a frozen member.
_WATCHDOG = "trap '' HUP; read _; kill -s KILL 0"


class Program:
    """A command, in a process group of its own with a watchdog and whatever it starts."""

    def __init__(self, command, **popen_options):
        self._watchdog = subprocess.Popen(["sh", "-c", _WATCHDOG], stdin=subprocess.PIPE, process_group=0)
        try:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, process_group=self._watchdog.pid, **popen_options
            )
        except BaseException:
            self._watchdog.communicate()
            raise

    @property
    def running(self):
        return self._process.poll() is None

    def wait_until(self, is_ready):
        eventually_sync(lambda: not self.running or is_ready(), within=PATIENCE)
        if not self.running:
            raise RuntimeError(f"{self._process.args} exited with status {self._process.returncode}")

    def send_signal(self, number):
        self._process.send_signal(number)

    def stop(self, *, grace=5):
        """Ask it to shut down, and kill what is left after `grace` seconds."""
        try:
            self.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(grace)
        finally:
            self.kill()

    def kill(self):
        if self._watchdog.returncode is None:  # Until it is reaped, the group's id cannot be reused.
            os.killpg(self._watchdog.pid, signal.SIGKILL)
            self._watchdog.communicate()
        self._process.wait()
