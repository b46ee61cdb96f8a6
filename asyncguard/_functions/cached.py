"""`@cache.cached`: the call, `refresh`, `peek` and `set`."""

from collections.abc import Awaitable, Callable, Coroutine, Hashable
from functools import cached_property, partial
from typing import Any, ClassVar

from asyncguard._core.context.choices import Choices
from asyncguard._core.context.nesting import FRAME, only_reads
from asyncguard._core.load import Load
from asyncguard._core.request import READ, REFRESH, Found, Request
from asyncguard._core.tags import ANY_DATA
from asyncguard._core.variants import Terms
from asyncguard._functions.compiled_call import compile_call
from asyncguard._functions.detach import LoadStopped, run_detached, serve_former_now, should_detach
from asyncguard._functions.entries import Entries
from asyncguard._functions.get_and_set import peek, peek_blocking, store
from asyncguard._functions.loader import Args, Kwargs, SingleRun, abandon, run_async, run_blocking
from asyncguard._functions.verified import OneAgain, verified, verified_blocking
from asyncguard._sync.bridge import run_engine
from asyncguard._tokens import tick

current_frame = FRAME.get


class CachedFunction(Entries):
    METHODS: ClassVar[dict[str, bool]] = Entries.METHODS | {"refresh": True, "peek": True, "set": True}

    def wrapper(self) -> Callable[..., Any]:
        return self._compile(self._verify if self.is_async else self._verify_blocking)

    @cached_property
    def _unverified(self) -> Callable[..., Any]:
        return self._compile(None)

    def _compile(self, verify: Callable[..., Any] | None) -> Callable[..., Any]:
        return compile_call(
            self.plan.call_source(self.loader.databases.joiners),
            self.loader,
            is_async=self.is_async,
            takes_only_values=self.plan.takes_only_values,
            terms_by_variant=self.terms_by_variant,
            recall=self._recall,
            read=self._read if self.is_async else self._read_blocking,
            verify=verify,
        )

    def _recall(self, key: str, terms: Terms, shortcut: Hashable, given: Choices) -> Callable[[], Any] | None:
        """Give a function that returns the value, if memory has it."""
        policy, memory = self.policy, self.engine.memory
        if (frame := current_frame()) is not None or given:
            # No entry is stored for a session that may choose later, so such a call finds none.
            terms = self.loader.terms_under(choices := self.loader.choices(given), terms)
            if choices and not given:  # A shortcut holds only what the arguments have chosen.
                shortcut = None
        if frame is not None and not only_reads(frame, given):
            make, shortcut = self.engine.recall(frame, key, policy, terms), None
        elif key in memory.copies or policy.variants.are_many:
            make = memory.hit_variant(key, policy, terms)
        else:
            return None
        if make is not None:
            next(policy.counters.memory_hits.counter)
            if shortcut is not None:
                memory.add_shortcut(shortcut, key, policy, terms, make)
        return make

    async def _read(self, key: str, terms: Terms, args: Args, kwargs: Kwargs) -> Any:
        loader, engine = self.loader, self.engine
        if current_frame() is not None or not (self.plan.takes_only_values and engine.options.enabled):
            choices = self.join(args, kwargs)
            if not loader.is_in_use(choices) and not await loader.is_in_use_after_asking(choices):
                loader.count_bypass(choices)
                return loader.answer(await loader.call_uncached(self.func, *args, **kwargs))
            terms = loader.terms_under(choices, terms)
        found = await engine.reader.get(
            Request(self.policy, key, self.policy.tags, None, tick(), terms)
            if self.plan.tags is None and self.plan.member is None
            else self._request(key, terms, args, kwargs)
        )
        try:
            value = found.value if type(found) is Found else await self._load(found, args, kwargs)
        except LoadStopped:
            return await self._unverified(*args, **kwargs)
        return loader.answer(None) if value is None else value

    def _read_blocking(self, key: str, terms: Terms, args: Args, kwargs: Kwargs) -> Any:
        loader, choices = self.loader, self.join(args, kwargs)
        if not loader.is_in_use(choices) and not loader.is_in_use_after_asking_blocking(choices):
            loader.count_bypass(choices)
            return loader.answer(loader.call_uncached_blocking(self.func, *args, **kwargs))
        request = self._request(key, loader.terms_under(choices, terms), args, kwargs)
        return loader.answer(loader.get_blocking(request, self.func, args, kwargs))

    def _verify(self, args: Args, kwargs: Kwargs) -> Awaitable[Any]:
        return verified(self.loader, self._again(args, kwargs), partial(self._unverified, *args, **kwargs))

    def _verify_blocking(self, args: Args, kwargs: Kwargs) -> Any:
        answer = partial(self._unverified, *args, **kwargs)
        return verified_blocking(self.loader, self._again(args, kwargs), answer)

    async def refresh(self, /, *args: Any, **kwargs: Any) -> Any:
        """Load again now, store the value and return it. Takes the function's own arguments.

        Commit first, as it stores whatever it reads. Readers get the former value meanwhile.

        - Loads that began earlier are not stored. Nor is this one, if the key is invalidated during it.
        - Refreshes that overlap are stored in the order in which they began. One that ends after a later
          one was stored is dropped.
        - If the loader raises, so does `refresh`, and the former value stays.
        - If the new value cannot be stored, as when Redis is away, the former one is invalidated.
        - If the key has several values, as for other versions, the others are dropped.
        """
        return self.loader.answer(await self.refresh_with(self.func, args, kwargs))

    async def refresh_with(
        self, func: Callable[..., Awaitable[Any]], args: Args, kwargs: Kwargs, is_detached: bool = False
    ) -> Any:
        if (load := await self._begin_refresh(args, kwargs, self.join(args, kwargs))) is None:
            return await self.loader.call_uncached(func, *args, **kwargs)
        if is_detached:
            load.is_detached = True
        return await run_async(SingleRun(self.loader, load, func, args, kwargs))

    def refresh_blocking(self, args: Args, kwargs: Kwargs) -> Any:
        beginning = self._begin_refresh(args, kwargs, self.join(args, kwargs))  # in the sessions' own thread
        if (load := run_engine(self.engine, beginning, abandon)) is None:
            return self.loader.answer(self.loader.call_uncached_blocking(self.func, *args, **kwargs))
        return self.loader.answer(
            run_blocking(self.engine, SingleRun(self.loader, load, self.func, args, kwargs))
        )

    async def peek(self, /, *args: Any, **kwargs: Any) -> Any:
        """Give the value if the cache has a fresh one, and otherwise None. It never loads.

        Takes the function's own arguments. See `Cache.get`.
        """
        return (await peek(self.loader, *self._request_to_peek(args, kwargs))).value

    def peek_blocking(self, args: Args, kwargs: Kwargs) -> Any:
        return peek_blocking(self.loader, *self._request_to_peek(args, kwargs)).value

    async def set(self, /, *args: Any, **kwargs: Any) -> bool:
        """As `refresh`, with the value in hand: `f.set(value, *args)`. Returns as `Cache.set` does.

        The value gets the function's `ttl` and `tags`, and its id is added to the filter. The loader does
        not run, so the value does not depend on the cached calls that it would have made. Under `watch`,
        any write drops it.
        """
        return await self.begin_set(args, kwargs)

    def begin_set(self, args: Args, kwargs: Kwargs) -> Coroutine[Any, Any, bool]:
        """Call it in the sessions' own thread."""
        if len(args) <= (place := int(self.plan.is_method)):
            raise TypeError(f"{self.policy.name}.set() takes the value, and then the function's arguments")
        value, args = args[place], args[:place] + args[place + 1 :]
        return self._set(value, args, kwargs, self.join(args, kwargs))

    async def _set(self, value: Any, args: Args, kwargs: Kwargs, choices: Choices) -> bool:
        loader, engine = self.loader, self.engine
        request = self.request(self.whole_key(args, kwargs), args, kwargs, REFRESH, choices)
        lifetime, late_tags = loader.lifetimes.of(value), loader.tags_of(value, request.key, args, kwargs)
        if additions := self.additions(args, kwargs):
            await engine.tiers.change(additions)
        data_tags = ANY_DATA if engine.origin.mark and self.policy.options.track else ()
        return await store(loader, request, choices, value, lifetime, late_tags, data_tags)

    def _request_to_peek(self, args: Args, kwargs: Kwargs) -> tuple[Request, Choices]:
        key, choices = self.whole_key(args, kwargs), self.join(args, kwargs)
        terms = self.terms(args, kwargs, choices)
        return Request(self.policy, key, self.tags(args, kwargs), None, tick(), terms), choices

    def _request(self, key: str, terms: Terms, args: Args, kwargs: Kwargs) -> Request:
        return Request(self.policy, key, self.tags(args, kwargs), self.member(args, kwargs), tick(), terms)

    def _again(self, args: Args, kwargs: Kwargs) -> OneAgain:
        request = self.request(self.whole_key(args, kwargs), args, kwargs, READ)
        return OneAgain(request, partial(self.func, *args, **kwargs))

    def _given(self, args: Args, kwargs: Kwargs) -> Args:
        """The arguments without the function's defaults, which the caller does not hold."""
        defaults = set(map(id, self.plan.defaults))
        return tuple(value for value in (*args, *kwargs.values()) if id(value) not in defaults)

    def _load(self, load: Load, args: Args, kwargs: Kwargs) -> Awaitable[Any]:
        engine, run = self.engine, SingleRun(self.loader, load, self.func, args, kwargs)
        may_detach = self.plan.takes_only_values and (load.former.entry is not None or self.policy.slow_keys)
        if not (may_detach and should_detach(engine, run, self._given(args, kwargs))):
            return run_async(run)
        if self.policy.options.stale_while_revalidate and load.former.is_servable(engine.clock.now()):
            return serve_former_now(engine, run)
        return run_detached(engine, run)

    async def _begin_refresh(self, args: Args, kwargs: Kwargs, choices: Choices) -> Load | None:
        engine = self.engine
        if not self.loader.is_in_use(choices):
            await engine.tiers.change(self.changes_of_call(args, kwargs))
            return None
        request = self.request(self.whole_key(args, kwargs), args, kwargs, REFRESH, choices)
        await engine.tiers.change(self.additions(args, kwargs))
        return await engine.reader.refresh(request)
