"""An object that lives in a process of its own, on a running event loop."""

import asyncio
import multiprocessing
import traceback

import uvloop

from tests.support import Worker
from tests.support.service import Service

from .results import CheckFailed


class Remote(Service):
    """`ask("name", ...)` awaits that method of a copy of `subject`, and returns or raises the result."""

    def __init__(self, subject, *, deadline, run_loop=uvloop.run):
        super().__init__()
        self._subject, self._deadline, self._run_loop = subject, deadline, run_loop

    def start(self):
        self._pipe, far_end = multiprocessing.Pipe()
        self._cleanup.enter_context(self._pipe)
        with far_end:
            self._cleanup.enter_context(Worker(_serve, self._subject, far_end, self._run_loop))

    def ask(self, method, *arguments):
        self.tell(method, *arguments)
        return self.answer()

    def tell(self, method, *arguments):
        self._pipe.send((method, arguments))

    def answer(self):
        if not self._pipe.poll(self._deadline):
            raise CheckFailed(f"no answer in {self._deadline} s")
        value, error = self._pipe.recv()
        if error is not None:
            raise error
        return value


def _serve(subject, pipe, run_loop):
    async def obey():
        while True:
            method, arguments = await asyncio.to_thread(pipe.recv)
            try:
                pipe.send((await getattr(subject, method)(*arguments), None))
            except Exception as error:
                pipe.send((None, _portable(error)))

    run_loop(obey())


def _portable(error):
    """A peer's exception class may not survive pickling, and the parent should not import it."""
    is_ours = type(error).__module__.startswith("benchmarks.")
    copy = error if is_ours else CheckFailed(f"raised {type(error).__name__}")
    copy.add_note("".join(traceback.format_exception(error)))
    return copy
