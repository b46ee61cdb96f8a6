"""Copies this process's statistics to its files, from a thread, so that any worker can answer a scrape."""

import atexit
import contextlib
import logging
import os
import threading
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

from prometheus_client import Metric

from asyncguard._cache import Cache
from asyncguard._core.stats.records import Stats
from asyncguard._metrics.families import families
from asyncguard._metrics.files import Files
from asyncguard._metrics.table import Caches
from asyncguard._threads import start_thread

logger = logging.getLogger("asyncguard")

INTERVAL = 1.0


class Publisher:
    """All collectors share one, so a cache is counted once however many of them name it."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._named_by: dict[Cache, Caches] = {}
        self._failures = 0  # in a row
        self._is_stopped = False
        self._start()
        atexit.register(self._stop)
        if hasattr(os, "register_at_fork"):
            # The child must not inherit a file that is half written.
            os.register_at_fork(
                before=lambda: self._lock.acquire(),
                after_in_parent=lambda: self._lock.release(),
                after_in_child=self._leave_parent,
            )

    def add(self, caches: Caches) -> None:
        with self._lock:
            for each in caches:
                if each not in self._named_by:
                    self._named_by[each] = caches
                    # uvicorn ends a worker by raising its SIGTERM again, so `atexit` does not run there.
                    each._engine.on_closed.append(self.publish)

    def publish(self) -> None:
        """Never raises: metrics are no reason for a shutdown, or a scrape of other metrics, to fail."""
        with self._lock:
            if self._is_stopped:
                return
            try:
                snapshot = [
                    ({"cache": caches.names()[each]}, _unless_idle(each.stats()))
                    for each, caches in self._named_by.items()
                ]
                self._files.write(families(snapshot))
                self._files.drop_dead_gauges()
            except Exception:
                self._failures += 1
                # Only a failure that lasts is logged, and only once.
                if self._failures == 2:
                    logger.exception("Metrics cannot be written to %s", self._directory)
            else:
                self._failures = 0

    def totals(self) -> list[Metric]:
        return list(self._files.read_all())

    def _start(self) -> None:
        self._lock = threading.RLock()
        self._files = Files(self._directory)
        start_thread(self._run, self._files)

    def _run(self, files: Files) -> None:
        while files is self._files:  # a green thread lives on in the child of a fork
            time.sleep(INTERVAL)
            self.publish()

    def _leave_parent(self) -> None:
        """The caches count from zero again, and what they had counted stays in the parent's files."""
        self._files.close()
        self._start()

    def _stop(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self.publish()
            self._is_stopped = True
            self._files.drop_own_gauges()


def shared_publisher() -> Publisher | None:
    """None unless prometheus_client is in multiprocess mode."""
    name = os.environ.get("PROMETHEUS_MULTIPROC_DIR") or os.environ.get("prometheus_multiproc_dir")  # noqa: SIM112
    return _publisher(Path(name).absolute()) if name else None


@cache
def _publisher(directory: Path) -> Publisher:
    with contextlib.suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise ValueError(
            f"PROMETHEUS_MULTIPROC_DIR must be a writable directory, and {str(directory)!r} is not"
        )
    return Publisher(directory)


def _unless_idle(stats: Stats) -> Stats:
    """A server's main process may import the app too. It runs no loads, so its limits must not be added."""
    if any(loader.calls or loader.loads for loader in stats.loaders.values()):
        return stats
    return replace(stats, loaders={name: replace(each, limit=None) for name, each in stats.loaders.items()})
