"""The one path on which a user's loader runs: for one key or a batch, async or blocking.

The core gives a caller loads. A `Run` is one call of the loader for those loads, made in the caller's
own task or thread, and it ends each load with what that call has returned or raised.
"""

import inspect
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from types import CoroutineType
from typing import Any, Protocol, TypeAlias

from msgspec.structs import replace

from asyncguard._bounded import BoundedDict
from asyncguard._core.commit import commit, refuse
from asyncguard._core.context.choices import (
    Choices,
    ChosenTerms,
    choices_of_call,
    keep_apart,
    report_later,
    who_chooses_later,
)
from asyncguard._core.context.nesting import always, doubt_loads, has_written
from asyncguard._core.engine import Engine
from asyncguard._core.lifetimes import LifetimeRule
from asyncguard._core.load import Load
from asyncguard._core.policy import Policy
from asyncguard._core.request import Found, Request
from asyncguard._core.stats.records import Unstored
from asyncguard._core.tags import Tags
from asyncguard._core.variants import Terms
from asyncguard._functions.effects import Effects
from asyncguard._functions.not_found import NotFound, disown
from asyncguard._functions.ports import Databases
from asyncguard._keys import ResultTags, TooManyTags
from asyncguard._options import LoadOptions
from asyncguard._sync.bridge import Blocked, run_engine
from asyncguard._sync.portal import PORTAL
from asyncguard._threads import call_soon

Args: TypeAlias = tuple[Any, ...]
Kwargs: TypeAlias = dict[str, Any]

_MOST_CHOICES = 1024


class Run(Protocol):
    effects: Effects

    @property
    def loads(self) -> Sequence[Load]:
        """The loader runs inside the first."""

    def call(self) -> Any: ...

    def commit(self, result: Any) -> Coroutine[Any, Any, Any]: ...

    async def fail(self, error: Exception) -> Any: ...

    def answer(self, values: list[Any]) -> Any:
        """Give the caller these, one for each load, in place of the loader's."""

    def abandon(self) -> None: ...


async def run_async(run: Run) -> Any:
    try:
        with run.loads[0]:
            try:
                result = run.call()
                if type(result) is CoroutineType or inspect.isawaitable(result):
                    result = await result
            except Exception:  # which may stand for None, or be shared
                await run.effects.databases.ask_after_load(run.effects.connections)
                raise
            if run.effects.connections:
                await run.effects.databases.ask_after_load(run.effects.connections)
    except Exception as error:
        return await run.fail(error)
    except BaseException:
        run.abandon()
        raise
    return await run.commit(result)


def run_blocking(engine: Engine, run: Run) -> Any:
    try:
        with run.loads[0]:
            try:
                result = _refuse_coroutine(run.call())
            finally:
                run.effects.databases.ask_after_blocking_load(run.effects.connections)
    except Exception as error:
        return run_engine(engine, run.fail(error))
    except BaseException:
        call_soon(run.loads[0].loop, run.abandon)
        raise
    return run_engine(engine, run.commit(result))


class Loader:
    """What the options make of a loader's values and errors."""

    def __init__(
        self,
        engine: Engine,
        databases: Databases,
        policy: Policy,
        options: LoadOptions,
        result_tags: ResultTags | None = None,
    ) -> None:
        self.engine = engine
        self.databases = databases
        self.policy = policy
        self.not_found = NotFound.of(options)
        self.count_memory_hit = policy.counters.memory_hits.add
        self.lifetimes = LifetimeRule(options)
        self._result_tags = result_tags
        keep_apart(policy)
        self.terms = replace(policy.terms, trim=self.lifetimes.trim)
        self.chosen_terms: BoundedDict[tuple[str | None, Choices], Terms] = BoundedDict(_MOST_CHOICES)

    def answer(self, value: Any) -> Any:
        if value is None and self.not_found is not None:
            self.not_found.throw()
        return value

    @contextmanager
    def absent_as_none(self) -> Iterator[None]:
        """Swallow the exception that stands for None."""
        try:
            yield
        except Exception as error:
            if self.not_found is None or not self.not_found.matches(error):
                raise

    def choices(self, given: Choices) -> Choices:
        """What the sessions of a call have chosen: those that it is given, and those around it."""
        return choices_of_call(self.engine.options, self.policy, given)

    def terms_under(self, choices: Choices, terms: Terms) -> Terms:
        if not choices:
            return terms
        key = terms.variant, choices
        return self.chosen_terms.get(key) or self.chosen_terms.put(key, ChosenTerms.of(terms, choices))

    def is_in_use(self, choices: Choices) -> bool:
        """Whether a call that is made here reads and fills the cache."""
        return self.engine.is_in_use() and not (choices and who_chooses_later(choices))

    def count_bypass(self, choices: Choices, times: int = 1) -> None:
        reason = self.engine.reason_for_bypass()
        if self.engine.is_in_use() and (who := who_chooses_later(choices)):
            reason = Unstored.CHOICE.value
            report_later(self.policy, who)
        self.policy.counters.count_bypass(reason, times)

    async def is_in_use_after_asking(self, choices: Choices) -> bool:
        """Where the cache seems not to be in use. A driver's transaction may turn out only to have read."""
        await self.databases.ask_before_call()
        return self._is_in_use(choices)

    def is_in_use_after_asking_blocking(self, choices: Choices) -> bool:
        self.databases.ask_before_blocking_call()
        return self._is_in_use(choices)

    def _is_in_use(self, choices: Choices) -> bool:
        if has_written():  # The loads around this call will not inherit what it depends on.
            doubt_loads(always)
        return self.is_in_use(choices)

    async def call_uncached(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """What a load would give, where the cache is off or bypassed."""
        with self.absent_as_none():
            value = func(*args, **kwargs)
            return await value if inspect.isawaitable(value) else value

    def call_uncached_blocking(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.absent_as_none():
            return _refuse_coroutine(func(*args, **kwargs))

    def get_blocking(self, request: Request, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        reader = self.engine.reader
        if PORTAL.loop is not None and (hit := reader.hit_blocking(PORTAL.loop, request)):
            return hit.value
        blocked = Blocked()
        getting = reader.get(
            request, blocked.patience(reader, self.policy, request.key), blocked.loop is None
        )
        if isinstance(found := run_engine(self.engine, getting, abandon), Found):
            return found.value
        return run_blocking(self.engine, SingleRun(self, found, func, args, kwargs))

    def tags_of(self, value: Any, key: str, args: Args, kwargs: Kwargs) -> Tags:
        """Those that come from the result."""
        names = self._result_tags(value, args, kwargs) if self._result_tags else ()
        return self.engine.tags(names, of_key=key) if names else ()

    async def commit(
        self, load: Load, value: Any, args: Args, kwargs: Kwargs, effects: Effects | None = None
    ) -> Any:
        if effects is not None and effects.before and (obstacle := effects.obstacle()):
            await refuse(load, Unstored.UNENCODABLE, obstacle)
            return value
        try:
            lifetime = self.lifetimes.of(value)
            tags = self.tags_of(value, load.request.key, args, kwargs) if self._result_tags else ()
        except TooManyTags as error:
            await refuse(load, Unstored.TOO_MANY_TAGS, error)
            return value
        except Exception as error:
            disown(error)
            return await self.fail(load, error)
        await commit(load, value, lifetime, tags, waits=False)
        return value

    async def fail(self, load: Load, error: Exception) -> Any:
        """Give what stands in for the error, or raise it."""
        if self.not_found is not None and self.not_found.matches(error):
            return await self.commit(load, None, (), {})
        if (found := await self.hide(load, error)) is None:
            raise error
        return found.value

    async def hide(self, load: Load, error: Exception, *, log: bool = True) -> Found | None:
        """End the load with the error. Gives the former value, if that may stand in for it."""
        has_caller = not load.is_answered
        if (found := await load.fail(error, log=log)) is not None and has_caller:
            self.policy.counters.count_answer(found.source, found.is_stale)
        return found


class SingleRun:
    __slots__ = ("_args", "_func", "_kwargs", "_loader", "effects", "loads")

    def __init__(
        self, loader: Loader, load: Load, func: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> None:
        self.loads = (load,)
        self._loader = loader
        self._func = func
        self._args = args
        self._kwargs = kwargs
        self.effects = Effects(loader.databases, func, args, kwargs)

    def call(self) -> Any:
        return self._func(*self._args, **self._kwargs)

    def commit(self, result: Any) -> Coroutine[Any, Any, Any]:
        return self._loader.commit(self.loads[0], result, self._args, self._kwargs, self.effects)

    async def fail(self, error: Exception) -> Any:
        return await self._loader.fail(self.loads[0], error)

    def answer(self, values: list[Any]) -> Any:
        return values[0]

    def abandon(self) -> None:
        self.loads[0].abandon()


def abandon(result: object) -> None:
    """For a blocking caller that is interrupted just as it wins a load."""
    if isinstance(result, Load):
        result.abandon()


def _refuse_coroutine(value: Any) -> Any:
    if inspect.iscoroutine(value):
        value.close()
        raise TypeError(
            "a plain function returned a coroutine, which cannot be cached: make it an async def. "
            "If it is another decorator's wrapper, put that decorator above the caching one"
        )
    return value
