"""`@cache.cached`: the call, and `refresh`."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, ClassVar

from asyncguard._core.load import Load
from asyncguard._core.nesting import FRAME
from asyncguard._core.request import READ, REFRESH, Found
from asyncguard._core.store import Member
from asyncguard._core.tags import Tags
from asyncguard._functions.detach import CacheClosed, run_detached, serve_former_now, should_detach
from asyncguard._functions.entries import Entries
from asyncguard._functions.loader import Args, Kwargs, SingleRun, abandon, run_async, run_blocking
from asyncguard._functions.verified import OneAgain, verified, verified_blocking
from asyncguard._sql.arguments import JOINERS
from asyncguard._sync.bridge import run_engine
from asyncguard._verify.check import is_chosen

current_frame = FRAME.get


class CachedFunction(Entries):
    METHODS: ClassVar[dict[str, bool]] = Entries.METHODS | {"refresh": True}

    def wrapper(self) -> Callable[..., Any]:
        make = self._async_wrapper if self.is_async else self._blocking_wrapper
        return make(unverified=make(None))

    # The two wrappers repeat the lines of a memory hit: a shared function would add a tenth to its time.
    # Each name that a wrapper closes over costs too, so what only a miss needs comes from `self`.

    def _async_wrapper(self, unverified: Callable[..., Any] | None) -> Callable[..., Any]:
        engine, policy, key_of = self.engine, self.policy, self.plan.key_of_call(JOINERS)
        raises, hits = self.loader.not_found is not None, policy.counters.memory_hits.counter
        one_terms = self.loader.terms if self.plan.key_and_variant is None else None

        async def cached(*args: Any, **kwargs: Any) -> Any:
            key, terms = key_of(*args, **kwargs) if kwargs else key_of(*args), one_terms
            if terms is None:
                key, terms = key[0], self.terms_by_variant[key[1]]
            if engine.partitions_or_verifies:
                key = engine.prefix() + key
                if unverified and is_chosen(engine, policy):
                    return await verified(
                        self.loader, self._again(key, args, kwargs), partial(unverified, *args, **kwargs)
                    )
            if current_frame() is not None:
                make = engine.recall(current_frame(), key, policy, terms)
            elif terms is one_terms:
                make = engine.memory.hit(key, policy) or engine.memory.hit_aside(key, policy, terms)
            else:
                make = engine.memory.hit_variant(key, policy, terms)
            if make is not None:
                next(hits)
                return self.loader.answer(make()) if raises else make()
            if not self.is_in_use(args, kwargs) and not await self.loader.is_in_use_after_asking():
                self.loader.count_bypass()
                return self.loader.answer(await self.loader.call_uncached(self.func, *args, **kwargs))
            tags, member = self._tags_and_member(args, kwargs)
            found = await (
                engine.reader.get(policy, key, tags, member, terms)
                if current_frame() is None
                else self.loader.get(key, tags, member, terms)
            )
            if type(found) is Found:
                return self.loader.answer(found.value)
            return await self._load_and_answer(found, args, kwargs)

        return cached

    def _blocking_wrapper(self, unverified: Callable[..., Any] | None) -> Callable[..., Any]:
        engine, policy, key_of, loader = self.engine, self.policy, self.plan.key_of_call(JOINERS), self.loader
        raises, hits = loader.not_found is not None, policy.counters.memory_hits.counter
        one_terms = loader.terms if self.plan.key_and_variant is None else None

        def cached(*args: Any, **kwargs: Any) -> Any:
            key, terms = key_of(*args, **kwargs) if kwargs else key_of(*args), one_terms
            if terms is None:
                key, terms = key[0], self.terms_by_variant[key[1]]
            if engine.partitions_or_verifies:
                key = engine.prefix() + key
                if unverified and is_chosen(engine, policy):
                    return verified_blocking(
                        loader, self._again(key, args, kwargs), partial(unverified, *args, **kwargs)
                    )
            if current_frame() is not None:
                make = engine.recall(current_frame(), key, policy, terms)
            elif terms is one_terms:
                make = engine.memory.hit(key, policy) or engine.memory.hit_aside(key, policy, terms)
            else:
                make = engine.memory.hit_variant(key, policy, terms)
            if make is not None:
                next(hits)
                return loader.answer(make()) if raises else make()
            if not self.is_in_use(args, kwargs) and not loader.is_in_use_after_asking_blocking():
                loader.count_bypass()
                return loader.answer(loader.call_uncached_blocking(self.func, *args, **kwargs))
            tags, member = self._tags_and_member(args, kwargs)
            return loader.answer(loader.get_blocking(key, tags, member, terms, self.func, args, kwargs))

        return cached

    async def refresh(self, /, *args: Any, **kwargs: Any) -> Any:
        """Load again now, store the value and return it. Takes the function's own arguments.

        Readers get the former value meanwhile, and loads that began earlier are not stored.
        """
        return self.loader.answer(await self.refresh_with(self.func, args, kwargs))

    async def refresh_with(
        self, func: Callable[..., Awaitable[Any]], args: Args, kwargs: Kwargs, is_detached: bool = False
    ) -> Any:
        if (load := await self._begin_refresh(args, kwargs)) is None:
            return await self.loader.call_uncached(func, *args, **kwargs)
        if is_detached:
            load.detach()
        return await run_async(SingleRun(self.loader, load, func, args, kwargs))

    def refresh_blocking(self, args: Args, kwargs: Kwargs) -> Any:
        if (load := run_engine(self.engine, self._begin_refresh(args, kwargs), abandon)) is None:
            return self.loader.answer(self.loader.call_uncached_blocking(self.func, *args, **kwargs))
        return self.loader.answer(
            run_blocking(self.engine, SingleRun(self.loader, load, self.func, args, kwargs))
        )

    def _tags_and_member(self, args: Args, kwargs: Kwargs) -> tuple[Tags, Member | None]:
        if self.plan.tags is None and self.plan.member is None:
            return self.policy.tags, None
        return self.tags(args, kwargs), self.member(args, kwargs)

    def _again(self, key: str, args: Args, kwargs: Kwargs) -> OneAgain:
        return OneAgain(self.request(key, args, kwargs, READ), partial(self.func, *args, **kwargs))

    async def _load_and_answer(self, load: Load, args: Args, kwargs: Kwargs) -> Any:
        try:
            return self.loader.answer(await self._load(load, args, kwargs))
        except CacheClosed:
            return await self._async_wrapper(None)(*args, **kwargs)

    def _load(self, load: Load, args: Args, kwargs: Kwargs) -> Awaitable[Any]:
        engine, run = self.engine, SingleRun(self.loader, load, self.func, args, kwargs)
        may_detach = self.plan.takes_only_values and (load.former.entry is not None or self.policy.slow_keys)
        if not (may_detach and should_detach(engine, run, (args, *kwargs.values()))):
            return run_async(run)
        if self.policy.options.stale_while_revalidate and load.former.is_servable(engine.clock.now()):
            return serve_former_now(engine, run)
        return run_detached(engine, run)

    async def _begin_refresh(self, args: Args, kwargs: Kwargs) -> Load | None:
        engine = self.engine
        if not self.is_in_use(args, kwargs):
            await engine.tiers.change(self.changes_of_call(args, kwargs))
            return None
        request = self.request(self.whole_key(args, kwargs), args, kwargs, REFRESH)
        await engine.tiers.change(self.additions(args, kwargs))
        return await engine.reader.refresh(request)
