"""prometheus_client's multiprocess mode: each process copies its statistics to files, from a thread, so
that any worker can answer a scrape.

`MultiProcessCollector` adds up all the files there. It takes a file's kind from the start of its name,
and the rest of the name is ours to choose. So we keep files apart from the application's, which we could
neither write a histogram's totals to, nor delete once their process seems dead.

The files of counters and histograms stay for good, so that no total falls. Those of gauges are touched at
each write, and any process deletes the ones that have not been for a while: a worker that is killed
cannot, and uvicorn has no hook for it. A worker that was only stalled makes its files again.
"""

import atexit
import contextlib
import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path

from prometheus_client import Metric
from prometheus_client.mmap_dict import MmapedDict, mmap_key
from prometheus_client.multiprocess import MultiProcessCollector

from asyncguard._cache import Cache
from asyncguard._core.stats.records import Stats
from asyncguard._metrics.families import families
from asyncguard._metrics.table import Caches
from asyncguard._threads import at_fork, start_thread
from asyncguard._tokens import new_token

logger = logging.getLogger("asyncguard")

INTERVAL = 1.0
DEAD_AFTER = 5.0

_NAME_PREFIX = "asyncguard-"
_NOT_SUMMED = {"asyncguard_redis_away": "gauge_livemax"}

Values = dict[str, float]  # by the key that a sample has in a file


class Publisher:
    """All collectors share one, so a cache is counted once however many of them name it."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._named_by: dict[Cache, Caches] = {}
        self._failures = 0  # in a row
        self._is_stopped = False
        self._start()
        atexit.register(self._stop)
        # The child must not inherit a file that is half written.
        at_fork(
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
        """Of all processes, without the application's own metrics."""
        paths = [str(path) for path in self._directory.glob(f"*_{_NAME_PREFIX}*.db")]
        return list(MultiProcessCollector.merge(paths))  # type: ignore[no-untyped-call]

    def _start(self) -> None:
        self._lock = threading.RLock()
        self._files = Files(self._directory)
        start_thread(self._run, self._files)

    def _run(self, files: "Files") -> None:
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


class Files:
    """Not thread-safe."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        # Not the process id alone: it is used again, and containers may share the directory.
        self._name = f"{_NAME_PREFIX}{os.getpid()}-{new_token()}.db"
        self._files: dict[str, _File] = {}

    def write(self, families: Iterable[Metric]) -> None:
        by_kind: defaultdict[str, Values] = defaultdict(dict)
        for family in families:
            kind = _NOT_SUMMED.get(family.name, "gauge_livesum") if family.type == "gauge" else family.type
            values = by_kind[kind]
            for key, value in _samples(family):
                former = values.get(key, 0)  # of another cache with the same namespace
                values[key] = max(former, value) if kind == "gauge_livemax" else former + value
        for kind, values in by_kind.items():
            if kind not in self._files:
                self._files[kind] = _File(self._directory / f"{kind}_{self._name}")
            self._files[kind].write(values)

    def drop_dead_gauges(self) -> None:
        for path in self._directory.glob(f"gauge_*_{_NAME_PREFIX}*.db"):
            with contextlib.suppress(FileNotFoundError, PermissionError):  # gone already, or another user's
                if time.time() - path.stat().st_mtime > DEAD_AFTER:
                    path.unlink()

    def drop_own_gauges(self) -> None:
        self.close()
        for path in self._directory.glob(f"gauge_*_{self._name}"):
            path.unlink(missing_ok=True)

    def close(self) -> None:
        for file in self._files.values():
            file.close()


class _File:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._map: MmapedDict | None = None
        self._written: Values = {}

    def write(self, values: Values) -> None:
        # A key cannot be taken out of a file.
        if self._map is None or not self._written.keys() <= values.keys() or not self._touch():
            self._replace(values)
        else:
            _write(self._map, {key: new for key, new in values.items() if new != self._written.get(key)})
        self._written = values

    def close(self) -> None:
        if self._map is not None:
            self._map.close()  # type: ignore[no-untyped-call]
            self._map = None

    def _touch(self) -> bool:
        try:
            os.utime(self._path)
        except FileNotFoundError:
            return False
        return True

    def _replace(self, values: Values) -> None:
        """In one step, as a scrape that met a file half made would fail, or see its counters at zero."""
        self.close()
        draft = self._path.with_suffix(".draft")
        draft.unlink(missing_ok=True)
        with contextlib.closing(_open(draft)) as file:
            _write(file, values)
        draft.replace(self._path)
        self._map = _open(self._path)


def _open(path: Path) -> MmapedDict:
    return MmapedDict(str(path))  # type: ignore[no-untyped-call]


def _write(file: MmapedDict, values: Values) -> None:
    for key, value in values.items():
        file.write_value(key, value, 0.0)  # type: ignore[no-untyped-call]


def _samples(family: Metric) -> Iterator[tuple[str, float]]:
    """In a file a bucket does not include those below it, and a histogram has no count."""
    below = 0.0
    for name, labels, value, *_ in family.samples:
        key = _key(family.name, name, tuple(labels.items()), family.documentation)
        if family.type != "histogram" or name.endswith("_sum"):
            yield key, value
        elif name.endswith("_bucket"):
            yield key, value - below
            below = 0 if labels["le"] == "+Inf" else value


@lru_cache(maxsize=2**16)
def _key(family: str, name: str, labels: tuple[tuple[str, str], ...], description: str) -> str:
    return mmap_key(family, name, [label for label, _ in labels], [text for _, text in labels], description)
