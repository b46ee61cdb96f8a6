"""Module-level functions, async or plain, run in real processes."""

import asyncio
import inspect
import multiprocessing
import os
import pickle
import sys
import threading
import traceback
from contextlib import ExitStack, contextmanager

from .events import Event
from .service import Service
from .waiting import PATIENCE

# Imported once by the fork server, if this process uses them, instead of once by each worker.
_SLOW_IMPORTS = (__name__, "asyncguard", "redis.asyncio", "pytest", "hypothesis", "pydantic")
_READY = "ready"


class WorkerDied(Exception):
    """The process ended without a result."""


class Worker(Service):
    """Runs `function(*args, **kwargs)` in a process that is killed when the `with` block ends."""

    def __init__(self, function, /, *args, **kwargs):
        super().__init__()
        self._call = (function, args, kwargs)
        self._outcome = None

    @property
    def pid(self):
        return self._process.pid

    def start(self):
        _start_together([self])

    def result(self, *, within=PATIENCE):
        """Block until the function has ended, then return its value or raise its exception."""
        if self._outcome is None:
            self._outcome = self._receive(within)
        value, error = self._outcome
        if error is not None:
            raise error
        return value

    def kill(self):
        self._process.kill()
        self._process.join()

    def _launch(self, go):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([name for name in _SLOW_IMPORTS if name in sys.modules])
        self._reports, writer = context.Pipe(duplex=False)
        self._cleanup.enter_context(self._reports)
        with writer:
            self._process = context.Process(target=_work, args=(*self._call, go, writer), daemon=True)
            self._process.start()
        self._cleanup.callback(self.kill)

    def _receive(self, within):
        if not self._reports.poll(within):
            raise TimeoutError(f"worker {self.pid} did not answer within {within} s")
        try:
            return self._reports.recv()
        except EOFError:
            self._process.join(PATIENCE)
            raise WorkerDied(f"worker {self.pid} exited with status {self._process.exitcode}") from None


class Fleet(list):
    """Workers that began together."""

    def results(self, *, within=PATIENCE):
        return [worker.result(within=within) for worker in self]


@contextmanager
def fleet(size, function, /, *args, **kwargs):
    """Yield `size` workers, which all call the function at the same moment."""
    with ExitStack() as cleanup:
        workers = Fleet(Worker(function, *args, **kwargs) for _ in range(size))
        for worker in workers:
            cleanup.callback(worker.close)
        _start_together(workers)
        yield workers


def _start_together(workers):
    go = Event()
    for worker in workers:
        worker._launch(go)
    for worker in workers:
        worker._receive(PATIENCE)
    go.set()


def _work(function, args, kwargs, go, reports):
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    reports.send(_READY)
    go.wait_sync()
    try:
        value = function(*args, **kwargs)
        reports.send((asyncio.run(value) if inspect.iscoroutine(value) else value, None))
    except BaseException as error:
        reports.send((None, _portable(error)))


def _exit_with_parent():
    multiprocessing.parent_process().join()
    os._exit(1)


def _portable(error):
    """Pickling drops a traceback, and cannot rebuild every exception."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(repr(error))
    copy.add_note(f"In worker {os.getpid()}:\n{''.join(traceback.format_exception(error))}")
    return copy
