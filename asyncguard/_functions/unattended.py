"""`keep_warm` and `refresh_from`: a cached function's loads that no caller asks for."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from asyncguard._annotations import signature_of
from asyncguard._background.ports import Coordination
from asyncguard._background.streams import StreamRefresher
from asyncguard._background.warm import Keeper
from asyncguard._core.jobs import Job, in_thread
from asyncguard._core.load import Load
from asyncguard._core.request import RELOAD, Request
from asyncguard._functions.cached import CachedFunction
from asyncguard._functions.detach import on_unheard_error
from asyncguard._functions.entries import BlockingEntries
from asyncguard._functions.loader import Args, Kwargs, Loader, SingleRun, run_async
from asyncguard._keys import KeyPlan
from asyncguard._options import Duration, seconds
from asyncguard._secrets import masked


class FunctionWithJobs(CachedFunction):
    METHODS: ClassVar[dict[str, bool]] = CachedFunction.METHODS | {"keep_warm": True, "refresh_from": True}

    def __init__(
        self, func: Callable[..., Any], plan: KeyPlan, loader: Loader, coordination: Coordination
    ) -> None:
        super().__init__(func, plan, loader)
        self._coordination = coordination
        self._keepers: WeakValueDictionary[tuple[str, str | None, float], Job] = WeakValueDictionary()

    def keep_warm(self, /, *args: Any, every: Duration, **kwargs: Any) -> Job:
        """Keep the entry of these arguments for good, and have one process reload it `every` so often.

        Each process that calls it is a *keeper* of that entry. The entry has no expiry in Redis,
        and outlives its `ttl`. The reloads of many keys are spread over the period. A keeper looks at its
        entry once a second, or less often if the process keeps more than 100 keys.

        | Event | Result |
        |---|---|
        | The loader fails, or its process dies | The value is served however old, and the error logged. |
        | It keeps failing | A keeper backs off to 30 s, or to `every` if that is less. |
        | Its value cannot be stored, or it raises a 4xx but 408 or 429 | The value is dropped. |
        | A load takes longer than `every` | Reloads are skipped. Loads overlap only after `takeover`. |
        | The entry is lost or invalidated | A reader or keeper loads it. It is warm again after `settle`. |
        | A process that is no keeper stores it | A keeper loads it once more, to make it warm. |
        | Redis is away or full | `ttl` applies until it is back. |
        | The last keeper stops | `ttl` applies within a second. Redis drops the entry after an hour. |
        | The last keeper is killed | `ttl` applies within about 4 s. Redis keeps it until its next load. |
        """
        self._refuse_background("keep_warm")
        period, key = seconds("every", every, allow_zero=False), self.whole_key(args, kwargs)
        new_request, reload = (
            partial(self.request, key, args, kwargs, RELOAD),
            partial(self._reload, args, kwargs),
        )
        # Asked again, perhaps on every request, it gives the same job.
        asked = key, self.terms(args, kwargs).variant, period
        job = self._keepers.get(asked)
        if job is None or job not in self.engine.jobs:
            keeper = partial(Keeper, self.engine, self._coordination, key, period, new_request, reload)
            job = self._keepers[asked] = self.engine.jobs.add(
                f"keep_warm({masked(key)!r})", lambda: keeper().run()
            )
        return job

    def refresh_from(self, /, *args: Any, stream: str | None = None) -> Job:
        """Have one process refresh on each message of a Redis Stream, whose fields are the arguments.

        The stream's name is used as given, with no namespace. Fields are converted by the parameters'
        annotations, and other fields are ignored. A message that does not convert is logged and skipped.

        - One process handles a message, and acknowledges it after a refresh that began after it arrived.
        - Messages for a key that arrive during its refresh, in any process, share one more refresh.
        - If the refresh fails or its process dies, the message is tried again after `lock_ttl`, or 2 s if
          that is more, until it succeeds. A 4xx but 408 or 429 invalidates the entry instead.
        - Each key template, partition and object has a consumer group of its own. A new group begins with
          the messages of the last minute.
        - The cache never trims the stream, so give `XADD` a `MAXLEN`.
        - A cache with no Redis logs a warning, and consumes nothing.
        """
        self._refuse_background("refresh_from")
        *bound, stream = args if stream is None and args else (*args, stream)
        if not isinstance(stream, str) or not stream or len(bound) != self.plan.is_method:
            raise TypeError('refresh_from takes the name of a stream, as in f.refresh_from("user-updates")')

        prefix = self.engine.prefix()

        def parse(fields: dict[str, str]) -> tuple[str, Callable[[], Awaitable[None]]]:
            args, kwargs = self.plan.from_text(fields)
            args = (*bound, *args)
            key = prefix + self.plan.key(*args, **kwargs)
            return key, partial(self._refresh_on_message, key, args, kwargs)

        # Each partition, and each object, needs every message: a group that they shared would split them.
        group = prefix + self._group_name(bound)
        refresher = StreamRefresher(self.engine, self._coordination, self.policy, stream, group, parse)
        return self.engine.jobs.add(f"refresh_from({stream!r})", refresher.run)

    def _group_name(self, bound: list[Any]) -> str:
        """For a method, its key with None for every argument but `self`."""
        if not bound:
            return self.plan.scope
        parameters = list(signature_of(self.func).parameters.values())[1:]
        args = [None for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        return self.plan.key(*bound, *args, **{p.name: None for p in parameters if p.kind is p.KEYWORD_ONLY})

    def _refuse_background(self, method: str) -> None:
        plan = self.plan
        if plan.ignored:
            culprit = f"its ignored argument {plan.ignored[0]!r}"
        elif not plan.takes_only_values and not plan.binds_self:
            culprit = "an object of which its key reads a part"
        else:
            return
        raise TypeError(
            f"{method} cannot load {self.policy.name} in the background: {culprit} may belong to a request."
            " Cache a function that takes ids and opens its own session"
        )

    async def _call_for_job(self, key: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function with no caller, so a plain one needs a thread."""

        def call() -> Any:
            if self.whole_key(args, kwargs) != key:
                raise RuntimeError(
                    f"{self.policy.name} would load another value than that of {masked(key)}: keep the"
                    " partition in a ContextVar, configure it first, and do not change the arguments of"
                    " background work"
                )
            return self.func(*args, **kwargs)

        return await (call() if self.is_async else in_thread(call))

    async def _refresh_on_message(self, key: str, args: Args, kwargs: Kwargs) -> None:
        if self.engine.options.enabled:
            call = partial(self._call_for_job, key)
            await self._unattended(key, self.refresh_with(call, args, kwargs, is_detached=True))
        else:
            await self.engine.tiers.change(self.changes_of_call(args, kwargs))

    async def _reload(self, args: Args, kwargs: Kwargs, request: Request) -> None:
        load = await self.engine.reader.attempt(request, None, deadlines=None, needs_slot=True)
        if isinstance(load, Load):
            load.is_detached = True
            run = run_async(
                SingleRun(self.loader, load, partial(self._call_for_job, request.key), args, kwargs)
            )
            await (run if load.former.entry is None else self._unattended(request.key, run))

    async def _unattended(self, key: str, load: Awaitable[Any]) -> None:
        try:
            await load
        except Exception as error:
            await on_unheard_error(self.engine, [self.policy.invalidation(key)], error)


class BlockingFunction(BlockingEntries):
    """A cached function and its methods, for callers that cannot await."""

    _entries: FunctionWithJobs

    def refresh(self, /, *args: Any, **kwargs: Any) -> Any:
        """Load again now, store the value and return it. Takes the function's own arguments.

        Readers get the former value meanwhile, and loads that began earlier are not stored.
        """
        if self._entries.is_async:
            return self._wait_for_loader(self._entries.refresh, *args, **kwargs)
        return self._entries.refresh_blocking(args, kwargs)

    def peek(self, /, *args: Any, **kwargs: Any) -> Any:
        """Give the value if the cache has a fresh one, and otherwise None. It never loads."""
        return self._entries.peek_blocking(args, kwargs)

    def set(self, /, *args: Any, **kwargs: Any) -> bool:
        """As `refresh`, with the value in hand: `f.set(value, *args)`. True once it is stored."""
        return self._wait(self._entries.begin_set(args, kwargs))

    def keep_warm(self, /, *args: Any, every: Duration, **kwargs: Any) -> Job:
        """Keep the entry of these arguments for good, and have one process reload it `every` so often."""
        return self._entries.keep_warm(*args, every=every, **kwargs)

    def refresh_from(self, /, *args: Any, stream: str | None = None) -> Job:
        """Have one process refresh on each message of a Redis Stream, whose fields are the arguments."""
        return self._entries.refresh_from(*args, stream=stream)
