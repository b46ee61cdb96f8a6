"""How the workers of one server learn of each other's writes when their cache has no Redis.

Each write appends a byte to a file that they share. Its size, less this process's own bytes, then changes
with every write of another, where a modification time would miss one that an own write had followed.
"""

import logging
import os
import stat
import sys
import tempfile
import threading
import time
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

from asyncguard._bounded import Once

logger = logging.getLogger("asyncguard")

_LARGEST = 1 << 20
_UNUSED_AFTER = 86_400
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
_ADVICE = "Give the cache a Redis URL, so that all workers see a write at once"


class SharedFile:
    """One for all the caches of a process that have one namespace."""

    def __init__(self, name: str) -> None:
        folder = _private_folder()
        self._path = None if folder is None else folder / name
        self._own = 0
        self._times_blind = 0
        self._logged = Once()
        self._lock = threading.RLock()

    def tell(self) -> None:
        with self._lock:
            if self._path is None:
                return
            try:
                self._append(self._path)
            except OSError as error:
                if _is_worker() and self._logged.is_new("tell"):
                    logger.warning("Other workers cannot be told of a write (%s). %s", error, _ADVICE)

    def news(self) -> int:
        """A number that changes when another worker has written, or may have."""
        with self._lock:
            if self._path is not None:
                try:
                    return self._path.lstat().st_size - self._own
                except OSError:  # Nobody has written yet.
                    return -self._own
            self._times_blind += _is_worker()
            return self._times_blind

    def advise(self) -> None:
        if self._logged.is_new("news"):
            cause = "has written" if self._path else "may have written, which no writable folder can tell"
            logger.warning("Another worker %s, so this one drops all that it has cached. %s", cause, _ADVICE)

    def _append(self, path: Path) -> None:
        _make_private(path.parent)  # anew, as a cleaner may have removed it, and anybody made another
        file = os.open(path, _APPEND, 0o600)
        try:
            self._own += os.write(file, b".")
            size = os.fstat(file).st_size
            if size > _LARGEST:
                os.ftruncate(file, 1)  # which every worker takes for a write
        finally:
            os.close(file)
        if size == 1:
            _remove_unused(path.parent)


def shared_file(namespace: str) -> SharedFile:
    """Workers have one parent and one command line. So do those of pytest-xdist, which share nothing."""
    server = os.getppid(), sys.argv, os.environ.get("PYTEST_XDIST_WORKER"), namespace
    return _shared_file(sha256(ascii(server).encode()).hexdigest()[:32], os.getpid())


@cache
def _shared_file(name: str, pid: int) -> SharedFile:
    return SharedFile(name)


def _private_folder() -> Path | None:
    # A container with a read-only file system still has /dev/shm.
    for parent in (tempfile.gettempdir, lambda: "/dev/shm"):
        with suppress(OSError):
            return _make_private(Path(parent(), f"asyncguard-{os.geteuid() if os.name == 'posix' else ''}"))
    return None


def _make_private(folder: Path) -> Path:
    """Refuse one that another user has made or can write to: a link in it could lead to any file of ours."""
    with suppress(FileExistsError):
        folder.mkdir(0o700)
    found = folder.lstat()
    is_ours = os.name != "posix" or (found.st_uid == os.geteuid() and not found.st_mode & 0o077)
    if not (stat.S_ISDIR(found.st_mode) and is_ours and os.access(folder, os.W_OK)):
        raise PermissionError(f"{folder} is not a private folder that this user can write to")
    return folder


def _remove_unused(folder: Path) -> None:
    for path in folder.iterdir():
        with suppress(OSError):
            # Not only by the clock, which a test may have moved.
            if path.lstat().st_mtime < min(time.time(), folder.lstat().st_mtime) - _UNUSED_AFTER:
                path.unlink()


def _is_worker() -> bool:
    processes = sys.modules.get("multiprocessing")
    return "gunicorn" in sys.modules or (processes is not None and processes.parent_process() is not None)
