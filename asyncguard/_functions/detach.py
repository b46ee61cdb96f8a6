"""Runs a load in a task of its own, where its caller should not or cannot wait for its end.

Only for an async loader that needs nothing of a request: all its arguments are values in the key.
"""

import asyncio
from typing import Any

from asyncguard._core.context.partition import follows_context
from asyncguard._core.context.transactions import TRANSACTIONS
from asyncguard._core.engine import Engine
from asyncguard._core.lifetimes import is_client_error
from asyncguard._core.load import Load
from asyncguard._core.request import Found
from asyncguard._core.scheduling import together
from asyncguard._core.store import Change
from asyncguard._functions.loader import Run, run_async


class LoadStopped(Exception):
    """The cache has closed, or the loader has reached for its caller's session. That caller starts again."""


def should_detach(engine: Engine, run: Run, arguments: tuple[Any, ...]) -> bool:
    """If a former value can stand in for it, or if an earlier load of its key has outlasted its caller.

    Never if it would outlive the lifespan, if the caller could change what it loads, or if it uses
    a session that it has not opened.
    """
    now, policy = engine.clock.now(), run.loads[0].request.policy
    if policy.borrowing.is_known:
        return False
    has_windows = policy.options.stale_while_revalidate or policy.options.stale_if_error
    can_be_spared = has_windows and all(load.former.hides_errors(now) for load in run.loads)
    if not can_be_spared and not any(load.request.key in policy.slow_keys for load in run.loads):
        return False
    try:
        hash(arguments)
    except TypeError:
        return False
    return follows_context(engine.partition) and not engine.jobs.are_stopped


async def serve_former_now(engine: Engine, run: Run) -> Any:
    """`stale_while_revalidate`: the caller that reloads gets the former value too."""
    now = engine.clock.now()
    value = _serve(run, [load.former.as_answer(now) for load in run.loads])  # first, as a task may be eager
    _Detached(engine, run, has_caller=False)
    return value


async def run_detached(engine: Engine, run: Run) -> Any:
    """Wait for the load, but if it hangs, serve the former value under `stale_if_error`."""
    detached = _Detached(engine, run, has_caller=True)
    try:
        if all(load.former.hides_errors(engine.clock.now()) for load in run.loads):
            await asyncio.wait([detached.task], timeout=run.loads[0].request.policy.limit.throttle.hang)
            formers = None if detached.task.done() else await _formers(run)
            if formers is not None and not detached.task.done():
                return _serve(run, formers)
        await asyncio.wait([detached.task])
        return detached.result()
    finally:
        detached.leave()
        for load in run.loads:
            load.answer_caller(None)  # unless it has its answer


async def on_unheard_error(engine: Engine, invalidations: list[Change], error: Exception) -> None:
    """A 4xx is an answer that no caller would hear, so the former values go and the next caller asks."""
    if not is_client_error(error):
        raise error
    await engine.tiers.change(invalidations)


class _Detached:
    def __init__(self, engine: Engine, run: Run, *, has_caller: bool) -> None:
        self._engine = engine
        self._has_caller = has_caller
        self._borrowing = run.loads[0].request.policy.borrowing
        self._value: Any = None
        self._error: Exception | None = None
        run.loads[0].is_detached = True
        self.task = engine.jobs.spawn(self._run(run))
        self.task.add_done_callback(lambda _: run.abandon())  # if it is cancelled before it starts

    def leave(self) -> None:
        self._has_caller = False

    def result(self) -> Any:
        if self.task.cancelled() and self._engine.jobs.are_stopped:
            raise LoadStopped
        self.task.result()
        if self._borrowing.is_known:  # Its loader was stopped, whatever it then made of the error.
            raise LoadStopped
        if self._error is not None:
            raise self._error
        return self._value

    async def _run(self, run: Run) -> None:
        TRANSACTIONS.set(())  # What its caller goes on to write is nothing to it.
        try:
            self._value = await run_async(run)
        except Exception as error:
            if self._has_caller or self._borrowing.is_known:
                self._error = error
            else:
                formers = [load.request for load in run.loads if load.former.entry is not None]
                await on_unheard_error(
                    self._engine, [each.policy.invalidation(each.key) for each in formers], error
                )


async def _formers(run: Run) -> list[Found] | None:
    """None unless every key still has one: they may have been invalidated while the caller waited."""
    found: dict[Load, Found | None] = {}
    await together(run.loads, lambda load: load.tiers.stale_value(load.request), found.__setitem__)
    formers = [former for load in run.loads if (former := found[load]) is not None]
    return formers if len(formers) == len(found) else None


def _serve(run: Run, formers: list[Found]) -> Any:
    counters = run.loads[0].request.policy.counters
    for load, former in zip(run.loads, formers, strict=True):
        load.answer_caller(former)
        counters.count_answer(former.source, former.is_stale)
    return run.answer([former.value for former in formers])
